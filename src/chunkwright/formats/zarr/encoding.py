"""The metadata document of a new array."""

import copy
from typing import Any

import numpy as np

from chunkwright.codecs.compressors import BLOSC_SHUFFLES
from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.formats.zarr import dtypes
from chunkwright.formats.zarr.codecs import (
    CHECKSUMS,
    FOREIGN_COMPRESSORS,
    SHARDING,
    SHUFFLE_WORDS,
    CodecConfig,
    compression_of,
)
from chunkwright.formats.zarr.dtypes import fill_to_json
from chunkwright.formats.zarr.metadata import MALFORMED, ArrayMeta, Json
from chunkwright.model.compression import Compression, ShuffleKind
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Shape, Values
from chunkwright.planning.default import default_chunks

_USUAL_SHUFFLE: dict[str, ShuffleKind] = {"bitshuffle": "bit", "lz4": "none"}

_LOSSLESS = {
    *("bytes", "transpose", "vlen-utf8", "vlen-bytes", "packbits", "shuffle"),
    *("gzip", "zlib", "zstd", "blosc", "lz4", *FOREIGN_COMPRESSORS, *CHECKSUMS),
}
_ROUNDING = {"bitround", "quantize", "fixedscaleoffset", "astype"}
"""They round each value by itself, so a value that has been through once stays as it is."""


def array_document(spec: ArraySpec, zarr_format: int, label: str) -> Json:
    if fault := "it has no shape" if spec.null else dtypes.dtype_fault(spec.dtype):
        raise UnsupportedError(f"cannot create {label}: {fault}. Write it to HDF5 instead.")
    dtype = dtypes.storable(spec.dtype, zarr_format)
    chunks = spec.chunks or default_chunks(spec.shape, dtype.itemsize, format="zarr3")
    shards = _shards(spec, chunks, zarr_format, label)
    fill = _fill(spec.fill_value, dtype, label)
    codecs = kept_codecs(spec, zarr_format, label)
    source = spec.encoding if isinstance(spec.encoding, ArrayMeta) else None
    document: Json = {"zarr_format": zarr_format, "shape": _plain(spec.shape)}
    if zarr_format == 2:
        document |= {"chunks": _plain(chunks), "dtype": dtypes.to_v2(dtype)}
        document["fill_value"] = None if spec.fill_value is None else fill_to_json(fill)
        # OME readers rely on nested keys, so those outlast a change of codec or of format.
        document["dimension_separator"] = source.keys.separator if source else "."
        return document | copy.deepcopy(codecs or _v2_codecs(spec.compression, dtype, label))
    from_v3 = source is not None and source.zarr_format == 3
    document |= {
        "node_type": "array",
        "data_type": dtypes.to_v3(dtype),
        "chunk_grid": _named("regular", chunk_shape=_plain(shards or chunks)),
        "fill_value": fill_to_json(fill, exact=from_v3),
        **copy.deepcopy(codecs or _v3_codecs(spec.compression, dtype, label)),
    }
    if shards is not None:
        index = [_named("bytes", endian="little"), {"name": "crc32c"}]
        inner = {"chunk_shape": _plain(chunks), "codecs": document["codecs"]}
        document["codecs"] = [_named(SHARDING, **inner, index_codecs=index, index_location="end")]
    if any(name is not None for name in spec.dims):
        document["dimension_names"] = list(spec.dims)
    return document


def _shards(spec: ArraySpec, chunks: Shape, zarr_format: int, label: str) -> Shape | None:
    shards = spec.shards
    inherited = isinstance(spec.encoding, ArrayMeta) and spec.encoding.shards == shards
    if not shards or (zarr_format == 2 and inherited):
        return None
    if zarr_format == 2:
        raise UnsupportedError(f"cannot shard {label}: Zarr 2 has no shards. Use Zarr format 3.")
    if spec.dtype.kind == "V":
        warn(f"{label} gets no shards, since zarr-python 3.1 cannot read records from them.")
        return None
    pairs = zip(shards, chunks, strict=True)
    if len(shards) != len(chunks) or any(shard < chunk or shard % chunk for shard, chunk in pairs):
        raise OptionError(
            f"cannot create {label}: shards of {shards} do not hold whole chunks of {chunks}. "
            "Make each shard length a multiple of the chunk length."
        )
    return shards


def _fill(value: Any, dtype: dtypes.DType, label: str) -> Values:
    if value is None:
        return np.array(b"", dtype) if dtype.kind == "O" else np.zeros((), dtype)
    try:
        if dtype.hasobject:
            value = np.asarray(value).item()
            if isinstance(value, str) != (dtype.kind == "T"):
                value = value.decode() if dtype.kind == "T" else value.encode()
        return np.array(value, dtype).reshape(())
    except MALFORMED:
        raise OptionError(
            f"cannot create {label}: the fill value {value!r} is not a single {dtype} value."
        ) from None


