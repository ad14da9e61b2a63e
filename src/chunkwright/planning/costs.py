"""What the reads and appends of one array cost, in seconds, in any chunk shape.

The costs start from presets, and can be fitted to timings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.model.compression import CodecSpeed
from chunkwright.model.types import Shape, Values
from chunkwright.planning.storage import Storage

Amount: TypeAlias = Any
"""One number, or a NumPy array with one for each candidate shape."""

WAKE_SECONDS = 800e-6
"""What sharing one read among threads costs."""

_PULL = 0.03
"""How hard a cost is held to where it was, if the timings say little about it."""
_LEAST = 0.05
"""No cost falls below this share of what it was."""


@dataclass(frozen=True, slots=True)
class CostModel:
    """The costs of reading and writing chunks with one codec on one kind of storage."""

    storage: Storage
    codec: CodecSpeed
    call_seconds: float = 35e-6
    """What any read costs, however small."""
    batch_seconds: float = 120e-6
    """What a read of several chunks costs to set up, beyond that."""
    write_call_seconds: float = 200e-6
    write_chunk_seconds: float = 60e-6
    """Gathering a chunk, finding room for it, and recording where it lies."""
    place_rate: float = 6e9
    """Wanted bytes a second, from a decoded chunk to their place in the result."""
    run_seconds: float = 4e-9
    """Starting one run of neighbouring cells in the result."""
    speedup: float = 1.7
    """What threads gain on a large read. Presets count on two cores."""
    calibrated: bool = False

    def read_seconds(self, count: Amount, nbytes: Amount, wanted: float, runs: Amount) -> Amount:
        """The time to read `wanted` bytes, in `runs` runs, from `count` chunks of `nbytes`."""
        placing = wanted / self.place_rate + runs * self.run_seconds
        setup = self.call_seconds + self.batch_seconds * np.minimum(count - 1, 1)
        return setup + self._seconds(count, nbytes, self.codec.decode_rate, placing)

    def write_seconds(self, count: Amount, nbytes: Amount) -> Amount:
        """The time to encode and store `count` whole chunks."""
        setup = self.write_call_seconds + count * self.write_chunk_seconds
        return setup + self._seconds(count, nbytes, self.codec.encode_rate, 0)

    def flat_seconds(self, runs: float, nbytes: float) -> float:
        """The time to read `runs` separate stretches of a contiguous array."""
        return float(self.call_seconds + self._waits(runs) + nbytes / self.storage.fetch_rate)

    def _seconds(self, count: Amount, nbytes: Amount, rate: float, other: Amount) -> Amount:
        """The time to move and code chunks. Threads share the work, but not the bandwidth."""
        work = count * (self.codec.chunk_seconds + nbytes / rate) + other
        work = np.minimum(work, work / np.minimum(count, self.speedup) + WAKE_SECONDS)
        transfer = count * nbytes * (self.codec.stored_share / self.storage.fetch_rate)
        return self._waits(count) + transfer + work

    def _waits(self, count: Amount) -> Amount:
        return np.maximum(count / self.storage.requests, 1) * self.storage.latency_seconds


class Calibration(NamedTuple):
    """Cost models fitted to one array on this machine."""

    proposed: CostModel
    present: CostModel
    """For the chunks that the array has now."""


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

    def times(self, chunks: Shape | None) -> tuple[float, ...]:
        """The seconds of each query in `chunks`."""
        return tuple(self.estimate(query, chunks).seconds for query in self.queries)

    def mean_seconds(self, chunks: Shape | None) -> float:
        return self.mean(self.times(chunks))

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


class Timing(NamedTuple):
    """The mean time of a query on a file in the page cache."""

    chunks: Shape
    query: Query
    seconds: float


def fitted_to_reads(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after reads that were timed on one thread.

    There, time is linear in the costs of a call, a batch, a chunk, a byte decoded, a byte placed
    and a run.
    """
    alone = replace(workload, model=replace(workload.model, speedup=1.0))
    return replace(_fitted(alone, timings, _reads_scaled, 6), speedup=workload.model.speedup)


def fitted_to_appends(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after appends that were timed.

    Threads make the time of an append only piecewise linear, so it is fitted twice.
    """
    once = replace(workload, model=_fitted(workload, timings, _writes_scaled, 3))
    return _fitted(once, timings, _writes_scaled, 3)


def _fitted(
    workload: Workload,
    timings: Sequence[Timing],
    scaled: Callable[[CostModel, Values], CostModel],
    count: int,
) -> CostModel:
    """The model, with each of `count` costs scaled so that relative errors are least."""

    def shares(factors: Values) -> Values:
        trial = replace(workload, model=scaled(workload.model, factors))
        return np.array([trial.estimate(query, c).seconds / took for c, query, took in timings])

    before = shares(np.ones(count))
    slopes = np.column_stack([shares(row) - before for row in 1 + np.eye(count)])
    system = np.vstack([slopes, _PULL * np.eye(count)])
    misses = np.concatenate([1 - before, np.zeros(count)])
    changes, free = np.zeros(count), np.ones(count, np.bool_)
    while free.any():
        left = misses - system[:, ~free] @ changes[~free]
        changes[free] = np.linalg.lstsq(system[:, free], left)[0]
        lowest = int(np.where(free, changes, np.inf).argmin())
        if 1 + changes[lowest] >= _LEAST:
            break
        changes[lowest], free[lowest] = _LEAST - 1, False
    return scaled(workload.model, 1 + changes)


def _writes_scaled(model: CostModel, factors: Values) -> CostModel:
    call, chunk, byte = factors.tolist()
    return replace(
        model,
        write_call_seconds=model.write_call_seconds * call,
        write_chunk_seconds=model.write_chunk_seconds * chunk,
        codec=model.codec._replace(encode_rate=model.codec.encode_rate / byte),
    )


def _reads_scaled(model: CostModel, factors: Values) -> CostModel:
    call, batch, chunk, byte, place, run = factors.tolist()
    codec, storage = model.codec, model.storage
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        batch_seconds=model.batch_seconds * batch,
        codec=codec._replace(
            chunk_seconds=codec.chunk_seconds * chunk, decode_rate=codec.decode_rate / byte
        ),
        storage=storage._replace(
            latency_seconds=storage.latency_seconds * chunk, fetch_rate=storage.fetch_rate / byte
        ),
        place_rate=model.place_rate / place,
        run_seconds=model.run_seconds * run,
    )
