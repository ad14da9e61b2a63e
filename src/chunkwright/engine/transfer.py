"""Carry all values of one array into another, by a strategy that bounds the memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from chunkwright.codecs.speeds import FLAT_RATE, LIBRARY_RATE
from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.ragged import RaggedReader
from chunkwright.engine.workers import may_wait, write_behind
from chunkwright.model.backing import Backing, RegionBacking
from chunkwright.model.copying import Blueprint
from chunkwright.model.grid import Box, Grid, group_rows, overlapped, without
from chunkwright.model.types import Coords, Shape, Values
from chunkwright.planning.footprint import Endpoint
from chunkwright.planning.strategy import IN_FLIGHT_PARTS, Strategy, TransferProblem
from chunkwright.storage.scratch import Scratch, ScratchFile, new_scratch

if TYPE_CHECKING:
    from chunkwright.engine.spill import ObjectSpill, Spill

_CACHE_LINE = 64
_READ_SHARE, _WRITE_SHARE = 0.3, 0.7

Advance = Callable[[float], object]
"""Hears of each further fraction of the work that is done."""

_OBJECT_NBYTES = 256
"""A guess at what a string or a ragged row takes in memory."""

_STEP_NBYTES = 256 * 2**20
"""Progress is reported at least this often."""


def batch_nbytes(strategy: Strategy, itemsize: int) -> int:
    """How much of a block may be on its way to or from object storage."""
    blocks = strategy.block, strategy.read_block or strategy.block
    return max(map(math.prod, blocks)) * itemsize // IN_FLIGHT_PARTS


class Block(NamedTuple):
    """A piece of work that owns whole chunks or shards of the target, and can be done again."""

    box: Box
    only: Coords | None
    """The target chunks to write, where that is not all that the box touches."""


def _unheard(fraction: float) -> None:
    pass


class Mover:
    """Moves single blocks between two arrays of one shape, through one buffer."""

    def __init__(self, source: Access, target: Access, strategy: Strategy) -> None:
        self._source, self._target, self._strategy = source, target, strategy
        self._room: Values = np.empty(0, source.layout.dtype)

    def spill(self, box: Box, file: Scratch, advance: Advance = _unheard) -> None:
        """The first of two passes, for one of the strategy's read blocks."""
        self._spill(file).put(box, self._read(box, advance), self._source.workers)

    def move(self, block: Block, file: Scratch | None, advance: Advance = _unheard) -> None:
        """With a `file`, the values come from there."""
        source, target, (box, only) = self._source, self._target, block
        if self._strategy.kind == "copy":
            assert isinstance(source, ChunkAccess) and isinstance(target, ChunkAccess)
            target.copy_stored(source, source.grid.touched(box) if only is None else only)
            advance(1.0)
        elif _must_weigh(source.backing):
            for part, values in RaggedReader(source, target, self._strategy.room_nbytes).parts(box):
                inside = None if only is None else _touching(only, part, target.grid)
                self._write(Block(part, inside), values, advance, part.size / box.size)
                del values  # The next part needs its room.
        elif file is None:
            values = self._read(box, _scaled(advance, _READ_SHARE))
            self._write(block, values, advance, _WRITE_SHARE)
        else:
            # The file gives only whole blocks, though a sparse source may need less.
            spill = self._spill(file)
            box = spill.outgoing.box(np.array(box.start) // self._strategy.block)
            spill.get(box, values := self._room_for(box), source.workers)
            self._write(Block(box, only), values, advance, 1.0)

    def load(self, block: Block, advance: Advance) -> Iterator[object]:
        """Read a block of plain values. To write it, exhaust the result before the next call."""
        values = self._read(block.box, _scaled(advance, _READ_SHARE))
        return map(_scaled(advance, _WRITE_SHARE), self._writes(block, values))

    def _read(self, box: Box, advance: Advance) -> Values:
        values = self._room_for(box)
        for part in self._source.grid.within(box, _STEP_NBYTES // values.itemsize):
            self._source.read_box(part, part.of(values, box.start))
            advance(part.size / box.size)
        return values

    def _write(self, block: Block, values: Values, advance: Advance, share: float) -> None:
        for done in self._writes(block, values):
            advance(share * done)

    def _writes(self, block: Block, values: Values) -> Iterator[float]:
        """Write a block in steps, and give the fraction of it that each was."""
        (box, only), layout = block, self._target.layout
        values = converted(values, layout.dtype)
        steps = Grid(layout.shape, layout.write_unit).within(box, _STEP_NBYTES // values.itemsize)
        for part in steps if only is None else [box]:
            self._target.write_box(part.start, part.of(values, box.start), only)
            yield part.size / box.size

    def _room_for(self, box: Box) -> Values:
        if self._room.size < box.size:
            self._room = self._room[:0].copy()
            room = np.empty(box.size + _CACHE_LINE, self._room.dtype)
            # Short rows that straddle cache lines take longer to gather.
            self._room = room[-room.ctypes.data % _CACHE_LINE // max(room.itemsize, 1) :]
        return self._room[: box.size].reshape(box.shape)

    def _spill(self, file: Scratch) -> "Spill | ObjectSpill":
        from chunkwright.engine.spill import ObjectSpill, Spill

        shape, strategy = self._source.layout.shape, self._strategy
        assert strategy.read_block is not None
        grids = Grid(shape, strategy.read_block), Grid(shape, strategy.block)
        return Spill(file, *grids) if isinstance(file, ScratchFile) else ObjectSpill(file, *grids)


class Transfer:
    """A copy between two arrays of one shape.

    `blank` says that the target stores nothing yet, so that where the fills agree, unstored chunks
    may stay unstored. With `only_stored`, they are passed over whatever the target holds.
    `finished` are chunks of the target that already hold their values.
    """

    def __init__(
        self,
        source: Access,
        target: Access,
        *,
        blank: bool = True,
        only_stored: bool = False,
        finished: Coords | None = None,
    ) -> None:
        self.source, self.target = source, target
        self.shape = source.layout.shape
        self._sparse = only_stored or (
            blank and fills_agree(source.layout.fill, target.layout.fill)
        )
        stored = source.stored() if self._sparse else None
        self._stored_count = source.grid.count if stored is None else len(stored)
        self._needed = None
        if stored is not None and len(stored) < source.grid.count:
            self._needed = overlapped(stored, source.grid, target.layout.chunks)
        if finished is not None and len(finished):
            wanted = self._needed
            wanted = target.grid.touched(Box.whole(self.shape)) if wanted is None else wanted
            self._needed = without(wanted, finished)

    @property
    def idle(self) -> bool:
        return not math.prod(self.shape) or (self._needed is not None and not len(self._needed))

    def job(self, *, spillable: bool) -> TransferProblem:
        ends = Blueprint.of(self.source.backing), Blueprint.of(self.target.backing)
        label, stored = self.source.label, self._stored_count
        return problem_of(label, *ends, stored, sparse=self._sparse, spillable=spillable)

    def run(self, strategy: Strategy, scratch: str | None, advance: Advance = _unheard) -> None:
        mover = Mover(self.source, self.target, strategy)
        count, blocks = self.blocks(strategy.block)
        threads, roomy = strategy.threads, strategy.roomy
        moved = _scaled(advance, 1 if strategy.read_block is None else 0.6, count)
        with self.source.using(threads, roomy=roomy), self.target.using(threads, roomy=roomy):
            if strategy.overlapped and may_wait() and not _must_weigh(self.source.backing):
                movers = itertools.cycle([mover, Mover(self.source, self.target, strategy)])
                write_behind(next(movers).load(block, moved) for block in blocks)
            elif strategy.read_block is None:
                for block in blocks:
                    mover.move(block, None, moved)
            else:
                assert scratch is not None
                incoming = Grid(self.shape, strategy.read_block)
                batch = batch_nbytes(strategy, self.source.layout.dtype.itemsize)
                with new_scratch(scratch, strategy.scratch_nbytes, batch) as file:
                    for box in incoming.pieces():
                        mover.spill(box, file, _scaled(advance, 0.4, incoming.count))
                    for block in blocks:
                        mover.move(block, file, moved)
            self.target.flush()

    def blocks(self, shape: Shape) -> tuple[int, Iterator[Block]]:
        """How many blocks of that shape have work in them, and those blocks."""
        if self.idle:
            return 0, iter(())
        if (needed := self._needed) is None:
            grid = Grid(self.shape, shape)
            return grid.count, (Block(box, None) for box in grid.pieces())
        chunks, grid = np.array(self.target.layout.chunks, np.int64), self.target.grid
        groups = [needed[rows] for rows in group_rows(needed * chunks // shape)]
        return len(groups), (
            Block(Box(grid.box(coords.min(0)).start, grid.box(coords.max(0)).stop), coords)
            for coords in groups
        )


def _scaled(advance: Advance, share: float, count: int = 1) -> Advance:
    """For each of `count` blocks, which together are a `share` of the work."""
    return lambda done: advance(share * done / count)


def problem_of(
    label: str, source: Blueprint, target: Blueprint, stored: int, *, sparse: bool, spillable: bool
) -> TransferProblem:
    """The problem of moving `stored` chunks. `sparse`: those that are not stored may stay so."""
    a, b = source.layout, target.layout
    identical = (
        sparse
        and source.pipeline is not None
        and (source.pipeline, a.chunks, a.order) == (target.pipeline, b.chunks, b.order)
        and a.dtype == b.dtype
        and fills_agree(a.fill, b.fill)
    )
    return TransferProblem(
        label,
        a.shape,
        _endpoint(source, writing=False),
        _endpoint(target, writing=True),
        stored,
        identical=identical,
        spillable=spillable and not a.dtype.hasobject,
        indexed=source.pipeline is not None,
    )


def _must_weigh(source: Backing) -> bool:
    return isinstance(source, RegionBacking) and source.in_file and source.layout.dtype.hasobject


def _touching(coords: Coords, box: Box, grid: Grid) -> Coords:
    spans = grid.spans(box)
    firsts, stops = [span.start for span in spans], [span.stop for span in spans]
    return coords[((coords >= firsts) & (coords < stops)).all(axis=1)]


def _endpoint(end: Blueprint, *, writing: bool) -> Endpoint:
    layout = end.layout
    if end.pipeline is None:
        rate = FLAT_RATE if end.flat else LIBRARY_RATE
        itemsize, behind = item_nbytes(layout.dtype), (end.buffer_nbytes, end.offsets)
        return Endpoint(layout.chunks, itemsize, rate, layout.shards, end.remote, True, *behind)
    rate = end.pipeline.encode_rate if writing else end.pipeline.decode_rate
    return Endpoint(layout.chunks, layout.dtype.itemsize, rate, layout.shards, end.remote)


def item_nbytes(dtype: np.dtype[Any]) -> int:
    return max(dtype.itemsize, 1) + _OBJECT_NBYTES * dtype.hasobject


def converted(values: Values, dtype: np.dtype[Any]) -> Values:
    """`values` in `dtype`, in place where only the byte order differs."""
    if values.dtype != dtype and dtype.kind in "iufc" and values.dtype == dtype.newbyteorder():
        return values.byteswap(inplace=True).view(dtype)
    return values.astype(dtype, copy=False)


def fills_agree(ours: Values, theirs: Values) -> bool:
    """Whether an unstored chunk reads the same with either fill, bit for bit."""
    if ours.dtype.hasobject or theirs.dtype.hasobject:
        return bool(np.array_equal(ours.astype(object)[()], theirs.astype(object)[()]))
    return converted(ours.copy(), theirs.dtype).tobytes() == theirs.tobytes()
