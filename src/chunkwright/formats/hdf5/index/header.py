"""From an array's object header to the root of its chunk index."""

import math
import struct
from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import TypeAlias

import numpy as np

from chunkwright.formats.hdf5.index.arrays import ExtensibleArray, FixedArray, fixed_numbering
from chunkwright.formats.hdf5.index.btrees import BtreeV1, BtreeV2
from chunkwright.formats.hdf5.index.nodes import (
    CHECKSUM_NBYTES,
    MASK_NBYTES,
    MAX_KEY,
    UNDEFINED,
    Contents,
    Declined,
    Entries,
    Fields,
    FileFormat,
    IndexedArray,
    Numbering,
    checked,
    require,
)
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Buffer

Message: TypeAlias = tuple[int, int, bytes, int]
"""Its kind, flags and body, and its number in the order of creation if the header keeps that."""

LAYOUT, _CONTINUATION = 0x08, 0x10
SHARED_MESSAGE = 0x02
_CHUNKED = 2

_HAS_CREATION_ORDER, _HAS_PHASE_CHANGE, _HAS_TIMES = 0x04, 0x10, 0x20
_EDGES_UNFILTERED, _SINGLE_IS_FILTERED = 0x01, 0x02

_FRAME_V1, _FRAME_V2, _FRAME_V2_ORDERED = map(struct.Struct, ("<HHB3x", "<BHB", "<BHBH"))
"""The kind, size and flags that come ahead of each message, and an attribute's number."""

_PREFIX_NBYTES = 34
"""The most that comes ahead of a header's first message. An array's messages are longer still."""

_MAX_HEADER_BLOCKS, _MAX_HEADER_NBYTES = 256, 2**23
"""Ahead of the layout message, which is nearly always in the first block."""

_MAX_IMPLICIT_COUNT = 2**22
"""A table of more takes too much memory, and libhdf5 finds such chunks without a read."""


class _Kind(IntEnum):
    BTREE_V1 = 0
    SINGLE = 1
    IMPLICIT = 2
    FIXED_ARRAY = 3
    EXTENSIBLE_ARRAY = 4
    BTREE_V2 = 5


_PARAMETERS_NBYTES = {_Kind.FIXED_ARRAY: 1, _Kind.EXTENSIBLE_ARRAY: 5, _Kind.BTREE_V2: 6}
"""Of what the index's own header repeats."""


def layout_message(read: Callable[[int, int], Buffer], address: int, file: FileFormat) -> Fields:
    """Find the layout message of the header at `address`. `read` takes an address and a length."""
    for kind, flags, body, _ in read_header(read, address, file)[1]:
        if kind == LAYOUT:
            require(not flags & SHARED_MESSAGE, "a layout of the array's own")
            return Fields(body, file)
    raise Declined("expected a layout message")


def read_header(
    read: Callable[[int, int], Buffer], address: int, file: FileFormat
) -> tuple[int, Iterator[Message]]:
    """A header's flags, and its messages, which are read as they are taken."""
    start = bytes(read(address, _PREFIX_NBYTES))
    if not start.startswith(b"OHDR"):
        require(start.startswith(b"\1"), "an object header of version 1")
        block = read(address + 16, int.from_bytes(start[8:12], "little"))
        return 0, _messages(read, block, _FRAME_V1, file)
    prefix = Fields(start[4:], file)
    version, flags = prefix.integer(), prefix.integer()
    require(version == 2, "an object header of version 2")
    prefix.take(16 * bool(flags & _HAS_TIMES) + 4 * bool(flags & _HAS_PHASE_CHANGE))
    nbytes = prefix.integer(1 << (flags & 3))
    offset = 4 + prefix.position
    block = checked(read(address, offset + nbytes + CHECKSUM_NBYTES))[offset:]
    frame = _FRAME_V2_ORDERED if flags & _HAS_CREATION_ORDER else _FRAME_V2
    return flags, _messages(read, block, frame, file)


