"""Read the values of arrays: to compare two, or to find the damaged chunks of one.

Two are compared as the engine would copy one onto the other. A copy's strategies already solve
the hard part, which is to meet maps with series in bounded memory without decoding chunks again.
"""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from shutil import disk_usage
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Advance, Transfer, item_nbytes
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import BudgetError, CorruptError
from chunkwright.formats.comparison.bits import show_value, unequal
from chunkwright.model.backing import RegionBacking
from chunkwright.model.findings import Difference, Readable, ValuesToCheck, ValuesToCompare, both
from chunkwright.model.grid import Box, Grid, slab, without
from chunkwright.model.types import Cell, Coords, Values
from chunkwright.model.units import KiB, MiB, format_size
from chunkwright.planning.footprint import batch_count
from chunkwright.planning.strategy import Strategy, choose_strategy
from chunkwright.storage.locations import is_remote

if TYPE_CHECKING:
    from chunkwright.comparing.deviations import Gauge

_PIECE_NBYTES = MiB
_GAUGED_CELLS = 2**15
"""Measuring makes several copies in doubles, so it takes this many values at a time."""

_SMALL_NBYTES = 256 * KiB
_COPIES_OF_A_CHUNK = 3
"""As it is stored, between two filters, and decoded."""


class Budget(NamedTuple):
    """The memory and the scratch folder that a comparison may use."""

    nbytes: int
    held_nbytes: int
    """How much of it is taken already."""
    scratch: str


class _UnequalError(Exception):
    """Ends a comparison at the first difference that it meets."""


def equal_nbytes(
    pair: ValuesToCompare, workers: Workers, budget: Budget, advance: Advance
) -> int | None:
    """The bytes that were compared if two arrays are equal, or None as soon as they prove not."""
    with suppress(_UnequalError):
        return compare_values(pair, workers, budget, advance, halts=True)[1]
    return None


def compare_values(
    pair: ValuesToCompare,
    workers: Workers,
    budget: Budget,
    advance: Advance,
    gauge: "Gauge | None" = None,
    *,
    halts: bool = False,
) -> tuple[list[Difference], int]:
    """Find the first cell that differs, if any does. Also count the bytes that were compared.

    A `gauge` measures the differences of numbers, and lets those pass that are within its limit.
    """
    if gauge is not None:
        sides = (s._replace(backing=s.typed()) if s.typed else s for s in (pair.first, pair.second))
        pair = ValuesToCompare(pair.path, next(sides), next(sides))
    first, second = (open_access(side.backing, workers) for side in (pair.first, pair.second))
    judge = _Judge(first, second, workers, pair.significant, gauge, halts=halts)
    if first.layout.nbytes and max(first.layout.chunk_nbytes, second.layout.chunk_nbytes) > MiB:
        # Refuse before a chunk is read: for a small array too, and to check a listing of chunks.
        _strategy(Transfer(first, judge, blank=False), budget, 1, stored=1)
    ragged = first.layout.dtype.hasobject and first.layout.nbytes > first.layout.dtype.itemsize
    if first.layout.nbytes <= _SMALL_NBYTES and not ragged:
        whole = Box.whole(first.layout.shape)
        judge.write_box(whole.start, first.read_box(whole))
        advance(1.0)
    else:
        transfer = Transfer(first, judge)
        transfer.run(_strategy(transfer, budget, workers.threads), budget.scratch, advance)
        judge.check_rest()
    nbytes = judge.compared * first.layout.dtype.itemsize
    if (index := judge.first) is None:
        return [], nbytes
    shown = both(_show(pair.first, first, index), _show(pair.second, second, index))
    more = f"; {judge.count - 1:,} more differ" if judge.count > 1 else ""
    where = f" at {list(index)}" if index else ""
    return [Difference(pair.path, "values", f"the value{where} is {shown}{more}", index)], nbytes


def _stored_coords(access: Access) -> Coords:
    """The chunks that an array stores, or all of them if it cannot tell."""
    coords = access.stored()
    return access.grid.touched(Box.whole(access.layout.shape)) if coords is None else coords


def _reads_in_turn(access: Access) -> bool:
    return isinstance(access.backing, RegionBacking) and not access.backing.concurrent_reads


def _strategy(
    transfer: Transfer, budget: Budget, threads: int, stored: int | None = None
) -> Strategy:
    """Plan the comparison as a copy, whose room for encoding serves to decode the second array."""
    job = replace(transfer.job(spillable=True), identical=False)
    job = job if stored is None else replace(job, stored=stored)
    if is_remote(budget.scratch):
        job = replace(job, remote_scratch=True)
    elif not os.access(budget.scratch, os.W_OK) or disk_usage(budget.scratch).free < 2 * job.nbytes:
        job = replace(job, spillable=False)
    return choose_strategy(
        job, budget.nbytes, threads, held_nbytes=budget.held_nbytes, verb="compare"
    )


def _show(side: Readable, access: Access, index: Cell) -> str:
    if side.show:
        return side.show(index)
    return show_value(access.read_box(Box.at(index, [1] * len(index))).reshape(()))


