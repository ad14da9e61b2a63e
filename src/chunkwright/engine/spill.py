"""An array at rest in a scratch file, written by one shape of block and read by another.

The two grids cut the array into pieces. Each piece is stored in row-major order, and the pieces
of one outgoing block lie together, so every offset follows from the geometry alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.engine.workers import Workers, staging
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.types import Values
from chunkwright.storage.scratch import ScratchFile

_RUN_NBYTES = 2**20


@dataclass(frozen=True, slots=True)
class Spill:
    """Puts blocks of the `incoming` grid in a file, and gets those of the `outgoing` grid."""

    file: ScratchFile
    dtype: np.dtype[Any]
    incoming: Grid
    outgoing: Grid

    def put(self, block: Box, values: Values, workers: Workers) -> None:
        def write(run: tuple[int, Box]) -> None:
            offset, box = run
            room = staging(box.size * self.dtype.itemsize)
            self._view(room, box)[...] = self._raw(values)[box.relative_to(block.start).slices]
            self.file.write(offset, room)

        workers.each(
            write, (run for piece in self.outgoing.pieces(block) for run in self._runs(piece))
        )

    def get(self, block: Box, out: Values, workers: Workers) -> None:
        def read(run: tuple[int, Box]) -> None:
            offset, box = run
            room = staging(box.size * self.dtype.itemsize)
            self.file.read_into(offset, room)
            self._raw(out)[box.relative_to(block.start).slices] = self._view(room, box)

        workers.each(
            read, (run for piece in self.incoming.pieces(block) for run in self._runs(piece))
        )

    def _runs(self, piece: Box) -> list[tuple[int, Box]]:
        """A piece in stretches that are contiguous in the file and fit in a core's cache."""
        coord = [cell // step for cell, step in zip(piece.start, self.outgoing.chunks, strict=True)]
        block = self.outgoing.box(coord)
        cells = _cells_before(block, Box.whole(self.outgoing.shape)) + _cells_before(piece, block)
        runs = []
        step = slab(piece.shape, _RUN_NBYTES // self.dtype.itemsize)
        for run in Grid(piece.shape, step).pieces():
            runs.append((cells * self.dtype.itemsize, run.moved_by(piece.start)))
            cells += run.size
        return runs

    def _raw(self, values: Values) -> Values:
        """View cells as bytes, or NumPy would copy records by field and leave out padding."""
        return values.view(f"V{self.dtype.itemsize}")

    def _view(self, room: memoryview, box: Box) -> Values:
        return np.ndarray(box.shape, f"V{self.dtype.itemsize}", room)


def _cells_before(tile: Box, whole: Box) -> int:
    """How many cells lie in the tiles before this one, when tiles go in row-major order."""
    inner, outer = tile.shape, whole.shape
    return sum(
        math.prod(inner[:axis]) * (a - b) * math.prod(outer[axis + 1 :])
        for axis, (a, b) in enumerate(zip(tile.start, whole.start, strict=True))
    )
