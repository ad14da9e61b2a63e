"""`chunkwright.plan`: choose chunks for a file, an array, an xarray object or a schema."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from chunkwright.advice.calibrate import calibration
from chunkwright.advice.measure import measurement
from chunkwright.advice.plan import Plan
from chunkwright.advice.plot import check_picture, draw
from chunkwright.advice.pytables import indexed_arrays, warn_of_kept_chunks
from chunkwright.advice.samples import can_sample
from chunkwright.advice.snippets import Origin
from chunkwright.advice.sources import Source, open_source
from chunkwright.advice.survey import naming_links, recompressed
from chunkwright.codecs.speeds import codec_speed
from chunkwright.errors import OptionError
from chunkwright.model.messages import warn
from chunkwright.planning.planner import choose_chunks
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.request import read_request
from chunkwright.planning.shards import parse_shards
from chunkwright.storage.locations import is_remote

_MOST_CODECS = 3


def plan(
    source: Any,
    *,
    reads: Sequence[Any] | Mapping[Any, int] | str | None = None,
    weights: Sequence[float] | None = None,
    appends: Sequence[Any] | Mapping[Any, int] | str | None = None,
    size: int | float | str | tuple[int | str, int | str] | None = None,
    ratio: Mapping[Any, int] | str | None = None,
    tolerance: float | str = 0.2,
    method: str = "auto",
    default_ratio: int = -1,
    allow_extra_dims: bool = False,
    arrays: Sequence[str] | None = None,
    follow_links: bool = False,
    storage: str | None = None,
    format: str | None = None,
    compression: Any = "keep",
    shards: Any = None,
    calibrate: bool = False,
    measure: bool = False,
    plot: str | os.PathLike[str] | None = None,
) -> Plan:
    """Choose chunks from how the data will be read, or from a size and a ratio.

        plan("era5.nc", reads=[{"time": -1}, {"lat": -1, "lon": -1}], weights=[3, 1])
        plan(dataset, size="100MB", ratio={"time": 10, "lat": 1, "lon": 1})

    A dimension is a name or an axis number, and -1 is its whole length.

    Args:
        source: A path, a `Group`, an array of any library, an xarray object or a `Schema`.
        reads: Boxes that will be read, each one cell long in the dimensions that it leaves out.
        weights: How often each read happens, and then each append, against the others.
        appends: Such as `{"time": 1}`: whole records will be added, so many at a time.
        size: Of a chunk before compression. For reads, it may be a pair: the least and the most.
        ratio: The relative number of chunks along each dimension; -1 keeps one whole.
        tolerance: How far a chunk may be from `size`, as a share of it.
        method: For a ratio: "divisors", "iterative", or "auto" to try them in that order.
        default_ratio: For the dimensions that `ratio` leaves out.
        allow_extra_dims: Ignore dimensions in `ratio` that the data lacks.
        arrays: Plan only for these arrays, or for those in these groups.
        follow_links: Plan for virtual arrays too, and for those in linked files.
        storage: Where the data will lie: "local", "parallel" or "object".
        format: "hdf5", "netcdf4", "zarr2" or "zarr3", if the data is to leave its own format.
        compression: What the data will be compressed with, if that is to change.
        shards: For Zarr 3: a shape, a size, "auto" or "none". Small chunks get them by default.
        calibrate: Take the costs from this machine and the data's own chunks.
        measure: Time the workload on a sample of the data in the best few shapes.
        plot: Draw the trade-off between the reads into this file.

    Raises:
        NoMatchingChunks: No shape has that size and ratio.
    """
    by_ratio = ratio is not None or default_ratio != -1
    with open_source(source, arrays, coordinates=by_ratio, follow_links=follow_links) as opened:
        tree = opened.tree
        remote = tree is not None and is_remote(tree.location)
        sharded = parse_shards(shards) not in (None, "none")
        request = read_request(
            {
                "reads": reads,
                "weights": weights,
                "appends": appends,
                "size": size,
                "ratio": ratio,
                "tolerance": tolerance,
                "method": method,
                "default_ratio": default_ratio,
                "allow_extra_dims": allow_extra_dims,
                "storage": storage or ("object" if remote else None),
                "format": format or ("zarr3" if sharded else tree and tree.format),
                "shards": shards,
            }
        )
        variables = recompressed(opened.variables, compression)
        if tree is not None:
            indexed = indexed_arrays(tree, list(tree.walk(follow_links=follow_links)))
            warn_of_kept_chunks(each.path for each in variables if each.path in indexed)
            variables = [each for each in variables if each.path not in indexed]
        opened = replace(opened, variables=variables)
        with naming_links(tree, follow_links=follow_links):
            found = Plan(*choose_chunks(variables, request, codec_speed, dims=opened.dims))
        if calibrate or measure or plot is not None:
            found = with_evidence(found, opened, calibrate=calibrate, measure=measure, plot=plot)
        return replace(found, _origin=Origin(tree.location, tree.format) if tree else None)


def with_evidence(
    plan: Plan,
    source: Source,
    *,
    calibrate: bool,
    measure: bool,
    plot: str | os.PathLike[str] | None,
) -> Plan:
    """Each kind of evidence is about the largest array that can give it."""
    request = plan._request
    if not any(array._workload for array in plan.arrays.values()):
        raise OptionError(
            "there are no reads to calibrate, measure or plot. Name how an array will be read, "
            "such as --read time or reads=[{'time': -1}]."
        )
    if source.read is None and (calibrate or measure):
        raise OptionError("a Schema has no values to calibrate or measure with. Plan from a file.")
    if plot is not None:
        check_picture(plot)
    if (calibrate or measure) and not _sampled(plan, source):
        warn("nothing was timed: no array that is read holds values of a fixed size.")
        calibrate = measure = False
    if calibrate:
        largest: dict[str, ArrayPlan] = {}
        for array in _sampled(plan, source):
            largest.setdefault(array._variable.spec.codec, array)
        chosen = list(largest.items())[:_MOST_CODECS]
        models = {codec: calibration(source, array, request) for codec, array in chosen}
        plan = Plan(
            *choose_chunks(source.variables, request, codec_speed, dims=source.dims, models=models)
        )
    if measure:
        plan = replace(plan, _measurement=measurement(source, _sampled(plan, source)[0], request))
    if plot is not None:
        draw(next(each for each in plan.arrays.values() if each._workload), request.sizes, plot)
    return plan


def _sampled(plan: Plan, source: Source) -> list[ArrayPlan]:
    tree = source.tree
    return [
        each
        for each in plan.arrays.values()
        if each._workload and can_sample(each._variable)
        if tree is None or tree.describe(each._variable.path).route != "unreadable"
    ]
