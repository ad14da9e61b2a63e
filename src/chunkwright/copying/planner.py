"""Make the plan of a copy: first each array's layout, then a strategy that fits the budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkwright.advice.layouts import choose_layouts
from chunkwright.advice.pytables import recompressible
from chunkwright.advice.survey import select_paths, survey_schema
from chunkwright.copying.overhead import Overhead
from chunkwright.copying.plan import ArrayCopy, CopyPlan, Resources
from chunkwright.copying.request import CopyRequest
from chunkwright.engine.transfer import fills_agree, item_nbytes, problem_of
from chunkwright.engine.workers import Workers
from chunkwright.errors import OptionError
from chunkwright.formats.blueprints import Blueprints
from chunkwright.formats.writers import copy_format, is_cloned, writer_for
from chunkwright.model.amending import original_of
from chunkwright.model.backing import FlatBacking
from chunkwright.model.compression import Auto, Compression
from chunkwright.model.copying import Blueprint, CopyWriter, kept_layout, relaid
from chunkwright.model.grid import slab
from chunkwright.model.schema import Schema
from chunkwright.model.spec import ArraySpec, Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.model.units import KiB, MiB
from chunkwright.planning.default import default_chunks
from chunkwright.planning.footprint import Endpoint
from chunkwright.planning.strategy import Strategy, TransferProblem
from chunkwright.storage.locations import is_remote
from chunkwright.system.resources import default_budget
from chunkwright.views.sources import xarray_trees

_FEW_CHUNKS = 1024
_FEW_NBYTES = 8 * MiB
"""Within both limits, which chunks are stored is not worth a listing: it barely changes a plan."""

_LARGE_SHARD_CHUNKS = 2**16
_TASK_NBYTES = MiB
"""A smaller array is copied sooner than a task can be sent to a cluster."""

_SLAB_NBYTES = 64 * KiB
_SCHEMA = "a schema"

_Ends = tuple[Blueprint, Blueprint]
_Solution = tuple[TransferProblem, Strategy]


def plan_copy(
    request: CopyRequest,
    source: Tree,
    overhead: Overhead,
    cluster: Resources | None,
    relayouts: Mapping[str, Relayout] | None = None,
) -> tuple[CopyPlan, CopyWriter]:
    """Plan to copy a tree, and make the writer that goes with the plan. Nothing is written.

    `relayouts` stand in for the layouts that the request would choose.
    """
    overhead.admit_source(original_of(source))
    format = copy_format(source, request.format, chosen=request.zarr_format is not None)
    relayouts = relayouts or _with_codecs(
        request, source, format, _relayouts(request, source, format), overhead
    )
    building_nbytes = overhead.admit_target(
        original_of(source), format, cloned=is_cloned(source, format)
    )
    writer = writer_for(
        source,
        request.target,
        format,
        relayouts,
        follow_links=request.source_options.follow_links,
        consolidated=request.preset is not None,
    )

    def count_stored(path: str) -> int:
        backing = writer.opener(path)(source)
        if isinstance(backing, FlatBacking):
            return backing.layout.grid.count
        return backing.stored_count()

    # Only now are all the libraries loaded that the copy needs, and so counted as held.
    local = _local_resources(request, overhead.held_nbytes + building_nbytes)
    # An xarray object may read through netCDF4, whose libhdf5 can be h5py's, but has another lock.
    may_overlap = not xarray_trees(request.sources if isinstance(request.sources, list) else [])
    planner = _Planner(source.location, local, cluster, count_stored, may_overlap)
    arrays = {
        path: planner.array(path, old, new, writer.blueprints.get(path))
        for path, (old, new) in writer.specs.items()
    }
    return CopyPlan(source.location, request.target, format, arrays, local, cluster), writer


def plan_schema(
    request: CopyRequest, schema: Schema, overhead: Overhead, cluster: Resources | None
) -> CopyPlan:
    """Plan to copy data that is only described. It is taken to be compressed, and all stored."""
    from chunkwright.formats.convert.specs import target_dtype

    format = request.format
    as_is, as_copied = Blueprints(_SCHEMA, format), Blueprints(request.target, format)
    relayouts = choose_layouts(schema, target_format=format, **_layout_options(request))
    local = _local_resources(request, overhead.held_nbytes)
    planner, arrays = _Planner(_SCHEMA, local, cluster, None), {}
    codec = Compression("zstd" if format.startswith("zarr") else "gzip")
    wanted = codec if isinstance(request.compression, Auto) else request.compression
    for each in survey_schema(schema):
        path, spec = each.path, each.spec
        old = ArraySpec.of(spec.shape, spec.dtype, spec.chunks, compression=codec)
        relayout = relayouts.get(path, Relayout(old.chunks))
        new = relaid(old, replace(relayout, compression=wanted))
        # Only values can tell what a record's fields become, so its bytes stand in for it.
        dtype = np.dtype(f"S{spec.dtype.itemsize}") if spec.dtype.names else spec.dtype
        dtype = target_dtype(dtype, format)
        ends = as_is(path, replace(old, dtype=dtype)), as_copied(path, replace(new, dtype=dtype))
        arrays[path] = planner.array(path, old, new, ends)
    return CopyPlan(_SCHEMA, request.target, format, arrays, local, cluster)


def _local_resources(request: CopyRequest, held_nbytes: int) -> Resources:
    memory_nbytes = request.memory_nbytes or held_nbytes + default_budget() // request.jobs
    threads = Workers(request.threads).threads
    return Resources(memory_nbytes, held_nbytes, threads, request.scratch_folder)


def _layout_options(request: CopyRequest) -> dict[str, Any]:
    options = {**request.shape_options, "arrays": request.arrays}
    if is_remote(request.target) and options.get("storage") is None and options.get("reads"):
        options["storage"] = "object"
    return options | {"compression": request.compression}


def _relayouts(request: CopyRequest, source: Tree, format: Format) -> Mapping[str, Relayout]:
    """The new chunks, shards and compression of each array that is to change."""
    follow_links, compression = request.source_options.follow_links, request.compression
    relayouts = choose_layouts(
        source, target_format=format, follow_links=follow_links, **_layout_options(request)
    )
    dictated = set() if request.shape_options.get("chunks") is None else set(relayouts)
    if compression != "keep" and not isinstance(compression, Auto):
        paths = select_paths(list(source.walk(follow_links=follow_links)), request.arrays)[0]
        for path in recompressible(source, paths, compression) if format == "hdf5" else paths:
            spec = source.spec(path)
            relayout = relayouts.get(path) or kept_layout(spec, format)
            relayouts[path] = _recompressed(spec, relayout, compression, format)
    if request.preset == "cmip7":
        from chunkwright.advice.cmip7 import packed_layouts

        if request.format != "netcdf4":
            raise OptionError(
                f"the preset cmip7 is for netCDF-4, and {request.target!r} is not that. End the "
                "target's name in .nc."
            )
        return packed_layouts(source, relayouts, dictated)
    return relayouts


def _with_codecs(
    request: CopyRequest,
    source: Tree,
    format: Format,
    relayouts: Mapping[str, Relayout],
    overhead: Overhead,
) -> Mapping[str, Relayout]:
    """Add the codecs that are chosen from the values."""
    if not (isinstance(request.compression, Auto) or format.startswith("zarr")):
        return relayouts
    from chunkwright.copying.codecs import with_chosen_codecs

    # On a cluster, the bound is that of each worker.
    bounded = request.memory_nbytes if request.executor is None else None
    room_nbytes = bounded - overhead.held_nbytes if bounded else math.inf
    return with_chosen_codecs(request, source, format, relayouts, room_nbytes)


def _recompressed(
    spec: ArraySpec, relayout: Relayout, compression: Compression | None, format: Format
) -> Relayout:
    """Add a compression to a relayout, and the chunks that it needs if there are none."""
    if relayout.chunks is None and compression is not None and spec.shape and all(spec.shape):
        chunks = default_chunks(spec.shape, max(spec.dtype.itemsize, 1), format=format)
        relayout = replace(relayout, chunks=chunks)
    return replace(relayout, compression=compression)


@dataclass
class _Planner:
    """Chooses where each array's values move, and by which strategy."""

    location: str
    local: Resources
    cluster: Resources | None
    count_stored: Callable[[str], int] | None
    may_overlap: bool = False
    _solved: dict[tuple[TransferProblem, Resources], _Solution] = field(default_factory=dict)
    _unchanged: dict[int, ArrayCopy] = field(default_factory=dict)
    """The plans of arrays that are copied whole, by the `id` of the spec that those alike share."""

    def array(self, path: str, old: ArraySpec, new: ArraySpec, ends: _Ends | None) -> ArrayCopy:
        if ends is not None or new is not old:
            return self._array(path, old, new, ends)
        if id(old) not in self._unchanged:
            self._unchanged[id(old)] = self._array(path, old, new, None)
        return self._unchanged[id(old)]

    def _array(self, path: str, old: ArraySpec, new: ArraySpec, ends: _Ends | None) -> ArrayCopy:
        cluster = self.cluster if ends and _suits_cluster(*ends) else None
        resources = cluster or self.local
        problem = _as_stored(old) if ends is None else self._problem(path, ends, resources)
        if ends and cluster:
            returned = not ends[1].concurrent_stores
            problem = replace(problem, indexed=False, workers=cluster.workers, returned=returned)
        elif ends and self.may_overlap and not problem.target.library:
            problem = replace(problem, may_overlap=True)
        # Files of very many arrays mostly repeat a few kinds.
        if (kind := (problem, resources)) not in self._solved:
            self._solved[kind] = problem, self._strategy(path, problem, resources)
        return ArrayCopy(old, new, *self._solved[kind], on_cluster=cluster is not None)

    def _problem(self, path: str, ends: _Ends, resources: Resources) -> TransferProblem:
        source, target = (end.layout for end in ends)
        sparse, count = fills_agree(source.fill, target.fill), source.grid.count
        spillable = resources.scratch is not None
        problem = problem_of("", *ends, count, sparse=sparse, spillable=spillable)
        problem = replace(problem, remote_scratch=is_remote(resources.scratch or ""))
        if self.count_stored is None:
            # A schema is planned as for a cluster's workers, which hold no list of chunks.
            return replace(problem, indexed=False)
        few = count <= _FEW_CHUNKS and source.nbytes <= _FEW_NBYTES
        if few or not sparse:
            return problem
        if problem.source.shard_chunks > _LARGE_SHARD_CHUNKS:
            # Counting reads the index of a shard, so that must fit.
            self._strategy(path, replace(problem, stored=0), resources)
        return replace(problem, stored=self.count_stored(path))

    def _strategy(self, path: str, problem: TransferProblem, resources: Resources) -> Strategy:
        label = repr(path) if self.count_stored is None else f"{path!r} in {self.location!r}"
        return resources.strategy(replace(problem, label=label))


def _suits_cluster(source: Blueprint, target: Blueprint) -> bool:
    """Whether workers can write the target themselves, or encode chunks for its one writer."""
    large = source.layout.nbytes >= _TASK_NBYTES and not source.layout.dtype.hasobject
    return large and (target.concurrent_stores or target.pipeline is not None)


def _as_stored(spec: ArraySpec) -> TransferProblem:
    """The problem of an array that its writer copies whole, with no chunk through the engine."""
    itemsize = item_nbytes(spec.dtype)
    end = Endpoint(spec.chunks or slab(spec.shape, _SLAB_NBYTES // itemsize), itemsize, math.inf)
    return TransferProblem("", spec.shape, end, end, stored=0, identical=True)
