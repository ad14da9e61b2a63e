"""Where the values lie in scratch between two passes, which cut the array in different ways."""

import math
import struct
from collections.abc import Iterator

import numpy as np

from chunkwright.codecs.buffers import require_filled
from chunkwright.codecs.compressors import Blosc
from chunkwright.engine.workers import Workers, staging
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.types import Buffer, Shape, Values
from chunkwright.storage.scratch import ScratchFile, ScratchObjects

_RUN_NBYTES = 2**20
_PROBED_NBYTES = 16 * 2**10
_LEAST_PACKED_NBYTES = 8 * _PROBED_NBYTES
_LEAST_SHRINK = 3
"""Values that shrink less are as quickly written and read as they are."""

_PACKED_HEADER = struct.Struct("<16sQ")
"""The file's tag, and the length of the compressed run that follows."""


@frozen
class Spill:
    """Puts blocks of the `incoming` grid in a file, and gets those of the `outgoing` grid.

    The two grids cut the array into pieces. Each piece is stored in row-major order, and the pieces
    of one outgoing block lie together, so every offset follows from the geometry alone. A run
    that is compressed leaves the rest of its place as a hole.
    """

    file: ScratchFile
    incoming: Grid
    outgoing: Grid

    def put(self, block: Box, values: Values, workers: Workers) -> None:
        def write(run: tuple[int, Values]) -> None:
            offset, cells = run
            room = staging(cells.nbytes)
            np.ndarray(cells.shape, cells.dtype, room)[...] = cells
            self._write(offset, room, cells.itemsize)

        workers.each(write, self._runs(self.outgoing, block, values))

    def get(self, block: Box, out: Values, workers: Workers) -> None:
        def read(run: tuple[int, Values]) -> None:
            offset, cells = run
            room = staging(cells.nbytes)
            self._read(offset, room)
            cells[...] = np.ndarray(cells.shape, cells.dtype, room)

        workers.each(read, self._runs(self.incoming, block, out))
        if self.file.tag is not None:  # A cluster may run a task again, and needs it to stay.
            before = _cells_before(block, Box.whole(self.outgoing.shape))
            self.file.discard(before * out.itemsize, out.nbytes)

    def _write(self, offset: int, run: memoryview, itemsize: int) -> None:
        if self._may_pack(run) and (packed := _packed(run, itemsize)):
            run = memoryview(_PACKED_HEADER.pack(self.file.tag, len(packed)) + packed)
        self.file.write(offset, run)

    def _read(self, offset: int, run: memoryview) -> None:
        if self._may_pack(run):
            tag, nbytes = _PACKED_HEADER.unpack(self.file.read(offset, _PACKED_HEADER.size))
            if tag == self.file.tag:
                packed = self.file.read(offset + _PACKED_HEADER.size, nbytes)
                require_filled(Blosc().decode(packed, run), run)
                return
        self.file.read_into(offset, run)

    def _may_pack(self, run: memoryview) -> bool:
        return self.file.tag is not None and len(run) >= _LEAST_PACKED_NBYTES

    def _runs(self, other: Grid, block: Box, values: Values) -> Iterator[tuple[int, Values]]:
        """A block's values by offset, in runs that are contiguous and fit in a core's cache."""
        whole = Box.whole(self.outgoing.shape)
        for piece in other.pieces(block):
            home = _home(piece, self.outgoing)
            offset = (_cells_before(home, whole) + _cells_before(piece, home)) * values.itemsize
            yield from _runs_of(piece, values, block, offset, _RUN_NBYTES)


@frozen
class ObjectSpill:
    """A `Spill` to objects, which cannot be written in parts.

    So here it is the pieces of one incoming block that lie together, in a stream of their own.
    """

    objects: ScratchObjects
    incoming: Grid
    outgoing: Grid

    def put(self, block: Box, values: Values, workers: Workers) -> None:
        runs = (
            cells.tobytes()
            for piece in self.outgoing.pieces(block)
            for _, cells in _runs_of(piece, values, block, 0, self.objects.segment_nbytes)
        )
        self.objects.write(block.start, runs)

    def get(self, block: Box, out: Values, workers: Workers) -> None:
        for cells, part in self.objects.read(self._wanted(block, out)):
            cells[...] = np.ndarray(cells.shape, cells.dtype, part)

    def _wanted(self, block: Box, out: Values) -> Iterator[tuple[Shape, int, Values]]:
        for piece in self.incoming.pieces(block):
            home = _home(piece, self.incoming)
            start = _cells_before(piece, home) * out.itemsize
            for offset, cells in _runs_of(piece, out, block, start, self.objects.segment_nbytes):
                yield home.start, offset, cells


def _home(piece: Box, grid: Grid) -> Box:
    return grid.box([cell // step for cell, step in zip(piece.start, grid.chunks, strict=True)])


def _runs_of(
    piece: Box, values: Values, block: Box, offset: int, most_nbytes: int
) -> Iterator[tuple[int, Values]]:
    """A piece of a block's values in row-major runs, each with its offset from `offset` on."""
    # As bytes, or NumPy would copy records by field and leave out padding.
    raw = values.view(f"V{values.itemsize}")
    for run in Grid(piece.shape, slab(piece.shape, most_nbytes // raw.itemsize)).pieces():
        yield offset, run.moved_by(piece.start).of(raw, block.start)
        offset += run.size * raw.itemsize


def _cells_before(tile: Box, whole: Box) -> int:
    """How many cells lie in the tiles before this one, when tiles go in row-major order."""
    inner, outer = tile.shape, whole.shape
    return sum(
        math.prod(inner[:axis]) * (a - b) * math.prod(outer[axis + 1 :])
        for axis, (a, b) in enumerate(zip(tile.start, whole.start, strict=True))
    )


def _packed(run: memoryview, itemsize: int) -> Buffer | None:
    """A run in Blosc's LZ4, if that is much shorter. An excerpt is tried first."""
    codec = Blosc("lz4", 1, "byte", itemsize if itemsize in (2, 4, 8, 16) else 1)
    excerpt = run[len(run) // 32 * 16 :][:_PROBED_NBYTES]
    if _LEAST_SHRINK * len(codec.encode(excerpt)) > len(excerpt):
        return None
    packed = codec.encode(run)
    return packed if _PACKED_HEADER.size + len(packed) < len(run) else None
