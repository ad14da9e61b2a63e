"""What the reads and appends of one array cost, in seconds, in any chunk shape.

The costs start from presets, and can be fitted to timings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.model.compression import CodecSpeed
from chunkwright.model.frozen import frozen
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


@frozen
class CostModel:
    """The costs of reading and writing chunks with one codec on one kind of storage."""

    storage: Storage
    codec: CodecSpeed
    library: str = "chunkwright"
    """Whose reads these are. The defaults below are ours."""
    call_seconds: float = 35e-6
    """What any read costs, however small."""
    batch_seconds: float = 120e-6
    """What a read of several chunks costs to set up, beyond that."""
    serial_seconds: float = 0.0
    """The work for each chunk that threads cannot share."""
    shard_seconds: float = 0.0
    """Fetching and decoding a shard's index, for a library that does so in every read."""
    write_call_seconds: float = 200e-6
    write_chunk_seconds: float = 60e-6
    """Gathering a chunk, finding room for it, and recording where it lies."""
    place_rate: float = 6e9
    """Wanted bytes a second, from a decoded chunk to their place in the result."""
    run_seconds: float = 4e-9
    """Starting one run of neighbouring cells in the result."""
    speedup: float = 1.7
    """What threads gain on a large read. Presets count on two cores."""
    wake_seconds: float = WAKE_SECONDS
    most_requests: int | None = None
    """How many requests the library sends at once, if it has a limit of its own."""
    writer: "CostModel | None" = None
    """Chunkwright's model, which prices the appends, if this one is another library's."""
    calibrated: bool = False
    server: str | None = None
    """The host on which the costs of the storage were measured."""

    @property
    def is_stock(self) -> bool:
        return self.library != "chunkwright"

    @property
    def requests(self) -> int:
        """How many requests wait side by side."""
        return min(self.storage.requests, self.most_requests or self.storage.requests)

    def on(self, storage: Storage) -> "CostModel":
        """The same costs of decoding and encoding, on other storage."""
        return replace(self, storage=storage, writer=self.writer and self.writer.on(storage))

    def read_seconds(self, count: Amount, nbytes: Amount, wanted: float, runs: Amount) -> Amount:
        """The time to read `wanted` bytes, in `runs` runs, from `count` chunks of `nbytes`."""
        placing = wanted / self.place_rate + runs * self.run_seconds
        setup = self.call_seconds + self.batch_seconds * np.minimum(count - 1, 1)
        setup = setup + count * self.serial_seconds
        return setup + self._seconds(count, nbytes, self.codec.decode_rate, placing)

    def index_seconds(self, shards: float) -> float:
        """The time to read the indexes of `shards` shards, before any of their chunks."""
        if not (shards and self.shard_seconds):
            return 0.0
        return float(shards * self.shard_seconds + self._waits(shards))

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
        work = np.minimum(work, work / np.minimum(count, self.speedup) + self.wake_seconds)
        transfer = count * nbytes * (self.codec.stored_share / self.storage.fetch_rate)
        if request_rate := self.storage.request_rate:
            transfer = np.maximum(transfer, nbytes * self.codec.stored_share / request_rate)
        return self._waits(count) + transfer + work

    def _waits(self, count: Amount) -> Amount:
        return np.maximum(count / self.requests, 1) * self.storage.latency_seconds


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


