"""Find the chunk shape in which a workload is fastest.

A coarse grid over all axes finds the right region. Then each pair of axes is searched finely, with
the others held, until nothing improves; a pair can trade length while the size stays in range.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.planning.costs import Query, Workload
from chunkwright.planning.default import even
from chunkwright.planning.shards import few_files
from chunkwright.planning.storage import SizeRange

_Floats: TypeAlias = NDArray[np.float64]
_Picks: TypeAlias = list[NDArray[np.intp]]
"""For each axis, which of its candidate lengths to try."""

_GRID_POINTS = 12_000
_STEPS_PER_DOUBLING = 10
_SWEEPS = 6
_OUT_OF_RANGE = 1000.0
"""Added to a score, which is a logarithm, so that any shape in range beats all that are not."""
_TIE_WEIGHT = 0.02
"""A shape may be 1.4% slower if that halves the time of a scan or of a wider read."""
_NEIGHBOURS = 32

AS_GOOD = 1.05
"""A shape that is slower than the fastest by no more than this serves the reads about equally."""

_NEARLY_AS_GOOD = 1.10
_AS_GOOD_TO_LOAD = 1.25


class Preferred(NamedTuple):
    """The shapes that win a near tie."""

    aligned: Shape | None = None
    """It lines up with the chunks of larger arrays, which suits dask."""
    present: Shape | None = None
    """Chunks that are kept copy fastest."""


_NO_PREFERENCE = Preferred()


def best_chunks(workload: Workload, sizes: SizeRange, prefer: Preferred = _NO_PREFERENCE) -> Shape:
    """The fastest shape within `sizes`, or the nearest to them if none is.

    Small chunks cost a stock library so much in a whole load that, of the shapes `AS_GOOD` as the
    fastest, it gets the one that loads best, or one `_NEARLY_AS_GOOD` that loads far better still.
    The first of `prefer` that is as good wins.
    """
    if math.prod(workload.shape) * workload.itemsize <= sizes.low:
        return workload.shape
    search, stock = _ShapeSearch(workload, sizes), workload.model.is_stock
    point = search.descend()
    best = _into_range(search.shape(point), workload, sizes)
    ceiling = AS_GOOD * workload.mean_seconds(best)
    if stock and best == search.shape(point):
        # What it costs to keep files few is already spent on larger chunks, and is not spent twice.
        by_time_alone = _ShapeSearch(replace(workload, file_nbytes=0), sizes, tie_weight=0)
        least = workload.mean_seconds(by_time_alone.shape(by_time_alone.descend()))
        if workload.mean_seconds(best) < AS_GOOD * least:
            best, ceiling = search.shape(search.descend(point, AS_GOOD * least)), AS_GOOD * least
        if workload.mean_seconds(best) < _NEARLY_AS_GOOD * least:
            larger = search.shape(search.descend(point, _NEARLY_AS_GOOD * least))
            if _AS_GOOD_TO_LOAD * workload.load_seconds(larger) < workload.load_seconds(best):
                best, ceiling = larger, max(ceiling, workload.mean_seconds(larger))
    aligned, present = prefer
    if stock and present:
        loads_well = workload.load_seconds(present) <= _AS_GOOD_TO_LOAD * workload.load_seconds(
            best
        )
        present = present if loads_well else None
    for chunks in filter(None, (aligned, present)):
        if is_allowed(chunks, workload, sizes) and workload.mean_seconds(chunks) <= ceiling:
            return chunks
    return best


def candidates(workload: Workload, sizes: SizeRange) -> Iterator[Shape]:
    """A broad sample of the shapes within `sizes`, fastest first."""
    search = _ShapeSearch(workload, sizes)
    picks = search.coarse()
    scores = search.scores(picks)
    for index in np.argsort(scores, kind="stable")[: np.count_nonzero(scores < _OUT_OF_RANGE / 2)]:
        yield search.shape(_point(picks, int(index)))


class _ShapeSearch:
    def __init__(
        self, workload: Workload, sizes: SizeRange, tie_weight: float = _TIE_WEIGHT
    ) -> None:
        self._workload, self._tie_weight = workload, tie_weight
        self._low = sizes.low / workload.itemsize
        self._high = max(sizes.high // workload.itemsize, 1)
        self._lengths = [_ladder(length, self._high) for length in workload.shape]
        self._cells = [np.array(lengths, np.float64) for lengths in self._lengths]
        self._touched = {
            query: [
                np.array([workload.touched(query, axis, chunk) for chunk in lengths])
                for axis, lengths in enumerate(self._lengths)
            ]
            for query in (*workload.queries, *self._tie_breakers())
        }

    def _tie_breakers(self) -> tuple[Query, Query]:
        """Among near equals, take the shape that is best for a scan and for a wider read."""
        shape, queries = self._workload.shape, self._workload.queries
        least = map(min, zip(*(query.extents for query in queries), strict=True))
        box = (min(n, max(extent, _NEIGHBOURS)) for n, extent in zip(shape, least, strict=True))
        return Query(shape), Query(tuple(box))

    def shape(self, point: Sequence[int]) -> Shape:
        return tuple(lengths[index] for lengths, index in zip(self._lengths, point, strict=True))

    def coarse(self) -> _Picks:
        """Lengths spread evenly in ratio, as many on each axis as the grid has room for."""
        picks, room = {}, float(_GRID_POINTS)
        axes = sorted(range(len(self._cells)), key=lambda axis: len(self._cells[axis]))
        for done, axis in enumerate(axes):
            logs = np.log(self._cells[axis])
            count = max(int(room ** (1 / (len(axes) - done))), 1)
            spread = np.searchsorted(logs, np.linspace(0, logs[-1], count))
            picks[axis] = np.arange(len(logs)) if count >= len(logs) else np.unique(spread)
            room /= len(picks[axis])
        return [picks[axis] for axis in range(len(axes))]

    def scores(self, picks: _Picks, ceiling: float | None = None) -> _Floats:
        """Score each combination of `picks`, in row-major order. Lower is better.

        With a `ceiling` on the mean seconds, a whole load counts as much as the workload does.
        """
        workload, cells = self._workload, _products(self._cells, picks)
        queries, (whole, wider) = workload.queries, self._tie_breakers()
        seconds = sum(query.weight * self._seconds(query, picks, cells) for query in queries)
        scan, box = (self._seconds(query, picks, cells) for query in (whole, wider))
        beyond = np.maximum(np.maximum(self._low / cells, cells / self._high), 1)
        if workload.file_nbytes:
            nbytes = cells * workload.itemsize
            few = few_files(nbytes, _products(self._touched[whole], picks))
            beyond = np.maximum(beyond, np.where(few, 1, workload.file_nbytes / nbytes))
        scores: _Floats = np.log(seconds) + self._tie_weight * np.log(scan * box)
        if ceiling is not None:
            too_slow = seconds > ceiling * sum(query.weight for query in queries)
            scores = scores + np.log(scan) + _OUT_OF_RANGE * too_slow
        return scores + _OUT_OF_RANGE * ((beyond > 1) + np.log(beyond))

    def _seconds(self, query: Query, picks: _Picks, cells: _Floats) -> _Floats:
        touched = self._touched[query]
        across = touched[-1][picks[-1]]
        count = _products(touched, picks).reshape(-1, len(across))
        seconds: _Floats = self._workload.seconds(query, count, across, cells.reshape(count.shape))
        return seconds.ravel()

    def descend(self, start: Sequence[int] = (), ceiling: float | None = None) -> list[int]:
        """The point with the best score. It is no worse than `start`, if there is one."""
        picks = self.coarse()
        score, point = self._best(picks, ceiling)
        if all(len(pick) == len(cells) for pick, cells in zip(picks, self._cells, strict=True)):
            return point
        if start:
            score, point = min((score, point), self._best([np.array([i]) for i in start], ceiling))
        free = [axis for axis, cells in enumerate(self._cells) if len(cells) > 1]
        for _ in range(_SWEEPS):
            before = score
            for pair in itertools.combinations(free, min(len(free), 2)):
                picks = [np.array([index]) for index in point]
                for axis in pair:
                    picks[axis] = np.arange(len(self._cells[axis]))
                score, point = self._best(picks, ceiling)
            if score > before - 1e-4:
                break
        return point

    def _best(self, picks: _Picks, ceiling: float | None) -> tuple[float, list[int]]:
        scores = self.scores(picks, ceiling)
        index = int(scores.argmin())
        return float(scores[index]), _point(picks, index)


def _ladder(length: int, longest: int) -> list[int]:
    """Chunk lengths that cut an axis evenly, a few percent apart."""
    longest = min(length, longest)
    steps = range(int(math.log2(longest) * _STEPS_PER_DOUBLING) + 1)
    limits = {int(2 ** (step / _STEPS_PER_DOUBLING)) for step in steps} | {longest}
    return sorted({even(length, min(limit, longest)) for limit in limits})


def _products(values: Sequence[_Floats], picks: _Picks) -> _Floats:
    chosen = [each[pick] for each, pick in zip(values, picks, strict=True)]
    held = math.prod(float(each[0]) for each in chosen if len(each) == 1)
    varied = (each for each in chosen if len(each) > 1)
    return reduce(lambda a, b: np.multiply.outer(a, b).ravel(), varied, np.array([held]))


def _point(picks: _Picks, index: int) -> list[int]:
    point = []
    for pick in reversed(picks):
        index, place = divmod(index, len(pick))
        point.append(int(pick[place]))
    return point[::-1]


def is_allowed(chunks: Shape, workload: Workload, sizes: SizeRange) -> bool:
    """Whether `chunks` are within `sizes`, and do not make too many small files."""
    nbytes = math.prod(chunks) * workload.itemsize
    return sizes.low <= nbytes <= sizes.high and (
        nbytes >= workload.file_nbytes or few_files(nbytes, Grid(workload.shape, chunks).count)
    )


def _into_range(chunks: Shape, workload: Workload, sizes: SizeRange) -> Shape:
    """Bring `chunks` within `sizes` by cutting one axis unevenly, if no even cut lies there."""
    if is_allowed(chunks, workload, sizes):
        return chunks
    options = []
    for axis, length in enumerate(workload.shape):
        others = math.prod(chunks) // chunks[axis] * workload.itemsize
        for chunk in (-(-sizes.low // others), sizes.high // others):
            option = (*chunks[:axis], min(max(chunk, 1), length), *chunks[axis + 1 :])
            if is_allowed(option, workload, sizes):
                options.append(option)
    return min(options, key=workload.mean_seconds, default=chunks)
