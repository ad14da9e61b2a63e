"""Copy a file into new chunks, compression or format."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from chunkwright.copying.computing import begin_last_pass, share_with_xarray
from chunkwright.copying.execution import Execution
from chunkwright.copying.overhead import Overhead
from chunkwright.copying.planner import plan_copy, plan_schema
from chunkwright.copying.report import RechunkReport
from chunkwright.copying.request import CopyRequest
from chunkwright.copying.target import require_as_found, require_unread
from chunkwright.errors import OptionError
from chunkwright.model.amending import Amended
from chunkwright.model.compression import parse_wanted
from chunkwright.model.messages import suggestion, warn, warning_once
from chunkwright.model.schema import Schema
from chunkwright.model.tree import join
from chunkwright.model.units import parse_size
from chunkwright.planning.request import read_request
from chunkwright.storage.locations import is_remote, location_of
from chunkwright.storage.stamps import Stamps
from chunkwright.views.options import LIMITS, SourceOptions
from chunkwright.views.sources import find_sources, is_xarray, open_source

if TYPE_CHECKING:
    from chunkwright.copying.batch.report import BatchReport

_Path = str | os.PathLike[str]
_PRESETS = ("cmip7",)


@overload
def rechunk(source: Any, target: _Path, **options: Any) -> RechunkReport: ...
@overload
def rechunk(source: Any, *, into: _Path, **options: Any) -> "BatchReport": ...
def rechunk(
    source: Any,
    target: _Path | None = None,
    *,
    into: _Path | None = None,
    suffix: str | None = None,
    chunks: Any = None,
    shards: Any = None,
    arrays: str | Sequence[str] | None = None,
    compression: str | int | None = "keep",
    max_error: Any = None,
    keepbits: Any = None,
    preset: str | None = None,
    encoding: Mapping[Any, Any] | None = None,
    unlimited_dims: Any = None,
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
) -> "RechunkReport | BatchReport":
    """Write a faithful copy in another layout. It appears whole or not at all.

    Args:
        source: A path, a URL, a pattern, a handle or an xarray object, or several; for a dry run,
            also a Schema.
            The options of `combine`, such as `variables=` and `sel=`, say what to take from it.
        target: A path, a bucket's URL or a zarr-python store. The suffix chooses the format: .zarr
            is Zarr, and .nc is netCDF-4.
        into: In place of a target: a folder in which each source gets a copy of its own. A file
            that fails stops no other, and makes the report false.
        suffix: With `into`, the copies' suffix and so their format. The default is each source's.
        chunks: Lengths by dimension, a tuple for arrays of that rank, or a Plan. Or give any of
            `plan`'s arguments, such as `reads=`. With neither, chunks are kept.
        shards: For Zarr format 3: the same forms as `chunks`, a size, "auto" or "none".
        arrays: Change only these arrays, or those in these groups. The rest are copied as they are.
        compression: Such as "gzip:4", "zstd" or None. "auto", "auto:small" and "auto:fast" choose
            from the values. By default it is kept, or is "auto" from another format to Zarr.
        max_error: Round floats by at most this: a number in their own units, a share such as "1%",
            or a dict of those by variable. Coordinates and missing values are never rounded.
        keepbits: Round floats to so many bits of their mantissa, or a dict of that by variable.
        preset: "cmip7" packs a netCDF-4 copy by the rules of CMIP7.
        encoding, unlimited_dims: For an xarray object, as in `to_netcdf` and `to_zarr`.
        concat: The dimension along which to join the sources.
        follow_links: Copy in the data behind external links and virtual arrays.
        overwrite: Replace the target if it exists. It may be the source.
        verify: Compare the copy with the source before it is published.
        dry_run: Only work out and report the plan.
        resume: Go on with a killed rechunk to Zarr, and keep the work if this one fails too.
            With `into`, skip the files that are done.
        memory: The most that the call may add to the process; on a cluster, to each worker.
        scratch: A folder or a bucket's URL for two passes. The default is the target's folder.
        executor: A Dask distributed client, or its scheduler's address.
        progress: Show a progress bar in a terminal or a notebook, if the work is long.
    """
    arguments = dict(locals())
    for own in ("target", "into", "suffix", "encoding", "unlimited_dims"):
        del arguments[own]
    if encoding is not None or unlimited_dims is not None:
        if not is_xarray(source):
            raise OptionError(
                "encoding= and unlimited_dims= are for one xarray object. For other sources, give "
                "chunks= and compression=."
            )
        from chunkwright.views.xarray.tree import with_encoding

        arguments["source"] = with_encoding(source, encoding, unlimited_dims)
    if (target is None) == (into is None) or (suffix is not None and into is None):
        raise OptionError(
            "give either a target, or into= (and suffix= if need be) to copy each source by itself."
        )
    if into is None:
        return copy_one(target=target, **arguments)
    failures: list[str] = []
    report = copy_each(into=into, suffix=suffix, on_failure=failures.append, **arguments)
    if failures:
        warn(f"{len(failures):,} of {len(report.files):,} files failed. The first is {failures[0]}")
    return report


def copy_one(source: Any, target: Any, **arguments: Any) -> RechunkReport:
    """Run a rechunk to a target, given all the arguments of `copy_request`."""
    return run(copy_request(source, target, **arguments))


def copy_each(
    source: Any,
    into: _Path,
    suffix: str | None,
    on_failure: Callable[[str], None],
    **arguments: Any,
) -> "BatchReport":
    """Run a rechunk for each source. `on_failure` is told of each that fails, as it does."""
    from chunkwright.copying.batch.mirror import mirrored
    from chunkwright.copying.batch.run import Batch

    options = SourceOptions.take(dict(arguments["plan_options"]), dict(arguments))
    if options.joins:
        raise OptionError(
            "into (--into) copies each source by itself, and concat and stack make one copy of "
            "all. Leave out one or the other."
        )
    folder = location_of(into, options.storage_options)
    pairs = mirrored(source, folder, suffix, options, overwrite=arguments["overwrite"])
    if options.accuracy is not None:
        given = arguments["plan_options"] | {"accuracy": replace(options.accuracy, lenient=True)}
        arguments["plan_options"] = given
        for keywords in arguments, given:
            keywords.update(dict.fromkeys(LIMITS))
    # What is wrong with the options is refused once, and not for every file. Zarr takes them all.
    rehearsal: dict[str, Any] = arguments | {"dry_run": True}
    common = copy_request(pairs[0].source, "any.zarr", **rehearsal)
    shapes = {name: value for name, value in common.shape_options.items() if name != "chunks"}
    read_request({**shapes, "format": common.format})
    copy, dry_run = partial(copy_one, **arguments), arguments["dry_run"]
    report = Batch(pairs, folder, common, copy, dry_run=dry_run, on_failure=on_failure).run()
    if options.accuracy is not None:
        from chunkwright.copying.rounding import warn_of_idle_limits

        warn_of_idle_limits(options.accuracy, report.files)
    return report


def run(request: CopyRequest) -> RechunkReport:
    """Open the sources, plan the copy and, unless it is a dry run, execute the plan."""
    began, overhead = time.perf_counter(), Overhead(request)
    with ExitStack() as stack:
        stack.enter_context(warning_once())
        request, overhead = share_with_xarray(request, overhead, stack)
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
        if rounds := isinstance(source.tree, Amended):
            from chunkwright.copying import rounding

            rounding.warn_of_rounding(request, source.tree, plan)
        errors = None
        if not request.dry_run:
            require_as_found(found)
            if not request.verify:
                begin_last_pass(request)
            execution = Execution(request, plan, writer, source, cluster)
            execution.run()
            errors = execution.errors
    report = rounding.with_errors(plan.report(), source.tree, errors) if rounds else plan.report()
    if request.dry_run:
        return report
    return replace(report, seconds=time.perf_counter() - began, verified=request.verify)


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
    preset: str | None = None,
    **as_given: Any,
) -> CopyRequest:
    """Parse the arguments of `rechunk`."""
    plan_options = dict(plan_options)
    options = SourceOptions.take(plan_options, as_given)
    arrays = [arrays] if isinstance(arrays, str) else arrays
    if options.accuracy is not None and isinstance(source, Schema):
        raise OptionError("a Schema has no values to round. Give the file.")
    if options.accuracy is not None and arrays is not None:
        within = tuple(join("/", str(name)) for name in arrays)
        options = replace(options, accuracy=replace(options.accuracy, within=within))
    return CopyRequest(
        source if isinstance(source, Schema) else find_sources(source, options),
        options,
        location_of(target, options.storage_options),
        {"chunks": chunks, "shards": shards, **plan_options},
        arrays=arrays,
        compression=parse_wanted(compression),
        memory_nbytes=None if memory is None else parse_size(memory, option="memory"),
        scratch=None if scratch is None else location_of(scratch, options.storage_options),
        preset=None if preset is None else _parse_preset(preset),
        **as_given,
    )


def _parse_preset(given: object) -> str:
    if (name := str(given).strip().casefold()) not in _PRESETS:
        raise OptionError(f"there is no preset {given!r}. {suggestion(name, _PRESETS, 'presets')}")
    return name
