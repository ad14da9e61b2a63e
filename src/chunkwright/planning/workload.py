"""The reads and appends of one array, and what they cost in any chunk shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from chunkwright.model.types import Shape
from chunkwright.planning.costs import Amount, CostModel


def chunks_read(length: int, extent: int, chunk: int) -> float:
    """How many chunks `extent` cells in a row touch, on average over where they can start.

    A read from s touches `(s + extent - 1) // chunk - s // chunk + 1` chunks, and both terms have a
    closed sum. Integers keep it exact on the longest axes.
    """
    starts = length - extent + 1
    last = _floor_sum(length, chunk) - _floor_sum(extent - 1, chunk)
    return 1 + (last - _floor_sum(starts, chunk)) / starts


def chunks_appended(extent: int, chunk: int) -> float:
    """How many chunks an append of `extent` cells touches, on average over a long run."""
    return (extent + chunk - math.gcd(extent, chunk)) / chunk


def _floor_sum(count: int, chunk: int) -> int:
    """The sum of `i // chunk` for i below `count`."""
    whole, rest = divmod(count, chunk)
    return chunk * whole * (whole - 1) // 2 + whole * rest


class Query(NamedTuple):
    """A box of cells that is read from any place with equal chance, or is appended."""

    extents: Shape
    weight: float = 1.0
    append_axis: int | None = None
    label: str = ""


class Estimate(NamedTuple):
    """One query in one chunk shape."""

    chunks_touched: float
    amplification: float
    """Bytes decoded, or encoded, for each byte wanted."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Workload:
    """The queries on one array, and the model that prices them."""

    shape: Shape
    """At least 1 on each axis. An array that grows has the length that is planned for."""
    itemsize: int
    queries: tuple[Query, ...]
    model: CostModel
    present_model: CostModel | None = None
    """For the chunks that the array has now, if their costs differ."""

    @property
    def as_stored(self) -> "Workload":
        return replace(self, model=self.present_model or self.model)

    def touched(self, query: Query, axis: int, chunk: int) -> float:
        if axis == query.append_axis:
            return chunks_appended(query.extents[axis], chunk)
        return chunks_read(self.shape[axis], query.extents[axis], chunk)

    def seconds(self, query: Query, count: Amount, across: Amount, cells: Amount) -> Amount:
        """The time for `count` chunks of `cells` cells, with `across` along the last axis."""
        nbytes, wanted = cells * float(self.itemsize), float(math.prod(query.extents))
        if query.append_axis is None:
            runs = wanted / query.extents[-1] * across
            return self.model.read_seconds(count, nbytes, wanted * self.itemsize, runs)
        # The chunks that an append does not fill are read back by the next one.
        rewritten = count - wanted / cells
        again = self.model.read_seconds(count, nbytes, 0, 0) * rewritten / count
        return self.model.write_seconds(count, nbytes) + again

    def estimate(self, query: Query, chunks: Shape | None) -> Estimate:
        """What `query` costs in `chunks`.

        With no `chunks` the array is contiguous, and each stretch read counts as a chunk.
        """
        wanted = math.prod(query.extents)
        if chunks is None:
            runs = wanted / _stretch(self.shape, query.extents)
            # A reader may take all from the first cell to the last in one go, if that is faster.
            span = 1 + sum(
                (n - 1) * math.prod(self.shape[a + 1 :]) for a, n in enumerate(query.extents)
            )
            ways = ((runs, wanted), (1, span))
            seconds = min(self.model.flat_seconds(n, c * self.itemsize) for n, c in ways)
            writing = 0 if query.append_axis is None else self.model.write_call_seconds / 2
            return Estimate(runs, 1.0, seconds + writing)
        touched = [self.touched(query, axis, chunk) for axis, chunk in enumerate(chunks)]
        count, cells = math.prod(touched), float(math.prod(chunks))
        seconds = float(self.seconds(query, count, touched[-1], cells))
        return Estimate(count, count * cells / wanted, seconds)

    def mean_seconds(self, chunks: Shape | None) -> float:
        return self.mean([self.estimate(query, chunks).seconds for query in self.queries])

    def mean(self, seconds: Sequence[float]) -> float:
        """The weighted mean of one time for each query."""
        total = sum(each * query.weight for each, query in zip(seconds, self.queries, strict=True))
        return total / sum(query.weight for query in self.queries)


def _stretch(shape: Shape, extents: Shape) -> int:
    """How many cells of a box lie side by side in row-major order."""
    cells = 1
    for length, extent in zip(reversed(shape), reversed(extents), strict=True):
        cells *= extent
        if extent < length:
            break
    return cells
