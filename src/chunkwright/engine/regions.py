"""The library route: someone else decodes, a box at a time."""

import math

from chunkwright.engine.base import Access
from chunkwright.engine.blanks import only_fill
from chunkwright.formats.backing import RegionStore
from chunkwright.geometry.grid import Box, Grid
from chunkwright.geometry.types import Cell, Coords, Shape, Values

_PIECE_NBYTES = 4 * 2**20
"""Libraries make copies of what they are handed, so they get it in pieces."""

_PIECE_CHUNKS = 1024
"""libhdf5 spends kilobytes on each chunk that one call touches."""


class RegionAccess(Access):
    backing: RegionStore

    def _read_box(self, box: Box, out: Values) -> None:
        def read(piece: Box) -> None:
            self.backing.read(piece, piece.of(out, box.start))

        pieces = self._pieces(box, self.layout.chunks)
        if self.backing.concurrent_reads:
            self.workers.each(read, pieces)
        else:
            for piece in pieces:
                read(piece)

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        box = Box.at(start, values.shape)
        if only is None:
            pieces = self._pieces(box, self.layout.write_unit)
        else:
            pieces = [self.grid.box(coord) & box for coord in only.tolist()]
        for piece in pieces:
            for part in self._occupied(piece, values, start) if self.omits_fill else [piece]:
                self.backing.write(part, part.of(values, start))

    def _occupied(self, box: Box, values: Values, start: Cell) -> list[Box]:
        """`box` whole, or if some of its chunks or shards hold only fill, the others."""
        units = list(Grid(self.layout.shape, self.layout.write_unit).pieces(box))
        kept = [unit for unit in units if not only_fill(unit.of(values, start), self.layout.fill)]
        return [box] if len(kept) == len(units) else kept

    def stored(self) -> Coords | None:
        return self.backing.stored()

    def _pieces(self, box: Box, unit: Shape) -> list[Box]:
        """`box`, cut on the borders of `unit` so that no chunk is decoded or encoded twice."""
        if self.backing.whole_boxes:
            return [box]
        unit_cells = math.prod(map(min, unit, box.shape))
        most = min(_PIECE_NBYTES // max(unit_cells * self.layout.dtype.itemsize, 1), _PIECE_CHUNKS)
        return list(Grid(self.layout.shape, unit).batches(box, most))
