"""A block of an array's real values, and temporary copies of it in the layouts to be timed."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkwright.advice.survey import Source
from chunkwright.advice.timing.queries import Readable, time_appends
from chunkwright.engine.routes import open_access
from chunkwright.formats.opening import open_tree
from chunkwright.formats.stock import netcdf4_can_read, stock_reads
from chunkwright.model.backing import Backing, Layout
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import file_error
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.tree import Tree
from chunkwright.model.types import Cell, Shape, Values
from chunkwright.planning.costs import (
    CostModel,
    Query,
    Workload,
)
from chunkwright.planning.planner import ArrayPlan
from chunkwright.planning.readers import in_h5py
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.shards import ShardChoice, choose_shards
from chunkwright.planning.storage import storage_named
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import is_remote

_DECODE_FACTOR = 16
"""A sample may cost this many times its own size in decoding, from chunks that do not suit it."""


class SampleLayout(NamedTuple):
    """How a sample is cut up. With no chunks, it is contiguous."""

    chunks: Shape | None
    shards: Shape | None = None


@frozen
class Sample:
    """A block of an array's real values, and the workload to time on it."""

    variable: Variable
    values: Values
    workload: Workload
    """With each query cut down to fit, and on a local disk, as the copies are."""

    def fit(self, chunks: Shape) -> Shape:
        return tuple(map(min, chunks, self.values.shape))

    def layout(self, chunks: Shape, shards: Shape | None) -> SampleLayout:
        """A layout of the whole array, cut down to fit."""
        fitted = self.fit(chunks)
        if shards is None:
            return SampleLayout(fitted, None)
        counts = zip(
            Grid(shards, chunks).counts, Grid(self.values.shape, fitted).counts, strict=True
        )
        return SampleLayout(
            fitted, tuple(min(each) * n for each, n in zip(counts, fitted, strict=True))
        )


class _Stock(NamedTuple):
    layout: Layout
    read: Callable[[Any], object]


class SampleCopy(NamedTuple):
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
    model = timeable_model(model, replace(variable.spec, dtype=values.dtype))
    return Sample(variable, values, Workload(shape, workload.itemsize, queries, model, present))


def timeable_model(model: CostModel, spec: ArraySpec) -> CostModel:
    """netCDF4 is no dependency of ours, and lacks some codecs. Then h5py is timed in its place."""
    return in_h5py(model) if model.library == "netCDF4" and not netcdf4_can_read(spec) else model


@contextmanager
def written(
    sample: Sample, layouts: Sequence[SampleLayout], format: Format
) -> Iterator[list[SampleCopy]]:
    """Write the sample to a temporary file in each of `layouts`, and open that.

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
            for number, layout in enumerate(layouts):
                path = f"/{number}"
                tree.create_array(path, _spec(sample, layout))
                access = open_access(tree.backing(path))
                access.write_box((0,) * sample.values.ndim, sample.values)
                access.flush()
                appends[path] = {
                    query: time_appends(access, query.append_axis, query.extents, sample.values)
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
            copies.append(
                SampleCopy(backing, reader, int(tree.describe(path).stored_nbytes), seconds)
            )
        yield copies


def _spec(sample: Sample, layout: SampleLayout) -> ArraySpec:
    """The sample as it is written. A codec that cannot be written stands in as gzip."""
    compression = sample.variable.spec.compression if layout.chunks else None
    if compression and compression.foreign:
        compression = Compression("gzip")
    spec = ArraySpec.of(sample.values.shape, sample.values.dtype)
    return replace(spec, chunks=layout.chunks, compression=compression, shards=layout.shards)


def usual_layout(sample: Sample, chunks: Shape, request: PlanRequest) -> SampleLayout:
    """`chunks`, in the shards that the sample would get if it were the whole array."""
    chunks = sample.fit(chunks)
    if not CAPABILITIES[request.format].shards:
        return SampleLayout(chunks)
    like = replace(sample.variable, spec=ArraySpec.of(sample.values.shape, sample.values.dtype))
    choice: ShardChoice = "none" if request.shards == "none" else None
    growing = growing_axes(sample.workload)
    return SampleLayout(
        chunks, choose_shards(like, chunks, choice, request.storage, planned=True, growing=growing)
    )


def growing_axes(workload: Workload) -> list[int]:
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
