"""Add new steps to an archive in place."""

import os
import shlex
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from chunkwright.copying.computing import share_with_xarray
from chunkwright.copying.overhead import Overhead
from chunkwright.copying.plan import Resources
from chunkwright.copying.rechunk import copy_request
from chunkwright.copying.request import CopyRequest
from chunkwright.engine.workers import Workers
from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.formats.updates import open_for_update, show_present_steps
from chunkwright.model.messages import listing, warn, warning_once
from chunkwright.model.spec import Relayout
from chunkwright.model.tree import Tree, join, split
from chunkwright.system.resources import default_budget
from chunkwright.updating.execution import execute
from chunkwright.updating.matching import (
    Contents,
    GrowingAxis,
    check_extensible,
    find_axes,
    without_chance_lengths,
)
from chunkwright.updating.planner import Planner, UpdatePlan
from chunkwright.updating.report import UpdateReport
from chunkwright.views.concat.steps import is_index
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import open_source, xarray_trees

if TYPE_CHECKING:
    from chunkwright.copying.cluster import Cluster

_Path = str | os.PathLike[str]


def update(
    archive: _Path,
    source: Any,
    *,
    dim: str | int = "time",
    overlap: str = "refuse",
    verify: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    memory: int | str | None = None,
    threads: int | None = None,
    scratch: _Path | None = None,
    executor: Any = None,
    progress: bool = False,
    **source_options: Any,
) -> UpdateReport:
    """Add the steps that an archive lacks, in its own time units and packing, as one commit.

    Steps that it has already are skipped if they are equal, so a second run changes nothing.
    New values are rounded as the archive is. `max_error=` or `keepbits=` starts that for an array.

    Args:
        archive: A netCDF-4 or HDF5 file, or a Zarr store in a folder or a bucket.
        source: The new data, in any form that `rechunk` takes, and with the same options.
        dim: The dimension that grows, or a coordinate along it.
        overlap: For steps that the archive has with other values: "refuse", "first" to keep the
            archive's, or "last" to replace them. "keep" adds every step, whatever its coordinate.
        verify: Read back what was written, and compare it, before the commit.
        dry_run: Make every check, and report the plan.
        resume: Changes nothing: every update first finishes or drops what a killed one left.

    The other arguments are those of `rechunk`.
    """
    request = update_request(
        archive,
        source,
        source_options | {"overlap": overlap},
        verify=verify,
        dry_run=dry_run,
        memory=memory,
        threads=threads,
        scratch=scratch,
        executor=executor,
        progress=progress,
    )
    return run(request, dim)


def update_request(
    archive: _Path, source: Any, options: Mapping[str, Any], **run_options: Any
) -> CopyRequest:
    """Parse the arguments of `update`, as those of a copy whose layout is settled."""
    SourceOptions.parse(options, "update")
    request = copy_request(
        source,
        archive,
        **dict.fromkeys(("arrays", "chunks", "shards", "zarr_format")),
        compression="keep",
        overwrite=True,
        resume=False,
        plan_options=options,
        **run_options,
    )
    if request.in_place:
        raise OptionError(f"{request.target!r} is given as the archive and as the new data.")
    return request


def run(request: CopyRequest, dim: str | int) -> UpdateReport:
    """Plan the update and, unless it is a dry run, execute the plan."""
    began, overhead = time.perf_counter(), Overhead(request)
    with ExitStack() as stack:
        stack.enter_context(warning_once())
        assert isinstance(request.sources, list)
        if (objects := xarray_trees(request.sources)) and not request.format.startswith("zarr"):
            # A file's name does not tell netCDF from plain HDF5, which store bytes differently.
            with closing(open_for_update(request.target, dry_run=True)) as archive:
                for each in objects:
                    each.target_format = archive.format
        request, overhead = share_with_xarray(request, overhead, stack)
        cluster = None
        if request.executor is not None:
            from chunkwright.copying.cluster import connect

            cluster = stack.enter_context(connect(request))
        report, relayouts = _attempt(request, dim, overhead, cluster)
        if request.dry_run:
            return report
        if relayouts:
            warn(f"{request.target!r} is copied once, to make {dim!r} unlimited")
            _rewrite(request, relayouts, overhead)
            report, still_fixed = _attempt(request, dim, overhead, cluster)
            if still_fixed:
                raise UnsupportedError(
                    f"cannot update {request.target!r}: a filter keeps one of "
                    f"{listing(map(repr, still_fixed))} from growing. Copy the file with "
                    "`chunkwright rechunk --compression gzip`, and update the copy."
                )
    seconds = time.perf_counter() - began
    return replace(report, rewritten=bool(relayouts), seconds=seconds, verified=request.verify)


