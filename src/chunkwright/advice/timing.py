"""Time an array's own values on this machine, to calibrate the cost model or to check a plan.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself. A
stock library is only ever given samples.
"""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from chunkwright.advice.server import Server
from chunkwright.advice.survey import Source
from chunkwright.codecs.speeds import codec_speed
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.formats.opening import open_tree
from chunkwright.formats.served import served_object
from chunkwright.formats.stock import netcdf4_can_read, stock_reads
from chunkwright.model.backing import Backing, ChunkBacking, Layout
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.messages import file_error
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.tree import Tree
from chunkwright.model.types import Cell, Shape, Values
from chunkwright.model.units import KiB, MiB
from chunkwright.planning.costs import (
    WAKE_SECONDS,
    Calibration,
    CostModel,
    Query,
    Timing,
    Workload,
    fitted_to_appends,
    fitted_to_reads,
    fitted_to_stock_reads,
)
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.planner import ArrayPlan, Measurement, Trial
from chunkwright.planning.readers import in_h5py, preset_model
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import candidates
from chunkwright.planning.shards import ShardChoice, choose_shards
from chunkwright.planning.stock_layout import shards_for
from chunkwright.planning.storage import Storage, storage_named
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import is_remote

_SAMPLE_NBYTES = 32 * MiB
_SHARED_NBYTES = 16 * MiB
_FETCHES = 16
_OWN_CHUNKS = 2000
_CACHED_SECONDS = 150e-6
"""A lone fetch may take this long even from the page cache."""

_MEASURED_NBYTES = 128 * MiB
_RUNNERS_UP = 3
_LOOKED_AT = 2000

_MOST_READS = 40
_MOST_APPENDS = 16

_DECODE_FACTOR = 16
"""A sample may cost this many times its own size in decoding, from chunks that do not suit it."""


_INDEX_NBYTES = 16
"""What a shard's index holds for each chunk."""


class Readable(Protocol):
    """An array in any library."""

    @property
    def layout(self) -> Layout: ...

    def read(self, key: Any, /) -> object: ...


class _Stock(NamedTuple):
    layout: Layout
    read: Callable[[Any], object]


def time_reads(
    cases: Sequence[tuple[Readable, Shape]], *, rounds: int, round_seconds: float
) -> list[float]:
    """The mean time to read a box of each shape at a random place, in the median round.

    The cases take turns, so that a busy moment of the machine does not fall on one alone.
    """
    random = np.random.default_rng(0)
    for access, extents in cases:
        access.read(Box.whole(extents).slices)
    times = [
        [
            _mean_seconds(access.read, _keys(access, box, random), round_seconds)
            for access, box in cases
        ]
        for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _keys(access: Readable, extents: Shape, random: np.random.Generator) -> Iterator[object]:
    room = np.subtract(access.layout.shape, extents) + 1
    starts = random.integers(room, size=(_MOST_READS, len(room))).tolist()
    return (Box.at(start, extents).slices for start in starts)


def _time_appends(access: Access, axis: int, extents: Shape, values: Values) -> float:
    """The mean time to store one more slab of `values`, and whatever shares its chunks."""

    def append(box: Box) -> None:
        access.write_box(box.start, values[box.slices])
        access.flush()

    firsts = range(0, values.shape[axis] - extents[axis] + 1, extents[axis])[:_MOST_APPENDS]
    boxes = (Box.at([at * (each == axis) for each in range(values.ndim)], extents) for at in firsts)
    return _mean_seconds(append, boxes, 0.2)


def _mean_seconds(call: Callable[[Any], object], arguments: Iterable[Any], most: float) -> float:
    """The mean time of `call`, over as many `arguments` as take about `most` seconds."""
    times = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - began)
        if sum(times) > most:
            break
    return statistics.fmean(times)


@dataclass(frozen=True, slots=True)
class Sample:
    """A block of an array's real values, and the workload to time on it."""

    variable: Variable
    values: Values
    workload: Workload
    """With each query cut down to fit, and on a local disk, as the copies are."""

    def fit(self, chunks: Shape) -> Shape:
        return tuple(map(min, chunks, self.values.shape))

    def cut(self, chunks: Shape, shards: Shape | None) -> "_Cut":
        """A layout of the whole array, cut down to fit."""
        fitted = self.fit(chunks)
        if shards is None:
            return _Cut(fitted, None)
        counts = zip(
            Grid(shards, chunks).counts, Grid(self.values.shape, fitted).counts, strict=True
        )
        return _Cut(fitted, tuple(min(each) * n for each, n in zip(counts, fitted, strict=True)))


