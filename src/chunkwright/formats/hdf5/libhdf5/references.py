"""References inside values: finding them, following them, and pointing them elsewhere.

A reference holds an address in its own file, so copying its bytes to another file breaks it.
"""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from h5py import h5r, h5s, h5t
from h5py._objects import ObjectID

from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, call, open_at, opened, pointer
from chunkwright.formats.hdf5.libhdf5.cells import Cells, has_references, parts, sequences
from chunkwright.formats.hdf5.libhdf5.objects import ObjectId, ObjectIds

# The three types of reference differ in size: to an object, to a region, and, since HDF5 1.12,
# one that can point at either of those or at an attribute.
_OBJECT_NBYTES, _REGION_NBYTES = 8, 12
_NEW_REGION, _NEW_ATTRIBUTE = 3, 4


class Referent(NamedTuple):
    """What a reference points at."""

    identity: ObjectId
    region: h5s.SpaceID | None = None
    attribute: bytes | None = None


def each_reference(type_id: h5t.TypeID, cells: Cells) -> Iterator[Cells]:
    """A view of the bytes of each reference that is not null, however deeply it is nested."""
    for part, view in parts(type_id, cells):
        if isinstance(part, h5t.TypeReferenceID):
            for index in np.argwhere(view.any(axis=-1)).tolist():
                yield view[tuple(index)]
        elif isinstance(part, h5t.TypeVlenID) and has_references(part):
            item = part.get_super()
            for sequence in sequences(item, view):
                yield from each_reference(item, sequence)


def follow(reference: Cells, file: ObjectID, identify: ObjectIds) -> Referent | None:
    """What a reference points at, or None if it dangles. A bare address is not checked."""
    if reference.size == _OBJECT_NBYTES:
        return Referent(ObjectId(identify(file).file, int(reference.view(np.uint64)[0])))
    at = pointer(reference)
    try:
        if reference.size == _REGION_NBYTES:
            node = opened("H5Rdereference2", file, DEFAULT, h5r.DATASET_REGION, at)
            return Referent(identify(node), opened("H5Rget_region", file, h5r.DATASET_REGION, at))
        return _follow_new(at, identify(opened("H5Ropen_object", at, DEFAULT, DEFAULT)))
    except OSError:
        return None


def _follow_new(at: ctypes.c_void_p, identity: ObjectId) -> Referent:
    kind = call("H5Rget_type", at)
    if kind == _NEW_REGION:
        return Referent(identity, opened("H5Ropen_region", at, DEFAULT, DEFAULT))
    if kind == _NEW_ATTRIBUTE:
        name = ctypes.create_string_buffer(1 << 16)
        call("H5Rget_attr_name", at, name, ctypes.c_size_t(len(name)))
        return Referent(identity, attribute=name.value)
    return Referent(identity)


def clear(reference: Cells) -> None:
    if reference.size > _REGION_NBYTES:
        call("H5Rdestroy", pointer(reference))
    reference[:] = 0


def point(reference: Cells, file: ObjectID, address: int, referent: Referent) -> None:
    """Make a reference point at the same part of the object at `address` in `file`."""
    if reference.size == _OBJECT_NBYTES:
        reference.view(np.uint64)[0] = address
        return
    clear(reference)
    at, node = pointer(reference), open_at(file, address)
    if reference.size == _REGION_NBYTES:
        call("H5Rcreate", at, node, b".", h5r.DATASET_REGION, referent.region)
    elif referent.region is not None:
        call("H5Rcreate_region", node, b".", referent.region, DEFAULT, at)
    elif referent.attribute is not None:
        call("H5Rcreate_attr", node, b".", referent.attribute, DEFAULT, at)
    else:
        call("H5Rcreate_object", node, b".", DEFAULT, at)
