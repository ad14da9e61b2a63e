"""Fixed and extensible arrays: indexes with a slot for each chunk, in blocks and pages."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from chunkwright.formats.hdf5.index.nodes import (
    CHECKSUM_NBYTES,
    MAX_KEY,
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
from chunkwright.model.types import Buffer, Shape, Values

_SIGNED_NBYTES = 6
"""A signature, a version, and whether the chunks are filtered."""


def fixed_numbering(array: IndexedArray) -> Numbering:
    require(None not in array.maxshape, "an array with no unlimited axis")
    return Numbering(_max_counts(array))


def _max_counts(array: IndexedArray) -> Shape:
    """Chunks along each axis once the array is full, or for an unlimited axis now."""
    axes = list(zip(array.grid.shape, array.maxshape, array.grid.chunks, strict=True))
    require(all(limit is None or n <= limit for n, limit, _ in axes), "a shape within its limits")
    return tuple(-(-(n if limit is None else limit) // step) for n, limit, step in axes)


class _SlotArray:
    """What both kinds share. Their headers give the sizes of slots and pages."""

    numbering: Numbering
    _slot_nbytes: int
    _size_nbytes: int
    _page_count: int
    """Slots in a page. A block of more is cut into pages, each with a checksum of its own."""
    _stop: int
    """No slot from this one on holds a chunk."""

    def __init__(self, array: IndexedArray, address: int) -> None:
        self._array, self._file = array, array.file
        self._owner = address.to_bytes(array.file.address_nbytes, "little")
        self._prefix_nbytes = _SIGNED_NBYTES + len(self._owner)

    def _open_header(self, data: Buffer, signature: bytes) -> Fields:
        fields = Fields(checked(data, signature + bytes([0, self._array.filtered])), self._file)
        self._slot_nbytes = fields.integer()
        self._size_nbytes = size_width(self._array, self._slot_nbytes)
        return fields

    def _open_block(self, data: Buffer, signature: bytes) -> Buffer:
        """The body of a block, which must name this index's header as its own."""
        return checked(data, signature + bytes([0, self._array.filtered]) + self._owner)

    def _pages(self, address: int, first: int, count: int, written: Values) -> list[Node]:
        """Those pages of a block of `count` slots that its bitmap marks as written."""
        pages, step = [], self._page_count * self._slot_nbytes + CHECKSUM_NBYTES
        for page in np.flatnonzero(written).tolist():
            start = page * self._page_count
            stop = min(start + self._page_count, count)
            nbytes = (stop - start) * self._slot_nbytes + CHECKSUM_NBYTES
            at = address + page * step
            pages.append(Node(self._parse_pages, at, nbytes, first + start, first + stop))
        return pages

    def _parse_pages(self, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        return self._slots(nodes, [checked(part) for part in parts], 0)

    def _slots(self, nodes: Sequence[Node], slots: Sequence[Buffer], start: int) -> Contents:
        """The chunks in runs of slots. Each lies at `start` in its node, and has its first key."""
        counts = np.array([len(run) // self._slot_nbytes for run in slots])
        firsts = np.array([node.first for node in nodes], np.int64)
        keys = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        places = Columns(slots, self._slot_nbytes, self._file).places(
            self._array, self._size_nbytes
        )
        used = (places[0] != UNDEFINED) & (keys < self._stop)
        entries = Entries(self.numbering.coords(keys[used]), *(each[used] for each in places))
        pointers = pointers_at(start, self._slot_nbytes, counts)
        return Contents((), in_grid(entries, self._array.grid), pointers)


class FixedArray(_SlotArray):
    """For an array with no unlimited axis: a header, one block, and its pages if it is large."""

    def __init__(self, array: IndexedArray, address: int) -> None:
        super().__init__(array, address)
        self.numbering = fixed_numbering(array)
        self._stop = self.numbering.count
        nbytes = self._prefix_nbytes + 2 + self._file.length_nbytes + CHECKSUM_NBYTES
        self.root = Node(self._parse_header, address, nbytes, 0, self._stop)

    def _parse_header(self, _: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        fields = self._open_header(parts[0], b"FAHD")
        self._page_count = 1 << fields.integer()
        require(fields.length() == self._stop, "a slot for each chunk")
        if (address := fields.address()) == UNDEFINED:
            return Contents()
        if self._stop > self._page_count:
            nbytes = _bitmap_nbytes(-(-self._stop // self._page_count))
        else:
            nbytes = self._stop * self._slot_nbytes
        nbytes += self._prefix_nbytes + CHECKSUM_NBYTES
        return Contents([Node(self._parse_block, address, nbytes, 0, self._stop)])

    def _parse_block(self, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        block, body = nodes[0], self._open_block(parts[0], b"FADB")
        if self._stop <= self._page_count:
            return self._slots(nodes, [body], self._prefix_nbytes)
        written = _bits(body)[: -(-self._stop // self._page_count)]
        return Contents(self._pages(block.address + block.nbytes, 0, self._stop, written))


class ExtensibleArray(_SlotArray):
    """For an array with one unlimited axis, which leads in the order of its slots.

    The header points to an index block, which has the first few slots. The rest lie in data blocks,
    in tiers that each hold twice as many slots as the one before. The index block points to the
    data blocks of the low tiers, and for each higher tier to a secondary block that points to them.
    """

    _tiers: list[tuple[int, int, int]]
    """Of each: its first key, its number of data blocks, and the number of slots in one."""
    _low_tier_count: int
    _own_count: int
    """Slots in the index block."""
    _offset_nbytes: int
    """Of the field in which a block notes its place, which its parent has told us already."""

    def __init__(self, array: IndexedArray, address: int) -> None:
        super().__init__(array, address)
        require(array.maxshape.count(None) == 1, "an array with one unlimited axis")
        self.numbering = Numbering(_max_counts(array), array.maxshape.index(None))
        nbytes = self._prefix_nbytes + 6 + 6 * self._file.length_nbytes + CHECKSUM_NBYTES
        self.root = Node(self._parse_header, address, nbytes, 0, MAX_KEY)

    def _parse_header(self, _: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        fields = self._open_header(parts[0], b"EAHD")
        key_bits, self._own_count, least_slots, least_blocks, page_bits = fields.take(5)
        require(least_slots.bit_count() == least_blocks.bit_count() == 1, "powers of two")
        require(2 ** (key_bits + 2) <= MAX_KEY, "fewer slots")
        self._page_count, self._offset_nbytes = 1 << page_bits, -(-key_bits // 8)
        fields.take(4 * self._file.length_nbytes)
        self._stop = min(fields.length(), self.numbering.count)
        fields.length()
        if (address := fields.address()) == UNDEFINED:
            return Contents()

        self._tiers = [
            (
                self._own_count + least_slots * (2**tier - 1),
                2 ** (tier // 2),
                least_slots * 2 ** ((tier + 1) // 2),
            )
            for tier in range(key_bits - least_slots.bit_length() + 2)
        ]
        self._low_tier_count = 2 * (least_blocks.bit_length() - 1)
        low, high = self._tiers[: self._low_tier_count], self._tiers[self._low_tier_count :]
        require(high and all(count <= self._page_count for *_, count in low), "unpaged low tiers")
        pointers = sum(block_count for _, block_count, _ in low) + len(high)
        nbytes = self._own_count * self._slot_nbytes + pointers * self._file.address_nbytes
        nbytes += self._prefix_nbytes + CHECKSUM_NBYTES
        return Contents([Node(self._parse_index_block, address, nbytes, 0, MAX_KEY)])

    def _parse_index_block(self, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        fields = Fields(self._open_block(parts[0], b"EAIB"), self._file)
        own = fields.take(self._own_count * self._slot_nbytes)
        children = []
        for tier, (first, block_count, count) in enumerate(self._tiers):
            if tier < self._low_tier_count:
                children += self._data_blocks(fields, tier)
            elif (address := fields.address()) != UNDEFINED:
                each = _bitmap_nbytes(self._pages_in(count)) + self._file.address_nbytes
                parse = partial(self._parse_secondary_block, tier)
                nbytes = self._block_nbytes(block_count * each)
                children.append(Node(parse, address, nbytes, first, first + block_count * count))
        return self._slots(nodes, [own], self._prefix_nbytes)._replace(children=children)

    def _parse_secondary_block(
        self, tier: int, _: Sequence[Node], parts: Sequence[Buffer]
    ) -> Contents:
        fields = Fields(self._open_block(parts[0], b"EASB"), self._file)
        fields.take(self._offset_nbytes)
        first, block_count, count = self._tiers[tier]
        if not (page_count := self._pages_in(count)):
            return Contents(self._data_blocks(fields, tier))
        # Each block has whole bytes of room in the bitmap, yet their bits follow without a gap.
        bitmap = _bits(fields.take(block_count * _bitmap_nbytes(page_count)))
        pages = []
        for block in range(block_count):
            if (address := fields.address()) != UNDEFINED:
                written = bitmap[block * page_count : (block + 1) * page_count]
                start = address + self._block_nbytes(0)
                pages += self._pages(start, first + block * count, count, written)
        return Contents(pages)

    def _data_blocks(self, pointers: Fields, tier: int) -> list[Node]:
        first, block_count, count = self._tiers[tier]
        nbytes = self._block_nbytes(count * self._slot_nbytes)
        return [
            Node(self._parse_data_blocks, address, nbytes, start, start + count)
            for start in range(first, first + block_count * count, count)
            if (address := pointers.address()) != UNDEFINED
        ]

    def _parse_data_blocks(self, nodes: Sequence[Node], parts: Sequence[Buffer]) -> Contents:
        slots = [self._open_block(part, b"EADB")[self._offset_nbytes :] for part in parts]
        return self._slots(nodes, slots, self._prefix_nbytes + self._offset_nbytes)

    def _block_nbytes(self, body_nbytes: int) -> int:
        return self._prefix_nbytes + self._offset_nbytes + body_nbytes + CHECKSUM_NBYTES

    def _pages_in(self, slot_count: int) -> int:
        return slot_count // self._page_count if slot_count > self._page_count else 0


def _bitmap_nbytes(bit_count: int) -> int:
    return -(-bit_count // 8)


def _bits(bitmap: Buffer) -> Values:
    return np.unpackbits(np.frombuffer(bitmap, np.uint8))
