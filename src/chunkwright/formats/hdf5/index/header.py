"""From an array's object header to the root of its chunk index."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum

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

_LAYOUT, _CONTINUATION = 0x08, 0x10
_SHARED_MESSAGE = 0x02
_CHUNKED = 2

_HAS_CREATION_ORDER, _HAS_PHASE_CHANGE, _HAS_TIMES = 0x04, 0x10, 0x20
_EDGES_UNFILTERED, _SINGLE_IS_FILTERED = 0x01, 0x02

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
    prefix = Fields(read(address, _PREFIX_NBYTES), file)
    signature = bytes(prefix.take(4))
    if signature == b"OHDR":
        version, flags = prefix.integer(), prefix.integer()
        require(version == 2, "an object header of version 2")
        prefix.take(16 * bool(flags & _HAS_TIMES) + 4 * bool(flags & _HAS_PHASE_CHANGE))
        nbytes = prefix.integer(1 << (flags & 3))
        first = checked(read(address, prefix.position + nbytes + CHECKSUM_NBYTES))
        block, widths = first[prefix.position :], (1, 2 * bool(flags & _HAS_CREATION_ORDER))
    else:
        version = signature[0]
        require(version == 1, "an object header of version 1")
        prefix.take(4)
        block, widths = read(address + 16, prefix.integer(4)), (2, 3)

    continuations: deque[tuple[int, int]] = deque()
    spare_nbytes = _MAX_HEADER_NBYTES
    for _ in range(_MAX_HEADER_BLOCKS):
        for kind, flags, message in _messages(Fields(block, file), file, *widths):
            if kind == _LAYOUT:
                require(not flags & _SHARED_MESSAGE, "a layout of the array's own")
                return message
            if kind == _CONTINUATION:
                continuations.append((message.address(), message.length()))
        if not continuations:
            break
        address, nbytes = continuations.popleft()
        spare_nbytes -= nbytes
        require(spare_nbytes >= 0, "a shorter header")
        block = read(address, nbytes)
        if version == 2:
            block = checked(block, b"OCHK")
    raise Declined("expected a layout message")


def _messages(
    block: Fields, file: FileFormat, kind_nbytes: int, spare_nbytes: int
) -> Iterator[tuple[int, int, Fields]]:
    """The kind, flags and body of each message. A gap too short for one may end the block."""
    while block.remaining >= kind_nbytes + 3 + spare_nbytes:
        kind, nbytes, flags = block.integer(kind_nbytes), block.integer(2), block.integer()
        block.take(spare_nbytes)
        yield kind, flags, Fields(block.take(nbytes), file)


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
