"""Chunks that small writes are still filling, held in memory so that each is encoded once."""

import math

import numpy as np

from chunkwright.engine.workers import even_slices
from chunkwright.engine.writer import ChunkWriter
from chunkwright.model.grid import Box
from chunkwright.model.selection import Part
from chunkwright.model.types import Cell, Coord, Coords, Shape, Values
from chunkwright.planning.footprint import batch_count

_RIPE_NBYTES = 16 * 2**20
"""Filled chunks wait until there are enough of them to keep every core busy."""

_ENTRY_NBYTES = 400


class WriteBuffer:
    """One limit for the held chunks of all of a file's arrays. At 0, nothing outlives its write."""

    def __init__(self, capacity_nbytes: int) -> None:
        self.capacity_nbytes = capacity_nbytes
        self.nbytes = 0
        self.holders: dict[BufferedChunks, None] = {}

    def flush(self) -> None:
        for holder in list(self.holders):
            holder.flush()


class BufferedChunks:
    """One array's share of a write buffer: its partly written chunks, decoded."""

    def __init__(self, writer: ChunkWriter, buffer: WriteBuffer) -> None:
        self.chunks: dict[Coord, Values] = {}
        self._writer = writer
        self._coder = writer.coder
        self._buffer = buffer
        self._unwritten: dict[Coord, int] = {}
        """Cells still to come, if no write repeats another. It only decides when to encode."""
        self._ripe: dict[Coord, None] = {}

    def prefers(self, count: int) -> bool:
        """Whether so few whole chunks are better held, to be encoded beside later ones."""
        room = min(self._buffer.capacity_nbytes, _RIPE_NBYTES)
        return count < 2 * self._writer.workers.threads and 2 * self._coder.nbytes <= room

    def patch(self, coords: Coords, start: Cell, values: Values) -> None:
        """Write `values`, whose corner is the cell `start`, into the chunks at `coords`."""
        box, grid = Box.at(start, values.shape), self._coder.layout.grid
        most = batch_count(self._coder.nbytes) * self._writer.workers.threads
        for batch in even_slices(len(coords), most):
            boxes = {tuple(coord): grid.box(coord) for coord in coords[batch].tolist()}
            overlaps = {coord: own & box for coord, own in boxes.items()}
            absent = [coord for coord in boxes if coord not in self.chunks]
            self._hold([coord for coord in absent if overlaps[coord] != boxes[coord]])
            for coord, overlap in overlaps.items():
                if coord not in self.chunks:
                    self._add(coord, self._coder.to_array(None))
                inner = overlap.relative_to(boxes[coord].start).slices
                self.chunks[coord][inner] = overlap.of(values, start)
                self._unwritten[coord] -= overlap.size
                if self._unwritten[coord] <= 0:
                    self._ripe[coord] = None
            self._relieve()

    def update(self, part: Part, order: Shape, values: Values) -> None:
        if part.coord not in self.chunks:
            self._hold([part.coord])
        self.chunks[part.coord].transpose(order)[part.inner] = values
        self._relieve()

    def adopt(self, other: "BufferedChunks") -> None:
        for coord, values in other.chunks.items():
            self._add(coord, values)
        self._unwritten.update(other._unwritten)
        self._ripe.update(other._ripe)

    def discard(self, coords: Coords) -> None:
        if self.chunks:
            self.forget([coord for coord in map(tuple, coords.tolist()) if coord in self.chunks])

    def forget(self, coords: list[Coord]) -> None:
        for coord in coords:
            del self.chunks[coord], self._unwritten[coord]
            self._ripe.pop(coord, None)
        self._buffer.nbytes -= len(coords) * (self._coder.nbytes + _ENTRY_NBYTES)

    def flush(self) -> None:
        self._release(sorted(self.chunks))
        self._buffer.holders.pop(self, None)

    def _hold(self, coords: list[Coord]) -> None:
        """Load stored chunks into the buffer."""
        loaded: dict[Coord, Values] = {}

        def load(batch: slice) -> None:
            chunks = self._coder.load(self._rows(coords[batch]))
            loaded.update(zip(coords[batch], map(self._coder.to_array, chunks), strict=True))

        self._writer.workers.each(load, even_slices(len(coords), batch_count(self._coder.nbytes)))
        for coord, values in loaded.items():
            # Past the array's edge a stored chunk may hold anything, and the array may grow.
            for axis, length in enumerate(self._coder.layout.grid.box(coord).shape):
                values[(*[slice(None)] * axis, slice(length, None))] = self._coder.layout.fill
            self._add(coord, values)

    def _add(self, coord: Coord, values: Values) -> None:
        self.chunks[coord] = values
        # Appends go along the first axis, so there a chunk is not full at the array's edge.
        layout = self._coder.layout
        self._unwritten[coord] = math.prod((*layout.chunks[:1], *layout.grid.box(coord).shape[1:]))
        self._buffer.nbytes += self._coder.nbytes + _ENTRY_NBYTES
        self._buffer.holders[self] = None

    def _relieve(self) -> None:
        """Store everything if the buffer is over its limit, or else the full chunks once many."""
        if self._buffer.nbytes > self._buffer.capacity_nbytes:
            self._buffer.flush()
        elif len(self._ripe) * self._coder.nbytes >= _RIPE_NBYTES and not self._coder.layout.shards:
            self._release(sorted(self._ripe))

    def _release(self, coords: list[Coord]) -> None:
        """Encode and store chunks, and drop them from the buffer."""
        nbytes = self._coder.nbytes

        def cut(batch: Coords, room: memoryview) -> None:
            for place, coord in enumerate(batch.tolist()):
                slot = room[place * nbytes : (place + 1) * nbytes]
                self._coder.from_array(self.chunks[tuple(coord)], slot)

        self._writer.encode(self._rows(coords), cut)
        self.forget(coords)

    def _rows(self, coords: list[Coord]) -> Coords:
        return np.array(coords, np.int64).reshape(len(coords), len(self._coder.layout.shape))
