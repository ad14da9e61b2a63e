"""Plan the chunks of many arrays, or of one, by whichever method a request calls for."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import CodecSpeed
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Grid
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.types import Shape
from chunkwright.planning.costs import Calibration, CostModel, Estimate, Query, Workload
from chunkwright.planning.explicit import default_for, index_chunks
from chunkwright.planning.grammar import Key, Pattern
from chunkwright.planning.ratio import ratio_chunks
from chunkwright.planning.readers import preset_model
from chunkwright.planning.request import PlanRequest, read_request
from chunkwright.planning.search import Preferred, best_chunks
from chunkwright.planning.shards import choose_shards
from chunkwright.planning.stock_layout import Option, best_layout
from chunkwright.planning.variable import Variable

_GROWN = 1024
"""How long a dimension is taken to become, when its present length says nothing."""

_MOST_BOUNDS = 4
"""The ends of an interval, or the corners of a cell."""


class Trial(NamedTuple):
    """One chunk shape, tried on a sample of the data. Times are for each query in turn."""

    chunks: Shape | None
    """As it would be for the whole array; it is cut to fit the sample. None is contiguous."""
    role: str
    """One of "proposed", "present" and "runner-up"."""
    predicted_seconds: tuple[float, ...]
    measured_seconds: tuple[float, ...]
    stored_nbytes: int
    shards: Shape | None = None
    """Those in which the sample was written."""


class Measurement(NamedTuple):
    """The timings of a few chunk shapes on a sample of one array."""

    array: str
    sample: Workload
    """The workload as it was cut down to fit the sample."""
    trials: tuple[Trial, ...]
    server: str | None = None
    """The host whose answers are part of the times."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "array": self.array,
            "library": self.sample.model.library,
            "server": self.server,
            "sample_shape": list(self.sample.shape),
            "queries": [query.label for query in self.sample.queries],
            "trials": [
                {
                    "chunks": list(trial.chunks) if trial.chunks else None,
                    "shards": list(trial.shards) if trial.shards else None,
                    "role": trial.role,
                    "predicted_seconds": list(trial.predicted_seconds),
                    "measured_seconds": list(trial.measured_seconds),
                    "mean_seconds": self.sample.mean(trial.measured_seconds),
                    "stored_nbytes": trial.stored_nbytes,
                }
                for trial in self.trials
            ],
        }


@frozen
class ArrayPlan:
    """The `chunks` and `shards` proposed for one array, each with a length for every axis."""

    chunks: Shape
    shards: Shape | None
    _variable: Variable = field(repr=False)
    _workload: Workload | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        variable = self._variable
        spec = variable.spec
        return {
            "shape": list(spec.shape),
            "dims": list(spec.dims),
            "dtype": str(spec.dtype),
            "codec": variable.codec,
            "present": _layout(variable, spec.chunks, spec.shards) if variable.has_layout else None,
            "proposed": _layout(variable, self.chunks, self.shards),
            "workload": [
                {"query": query.label, "extents": list(query.extents), "weight": query.weight}
                | {"present": None, **{side: each._asdict() for side, each in estimates.items()}}
                for query, estimates in self._costs()
            ],
        }

    def _costs(self) -> Iterator[tuple[Query, dict[str, Estimate]]]:
        """What each query costs in the "present" layout, if there is one, and the "proposed"."""
        if (workload := self._workload) is None:
            return
        for query in workload.queries:
            costs = {}
            if self._variable.has_layout:
                costs["present"] = workload.as_stored.estimate(query, self._variable.spec.chunks)
            yield query, costs | {"proposed": workload.estimate(query, self.chunks)}


def _layout(variable: Variable, chunks: Shape | None, shards: Shape | None) -> dict[str, Any]:
    return {
        "chunks": list(chunks) if chunks else None,
        "chunk_nbytes": variable.nbytes_of(chunks) if chunks else None,
        "chunk_count": Grid(variable.spec.shape, chunks).count if chunks else None,
        "shards": list(shards) if shards else None,
        "shard_nbytes": variable.nbytes_of(shards) if shards else None,
        "shard_count": Grid(variable.spec.shape, shards).count if shards else None,
    }


def workload_of(
    variable: Variable, request: PlanRequest, model: CostModel, lead: Variable
) -> Workload | None:
    """The queries that concern `variable`, or None. `lead` is the largest array that has any.

    With a size but no reads, the workload is a line along each axis, which favours none.
    """
    shape = _planned_shape(variable, request)
    if request.reads or request.appends:
        bounds = _bounds(variable, lead)
        queries = []
        for lengths, weight in request.reads:
            if (named := lengths.on(variable)) or not lengths.items:
                queries.append(_read(variable, shape, bounds | named, weight))
        queries += [query for each in request.appends if (query := _append(each, variable, shape))]
    else:
        queries = [_read(variable, shape, {axis: -1}, 1.0) for axis in range(len(shape))]
    if not any(query.weight for query in queries):
        return None
    return Workload(shape, variable.itemsize, tuple(queries), model)