class _Cut(NamedTuple):
    """How a sample is cut up. With no chunks, it is contiguous."""

    chunks: Shape | None
    shards: Shape | None = None


class _Copy(NamedTuple):
    """The sample, written in one shape."""

    backing: Backing
    reader: Readable
    """In the library that the plan is for."""
    stored_nbytes: int
    append_seconds: dict[Query, float]


def timeable(arrays: Iterable[ArrayPlan], tree: Tree | None) -> Iterator[ArrayPlan]:
    """The arrays that are read, and have readable values of a fixed size."""
    for each in arrays:
        variable, dtype = each._variable, each._variable.spec.dtype
        sized = variable.nbytes > 0 and dtype.kind in "biufcSVmM" and not dtype.hasobject
        if (
            each._workload
            and sized
            and (tree is None or tree.describe(variable.path).route != "unreadable")
        ):
            yield each


def take_sample(
    source: Source, variable: Variable, workload: Workload, shapes: Sequence[Shape], nbytes: int
) -> Sample:
    """Read at most `nbytes`, in a block long enough for the queries and `shapes` if it can be."""
    needs = tuple(map(max, *shapes, *(query.extents for query in workload.queries)))
    shape = _sample_shape(variable, needs, nbytes)
    middle = tuple(length // 2 for length in variable.spec.shape)
    if (tree := source.tree) is None:
        assert source.read is not None
        values = source.read(variable.path, _around(middle, shape, variable.spec))
    else:
        access = open_access(tree.backing(variable.path))
        # Around the middle of what is stored: edges are often masked, and holes cost nothing.
        stored = access.stored() if variable.spec.chunks and not is_remote(tree.location) else None
        if stored is not None and 0 < len(stored) < access.grid.count:
            middle = access.grid.box(stored[len(stored) // 2]).start
        values = access.read_box(_around(middle, shape, variable.spec))
    if values.dtype.kind in "mM":
        values = values.view(np.int64)
    queries = tuple(q._replace(extents=tuple(map(min, q.extents, shape))) for q in workload.queries)
    model, present = workload.model, workload.present_model
    if model.storage.name != "local":
        model, present = model.on(storage_named("local")), None
    model = _timeable_model(model, replace(variable.spec, dtype=values.dtype))
    return Sample(variable, values, Workload(shape, workload.itemsize, queries, model, present))


def _timeable_model(model: CostModel, spec: ArraySpec) -> CostModel:
    """netCDF4 is no dependency of ours, and lacks some codecs. Then h5py is timed in its place."""
    return in_h5py(model) if model.library == "netCDF4" and not netcdf4_can_read(spec) else model


@contextmanager
def written(sample: Sample, cuts: Sequence[_Cut], format: Format) -> Iterator[list[_Copy]]:
    """Write the sample to a temporary file in each of `cuts`, and open that.

    Appends are timed while the file is still being written.
    """
    zarr, model = format.startswith("zarr"), sample.workload.model
    try:
        folder = tempfile.TemporaryDirectory(prefix="chunkwright-")
    except OSError as error:
        raise file_error(error, "make a temporary folder for the sample; set TMPDIR") from None
    with folder, ExitStack() as stack:
        location = os.path.join(folder.name, "sample.zarr" if zarr else "sample.h5")
        tree = open_tree(location, "x", zarr_format=2 + (format != "zarr2"), durable=False)
        appends: dict[str, dict[Query, float]] = {}
        with closing(tree):
            for number, cut in enumerate(cuts):
                path = f"/{number}"
                tree.create_array(path, _spec(sample, cut))
                access = open_access(tree.backing(path))
                access.write_box((0,) * sample.values.ndim, sample.values)
                access.flush()
                appends[path] = {
                    query: _time_appends(access, query.append_axis, query.extents, sample.values)
                    for query in sample.workload.queries
                    if query.append_axis is not None
                }
            tree.transaction.commit()
        tree, copies = stack.enter_context(closing(open_tree(location))), []
        for path, seconds in appends.items():
            backing = tree.backing(path)
            reader: Readable = open_access(backing)
            if model.is_stock:
                read = stack.enter_context(stock_reads(model.library, location, path))
                reader = _Stock(backing.layout, read)
            copies.append(_Copy(backing, reader, int(tree.describe(path).stored_nbytes), seconds))
        yield copies


def _spec(sample: Sample, cut: _Cut) -> ArraySpec:
    """The sample as it is written. A codec that cannot be written stands in as gzip."""
    compression = sample.variable.spec.compression if cut.chunks else None
    if compression and compression.foreign:
        compression = Compression("gzip")
    spec = ArraySpec.of(sample.values.shape, sample.values.dtype)
    return replace(spec, chunks=cut.chunks, compression=compression, shards=cut.shards)


def _usual_cut(sample: Sample, chunks: Shape, request: PlanRequest) -> _Cut:
    """`chunks`, in the shards that the sample would get if it were the whole array."""
    chunks = sample.fit(chunks)
    if not CAPABILITIES[request.format].shards:
        return _Cut(chunks)
    like = replace(sample.variable, spec=ArraySpec.of(sample.values.shape, sample.values.dtype))
    choice: ShardChoice = "none" if request.shards == "none" else None
    growing = _growing(sample.workload)
    return _Cut(
        chunks, choose_shards(like, chunks, choice, request.storage, planned=True, growing=growing)
    )


def _growing(workload: Workload) -> list[int]:
    return [query.append_axis for query in workload.queries if query.append_axis is not None]


def _sample_shape(variable: Variable, needs: Shape, nbytes: int) -> Shape:
    """Halve the axis with most to spare, until the block is small and quick enough to fetch."""
    spec = variable.spec
    shape, stored = list(spec.shape), spec.chunks or (1,) * len(spec.shape)
    while True:
        counts = Grid(tuple(shape), stored).counts
        if math.prod(shape) * variable.itemsize > nbytes and max(shape) > 1:
            axes = [axis for axis, length in enumerate(shape) if length > 1]
        elif math.prod(counts) * variable.nbytes_of(stored) > _DECODE_FACTOR * nbytes:
            axes = [axis for axis, count in enumerate(counts) if count > 1]
        else:
            axes = []
        if not axes:
            return tuple(shape)
        axis = max(axes, key=lambda a: (shape[a] / min(needs[a], spec.shape[a]), shape[a]))
        half = -(-shape[axis] // 2)
        shape[axis] = needs[axis] if half < needs[axis] < shape[axis] else half


def _around(middle: Cell, shape: Shape, spec: ArraySpec) -> Box:
    """A box of `shape` near `middle`, which starts where a chunk does if it can."""
    chunks = spec.chunks or (1,) * len(shape)
    corner = tuple(
        max(min(centre - length // 2, whole - length), 0) // chunk * chunk
        if length > chunk
        else min(centre // chunk * chunk, whole - length)
        for centre, length, whole, chunk in zip(middle, shape, spec.shape, chunks, strict=True)
    )
    return Box.at(corner, shape)


def calibration(source: Source, array: ArrayPlan, request: PlanRequest) -> Calibration:
    """Fit cost models for the proposed and the present chunks of `array`."""
    variable, workload, own = array._variable, array._workload, None
    assert workload is not None
    if source.tree and variable.spec.chunks:
        own = open_access(source.tree.backing(variable.path), Workers(1))
    server = _server(source, variable, request)
    # First, while the file may still be out of the page cache.
    slower = _slowness(own, request.storage) if own and not server else 1.0
    sample = take_sample(source, variable, workload, [array.chunks], _SAMPLE_NBYTES)
    if workload.model.is_stock:
        proposed, present = _stock_models(source, sample, array, request)
    else:
        proposed = _from_sample(sample, array.chunks, request)
        present = _from_own_chunks(own, replace(workload, model=proposed)) if own else proposed
    models = [_on_storage(each, request.storage, slower) for each in (proposed, present)]
    if server:
        costs = {n: server.storage(request.storage, n) for n in {m.requests for m in models}}
        models = [replace(each.on(costs[each.requests]), server=server.host) for each in models]
    return Calibration(*models)


def _server(source: Source, variable: Variable, request: PlanRequest) -> Server | None:
    """The server that the array lies on, unless the plan is for other storage."""
    if source.tree is None or request.storage.name != "object":
        return None
    served = served_object(source.tree, variable.path)
    return None if served is None else Server(served)


def _cubes(sample: Sample) -> list[Shape]:
    """Even a small array must be tried in several chunks, or nothing is learnt of their cost."""
    sizes = (min(32 * KiB, sample.values.nbytes // 8), 512 * KiB)
    return [cube_chunks(sample.values.shape, sample.workload.itemsize, each) for each in sizes]


def _own_chunks(sample: Sample) -> list[Shape]:
    """The present chunks, unless they are so small that a sample in them is slow to write."""
    own = sample.variable.spec.chunks
    return [own] if own and sample.variable.nbytes_of(own) >= 8 * KiB else []


def _from_sample(sample: Sample, planned: Shape, request: PlanRequest) -> CostModel:
    """Fit a model to Chunkwright's reads and appends of a sample."""
    workload = sample.workload
    # The array itself is never written to, so appends to its chunks are timed here too.
    shapes = [planned, *_cubes(sample), *(_own_chunks(sample) if _growing(workload) else [])]
    cuts = list(dict.fromkeys(_usual_cut(sample, chunks, request) for chunks in shapes))
    with written(sample, cuts, request.format) as copies:
        alone = [open_access(copy.backing, Workers(1)) for copy in copies]
        timings = _sample_timings(alone, workload)
        speedup = _speedup(alone[0], workload.model.speedup)
    model = replace(_with_share(workload.model, copies[0]), speedup=speedup)
    model = fitted_to_reads(replace(workload, model=model), timings)
    return _with_appends(replace(workload, model=model), copies)


def _stock_models(
    source: Source, sample: Sample, array: ArrayPlan, request: PlanRequest
) -> tuple[CostModel, CostModel]:
    """Fit models to stock libraries' reads of a sample, as it is to be and as it is now."""
    variable, tree = sample.variable, source.tree
    small, large = _cubes(sample)
    # One cube in shards and one not tells the cost of a shard from that of a chunk.
    cuts = [sample.cut(array.chunks, array.shards), _usual_cut(sample, small, request), _Cut(large)]
    spec, format = (tree.spec(variable.path), tree.format) if tree else (variable.spec, None)
    own = [sample.cut(chunks, spec.shards) for chunks in _own_chunks(sample)]
    if (
        format is None
        or spec.chunks is None
        or (format, spec.codec) == (request.format, variable.spec.codec)
    ):
        model = _from_stock_reads(sample, [*cuts, *own], request.format)
        return model, model
    speed, local = codec_speed(spec.codec), sample.workload.model.storage
    preset = _timeable_model(preset_model("stock", format, local, spec.codec, speed), spec)
    now = Sample(
        replace(variable, spec=spec), sample.values, replace(sample.workload, model=preset)
    )
    return (
        _from_stock_reads(sample, cuts, request.format),
        _from_stock_reads(now, [*own, _Cut(small), _Cut(large)], format),
    )


def _from_stock_reads(sample: Sample, cuts: Sequence[_Cut], format: Format) -> CostModel:
    workload, writer = sample.workload, sample.workload.model.writer
    assert writer is not None
    with written(sample, list(dict.fromkeys(cuts)), format) as copies:
        timings = _sample_timings([copy.reader for copy in copies], workload)
    writer = _with_appends(replace(workload, model=_with_share(writer, copies[0])), copies)
    model = replace(_with_share(workload.model, copies[0]), writer=writer)
    return fitted_to_stock_reads(replace(workload, model=model), timings, Workers().threads)


def _sample_timings(readers: Sequence[Readable], workload: Workload) -> list[Timing]:
    shape = workload.shape
    boxes = [*_boxes(workload), (1, *shape[1:]), slab(shape, max(4 * MiB // workload.itemsize, 1))]
    return _timed([(each, box) for each in readers for box in _with_pair(each, boxes)])


def _with_share(model: CostModel, copy: _Copy) -> CostModel:
    """The model, for data that shrinks as it did in `copy`."""
    layout = copy.backing.layout
    share = copy.stored_nbytes / (layout.grid.count * layout.chunk_nbytes)
    return replace(model, codec=model.codec._replace(stored_share=share))


def _with_appends(workload: Workload, copies: Sequence[_Copy]) -> CostModel:
    appends = [
        Timing(copy.backing.layout.chunks, query, seconds)
        for copy in copies
        for query, seconds in copy.append_seconds.items()
    ]
    return fitted_to_appends(workload, appends) if appends else workload.model


def _from_own_chunks(access: Access, workload: Workload) -> CostModel:
    """Fit a model to the array's stored chunks.

    Another library wrote these, perhaps with a codec that the copy will not have.
    """
    store, layout = access.backing, access.layout
    if isinstance(store, ChunkBacking) and store.remote:
        return workload.model
    if (stored := access.stored()) is not None and 2 * len(stored) < access.grid.count:
        # Reads would mostly time the holes, which no shape pays for.
        return workload.model
    most = max(min(_SAMPLE_NBYTES // layout.chunk_nbytes, _OWN_CHUNKS), 1)
    boxes = [_within(access.grid, box, most) for box in _boxes(workload)]
    speedup = _speedup(access, workload.model.speedup) if isinstance(store, ChunkBacking) else 1
    timings = _timed([(access, box) for box in _with_pair(access, boxes)])
    model = replace(workload.model, speedup=speedup)
    return fitted_to_reads(replace(workload, shape=layout.shape, model=model), timings)


def _with_pair(access: Readable, boxes: list[Shape]) -> list[Shape]:
    """Add a line through two chunks, which tells the cost of a batch from that of its chunks."""
    grid = access.layout.grid
    axis = grid.counts.index(max(grid.counts))
    pair = [1] * len(grid.shape)
    pair[axis] = min(grid.chunks[axis] + 1, grid.shape[axis])
    return list(dict.fromkeys([*boxes, tuple(pair)]))


def _boxes(workload: Workload) -> list[Shape]:
    """The reads themselves, one cell, and a line through many chunks."""
    cell = (1,) * len(workload.shape)
    reads = [query.extents for query in workload.queries if query.append_axis is None]
    return [*reads, cell, (workload.shape[0], *cell[1:])]


def _within(grid: Grid, box: Shape, most: int) -> Shape:
    """`box`, halved until it covers no more than `most` chunks."""
    extents = list(map(min, box, grid.shape))
    while (covered := Grid(tuple(extents), grid.chunks)).count > most:
        axis = covered.counts.index(max(covered.counts))
        extents[axis] = -(-extents[axis] // 2)
    return tuple(extents)


def _timed(cases: Sequence[tuple[Readable, Shape]]) -> list[Timing]:
    seconds = time_reads(cases, rounds=3, round_seconds=0.003)
    pairs = zip(cases, seconds, strict=True)
    return [
        Timing(each.layout.chunks, Query(box), took, each.layout.shards)
        for (each, box), took in pairs
    ]


def _speedup(alone: Access, preset: float) -> float:
    """What threads gain on these chunks. Small ones gain least, as they keep Python busy."""
    shared, grid = open_access(alone.backing), alone.grid
    counts = slab(grid.counts, min(max(_SHARED_NBYTES // alone.layout.chunk_nbytes, 1), 512))
    if math.prod(counts) > 1:
        box = tuple(min(k * c, n) for k, c, n in zip(counts, grid.chunks, grid.shape, strict=True))
        one, many = time_reads([(alone, box), (shared, box)], rounds=5, round_seconds=0.005)
        if one > 3 * WAKE_SECONDS:
            return min(max(one / max(many - WAKE_SECONDS, many / 2), 1.0), shared.cores)
    return min(preset, shared.cores)


def _slowness(access: Access, preset: Storage) -> float:
    """How many times longer than `preset` says the array's own chunks take to fetch.

    A file system is never taken to be faster than its preset, since a fast answer is a cache's.
    """
    store, grid = access.backing, access.grid
    if not isinstance(store, ChunkBacking) or store.remote != (preset.name == "object"):
        return 1.0
    count = max(min(_SAMPLE_NBYTES // access.layout.chunk_nbytes, _FETCHES), 1)
    ratios = []
    for coord in np.random.default_rng(0).integers(grid.counts, size=(count, len(grid.counts))):
        began = time.perf_counter()
        payload, _ = store.fetch_one(tuple(coord.tolist()))
        seconds = time.perf_counter() - began
        if payload is not None:
            expected = preset.latency_seconds + len(payload) / preset.fetch_rate
            ratios.append((seconds if store.remote else (seconds - _CACHED_SECONDS) / 2) / expected)
    ratio = statistics.median(ratios or [1.0])
    return ratio if store.remote else max(ratio, 1.0)


def _on_storage(model: CostModel, preset: Storage, slower: float) -> CostModel:
    """Move a model to `preset`, made `slower`.

    Fetches of one size cannot tell latency from bandwidth, so both move together.
    """
    storage = model.storage if preset.name == "local" and slower == 1 else preset
    storage = storage._replace(
        latency_seconds=storage.latency_seconds * slower, fetch_rate=storage.fetch_rate / slower
    )
    return replace(model.on(storage), calibrated=True)


def measurement(source: Source, array: ArrayPlan, request: PlanRequest) -> Measurement:
    """Time the workload on a sample, in the proposed, the present and a few other shapes."""
    variable, workload = array._variable, array._workload
    assert workload is not None
    shapes, spec = _contenders(array, request), variable.spec
    sample = take_sample(source, variable, workload, shapes, _MEASURED_NBYTES)

    def cut(chunks: Shape, shards: Shape | None) -> _Cut:
        stock = workload.model.is_stock
        return sample.cut(chunks, shards) if stock else _usual_cut(sample, chunks, request)

    # Shapes that differ only beyond the sample's edge would be the same experiment.
    tried: dict[_Cut, tuple[Shape | None, str]] = {
        cut(array.chunks, array.shards): (array.chunks, "proposed")
    }
    for chunks in shapes[1:]:
        shards = workload.shards and shards_for(
            variable, request, workload, chunks, _growing(workload)
        )
        tried.setdefault(cut(chunks, shards), (chunks, "runner-up"))
    if spec.chunks:
        shards = spec.shards if CAPABILITIES[request.format].shards else None
        tried.setdefault(cut(spec.chunks, shards), (spec.chunks, "present"))
    elif variable.stored and CAPABILITIES[request.format].contiguous:
        tried[_Cut(None)] = (None, "present")
    small = sample.workload
    reads = [query for query in small.queries if query.append_axis is None]
    with written(sample, list(tried), request.format) as copies:
        cases = [(copy.reader, query.extents) for copy in copies for query in reads]
        timed = iter(time_reads(cases, rounds=5, round_seconds=0.02))
    if server := _server(source, variable, request):
        small = replace(small, model=small.model.on(workload.model.storage))
        rate = server.storage(request.storage, small.model.requests).fetch_rate
    trials = []
    for copy, (fitted, (shape, role)) in zip(copies, tried.items(), strict=True):
        # A stock library reads every shape of the sample, whichever reads the array now.
        own = small.as_stored if role == "present" and not small.model.is_stock else small
        own = replace(own, shards=fitted.shards)
        seconds = {query: next(timed) for query in reads} | copy.append_seconds
        if server:
            for query in reads:
                seconds[query] += _served_seconds(server, rate, own, query, copy, fitted.chunks)
        measured = tuple(seconds[query] for query in small.queries)
        predicted = own.times(fitted.chunks)
        trials.append(Trial(shape, role, predicted, measured, copy.stored_nbytes, fitted.shards))
    return Measurement(variable.name, small, tuple(trials), server.host if server else None)


def _served_seconds(
    server: Server, rate: float, workload: Workload, query: Query, copy: _Copy, chunks: Shape | None
) -> float:
    """The time that `server` takes over the requests that a read of `copy` would send."""
    model, count = workload.model, workload.estimate(query, chunks).chunks_touched
    if chunks is None:
        ways = workload.flat_requests(query)
        return min(server.fetch_seconds(n, total / n, model.requests, rate) for n, total in ways)
    nbytes = copy.stored_nbytes / copy.backing.layout.grid.count
    seconds = server.fetch_seconds(count, max(nbytes, 1), model.requests, rate)
    if workload.shards and model.shard_seconds:
        nbytes = _INDEX_NBYTES * Grid(workload.shards, chunks).count
        seconds += server.fetch_seconds(
            workload.shards_touched(query), nbytes, model.requests, rate
        )
    return seconds


def _contenders(array: ArrayPlan, request: PlanRequest) -> list[Shape]:
    """The proposal, and the next best shapes that are unlike it and one another."""
    assert array._workload is not None
    shapes = [array.chunks]
    for chunks in itertools.islice(candidates(array._workload, request.sizes), _LOOKED_AT):
        if all(_distance(chunks, other) >= 1 for other in shapes):
            shapes.append(chunks)
        if len(shapes) > _RUNNERS_UP:
            break
    return shapes


def _distance(first: Shape, second: Shape) -> float:
    """How unlike two shapes are, in doublings along the axis where they differ most."""
    return max(abs(math.log2(a / b)) for a, b in zip(first, second, strict=True))
