"""The fast route for values with no codec: touch the wanted bytes, in as few calls as pay.

They lie flat, or in large chunks. A part of such a chunk can be reached without the rest, but each
run of it costs a call. So a chunk is read and written in parts until the calls have cost as much
as taking it whole would.
"""

import itertools
import math
import operator
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess, ChunkCache
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.engine.writer import WriteBuffer
from chunkwright.model.backing import FlatBacking, Place, UnfilteredBacking
from chunkwright.model.bytes import ByteSource, bytes_of
from chunkwright.model.grid import Box, Grid, row_major_strides, slab
from chunkwright.model.selection import Selection
from chunkwright.model.types import Cell, Coord, Coords, Shape, Values

LONG_RUN_NBYTES = 128 * 2**10
"""Shorter runs are all Python, and threads would only queue for its lock."""

_RUN_NBYTES = 2**20
_MOST_RUNS = 4096
_CALL_NBYTES = 16 * 2**10
"""Reading past this many unwanted bytes takes as long as one more call."""
_REQUEST_NBYTES = 128 * 2**10
"""The same for one more request, among many that are sent together."""
_ROUND_NBYTES = 6 * 2**20
"""What is asked of a server at a time, for each core."""

_UNIT_NBYTES = 64 * 2**10
"""What scattered reads take at a time."""

_UNSHARED_NBYTES = 4 * 2**20
"""One call reads this much before a second thread has made up for waking it."""

_MOST_COUNTED = 4096
_MOST_PLANS = 32
_ONE_RUN = array("q", [0])


class _Plan(NamedTuple):
    """How to read a box of some shape from a disk: one run for each index of its first axes."""

    cost: float
    axis: int
    """The first axis that lies within a run."""
    run_nbytes: int
    starts: "array[int] | None" = None
    """From the box's first byte to each run's, if they are short and few enough to read at once."""
    packed_strides: Shape = ()
    """Of the box within those runs, when they lie end to end."""