def _attempt(
    request: CopyRequest, dim: str | int, overhead: Overhead, cluster: "Cluster | None"
) -> tuple[UpdateReport, dict[str, Relayout]]:
    """Update the archive if it can grow. If not, give the layouts that would let it."""
    options = request.source_options
    assert isinstance(request.sources, list)
    with closing(open_for_update(request.target, dry_run=request.dry_run)) as tree:
        archive = Contents(tree)
        axes = find_axes(archive, dim)
        for axis in axes:
            check_extensible(archive, axis)
        joining = _joining(options, archive, axes[0]) if len(request.sources) > 1 else options
        with open_source(request.sources, joining.exact) as source, source.watched() as unchanged:
            new = Contents(source.tree, follow_links=options.follow_links)
            axes = [without_chance_lengths(archive, new, axis) for axis in axes]
            held = overhead.held_nbytes
            limit, threads = request.memory_nbytes, Workers(request.threads).threads
            local = Resources(
                limit or held + default_budget(), held, threads, request.scratch_folder
            )
            workers = cluster.resources if cluster else None
            plan = Planner(tree, archive, new, options, local, workers).plan(axes)
            if plan.arrays and not (request.dry_run or plan.fixed):
                execute(request, plan, tree, source, cluster, unchanged)
            elif not request.dry_run:
                show_present_steps(tree)
            return _report(plan, source.tree.location, request.target, dim), _growable(tree, plan)


def _joining(options: SourceOptions, archive: Contents, axis: GrowingAxis) -> SourceOptions:
    """The options that join several sources along the axis."""
    if not options.joins:
        options = replace(options, concat=axis.dim)
    path = axis.coordinate
    if path and options.concat == axis.dim and not is_index(path, archive.specs[path]):
        # Another coordinate than the dimension's own tells the steps apart, once they are joined.
        return replace(options, overlap="keep")
    return options


def _growable(archive: Tree, plan: UpdatePlan) -> dict[str, Relayout]:
    """The layouts that make the plan's fixed axes unlimited."""
    relayouts = {}
    for path, axis in plan.fixed.items():
        spec = archive.spec(path)
        if archive.classic_model and (
            axis or any(dim.unlimited for dim in archive.dimensions("/").values())
        ):
            raise UnsupportedError(
                f"cannot update {archive.location!r}: {spec.dims[axis]!r} is fixed, and netCDF's "
                "classic model allows one unlimited dimension, which must come first. Keep the "
                f"archive as Zarr: chunkwright rechunk {shlex.quote(archive.location)} archive.zarr"
            )
        relayouts[path] = Relayout(spec.chunks, unlimited=(axis,))
        # A netCDF dimension that has no variable is a dataset too, in this group or one above.
        while (dim := spec.dims[axis]) and path != "/":
            if dim in archive.dimensions(path := split(path)[0]):
                relayouts.setdefault(join(path, dim), Relayout(None, unlimited=(0,)))
                break
    return relayouts


def _rewrite(request: CopyRequest, relayouts: Mapping[str, Relayout], overhead: Overhead) -> None:
    """Replace the archive with a copy that holds the same, and can grow."""
    from chunkwright.copying.execution import Execution
    from chunkwright.copying.planner import plan_copy

    plain = SourceOptions()
    request = replace(request, sources=[request.target], source_options=plain, executor=None)
    with open_source([request.target], plain) as source:
        plan, writer = plan_copy(request, source.tree, overhead, None, relayouts)
        Execution(request, plan, writer, source, None, changing="shape").run()


def _report(plan: UpdatePlan, source: str, archive: str, dim: str | int) -> UpdateReport:
    writes = [write for array in plan.arrays.values() for write in array.writes]
    peaks = [write.held_nbytes + write.strategy.memory_nbytes for write in writes]
    return UpdateReport(
        source,
        archive,
        dim,
        *plan.steps,
        arrays=tuple(array.report(path) for path, array in plan.arrays.items()),
        rewritten=bool(plan.fixed),
        memory_limit_nbytes=plan.local.memory_nbytes,
        memory_nbytes=max(peaks, default=plan.local.held_nbytes),
    )
