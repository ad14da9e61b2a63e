"""NumPy's types, as each Zarr format spells them.

Functions that read raise ValueError, TypeError or LookupError for what they do not know.
"""

import re
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype("O", metadata={"vlen": bytes})
"""Bytes of any length, marked as h5py marks them."""

_NUMBER = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_TYPESTR = re.compile(r"[<>|=]?[biufcmMSUV]\d+(\[\w+\])?")
_SIZED = {"U": "fixed_length_utf32", "S": "null_terminated_bytes", "V": "raw_bytes"}
_TIMES = {"M": "numpy.datetime64", "m": "numpy.timedelta64"}
_KINDS = {name: kind for kind, name in (_SIZED | _TIMES).items()}
_VARIABLE = {"string": TEXT, "variable_length_bytes": BYTES, "bytes": BYTES}
_OBJECT_CODECS = {"vlen-utf8": TEXT, "vlen-bytes": BYTES}


def dtype_fault(dtype: DType) -> str | None:
    """Why Zarr cannot hold values of this type, or None if it can."""
    if dtype.kind == "T":
        return None
    if dtype.kind == "O":
        notes = dict(dtype.metadata or {})
        if "ref" in notes:
            return "Zarr has no references"
        ragged = not any(notes.get("vlen", str) is kind for kind in (str, bytes))
        return "Zarr has no type for lists of varying length" if ragged else None
    if dtype.names:
        fields = [dtype[name] for name in dtype.names]
        if any(field.hasobject or field.shape for field in fields):
            return "a field of a Zarr record must be a single value of fixed size"
        return next(filter(None, map(dtype_fault, fields)), None)
    known = dtype.kind in _KINDS.values() and dtype.itemsize and not dtype.shape
    return None if known or _NUMBER.fullmatch(dtype.name) else f"Zarr has no type like {dtype}"


def storable(dtype: DType, zarr_format: int) -> DType:
    """The type in which values of `dtype` are stored. Records lose their padding."""
    if dtype.kind in "OT":
        return BYTES if dtype.metadata and dtype.metadata.get("vlen") is bytes else TEXT
    if dtype.names is None:
        return np.dtype(dtype.str)
    packed = np.dtype([(name, storable(dtype[name], zarr_format)) for name in dtype.names])
    return packed.newbyteorder("<") if zarr_format == 3 else packed


def object_codec(dtype: DType) -> str | None:
    """The codec that turns values of varying size into bytes."""
    return {"T": "vlen-utf8", "O": "vlen-bytes"}.get(dtype.kind)


def from_v2(spelling: Any, codec_names: list[str]) -> DType:
    if isinstance(spelling, list):
        return np.dtype([(name, from_v2(inner, []), *shape) for name, inner, *shape in spelling])
    if spelling == "|O":
        return _OBJECT_CODECS[codec_names[0]]
    if not _TYPESTR.fullmatch(spelling):
        raise ValueError(spelling)
    return np.dtype(str(spelling))


def to_v2(dtype: DType) -> Any:
    if dtype.names:
        return [[name, to_v2(dtype[name])] for name in dtype.names]
    return "|O" if dtype.hasobject else dtype.str


def from_v3(spelling: Any) -> DType:
    """In little-endian form: the byte order is a codec's setting."""
    if isinstance(spelling, str):
        spelling = {"name": spelling}
    name, settings = spelling["name"], spelling.get("configuration", {})
    if name in _VARIABLE:
        return _VARIABLE[name]
    if _NUMBER.fullmatch(name):
        return np.dtype(str(name)).newbyteorder("<")
    if re.fullmatch(r"r\d+", name) and int(name[1:]) % 8 == 0:
        return np.dtype(f"V{int(name[1:]) // 8}")
    if name in ("struct", "structured"):
        return np.dtype(list(map(_field_from_v3, settings["fields"])))
    kind = _KINDS[name]
    if kind in _SIZED:
        return np.dtype(f"<{kind}{settings['length_bytes'] // (4 if kind == 'U' else 1):d}")
    unit = "" if settings["unit"] == "generic" else "[{scale_factor:d}{unit}]".format(**settings)
    return np.dtype(f"<{kind}8{unit}")


def to_v3(dtype: DType) -> Any:
    settings: dict[str, Any]
    if dtype.hasobject:
        return "string" if dtype.kind == "T" else "variable_length_bytes"
    if dtype.names:
        # The later spelling, "struct", is unknown to zarr-python 3.1. All versions read this one.
        name, settings = "structured", {"fields": [[n, to_v3(dtype[n])] for n in dtype.names]}
    elif dtype.kind in _SIZED:
        name, settings = _SIZED[dtype.kind], {"length_bytes": dtype.itemsize}
    elif dtype.kind in _TIMES:
        unit, scale = np.datetime_data(dtype)
        name, settings = _TIMES[dtype.kind], {"unit": unit, "scale_factor": scale}
    else:
        return dtype.name
    return {"name": name, "configuration": settings}


def _field_from_v3(field: Any) -> tuple[str, DType]:
    name, spelling = (field["name"], field["data_type"]) if isinstance(field, dict) else field
    return name, from_v3(spelling)
