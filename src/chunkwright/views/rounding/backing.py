"""The values of an array, rounded as they are read."""

import threading
from dataclasses import replace

from chunkwright.cf.quantization import Rounder
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import Backing, FlatBacking, Layout, RegionBacking, chunk_edges
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.types import Coords, Values

_PIECE_CELLS = 2**16


class RoundedRegions(RegionBacking):
    """A fill is never rounded, so a chunk that the source does not store need not be stored."""

    whole_boxes = True

    def __init__(self, rounder: Rounder, source: Backing) -> None:
        self._rounder, self._source, self._turn = rounder, source, threading.Lock()
        self.label, self.layout = source.label, replace(source.layout, shards=None, order=None)
        if isinstance(source, FlatBacking):
            self.remote = source.source.remote
            return
        self.remote, self.buffer_nbytes = source.remote, source.layout.chunk_nbytes
        if isinstance(source, RegionBacking):
            self.buffer_nbytes = max(self.buffer_nbytes, source.buffer_nbytes)
            self.offsets = source.offsets

    def read(self, box: Box, out: Values) -> None:
        open_access(self._source).read_box(box, out)
        pieces = Grid(out.shape, slab(out.shape, _PIECE_CELLS)).pieces()
        Workers().each(self._round, (piece.of(out) for piece in pieces))

    def edges(self, axis: int) -> Values:
        return chunk_edges(self._source, axis)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"the rounded values of {self.label} cannot be written.")

    def stored(self) -> Coords | None:
        return None if isinstance(self._source, FlatBacking) else self._source.stored()

    def allow_missing_sources(self) -> None:
        if isinstance(self._source, RegionBacking):
            self._source.allow_missing_sources()

    def _round(self, values: Values) -> None:
        error = self._rounder(values)
        with self._turn:
            self.max_error = max(self.max_error, error)


class Zero(RegionBacking):
    """The value of a scalar that is there only for its attributes."""

    def __init__(self, label: str, layout: Layout) -> None:
        self.label, self.layout = label, layout

    def read(self, box: Box, out: Values) -> None:
        out[...] = 0

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")
