"""NumPy indexing on top of reads and writes of boxes."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from chunkwright.engine.workers import Workers
from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import Backing, ChunkBacking, FlatBacking
from chunkwright.model.grid import Box, Grid
from chunkwright.model.indexing import plain_index
from chunkwright.model.selection import Selection, axis_order, merged, narrowed, parts, select
from chunkwright.model.types import Cell, Coord, Coords, Shape, Values
from chunkwright.planning.footprint import threads_for

_GATHER_NBYTES = 2**20


class Access(ABC):
    """The values of one array. Any threads may read at once; a write needs it to itself."""

    def __init__(self, backing: Backing, workers: Workers) -> None:
        self.backing = backing
        self.label = backing.label
        self.layout = backing.layout
        self.grid = backing.layout.grid
        self.cores = workers.threads
        self.roomy = False
        """There is memory for longer batches."""
        self.omits_fill = False
        self._remote = isinstance(backing, ChunkBacking) and backing.remote

    @property
    def workers(self) -> Workers:
        return Workers(threads_for(self.cores, self.layout.chunk_nbytes, remote=self._remote))

    @contextmanager
    def using(self, cores: int, *, roomy: bool = False) -> Iterator[None]:
        """For a while, keep to the buffers of so many cores."""
        before = self.cores, self.roomy
        self.cores, self.roomy = min(cores, self.cores), roomy
        try:
            yield
        finally:
            self.cores, self.roomy = before

    def read(self, key: Any) -> Any:
        layout = self.layout
        if (plain := plain_index(key, layout.shape, layout.chunks)) is not None:
            start, lengths, shape, coord, origin = plain
            if coord is not None and not shape:
                return self._read_cell(coord, origin)
            out = np.empty(lengths, layout.dtype)
            if coord is None:
                self._read_result(Box.at(start, lengths), out)
            else:
                self._read_within(coord, origin, out)
            return out.reshape(shape)
        selection = select(key, self.layout.shape, self.label)
        result, gathered = selection.allocate(self.layout.dtype)
        if not result.size:
            return result
        if (whole := selection.box) is not None:
            self._read_result(whole, gathered)
            return result[()] if selection.scalar else result
        self._gather(selection, gathered)
        return result

    def write(self, key: Any, values: Values) -> None:
        """Assign to an index. `values` have the layout's dtype, and broadcast to its shape."""
        plain = plain_index(key, self.layout.shape, self.layout.chunks)
        if plain is not None and values.shape == plain[2]:
            start, lengths, _, coord, origin = plain
            values = values.reshape(lengths)
            if coord is None or not self._write_held(coord, origin, values):
                self.write_box(start, values)
            return
        selection = select(key, self.layout.shape, self.label)
        gathered = selection.gather(values, self.label)
        if not gathered.size:
            return
        if (box := selection.box) is not None:
            self.write_box(box.start, gathered)
            return
        self._scatter(selection, gathered)

    def read_box(self, box: Box, out: Values | None = None) -> Values:
        """Read a box inside the array. `out` has its shape, the layout's dtype, any strides."""
        out = np.empty(box.shape, self.layout.dtype) if out is None else out
        if out.nbytes:
            self._read_box(box, out)
        return out

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        """Write `values` at `start`. They have the layout's dtype and fit inside the array.

        `only` limits the write to some of the chunks that they touch.
        """
        raise ReadOnlyError(f"{self.label} cannot be written")

    def omit_fill(self) -> None:
        """Leave out chunks that hold only fill, where that reads the same.

        It is for a copy, which writes each chunk once and replaces none.
        """
        self.omits_fill = not isinstance(self.backing, FlatBacking) and self.backing.implies_fill

    def stored(self) -> Coords | None:
        """The chunks that hold values, or None if all do."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Hand the backing whatever writes are still held in memory."""

    @abstractmethod
    def _read_box(self, box: Box, out: Values) -> None: ...

    def _read_result(self, box: Box, out: Values) -> None:
        """As `_read_box`, for a caller that has no budget of memory."""
        self._read_box(box, out)

    def _read_within(self, coord: Coord, origin: Sequence[int], out: Values) -> None:
        """Read a box that lies in one chunk, whose corner is at `origin` in `out`."""
        self._read_box(self._box_within(coord, origin, out.shape), out)

    def _read_cell(self, coord: Coord, origin: Sequence[int]) -> Any:
        out = np.empty((1,) * len(coord), self.layout.dtype)
        self._read_within(coord, origin, out)
        return out.reshape(())[()]

    def _write_held(self, coord: Coord, origin: Sequence[int], values: Values) -> bool:
        """Write a box that lies in one chunk, if that chunk is held in memory."""
        return False

    def _box_within(self, coord: Coord, origin: Sequence[int], shape: Shape) -> Box:
        corner = map(operator.mul, coord, self.layout.chunks)
        return Box.at([*map(operator.sub, corner, origin)], shape)

    def _gather(self, selection: Selection, gathered: Values) -> None:
        """Read a selection that is not a box."""
        self._gather_boxes(selection, gathered, self.layout.chunks)

    def _gather_boxes(self, selection: Selection, gathered: Values, unit: Shape) -> None:
        """Read the cells' surroundings, but no `unit` that holds none of them."""
        grid, order = self._merged(unit, selection), axis_order(selection)
        for part in parts(selection, grid):
            box, inner = narrowed(part, order, grid)
            gathered[part.outer] = self.read_box(box).transpose(order)[inner]

    def _scatter(self, selection: Selection, gathered: Values) -> None:
        """Write a selection that is not a box."""
        self._scatter_boxes(selection, gathered, self._merged(self.layout.chunks, selection))

    def _scatter_boxes(self, selection: Selection, gathered: Values, grid: Grid) -> None:
        order = axis_order(selection)
        for part in parts(selection, grid):
            box, inner = narrowed(part, order, grid)
            values = gathered[part.outer]
            if selection.points or values.size < box.size:
                around = self.read_box(box)
                around.transpose(order)[inner] = values
                values = around
            self.write_box(box.start, values)

    def _merged(self, unit: Shape, selection: Selection) -> Grid:
        most_cells = _GATHER_NBYTES // max(self.layout.dtype.itemsize, 1)
        return Grid(self.layout.shape, merged(unit, selection, most_cells))
