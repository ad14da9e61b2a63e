"""An array, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import Any

from chunkwright.arrays.stored import StoredArray
from chunkwright.engine.workers import read_ahead
from chunkwright.errors import SelectionError
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.selection import select
from chunkwright.model.types import Shape, Values

_AHEAD_NBYTES = 16 * 2**20
_SLAB_NBYTES = 4 * 2**20


class Blocks:
    """An array's chunks, indexed by integers or slices. Those at an edge are cut to the array."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array

    @property
    def shape(self) -> Shape:
        """How many blocks lie along each axis."""
        return _grid(self._array).counts

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[Values]:
        return (values for _, values in iter_blocks(self._array))

    def __getitem__(self, key: Any) -> Any:
        return self._array[(*self._region(key), ...)]

    def __setitem__(self, key: Any, values: Any) -> None:
        from chunkwright.arrays.assignment import assign

        assign(self._array, self._region(key), values)

    def _region(self, key: Any) -> tuple[slice, ...]:
        grid, label = _grid(self._array), f"the blocks of {self._array._label}"
        selection = select(key, grid.counts, label)
        backwards = any(span.step < 0 for span in selection.ranges.values())
        if (box := selection.box) is None or backwards:
            raise SelectionError(f"index {label} with integers, or slices without a step")
        return Box(grid.box(box.start).start, grid.box(box.stop).start).slices


def iter_blocks(array: StoredArray) -> Iterator[tuple[tuple[slice, ...], Values]]:
    """Yield each chunk's region and values, reading many chunks at a time."""
    grid, session = _grid(array), array._session
    cells = min(_AHEAD_NBYTES, session.memory // 8) // max(array.dtype.itemsize, 1)
    coarse = Grid(grid.shape, slab(grid.shape, cells, grid.chunks))

    def read(box: Box) -> Any:
        return array[(*box.slices, ...)]

    # A writer may change later blocks as it goes, and must then read its own writes.
    slabs = iter(()) if session.writable else read_ahead(read, coarse.pieces())
    for box in coarse.pieces():
        values, seen = (read(box) if session.writable else next(slabs)), session.changes
        for piece in grid.pieces(box):
            if session.changes == seen:
                yield piece.slices, piece.of(values, box.start).copy()
            else:
                yield piece.slices, read(piece)


def _grid(array: StoredArray) -> Grid:
    """The grid of blocks. An array without chunks is cut into slabs, to fit in memory too."""
    spec = array._spec
    cells = _SLAB_NBYTES // max(spec.dtype.itemsize, 1)
    return Grid(spec.shape, spec.chunks or slab(spec.whole, cells))
