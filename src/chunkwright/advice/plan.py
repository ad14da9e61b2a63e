"""`plan` chooses chunks for a dataset, and a `Plan` holds them and the reasons for them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from chunkwright.advice import explanation
from chunkwright.advice.pytables import indexed_arrays, warn_of_kept_chunks
from chunkwright.advice.snippets import Origin, snippets
from chunkwright.advice.survey import Source, naming_links, open_surveyed, recompressed
from chunkwright.codecs.speeds import codec_speed
from chunkwright.errors import OptionError
from chunkwright.model.compression import Aim, Auto, parse_wanted
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.planning.costs import Calibration
from chunkwright.planning.grammar import Key
from chunkwright.planning.planner import ArrayPlan, Measurement, choose_chunks
from chunkwright.planning.request import PlanRequest, read_request
from chunkwright.planning.shards import parse_shards
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import is_remote
from chunkwright.views.options import SourceOptions

if TYPE_CHECKING:
    from chunkwright.advice.codec_table import CodecTable
    from chunkwright.advice.error_levels import ErrorLevels

_MOST_CODECS = 3


@dataclass(frozen=True, slots=True, repr=False)
class Plan:
    """What `chunkwright.plan` returns. Print it for the reasons; pass it to `rechunk` as `chunks`.

    `chunks` is a plain dict of chunk lengths by dimension, as xarray's `Dataset.chunk` takes it.
    An axis with no name goes by its number. Where arrays differ, it follows the largest.

    `arrays` gives the `chunks` and `shards` of each array by its path, largest first.
    An array that is not there keeps its layout.

    `method` is what chose the shape: "workload", "divisors", "iterative", "whole" (the data is
    smaller than the size asked for) or "default" (nothing was asked for).

    `codecs` has a table for each of the largest arrays, if they were asked for. `compression` has
    each array's codec, if that was left to "auto".

    `error_levels` has, for the largest arrays of floats, the size to expect at a few errors.
    """

    chunks: dict[Key, int]
    arrays: dict[str, ArrayPlan]
    method: str
    _request: PlanRequest
    _variables: tuple[Variable, ...]
    _origin: Origin | None = None
    _measurement: Measurement | None = None
    codecs: dict[str, "CodecTable"] = field(default_factory=dict)
    compression: dict[str, str] = field(default_factory=dict)
    error_levels: dict[str, "ErrorLevels"] = field(default_factory=dict)

    @property
    def shards(self) -> dict[Key, int] | None:
        """Shard lengths by dimension, if the largest array is to have shards."""
        lead = next(iter(self.arrays.values()), None)
        if lead is None or lead.shards is None:
            return None
        return dict(zip(lead._variable.keys, lead.shards, strict=True))

    def to_dict(self) -> dict[str, Any]:
        """All that the plan says, in the types of JSON."""
        request, shards = self._request, self.shards
        return {
            "chunks": {str(key): length for key, length in self.chunks.items()},
            "shards": shards and {str(key): length for key, length in shards.items()},
            "method": self.method,
            "format": request.format,
            "reader": request.reader,
            "storage": request.storage.name,
            "calibrated": any(
                each._workload.model.calibrated for each in self.arrays.values() if each._workload
            ),
            "size_range": None if self.method == "default" else list(request.sizes),
            "arrays": {name: each.to_dict() for name, each in self.arrays.items()},
            "measured": self._measurement.to_dict() if self._measurement else None,
            "codecs": {name: table.to_dict() for name, table in self.codecs.items()},
            "compression": self.compression,
            "error_levels": {name: each.to_dict() for name, each in self.error_levels.items()},
            "notes": self._notes(),
            "paste": self._snippets(),
        }

    def __repr__(self) -> str:
        return f"<Plan by {self.method}: {self.chunks}>"

    def __str__(self) -> str:
        return explanation.as_text(self._sections())

    def _repr_html_(self) -> str:
        return explanation.as_html(self._sections())

    def _sections(self) -> list[explanation.Section]:
        parts = explanation.sections(
            list(self.arrays.values()), self._measurement, self._notes(), self._snippets()
        )
        notes = [part.title for part in parts].index("Notes")
        parts[notes:notes] = [
            *(table.section() for table in self.codecs.values()),
            *(levels.section() for levels in self.error_levels.values()),
        ]
        return parts

    def _notes(self) -> list[str]:
        arrays, kept = list(self.arrays.values()), len(self._variables) - len(self.arrays)
        notes = explanation.notes(arrays, self.method, self._request, kept, self._measurement)
        if chosen := [f"{codec} for {name}" for name, codec in self.compression.items()]:
            notes.append(f"Chosen from the values: {listing(chosen)}.")
        return notes

    def _snippets(self) -> dict[str, str]:
        return snippets(list(self.arrays.values()), self._request.format, self._origin)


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
    reader: str = "stock",
    storage: str | None = None,
    format: str | None = None,
    compression: Any = "keep",
    shards: Any = None,
    calibrate: bool = False,
    measure: bool = False,
    codecs: bool = False,
    plot: str | os.PathLike[str] | None = None,
    **source_options: Any,
) -> Plan:
    """Choose chunks from how the data will be read, or from a size and a ratio.

        plan("era5.nc", reads=[{"time": -1}, {"lat": -1, "lon": -1}], weights=[3, 1])
        plan(dataset, size="100MB", ratio={"time": 10, "lat": 1, "lon": 1})

    A dimension is a name or an axis number, and -1 is its whole length.

    Args:
        source: A path, a `Group`, an array of any library, an xarray object or a `Schema`.
            Or any sources of `combine`, with its options, such as `concat=` and `sel=`.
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
        reader: Who will read: "stock" (h5py, netCDF4 or zarr-python, by format) or "chunkwright".
        storage: Where the data will lie: "local", "parallel" or "object".
        format: "hdf5", "netcdf4", "zarr2" or "zarr3", if the data is to leave its own format.
        compression: What the data will be compressed with, if that is to change.
        shards: For Zarr 3: a shape, a size, "auto" or "none". Small chunks get them by default.
        calibrate: Take the costs from that reader, this machine, the data and its server.
        measure: Time that reader on a sample of the data in the best few shapes.
        codecs: Try codecs on a sample, and give the size, the speeds and the readers of each.
        plot: Draw the trade-off between the reads, and any codecs, into this file.

    Raises:
        NoMatchingChunks: No shape has that size and ratio.
    """
    by_ratio = ratio is not None or default_ratio != -1
    options = SourceOptions.parse({"follow_links": follow_links, **source_options}, "plan")
    with open_surveyed(source, arrays, options, coordinates=by_ratio) as opened:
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
                "reader": reader,
            }
        )
        stored_as = tree.format if tree else None
        variables = recompressed(opened.variables, compression, stored_as, request.format)
        if tree is not None:
            indexed = indexed_arrays(tree, list(tree.walk(follow_links=follow_links)))
            warn_of_kept_chunks(each.path for each in variables if each.path in indexed)
            variables = [each for each in variables if each.path not in indexed]
        opened = replace(opened, variables=variables)
        with naming_links(tree, follow_links=follow_links):
            found = _chosen(opened, request)
        if calibrate or measure or codecs or plot is not None:
            found = _with_evidence(
                found, opened, calibrate=calibrate, measure=measure, codecs=codecs, plot=plot
            )
        if isinstance(wanted := parse_wanted(compression), Auto):
            found = _with_compression(found, opened, wanted.aim)
        # Unasked, a plan fetches no values from a server.
        if tree is not None and (codecs or options.accuracy or not remote):
            found = _with_error_levels(found, tree, options)
        # No other tool could be given a view to read.
        origin = Origin(tree.location, tree.format) if tree and not opened.is_view else None
        return replace(found, _origin=origin)


def _chosen(
    source: Source, request: PlanRequest, models: Mapping[str, Calibration] | None = None
) -> Plan:
    stored_as = source.tree.format if source.tree else None
    return Plan(
        *choose_chunks(
            source.variables,
            request,
            codec_speed,
            dims=source.dims,
            models=models,
            stored_as=stored_as,
        )
    )


def _with_evidence(
    plan: Plan,
    source: Source,
    *,
    calibrate: bool,
    measure: bool,
    codecs: bool,
    plot: str | os.PathLike[str] | None,
) -> Plan:
    """Calibrate, measure, try codecs or plot, with the largest arrays that can give evidence."""
    from chunkwright.advice.plot import check_picture, draw
    from chunkwright.advice.timing.calibration import calibration
    from chunkwright.advice.timing.measurement import measurement
    from chunkwright.advice.timing.sample import timeable

    request = plan._request
    is_read = any(array._workload for array in plan.arrays.values())
    if not is_read and (calibrate or measure or not codecs):
        raise OptionError(
            "there are no reads to calibrate, measure or plot. Name how an array will be read, "
            "such as --read time or reads=[{'time': -1}]."
        )
    if source.tree is None and source.read is None and (calibrate or measure):
        raise OptionError("a Schema has no values to calibrate or measure with. Plan from a file.")
    if plot is not None:
        check_picture(plot)
    if (calibrate or measure) and not any(timeable(plan.arrays.values(), source.tree)):
        warn("nothing was timed: no array that is read holds values of a fixed size.")
        calibrate = measure = False
    if calibrate:
        largest: dict[str, ArrayPlan] = {}
        for array in timeable(plan.arrays.values(), source.tree):
            largest.setdefault(array._variable.decoder, array)
        chosen = list(largest.items())[:_MOST_CODECS]
        models = {codec: calibration(source, array, request) for codec, array in chosen}
        plan = _chosen(source, request, models)
    if measure:
        array = next(timeable(plan.arrays.values(), source.tree))
        plan = replace(plan, _measurement=measurement(source, array, request))
    if codecs:
        from chunkwright.advice.codec_table import codec_tables

        plan = replace(plan, codecs=codec_tables(source, _new_chunks(plan), request.format))
    if plot is not None:
        if not (is_read or plan.codecs):
            raise OptionError("there is nothing to plot: no codec was tried, and no read is named.")
        read = next((each for each in plan.arrays.values() if each._workload), None)
        draw(read, request.sizes, plot, next(iter(plan.codecs.values()), None))
    return plan


def _with_compression(plan: Plan, source: Source, aim: Aim) -> Plan:
    from chunkwright.advice.codec_table import chosen_codecs

    chosen = chosen_codecs(source, _new_chunks(plan), plan._request.format, aim)
    names = {each.path: each.name for each in source.variables}
    return replace(plan, compression={names[path]: str(codec) for path, codec in chosen.items()})


def _with_error_levels(plan: Plan, tree: Tree, options: SourceOptions) -> Plan:
    from chunkwright.advice.error_levels import error_levels

    arrays, names = plan.arrays.values(), {each.path: each.name for each in plan._variables}
    found = error_levels(tree, arrays, _new_chunks(plan), plan._request.format, options)
    return replace(plan, error_levels={names[each.path]: each for each in found})


def _new_chunks(plan: Plan) -> dict[str, Shape]:
    """By path. If no shape was asked for, arrays keep the chunks that they have, as in a copy."""
    return {
        each._variable.path: each.chunks
        for each in plan.arrays.values()
        if plan.method != "default" or each._variable.spec.chunks is None
    }
