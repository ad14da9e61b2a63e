"""The fast route for large chunks with no codec: touch just the bytes that are wanted.

A part of such a chunk can be reached without the rest, but each run of it costs a call. So a
chunk is read and written in parts until the calls have cost as much as taking it whole would.
"""

import itertools
import math
import operator
from collections.abc import Sequence

from chunkwright.engine.chunks import ChunkAccess, ChunkCache
from chunkwright.engine.flat import LONG_RUN_NBYTES, StridedReader
from chunkwright.engine.workers import Workers
from chunkwright.engine.writer import WriteBuffer
from chunkwright.model.backing import UnfilteredBacking
from chunkwright.model.grid import Box, slab
from chunkwright.model.selection import Cut, Selection, cut
from chunkwright.model.types import Cell, Coord, Coords, Values

_UNIT_NBYTES = 64 * 2**10
"""What scattered reads take at a time."""

_MOST_COUNTED = 4096


class UnfilteredAccess(ChunkAccess):
    """Reads and writes parts of chunks in place, for as long as that pays."""

    backing: UnfilteredBacking

    def __init__(
        self, backing: UnfilteredBacking, workers: Workers, cache: ChunkCache, buffer: WriteBuffer
    ) -> None:
        super().__init__(backing, workers, cache, buffer)
        self._reader = StridedReader(self.layout.chunks, self.layout.dtype.itemsize)
        self._wasted: dict[Coord, float] = {}
        """By chunk, what its parts have cost beyond their own bytes."""

    def _read_cell(self, coord: Coord, origin: list[int]) -> object:
        if self._in_memory(coord):
            return super()._read_cell(coord, origin)
        return self._read_cell_as_box(coord, origin)

    def _read_within(self, coord: Coord, origin: list[int], out: Values) -> None:
        if self._in_memory(coord) or not self._read_part(coord, origin, out):
            super()._read_within(coord, origin, out)

    def _read_box(self, box: Box, out: Values) -> None:
        def read(cuts: Sequence[Cut]) -> None:
            coord, inner, outer = zip(*cuts, strict=True)
            self._read_within(coord, [-cells.start for cells in inner], out[outer])

        spans = map(range, box.start, box.stop)
        cuts = [list(cut(*axis)) for axis in zip(spans, self.layout.chunks, strict=True)]
        count = math.prod(map(len, cuts))
        self.backing.expect(count)
        shared = count >= 2 * self.cores and out.nbytes >= count * LONG_RUN_NBYTES
        (self.workers if shared else Workers(1)).each(read, itertools.product(*cuts))

    def _read_part(self, coord: Coord, origin: list[int], out: Values) -> bool:
        """Read from the chunk that starts at `origin` in `out`. False if it is best read whole."""
        if (place := self.backing.locate(coord)) is None:
            corner = map(operator.mul, coord, self.layout.chunks)
            box = Box.at([*map(operator.sub, corner, origin)], out.shape)
            pays = self._pays(coord, self.backing.part_cost(box), out.nbytes)
            return pays and self.backing.read_part(box, out)
        if pays := self._pays(coord, self._reader.cost(out.shape), out.nbytes):
            offset = place.offset - self._reader.offset_of(origin)
            self._reader.read(place.source, offset, out, self.cores)
        return pays

    def _gather(self, selection: Selection, gathered: Values) -> None:
        unit = slab(self.layout.chunks, _UNIT_NBYTES // self.layout.dtype.itemsize)
        self._gather_boxes(selection, gathered, unit)

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        self._begin_write()
        box = Box.at(start, values.shape)
        coords = self.grid.touched(box) if only is None else only
        left = [not self._write_part(tuple(coord), box, values) for coord in coords.tolist()]
        if any(left):
            super().write_box(start, values, coords[left])

    def _write_part(self, coord: Coord, box: Box, values: Values) -> bool:
        if coord in self.held.chunks:
            return False
        overlap = self.grid.box(coord) & box
        part = overlap.of(values, box.start)
        pays = self._pays(coord, self.backing.part_cost(overlap), part.nbytes)
        return pays and self.backing.write_part(overlap, part)

    def _scatter(self, selection: Selection, gathered: Values) -> None:
        self._scatter_boxes(selection, gathered, self.grid)

    def _in_memory(self, coord: Coord) -> bool:
        return coord in self.held.chunks or self._cache.get((self._edition, coord)) is not None

    def _pays(self, coord: Coord, cost: float, nbytes: int) -> bool:
        """Whether to go on by parts. A whole chunk is copied twice: into memory, and out."""
        whole = 2 * self.coder.nbytes
        if not self._cache.holds(1, self.coder.nbytes):
            return cost <= whole
        if len(self._wasted) >= _MOST_COUNTED:
            self._wasted = {}
        if (wasted := self._wasted.pop(coord, 0) + cost - nbytes) > whole:
            return False
        self._wasted[coord] = wasted
        return True
