"""Plan the chunks of many arrays, or of one, by whichever method a request calls for."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.model.messages import warn
from chunkwright.model.types import Shape
from chunkwright.planning.costs import Calibration, CostModel, codec_named
from chunkwright.planning.default import default_chunks
from chunkwright.planning.explicit import index_chunks
from chunkwright.planning.grammar import Key, Pattern
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.ratio import solving
from chunkwright.planning.request import PlanRequest, read_request
from chunkwright.planning.search import best_chunks
from chunkwright.planning.shards import choose_shards
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Query, Workload

_GROWN = 1024
"""How long a dimension is taken to become, when its present length says nothing."""

_MOST_BOUNDS = 4
"""The ends of an interval, or the corners of a cell."""


def workload_of(
    subject: Subject, request: PlanRequest, model: CostModel, lead: Subject
) -> Workload | None:
    """None if no read or append concerns the array. `lead` is the largest that one does.

    With a size but no reads, the workload is a line along each axis, which favours none.
    """
    shape = _planned_shape(subject, request)
    if request.reads or request.appends:
        bounds = _bounds(subject, lead)
        reads = (_read(each, subject, shape, bounds) for each in request.reads)
        queries = [query for query in reads if query]
        queries += [query for each in request.appends if (query := _append(each, subject, shape))]
    else:
        queries = [_box(subject, shape, {axis: -1}, 1.0) for axis in range(len(shape))]
    if not any(query.weight for query in queries):
        return None
    return Workload(shape, subject.itemsize, tuple(queries), model)


def _planned_shape(subject: Subject, request: PlanRequest) -> Shape:
    """An unlimited axis that is empty, or is appended to, grows until it can fill any chunk."""
    appended = {axis for pattern in request.appends for axis in pattern.lengths.on(subject)}
    shape = list(subject.whole)
    for axis in sorted(subject.unlimited):
        if axis in appended or subject.shape[axis] == 0:
            record_nbytes = math.prod(shape) // shape[axis] * subject.itemsize
            shape[axis] = max(shape[axis], _GROWN, request.sizes.high // record_nbytes)
    return tuple(shape)


def _bounds(subject: Subject, lead: Subject) -> dict[int, int]:
    """A short last axis that the data lacks holds bounds, which are read together."""
    last, dim = len(subject.shape) - 1, subject.dims[-1]
    own = dim is not None and dim not in lead.dims
    return {last: -1} if own and last and subject.shape[last] <= _MOST_BOUNDS else {}


def _read(pattern: Pattern, subject: Subject, shape: Shape, bounds: dict[int, int]) -> Query | None:
    named = pattern.lengths.on(subject)
    if pattern.lengths.items and not named:
        return None
    return _box(subject, shape, bounds | named, pattern.weight)


def _box(subject: Subject, shape: Shape, named: dict[int, int], weight: float) -> Query:
    extents = tuple(
        n if named.get(a) == -1 else min(named.get(a, 1), n) for a, n in enumerate(shape)
    )
    whole = [_spoken(subject, axis) for axis in sorted(named) if named[axis] == -1]
    words = [f"all of {', '.join(whole)}"] if whole else []
    words += [f"{n} of {_spoken(subject, axis)}" for axis, n in sorted(named.items()) if n != -1]
    return Query(extents, weight, label=f"read {', '.join(words) or 'one value'}")


def _spoken(subject: Subject, axis: int) -> str:
    return f"axis {axis}" if subject.dims[axis] is None else str(subject.dims[axis])


def _append(pattern: Pattern, subject: Subject, shape: Shape) -> Query | None:
    for axis, steps in pattern.lengths.on(subject).items():
        extents = (*shape[:axis], min(steps, shape[axis]), *shape[axis + 1 :])
        return Query(extents, pattern.weight, axis, f"append {steps} to {_spoken(subject, axis)}")
    return None


class ChunkChoice(NamedTuple):
    """What the planner decides. `Plan` documents the fields, and explains them to users."""

    chunks: dict[Key, int]
    arrays: dict[str, ArrayPlan]
    method: str
    request: PlanRequest
    subjects: tuple[Subject, ...]


def plan_array(
    shape: Shape,
    dtype: DTypeLike,
    *,
    unlimited: Collection[int] = (),
    codec: str = "gzip",
    **options: Any,
) -> Shape:
    """The chunks for one new array. `options` are those of `plan`, with axis numbers."""
    maxshape = tuple(None if axis in unlimited else n for axis, n in enumerate(shape))
    subject = Subject("/array", shape, np.dtype(dtype), (None,) * len(shape), maxshape, codec=codec)
    plan = choose_chunks([subject], read_request({"format": "hdf5", **options}))
    return plan.arrays["array"].chunks if shape else ()


def choose_chunks(
    subjects: Sequence[Subject],
    request: PlanRequest,
    *,
    dims: Mapping[str, int] | None = None,
    models: Mapping[str, Calibration] | None = None,
) -> ChunkChoice:
    """`dims` gives the order of the dimensions, and any that no array has.

    `models` are calibrated ones, by codec. Other codecs take the request's preset.
    """
    planner = _Planner([each for each in subjects if each.shape], request, models or {})
    dims = dims or {}
    if not planner.subjects:
        method = "default"
    elif request.ratio is not None:
        method = planner.by_ratio(dims)
    elif request.asks_for_chunks:
        method = planner.by_workload()
    else:
        method = planner.by_default()
    planner.gather_indexes()
    lengths = _unplanned(planner.subjects, dims) | planner.lengths
    letters = _letters(planner.subjects)
    lengths = {key: length for key, length in lengths.items() if key not in letters}
    return ChunkChoice(lengths, planner.arrays, method, request, tuple(planner.subjects))


def _unplanned(subjects: Sequence[Subject], dims: Mapping[str, int]) -> dict[Key, int]:
    """A dimension that no plan concerns stays as its largest array has it."""
    lengths: dict[Key, int] = {name: max(length, 1) for name, length in dims.items()}
    lengths |= {dim: 1 for each in subjects for dim in each.dims if dim is not None}
    for subject in sorted(subjects, key=lambda each: (not each.index, each.nbytes)):
        kept = subject.whole if subject.index else subject.chunks or subject.whole
        lengths |= {d: n for d, n in zip(subject.dims, kept, strict=True) if d is not None}
    return lengths


def _letters(subjects: Sequence[Subject]) -> set[str | None]:
    """The dimensions that only spell out netCDF's strings, and that xarray therefore hides."""
    spelling = [each.stored and each.dtype == "S1" for each in subjects]
    pairs = list(zip(subjects, spelling, strict=True))
    others = {dim for each, spells in pairs for dim in (each.dims[:-1] if spells else each.dims)}
    return {each.dims[-1] for each, spells in pairs if spells} - others


