"""The types, names, attributes and filters that netCDF and its classic model allow.

netCDF's tools reject a file that holds anything else, or miss parts of it.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from chunkwright.cf.fills import FILL_VALUE, is_number
from chunkwright.errors import UnsupportedError
from chunkwright.model.compression import Compression
from chunkwright.model.dtypes import decode_text, dtype_metadata, is_text
from chunkwright.model.messages import warn
from chunkwright.model.types import Values

_MAX_NAME_NBYTES = 255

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
_ILLEGAL_IN_NAME = r"^(?=[\x00-\x7f])\W|[\x00-\x1f\x7f/\ud800-\udfff]| \Z"

MARKER = b"_nc3_strict"
"""The root attribute of a netCDF-4 file that keeps to the classic model."""
_TYPES = "has only int8, int16, int32, float32, float64 and characters"

_BUILT_IN_FILTERS = frozenset(
    {"none", "gzip", "szip", "nbit", "scaleoffset", "zstd", "bzip2", "blosc"}
)


def type_fault(dtype: np.dtype[Any]) -> str | None:
    """Why netCDF-4 cannot hold values of this type, or None if it can."""
    if dtype.names:
        fields = [dtype[name].base for name in dtype.names]
        if all(not field.hasobject and not type_fault(field) for field in fields):
            return None
        return "a field of a netCDF record must hold numbers or single characters"
    if dtype.kind == "O":
        item = dtype_metadata(dtype).get("vlen")
        known = is_text(dtype) or (item is not None and is_number(np.dtype(item)))
    else:
        known = is_number(dtype) or dtype.str[1:] in ("S1", "c8", "c16")
    return None if known else f"netCDF has no type like {dtype}"


def legal_name(name: str) -> str:
    """The name itself if netCDF allows it, or else the nearest that it does."""
    # The library composes accents before it looks a name up, and so finds no other spelling.
    legal = re.sub(_ILLEGAL_IN_NAME, "_", unicodedata.normalize("NFC", name)) or "_"
    return legal.encode()[:_MAX_NAME_NBYTES].decode(errors="ignore")


def attribute_value(name: str, values: Values) -> Any:
    """A flat array of characters or numbers, as netCDF4 gives it for an attribute."""
    if values.dtype.kind == "S":
        return values.tobytes() if name == FILL_VALUE else decode_text(values.tobytes())
    values = values.astype(values.dtype.newbyteorder("="))
    return values[0] if values.size == 1 else values


def outside_model(action: str, rule: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot {action}: the file keeps to netCDF's classic model, which {rule}. "
        "Keep to that, or leave the model first with `nccopy -k nc4`."
    )


def classic_attribute(stored: Any, action: str) -> Any:
    """An attribute in a type of the model. Integers become int32 if that changes no value."""
    dtype = stored.dtype
    if dtype.kind == "S" or _is_classic(dtype):
        return stored
    if dtype.kind in "iu":
        if isinstance(stored, h5py.Empty):
            return h5py.Empty("i4")
        if np.array_equal(narrow := stored.astype("i4"), stored):
            return narrow
    raise outside_model(action, "has no lists of text" if dtype.hasobject else _TYPES)


def check_variable(dtype: np.dtype[Any], unlimited: Sequence[bool], label: str) -> None:
    if not _is_classic(dtype):
        raise outside_model(f"create {label} of type {dtype}", _TYPES)
    if any(unlimited[1:]):
        raise outside_model(f"create {label}", "lets only the first axis be unlimited")


def _is_classic(dtype: np.dtype[Any]) -> bool:
    is_enum = "enum" in dtype_metadata(dtype)
    return dtype.str[1:] in ("i1", "i2", "i4", "f4", "f8", "S1") and not is_enum


class FilterCheck:
    """Warns once for each filter of a netCDF file that stock netCDF4 cannot read."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._named: set[str] = set()

    def __call__(self, path: str, compression: Compression | None) -> None:
        if compression is None:
            return
        name = "blosc:snappy" if compression.inner == "snappy" else compression.name
        if name not in _BUILT_IN_FILTERS and name not in self._named:
            self._named.add(name)
            warn(
                f"stock netCDF4 cannot read {path!r} in {self._label}, nor any other array "
                f"with the {name} filter, without a plugin. Every netCDF-4 reader has gzip."
            )
