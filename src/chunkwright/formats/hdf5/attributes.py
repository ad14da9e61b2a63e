"""An HDF5 object's attributes."""

from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from chunkwright.errors import MissingObjectError, WrongTypeError
from chunkwright.formats.hdf5.backing import numpy_dtype
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5.failures import translated

_BOOKKEEPING = frozenset({"DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST"})
"""They say what `dims` says."""


class FixedUtf8(np.bytes_):  # type: ignore[misc]
    """Text of a fixed width that is marked as UTF-8. By that mark PyTables tells it from bytes."""


class Hdf5Attributes(Mapping[str, Any]):
    """Read one at a time, so that one which h5py cannot read does not hide the others."""

    def __init__(self, node: h5py.HLObject, file: Hdf5File, label: str) -> None:
        self._attrs, self._file, self._label = node.attrs, file, label
        with file.guard(), translated("read the attributes of", label):
            self._names = {
                name if isinstance(name, str) else name.decode(errors="surrogateescape"): name
                for name in self._attrs
                if name not in _BOOKKEEPING
            }

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise MissingObjectError(f"{self._label} has no attribute {name!r}")
        with self._file.guard(), translated(f"read the attribute {name!r} of", self._label):
            try:
                return self._attrs[self._names[name]]
            except (TypeError, ValueError):
                type_id = self._attrs.get_id(self._names[name]).get_type()
                numpy_dtype(type_id, f"the attribute {name!r} of {self._label}")
                raise

    def for_copy(self) -> dict[str, Any]:
        """All the values, with what h5py leaves unsaid about their types."""
        values = dict(self)
        with self._file.guard(), translated("read the attributes of", self._label):
            for name, value in values.items():
                if isinstance(value, np.bytes_):
                    stored = self._attrs.get_id(self._names[name]).get_type()
                    if stored.get_class() == h5t.STRING and stored.get_cset() == h5t.CSET_UTF8:
                        values[name] = FixedUtf8(value)
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def storable(value: Any, name: str, label: str) -> Any:
    """`value` in a form that h5py takes. It is checked first, so that a failure changes nothing."""
    if isinstance(value, FixedUtf8):
        return np.array(bytes(value), h5py.string_dtype("utf-8", max(len(value), 1)))
    if isinstance(value, h5py.Empty | h5py.Reference | np.bytes_):
        return value
    if isinstance(value, bytes) and b"\0" not in value:
        return value
    try:
        array = np.asarray(value, object if isinstance(value, bytes) else None)
        if array.dtype.kind in "UT" or (array.dtype == object and not array.dtype.metadata):
            texts = array.ravel().tolist() if array.ndim else [value]
            if not all(isinstance(text, str | bytes) for text in texts):
                raise TypeError
            if any(b"\0" in (text.encode() if isinstance(text, str) else text) for text in texts):
                raise TypeError
            return np.array(texts, h5py.string_dtype()).reshape(array.shape)
        h5t.py_create(array.dtype, logical=True)
    except (TypeError, ValueError):
        raise WrongTypeError(
            f"cannot store {value!r:.60} as the attribute {name!r} of {label}. HDF5 takes numbers, "
            "text without NUL, and regular arrays of those; write anything else as JSON text."
        ) from None
    return array
