"""NumPy's types and fill values, as each Zarr format spells them.

Functions that read raise ValueError, TypeError or LookupError for what they do not know.
"""

import base64
import math
import re
from typing import Any, TypeAlias

import numpy as np

from chunkwright.model.types import Values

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

_NOT_A_TIME = -(2**63)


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


def default_fill(dtype: DType) -> Values:
    """What zarr-python reads where the fill is null."""
    if dtype.names:
        fill = np.zeros((), dtype)
        for name in dtype.names:
            if dtype[name].kind in "mM" or dtype[name].names:
                fill[name] = default_fill(dtype[name])
        return fill
    blank = {"O": b"", "m": "NaT", "M": "NaT"}.get(dtype.kind)
    return np.zeros((), dtype) if blank is None else np.array(blank, dtype)


def fill_from_json(value: Any, dtype: DType) -> Values:
    """Raises ValueError, TypeError, LookupError or ArithmeticError if it does not fit."""
    if value is None:
        return default_fill(dtype)
    if dtype.kind in "SVO":
        return _from_bytes(value, dtype)
    if dtype.kind == "c":
        parts = value if isinstance(value, list) else [value, 0]
        half = np.dtype(f"f{dtype.itemsize // 2}")
        pair = np.array([fill_from_json(part, half) for part in parts], half)
        return pair.view(dtype.newbyteorder("=")).astype(dtype).reshape(())
    if isinstance(value, list | dict):
        raise TypeError(value)
    if dtype.kind in "UT":
        return np.array(str(value), dtype)
    if dtype.kind in "mM":
        ticks = np.array(_NOT_A_TIME if value == "NaT" else _whole(value), np.int64)
        return ticks.view(dtype.newbyteorder("=")).astype(dtype)
    if dtype.kind != "f":
        return np.array(_whole(value), dtype)
    if isinstance(value, str) and value.startswith("0x"):
        bits = np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">"))
        return bits.astype(dtype).reshape(())
    with np.errstate(over="ignore"):
        return np.array(float(value), dtype)


def fill_to_json(fill: Values, *, exact: bool = False) -> Any:
    """`exact` spells an unusual NaN by its bits, which only newer readers of format 3 take."""
    kind = fill.dtype.kind
    if kind in "SVO":
        return base64.b64encode(fill.tobytes() if kind == "V" else fill.item()).decode()
    if kind == "c":
        return [fill_to_json(part, exact=exact) for part in (fill.real, fill.imag)]
    if kind == "f" and exact and math.isnan(fill):
        big = fill.dtype.newbyteorder(">")
        if (bits := np.asarray(fill).astype(big).tobytes()) != np.array(np.nan, big).tobytes():
            return f"0x{bits.hex()}"
    if kind in "mM":
        return fill.astype(np.int64).item()
    if kind == "f" and not math.isfinite(fill):
        return "NaN" if math.isnan(fill) else "Infinity" if fill > 0 else "-Infinity"
    return fill.item()


def _whole(value: Any) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(value)
    return int(value)


def _from_bytes(value: Any, dtype: DType) -> Values:
    if isinstance(value, dict):
        return np.array(tuple(fill_from_json(value[n], dtype[n]) for n in dtype.names or ()), dtype)
    if value == 0:  # zarr-python 2 wrote its default for any type.
        return default_fill(dtype)
    raw = bytes(value) if isinstance(value, list) else base64.b64decode(value, validate=True)
    if dtype.kind == "V":
        return np.frombuffer(raw or bytes(dtype.itemsize), dtype).reshape(()).copy()
    return np.array(raw, dtype)
