"""An order of rows that is close to random, and keeps to a few chunks at a time.

Blocks of rows are shuffled and laid end to end. Each rank takes a stretch of that line, and each
of its workers a stretch of the rank's. A worker goes through its stretch a window of blocks at a
time, with the rows of each window shuffled.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chunkwright.datasets.writing import CHUNKS_PER_BLOCK
from chunkwright.engine.rows import CachedRows, Rows
from chunkwright.model.types import Values

_MAJOR_SHARE = 0.25
"""Arrays smaller than this share of the largest are cheap to decode again, or stay cached."""

_LEAST_WINDOW_ROWS = 2**16
"""Where each row is a block, the line is shuffled already, and a window is only a buffer."""


@dataclass(frozen=True, slots=True)
class Grouping:
    """Blocks that are not even stretches of rows, as in part of a dataset or in several."""

    rows: Values
    """All rows, block after block."""
    bounds: Values
    """Where each block starts in `rows`, and where the last ends."""

    @classmethod
    def of(cls, labels: Values) -> "Grouping":
        """`labels` has a number for each row, which is the same for the rows of one block."""
        rows = np.argsort(labels, kind="stable")
        return cls(rows, np.append(np.unique(labels[rows], return_index=True)[1], len(rows)))

    @property
    def checksum(self) -> int:
        return zlib.crc32(np.append(self.rows, self.bounds).astype("<i8").data)


@dataclass(frozen=True, slots=True)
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

    @property
    def share(self) -> range:
        """This rank's places in the line."""
        total = self.length - self.length % self.ranks if self.drop_last else self.length
        return range(total * self.rank // self.ranks, total * (self.rank + 1) // self.ranks)

    def rows(self, start: int = 0) -> Iterator[int]:
        """This rank's rows, after the first `start`, which cost nothing to skip."""
        ends, stops = self._line()
        streams, first = [], self.share.start
        for count, done in zip(self._dealt(len(self.share)), self._dealt(start), strict=True):
            windows = self._windows(ends, stops, range(first, first + count), first + done)
            streams.append(itertools.chain.from_iterable(windows))
            first += count
        place = start
        while place < len(self.share):
            batch, within = divmod(place, self.batch_size)
            count = self.batch_size - within if self.workers > 1 else len(self.share)
            yield from itertools.islice(streams[batch % self.workers], count)
            place += count

    def _line(self) -> tuple[Values, Values]:
        """For each block in this epoch's order, where it ends among the rows and in the line."""
        if self.grouping is None:
            bounds = np.append(np.arange(0, self.length, self.block_rows), self.length)
        else:
            bounds = self.grouping.bounds
        blocks = _permutation(len(bounds) - 1, self.seed, self.epoch)
        ends = bounds[blocks + 1]
        return ends, np.cumsum(ends - bounds[blocks])

    def _dealt(self, count: int) -> list[int]:
        """How many of the first `count` rows go to each worker."""
        size = self.batch_size
        rounds, rest = divmod(count, size * self.workers)
        return [rounds * size + min(max(rest - w * size, 0), size) for w in range(self.workers)]

    def _windows(
        self, ends: Values, stops: Values, stretch: range, resume: int
    ) -> Iterator[list[int]]:
        """The shuffled rows of each window in a worker's stretch, from place `resume` on."""
        if not stretch:
            return
        low, high = stops.searchsorted([stretch[0], stretch[-1]], "right").tolist()
        size = self.window if self.block_rows > 1 else max(self.window, _LEAST_WINDOW_ROWS)
        # Windows are of even size, since a short last one would be badly mixed.
        count = -(-(high + 1 - low) // size)
        cuts = [int(stops[low + (high + 1 - low) * n // count - 1]) for n in range(1, count)]
        for first, stop in itertools.pairwise([stretch.start, *cuts, stretch.stop]):
            if stop > resume:
                places = np.arange(first, stop)
                at = stops.searchsorted(places, "right")
                rows = ends[at] - (stops[at] - places)
                rows = rows if self.grouping is None else self.grouping.rows[rows]
                order = _permutation(len(rows), self.seed, self.epoch, first + 1)
                yield rows[order[max(resume - first, 0) :]].tolist()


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
    major = [array for array in cached if array.decoded_nbytes >= _MAJOR_SHARE * largest]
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