class StridedReader:
    """Reads boxes of row-major values of `shape`, whose rows may lie `record_nbytes` apart."""

    def __init__(self, shape: Shape, itemsize: int, record_nbytes: int | None = None) -> None:
        strides = row_major_strides(shape, itemsize)
        if record_nbytes is not None:
            strides[0] = record_nbytes
        self._itemsize, self._strides = itemsize, tuple(strides)
        self._plans: dict[Shape, _Plan] = {}

    def offset_of(self, cell: Sequence[int]) -> int:
        return sum(map(operator.mul, cell, self._strides))

    def cost(self, shape: Shape) -> float:
        """The time that reading a box takes, as a number of bytes read in one go."""
        return (self._plans.get(shape) or self._plan(shape)).cost

    def is_one_run(self, out: Values) -> bool:
        """Whether a box of that shape is one short run of bytes, both here and in `out`."""
        plan = self._plans.get(out.shape) or self._plan(out.shape)
        return (
            not plan.axis
            and plan.run_nbytes == out.nbytes <= _RUN_NBYTES
            and out.flags.c_contiguous
        )

    def read(self, source: ByteSource, offset: int, out: Values, cores: int) -> None:
        """Fill `out` with the box whose first cell lies at `offset`."""
        _, axis, nbytes, starts, strides = self._plans.get(out.shape) or self._plan(out.shape)
        if source.remote and self._span_nbytes(out.shape) > _CALL_NBYTES:
            self._read_remotely(source, offset, out, min(cores, 4) * _ROUND_NBYTES)
        elif not axis and (nbytes <= _RUN_NBYTES or out.size == 1):
            self._read_run(source, offset, nbytes, out)
        elif starts:
            if out.nbytes == len(starts) * nbytes and out.flags.c_contiguous:
                source.read_runs(offset, starts, out)
            else:
                runs = np.asarray(staging(len(starts) * nbytes))
                source.read_runs(offset, starts, runs)
                out[...] = np.ndarray(out.shape, out.dtype, runs, 0, strides)
        elif axis and nbytes <= _CALL_NBYTES:
            self._read_short_runs(source, offset, nbytes, out, axis)
        elif (
            self._span_nbytes(out.shape) == out.nbytes <= _UNSHARED_NBYTES
            and out.flags.c_contiguous
        ):
            self._read_run(source, offset, out.nbytes, out)
        else:
            self._read_long_runs(source, offset, out, axis, cores)

    def _plan(self, shape: Shape) -> _Plan:
        """Plan a read, and keep the plan: small reads mostly repeat a shape."""
        if (nbytes := self._span_nbytes(shape)) <= _CALL_NBYTES or math.prod(shape) == 1:
            plan = _Plan(_CALL_NBYTES + nbytes, 0, nbytes)
        else:
            cost, axis = min((self._cost(shape, axis), axis) for axis in range(len(shape)))
            counts, nbytes = shape[:axis], self._span_nbytes(shape[axis:])
            plan = _Plan(cost, axis, nbytes)
            if axis and nbytes <= _CALL_NBYTES and math.prod(counts) <= _most_runs(nbytes):
                steps = [range(0, n * s, s) for n, s in zip(counts, self._strides, strict=False)]
                starts = array("q", map(sum, itertools.product(*steps)))
                packed = (*row_major_strides(counts, nbytes), *self._strides[axis:])
                plan = _Plan(cost, axis, nbytes, starts, packed)
        if len(self._plans) >= _MOST_PLANS:
            self._plans = {}
        self._plans[shape] = plan
        return plan

    def _read_long_runs(
        self, source: ByteSource, offset: int, out: Values, axis: int, cores: int
    ) -> None:
        cuts = list(even_slices(out.shape[axis], max(_RUN_NBYTES // self._strides[axis], 1)))

        def read(run: Any) -> None:
            part, at = out[run], offset + self.offset_of((*run[:-1], run[-1].start))
            self._read_run(source, at, self._span_nbytes(part.shape), part)

        runs = itertools.product(*map(range, out.shape[:axis]), cuts)
        longest = self._span_nbytes((cuts[0].stop, *out.shape[axis + 1 :]))
        Workers(cores if longest >= LONG_RUN_NBYTES else 1).each(read, runs)

    def _read_remotely(self, source: ByteSource, offset: int, out: Values, nbytes: int) -> None:
        """Ask for `nbytes` of runs at a time, and read through longer gaps than on a disk."""
        axis = min(range(out.ndim), key=lambda axis: self._cost(out.shape, axis, _REQUEST_NBYTES))
        cuts = list(even_slices(out.shape[axis], max(_RUN_NBYTES // self._strides[axis], 1)))
        longest = self._span_nbytes((cuts[0].stop, *out.shape[axis + 1 :]))
        runs: Iterator[Any] = itertools.product(*map(range, out.shape[:axis]), cuts)
        while some := list(itertools.islice(runs, min(nbytes // longest + 1, _MOST_RUNS))):
            starts = [offset + self.offset_of((*run[:-1], run[-1].start)) for run in some]
            parts = [out[run] for run in some]
            ranges = list(zip(starts, [self._span_nbytes(p.shape) for p in parts], strict=True))
            for part, run in zip(parts, source.read_batch([(source, ranges)]), strict=True):
                part[...] = np.ndarray(part.shape, out.dtype, run, strides=self._strides[axis:])

    def _read_short_runs(
        self, source: ByteSource, offset: int, span: int, out: Values, axis: int
    ) -> None:
        """Read a box of too many short runs for one batch, a slab of them at a time."""
        counts = out.shape[:axis]
        for box in Grid(counts, slab(counts, _most_runs(span))).pieces():
            self.read(source, offset + self.offset_of(box.start), out[box.slices], 1)

    def _cost(self, shape: Shape, axis: int, call_nbytes: int = _CALL_NBYTES) -> float:
        """Of one read for each index of the axes before `axis`."""
        if self._span_nbytes(shape[axis + 1 :]) > max(_RUN_NBYTES, self._itemsize):
            return math.inf
        return math.prod(shape[:axis]) * (call_nbytes + self._span_nbytes(shape[axis:]))

    def _span_nbytes(self, shape: Shape) -> int:
        """From the first byte to the last of a box that covers the trailing axes."""
        strides = self._strides[len(self._strides) - len(shape) :]
        return self._itemsize + sum(map(operator.mul, shape, strides)) - sum(strides)

    def _read_run(self, source: ByteSource, offset: int, nbytes: int, out: Values) -> None:
        if nbytes == out.nbytes and out.flags.c_contiguous:
            source.read_into(offset, bytes_of(out))
            return
        run = staging(nbytes)
        source.read_into(offset, run)
        strides = self._strides[len(self._strides) - out.ndim :]
        out[...] = np.ndarray(out.shape, out.dtype, run, strides=strides)


def _most_runs(run_nbytes: int) -> int:
    return min(_RUN_NBYTES // run_nbytes, _MOST_RUNS)


def _cut(start: int, stop: int, step: int) -> list[tuple[int, int, slice]]:
    """For each chunk along one axis of a box: its coord, its origin in its part, and that part.

    `selection.cut` also takes strides, and would double the time of a small read.
    """
    coord, skipped = divmod(start, step)
    cuts = [(coord, -skipped, slice(0, step - skipped))]
    for first in range(step - skipped, stop - start, step):
        coord += 1
        cuts.append((coord, 0, slice(first, first + step)))
    return cuts


class FlatAccess(Access):
    """Reads values that have no chunks by their offsets."""

    backing: FlatBacking

    def __init__(self, backing: FlatBacking, workers: Workers) -> None:
        super().__init__(backing, workers)
        layout = self.layout
        self._reader = StridedReader(layout.shape, layout.dtype.itemsize, backing.record_nbytes)

    def _read_box(self, box: Box, out: Values) -> None:
        offset = self.backing.offset + self._reader.offset_of(box.start)
        self._reader.read(self.backing.source, offset, out, self.cores)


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
        self._places: dict[Coord, Place] = {}
        self._caches = cache.holds(1, self.coder.nbytes)

    def _read_cell(self, coord: Coord, origin: Sequence[int]) -> object:
        if self._in_memory(coord):
            return super()._read_cell(coord, origin)
        return Access._read_cell(self, coord, origin)

    def _read_within(self, coord: Coord, origin: Sequence[int], out: Values) -> None:
        place = self._places.get(coord)
        if place is not None and not self._remote and self._reader.is_one_run(out):
            # A chunk in memory would be no quicker, so there is no cost to count.
            place.source.read_runs(place.offset - self._reader.offset_of(origin), _ONE_RUN, out)
        elif self._in_memory(coord):
            super()._read_within(coord, origin, out)
        elif (place := place or self._locate(coord)) is None:
            box = self._box_within(coord, origin, out.shape)
            pays = self._pays(coord, self.backing.part_cost(box), out.nbytes)
            if not (pays and self.backing.read_part(box, out)):
                super()._read_within(coord, origin, out)
        elif self._pays(coord, self._reader.cost(out.shape), out.nbytes):
            offset = place.offset - self._reader.offset_of(origin)
            self._reader.read(place.source, offset, out, self.cores)
        else:
            super()._read_within(coord, origin, out)

    def _read_box(self, box: Box, out: Values, *, roomy: bool = False) -> None:
        def read(cuts: Sequence[tuple[int, int, slice]]) -> None:
            coord, origin, outer = zip(*cuts, strict=True)
            self._read_within(coord, origin, out[outer])

        cuts = list(map(_cut, box.start, box.stop, self.layout.chunks))
        count = math.prod(map(len, cuts))
        # Chunks that have been located once are in an index that has been paid for.
        if self._remote or not self._places:
            self.backing.expect(self.grid.touched(box))
        if count >= 2 * self.cores and out.nbytes >= count * LONG_RUN_NBYTES:
            self.workers.each(read, itertools.product(*cuts))
        else:
            for each in itertools.product(*cuts):
                read(each)

    def _locate(self, coord: Coord) -> Place | None:
        if (place := self.backing.locate(coord)) is not None:
            if len(self._places) >= _MOST_COUNTED:
                self._places = {}
            self._places[coord] = place
        return place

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

    def _pays(self, coord: Coord, cost: float, nbytes: int) -> bool:
        """Whether to go on by parts. A whole chunk is copied twice: into memory, and out."""
        whole = 2 * self.coder.nbytes
        if not self._caches:
            return cost <= whole
        if len(self._wasted) >= _MOST_COUNTED:
            self._wasted = {}
        if (wasted := self._wasted.pop(coord, 0) + cost - nbytes) > whole:
            return False
        self._wasted[coord] = wasted
        return True
