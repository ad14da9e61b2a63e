"""How the copy of one array is stored, and how its values get there."""

import enum
from typing import NamedTuple

from h5py import h5d, h5p, h5s, h5t

from chunkwright.errors import UnsupportedError
from chunkwright.formats.hdf5.cells import is_plain
from chunkwright.formats.hdf5.clone.properties import (
    with_mappings,
    with_raw_files,
    without_storage,
)
from chunkwright.formats.hdf5.clone.rebase import Rebase
from chunkwright.formats.hdf5.clone.refilter import keep_filters, lossy_filters, replace_filters
from chunkwright.formats.hdf5.filters import missing_filters
from chunkwright.formats.hdf5.outside import listing, missing_sources
from chunkwright.formats.hdf5.reading import stores_nothing
from chunkwright.formats.tree import Relayout
from chunkwright.geometry.types import Shape
from chunkwright.messages import warn
from chunkwright.planning.default import default_chunks

_USUAL_ALLOCATION = {h5d.CONTIGUOUS: h5d.ALLOC_TIME_LATE, h5d.CHUNKED: h5d.ALLOC_TIME_INCR}


class Original(NamedTuple):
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
        return bool(self.dcpl.get_layout() == h5d.VIRTUAL or self.dcpl.get_external_count())


class Carry(enum.Enum):
    VALUES = enum.auto()
    NOTHING = enum.auto()
    """The values stay in the other files that hold them."""
    BYTES = enum.auto()
    """The array is copied as it is stored, without a filter being run."""


def choose_storage(
    array: Original, relayout: Relayout | None, rebase: Rebase, *, follow_links: bool
) -> tuple[h5p.PropDCID, Carry]:
    relayout = relayout or Relayout(None)
    if array.lies_outside and not follow_links:
        return _left_outside(array, rebase), Carry.NOTHING
    dcpl, layout = without_storage(array.dcpl, array.type), array.dcpl.get_layout()
    # Each layout has its own usual time to take space. Only a time that was chosen is kept.
    if (time := array.dcpl.get_alloc_time()) != _USUAL_ALLOCATION.get(layout, time):
        dcpl.set_alloc_time(time)
    chunks = _chunks(array, relayout)
    if chunks is None:
        if layout == h5d.COMPACT:
            dcpl.set_layout(layout)
        return dcpl, Carry.VALUES
    if array.dcpl.get_nfilters() and _must_stay(array, chunks, relayout):
        return array.dcpl, Carry.BYTES
    dcpl.set_chunk(chunks)
    if relayout.compression != "keep":
        replace_filters(dcpl, relayout.compression, array.type)
    elif dropped := keep_filters(array.dcpl, dcpl, array.type, chunks):
        warn(
            f"{array.label} is stored with gzip in place of {listing(dropped)}, which cannot be "
            "relied on to give the same values in the new chunks."
        )
    return dcpl, Carry.VALUES


def _left_outside(array: Original, rebase: Rebase) -> h5p.PropDCID:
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


def _chunks(array: Original, relayout: Relayout) -> Shape | None:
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


def _is_only_a_text_fill(array: Original) -> bool:
    """From a file open for reading, HDF5 can give that fill only if the array has no chunks."""
    chosen = array.dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    return chosen and not is_plain(array.type) and stores_nothing(array.id, array.dcpl)


def _must_stay(array: Original, chunks: Shape, relayout: Relayout) -> bool:
    if missing := missing_filters(array.dcpl):
        if not is_plain(array.type):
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
