"""What a netCDF-4 file may hold if it declares the classic model (NETCDF4_CLASSIC).

netCDF's tools reject such a file, or miss parts of it, once it holds anything else.
"""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from chunkwright.errors import UnsupportedError
from chunkwright.formats.netcdf.model import marks

MARKER = b"_nc3_strict"
_TYPES = "has only int8, int16, int32, float32, float64 and characters"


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
    return dtype.str[1:] in ("i1", "i2", "i4", "f4", "f8", "S1") and "enum" not in marks(dtype)
