"""An HDF5 object's attributes, and the names that some of them give to an array's axes."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5r, h5t

from chunkwright.errors import MissingObjectError, WrongTypeError
from chunkwright.formats.hdf5.backing import numpy_dtype
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.bitfields import has_bitfield, memory_type
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, translated
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.model.dtypes import FixedUtf8
from chunkwright.model.tree import split

_BOOKKEEPING = frozenset({"DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST"})
"""They say what `dims` says."""

AXIS_ATTRIBUTES = frozenset({b"CLASS", b"DIMENSION_LABELS", b"DIMENSION_LIST"})
"""Those from which `axis_names` takes names."""


class StoredAttributes(Mapping[str, Any]):
    """An object's attributes, read one at a time, so that an unreadable one hides no other."""

    def __init__(self, node: ObjectID, file: Hdf5File, label: str) -> None:
        self._node, self._file, self._label = node, file, label
        with file.guard(), translated("read the attributes of", label):
            self._names = self._list()

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise MissingObjectError(f"{self._label} has no attribute {name!r}")
        with self._file.guard(), translated(f"read the attribute {name!r} of", self._label):
            return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @abstractmethod
    def _list(self) -> dict[str, Any]:
        """The names that are shown, in order, each with its stored form."""

    @abstractmethod
    def _read(self, name: str) -> Any: ...


class Hdf5Attributes(StoredAttributes):
    """Attributes as h5py gives them."""

    def __init__(self, node: h5py.HLObject, file: Hdf5File, label: str) -> None:
        self._attrs = node.attrs
        super().__init__(node.id, file, label)

    def _list(self) -> dict[str, Any]:
        shown = (name for name in self._attrs if name not in _BOOKKEEPING)
        return {name if isinstance(name, str) else text(name): name for name in shown}

    def _read(self, name: str) -> Any:
        try:
            return self._attrs[self._names[name]]
        except (TypeError, ValueError):
            type_id = self._attrs.get_id(self._names[name]).get_type()
            numpy_dtype(type_id, f"the attribute {name!r} of {self._label}")
            raise
        except OSError:
            attribute = self._attrs.get_id(self._names[name])
            if not has_bitfield(attribute.get_type()) or attribute.dtype.hasobject:
                raise
            values = np.zeros(attribute.shape, attribute.dtype)
            attribute.read(values, memory_type(attribute.get_type()))
            return values[()]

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
            if not all(isinstance(each, str | bytes) for each in texts):
                raise TypeError
            if any(b"\0" in (each.encode() if isinstance(each, str) else each) for each in texts):
                raise TypeError
            return np.array(texts, h5py.string_dtype()).reshape(array.shape)
        h5t.py_create(array.dtype, logical=True)
    except (TypeError, ValueError):
        raise WrongTypeError(
            f"cannot store {value!r:.60} as the attribute {name!r} of {label}. HDF5 takes numbers, "
            "text without NUL, and regular arrays of those; write anything else as JSON text."
        ) from None
    return array


def axis_names(path: str, node: h5d.DatasetID, rank: int) -> tuple[str | None, ...]:
    """Each axis's label or, failing that, the name of the scale that is attached to it.

    Any program may have written these attributes, with any type and shape. One that makes no sense
    gives no name, and is no reason to refuse the values.
    """
    names: list[str | None] = [None] * rank
    # libhdf5's own test for a scale can corrupt memory if this attribute is not as it expects.
    if rank == 1 and _texts(node, b"CLASS") == ["DIMENSION_SCALE"]:
        names[0] = split(path)[1]
    for axis, scales in enumerate(_items(node, b"DIMENSION_LIST")[:rank]):
        names[axis] = _scale_name(node, scales) or names[axis]
    for axis, label in enumerate(_texts(node, b"DIMENSION_LABELS")[:rank]):
        names[axis] = label or names[axis]
    return tuple(names)


def _texts(node: h5d.DatasetID, name: bytes) -> list[str]:
    items = (text(each) if isinstance(each, bytes) else each for each in _items(node, name))
    return [each for each in items if isinstance(each, str)]


def _items(node: h5d.DatasetID, name: bytes) -> list[object]:
    with suppress(*LIBRARY_ERRORS):
        if h5a.exists(node, name):
            return list(np.ravel(h5py.Dataset(node).attrs[name]).tolist())
    return []


def _scale_name(node: h5d.DatasetID, scales: object) -> str | None:
    """Tools that copy objects leave these references dangling."""
    if isinstance(scales, np.ndarray) and scales.size:
        with suppress(*LIBRARY_ERRORS):
            return split(text(h5r.get_name(scales.flat[0], node) or b""))[1]
    return None
