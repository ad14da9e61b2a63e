"""Fill values, to and from JSON."""

import base64
import math
from typing import Any

import numpy as np

from chunkwright.formats.zarr.dtypes import DType
from chunkwright.geometry.types import Values

_NOT_A_TIME = -(2**63)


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
