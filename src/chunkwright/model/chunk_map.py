"""Where stored chunks lie, in NumPy arrays, so that no chunk costs a Python object."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Coords, Shape, Values


class ChunkMap(NamedTuple):
    """Where some chunks of an array lie: a row for each of the coords that were asked for."""

    sources: Sequence[ByteSource]
    """All of one kind. One that holds none of the chunks is here if it was found not to."""
    source_numbers: Values
    """Each chunk's place in `sources`."""
    ranges: Values
    """Each chunk's offset and length. Both are -1 if it is not stored."""
    masks: Values | None = None
    """Each chunk's filter mask. None is all zeros."""


@frozen
class ChunkIndex:
    """All the chunks that one source holds, by coord: those of an HDF5 array, or of a shard."""

    source: ByteSource
    counts: Shape
    """Chunks along each axis."""
    ranges: Values
    masks: Values | None = None
    numbers: Values | None = None
    """Each row's place in the row-major order of the grid, ascending. None if all have a row."""

    @classmethod
    def of(
        cls, source: ByteSource, counts: Shape, coords: Coords, ranges: Values, masks: Values
    ) -> Self:
        """Index a listing that is in any order."""
        numbers = chunk_numbers(coords, counts)
        order = np.argsort(numbers, kind="stable")
        numbers, ranges, masks = numbers[order], ranges[order], masks[order]
        dense = len(numbers) == math.prod(counts) and np.diff(numbers).all()
        return cls(
            source, counts, ranges, masks if masks.any() else None, None if dense else numbers
        )

    def find(self, coords: Coords) -> ChunkMap:
        rows, absent = chunk_numbers(coords, self.counts), None
        source_numbers = np.zeros(len(coords), np.intp)
        if self.numbers is not None:
            if not len(self.numbers):
                return ChunkMap([self.source], source_numbers, np.full((len(coords), 2), -1))
            wanted, rows = rows, np.minimum(self.numbers.searchsorted(rows), len(self.numbers) - 1)
            absent = self.numbers[rows] != wanted
        ranges, masks = self.ranges.take(rows, 0), None if self.masks is None else self.masks[rows]
        if absent is not None:
            ranges[absent] = -1
            if masks is not None:
                masks[absent] = 0
        return ChunkMap([self.source], source_numbers, ranges, masks)

    def range_of(self, coord: Sequence[int]) -> Range:
        """One chunk's range, many times as quickly as `find` gives it."""
        row = 0
        for position, count in zip(coord, self.counts, strict=True):
            row = row * count + position
        if self.numbers is not None:
            number, row = row, int(self.numbers.searchsorted(row))
            if row == len(self.numbers) or self.numbers[row] != number:
                return -1, -1
        offset, nbytes = self.ranges[row].tolist()
        return offset, nbytes

    def stored(self) -> Coords:
        """The coords of the chunks that exist, in row-major order."""
        present = self.ranges[:, 0] >= 0
        if self.numbers is None:
            return np.argwhere(present.reshape(self.counts))
        return np.stack(np.unravel_index(self.numbers[present], self.counts), axis=1)


@runtime_checkable
class Indexed(Protocol):
    """A backing that may have all its chunks in one source."""

    def whole_index(self) -> ChunkIndex | None:
        """Where all chunks lie, if that is in the file that describes the array."""


def are_likely_sizes(sizes: Values, chunk_nbytes: int) -> bool:
    """Whether codecs could make chunks so large. A size that is wrong would be allocated."""
    return bool(((sizes > 0) & (sizes <= 4 * chunk_nbytes + 2**16)).all())


def chunk_numbers(coords: Coords, counts: Shape) -> Values:
    """The place of each coord in the row-major order of a grid."""
    if not counts:
        return np.zeros(len(coords), np.int64)
    return np.asarray(np.ravel_multi_index(tuple(coords.T), counts))
