"""The chunks, shards and compression that an xarray variable has, for a copy that asks for none."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from xarray.conventions import CF_RELATED_DATA

from chunkwright.model.compression import Compression, ShuffleKind
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB

_LARGEST_CHUNK_NBYTES = 128 * MiB
_BLOSC_SHUFFLES: tuple[ShuffleKind | None, ...] = ("none", None, "bit")
_NAMES = {"zlib": "gzip", "blosc_lz": "blosc_blosclz"}
_FLAGS = ("zlib", "zstd", "blosc", "szip", "bzip2")
ZARR_CODECS = {"compressors", "compressor"}
ASKED = "chunkwright_asked"
"""Marks an encoding that was given for this very copy, and so cannot be stale."""

_HEEDED = {
    *("dtype", "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "units"),
    *("calendar", "_Encoding", "char_dim_name", "coordinates", *CF_RELATED_DATA),
    *("chunks", "chunksizes", "shards", "contiguous", "compression", "compression_opts"),
    *("complevel", "shuffle", "blosc_shuffle", "fletcher32", *_FLAGS, *ZARR_CODECS),
}
_AS_READ = {"source", "original_shape", "preferred_chunks", "filters", "serializer", "fill_value"}
"""An encoding has these just because its variable was read from a file."""


def unheeded_terms(encoding: Mapping[str, Any]) -> list[str]:
    """Those that ask for something, and have no effect on a copy."""
    known = _HEEDED | _AS_READ
    return [key for key, value in encoding.items() if key not in known and value is not None]


def terms_for(encoding: Mapping[str, Any], *, zarr: bool) -> dict[str, Any]:
    """Where an encoding speaks both netCDF's terms and Zarr's, keep those of the target."""
    dropped: set[str] = set()
    if zarr and encoding.keys() & ZARR_CODECS:
        dropped.add("chunksizes")
    if not zarr and encoding.get("chunksizes") is not None:
        dropped |= {"chunks", "shards"}
    if not zarr and encoding.keys() & {"compression", *_FLAGS}:
        dropped |= ZARR_CODECS
    return {key: value for key, value in encoding.items() if key not in dropped}


def chunks_and_shards(
    variable: Any, encoding: Mapping[str, Any]
) -> tuple[Shape | None, Shape | None]:
    """Those of the encoding, unless they no longer suit the variable. Then Dask's, if any."""
    blocks = variable.chunks
    named = encoding.get("chunks"), encoding.get("chunksizes")
    chunks = _lengths(variable, named[1] if named[0] is None else named[0])
    if chunks and (ASKED in encoding or _tiles(chunks, blocks)):
        shards = _lengths(variable, encoding.get("shards"))
        whole = shards and not any(s % c for s, c in zip(shards, chunks, strict=True))
        if whole:
            return chunks, shards
        return tuple(min(c, n or c) for c, n in zip(chunks, variable.shape, strict=True)), None
    if not blocks or not variable.size:
        return None, None
    chunks = tuple(map(max, blocks))
    small = math.prod(chunks) * variable.dtype.itemsize <= _LARGEST_CHUNK_NBYTES
    return chunks if small else None, None


def _lengths(variable: Any, given: Any) -> Shape | None:
    """A length for each axis, wherever that has moved since the variable was read."""
    if isinstance(given, int):
        given = (given,) * variable.ndim
    if not isinstance(given, tuple | list) or not all(hasattr(n, "__index__") for n in given):
        return None
    encoding = variable.encoding
    read = encoding.get("preferred_chunks") or {}
    as_read = tuple(read.values()) in (tuple(given), encoding.get("shards"))
    if as_read and len(read) == len(given) and read.keys() >= set(variable.dims):
        given = [dict(zip(read, given, strict=True))[dim] for dim in variable.dims]
    if len(given) != variable.ndim:
        return None
    pairs = zip(given, variable.shape, strict=True)
    return tuple(int(chunk) if chunk > 0 else max(length, 1) for chunk, length in pairs)


def _tiles(chunks: Shape, blocks: Any) -> bool:
    """Whether Dask's blocks are as they would be read, and were not cut up by `.chunk()`."""
    pairs = zip(chunks, blocks, strict=True) if blocks else ()
    return all(len(lengths) == 1 or max(lengths) >= chunk for chunk, lengths in pairs)


def compression_of(encoding: Mapping[str, Any]) -> Compression | None:
    """Read the terms of the netcdf4, h5netcdf and zarr engines."""
    if encoding.keys() & ZARR_CODECS:
        return _of_zarr(encoding.get("compressors", encoding.get("compressor")))
    flagged = (name for name in _FLAGS if encoding.get(name))
    name = encoding.get("compression") or next(flagged, "none")
    blosc = encoding["blosc"] if name == "blosc" and isinstance(encoding.get(name), dict) else {}
    name = blosc.get("compressor", name)
    name, _, inner = _NAMES.get(name, str(name)).partition("_")
    level = encoding.get("compression_opts", encoding.get("complevel")) or None
    level = int(level) if isinstance(level, Integral) else None
    checksum = bool(encoding.get("fletcher32"))
    if name == "none":
        return Compression(name, checksum=True) if checksum else None
    if name == "blosc":
        shuffle = _BLOSC_SHUFFLES[blosc.get("shuffle", encoding.get("blosc_shuffle", 1))]
        return Compression(name, level, shuffle, checksum, inner or None)
    level = level if name in ("gzip", "zstd") else None
    return Compression(name, level, None if encoding.get("shuffle", True) else "none", checksum)


def _of_zarr(codecs: Any) -> Compression | None:
    if isinstance(codecs, str):
        return Compression("zstd")
    settings: dict[str, Any] = {}
    for codec in codecs if isinstance(codecs, tuple | list) else filter(None, [codecs]):
        if hasattr(codec, "get_config"):
            found = codec.get_config()
            name = found["id"]
        else:
            document = codec if isinstance(codec, dict) else codec.to_dict()
            name, found = document["name"], document.get("configuration", {})
        settings[name.removeprefix("numcodecs.")] = found
    checksum = settings.pop("crc32c", None) is not None
    if not settings:
        return Compression("none", checksum=True) if checksum else None
    name, found = settings.popitem()
    if name != "blosc":
        return Compression(_NAMES.get(name, name), found.get("level") or None, None, checksum)
    shuffles: dict[object, ShuffleKind] = {0: "none", "noshuffle": "none"}
    shuffles |= {2: "bit", "bitshuffle": "bit"}
    shuffle = shuffles.get(found.get("shuffle"))
    return Compression(name, found.get("clevel"), shuffle, checksum, found.get("cname"))
