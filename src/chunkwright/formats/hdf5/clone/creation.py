"""The ways in which the copy of an array comes to be."""

import errno
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from h5py import h5a, h5d, h5f, h5g, h5i, h5o, h5p, h5s, h5t

from chunkwright.errors import FileError
from chunkwright.formats.hdf5.capi import set_oldest_format
from chunkwright.formats.hdf5.cells import SMALL_NBYTES, is_plain, is_text
from chunkwright.formats.hdf5.clone.storage import Original
from chunkwright.formats.hdf5.filters import missing_filters
from chunkwright.formats.hdf5.objects import attribute_names
from chunkwright.geometry.types import Shape
from chunkwright.units import format_size

_MERGE_COMMITTED_TYPES = 0x0040
_FEW_SLOTS = 1024
_MOST_SLOTS = 2**22
"""Beyond this an array is most likely sparse, and a slot for each chunk takes over 32 MiB."""
_FEW_NBYTES = 64
"""Room for a few pointers to strings, which may be of any length."""


def create_array(
    parent: h5g.GroupID,
    name: bytes,
    type_id: h5t.TypeID,
    space: h5s.SpaceID,
    dcpl: h5p.PropDCID,
    lcpl: h5p.PropLCID,
) -> h5d.DatasetID:
    if dcpl.get_layout() != h5d.CHUNKED:
        return h5d.create(parent, name, type_id, space, dcpl, lcpl)
    limits = space.get_simple_extent_dims(maxdims=True)
    with _fitting_index(parent, space.shape, limits, dcpl.get_chunk()):
        if all(length <= limit for length, limit in zip(dcpl.get_chunk(), limits, strict=True)):
            return h5d.create(parent, name, type_id, space, dcpl, lcpl)
        # HDF5 lets a chunk be longer than its axis can grow only if the array starts empty.
        empty = h5s.create_simple((0,) * len(limits), limits)
        array = h5d.create(parent, name, type_id, empty, dcpl, lcpl)
        array.set_extent(space.shape)
        return array


@contextmanager
def _fitting_index(
    parent: h5g.GroupID, shape: Shape, limits: Shape, chunks: Shape
) -> Iterator[None]:
    """Have an array's chunks indexed by a B-tree, if most of a newer index would stay empty.

    From the format of HDF5 1.10 on, an index has a slot for every chunk that fixed limits allow.
    """
    reach = tuple(
        n if most == h5s.UNLIMITED else most for n, most in zip(shape, limits, strict=True)
    )
    slots, used = (
        math.prod(-(-n // chunk) for n, chunk in zip(each, chunks, strict=True))
        for each in (reach, shape)
    )
    if slots <= min(_FEW_SLOTS + 4 * used, _MOST_SLOTS) or limits.count(h5s.UNLIMITED) > 1:
        yield
        return
    file = h5i.get_file_id(parent)
    oldest = file.get_access_plist().get_libver_bounds()[0]
    set_oldest_format(file, min(oldest, h5f.LIBVER_V18))
    try:
        yield
    finally:
        set_oldest_format(file, oldest)


def is_self_contained(array: Original) -> bool:
    """Whether an array is small, and neither it nor an attribute points at another object.

    HDF5 can copy such a one whole, in a fraction of the time that it takes to make it again.
    """
    dcpl = array.dcpl
    return (
        not array.lies_outside
        and not dcpl.get_attr_creation_order()
        and dcpl.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED
        and _stands_alone(array.type)
        and _is_small(array)
        and all(
            _stands_alone(h5a.open(array.id, name).get_type())
            for name, _ in attribute_names(array.id, dcpl)
        )
    )


def _is_small(array: Original) -> bool:
    plain = is_plain(array.type)
    if array.chunks is None:
        return bool(array.id.get_storage_size() <= (SMALL_NBYTES if plain else _FEW_NBYTES))
    nbytes = array.space.get_simple_extent_npoints() * array.type.get_size()
    few = nbytes <= SMALL_NBYTES and array.id.get_storage_size() <= SMALL_NBYTES
    return plain and few and not missing_filters(array.dcpl)


def _stands_alone(type_id: h5t.TypeID) -> bool:
    return not type_id.committed() and (is_text(type_id) or is_plain(type_id))


def copy_as_stored(
    old: Original, location: str, parent: h5g.GroupID, name: bytes, lcpl: h5p.PropLCID
) -> h5d.DatasetID:
    """Only this keeps a filter's settings: creating an array lets the filter rewrite them."""
    # A full disk would show only when HDF5 has done, with all the rest held in memory.
    folder = os.path.dirname(os.path.realpath(location))
    if (nbytes := old.id.get_storage_size()) > shutil.disk_usage(folder).free:
        raise FileError(
            errno.ENOSPC,
            f"cannot write {location!r}: there is no space for the "
            f"{format_size(nbytes)} of {old.label}. Free some, or choose another disk.",
        )
    options = h5p.create(h5p.OBJECT_COPY)
    options.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG | _MERGE_COMMITTED_TYPES)
    h5o.copy(old.id, b".", parent, name, options, lcpl)
    return h5d.open(parent, name)
