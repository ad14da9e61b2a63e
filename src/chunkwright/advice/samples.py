"""A block of an array's real values in several chunk shapes, and timed reads of it."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from chunkwright.advice.sources import Source
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.formats.opening import open_tree
from chunkwright.model.compression import Compression
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import file_error
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree
from chunkwright.model.types import Cell, Shape, Values
from chunkwright.planning.costs import storage_named
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.shards import ShardChoice, choose_shards
from chunkwright.planning.variable import Variable
from chunkwright.planning.workload import Query, Workload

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
    times = [[_mean_read(*case, random, round_seconds) for case in cases] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def time_appends(access: Access, query: Query, values: Values) -> float:
    """The mean time to store one more slab of `values`, and whatever shares its chunks."""
    axis = query.append_axis
    assert axis is not None
    step, times = query.extents[axis], []
    for first in range(0, values.shape[axis] - step + 1, step)[:_MOST_APPENDS]:
        box = Box.at([first * (each == axis) for each in range(values.ndim)], query.extents)
        began = time.perf_counter()
        access.write_box(box.start, values[box.slices])
        access.flush()
        times.append(time.perf_counter() - began)
        if sum(times) > 0.2:
            break
    return statistics.fmean(times)


def _mean_read(
    access: Access, extents: Shape, random: np.random.Generator, seconds: float
) -> float:
    room = np.subtract(access.layout.shape, extents) + 1
    starts = random.integers(room, size=(_MOST_READS, len(room))).tolist()
    times: list[float] = []
    for start in starts:
        key = Box.at(start, extents).slices
        began = time.perf_counter()
        access.read(key)
        times.append(time.perf_counter() - began)
        if sum(times) > seconds:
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


@dataclass(frozen=True, slots=True)
class Copies:
    """The sample in each of some shapes, at the paths "/0", "/1" and so on."""

    tree: Tree
    paths: list[str]
    append_seconds: dict[tuple[str, Query], float]


def can_sample(variable: Variable) -> bool:
    """Whether it has values, and they are of a fixed size."""
    return (
        variable.nbytes > 0
        and variable.spec.dtype.kind in "biufcSVmM"
        and not variable.spec.dtype.hasobject
    )


def take_sample(
    source: Source, variable: Variable, workload: Workload, shapes: Sequence[Shape], nbytes: int
) -> Sample:
    """Read at most `nbytes`, in a block long enough for the queries and `shapes` if it can be."""
    assert source.read is not None
    needs = tuple(map(max, *shapes, *(query.extents for query in workload.queries)))
    shape = _sample_shape(variable, needs, nbytes)
    values = source.read(variable.path, Box.at(_corner(source, variable, shape), shape))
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
) -> Iterator[Copies]:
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
        paths = [f"/{number}" for number in range(len(shapes))]
        appends = {}
        try:
            for path, chunks in zip(paths, shapes, strict=True):
                tree.create_array(path, _spec(sample, chunks, request))
                access = open_access(tree.backing(path))
                access.write_box((0,) * sample.values.ndim, sample.values)
                access.flush()
                for query in sample.workload.queries:
                    if query.append_axis is not None:
                        appends[path, query] = time_appends(access, query, sample.values)
            tree.transaction.commit()
        finally:
            tree.close()
        tree = open_tree(location)
        try:
            yield Copies(tree, paths, appends)
        finally:
            tree.close()


def _spec(sample: Sample, chunks: Shape | None, request: PlanRequest) -> ArraySpec:
    """The sample as it is written in `chunks`. A codec that cannot be written stands in as gzip."""
    spec, shards = ArraySpec.of(sample.values.shape, sample.values.dtype), None
    if chunks and request.format == "zarr3":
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
    shape, stored = (
        list(variable.spec.shape),
        variable.spec.chunks or (1,) * len(variable.spec.shape),
    )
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
        axis = max(axes, key=lambda a: (shape[a] / min(needs[a], variable.spec.shape[a]), shape[a]))
        half = -(-shape[axis] // 2)
        shape[axis] = needs[axis] if half < needs[axis] < shape[axis] else half


def _corner(source: Source, variable: Variable, shape: Shape) -> Cell:
    """Where the sample starts.

    Around the middle of what is stored: edges are often masked, and holes cost nothing.
    """
    chunks = variable.spec.chunks or (1,) * len(shape)
    middle = source.middle_of(variable)
    return tuple(
        max(min(centre - length // 2, whole - length), 0) // chunk * chunk
        if length > chunk
        else min(centre // chunk * chunk, whole - length)
        for centre, length, whole, chunk in zip(
            middle, shape, variable.spec.shape, chunks, strict=True
        )
    )
