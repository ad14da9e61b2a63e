"""An order of rows that is close to random, and keeps to a few chunks at a time.

Blocks of rows are shuffled and laid end to end. Each rank takes a stretch of that line, and each
of its workers a stretch of the rank's. A worker goes through its stretch a window of blocks at a
time, with the rows of each window shuffled.

A slot is a position among the blocks before they are shuffled, and a place is one in the line.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from chunkwright.datasets.writing import CHUNKS_PER_BLOCK
from chunkwright.engine.rows import CachedRows, Rows
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Values

MAJOR_SHARE = 0.25
"""Arrays smaller than this share of the largest are cheap to decode again, or stay cached."""

_LEAST_WINDOW_ROWS = 2**16
"""Where each row is a block, the line is shuffled already, and a window is only a buffer."""

_POOL_BATCHES = 50
"""This many batches are sorted by length together. More would pad less, and vary less by epoch."""

_LISTED_ROWS = 2**14


class Grouping(Protocol):
    """Blocks that are not even stretches of rows, as in part of a dataset or in several."""

    @property
    def bounds(self) -> Values:
        """The slot at which each block starts, and the last ends."""

    @property
    def checksum(self) -> int: ...

    def rows_at(self, slots: Values) -> Values: ...


@frozen
class ListedBlocks:
    """A `Grouping` that lists its rows."""

    rows: Values
    """All rows, block after block."""
    bounds: Values

    @classmethod
    def of(cls, labels: Values) -> "ListedBlocks":
        """`labels` has a number for each row, which is the same for the rows of one block."""
        rows = np.argsort(labels, kind="stable")
        return cls(rows, np.append(np.unique(labels[rows], return_index=True)[1], len(rows)))

    @property
    def checksum(self) -> int:
        return checksum(np.append(self.rows, self.bounds))

    def rows_at(self, slots: Values) -> Values:
        rows: Values = self.rows[slots]
        return rows


class Quota(NamedTuple):
    """How many rows an epoch takes from one part."""

    slots: range
    rows: int


class _Line(NamedTuple):
    """For each block in an epoch's order, the slot and the place at which it ends."""

    ends: Values
    stops: Values


