"""Fit the cost model to this machine and to an array's own values and chunks.

The costs of new chunks come from a sample, written in a few shapes and read in a few ways. Those
of the storage, and of the chunks that the array has now, come from reading the array itself.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from chunkwright.advice.samples import Sample, take_sample, written
from chunkwright.advice.sources import Source
from chunkwright.advice.timing import time_reads
from chunkwright.engine.access import Access, open_access
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import ChunkStore
from chunkwright.formats.tree import Tree
from chunkwright.geometry.grid import Box, slab
from chunkwright.geometry.types import Coords, Shape, Values
from chunkwright.planning.costs import Calibration, CostModel, Storage
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.request import Request
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Query, Workload
from chunkwright.units import KiB, MiB

_SAMPLE_NBYTES = 32 * MiB
_SCAN_NBYTES = 4 * MiB
_OWN_CHUNKS = 24
_OWN_NBYTES = 64 * MiB
_CACHED = 8
"""A lone fetch from the page cache may take this many times its share of a batch."""
_PULL = 0.03
"""How hard a cost is held to its preset where the timings say little about it."""


def calibration(source: Source, array: ArrayPlan, request: Request) -> Calibration:
    subject, workload = array._subject, array._workload
    assert workload is not None
    sample = take_sample(source, subject, workload, [array.chunks], _SAMPLE_NBYTES)
    model = _from_sample(sample, array.chunks, request)
    model = replace(model, storage=request.storage, calibrated=True)
    if source.tree is None:
        return Calibration(model, model)
    return _from_own_chunks(source.tree, subject, model)


def _from_sample(sample: Sample, planned: Shape, request: Request) -> CostModel:
    workload, shape = sample.workload, sample.values.shape
    cubes = [cube_chunks(shape, workload.itemsize, n) for n in (32 * KiB, 512 * KiB)]
    shapes = list(dict.fromkeys([sample.fit(planned), *cubes]))
    scan = slab(shape, max(_SCAN_NBYTES // workload.itemsize, 1))
    lines = [(shape[0], *[1] * (len(shape) - 1)), (1, *shape[1:])]
    own = [query.extents for query in workload.queries if query.append_axis is None]
    boxes = list(dict.fromkeys([*own, (1,) * len(shape), *lines, scan]))
    first_steps = Query((1, *shape[1:]), append_axis=0)
    sample = replace(sample, workload=replace(workload, queries=(first_steps,)))
    with written(sample, shapes, request) as copies:
        tree, paths = copies.tree, copies.paths
        alone = [open_access(tree.backing(path), Workers(1)) for path in paths]
        cases = [(access, extents) for access in alone for extents in boxes]
        seconds = time_reads(cases, rounds=3, round_seconds=0.003)
        stored_share = tree.describe(paths[0]).stored_nbytes / sample.values.nbytes
        speedup = _speedup(alone[0], open_access(tree.backing(paths[0])), scan)
        observed = [(chunks, Query(box)) for chunks in shapes for box in boxes]
        written_in = [copies.append_seconds[path, first_steps] for path in paths]
    codec = workload.model.codec._replace(stored_share=stored_share)
    model = _fitted(
        replace(workload, model=replace(workload.model, codec=codec)), observed, seconds
    )
    model = replace(model, speedup=speedup)
    told = [replace(workload, model=model).estimate(first_steps, each).seconds for each in shapes]
    slower = statistics.median(real / guess for real, guess in zip(written_in, told, strict=True))
    return replace(model, codec=model.codec._replace(encode_rate=codec.encode_rate / slower))


def _speedup(alone: Access, shared: Access, box: Shape) -> float:
    one, many = time_reads([(alone, box), (shared, box)], rounds=5, round_seconds=0.01)
    return min(max(one / many, 1.0), shared.cores)


def _scaled(model: CostModel, factors: Sequence[float]) -> CostModel:
    call, chunk, decode, place, run = map(float, factors)
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        chunk_seconds=model.chunk_seconds * chunk,
        codec=model.codec._replace(decode_rate=model.codec.decode_rate / decode),
        place_rate=model.place_rate / place,
        run_seconds=model.run_seconds * run,
    )


def _fitted(
    workload: Workload, observed: Sequence[tuple[Shape, Query]], seconds: Sequence[float]
) -> CostModel:
    """On one thread, time is linear in the five costs. Errors count in proportion."""

    def predicted(factors: Sequence[float]) -> Values:
        trial = replace(workload, model=_scaled(workload.model, factors))
        return np.array([trial.estimate(query, chunks).seconds for chunks, query in observed])

    preset = predicted([1] * 5)
    slopes = np.column_stack([predicted(row.tolist()) - preset for row in 1 + np.eye(5)])
    system = np.vstack([slopes / np.array(seconds)[:, None], _PULL * np.eye(5)])
    misses = np.concatenate([1 - preset / seconds, np.zeros(5)])
    changes = np.linalg.lstsq(system, misses)[0]
    return _scaled(workload.model, np.maximum(1 + changes, 0.05).tolist())


def _from_own_chunks(tree: Tree, subject: Subject, model: CostModel) -> Calibration:
    """Another library wrote these chunks, perhaps with a codec that the copy will not have."""
    access = open_access(tree.backing(subject.path), Workers(1))
    coords = _some_chunks(access) if subject.chunks else None
    if coords is None or not len(coords):
        return Calibration(model, model)
    store, nbytes = access.backing, access.layout.chunk_nbytes
    fetch_seconds, present = 0.0, model
    if isinstance(store, ChunkStore):
        store.expect(access.grid.count)
        fetch_seconds = _median_seconds([partial(store.fetch, coord[None]) for coord in coords])
        sizes = [len(payload or b"") for payload in store.fetch(coords).payloads]
        present = replace(
            model, codec=model.codec._replace(stored_share=statistics.fmean(sizes) / nbytes)
        )
        if store.remote == (model.storage.name == "object"):
            storage = _storage(model.storage, fetch_seconds, statistics.fmean(sizes))
            model, present = replace(model, storage=storage), replace(present, storage=storage)
    cells = [Box.at(access.grid.box(coord).start, [1] * len(coord)) for coord in coords]
    read_seconds = _median_seconds([partial(access.read_box, cell) for cell in cells])
    decode_seconds = max(read_seconds - fetch_seconds - model.call_seconds, read_seconds / 10)
    if isinstance(store, ChunkStore) and (store.remote or nbytes < 16 * KiB):
        # The wait, or the call itself, hides the decoding.
        return Calibration(model, present)
    codec = present.codec._replace(decode_rate=nbytes / decode_seconds)
    speedup = model.speedup if isinstance(store, ChunkStore) else 1.0
    return Calibration(model, replace(present, codec=codec, speedup=speedup))


def _some_chunks(access: Access) -> Coords:
    random, grid = np.random.default_rng(0), access.grid
    count = min(max(_OWN_NBYTES // access.layout.chunk_nbytes, 1), _OWN_CHUNKS)
    remote = isinstance(access.backing, ChunkStore) and access.backing.remote
    stored = None if remote else access.stored()
    if stored is None:
        return random.integers(grid.counts, size=(count, len(grid.counts)))
    return stored[random.permutation(len(stored))[:count]]


def _storage(preset: Storage, seconds: float, nbytes: float) -> Storage:
    """Fetches of one size cannot tell latency from bandwidth, so both move together.

    A parallel file system keeps its preset where the file came faster: it came from a cache.
    """
    factor = seconds / (preset.latency_seconds + nbytes / preset.fetch_rate)
    if preset.name == "parallel":
        factor = max(factor, 1)
    if preset.name == "local":
        # The sample's timings already hold the cost of a fetch from the page cache.
        factor = max(factor / _CACHED, 1)
    return preset._replace(
        latency_seconds=preset.latency_seconds * factor, fetch_rate=preset.fetch_rate / factor
    )


def _median_seconds(calls: Sequence[Callable[[], object]]) -> float:
    times = []
    for call in calls:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