def _messages(
    read: Callable[[int, int], Buffer], first: Buffer, frame: struct.Struct, file: FileFormat
) -> Iterator[Message]:
    continuations: deque[tuple[int, int]] = deque()
    block, spare_nbytes = bytes(first), _MAX_HEADER_NBYTES
    for _ in range(_MAX_HEADER_BLOCKS):
        end = 0
        while (start := end + frame.size) <= len(block):  # A shorter gap may end the block.
            kind, nbytes, flags, *number = frame.unpack_from(block, end)
            require((end := start + nbytes) <= len(block), "a message within its block")
            if kind == _CONTINUATION:
                message = Fields(block[start:end], file)
                continuations.append((message.address(), message.length()))
            else:
                yield kind, flags, block[start:end], number[0] if number else 0
        if not continuations:
            return
        address, nbytes = continuations.popleft()
        spare_nbytes -= nbytes
        require(spare_nbytes >= 0, "a shorter header")
        stored = read(address, nbytes)
        block = bytes(stored if frame is _FRAME_V1 else checked(stored, b"OCHK"))
    raise Declined("expected a header of fewer blocks")


def index_root(
    message: Fields, file: FileFormat, grid: Grid, maxshape: tuple[int | None, ...], filtered: bool
) -> tuple[IndexedArray, Numbering, Contents]:
    """Parse a layout message, which must agree with what libhdf5 says of the array."""
    version, single = message.integer(), None
    require(1 <= version <= 5, "a layout message of version 1 to 5")
    if version <= 3:
        if version == 3:
            storage, rank = message.integer(), message.integer()
        else:
            rank, storage = message.integer(), message.integer()
            message.take(5)
        kind, address = int(_Kind.BTREE_V1), message.address()
        lengths = [message.integer(4) for _ in range(rank)]
    else:
        storage, flags, rank, width = (message.integer() for _ in range(4))
        require(not flags & ~(_EDGES_UNFILTERED | _SINGLE_IS_FILTERED), "known layout flags")
        lengths = [message.integer(width) for _ in range(rank)]
        kind = message.integer()
        require(_Kind.SINGLE <= kind <= _Kind.BTREE_V2, "a known kind of index")
        if kind == _Kind.SINGLE and flags & _SINGLE_IS_FILTERED:
            single = message.length(), message.integer(MASK_NBYTES)
        message.take(_PARAMETERS_NBYTES.get(_Kind(kind), 0))
        address = message.address()
    # The last length is that of one value, in bytes.
    require(storage == _CHUNKED and tuple(lengths[:-1]) == grid.chunks, "the array's own chunks")
    require(grid.chunks and 0 < math.prod(lengths) < MAX_KEY // 8, "chunks of a possible size")
    require(address < MAX_KEY, "an address inside the file")
    array = IndexedArray(file, grid, maxshape, filtered, math.prod(lengths))

    if address == UNDEFINED:
        return array, Numbering(grid.counts), Contents()
    if kind == _Kind.SINGLE:
        return array, Numbering(grid.counts), _single(array, address, single)
    if kind == _Kind.IMPLICIT:
        return array, Numbering(grid.counts), _implicit(array, address)
    index = _INDEXES[_Kind(kind)](array, address)
    return array, index.numbering, Contents([index.root])


_INDEXES: dict[_Kind, type[BtreeV1 | BtreeV2 | FixedArray | ExtensibleArray]] = {
    _Kind.BTREE_V1: BtreeV1,
    _Kind.FIXED_ARRAY: FixedArray,
    _Kind.EXTENSIBLE_ARRAY: ExtensibleArray,
    _Kind.BTREE_V2: BtreeV2,
}


def _single(array: IndexedArray, address: int, size_and_mask: tuple[int, int] | None) -> Contents:
    """The one chunk of an array, which the layout message itself describes."""
    count = array.grid.count
    require(count <= 1 and array.filtered == (size_and_mask is not None), "a single chunk")
    nbytes, mask = size_and_mask or (array.chunk_nbytes, 0)
    require(nbytes < MAX_KEY, "a chunk of a possible size")
    coords = np.zeros((count, len(array.grid.shape)), np.int64)
    columns = (np.full(count, each, np.int64) for each in (address, nbytes, mask))
    return Contents(entries=Entries(coords, *columns))


def _implicit(array: IndexedArray, address: int) -> Contents:
    """Unfiltered chunks that all lie in a row, with room for those that the array may grow by."""
    grid, numbering = array.grid, fixed_numbering(array)
    require(not array.filtered and grid.count <= _MAX_IMPLICIT_COUNT, "few unfiltered chunks")
    require(numbering.count * array.chunk_nbytes < MAX_KEY, "chunks inside the file")
    coords = grid.touched(Box.whole(grid.shape))
    addresses = address + numbering.keys(coords) * array.chunk_nbytes
    sizes = np.full_like(addresses, array.chunk_nbytes)
    return Contents(entries=Entries(coords, addresses, sizes, np.zeros_like(addresses)))