class _Planner:
    def __init__(
        self, subjects: list[Subject], request: PlanRequest, models: Mapping[str, Calibration]
    ) -> None:
        self.subjects = subjects
        self.arrays: dict[str, ArrayPlan] = {}
        self.lengths: dict[Key, int] = {}
        """By dimension. The largest array that has a dimension decides."""
        self._request = request
        self._models = models
        data = [each for each in subjects if not each.index]
        self._data = sorted(data, key=lambda each: (each.coordinate, -each.nbytes))

    def by_default(self) -> str:
        for subject in self._data:
            self._add(subject, default_for(subject, self._request.format))
        return "default"

    def by_workload(self) -> str:
        request = self._request
        for pattern in (*request.reads, *request.appends):
            pattern.lengths.check(self.subjects)
        found: dict[tuple[Workload, tuple[Shape, ...]], Shape] = {}
        for subject in self._data:
            preset = CostModel(request.storage, codec_named(subject.codec))
            model, present = self._models.get(subject.codec, (preset, None))
            lead = next((each._subject for each in self.arrays.values()), subject)
            workload = workload_of(subject, request, model, lead)
            if workload and not self._flat_suits(subject, lead, workload):
                workload = replace(workload, present_model=present)
                key = (workload, self._preferred(subject, workload.shape))
                if key not in found:
                    found[key] = best_chunks(workload, request.sizes, key[1])
                self._add(subject, found[key], workload)
        return "workload"

    def _flat_suits(self, subject: Subject, lead: Subject, workload: Workload) -> bool:
        """No chunks beat a contiguous array that is only ever read whole, such as a mask."""
        flat = subject.stored and not subject.chunks and subject.codec == "none"
        stays = not subject.unlimited and not self._request.format.startswith("zarr")
        lesser = None not in subject.dims and set(subject.dims) < set(lead.dims)
        whole = all(query.extents == subject.shape for query in workload.queries)
        return flat and stays and lesser and whole

    def _preferred(self, subject: Subject, shape: Shape) -> tuple[Shape, ...]:
        """Chunks that line up with those of larger arrays suit dask; kept ones copy fastest."""
        shared = tuple(
            min(self.lengths.get(k, n), n) for k, n in zip(subject.keys, shape, strict=True)
        )
        named = bool(self.arrays) and None not in subject.dims
        return tuple(chunks for chunks in (shared if named else None, subject.chunks) if chunks)

    def by_ratio(self, dims: Mapping[str, int]) -> str:
        request = self._request
        used = {dim for each in self.subjects for dim in each.dims}
        lengths = solving.checked_ratio(request, self.subjects, [d for d in dims if d not in used])
        named = [
            (each, solving.given_ratios(each, lengths)) for each in solving.families(self.subjects)
        ]
        named = [pair for pair in named if pair[1] or not lengths.items]
        if not named:
            return "whole"
        family, given = named[0]
        family.lengths = {
            d: family.lengths[d] for d in dims if d in family.lengths
        } | family.lengths
        solving.warn_of_defaults(family, given, request.default_ratio)
        answer = solving.solve(family, given, request)
        self.lengths |= answer.chunks
        self._add_family(family, answer.chunks)
        self._add_lesser(named[1:])
        return answer.method

    def _add_lesser(self, named: list[tuple[solving.Family, dict[Key, int]]]) -> None:
        """The size was chosen with the largest arrays in mind; others must not spoil the plan."""
        missed = []
        for family, given in named:
            answer = solving.settle(family, given, self._request)
            if answer.method == "nearest":
                missed.append(family.data[0].name)
            self._add_family(family, answer.chunks)
        if missed:
            more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
            warn(f"no shape for {missed[0]!r}{more} is within tolerance, so the nearest is used.")

    def _add_family(self, family: solving.Family, chunks: dict[Key, int]) -> None:
        for subject in sorted(family.subjects, key=lambda each: (each.coordinate, -each.nbytes)):
            if not subject.index:
                self._add(subject, tuple(chunks[key] for key in subject.keys))

    def gather_indexes(self) -> None:
        for subject in self.subjects:
            concerned = subject.index and (subject.dims[0] in self.lengths or not self.arrays)
            if concerned and (chunks := index_chunks(subject)):
                self.arrays[subject.name] = ArrayPlan(chunks, None, subject)

    def _add(self, subject: Subject, chunks: Shape, workload: Workload | None = None) -> None:
        request, chunks, shards = self._request, subject.fit(chunks), None
        if request.format == "zarr3":
            growing = {axis for each in request.appends for axis in each.lengths.on(subject)}
            shards = choose_shards(
                subject, chunks, request.shards, request.storage, planned=True, growing=growing
            )
        for key, length in zip(subject.keys, chunks, strict=True):
            if isinstance(key, str) or not self.arrays:
                self.lengths.setdefault(key, length)
        self.arrays[subject.name] = ArrayPlan(chunks, shards, subject, workload)


def default_for(subject: Subject, format: str) -> Shape:
    """An array that has records already is planned as it stands, since it may never grow."""
    growing = [axis for axis in subject.unlimited if subject.shape[axis] <= 1]
    return default_chunks(subject.shape, subject.itemsize, unlimited=growing, format=format)
