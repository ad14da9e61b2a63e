"""Boxes of cells, the grids that cut arrays into chunks, and sets of chunk coords."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from chunkwright.model.frozen import frozen
from chunkwright.model.types import Cell, Coords, Shape, Values


@frozen
class Box:
    """The cells from `start` up to, but without, `stop`."""

    start: Cell
    stop: Cell

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Box":
        return cls(tuple(start), tuple(a + n for a, n in zip(start, shape, strict=True)))

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def shape(self) -> Shape:
        return tuple(max(b - a, 0) for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def __and__(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def of(self, values: Values, corner: Cell | None = None) -> Values:
        """A view of these cells in `values`, whose first cell is `corner`. It is never a scalar."""
        key: Any = (*(self if corner is None else self.relative_to(corner)).slices, ...)
        view: Values = values[key]
        return view

    def moved_by(self, steps: Cell) -> "Box":
        return Box.at([a + step for a, step in zip(self.start, steps, strict=True)], self.shape)

    def halves(self, unit: Shape) -> list["Box"]:
        """This box cut in two on a border of `unit`, or nothing if it lies in one."""
        for axis, span in enumerate(Grid(self.stop, unit).spans(self)):
            if len(span) > 1:
                cut = span[len(span) // 2] * unit[axis]
                stop, start = ((*at[:axis], cut, *at[axis + 1 :]) for at in (self.stop, self.start))
                return [Box(self.start, stop), Box(start, self.stop)]
        return []

    def relative_to(self, corner: Cell) -> "Box":
        """The same cells, counted from `corner`."""
        return Box.at([a - c for a, c in zip(self.start, corner, strict=True)], self.shape)


@frozen
class Grid:
    """An array of `shape`, cut every `chunks` cells. Edge chunks may reach past the array."""

    shape: Shape
    chunks: Shape

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.chunks) or any(length < 1 for length in self.chunks):
            raise ValueError(f"{self} needs a chunk length of at least 1 for each axis")

    @property
    def counts(self) -> Shape:
        """How many chunks lie along each axis."""
        return tuple(-(-n // c) for n, c in zip(self.shape, self.chunks, strict=True))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def box(self, coord: Sequence[int]) -> Box:
        """The cells of one chunk that lie inside the array."""
        start = tuple(int(i) * c for i, c in zip(coord, self.chunks, strict=True))
        stop = tuple(min(a + c, n) for a, c, n in zip(start, self.chunks, self.shape, strict=True))
        return Box(start, stop)

    def spans(self, box: Box) -> list[range]:
        """For each axis, the chunks that hold any cell of `box`."""
        return [
            range(a // c, (b - 1) // c + 1) if a < b else range(0)
            for a, b, c in zip(box.start, box.stop, self.chunks, strict=True)
        ]

    def touched(self, box: Box) -> Coords:
        """The chunks that hold any cell of `box`, in row-major order."""
        spans = self.spans(box)
        counts = [len(span) for span in spans]
        coords = np.empty((*counts, len(spans)), np.int64)
        for axis, span in enumerate(spans):
            along = np.arange(span.start, span.stop)
            coords[..., axis] = along.reshape(-1, *[1] * (len(spans) - axis - 1))
        return coords.reshape(math.prod(counts), len(spans))

    def pieces(self, box: Box | None = None) -> Iterator[Box]:
        """The parts into which the grid cuts `box` (or the whole array), in row-major order."""
        box = Box.whole(self.shape) if box is None else box
        for coord in itertools.product(*self.spans(box)):
            yield self.box(coord) & box

    def batches(self, box: Box, most: int) -> Iterator[Box]:
        """`box`, cut on chunk borders into parts that touch at most `most` chunks each."""
        spans = self.spans(box)
        corner = tuple(span.start * c for span, c in zip(spans, self.chunks, strict=True))
        counts = slab(tuple(map(len, spans)), most)
        step = tuple(count * c for count, c in zip(counts, self.chunks, strict=True))
        shifted = box.relative_to(corner)
        return (piece.moved_by(corner) for piece in Grid(shifted.stop, step).pieces(shifted))

    def within(self, box: Box, most_cells: int) -> Iterator[Box]:
        """`box`, cut on chunk borders into parts of at most `most_cells` where chunks allow."""
        return self.batches(box, most_cells // max(math.prod(map(min, self.chunks, box.shape)), 1))


def row_major_strides(shape: Shape, itemsize: int = 1) -> list[int]:
    """The step along each axis, in bytes or, with no `itemsize`, in cells."""
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def slab(shape: Shape, cells: int, unit: Shape | None = None) -> Shape:
    """The largest run of whole `unit`s, in row-major order, that has at most `cells` cells.

    It takes trailing axes whole while they fit, and is never smaller than one unit.
    """
    if 0 < math.prod(shape) <= cells:
        return tuple(shape)
    unit = unit or (1,) * len(shape)
    block = [max(min(u, n), 1) for u, n in zip(unit, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        room = cells // (math.prod(block) // block[axis])
        if room < shape[axis]:
            block[axis] = max(room // unit[axis] * unit[axis], block[axis])
            break
        block[axis] = max(shape[axis], 1)
    return tuple(block)


def group_rows(keys: Coords) -> list[Values]:
    """The row numbers of each distinct row of `keys`, the groups in row-major order."""
    if not keys.size:
        return [np.arange(len(keys))] if len(keys) else []
    order = np.lexsort(keys.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)


def distinct(coords: Coords) -> Coords:
    """Each row once, in row-major order."""
    if not coords.size:
        return coords[:1]
    coords = coords[np.lexsort(coords.T[::-1])]
    return coords[np.concatenate([[True], np.diff(coords, axis=0).any(axis=1)])]


def overlapped(coords: Coords, grid: Grid, chunks: Shape) -> Coords:
    """The chunks of shape `chunks` that share a cell with those of `grid` at `coords`."""
    for axis, (length, old, new) in enumerate(zip(grid.shape, grid.chunks, chunks, strict=True)):
        first = coords[:, axis] * old // new
        counts = (np.minimum((coords[:, axis] + 1) * old, length) - 1) // new - first + 1
        coords = np.repeat(coords, counts, axis=0)
        coords[:, axis] = np.repeat(first - np.cumsum(counts) + counts, counts)
        coords[:, axis] += np.arange(len(coords))
        coords = distinct(coords)
    return coords


def without(coords: Coords, others: Coords) -> Coords:
    """The rows of `coords` that `others` lacks. Neither repeats a row."""
    if not coords.size or not len(others):
        return coords[: 0 if len(others) else None]
    both = np.concatenate([others, coords])
    order = np.lexsort(both.T[::-1])
    first = np.concatenate([[True], np.diff(both[order], axis=0).any(axis=1)])
    found: Coords = both[order[first & (order >= len(others))]]
    return found