@frozen
class EpochOrder:
    """The order in which one rank reads its rows in one epoch."""

    length: int
    block_rows: int
    window: int
    """In blocks."""
    seed: int
    epoch: int
    rank: int = 0
    ranks: int = 1
    workers: int = 1
    batch_size: int = 1
    """Workers are dealt this many rows in turn."""
    drop_last: bool = False
    grouping: Grouping | None = None
    pad: bool = False
    """A rank that would take a step less than another repeats a row."""
    quotas: tuple[Quota, ...] = ()
    """If there are any, they add up to `length`."""
    field_lengths: Values | None = None
    """By row. If given, each batch has rows of like length."""

    @property
    def share(self) -> range:
        """This rank's places in the line."""
        total = self.length - self.length % self.ranks if self.drop_last else self.length
        return range(total * self.rank // self.ranks, total * (self.rank + 1) // self.ranks)

    @property
    def steps_differ(self) -> bool:
        """Whether the shares make unequal numbers of batches, or of full ones."""
        least, rest = divmod(self.length, self.ranks)
        return bool(rest) and not self.drop_last and -least % self.batch_size < 2

    @property
    def count(self) -> int:
        """How many rows this rank gives."""
        return self.length // self.ranks + 1 if self.pad and self.steps_differ else len(self.share)

    def rows(self, start: int = 0) -> Iterator[int]:
        """This rank's rows, after the first `start`, which cost nothing to skip."""
        line, share = self._line(), self.share
        streams = [
            itertools.chain.from_iterable(self._listed(line, stretch, resume))
            for stretch, resume in self._stretches(start)
        ]
        place = start
        while place < len(share):
            batch, within = divmod(place, self.batch_size)
            count = self.batch_size - within if self.workers > 1 else len(share)
            yield from itertools.islice(streams[batch % self.workers], count)
            place += count
        if self.count > max(len(share), start):
            yield int(self._rows_at(line, np.array([max(share.stop - 1, 0)]))[0])

    def remainder(self, start: int) -> "EpochOrder":
        """An order of the rows that are left when every rank has used `start` of its own."""
        line, left = self._line(), np.ones(self.length, bool)
        for rank in range(self.ranks):
            order = replace(self, rank=rank)
            for stretch, resume in order._stretches(start):
                left[stretch.start : resume] = False
                if resume < stretch.stop:
                    # Only the window that was under way is used out of order.
                    window = next(self._windows(line, stretch, resume))
                    left[window.start : window.stop] = False
                    left[self._shuffled(line, window)[resume - window.start :]] = True
        places = np.flatnonzero(left)
        bounds = np.unique(np.append(0, places.searchsorted(line.stops)))
        rest = ListedBlocks(self._rows_at(line, places), bounds)
        return replace(self, length=len(places), grouping=rest, quotas=())

    def _line(self) -> _Line:
        if self.grouping is None:
            bounds = np.append(np.arange(0, self.length, self.block_rows), self.length)
        else:
            bounds = self.grouping.bounds
        if self.quotas:
            return self._mixed_line(bounds)
        blocks = _permutation(len(bounds) - 1, self.seed, self.epoch)
        ends = bounds[blocks + 1]
        return _Line(ends, np.cumsum(ends - bounds[blocks]))

    def _mixed_line(self, bounds: Values) -> _Line:
        """Each part's quota, spread evenly along the line.

        A part is gone through again and again, each time in a new order, and an epoch goes on
        where the last one stopped. So no row comes a second time before all have come once.
        """
        ends, sizes, positions = [], [], []
        for part, (slots, rows) in enumerate(self.quotas):
            if not rows:
                continue
            own = bounds[bounds.searchsorted(slots.start) : bounds.searchsorted(slots.stop) + 1]
            first, stop = self.epoch * rows, (self.epoch + 1) * rows
            for turn in range(first // len(slots), -(-stop // len(slots))):
                blocks = _permutation(len(own) - 1, self.seed, turn, 0, part)
                whole = np.diff(own)[blocks]
                stops = turn * len(slots) + np.cumsum(whole)
                low, high = np.maximum(stops - whole, first), np.minimum(stops, stop)
                taken = low < high
                ends.append((own[blocks + 1] - (stops - high))[taken])
                sizes.append((high - low)[taken])
                positions.append(((low + high) / 2 - first)[taken] / rows)
        order = np.argsort(np.concatenate(positions), kind="stable")
        return _Line(np.concatenate(ends)[order], np.cumsum(np.concatenate(sizes)[order]))

    def _rows_at(self, line: _Line, places: Values) -> Values:
        at = line.stops.searchsorted(places, "right")
        slots: Values = line.ends[at] - (line.stops[at] - places)
        return slots if self.grouping is None else self.grouping.rows_at(slots)

    def _stretches(self, start: int) -> Iterator[tuple[range, int]]:
        """Each worker's places, and how far it has got when this rank has used `start` rows."""
        first, total = self.share.start, len(self.share)
        for count, done in zip(self._dealt(total), self._dealt(min(start, total)), strict=True):
            yield range(first, first + count), first + done
            first += count

    def _dealt(self, count: int) -> list[int]:
        """How many of the first `count` rows go to each worker."""
        size = self.batch_size
        rounds, rest = divmod(count, size * self.workers)
        return [rounds * size + min(max(rest - w * size, 0), size) for w in range(self.workers)]

    def _listed(self, line: _Line, stretch: range, resume: int) -> Iterator[list[int]]:
        """The rows of a worker's stretch, from place `resume` on, some at a time."""
        for window in self._windows(line, stretch, resume):
            places = self._shuffled(line, window)
            for first in range(max(resume - window.start, 0), len(places), _LISTED_ROWS):
                yield self._rows_at(line, places[first : first + _LISTED_ROWS]).tolist()

    def _windows(self, line: _Line, stretch: range, resume: int) -> Iterator[range]:
        """The places of each window in a worker's stretch, from the one that holds `resume` on."""
        if not stretch:
            return
        low, high = line.stops.searchsorted([stretch[0], stretch[-1]], "right").tolist()
        size = self.window if self.block_rows > 1 else max(self.window, _LEAST_WINDOW_ROWS)
        # Windows are of even size, since a short last one would be badly mixed.
        count = -(-(high + 1 - low) // size)
        cuts = [int(line.stops[low + (high + 1 - low) * n // count - 1]) for n in range(1, count)]
        if self.field_lengths is not None:
            cuts = [cut - (cut - stretch.start) % self.batch_size for cut in cuts]
        for first, stop in itertools.pairwise([stretch.start, *cuts, stretch.stop]):
            if stop > max(resume, first):
                yield range(first, stop)

    def _shuffled(self, line: _Line, window: range) -> Values:
        """A window's places, in the order in which they are given out."""
        key = self.seed, self.epoch, window.start + 1
        places = window.start + _permutation(len(window), *key)
        if self.field_lengths is None or not (batches := len(window) // self.batch_size):
            return places
        full = places[: batches * self.batch_size]
        pools = np.arange(batches) * -(-batches // _POOL_BATCHES) // batches
        lengths = self.field_lengths[self._rows_at(line, full)]
        by_length = full[np.lexsort((lengths, pools.repeat(self.batch_size)))]
        full[:] = by_length.reshape(batches, -1)[_permutation(batches, *key, 0, 0)].ravel()
        return places


def checksum(numbers: ArrayLike) -> int:
    return zlib.crc32(np.asarray(numbers, "<i8").tobytes())


def _permutation(count: int, *key: int) -> Values:
    """A shuffle made from raw bits, which unlike NumPy's own is the same in all versions."""
    seed, *rest = key
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=rest)).random_raw(count)
    return np.argsort(keys, kind="stable")


def blocks_of(arrays: Sequence[Rows], length: int) -> tuple[int, int | None]:
    """How many rows share their chunks, and how many such blocks the cache holds.

    The second is None if there is no limit, as when nothing needs decoding.
    """
    cached = [array for array in arrays if isinstance(array, CachedRows)]
    if not cached or not length:
        return 1, None
    largest = max(array.decoded_nbytes for array in cached)
    major = [array for array in cached if array.decoded_nbytes >= MAJOR_SHARE * largest]
    by_row = [array.band_rows for array in major if array.length == length]
    ragged = [
        CHUNKS_PER_BLOCK * a.band_rows * length / a.length
        for a in major
        if a.length - length not in (0, 1)
    ]
    # Offsets have one entry more than there are rows.
    unit = max(by_row or [a.band_rows for a in major if a.length == length + 1] or [1])
    block_rows = min(unit * max(round(max(ragged, default=0) / unit), 1), length)
    held = [
        int(array.slot_count / _bands_per_block(array, block_rows, length))
        for array in major
        if array.slot_count * array.band_rows < array.length
    ]
    return block_rows, min(held, default=None)


def _bands_per_block(array: CachedRows, block_rows: int, length: int) -> float:
    aligned = array.length == length and block_rows % array.band_rows == 0
    return block_rows * array.length / length / array.band_rows + (not aligned)