class _Judge(Access):
    """Stands in for the second array as the target of a copy, and compares what it is given."""

    def __init__(
        self,
        first: Access,
        second: Access,
        workers: Workers,
        significant: Values | None,
        gauge: "Gauge | None",
        *,
        halts: bool,
    ) -> None:
        super().__init__(second.backing, workers)
        self._gauge, self._halts = gauge, halts
        self.layout = replace(second.layout, dtype=first.layout.dtype, fill=first.layout.fill)
        self._second, self._significant = second, significant
        self._piece_cells = _PIECE_NBYTES // item_nbytes(second.layout.dtype)
        self._done = [np.empty((0, len(self.layout.shape)), np.int64)]
        self._turn = threading.Lock()
        self.first: Cell | None = None
        self.count = self.compared = 0

    def _read_box(self, box: Box, out: Values) -> None:
        self._second.read_box(box, out)

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        box = Box.at(start, values.shape)
        if only is None:
            pieces: Iterable[Box] = self.grid.within(box, self._piece_cells)
        else:
            self._done.append(only)
            pieces = (self.grid.box(coord) & box for coord in only.tolist())
        if not values.ndim:
            self._compare([(box, values)])  # Indexing would make a scalar of it.
        else:
            self._compare((piece, values[piece.relative_to(start).slices]) for piece in pieces)

    def check_rest(self) -> None:
        """Compare the chunks that a copy passes over, as the first array has only fill there."""
        size = Box.whole(self.layout.shape).size
        if self.compared == size:
            return
        done = np.concatenate(self._done)
        stored = _stored_coords(self._second)
        boxes = map(self.grid.box, without(stored, done))
        self._compare((box, np.broadcast_to(self.layout.fill, box.shape)) for box in boxes)
        blank_count = size - self.compared
        if blank_count and self._differs(self.layout.fill, self._second.layout.fill, blank_count):
            seen = set(map(tuple, done.tolist() + stored.tolist()))
            coords = (np.unravel_index(at, self.grid.counts) for at in itertools.count())
            blank = next(coord for coord in coords if coord not in seen)
            self._record(self.grid.box([int(i) for i in blank]).start, blank_count)

    def _compare(self, pieces: Iterable[tuple[Box, Values]]) -> None:
        workers = Workers(1) if _reads_in_turn(self._second) else self.workers
        workers.each(self._compare_one, pieces)

    def _compare_one(self, piece: tuple[Box, Values]) -> None:
        box, values = piece
        differs = self._differs(values, self._second.read_box(box))
        with self._turn:
            self.compared += box.size
        if differs.any():
            at = np.unravel_index(differs.argmax(), differs.shape)
            index = tuple(a + int(i) for a, i in zip(box.start, at, strict=True))
            self._record(index, int(np.count_nonzero(differs)))

    def _differs(self, ours: Values, theirs: Values, times: int = 1) -> Values:
        differs = unequal(ours, theirs, self._significant)
        if self._gauge is not None:
            for part in Grid(differs.shape, slab(differs.shape, _GAUGED_CELLS)).pieces():
                cells = (part.of(np.asarray(each)) for each in (ours, theirs, differs))
                part.of(differs)[...] = self._gauge.excess(*cells, times=times)
        return differs

    def _record(self, index: Cell, count: int) -> None:
        if self._halts:
            raise _UnequalError
        with self._turn:
            self.count += count
            self.first = index if self.first is None else min(self.first, index)


def check_values(
    array: ValuesToCheck, workers: Workers, budget: Budget, advance: Advance
) -> tuple[list[Difference], int]:
    """Find the damaged chunks of an array. Also count the bytes that were decoded."""
    memory, held, _ = budget
    access = open_access(array.backing, Workers(1))
    chunk_nbytes = Box.whole(access.layout.chunks).size * item_nbytes(access.layout.dtype)
    most = batch_count(chunk_nbytes)
    threads = _threads(access, workers, memory - held, most * chunk_nbytes)
    if not threads:
        needed = held + _COPIES_OF_A_CHUNK * most * chunk_nbytes + MiB
        raise BudgetError(
            f"cannot check {access.label} within memory={format_size(memory)}: one of its chunks "
            f"has {format_size(chunk_nbytes)}. Raise memory to {-(-needed // 10**6)}MB."
        )
    coords = _stored_coords(access)  # Only now, as a listing is checked by reading chunks.
    if isinstance(access, ChunkAccess):
        access.backing.expect(coords)

    def check(batch: slice) -> tuple[list[Difference], float]:
        return list(_damaged(array.path, access, coords[batch])), len(coords[batch]) / len(coords)

    found = []
    with closing(Workers(threads).map(check, even_slices(len(coords), most))) as results:
        for damaged, share in results:
            found += damaged
            advance(share)
    corners = coords * np.array(access.layout.chunks, np.int64)
    sides = np.minimum(np.array(access.layout.shape, np.int64) - corners, access.layout.chunks)
    return found, int(sides.prod(axis=1).sum()) * access.layout.dtype.itemsize


def _threads(access: Access, workers: Workers, room: int, batch_nbytes: int) -> int:
    fitting = max(room, 0) // (_COPIES_OF_A_CHUNK * batch_nbytes)
    return min(1 if _reads_in_turn(access) else workers.threads, fitting)


def _damaged(path: str, access: Access, coords: Coords) -> Iterator[Difference]:
    if isinstance(access, ChunkAccess):
        with suppress(CorruptError):
            access.coder.load(coords)
            return
    for coord in map(tuple, coords.tolist()):
        box = access.grid.box(coord)
        try:
            access.read_box(box)
        except CorruptError as error:
            cells = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
            message = f"chunk {coord}, which holds [{cells}], is damaged: {error.cause}"
            yield Difference(path, "damage", message, box.start, coord)