def _v2_codecs(compression: Compression | None, dtype: dtypes.DType, label: str) -> Json:
    filters = [dtypes.object_codec(dtype), compression and compression.checksum and "fletcher32"]
    compressor = _compressor(compression, dtype, 2, label)
    return {
        "order": "C",
        "filters": [{"id": name} for name in filters if name] or None,
        "compressor": compressor and {"id": compressor[0], **compressor[1]},
    }


def _v3_codecs(compression: Compression | None, dtype: dtypes.DType, label: str) -> Json:
    endian = "big" if dtype.str[0] == ">" else "little"
    varying = dtypes.object_codec(dtype)
    codecs = [_named(varying) if varying else _named("bytes", endian=endian)]
    if compressor := _compressor(compression, dtype, 3, label):
        codecs.append(_named(compressor[0], **compressor[1]))
    if compression and compression.checksum:
        codecs.append({"name": "crc32c"})
    return {"chunk_key_encoding": _named("default", separator="/"), "codecs": codecs}


def _compressor(
    compression: Compression | None, dtype: dtypes.DType, zarr_format: int, label: str
) -> tuple[str, Json] | None:
    """A codec that every Zarr library has. Of those, only Blosc shuffles or holds LZ4."""
    if compression is None or compression.name == "none":
        return None
    name, level, shuffle = compression.name, compression.level, compression.shuffle
    if compression.foreign or name == "lzf" or compression.inner in ("snappy", "none"):
        warn(f"Zarr has no standard codec for {compression}, so {label} gets zstd.")
        return _compressor(Compression("zstd"), dtype, zarr_format, label)
    if name in ("gzip", "zstd") and shuffle != "byte":
        # Format 3 requires this field, and in format 2 TensorStore refuses it.
        checksum = {"checksum": False} if (name, zarr_format) == ("zstd", 3) else {}
        return name, {"level": level, **checksum}
    shuffle = shuffle or _USUAL_SHUFFLE.get(name, "byte")
    settings = {
        "cname": compression.inner or {"gzip": "zlib"}.get(name, name),
        "clevel": 5 if level is None else min(level if level >= 0 else 1, 9),
        "shuffle": BLOSC_SHUFFLES.index(shuffle) if zarr_format == 2 else SHUFFLE_WORDS[shuffle],
        "blocksize": 0,
    }
    itemsize = dtype.itemsize if dtype.itemsize < 256 and not dtype.hasobject else 1
    return "blosc", settings | ({"typesize": itemsize} if zarr_format == 3 else {})


def _named(name: str, **settings: Any) -> Json:
    return {"name": name, "configuration": settings}


def _plain(lengths: Shape) -> list[int]:
    return [int(length) for length in lengths]


def kept_codecs(spec: ArraySpec, zarr_format: int, label: str) -> Json | None:
    """The fields of the source's document that say how a chunk is stored, if they still serve."""
    source = spec.encoding
    if not isinstance(source, ArrayMeta) or source.zarr_format != zarr_format or source.fault:
        return None
    if source.dtype != spec.dtype or len(source.shape) != len(spec.shape):
        return None
    if compression_of(source.steps, source.dtype.itemsize) != spec.compression:
        return None
    for step in source.steps:
        if step.name == SHARDING:
            return None
        if not _preserves(step, source):
            warn(f"{label} is stored without the codec {step.name!r}, which could change values.")
            return None
    if zarr_format == 2:
        return {name: source.document.get(name) for name in ("order", "filters", "compressor")}
    return {
        "chunk_key_encoding": CodecConfig.from_v3(source.document["chunk_key_encoding"]).document,
        "codecs": [step.document for step in source.steps],
    }


def has_rounding_codec(spec: ArraySpec) -> bool:
    """Whether its codecs would change other values than those that they have stored."""
    source = spec.encoding
    return isinstance(source, ArrayMeta) and any(step.name in _ROUNDING for step in source.steps)


def _preserves(step: CodecConfig, source: ArrayMeta) -> bool:
    """Whether the source's values survive the codec, however they are cut into chunks."""
    if step.name == "delta":
        kinds = {np.dtype(step.settings.get(key) or source.dtype) for key in ("dtype", "astype")}
        return len(kinds) == 1 and kinds.pop().kind in "iu"
    if step.name in _ROUNDING:
        # The fill of an absent chunk has not been through yet.
        return _survives(step, source.fill.reshape(1))
    return step.name in _LOSSLESS


def _survives(step: CodecConfig, values: Values) -> bool:
    import numcodecs

    try:
        codec = numcodecs.get_codec(step.settings | {"id": step.name})
        with np.errstate(all="ignore"):
            restored = codec.decode(codec.encode(values.copy()))
        return np.asarray(restored).tobytes() == values.tobytes()
    except (TypeError, ValueError):
        return False
