"""When a copy may have exactly the codecs of its source."""

import numpy as np

from chunkwright.formats.tree import ArraySpec
from chunkwright.formats.zarr.metadata import ArrayMeta, Json
from chunkwright.formats.zarr.steps import (
    CHECKSUMS,
    FOREIGN_COMPRESSORS,
    SHARDING,
    Step,
    compression_of,
)
from chunkwright.geometry.types import Values
from chunkwright.messages import warn

_LOSSLESS = {
    *("bytes", "transpose", "vlen-utf8", "vlen-bytes", "packbits", "shuffle"),
    *("gzip", "zlib", "zstd", "blosc", "lz4", *FOREIGN_COMPRESSORS, *CHECKSUMS),
}
_ROUNDING = {"bitround", "quantize", "fixedscaleoffset", "astype"}
"""They round each value by itself, so a value that has been through once stays as it is."""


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
        "chunk_key_encoding": Step.from_v3(source.document["chunk_key_encoding"]).document,
        "codecs": [step.document for step in source.steps],
    }


def _preserves(step: Step, source: ArrayMeta) -> bool:
    """Whether the source's values survive the codec, however they are cut into chunks."""
    if step.name == "delta":
        kinds = {np.dtype(step.settings.get(key) or source.dtype) for key in ("dtype", "astype")}
        return len(kinds) == 1 and kinds.pop().kind in "iu"
    if step.name in _ROUNDING:
        # The fill of an absent chunk has not been through yet.
        return _survives(step, source.fill.reshape(1))
    return step.name in _LOSSLESS


def _survives(step: Step, values: Values) -> bool:
    import numcodecs

    try:
        codec = numcodecs.get_codec(step.settings | {"id": step.name})
        with np.errstate(all="ignore"):
            return (
                np.asarray(codec.decode(codec.encode(values.copy()))).tobytes() == values.tobytes()
            )
    except (TypeError, ValueError):
        return False
