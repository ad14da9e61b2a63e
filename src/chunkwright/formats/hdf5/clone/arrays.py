"""How the copy of one array is stored and created, and how its values get there."""

import enum
import errno
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from h5py import h5a, h5d, h5f, h5g, h5i, h5o, h5p, h5s, h5t

from chunkwright.errors import FileError, UnsupportedError
from chunkwright.formats.hdf5.clone.properties import (
    Rebase,
    with_mappings,
    with_raw_files,
    without_storage,
)
from chunkwright.formats.hdf5.clone.refilter import keep_filters, replace_filters
from chunkwright.formats.hdf5.external import is_elsewhere, missing_sources
from chunkwright.formats.hdf5.filters import lossy_filters, missing_filters
from chunkwright.formats.hdf5.libhdf5.capi import oldest_format
from chunkwright.formats.hdf5.libhdf5.cells import SMALL_NBYTES, is_fixed_size, is_text
from chunkwright.formats.hdf5.libhdf5.chunk_caches import uncached
from chunkwright.formats.hdf5.libhdf5.objects import attribute_names, has_attribute_heap
from chunkwright.formats.hdf5.placement import NewIndex
from chunkwright.formats.hdf5.regions import stores_nothing
from chunkwright.model.messages import listing, warn
from chunkwright.model.spec import Relayout
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning.default import default_chunks

_USUAL_ALLOCATION = {h5d.CONTIGUOUS: h5d.ALLOC_TIME_LATE, h5d.CHUNKED: h5d.ALLOC_TIME_INCR}

_MERGE_COMMITTED_TYPES = 0x0040
_FEW_NBYTES = 64
"""Room for a few pointers to strings, which may be of any length."""


class SourceDataset(NamedTuple):
    """An array of the source, with what would be slow to ask for twice."""

    path: str
    file: str
    id: h5d.DatasetID
    type: h5t.TypeID
    space: h5s.SpaceID
    dcpl: h5p.PropDCID

    @property
    def label(self) -> str:
        return repr(self.path)

    @property
    def chunks(self) -> Shape | None:
        return self.dcpl.get_chunk() if self.dcpl.get_layout() == h5d.CHUNKED else None

    @property
    def lies_outside(self) -> bool:
        return is_elsewhere(self.dcpl)

    def unlimited_by(self, relayout: Relayout | None) -> "SourceDataset":
        """The same array, as if it had the relayout's unlimited axes already."""
        if relayout is None or not relayout.unlimited or _is_only_a_text_fill(self):
            return self
        limits = enumerate(self.space.get_simple_extent_dims(maxdims=True))
        wider = tuple(h5s.UNLIMITED if axis in relayout.unlimited else n for axis, n in limits)
        return self._replace(space=h5s.create_simple(self.space.shape, wider))


class CopyMethod(enum.Enum):
    VALUES = enum.auto()
    NOTHING = enum.auto()
    """The values stay in the other files that hold them."""
    BYTES = enum.auto()
    """The array is copied as it is stored, without a filter being run."""


def choose_storage(
    array: SourceDataset,
    relayout: Relayout | None,
    rebase: Rebase,
    *,
    follow_links: bool,
    consolidated: bool,
    amended: bool,
) -> tuple[h5p.PropDCID, CopyMethod]:
    relayout = relayout or Relayout(None)
    if array.lies_outside and not follow_links:
        return _left_outside(array, rebase), CopyMethod.NOTHING
    dcpl, layout = without_storage(array.dcpl, array.type), array.dcpl.get_layout()
    # Each layout has its own usual time to take space. Only a time that was chosen is kept.
    time = array.dcpl.get_alloc_time()
    if time != _USUAL_ALLOCATION.get(layout, time) and not consolidated:
        dcpl.set_alloc_time(time)
    chunks = _chunks(array, relayout)
    if chunks is None:
        if layout == h5d.COMPACT:
            dcpl.set_layout(layout)
        return dcpl, CopyMethod.VALUES
    if array.dcpl.get_nfilters() and not amended and _must_stay(array, chunks, relayout):
        return array.dcpl, CopyMethod.BYTES
    dcpl.set_chunk(chunks)
    if relayout.compression != "keep":
        replace_filters(dcpl, relayout.compression, array.type)
    elif dropped := keep_filters(array.dcpl, dcpl, array.type, chunks):
        warn(
            f"{array.label} is stored with gzip in place of {listing(dropped)}, which cannot be "
            "relied on to give the same values in the new chunks."
        )
    return dcpl, CopyMethod.VALUES


def _left_outside(array: SourceDataset, rebase: Rebase) -> h5p.PropDCID:
    missing = listing(missing_sources(array.id, array.file))
    if array.dcpl.get_layout() == h5d.VIRTUAL:
        if missing:
            warn(
                f"the virtual array {array.label} takes values from {missing}, which cannot be "
                "found. Other programs read fill there, from the source and from the copy."
            )
        return with_mappings(array.dcpl, array.type, rebase)
    if missing:
        warn(f"{array.label} is carried over as it is, though {missing} cannot be found.")
    return with_raw_files(array.dcpl, array.type, rebase)