@frozen
class Workload:
    """The queries on one array, and the model that prices them."""

    shape: Shape
    """At least 1 on each axis. An array that grows has the length that is planned for."""
    itemsize: int
    queries: tuple[Query, ...]
    model: CostModel
    present_model: CostModel | None = None
    """For the chunks that the array has now, if their costs differ."""
    shards: Shape | None = None
    present_shards: Shape | None = None
    file_nbytes: int = 0
    """Each chunk is a file, and those under this size must stay few."""

    @property
    def as_stored(self) -> "Workload":
        return replace(self, model=self.present_model or self.model, shards=self.present_shards)

    def shards_touched(self, query: Query) -> float:
        if self.shards is None:
            return 0.0
        return math.prod(self.touched(query, axis, n) for axis, n in enumerate(self.shards))

    def touched(self, query: Query, axis: int, chunk: int) -> float:
        if axis == query.append_axis:
            return chunks_appended(query.extents[axis], chunk)
        return chunks_read(self.shape[axis], query.extents[axis], chunk)

    def seconds(self, query: Query, count: Amount, across: Amount, cells: Amount) -> Amount:
        """The time for `count` chunks of `cells` cells, with `across` along the last axis."""
        nbytes, wanted = cells * float(self.itemsize), float(math.prod(query.extents))
        if query.append_axis is None:
            runs = wanted / query.extents[-1] * across
            indexes = self.model.index_seconds(self.shards_touched(query))
            return indexes + self.model.read_seconds(count, nbytes, wanted * self.itemsize, runs)
        writer = self.model.writer or self.model
        # The chunks that an append does not fill are read back by the next one.
        rewritten = count - wanted / cells
        again = writer.read_seconds(count, nbytes, 0, 0) * rewritten / count
        return writer.write_seconds(count, nbytes) + again

    def estimate(self, query: Query, chunks: Shape | None) -> Estimate:
        """What `query` costs in `chunks`.

        With no `chunks` the array is contiguous, and each stretch read counts as a chunk.
        """
        wanted = math.prod(query.extents)
        if chunks is None:
            ways = self.flat_requests(query)
            seconds = min(self.model.flat_seconds(*each) for each in ways)
            writing = 0 if query.append_axis is None else self.model.write_call_seconds / 2
            return Estimate(ways[0][0], 1.0, seconds + writing)
        touched = [self.touched(query, axis, chunk) for axis, chunk in enumerate(chunks)]
        count, cells = math.prod(touched), float(math.prod(chunks))
        seconds = float(self.seconds(query, count, touched[-1], cells))
        return Estimate(count, count * cells / wanted, seconds)

    def flat_requests(self, query: Query) -> list[tuple[float, float]]:
        """Two ways to read a contiguous array, each as a count of requests and their total bytes.

        A reader takes each stretch by itself, or all from the first cell to the last in one go.
        """
        wanted, shape = math.prod(query.extents), self.shape
        span = 1 + sum((n - 1) * math.prod(shape[a + 1 :]) for a, n in enumerate(query.extents))
        runs = wanted / _stretch(shape, query.extents)
        return [(runs, wanted * self.itemsize), (1, span * self.itemsize)]

    def times(self, chunks: Shape | None) -> tuple[float, ...]:
        """The seconds of each query in `chunks`."""
        return tuple(self.estimate(query, chunks).seconds for query in self.queries)

    def mean_seconds(self, chunks: Shape | None) -> float:
        return self.mean(self.times(chunks))

    def load_seconds(self, chunks: Shape) -> float:
        """The time to load the whole array."""
        return self.estimate(Query(self.shape), chunks).seconds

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
    shards: Shape | None = None


def fitted_to_reads(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after reads that were timed on one thread.

    There, time is linear in the costs of a call, a batch, a chunk, a shard, a byte decoded, a byte
    placed and a run.
    """
    alone = replace(workload, model=replace(workload.model, speedup=1.0))
    return replace(_fitted(alone, timings, _reads_scaled, 7), speedup=workload.model.speedup)


def fitted_to_stock_reads(workload: Workload, timings: Sequence[Timing], cores: int) -> CostModel:
    """The workload's model, after reads by a library that chooses its own threads.

    Time is linear in its costs once the gain from threads is given, so a few gains are tried.
    """
    preset = workload.model
    gains = [1.0] if preset.speedup == 1 else np.unique(np.geomspace(1, cores, 5)).tolist()
    trials = (replace(workload, model=replace(preset, speedup=gain)) for gain in gains)
    return min(
        (_fitted(trial, timings, _reads_scaled, 7) for trial in trials),
        key=lambda model: float(np.linalg.norm(_shares(workload, model, timings) - 1)),
    )


def fitted_to_appends(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after appends that were timed.

    Threads make the time of an append only piecewise linear, so it is fitted twice.
    """
    once = replace(workload, model=_fitted(workload, timings, _writes_scaled, 3))
    return _fitted(once, timings, _writes_scaled, 3)


def _shares(workload: Workload, model: CostModel, timings: Sequence[Timing]) -> Values:
    """Each time that `model` predicts, over the time that was measured."""
    return np.array(
        [
            replace(workload, model=model, shards=shards).estimate(query, chunks).seconds / took
            for chunks, query, took, shards in timings
        ]
    )


def _fitted(
    workload: Workload,
    timings: Sequence[Timing],
    scaled: Callable[[CostModel, Values], CostModel],
    count: int,
) -> CostModel:
    """The model, with each of `count` costs scaled so that relative errors are least."""

    def shares(factors: Values) -> Values:
        return _shares(workload, scaled(workload.model, factors), timings)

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
    call, batch, chunk, shard, byte, place, run = factors.tolist()
    codec, storage = model.codec, model.storage
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        batch_seconds=model.batch_seconds * batch,
        serial_seconds=model.serial_seconds * chunk,
        shard_seconds=model.shard_seconds * shard,
        codec=codec._replace(
            chunk_seconds=codec.chunk_seconds * chunk, decode_rate=codec.decode_rate / byte
        ),
        storage=storage._replace(
            latency_seconds=storage.latency_seconds * chunk, fetch_rate=storage.fetch_rate / byte
        ),
        place_rate=model.place_rate / place,
        run_seconds=model.run_seconds * run,
    )
