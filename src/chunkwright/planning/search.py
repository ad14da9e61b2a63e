"""Find the chunk shape in which a workload is fastest.

A coarse grid over all axes finds the right region. Then each pair of axes is searched finely, with
the others held, until nothing improves; a pair can trade length while the size stays in range.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkwright.model.types import Shape
from chunkwright.planning.costs import Query, Workload
from chunkwright.planning.default import even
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
_AS_GOOD = 1.05


def best_chunks(workload: Workload, sizes: SizeRange, prefer: Sequence[Shape] = ()) -> Shape:
    """The fastest shape within `sizes`, or the nearest to them if none is.

    The first of `prefer` that is in range, and within a twentieth of the fastest, wins.
    """
    if math.prod(workload.shape) * workload.itemsize <= sizes.low:
        return workload.shape
    best = _into_range(_ShapeSearch(workload, sizes).descend(), workload, sizes)
    for chunks in prefer:
        if _in_range(chunks, workload, sizes) and (
            workload.mean_seconds(chunks) <= _AS_GOOD * workload.mean_seconds(best)
        ):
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
    def __init__(self, workload: Workload, sizes: SizeRange) -> None:
        self._workload = workload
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

    def scores(self, picks: _Picks) -> _Floats:
        """Score each combination of `picks`, in row-major order. Lower is better."""
        cells = _products(self._cells, picks)
        queries = self._workload.queries
        seconds = sum(query.weight * self._seconds(query, picks, cells) for query in queries)
        scan, box = (self._seconds(query, picks, cells) for query in self._tie_breakers())
        beyond = np.maximum(np.maximum(self._low / cells, cells / self._high), 1)
        scores: _Floats = np.log(seconds) + _TIE_WEIGHT * np.log(scan * box)
        return scores + _OUT_OF_RANGE * ((beyond > 1) + np.log(beyond))

    def _seconds(self, query: Query, picks: _Picks, cells: _Floats) -> _Floats:
        touched = self._touched[query]
        across = touched[-1][picks[-1]]
        count = _products(touched, picks).reshape(-1, len(across))
        seconds: _Floats = self._workload.seconds(query, count, across, cells.reshape(count.shape))
        return seconds.ravel()

    def descend(self) -> Shape:
        picks = self.coarse()
        score, point = self._best(picks)
        if all(len(pick) == len(cells) for pick, cells in zip(picks, self._cells, strict=True)):
            return self.shape(point)
        free = [axis for axis, cells in enumerate(self._cells) if len(cells) > 1]
        for _ in range(_SWEEPS):
            before = score
            for pair in itertools.combinations(free, min(len(free), 2)):
                picks = [np.array([index]) for index in point]
                for axis in pair:
                    picks[axis] = np.arange(len(self._cells[axis]))
                score, point = self._best(picks)
            if score > before - 1e-4:
                break
        return self.shape(point)

    def _best(self, picks: _Picks) -> tuple[float, list[int]]:
        scores = self.scores(picks)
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


def _in_range(chunks: Shape, workload: Workload, sizes: SizeRange) -> bool:
    return sizes.low <= math.prod(chunks) * workload.itemsize <= sizes.high


def _into_range(chunks: Shape, workload: Workload, sizes: SizeRange) -> Shape:
    """Bring `chunks` within `sizes` by cutting one axis unevenly, if no even cut lies there."""
    if _in_range(chunks, workload, sizes):
        return chunks
    options = []
    for axis, length in enumerate(workload.shape):
        others = math.prod(chunks) // chunks[axis] * workload.itemsize
        for chunk in (-(-sizes.low // others), sizes.high // others):
            option = (*chunks[:axis], min(max(chunk, 1), length), *chunks[axis + 1 :])
            if _in_range(option, workload, sizes):
                options.append(option)
    return min(options, key=workload.mean_seconds, default=chunks)
