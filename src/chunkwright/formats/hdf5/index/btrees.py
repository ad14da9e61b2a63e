"""B-trees of both versions: indexes with a record for each stored chunk, in row-major order."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from chunkwright.formats.hdf5.index.nodes import (
    CHECKSUM_NBYTES,
    MASK_NBYTES,
    UNDEFINED,
    Columns,
    Contents,
    Entries,
    Fields,
    IndexedArray,
    Node,
    Numbering,
    checked,
    in_grid,
    pointers_at,
    require,
    size_width,
)
from chunkwright.model.types import Buffer, Coords, Values

_MAX_DEPTH = 64
"""Nodes have two children or more, so no file has room for a deeper tree."""

_V2_PREFIX_NBYTES = 6
_V2_UNFILTERED_CHUNKS, _V2_FILTERED_CHUNKS = 10, 11


class _Btree:
    def __init__(self, array: IndexedArray) -> None:
        self._array, self._file = array, array.file
        self.numbering = Numbering(array.grid.counts)

    def _sorted_keys(self, coords: Coords, nodes: Sequence[Node], counts: Sequence[int]) -> Values:
        """Each record's first key and stop, which must be in order and in its node's range.

        A record past the array's shape covers no key, and stands ahead of the next chunk inside.
        """
        keys, inside = np.zeros(len(coords), np.int64), np.ones(len(coords), bool)
        for along, count in zip(coords.T, self.numbering.counts, strict=True):
            require(along.min(initial=0) >= 0, "coords that are not negative")
            keys = keys * count + np.minimum(along, count) * inside
            inside &= along < count
        ends = keys + inside
        firsts = np.repeat([node.first for node in nodes], counts)
        stops = np.repeat([node.stop for node in nodes], counts)
        require((firsts <= keys).all() and (ends <= stops).all(), "keys within their node's range")
        require((ends[:-1] <= keys[1:]).all(), "keys in order")
        return np.stack([keys, ends])


class BtreeV1(_Btree):
    """The index of the oldest formats. Only leaves point to chunks, and nothing has a checksum."""

    def __init__(self, array: IndexedArray, address: int) -> None:
        super().__init__(array)
        address_nbytes = self._file.address_nbytes
        self._prefix_nbytes = 8 + 2 * address_nbytes
        # A chunk's size, its mask, its corner, and an offset within a value, which is always 0.
        key_nbytes = 4 + MASK_NBYTES + 8 * len(array.grid.shape) + 8
        self._record_nbytes = key_nbytes + address_nbytes
        self._room = 2 * self._file.btree_k
        self._nbytes = self._prefix_nbytes + self._room * self._record_nbytes + key_nbytes
        self._parsers = [partial(self._parse, level) for level in range(_MAX_DEPTH)]
        self.root = Node(self._parse_root, address, self._nbytes, 0, self.numbering.count)

    def _parse_root(self, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        level = parts[0][5]
        require(level < _MAX_DEPTH, "a shallower tree")
        # A root is left empty once its array has shrunk to nothing.
        if parts[0][:8] == b"TREE\1\0\0\0":
            return Contents()
        return self._parse(level, nodes, parts)

    def _parse(self, level: int, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        signature, start = b"TREE\1" + bytes([level]), self._prefix_nbytes
        require(all(part[:6] == signature for part in parts), "a node of the level below")
        counts = [part[6] | part[7] << 8 for part in parts]
        require(min(counts) > 0 and max(counts) <= self._room, "records that fit their node")
        records = [
            part[start : start + count * self._record_nbytes]
            for part, count in zip(parts, counts, strict=True)
        ]
        columns = Columns(records, self._record_nbytes, self._file)
        sizes, masks = columns.integers(4), columns.integers(MASK_NBYTES)
        coords = np.empty((len(self._array.grid.chunks), len(sizes)), np.int64).T
        for axis, step in enumerate(self._array.grid.chunks):
            corners = columns.integers(8)
            coords[:, axis] = corners // step
            require((coords[:, axis] * step == corners).all(), "corners on the grid")
        require(not columns.integers(8).any(), "chunks that start with a whole value")
        addresses = columns.addresses()
        keys, _ = self._sorted_keys(coords, nodes, counts)
        if level == 0:
            entries = Entries(coords, addresses, sizes, masks)
            first = start + self._record_nbytes - self._file.address_nbytes
            pointers = pointers_at(first, self._record_nbytes, counts)
            return Contents((), in_grid(entries, self._array.grid), pointers)

        stops = np.roll(keys, -1)
        stops[np.cumsum(counts) - 1] = [node.stop for node in nodes]
        parse = self._parsers[level - 1]
        children = zip(addresses.tolist(), keys.tolist(), stops.tolist(), strict=True)
        return Contents([Node(parse, at, self._nbytes, *span) for at, *span in children])


class BtreeV2(_Btree):
    """For an array with several unlimited axes. Inner nodes have chunks between their children.

    A node does not say how many records it has: its parent does, in a field whose width follows
    from how many a node could have.
    """

    _record_nbytes: int
    _size_nbytes: int
    _count_nbytes: int
    _pointer_nbytes: list[int]
    """By the level of the node that holds the pointer. Leaves, on level 0, hold none."""

    def __init__(self, array: IndexedArray, address: int) -> None:
        super().__init__(array)
        self._kind = bytes([0, _V2_FILTERED_CHUNKS if array.filtered else _V2_UNFILTERED_CHUNKS])
        self._parsers = [partial(self._parse, level) for level in range(_MAX_DEPTH)]
        nbytes = _V2_PREFIX_NBYTES + 12 + self._file.address_nbytes + self._file.length_nbytes
        nbytes += CHECKSUM_NBYTES
        self.root = Node(self._parse_header, address, nbytes, 0, self.numbering.count)

    def _parse_header(self, _: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        fields = Fields(checked(parts[0], b"BTHD" + self._kind), self._file)
        room = fields.integer(4) - _V2_PREFIX_NBYTES - CHECKSUM_NBYTES
        self._record_nbytes, depth = fields.integer(2), fields.integer(2)
        fields.take(2)
        address, count = fields.address(), fields.integer(2)
        coords_nbytes = 8 * len(self._array.grid.shape)
        self._size_nbytes = size_width(self._array, self._record_nbytes - coords_nbytes)
        require(depth < _MAX_DEPTH and room >= self._record_nbytes, "a tree of a possible shape")
        if address == UNDEFINED:
            return Contents()

        most_below = room // self._record_nbytes
        self._count_nbytes, self._pointer_nbytes = _width(most_below), [0]
        for level in range(1, depth + 1):
            # A pointer to an inner node also counts all the records below that.
            total_nbytes = _width(most_below) if level > 1 else 0
            pointer_nbytes = self._file.address_nbytes + self._count_nbytes + total_nbytes
            most = (room - pointer_nbytes) // (self._record_nbytes + pointer_nbytes)
            require(most > 0, "room for a record in each node")
            most_below = (most + 1) * most_below + most
            self._pointer_nbytes.append(pointer_nbytes)
        return Contents([self._node(depth, address, count, 0, self.numbering.count)])

    def _node(self, level: int, address: int, count: int, first: int, stop: int) -> Node:
        nbytes = count * self._record_nbytes + (count + 1) * self._pointer_nbytes[level]
        nbytes += _V2_PREFIX_NBYTES + CHECKSUM_NBYTES
        return Node(self._parsers[level], address, nbytes, first, stop)

    def _parse(self, level: int, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        signature = (b"BTIN" if level else b"BTLF") + self._kind
        record_nbytes, pointer_nbytes = self._record_nbytes, self._pointer_nbytes[level]
        bodies = [checked(part, signature) for part in parts]
        counts = [len(body) // (record_nbytes + pointer_nbytes) for body in bodies]
        cuts = [(body, count * record_nbytes) for body, count in zip(bodies, counts, strict=True)]
        records = Columns([body[:cut] for body, cut in cuts], record_nbytes, self._file)
        places = records.places(self._array, self._size_nbytes)
        coords = np.stack([records.integers(8) for _ in self._array.grid.shape]).T
        spans = self._sorted_keys(coords, nodes, counts)
        entries = in_grid(Entries(coords, *places), self._array.grid)
        to_chunks = pointers_at(_V2_PREFIX_NBYTES, record_nbytes, counts)
        if level == 0:
            return Contents((), entries, to_chunks)

        pointers = Columns([body[cut:] for body, cut in cuts], pointer_nbytes, self._file)
        addresses, sizes = pointers.addresses(), pointers.integers(self._count_nbytes)
        # Children cover what their node's own records leave of its range.
        bounds, own = [], iter(spans.T.ravel().tolist())
        for node, count in zip(nodes, counts, strict=True):
            bounds += [node.first, *itertools.islice(own, 2 * count), node.stop]
        children = zip(addresses.tolist(), sizes.tolist(), bounds[::2], bounds[1::2], strict=True)
        return Contents([self._node(level - 1, *child) for child in children], entries, to_chunks)


def _width(most: int) -> int:
    """The bytes of a field that counts up to `most`."""
    return -(-most.bit_length() // 8)
