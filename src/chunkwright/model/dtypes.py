"""The types that NumPy lacks, marked as h5py marks them, and text as it is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

TEXT = np.dtype("O", metadata={"vlen": str})
"""NC_STRING, marked as h5py marks it."""


def dtype_metadata(dtype: np.dtype[Any]) -> Mapping[str, Any]:
    """What h5py notes on a dtype for the types that NumPy lacks: "vlen", "enum" and "ref"."""
    return dtype.metadata or {}


def is_text(dtype: np.dtype[Any]) -> bool:
    """Whether values of this type are strings, of fixed or variable length."""
    if dtype.kind != "O":
        return dtype.kind in "SUT"
    item = dtype_metadata(dtype).get("vlen", str)
    return "ref" not in dtype_metadata(dtype) and (item is str or item is bytes)


def enum_dtype(base: np.dtype[Any], labels: Mapping[str, int], name: str | None) -> np.dtype[Any]:
    """An enum over `base`, marked as h5py marks it, and named where xarray looks for it."""
    named = {"enum_name": name} if name else {}
    return np.dtype(base.str, metadata={"enum": dict(labels), **named})


class FixedUtf8(np.bytes_):  # type: ignore[misc]
    """Text of a fixed width that is marked as UTF-8. By that mark PyTables tells it from bytes."""


def is_fixed_utf8(value: Any) -> bool:
    """Whether it is such text, an array of it, or h5py's `Empty` of that type."""
    dtype = getattr(value, "dtype", TEXT)
    return isinstance(value, FixedUtf8) or dtype_metadata(dtype).get("h5py_encoding") == "utf-8"


class LossyText(str):
    """Text that was not UTF-8. It reads as netCDF4 shows it, and is copied as it was stored."""

    stored: bytes


def decode_text(stored: bytes) -> str:
    """Stored bytes as text, without NULs. Bytes that are not UTF-8 give a `LossyText`."""
    try:
        return stored.decode().replace("\0", "")
    except UnicodeDecodeError:
        text = LossyText(stored.decode(errors="replace").replace("\0", ""))
        text.stored = stored
        return text


def encode_text(text: str) -> bytes:
    """The bytes to store for `text`: those that it was read from, if they are known."""
    return text.stored if isinstance(text, LossyText) else text.encode(errors="surrogateescape")
