"""How much room a new file's metadata needs ahead of its values."""

import math
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from h5py import h5g, h5o, h5s

from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.model.copying import Arrivals
from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.model.units import KiB

HEADER_SIZED_NBYTES = KiB
"""An array of this size is hardly larger than its own metadata, and may lie among it."""

_FANOUT = 64
_KEPT_AT_THE_END = 57
"""The entries that the last node of a version 1 B-tree keeps as it splits. Others keep half."""

_FEW_SLOTS = 1024
_MOST_SLOTS = 2**22
"""Beyond this an array is most likely sparse, and a slot for each chunk takes over 32 MiB."""

_PAGE_SLOTS = 1024
_V2_NODE_NBYTES = 2048
_HEADER_NBYTES = 128
"""More than the header of any of the newer indexes takes."""


def btree_nbytes(rank: int, arrivals: Arrivals) -> int:
    """The size of a version 1 B-tree: exact if its chunks come in order, and else the most."""
    kept = _KEPT_AT_THE_END if arrivals.in_order else _FANOUT // 2
    nodes, entries = min(arrivals.chunks, 1), arrivals.chunks
    while entries > _FANOUT:
        # Out of order, the first and the last node may be all but empty.
        entries = -((_FANOUT - entries) // kept) + (1 if arrivals.in_order else 2)
        nodes += entries
    key_nbytes = 8 + 8 * (rank + 1)
    return nodes * (24 + 8 * _FANOUT + key_nbytes * (_FANOUT + 1))


class NewIndex(NamedTuple):
    """What decides the kind and the size of a new array's chunk index."""

    shape: Shape
    limits: Shape
    chunks: Shape
    itemsize: int
    filtered: bool

    @property
    def slots(self) -> int:
        """From HDF5 1.10 on, an index has a slot for every chunk that fixed limits allow."""
        axes = zip(self.shape, self.limits, strict=True)
        reach = tuple(length if most == h5s.UNLIMITED else most for length, most in axes)
        return Grid(reach, self.chunks).count

    @property
    def needs_btree(self) -> bool:
        """Whether most of the slots of a newer index would stay empty."""
        most = min(_FEW_SLOTS + 4 * Grid(self.shape, self.chunks).count, _MOST_SLOTS)
        return self.slots > most and self.limits.count(h5s.UNLIMITED) < 2

    def nbytes(self, arrivals: Arrivals, *, newer: bool) -> int:
        """The most that it takes. `newer`: the file is in the format of HDF5 1.10."""
        if not arrivals.chunks or not newer or self.needs_btree:
            return btree_nbytes(len(self.shape), arrivals)
        size_nbytes = 1 + ((math.prod(self.chunks) * self.itemsize).bit_length() + 7) // 8
        slot_nbytes = 8 + (size_nbytes + 4) * self.filtered
        unlimited = self.limits.count(h5s.UNLIMITED)
        if unlimited > 1:
            return _btree2_nbytes(arrivals, slot_nbytes + 8 * len(self.shape))
        if unlimited:
            return _extensible_array_nbytes(self.slots, arrivals.chunks, slot_nbytes)
        if self.slots == 1:
            return 0
        return _HEADER_NBYTES + self.slots * slot_nbytes + 5 * (self.slots // _PAGE_SLOTS)


def _btree2_nbytes(arrivals: Arrivals, record_nbytes: int) -> int:
    """A node shares its records with its neighbours before it splits, so nodes are well filled."""
    most = (_V2_NODE_NBYTES - 10) // record_nbytes
    nodes = math.ceil(arrivals.chunks / (most * (0.95 if arrivals.in_order else 0.6)))
    return _HEADER_NBYTES + _V2_NODE_NBYTES * (nodes + 2 * (nodes > 1))


def _extensible_array_nbytes(slots: int, count: int, slot_nbytes: int) -> int:
    """Four slots lie in the index block. Then the data blocks double, by turns, in size and number.

    Only a block that holds a chunk is stored.
    """
    nbytes, left, level = _HEADER_NBYTES + 272 + 4 * slot_nbytes, slots - 4, 0
    while left > 0:
        blocks, block_slots = 2 ** (level // 2), 16 * 2 ** ((level + 1) // 2)
        pages = block_slots // _PAGE_SLOTS
        stored = min(blocks, -(-left // block_slots), count)
        nbytes += stored * (22 + block_slots * slot_nbytes + 4 * pages)
        nbytes += 22 + blocks * (8 + -(-pages // 8))
        left, level = left - blocks * block_slots, level + 1
    return nbytes


def metadata_nbytes(root: h5g.GroupID, without_index: Container[str]) -> int:
    """The size of a file's headers, attributes, groups and, but for some arrays', chunk indexes."""
    total = 0

    def add(name: bytes, info: h5o.ObjInfo) -> None:
        nonlocal total
        own, attributes = info.meta_size.obj, info.meta_size.attr
        total += info.hdr.space.total + attributes.index_size + attributes.heap_size
        if f"/{text(name)}" not in without_index:
            total += own.index_size + own.heap_size

    # Damage is for whoever opens the object to name.
    with suppress(*LIBRARY_ERRORS):
        add(b"", h5o.get_info(root))
        h5o.visit(root, add, info=True)
    return total
