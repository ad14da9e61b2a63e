"""Short cuts for plain attributes and small plain arrays, of which a file may have thousands.

h5py's object for an identifier costs more than most of the calls that it is made for, so these work
on bare identifiers. They decline whatever is unusual or fails to read, and their callers then take
the usual way, which also words the error.
"""

import math
from collections.abc import Container, Hashable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint, c_uint64, create_string_buffer
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from h5py import h5, h5a, h5d, h5s, h5t
from h5py._objects import ObjectID, phil

from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, _function, call, has
from chunkwright.formats.hdf5.libhdf5.cells import SMALL_NBYTES
from chunkwright.formats.hdf5.libhdf5.objects import has_attribute_heap
from chunkwright.model.types import Shape

_NUMBERS = (h5t.INTEGER, h5t.FLOAT)
_Lengths = c_uint64 * 32


class _Id(c_int64):
    """An identifier. ctypes leaves a subclass as it is, ready for the next call."""


class _Library:
    """libhdf5's functions as attributes, with no check of their results."""

    def __getattr__(self, name: str) -> Any:
        opens = name.endswith(("open", "get_type", "get_space", "get_create_plist", "create2"))
        sizes = name.endswith(("get_size", "storage_size", "npoints"))
        found = _function(name, _Id if opens else c_int64 if sizes else c_int)
        setattr(self, name, found)
        return found


_lib = _Library()


class SmallArray(NamedTuple):
    """A small array of numbers or fixed text, whose attributes point at no other object."""

    kind: Hashable
    """Equal for arrays that have the same type and creation properties, and that keep ordered
    attributes in the same place."""
    shape: Shape
    limits: Shape
    """Its greatest shape, with `h5s.UNLIMITED` for an axis that has none."""


def small_array(dataset: h5d.DatasetID, without: Container[bytes]) -> SmallArray | None:
    """Describe a plain array. None for any other, or if it has an attribute in `without`."""
    if not has("H5Pencode2"):  # It came with HDF5 1.12.
        return None
    node, names = _Id(dataset.id), list[bytes]()
    with phil:
        type_id, space = _lib.H5Dget_type(node), _lib.H5Dget_space(node)
        try:
            encoded_type, extent = _encoded_type(type_id), _extent(space)
            itemsize = _lib.H5Tget_size(type_id)
        finally:
            _lib.H5Tclose(type_id)
            _lib.H5Sclose(space)
        if not (encoded_type and extent and 0 < math.prod(extent[0]) * itemsize <= SMALL_NBYTES):
            return None
        if _lib.H5Dget_storage_size(node) > SMALL_NBYTES:
            return None
        try:
            h5a.iterate(dataset, names.append, order=h5.ITER_NATIVE)
        except (OSError, RuntimeError):
            return None
        if any(name in without or not _stands_alone(node, name) for name in names):
            return None
        dcpl = _lib.H5Dget_create_plist(node)
        try:
            properties = _encoded_properties(dcpl)
            _lib.H5Pget_attr_creation_order(dcpl, byref(ordered := c_uint()))
        finally:
            _lib.H5Pclose(dcpl)
    try:
        in_heap = bool(ordered.value) and has_attribute_heap(dataset)
    except (OSError, RuntimeError):
        return None
    return SmallArray((encoded_type, properties, in_heap), *extent) if properties else None


def copy_attribute(source: ObjectID, target: ObjectID, name: bytes) -> bool:
    """Copy an attribute of numbers or fixed text, under an ASCII name. False for any other."""
    with phil:
        old = _lib.H5Aopen(_Id(source.id), name, DEFAULT)
        type_id, space = _lib.H5Aget_type(old), _lib.H5Aget_space(old)
        try:
            if not ((encoded_type := _encoded_type(type_id)) and (extent := _extent(space))):
                return False
            values = create_string_buffer(math.prod(extent[0]) * _lib.H5Tget_size(type_id))
            if not len(values) or _lib.H5Aread(old, type_id, values) < 0:
                return False
        finally:
            _lib.H5Tclose(type_id)
            _lib.H5Sclose(space)
            _lib.H5Aclose(old)
        # The source's own type and space may hold the address of a message that its file shares.
        return _create(target, name, _type(encoded_type), _space(*extent), values)


