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
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import ChunkStore
from chunkwright.formats.tree import Tree
from chunkwright.geometry.grid import Box, slab
from chunkwright.geometry.types import Coords, Shape, Values
from chunkwright.planning.costs import WAKE_SECONDS, Calibration, CostModel, Storage
from chunkwright.planning.default import cube_chunks
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.request import Request
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Query, Workload
from chunkwright.units import KiB, MiB

_SAMPLE_NBYTES = 32 * MiB
_OWN_CHUNKS = 24
_OWN_NBYTES = 64 * MiB
_CACHED = 8
"""A lone fetch from the page cache may take this many times its share of a batch."""
_LEAST_CHUNK_SECONDS = 3e-6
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
    scan, large = (slab(shape, max(n * MiB // workload.itemsize, 1)) for n in (4, 16))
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
        speedup = _speedup(alone[0], open_access(tree.backing(paths[0])), large)
        observed = [(chunks, Query(box)) for chunks in shapes for box in boxes]
        written_in = [copies.append_seconds[path, first_steps] for path in paths]
    codec = workload.model.codec._replace(stored_share=stored_share)
    unfitted = replace(workload.model, codec=codec, speedup=1.0)
    model = _fitted(replace(workload, model=unfitted), observed, seconds)
    model = replace(model, speedup=speedup)
    told = [replace(workload, model=model).estimate(first_steps, each).seconds for each in shapes]
    slower = statistics.median(real / guess for real, guess in zip(written_in, told, strict=True))
    return replace(model, codec=model.codec._replace(encode_rate=codec.encode_rate / slower))


def _speedup(alone: Access, shared: Access, box: Shape) -> float:
    one, many = time_reads([(alone, box), (shared, box)], rounds=5, round_seconds=0.01)
    return min(max(one / max(many - WAKE_SECONDS, many / 2), 1.0), shared.cores)


def _scaled(model: CostModel, factors: Sequence[float]) -> CostModel:
    call, chunk, decode, place, run = map(float, factors)
    codec = model.codec._replace(
        chunk_seconds=model.codec.chunk_seconds * chunk,
        decode_rate=model.codec.decode_rate / decode,
    )
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        codec=codec,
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
    nbytes, present = access.layout.chunk_nbytes, model
    if isinstance(access, ChunkAccess):
        store = access.backing
        store.expect(access.grid.count)
        fetch_seconds = _median_seconds([partial(store.fetch, coord[None]) for coord in coords])
        encoded = store.fetch(coords)
        sizes = [len(payload) for payload in encoded.payloads if payload is not None] or [nbytes]
        decode = partial(access.coder.decode, coords, encoded)
        seconds = _median_seconds([decode] * 3) / len(sizes)
        if store.remote == (model.storage.name == "object"):
            storage = _storage(model.storage, fetch_seconds, statistics.fmean(sizes))
            model = replace(model, storage=storage)
        codec = model.codec._replace(stored_share=statistics.fmean(sizes) / nbytes)
        present = replace(model, codec=codec)
    else:
        cells = [Box.at(access.grid.box(coord).start, [1] * len(coord)) for coord in coords]
        seconds = _median_seconds([partial(access.read_box, cell) for cell in cells])
        seconds, present = max(seconds - model.call_seconds, seconds / 4), replace(model, speedup=1)
    start = min(present.codec.chunk_seconds, max(seconds / 2, _LEAST_CHUNK_SECONDS))
    rate = nbytes / max(seconds - start, seconds / 2)
    codec = present.codec._replace(chunk_seconds=start, decode_rate=rate)
    return Calibration(model, replace(present, codec=codec))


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
