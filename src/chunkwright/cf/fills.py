"""The values that stand in unwritten and missing cells, and how xarray spells them in Zarr.

A mask is CF's `_FillValue`, which marks missing data. In Zarr format 3 it is an attribute, with
floats in base64. In format 2 it is the array's own `fill_value`, which other writers set to zero
and mean nothing by.
"""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.model.dtypes import decode_text, encode_text, is_text
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Values

FILL_VALUE = "_FillValue"
NO_CELL = "left out these attributes, as no cell of their array can have that value"
MISSING_VALUE = "missing_value"
_FLOAT_WORDS = ("NaN", "Infinity", "-Infinity")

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


def declared_mask(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Any:
    """The `_FillValue` as a cell of the array, or None if there is none that a cell could be."""
    if FILL_VALUE not in attrs:
        return None
    values = np.ravel(np.asarray(attrs[FILL_VALUE], object))
    if values.size == 1 and isinstance(values[0], float):
        return as_cell(float(values[0]), dtype)  # A double beside float32 means the nearest one.
    cell = as_cell(attrs[FILL_VALUE], dtype)
    if cell is None and dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
        unsigned = as_cell(attrs[FILL_VALUE], np.dtype(f"u{dtype.itemsize}"))
        return None if unsigned is None else unsigned.view(f"i{dtype.itemsize}")
    return cell


def xarray_opens(spec: ArraySpec) -> bool:
    """Whether it has the dimension names that xarray needs. If not, its fill masks nothing."""
    return any(spec.dims) or not spec.dims


def v2_fill_is_mask(spec: ArraySpec, attrs: Mapping[str, Any]) -> bool:
    """Whether a fill marks missing data. Zero, every writer's default, does so only if packed."""
    if spec.fill_value is None or not xarray_opens(spec) or spec.dtype.kind not in "iufSUTO":
        return False
    if spec.dtype.kind in "UT" and spec.fill_value == "0":
        return False  # zarr-python 2 gave text its default too.
    return bool(spec.fill_value) or "scale_factor" in attrs or "add_offset" in attrs


def without_nan(spelled: Any) -> Any:
    """A `missing_value` in JSON as numbers that mask the same cells, or None if none is needed.

    NaN is missing anyway. Beside text, even the other numbers of a list would mask nothing.
    """
    items = spelled if isinstance(spelled, list) else [spelled]
    kept = [float(each) if each in _FLOAT_WORDS else each for each in items if each != "NaN"]
    return kept if len(kept) > 1 else next(iter(kept), None)


def mask_to_json(mask: Any, dtype: np.dtype[Any]) -> Any:
    """The attribute in format 3, or None for a type for which xarray would fail to read it."""
    match dtype.kind:
        case "b" | "i" | "u":
            return mask.item()
        case "f":
            return _to_base64(mask)
        case "c":
            return [_to_base64(mask.real), _to_base64(mask.imag)]
    return None


def mask_from_json(value: Any, dtype: np.dtype[Any]) -> Any:
    """A cell, from xarray's spelling or a plain one; the value itself if it is neither."""
    try:
        if dtype.kind == "f":
            return dtype.type(_to_float(value))
        if dtype.kind == "c":
            return dtype.type(complex(*map(_to_float, value)))
    except (ValueError, TypeError, OverflowError, struct.error):
        return value
    cell = as_cell(value, dtype)
    return value if cell is None else cell


def _to_base64(number: Any) -> str:
    return base64.standard_b64encode(struct.pack("<d", number)).decode()


def _to_float(value: Any) -> float:
    if isinstance(value, str) and value not in _FLOAT_WORDS:
        value = struct.unpack("<d", base64.standard_b64decode(value))[0]
    return float(value)
