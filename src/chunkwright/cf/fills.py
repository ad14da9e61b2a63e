"""The values that stand in unwritten and missing cells."""

from typing import Any

import numpy as np

from chunkwright.model.dtypes import decode_text, encode_text, is_text
from chunkwright.model.types import Values

FILL_VALUE = "_FillValue"

_DEFAULT_FILLS: dict[str, float] = {
    "i1": -127,
    "u1": 2**8 - 1,
    "i2": -(2**15) + 1,
    "u2": 2**16 - 1,
    "i4": -(2**31) + 1,
    "u4": 2**32 - 1,
    "i8": -(2**63) + 2,
    "u8": 2**64 - 2,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}


def is_number(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of netCDF's ten numeric types, in either byte order."""
    return dtype.str[1:] in _DEFAULT_FILLS


def as_cell(value: Any, dtype: np.dtype[Any]) -> Any:
    """One value in the type of an array, or None if no cell of it could equal that value.

    A Python float is rounded to the array's precision, as it would be in a comparison.
    """
    values = np.asarray(value, object if isinstance(value, str | bytes | dict | list) else None)
    if values.size != 1:
        return None
    item = values.ravel()[0]
    if is_text(dtype):
        if not isinstance(item, str | bytes):
            return None
        if dtype.kind != "S":
            return decode_text(item) if isinstance(item, bytes) else str(item)
        stored = (item if isinstance(item, bytes) else encode_text(item)).rstrip(b"\0")
        return stored if len(stored) <= dtype.itemsize else None
    if dtype.kind not in "biufc":
        return item if values.dtype == dtype and not dtype.hasobject else None
    number = np.asarray(item)
    if number.ndim or number.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        return None
    with np.errstate(all="ignore"):
        cell = number.astype(dtype.str[1:])[()]
    rounds = type(value) is float and dtype.kind == "f" and np.isfinite(cell)
    same = cell.item() == number.item() or (np.isnan(cell) and np.isnan(number))
    return cell if rounds or same else None


def default_fill(dtype: np.dtype[Any]) -> Values:
    """What netCDF puts in an unwritten cell of a variable that has no `_FillValue`."""
    if is_number(dtype):
        return np.array(_DEFAULT_FILLS[dtype.str[1:]], dtype)
    return np.array("", dtype) if dtype.kind == "O" else np.zeros((), dtype)
