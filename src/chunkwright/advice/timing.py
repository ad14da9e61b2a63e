"""Time an array's own values on this machine, to calibrate the cost model or to check a plan.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself.
"""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from chunkwright.advice.survey import Source
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.formats.opening import open_tree
from chunkwright.model.backing import Backing, ChunkBacking
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.messages import file_error
from chunkwright.model.spec import ArraySpec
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
)
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.planner import ArrayPlan, Measurement, Trial
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import candidates
from chunkwright.planning.shards import ShardChoice, choose_shards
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


def time_reads(
    cases: Sequence[tuple[Access, Shape]], *, rounds: int, round_seconds: float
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


def _keys(access: Access, extents: Shape, random: np.random.Generator) -> Iterator[object]:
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


class _Copy(NamedTuple):
    """The sample, written in one shape."""

    backing: Backing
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
        model, present = replace(model, storage=storage_named("local")), None
    small = Workload(shape, workload.itemsize, queries, model, present)
    return Sample(variable, values, small)


@contextmanager
def written(
    sample: Sample, shapes: Sequence[Shape | None], request: PlanRequest
) -> Iterator[list[_Copy]]:
    """Write the sample to a temporary file in each of `shapes`, and open that.

    A shape of None is contiguous. Appends are timed while the file is still being written.
    """
    zarr = request.format.startswith("zarr")
    try:
        folder = tempfile.TemporaryDirectory(prefix="chunkwright-")
    except OSError as error:
        raise file_error(error, "make a temporary folder for the sample; set TMPDIR") from None
    with folder:
        location = os.path.join(folder.name, "sample.zarr" if zarr else "sample.h5")
        tree = open_tree(location, "x", zarr_format=2 + (request.format != "zarr2"), durable=False)
        appends: dict[str, dict[Query, float]] = {}
        with closing(tree):
            for number, chunks in enumerate(shapes):
                path = f"/{number}"
                tree.create_array(path, _spec(sample, chunks, request))
                access = open_access(tree.backing(path))
                access.write_box((0,) * sample.values.ndim, sample.values)
                access.flush()
                appends[path] = {
                    query: _time_appends(access, query.append_axis, query.extents, sample.values)
                    for query in sample.workload.queries
                    if query.append_axis is not None
                }
            tree.transaction.commit()
        with closing(open_tree(location)) as tree:
            yield [
                _Copy(tree.backing(path), int(tree.describe(path).stored_nbytes), seconds)
                for path, seconds in appends.items()
            ]


def _spec(sample: Sample, chunks: Shape | None, request: PlanRequest) -> ArraySpec:
    """The sample as it is written in `chunks`. A codec that cannot be written stands in as gzip."""
    spec, shards = ArraySpec.of(sample.values.shape, sample.values.dtype), None
    if chunks and CAPABILITIES[request.format].shards:
        like = replace(sample.variable, spec=spec)
        growing = [q.append_axis for q in sample.workload.queries if q.append_axis is not None]
        choice: ShardChoice = "none" if request.shards == "none" else None
        shards = choose_shards(like, chunks, choice, request.storage, planned=True, growing=growing)
    compression = sample.variable.spec.compression if chunks else None
    if compression and compression.foreign:
        compression = Compression("gzip")
    return replace(spec, chunks=chunks, compression=compression, shards=shards)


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
    # First, while the file may still be out of the page cache.
    slower = _slowness(own, request.storage) if own else 1.0
    sample = take_sample(source, variable, workload, [array.chunks], _SAMPLE_NBYTES)
    proposed = _from_sample(sample, array.chunks, request)
    present = _from_own_chunks(own, replace(workload, model=proposed)) if own else proposed
    return Calibration(
        *(_on_storage(each, request.storage, slower) for each in (proposed, present))
    )


def _from_sample(sample: Sample, planned: Shape, request: PlanRequest) -> CostModel:
    workload, shape = sample.workload, sample.values.shape
    # Even a small array must be tried in several chunks, or nothing is learnt of their cost.
    sizes = (min(32 * KiB, sample.values.nbytes // 8), 512 * KiB)
    cubes = [cube_chunks(shape, workload.itemsize, nbytes) for nbytes in sizes]
    # The array itself is never written to, so appends to its chunks are timed here too.
    own = sample.variable.spec.chunks
    appended = any(query.append_axis is not None for query in workload.queries)
    present = [own] if own and appended and sample.variable.nbytes_of(own) >= 8 * KiB else []
    shapes = list(dict.fromkeys(map(sample.fit, [planned, *cubes, *present])))
    scan = slab(shape, max(4 * MiB // workload.itemsize, 1))
    boxes = [*_boxes(workload), (1, *shape[1:]), scan]
    with written(sample, shapes, request) as copies:
        alone = [open_access(copy.backing, Workers(1)) for copy in copies]
        timings = _timed([(access, box) for access in alone for box in _with_pair(access, boxes)])
        speedup = _speedup(alone[0], workload.model.speedup)
        share = copies[0].stored_nbytes / (alone[0].grid.count * alone[0].layout.chunk_nbytes)
    codec = workload.model.codec._replace(stored_share=share)
    workload = replace(workload, model=replace(workload.model, codec=codec, speedup=speedup))
    workload = replace(workload, model=fitted_to_reads(workload, timings))
    appends = [
        Timing(chunks, query, seconds)
        for chunks, copy in zip(shapes, copies, strict=True)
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


def _with_pair(access: Access, boxes: list[Shape]) -> list[Shape]:
    """Add a line through two chunks, which tells the cost of a batch from that of its chunks."""
    grid = access.grid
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


def _timed(cases: list[tuple[Access, Shape]]) -> list[Timing]:
    seconds = time_reads(cases, rounds=3, round_seconds=0.003)
    pairs = zip(cases, seconds, strict=True)
    return [Timing(access.layout.chunks, Query(box), took) for (access, box), took in pairs]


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
    return replace(model, storage=storage, calibrated=True)


def measurement(source: Source, array: ArrayPlan, request: PlanRequest) -> Measurement:
    """Time the workload on a sample, in the proposed, the present and a few other shapes."""
    variable, workload = array._variable, array._workload
    assert workload is not None
    shapes = _contenders(array, request)
    sample = take_sample(source, variable, workload, shapes, _MEASURED_NBYTES)
    # Shapes that differ only beyond the sample's edge would be the same experiment.
    tried: dict[Shape | None, tuple[Shape | None, str]] = {}
    for chunks in shapes:
        tried.setdefault(sample.fit(chunks), (chunks, "runner-up" if tried else "proposed"))
    if variable.spec.chunks != array.chunks and variable.spec.chunks:
        tried.setdefault(sample.fit(variable.spec.chunks), (variable.spec.chunks, "present"))
    elif variable.stored and not variable.spec.chunks and CAPABILITIES[request.format].contiguous:
        tried[None] = (None, "present")
    small = sample.workload
    reads = [query for query in small.queries if query.append_axis is None]
    with written(sample, list(tried), request) as copies:
        accesses = [open_access(copy.backing) for copy in copies]
        cases = [(access, query.extents) for access in accesses for query in reads]
        timed = iter(time_reads(cases, rounds=5, round_seconds=0.02))
    trials = []
    for copy, (fitted, (shape, role)) in zip(copies, tried.items(), strict=True):
        seconds = {query: next(timed) for query in reads} | copy.append_seconds
        predicted = (small.as_stored if role == "present" else small).times(fitted)
        measured = tuple(seconds[query] for query in small.queries)
        trials.append(Trial(shape, role, predicted, measured, copy.stored_nbytes))
    return Measurement(variable.name, small, tuple(trials))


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