def add_attribute(node: ObjectID, name: str, value: object) -> bool:
    """Store a small array of numbers or fixed text under a new ASCII name. False for any other."""
    if type(value) is not np.ndarray or value.dtype.kind not in "iufS" or value.dtype.metadata:
        return False
    if not (0 < value.nbytes <= SMALL_NBYTES and isinstance(name, str) and name.isascii()):
        return False
    with phil:
        if _lib.H5Aexists(_Id(node.id), stored_name := name.encode()):
            return False
        space = _space(value.shape, value.shape)
        return _create(node, stored_name, _type_of(value.dtype), space, value.tobytes())


def _create(
    node: ObjectID, name: bytes, type_id: h5t.TypeID, space: h5s.SpaceID, values: object
) -> bool:
    own = _Id(type_id.id)
    new = _lib.H5Acreate2(_Id(node.id), name, own, _Id(space.id), DEFAULT, DEFAULT)
    if new.value < 0:
        return False
    try:
        call("H5Awrite", new, own, values)
    finally:
        call("H5Aclose", new)
    return True


def _stands_alone(node: _Id, name: bytes) -> bool:
    attribute = _lib.H5Aopen(node, name, DEFAULT)
    type_id = _lib.H5Aget_type(attribute)
    try:
        plain = _lib.H5Tget_class(type_id) in (*_NUMBERS, h5t.STRING)
        return plain and not _lib.H5Tcommitted(type_id)
    finally:
        _lib.H5Tclose(type_id)
        _lib.H5Aclose(attribute)


def _encoded_type(type_id: _Id) -> bytes | None:
    """The description of a type of numbers or fixed text, unless it is an object of its file."""
    kind = _lib.H5Tget_class(type_id)
    fixed = kind in _NUMBERS or (kind == h5t.STRING and not _lib.H5Tis_variable_str(type_id))
    if not fixed or _lib.H5Tcommitted(type_id):
        return None
    return _encoded(_lib.H5Tencode, type_id)


def _encoded_properties(dcpl: _Id) -> bytes | None:
    if _lib.H5Pget_layout(dcpl) == h5d.VIRTUAL:
        return None
    return _encoded(_lib.H5Pencode2, dcpl, DEFAULT)


def _encoded(encode: Any, identifier: _Id, *rest: object) -> bytes | None:
    """Ask for the size first: H5Pencode2 overruns a buffer that is too short."""
    nbytes = c_size_t()
    if encode(identifier, None, byref(nbytes), *rest) < 0:
        return None
    room = create_string_buffer(nbytes.value)
    return None if encode(identifier, room, byref(nbytes), *rest) < 0 else room.raw


def _extent(space: _Id) -> tuple[Shape, Shape] | None:
    """A space's shape and limits. None if it has no cells."""
    shape, limits = _Lengths(), _Lengths()
    rank = _lib.H5Sget_simple_extent_dims(space, shape, limits)
    if rank < 0 or _lib.H5Sget_simple_extent_npoints(space) < 1:
        return None
    return tuple(shape[:rank]), tuple(limits[:rank])


@lru_cache(256)
def _type(encoded: bytes) -> h5t.TypeID:
    return h5t.decode(encoded)


@lru_cache(256)
def _type_of(dtype: np.dtype[Any]) -> h5t.TypeID:
    return h5t.py_create(dtype, logical=True)


@lru_cache(256)
def _space(shape: Shape, limits: Shape) -> h5s.SpaceID:
    return h5s.create_simple(shape, limits) if shape else h5s.create(h5s.SCALAR)
