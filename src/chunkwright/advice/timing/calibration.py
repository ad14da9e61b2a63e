"""Fit the cost model to this machine, for `plan --calibrate`.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself. A
stock library is only ever given samples.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkwright.advice.survey import Source
from chunkwright.advice.timing.queries import Readable, time_reads
from chunkwright.advice.timing.sample import (
    Sample,
    SampleCopy,
    SampleLayout,
    growing_axes,
    take_sample,
    timeable_model,
    usual_layout,
    written,
)
from chunkwright.advice.timing.server import server_of
from chunkwright.codecs.speeds import codec_speed
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.model.backing import ChunkBacking
from chunkwright.model.grid import Grid, slab
from chunkwright.model.spec import Format
from chunkwright.model.types import Shape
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
from chunkwright.planning.planner import ArrayPlan
from chunkwright.planning.readers import preset_model
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.storage import Storage

_SAMPLE_NBYTES = 32 * MiB
_SHARED_NBYTES = 16 * MiB
_FETCHES = 16
_OWN_CHUNKS = 2000
_CACHED_SECONDS = 150e-6
"""A lone fetch may take this long even from the page cache."""


def calibration(source: Source, array: ArrayPlan, request: PlanRequest) -> Calibration:
    """Fit cost models for the proposed and the present chunks of `array`."""
    variable, workload, own = array._variable, array._workload, None
    assert workload is not None
    if source.tree and variable.spec.chunks:
        own = open_access(source.tree.backing(variable.path), Workers(1))
    server = server_of(source, variable, request)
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
    shapes = [planned, *_cubes(sample), *(_own_chunks(sample) if growing_axes(workload) else [])]
    layouts = list(dict.fromkeys(usual_layout(sample, chunks, request) for chunks in shapes))
    with written(sample, layouts, request.format) as copies:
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
    layouts = [
        sample.layout(array.chunks, array.shards),
        usual_layout(sample, small, request),
        SampleLayout(large),
    ]
    spec, format = (tree.spec(variable.path), tree.format) if tree else (variable.spec, None)
    own = [sample.layout(chunks, spec.shards) for chunks in _own_chunks(sample)]
    if (
        format is None
        or spec.chunks is None
        or (format, spec.compression) == (request.format, variable.spec.compression)
    ):
        model = _from_stock_reads(sample, [*layouts, *own], request.format)
        return model, model
    decoder, local = variable.present_decoder or variable.decoder, sample.workload.model.storage
    speed = codec_speed(decoder)
    preset = timeable_model(preset_model("stock", format, local, decoder, speed), spec)
    now = Sample(
        replace(variable, spec=spec), sample.values, replace(sample.workload, model=preset)
    )
    return (
        _from_stock_reads(sample, layouts, request.format),
        _from_stock_reads(now, [*own, SampleLayout(small), SampleLayout(large)], format),
    )


def _from_stock_reads(sample: Sample, layouts: Sequence[SampleLayout], format: Format) -> CostModel:
    workload, writer = sample.workload, sample.workload.model.writer
    assert writer is not None
    with written(sample, list(dict.fromkeys(layouts)), format) as copies:
        timings = _sample_timings([copy.reader for copy in copies], workload)
    writer = _with_appends(replace(workload, model=_with_share(writer, copies[0])), copies)
    model = replace(_with_share(workload.model, copies[0]), writer=writer)
    return fitted_to_stock_reads(replace(workload, model=model), timings, Workers().threads)


def _sample_timings(readers: Sequence[Readable], workload: Workload) -> list[Timing]:
    shape = workload.shape
    boxes = [*_boxes(workload), (1, *shape[1:]), slab(shape, max(4 * MiB // workload.itemsize, 1))]
    return _timed([(each, box) for each in readers for box in _with_pair(each, boxes)])


def _with_share(model: CostModel, copy: SampleCopy) -> CostModel:
    """The model, for data that shrinks as it did in `copy`."""
    layout = copy.backing.layout
    share = copy.stored_nbytes / (layout.grid.count * layout.chunk_nbytes)
    return replace(model, codec=model.codec._replace(stored_share=share))


def _with_appends(workload: Workload, copies: Sequence[SampleCopy]) -> CostModel:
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
