"""Time an array's own values on this machine, to calibrate the cost model or to check a plan.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself.
"""

import itertools
import math
import statistics
import time
from dataclasses import replace

import numpy as np

from chunkwright.advice.samples import Sample, take_sample, time_reads, written
from chunkwright.advice.sources import Source
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.model.backing import ChunkBacking
from chunkwright.model.grid import Grid, slab
from chunkwright.model.types import Shape
from chunkwright.model.units import KiB, MiB
from chunkwright.planning.costs import WAKE_SECONDS, Calibration, CostModel, Storage
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.fitting import Timing, fitted_to_appends, fitted_to_reads
from chunkwright.planning.proposal import ArrayPlan, Measurement, Trial
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import candidates
from chunkwright.planning.workload import Query, Workload

_SAMPLE_NBYTES = 32 * MiB
_SHARED_NBYTES = 16 * MiB
_FETCHES = 16
_OWN_CHUNKS = 2000
_CACHED_SECONDS = 150e-6
"""A lone fetch may take this long even from the page cache."""

_MEASURED_NBYTES = 128 * MiB
_RUNNERS_UP = 3
_LOOKED_AT = 2000


def calibration(source: Source, array: ArrayPlan, request: PlanRequest) -> Calibration:
    """Fit cost models for the proposed and the present chunks of `array`."""
    variable, workload, tree = array._variable, array._workload, source.tree
    assert workload is not None
    own = (
        open_access(tree.backing(variable.path), Workers(1))
        if tree and variable.spec.chunks
        else None
    )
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
    own, appended = (
        sample.variable.spec.chunks,
        any(q.append_axis is not None for q in workload.queries),
    )
    present = [own] if own and appended and sample.variable.nbytes_of(own) >= 8 * KiB else []
    shapes = list(dict.fromkeys(map(sample.fit, [planned, *cubes, *present])))
    scan = slab(shape, max(4 * MiB // workload.itemsize, 1))
    boxes = [*_boxes(workload), (1, *shape[1:]), scan]
    with written(sample, shapes, request) as copies:
        tree, paths = copies.tree, copies.paths
        alone = [open_access(tree.backing(path), Workers(1)) for path in paths]
        timings = _timed([(access, box) for access in alone for box in _with_pair(access, boxes)])
        speedup = _speedup(alone[0], workload.model.speedup)
        padded_nbytes = alone[0].grid.count * alone[0].layout.chunk_nbytes
        share = tree.describe(paths[0]).stored_nbytes / padded_nbytes
    codec = workload.model.codec._replace(stored_share=share)
    workload = replace(workload, model=replace(workload.model, codec=codec, speedup=speedup))
    workload = replace(workload, model=fitted_to_reads(workload, timings))
    appends = [
        Timing(shapes[paths.index(path)], query, seconds)
        for (path, query), seconds in copies.append_seconds.items()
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
    elif variable.stored and not variable.spec.chunks and not request.format.startswith("zarr"):
        tried[None] = (None, "present")
    small = sample.workload
    reads = [query for query in small.queries if query.append_axis is None]
    with written(sample, list(tried), request) as copies:
        accesses = {path: open_access(copies.tree.backing(path)) for path in copies.paths}
        pairs = list(itertools.product(copies.paths, reads))
        cases = [(accesses[path], query.extents) for path, query in pairs]
        seconds = dict(zip(pairs, time_reads(cases, rounds=5, round_seconds=0.02), strict=True))
        seconds |= copies.append_seconds
        trials = [
            Trial(
                chunks,
                role,
                _predicted(small.as_stored if role == "present" else small, fitted),
                tuple(seconds[path, query] for query in small.queries),
                int(copies.tree.describe(path).stored_nbytes),
            )
            for path, (fitted, (chunks, role)) in zip(copies.paths, tried.items(), strict=True)
        ]
    return Measurement(variable.name, small, tuple(trials))


def _predicted(workload: Workload, chunks: Shape | None) -> tuple[float, ...]:
    return tuple(workload.estimate(query, chunks).seconds for query in workload.queries)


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
