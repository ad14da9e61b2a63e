"""An array, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkwright.engine.workers import read_ahead
from chunkwright.errors import DataError, SelectionError
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.selection import select
from chunkwright.model.types import Shape, Values

if TYPE_CHECKING:
    from chunkwright.arrays.array import Array

_AHEAD_NBYTES = 16 * 2**20
_SLAB_NBYTES = 4 * 2**20


class Blocks:
    """Index it with an integer or a slice for each axis. Blocks at an edge are cut to the array."""

    def __init__(self, array: "Array") -> None:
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
        self._array[self._region(key)] = values

    def _region(self, key: Any) -> tuple[slice, ...]:
        grid, label = _grid(self._array), f"the blocks of {self._array._label}"
        selection = select(key, grid.counts, label)
        backwards = any(span.step < 0 for span in selection.ranges.values())
        if (box := selection.box) is None or backwards:
            raise SelectionError(f"index {label} with integers, or slices without a step")
        return Box(grid.box(box.start).start, grid.box(box.stop).start).slices


def iter_blocks(array: "Array") -> Iterator[tuple[tuple[slice, ...], Values]]:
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


def merge(array: "Array", delta: "Array") -> None:
    from chunkwright.arrays.bulk import run_transfer
    from chunkwright.engine.transfer import Transfer

    with array._session.writing():
        for name in ("shape", "chunks"):
            if getattr(array, name) != getattr(delta, name):
                raise DataError(
                    f"cannot merge {delta._label} into {array._label}: its {name} is "
                    f"{getattr(delta, name)}, not {getattr(array, name)}. Create it like that."
                )
        if not np.can_cast(delta.dtype, array.dtype):
            raise DataError(
                f"cannot merge {delta._label} into {array._label}: {delta.dtype} values do not "
                f"all fit in {array.dtype}. Create it like its target."
            )

        def take() -> None:
            source, target = delta._session.access(delta.name), array._session.access(array.name)
            run_transfer(Transfer(source, target, only_stored=True), array._session)

        # A second attempt would not take back the chunks of the first, so ask that none be needed.
        with delta._session.tree.block_commits():
            delta._session.reading(take)


def _grid(array: "Array") -> Grid:
    """An array without chunks is cut into slabs, so that it too need not fit in memory."""
    spec = array._spec
    whole = tuple(max(length, 1) for length in spec.shape)
    return Grid(spec.shape, spec.chunks or slab(whole, _SLAB_NBYTES // max(spec.dtype.itemsize, 1)))