def _chunks(array: SourceDataset, relayout: Relayout) -> Shape | None:
    shape: Shape | None = array.space.shape
    if not shape or _is_only_a_text_fill(array):
        return None
    limits: Shape = array.space.get_simple_extent_dims(maxdims=True)
    chunks = relayout.chunks or array.chunks
    if chunks is None and (limits != shape or relayout.compression not in ("keep", None)):
        unlimited = [axis for axis, limit in enumerate(limits) if limit > shape[axis]]
        chunks = default_chunks(shape, array.type.get_size(), unlimited=unlimited)
    if chunks is None or chunks == array.chunks:
        return chunks
    return tuple(max(1, min(pair)) for pair in zip(chunks, limits, strict=True))


def _is_only_a_text_fill(array: SourceDataset) -> bool:
    """From a file open for reading, HDF5 can give that fill only if the array has no chunks."""
    chosen = array.dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    return chosen and not is_fixed_size(array.type) and stores_nothing(array.id, array.dcpl)


def _must_stay(array: SourceDataset, chunks: Shape, relayout: Relayout) -> bool:
    if missing := missing_filters(array.dcpl):
        if not is_fixed_size(array.type):
            raise UnsupportedError(
                f"cannot copy {array.label}: its values point into {array.file!r}, and "
                f"{listing(missing)} is needed to read where. Put that filter's plugin on "
                "HDF5_PLUGIN_PATH."
            )
        warn(
            f"{array.label} is carried over as it is, in its old chunks: it cannot be decoded "
            f"without {listing(missing)}."
        )
        return True
    unchanged = chunks == array.chunks and relayout.compression == "keep"
    return unchanged and bool(lossy_filters(array.dcpl))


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
    index = new_index(type_id, space, dcpl)
    limits = index.limits
    with _fitting_index(parent, index):
        if all(length <= limit for length, limit in zip(dcpl.get_chunk(), limits, strict=True)):
            return h5d.create(parent, name, type_id, space, dcpl, lcpl)
        # HDF5 lets a chunk be longer than its axis can grow only if the array starts empty.
        empty = h5s.create_simple((0,) * len(limits), limits)
        array = h5d.create(parent, name, type_id, empty, dcpl, lcpl)
        array.set_extent(space.shape)
        return array


def new_index(type_id: h5t.TypeID, space: h5s.SpaceID, dcpl: h5p.PropDCID) -> NewIndex:
    """The index of a chunked array that is made with these."""
    limits, filtered = space.get_simple_extent_dims(maxdims=True), bool(dcpl.get_nfilters())
    # In a file, a value of variable length is a handle of 16 bytes, twice its pointer.
    itemsize = type_id.get_size() * (1 if is_fixed_size(type_id) else 2)
    return NewIndex(space.shape, limits, dcpl.get_chunk(), itemsize, filtered)


def _fitting_index(parent: h5g.GroupID, index: NewIndex) -> AbstractContextManager[None]:
    if not index.needs_btree or not has_newer_indexes(file := h5i.get_file_id(parent)):
        return nullcontext()
    return oldest_format(file, h5f.LIBVER_V18)


def has_newer_indexes(file: h5f.FileID) -> bool:
    """Whether new arrays get the chunk indexes of HDF5 1.10."""
    return bool(file.get_access_plist().get_libver_bounds()[0] >= h5f.LIBVER_V110)


def holds_no_values(array: SourceDataset) -> bool:
    """Whether an array has no cells, or lies in one piece that was never written."""
    return not array.space.get_simple_extent_npoints() or stores_nothing(array.id, array.dcpl)


def is_self_contained(array: SourceDataset) -> bool:
    """Whether an array is small, and neither it nor an attribute points at another object.

    HDF5 can copy such a one whole, in a fraction of the time that it takes to make it again.
    """
    dcpl = array.dcpl
    return (
        not array.lies_outside
        and _stands_alone(array.type)
        and (is_fixed_size(array.type) or dcpl.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED)
        and _is_small(array)
        # Ordered attributes in a heap have an index of their own, which is safer made anew.
        and not (dcpl.get_attr_creation_order() and has_attribute_heap(array.id))
        and all(
            _stands_alone(h5a.open(array.id, name).get_type())
            for name, _ in attribute_names(array.id, dcpl)
        )
    )


def _is_small(array: SourceDataset) -> bool:
    plain = is_fixed_size(array.type)
    if array.chunks is None:
        return bool(array.id.get_storage_size() <= (SMALL_NBYTES if plain else _FEW_NBYTES))
    nbytes = array.space.get_simple_extent_npoints() * array.type.get_size()
    few = nbytes <= SMALL_NBYTES and array.id.get_storage_size() <= SMALL_NBYTES
    return plain and few and not missing_filters(array.dcpl)


def _stands_alone(type_id: h5t.TypeID) -> bool:
    return not type_id.committed() and (is_text(type_id) or is_fixed_size(type_id))


def copy_as_stored(
    old: SourceDataset, location: str, parent: h5g.GroupID, name: bytes, lcpl: h5p.PropLCID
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
    with uncached(old.id) as source:
        h5o.copy(source, b".", parent, name, options, lcpl)
    return h5d.open(parent, name)
