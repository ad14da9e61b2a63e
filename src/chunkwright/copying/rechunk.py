"""Copy a file into new chunks, compression or format."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from chunkwright.copying.execution import Execution
from chunkwright.copying.overhead import Overhead
from chunkwright.copying.planner import plan_copy, plan_schema
from chunkwright.copying.report import RechunkReport
from chunkwright.copying.request import CopyRequest
from chunkwright.copying.target import require_as_found, require_unread
from chunkwright.model.compression import parse_compression
from chunkwright.model.messages import warning_once
from chunkwright.model.schema import Schema
from chunkwright.model.units import parse_size
from chunkwright.storage.locations import is_remote, location_of
from chunkwright.storage.stamps import Stamps
from chunkwright.views.options import SourceOptions
from chunkwright.views.sources import find_sources, open_source

_Path = str | os.PathLike[str]


def rechunk(
    source: _Path | Iterable[_Path] | Schema,
    target: _Path,
    *,
    chunks: Any = None,
    shards: Any = None,
    arrays: str | Sequence[str] | None = None,
    compression: str | int | None = "keep",
    concat: str | int | None = None,
    zarr_format: int | None = None,
    follow_links: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    memory: int | str | None = None,
    threads: int | None = None,
    scratch: _Path | None = None,
    executor: Any = None,
    progress: bool = False,
    **plan_options: Any,
) -> RechunkReport:
    """Write a faithful copy in another layout. It appears whole or not at all.

    Args:
        source: A path, a URL, a pattern or a handle, or several; for a dry run, also a Schema.
            The options of `combine`, such as `variables=` and `sel=`, say what to take from it.
        target: Its suffix chooses the format: .zarr and s3:// are Zarr, .nc is netCDF-4.
        chunks: Lengths by dimension, a tuple for arrays of that rank, or a Plan. Or give any of
            `plan`'s arguments, such as `reads=`. With neither, chunks are kept.
        shards: For Zarr format 3: the same forms as `chunks`, a size, "auto" or "none".
        arrays: Change only these arrays, or those in these groups. The rest are copied as they are.
        compression: Such as "gzip:4", "zstd" or None.
        concat: The dimension along which to join the sources.
        follow_links: Copy in the data behind external links and virtual arrays.
        overwrite: Replace the target if it exists. It may be the source.
        verify: Compare the copy with the source before it is published.
        dry_run: Only work out and report the plan.
        resume: Go on with a killed rechunk to Zarr, and keep the work if this one fails too.
        memory: The most that the call may add to the process; on a cluster, to each worker.
        scratch: A folder for the scratch file of two passes. The default is the target's.
        executor: A Dask distributed client, or its scheduler's address.
        progress: Show a progress bar on standard error if the work is long.
    """
    return run(copy_request(**locals()))


def run(request: CopyRequest) -> RechunkReport:
    """Open the sources, plan the copy and, unless it is a dry run, execute the plan."""
    began, overhead = time.perf_counter(), Overhead(request)
    with ExitStack() as stack:
        stack.enter_context(warning_once())
        found = Stamps()
        if not (request.dry_run or request.in_place or is_remote(request.target)):
            found.add([request.target])  # Planning may take long, and until then nothing guards it.
        cluster = workers = None
        if request.executor is not None:
            from chunkwright.copying.cluster import connect

            cluster = stack.enter_context(connect(request))
            workers = cluster.resources
        if isinstance(request.sources, Schema):
            return plan_schema(request, request.sources, overhead, workers).report()

        source = stack.enter_context(
            open_source(request.sources, request.source_options, target_format=request.format)
        )
        if not request.dry_run:
            require_unread(request.target, source.inputs, in_place=request.in_place)
        plan, writer = plan_copy(request, source.tree, overhead, workers)
        if request.dry_run:
            return plan.report()
        require_as_found(found)
        Execution(request, plan, writer, source, cluster).run()
    return replace(plan.report(), seconds=time.perf_counter() - began, verified=request.verify)


def copy_request(
    source: Any,
    target: _Path,
    *,
    arrays: str | Sequence[str] | None,
    compression: str | int | None,
    memory: int | str | None,
    scratch: _Path | None,
    chunks: Any,
    shards: Any,
    plan_options: Mapping[str, Any],
    **as_given: Any,
) -> CopyRequest:
    """Parse the arguments of `rechunk`."""
    plan_options = dict(plan_options)
    options = SourceOptions.take(plan_options, as_given)
    return CopyRequest(
        source if isinstance(source, Schema) else find_sources(source, options),
        options,
        location_of(target),
        {"chunks": chunks, "shards": shards, **plan_options},
        arrays=[arrays] if isinstance(arrays, str) else arrays,
        compression="keep" if compression == "keep" else parse_compression(compression),
        memory_nbytes=None if memory is None else parse_size(memory, option="memory"),
        scratch=None if scratch is None else location_of(scratch),
        **as_given,
    )
