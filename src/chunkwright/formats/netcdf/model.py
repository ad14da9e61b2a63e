"""What netCDF's data model fixes, whichever format stores it: types, fills, names and text."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.geometry.types import Values

FILL_VALUE = "_FillValue"
MAX_NAME_NBYTES = 255

TEXT = np.dtype("O", metadata={"vlen": str})
"""NC_STRING, marked as h5py marks it."""

RESERVED_ATTRS = frozenset(
    {
        "CLASS",
        "DIMENSION_LIST",
        "NAME",
        "REFERENCE_LIST",
        "_ARRAY_DIMENSIONS",
        "_Codecs",
        "_Format",
        "_IsNetcdf4",
        "_NCProperties",
        "_Netcdf4Coordinates",
        "_Netcdf4Dimid",
        "_SuperblockVersion",
        "_nc3_strict",
    }
)
"""The netCDF library keeps these for itself, and shows none of them as an attribute."""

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
_ILLEGAL_IN_NAME = re.compile(r"^[^\w\x80-\U0010ffff]|[\x00-\x1f\x7f/\ud800-\udfff]| \Z")


def is_number(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of netCDF's ten numeric types, in either byte order."""
    return dtype.str[1:] in _DEFAULT_FILLS


def marks(dtype: np.dtype[Any]) -> Mapping[str, Any]:
    """What h5py notes on a dtype for the types that NumPy lacks: "vlen", "enum" and "ref"."""
    return dtype.metadata or {}


def is_text(dtype: np.dtype[Any]) -> bool:
    if dtype.kind != "O":
        return dtype.kind in "SUT"
    item = marks(dtype).get("vlen", str)
    return "ref" not in marks(dtype) and (item is str or item is bytes)


def enum_dtype(base: np.dtype[Any], labels: Mapping[str, int], name: str | None) -> np.dtype[Any]:
    """Marked as h5py marks an enum, with the type's name where xarray keeps it."""
    named = {"enum_name": name} if name else {}
    return np.dtype(base.str, metadata={"enum": dict(labels), **named})


def type_fault(dtype: np.dtype[Any]) -> str | None:
    """Why netCDF-4 cannot hold values of this type, or None if it can."""
    if dtype.names:
        fields = [dtype[name].base for name in dtype.names]
        if all(not field.hasobject and not type_fault(field) for field in fields):
            return None
        return "a field of a netCDF record must hold numbers or single characters"
    if dtype.kind == "O":
        item = marks(dtype).get("vlen")
        known = is_text(dtype) or (item is not None and is_number(np.dtype(item)))
    else:
        known = is_number(dtype) or dtype.str[1:] in ("S1", "c8", "c16")
    return None if known else f"netCDF has no type like {dtype}"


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


def legal_name(name: str) -> str:
    """The name itself if netCDF allows it, or else the nearest that it does."""
    # The library composes accents before it looks a name up, and so finds no other spelling.
    legal = _ILLEGAL_IN_NAME.sub("_", unicodedata.normalize("NFC", name)) or "_"
    return legal.encode()[:MAX_NAME_NBYTES].decode(errors="ignore")


class LossyText(str):
    """Text that was not UTF-8. It reads as netCDF4 shows it, and is copied as it was stored."""

    stored: bytes


def decode_text(stored: bytes) -> str:
    try:
        return stored.decode().replace("\0", "")
    except UnicodeDecodeError:
        text = LossyText(stored.decode(errors="replace").replace("\0", ""))
        text.stored = stored
        return text


def encode_text(text: str) -> bytes:
    return text.stored if isinstance(text, LossyText) else text.encode(errors="surrogateescape")


def attribute_value(name: str, values: Values) -> Any:
    """A flat array of characters or numbers, as netCDF4 gives it for an attribute."""
    if values.dtype.kind == "S":
        return values.tobytes() if name == FILL_VALUE else decode_text(values.tobytes())
    values = values.astype(values.dtype.newbyteorder("="))
    return values[0] if values.size == 1 else values
