"""What all chunk indexes have in common: a tree of nodes, each over a range of keys.

A chunk's key is its place in the order in which the index keeps chunks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import imagecodecs
import numpy as np

from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid
from chunkwright.model.types import Buffer, Coords, Shape, Values

CHECKSUM_NBYTES = 4
MASK_NBYTES = 4

UNDEFINED = -1
"""The address of what was never written."""

MAX_KEY = 2**62
"""Keys and addresses stay below this, so that the sum of two fits an int64."""


class Declined(Exception):
    """The bytes are damaged, or of a form that we do not know. libhdf5 must judge them."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise Declined(f"expected {expectation}")


class FileFormat(NamedTuple):
    """What a file's superblock settles for all its indexes."""

    base: int
    """The offset from which addresses count, which is the length of the user block."""
    address_nbytes: int
    length_nbytes: int
    btree_k: int
    """A node of a version 1 B-tree has room for twice this many children."""


@frozen
class IndexedArray:
    """What must be known of an array to parse its index."""

    file: FileFormat
    grid: Grid
    maxshape: tuple[int | None, ...]
    filtered: bool
    chunk_nbytes: int
    """Of a chunk as the file has it, before any filter."""


class Entries(NamedTuple):
    """Some stored chunks, all inside the array's shape."""

    coords: Coords
    addresses: Values
    sizes: Values
    masks: Values


class Node(NamedTuple):
    """A part of an index that is yet to be read. All chunks below it have keys in `first:stop`."""

    parse: "Parser"
    address: int
    nbytes: int
    first: int
    stop: int


class Contents(NamedTuple):
    """What some nodes hold."""

    children: Sequence[Node] = ()
    entries: Entries | None = None
    pointers: Iterable[range] = ()
    """For each node, the places in it that are for the addresses of chunks."""


Parser: TypeAlias = Callable[[Sequence[Node], Sequence[Buffer]], Contents]
"""Parses all nodes of one kind on a level together, since a call of NumPy for each would be slow.

They come in the order of their keys.
"""


@frozen
class Numbering:
    """Keys as the row-major order of a grid of `counts`, with one axis moved to the front."""

    counts: Shape
    leading: int = 0

    def __post_init__(self) -> None:
        require(math.prod(max(count, 1) for count in self.counts) < MAX_KEY, "fewer chunks")

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def keys(self, coords: Coords) -> Values:
        keys: Values = coords[:, self.leading]
        for axis, count in enumerate(self.counts):
            if axis != self.leading:
                keys = keys * count + coords[:, axis]
        return keys

    def coords(self, keys: Values) -> Coords:
        coords = np.empty((len(self.counts), len(keys)), np.int64).T
        for axis, count in reversed([*enumerate(self.counts)]):
            if axis != self.leading:
                keys, coords[:, axis] = np.divmod(keys, max(count, 1))
        coords[:, self.leading] = keys
        return coords


class Fields:
    """Reads the little-endian fields of one structure in turn."""

    def __init__(self, data: Buffer, file: FileFormat) -> None:
        self._data, self._file = data, file
        self.position = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self.position

    def take(self, nbytes: int) -> Buffer:
        require(nbytes <= self.remaining, "a longer structure")
        self.position += nbytes
        return self._data[self.position - nbytes : self.position]

    def integer(self, nbytes: int = 1) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def length(self) -> int:
        return self.integer(self._file.length_nbytes)

    def address(self) -> int:
        nbytes = self._file.address_nbytes
        address = self.integer(nbytes)
        return UNDEFINED if address == 256**nbytes - 1 else address


class Columns:
    """Reads the little-endian fields of many records of one size in turn, a column at a time."""

    def __init__(self, parts: Sequence[Buffer], record_nbytes: int, file: FileFormat) -> None:
        self._rows = np.frombuffer(b"".join(parts), np.uint8).reshape(-1, record_nbytes)
        self._file, self._position = file, 0

    def integers(self, nbytes: int) -> Values:
        """One of eight bytes comes out negative if its top bit is set."""
        column = self._rows[:, self._position : self._position + nbytes]
        self._position += nbytes
        if nbytes in (4, 8):
            return column.view(f"<u{nbytes}")[:, 0].astype(np.int64)
        padded = np.zeros((len(column), 8), np.uint8)
        padded[:, :nbytes] = column
        return padded.view("<i8")[:, 0]

    def addresses(self) -> Values:
        nbytes = self._file.address_nbytes
        addresses = self.integers(nbytes)
        if nbytes < 8:
            addresses[addresses == 256**nbytes - 1] = UNDEFINED
        return addresses

    def places(self, array: IndexedArray, size_nbytes: int) -> tuple[Values, Values, Values]:
        """Chunks' addresses, sizes and masks, as every index but the version 1 B-tree has them."""
        addresses = self.addresses()
        if array.filtered:
            return addresses, self.integers(size_nbytes), self.integers(MASK_NBYTES)
        return addresses, np.full_like(addresses, array.chunk_nbytes), np.zeros_like(addresses)


def size_width(array: IndexedArray, place_nbytes: int) -> int:
    """How many of the bytes that give a chunk's place give its size. It varies with the writer."""
    spare = place_nbytes - array.file.address_nbytes
    if not array.filtered:
        require(spare == 0, "an address alone for an unfiltered chunk")
        return 0
    require(1 <= spare - MASK_NBYTES <= 8, "a chunk's size in 1 to 8 bytes")
    return spare - MASK_NBYTES


def checked(data: Buffer, prefix: bytes = b"") -> Buffer:
    """What lies between the prefix that a structure must have and the checksum that ends it."""
    body, digest = data[:-CHECKSUM_NBYTES], data[-CHECKSUM_NBYTES:]
    require(len(body) and body[: len(prefix)] == prefix, "another signature")
    require(
        imagecodecs.h5checksum_lookup3(body) == int.from_bytes(digest, "little"), "another checksum"
    )
    return body[len(prefix) :]


def with_checksum(body: Buffer) -> bytes:
    digest: int = imagecodecs.h5checksum_lookup3(body)
    return bytes(body) + digest.to_bytes(CHECKSUM_NBYTES, "little")


def pointers_at(first: int, step: int, counts: Iterable[int]) -> Iterable[range]:
    """The `pointers` of nodes that each have so many records, `step` bytes apart."""
    return (range(first, first + count * step, step) for count in counts)


def in_grid(entries: Entries, grid: Grid) -> Entries:
    """Without chunks past the shape, which a writer may store before it grows the array."""
    kept = np.ones(len(entries.coords), bool)
    for along, count in zip(entries.coords.T, grid.counts, strict=True):
        kept &= along < count
    return entries if kept.all() else Entries(*(column[kept] for column in entries))