def _planned_shape(variable: Variable, request: PlanRequest) -> Shape:
    """The shape to plan for.

    An unlimited axis that is empty, or is appended to, grows until it can fill any chunk.
    """
    appended = {axis for pattern in request.appends for axis in pattern.lengths.on(variable)}
    shape = list(variable.spec.whole)
    for axis in sorted(variable.spec.unlimited):
        if axis in appended or variable.spec.shape[axis] == 0:
            record_nbytes = math.prod(shape) // shape[axis] * variable.itemsize
            shape[axis] = max(shape[axis], _GROWN, request.sizes.high // record_nbytes)
    return tuple(shape)


def _bounds(variable: Variable, lead: Variable) -> dict[int, int]:
    """The axis of cell bounds, which are read together: a short last one that `lead` lacks."""
    last, dim = len(variable.spec.shape) - 1, variable.spec.dims[-1]
    own = dim is not None and dim not in lead.spec.dims
    return {last: -1} if own and last and variable.spec.shape[last] <= _MOST_BOUNDS else {}


def _read(variable: Variable, shape: Shape, named: dict[int, int], weight: float) -> Query:
    extents = tuple(
        n if named.get(a) == -1 else min(named.get(a, 1), n) for a, n in enumerate(shape)
    )
    whole = [_spoken(variable, axis) for axis in sorted(named) if named[axis] == -1]
    words = [f"all of {', '.join(whole)}"] if whole else []
    words += [f"{n} of {_spoken(variable, axis)}" for axis, n in sorted(named.items()) if n != -1]
    return Query(extents, weight, label=f"read {', '.join(words) or 'one value'}")


def _spoken(variable: Variable, axis: int) -> str:
    return f"axis {axis}" if variable.spec.dims[axis] is None else str(variable.spec.dims[axis])


def _append(pattern: Pattern, variable: Variable, shape: Shape) -> Query | None:
    for axis, steps in pattern.lengths.on(variable).items():
        extents = (*shape[:axis], min(steps, shape[axis]), *shape[axis + 1 :])
        return Query(extents, pattern.weight, axis, f"append {steps} to {_spoken(variable, axis)}")
    return None


class ChunkChoice(NamedTuple):
    """What the planner decides. `Plan` documents the fields, and explains them to users."""

    chunks: dict[Key, int]
    arrays: dict[str, ArrayPlan]
    method: str
    request: PlanRequest
    variables: tuple[Variable, ...]


def plan_array(spec: ArraySpec, speed: CodecSpeed, **options: Any) -> Shape:
    """The chunks for one new array. `options` are those of `plan`, with axis numbers."""
    request = read_request({"format": "hdf5", **options})
    plan = choose_chunks([Variable("/array", spec)], request, lambda _: speed)
    return plan.arrays["array"].chunks if spec.shape else ()


def choose_chunks(
    variables: Sequence[Variable],
    request: PlanRequest,
    speed_of: Callable[[str], CodecSpeed],
    *,
    dims: Mapping[str, int] | None = None,
    models: Mapping[str, Calibration] | None = None,
    stored_as: Format | None = None,
) -> ChunkChoice:
    """Choose the chunks and shards of each variable, by the method that `request` calls for.

    `dims` gives the order of the dimensions, and any that no array has. `models` are calibrated
    ones, by decoder. Other codecs cost what `speed_of` says of their name. `stored_as` is the
    format that the arrays are in now, whose library reads their present chunks.
    """
    variables = [each for each in variables if each.spec.shape]
    planner = _ChunkPlanner(variables, request, models or {})
    dims = dims or {}
    if not planner.variables:
        method = "default"
    elif request.ratio is not None:
        method = planner.by_ratio(dims)
    elif request.asks_for_chunks:
        method = planner.by_workload(speed_of, stored_as)
    else:
        method = planner.by_default()
    planner.gather_indexes()
    lengths = _unplanned(planner.variables, dims) | planner.lengths
    letters = _letters(planner.variables)
    lengths = {key: length for key, length in lengths.items() if key not in letters}
    return ChunkChoice(lengths, planner.arrays, method, request, tuple(planner.variables))


def _unplanned(variables: Sequence[Variable], dims: Mapping[str, int]) -> dict[Key, int]:
    """Lengths for dimensions that no plan concerns: each stays as its largest array has it."""
    lengths: dict[Key, int] = {name: max(length, 1) for name, length in dims.items()}
    lengths |= {dim: 1 for each in variables for dim in each.spec.dims if dim is not None}
    for variable in sorted(variables, key=lambda each: (not each.index, each.nbytes)):
        spec = variable.spec
        kept = spec.whole if variable.index else spec.chunks or spec.whole
        lengths |= {d: n for d, n in zip(spec.dims, kept, strict=True) if d is not None}
    return lengths


def _letters(variables: Sequence[Variable]) -> set[str | None]:
    """The dimensions that only spell out netCDF's strings, and that xarray therefore hides."""
    letters, others = set[str | None](), set[str | None]()
    for each in variables:
        *leading, last = each.spec.dims
        others.update(leading)
        (letters if each.stored and each.spec.dtype == "S1" else others).add(last)
    return letters - others


def _data(variables: Sequence[Variable]) -> list[Variable]:
    """All but the indexes, in the order of planning: largest first, and coordinates last."""
    data = (each for each in variables if not each.index)
    return sorted(data, key=lambda each: (each.coordinate, -each.nbytes))


class _ChunkPlanner:
    def __init__(
        self, variables: list[Variable], request: PlanRequest, models: Mapping[str, Calibration]
    ) -> None:
        self.variables = variables
        self.arrays: dict[str, ArrayPlan] = {}
        self.lengths: dict[Key, int] = {}
        """By dimension. The largest array that has a dimension decides."""
        self._request = request
        self._models = models

    def by_default(self) -> str:
        for variable in _data(self.variables):
            self._add(variable, default_for(variable, self._request.format))
        return "default"

    def by_workload(self, speed_of: Callable[[str], CodecSpeed], stored_as: Format | None) -> str:
        request = self._request
        for pattern in (*request.reads, *request.appends):
            pattern.lengths.check(self.variables)
        found: dict[Hashable, Option] = {}
        for variable in _data(self.variables):
            model, present = self._models_of(variable, speed_of, stored_as)
            lead = next((each._variable for each in self.arrays.values()), variable)
            workload = workload_of(variable, request, model, lead)
            if workload and not self._flat_suits(variable, lead, workload):
                workload = replace(
                    workload, present_model=present, present_shards=variable.spec.shards
                )
                preferred = self._preferred(variable, workload.shape)
                # Shards that were asked for by name differ between arrays that are otherwise alike.
                key = (workload, preferred, variable.keys, variable.spec.shape)
                if key not in found:
                    found[key] = self._best(variable, workload, preferred)
                chunks, workload = found[key]
                self._add(variable, chunks, workload)
        return "workload"

    def _models_of(
        self, variable: Variable, speed_of: Callable[[str], CodecSpeed], stored_as: Format | None
    ) -> Calibration:
        request, decoder = self._request, variable.decoder
        present = stored_as or request.format, variable.present_decoder or decoder
        presets = (
            preset_model(request.reader, format, request.storage, codec, speed_of(codec))
            for format, codec in ((request.format, decoder), present)
        )
        return self._models.get(decoder) or Calibration(*presets)

    def _best(self, variable: Variable, workload: Workload, preferred: Preferred) -> Option:
        request = self._request
        if self._prices_shards:
            return best_layout(variable, request, workload, preferred, self._growing(variable))
        if request.file_per_chunk and request.size is None and workload.model.is_stock:
            workload = replace(workload, file_nbytes=request.storage.file_nbytes)
        return Option(best_chunks(workload, request.sizes, preferred), workload)

    @property
    def _prices_shards(self) -> bool:
        request = self._request
        may_shard = CAPABILITIES[request.format].shards and request.shards != "none"
        return may_shard and request.reader == "stock"

    def _growing(self, variable: Variable) -> set[int]:
        return {axis for each in self._request.appends for axis in each.lengths.on(variable)}

    def _flat_suits(self, variable: Variable, lead: Variable, workload: Workload) -> bool:
        """Whether a contiguous array should stay so: it is only read whole, as a mask is."""
        flat = variable.stored and not variable.spec.chunks and variable.spec.codec == "none"
        stays = not variable.spec.unlimited and CAPABILITIES[self._request.format].contiguous
        lesser = None not in variable.spec.dims and set(variable.spec.dims) < set(lead.spec.dims)
        whole = all(query.extents == variable.spec.shape for query in workload.queries)
        return flat and stays and lesser and whole

    def _preferred(self, variable: Variable, shape: Shape) -> Preferred:
        spec = variable.spec
        shared = tuple(
            min(self.lengths.get(k, n), n) for k, n in zip(variable.keys, shape, strict=True)
        )
        named = bool(self.arrays) and None not in spec.dims
        return Preferred(shared if named else None, spec.chunks)

    def by_ratio(self, dims: Mapping[str, int]) -> str:
        method, found = ratio_chunks(self.variables, self._request, dims)
        for family, chunks in found:
            lengths = dict(zip(family.lengths, chunks, strict=True))
            self.lengths = self.lengths or dict(lengths)
            for variable in _data(family.variables):
                self._add(variable, tuple(lengths[key] for key in variable.keys))
        return method

    def gather_indexes(self) -> None:
        for variable in self.variables:
            concerned = variable.index and (
                variable.spec.dims[0] in self.lengths or not self.arrays
            )
            if concerned and (chunks := index_chunks(variable)):
                self.arrays[variable.name] = ArrayPlan(chunks, None, variable)

    def _add(self, variable: Variable, chunks: Shape, workload: Workload | None = None) -> None:
        request, chunks, shards = self._request, variable.spec.fit(chunks), None
        if workload and self._prices_shards:
            shards = workload.shards
        elif CAPABILITIES[request.format].shards:
            growing = self._growing(variable)
            shards = choose_shards(
                variable, chunks, request.shards, request.storage, planned=True, growing=growing
            )
        for key, length in zip(variable.keys, chunks, strict=True):
            if isinstance(key, str) or not self.arrays:
                self.lengths.setdefault(key, length)
        self.arrays[variable.name] = ArrayPlan(chunks, shards, variable, workload)
