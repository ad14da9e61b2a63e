"""Choose the route to an array's values. The library route is here too."""

import math

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess, ChunkCache
from chunkwright.engine.coder import only_fill
from chunkwright.engine.unfiltered import FlatAccess, UnfilteredAccess
from chunkwright.engine.workers import Workers
from chunkwright.engine.writer import WriteBuffer
from chunkwright.model.backing import (
    Backing,
    ChunkBacking,
    FlatBacking,
    RegionBacking,
    UnfilteredBacking,
)
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Cell, Coords, Shape, Values

_PIECE_NBYTES = 4 * 2**20
"""Libraries make copies of what they are handed, so they get it in pieces."""

_PIECE_CHUNKS = 1024
"""libhdf5 spends kilobytes on each chunk that one call touches."""


def open_access(
    backing: Backing,
    workers: Workers | None = None,
    *,
    cache: ChunkCache | None = None,
    buffer: WriteBuffer | None = None,
) -> Access:
    """The access that suits a backing. Without `cache` and `buffer`, it keeps no values."""
    workers = workers or Workers()
    if isinstance(backing, UnfilteredBacking) and cache is not None:
        return UnfilteredAccess(backing, workers, cache, buffer or WriteBuffer(0))
    if isinstance(backing, ChunkBacking):
        return ChunkAccess(backing, workers, cache or ChunkCache(0), buffer or WriteBuffer(0))
    if isinstance(backing, FlatBacking):
        return FlatAccess(backing, workers)
    return RegionAccess(backing, workers)


class RegionAccess(Access):
    """The library route: reads and writes in pieces that end on the borders of chunks."""

    backing: RegionBacking

    def _read_box(self, box: Box, out: Values) -> None:
        def read(piece: Box) -> None:
            self.backing.read(piece, piece.of(out, box.start))

        workers = self.workers if self.backing.concurrent_reads else Workers(1)
        with Workers(self.cores).as_default():
            workers.each(read, self._pieces(box, self.layout.chunks))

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
