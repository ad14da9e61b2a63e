"""Fit the cost model to this machine and to an array's own values and chunks.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself.
"""

import statistics
import time
from dataclasses import replace

import numpy as np

from chunkwright.advice.samples import Sample, take_sample, written
from chunkwright.advice.sources import Source
from chunkwright.advice.timing import time_reads
from chunkwright.engine.access import Access, open_access
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import ChunkStore
from chunkwright.geometry.grid import Grid, slab
from chunkwright.geometry.types import Shape
from chunkwright.planning.costs import WAKE_SECONDS, Calibration, CostModel, Storage
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.fitting import Timing, fitted
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.request import Request
from chunkwright.planning.workload import Query, Workload
from chunkwright.units import KiB, MiB

_SAMPLE_NBYTES = 32 * MiB
_FETCHES = 16
_OWN_CHUNKS = 2000
_CACHED_SECONDS = 150e-6
"""A lone fetch may take this long even from the page cache."""


def calibration(source: Source, array: ArrayPlan, request: Request) -> Calibration:
    subject, workload, tree = array._subject, array._workload, source.tree
    assert workload is not None
    own = open_access(tree.backing(subject.path), Workers(1)) if tree and subject.chunks else None
    # First, while the file may still be out of the page cache.
    slower = _slowness(own, request.storage) if own else 1.0
    sample = take_sample(source, subject, workload, [array.chunks], _SAMPLE_NBYTES)
    proposed = _from_sample(sample, array.chunks, request)
    present = _from_own_chunks(own, replace(workload, model=proposed)) if own else proposed
    return Calibration(
        *(_on_storage(each, request.storage, slower) for each in (proposed, present))
    )


def _from_sample(sample: Sample, planned: Shape, request: Request) -> CostModel:
    workload, shape = sample.workload, sample.values.shape
    cubes = [cube_chunks(shape, workload.itemsize, nbytes) for nbytes in (32 * KiB, 512 * KiB)]
    shapes = list(dict.fromkeys([sample.fit(planned), *cubes]))
    scan, large = (slab(shape, max(n * MiB // workload.itemsize, 1)) for n in (4, 16))
    record = Query((1, *shape[1:]), append_axis=0)
    boxes = list(dict.fromkeys([*_boxes(workload), record.extents, scan]))
    sample = replace(sample, workload=replace(workload, queries=(record,)))
    with written(sample, shapes, request) as copies:
        tree, paths = copies.tree, copies.paths
        alone = [open_access(tree.backing(path), Workers(1)) for path in paths]
        timings = _timed([(access, box) for access in alone for box in boxes])
        speedup = _speedup(alone[0], open_access(tree.backing(paths[0])), large)
        padded_nbytes = alone[0].grid.count * alone[0].layout.chunk_nbytes
        share = tree.describe(paths[0]).stored_nbytes / padded_nbytes
    codec = workload.model.codec._replace(stored_share=share)
    model = replace(workload.model, codec=codec, speedup=speedup)
    workload = replace(workload, model=fitted(replace(workload, model=model), timings))
    slower = (
        copies.append_seconds[paths[-1], record] / workload.estimate(record, shapes[-1]).seconds
    )
    codec = workload.model.codec._replace(encode_rate=codec.encode_rate / slower)
    return replace(workload.model, codec=codec)


def _from_own_chunks(access: Access, workload: Workload) -> CostModel:
    """Another library wrote these, perhaps with a codec that the copy will not have."""
    store, layout = access.backing, access.layout
    if isinstance(store, ChunkStore) and store.remote:
        return workload.model
    if (stored := access.stored()) is not None and 2 * len(stored) < access.grid.count:
        # Reads would mostly time the holes, which no shape pays for.
        return workload.model
    most = max(min(_SAMPLE_NBYTES // layout.chunk_nbytes, _OWN_CHUNKS), 1)
    boxes = dict.fromkeys(_within(access.grid, box, most) for box in _boxes(workload))
    model = workload.model if isinstance(store, ChunkStore) else replace(workload.model, speedup=1)
    timings = _timed([(access, box) for box in boxes])
    return fitted(replace(workload, shape=layout.shape, model=model), timings)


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
    return [Timing(access.layout.chunks, box, took) for (access, box), took in pairs]


def _speedup(alone: Access, shared: Access, box: Shape) -> float:
    one, many = time_reads([(alone, box), (shared, box)], rounds=5, round_seconds=0.01)
    return min(max(one / max(many - WAKE_SECONDS, many / 2), 1.0), shared.cores)


def _slowness(access: Access, preset: Storage) -> float:
    """How many times longer than `preset` says the array's own chunks take to fetch.

    A file system is never taken to be faster than its preset, since a fast answer is a cache's.
    """
    store, grid = access.backing, access.grid
    if not isinstance(store, ChunkStore) or store.remote != (preset.name == "object"):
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
    """Fetches of one size cannot tell latency from bandwidth, so both move together."""
    storage = model.storage if preset.name == "local" and slower == 1 else preset
    storage = storage._replace(
        latency_seconds=storage.latency_seconds * slower, fetch_rate=storage.fetch_rate / slower
    )
    return replace(model, storage=storage, calibrated=True)
