"""Plan the chunks of many arrays, or of one, by whichever method a request calls for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.geometry.types import Shape
from chunkwright.messages import warn
from chunkwright.planning import ratio
from chunkwright.planning.costs import Calibration, CostModel, codec_named
from chunkwright.planning.default import default_chunks
from chunkwright.planning.explicit import index_chunks
from chunkwright.planning.lengths import Key
from chunkwright.planning.plan import Plan
from chunkwright.planning.proposal import ArrayPlan
from chunkwright.planning.queries import workload_of
from chunkwright.planning.request import Request, read_request
from chunkwright.planning.search import best_chunks
from chunkwright.planning.shards import choose_shards
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Workload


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
    plan = make_plan([subject], read_request({"format": "hdf5", **options}))
    return plan.arrays["array"].chunks if shape else ()


def make_plan(
    subjects: Sequence[Subject],
    request: Request,
    *,
    dims: Mapping[str, int] | None = None,
    models: Mapping[str, Calibration] | None = None,
) -> Plan:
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
    return Plan(lengths, planner.arrays, method, request, tuple(planner.subjects))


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
        self, subjects: list[Subject], request: Request, models: Mapping[str, Calibration]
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
        lengths = ratio.checked_ratio(request, self.subjects, [d for d in dims if d not in used])
        named = [
            (each, ratio.given_ratios(each, lengths)) for each in ratio.families(self.subjects)
        ]
        named = [pair for pair in named if pair[1] or not lengths.items]
        if not named:
            return "whole"
        family, given = named[0]
        family.lengths = {
            d: family.lengths[d] for d in dims if d in family.lengths
        } | family.lengths
        ratio.warn_of_defaults(family, given, request.default_ratio)
        answer = ratio.solve(family, given, request)
        self.lengths |= answer.chunks
        self._add_family(family, answer.chunks)
        self._add_lesser(named[1:])
        return answer.method

    def _add_lesser(self, named: list[tuple[ratio.Family, dict[Key, int]]]) -> None:
        """The size was chosen with the largest arrays in mind; others must not spoil the plan."""
        missed = []
        for family, given in named:
            answer = ratio.settle(family, given, self._request)
            if answer.method == "nearest":
                missed.append(family.data[0].name)
            self._add_family(family, answer.chunks)
        if missed:
            more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
            warn(f"no shape for {missed[0]!r}{more} is within tolerance, so the nearest is used.")

    def _add_family(self, family: ratio.Family, chunks: dict[Key, int]) -> None:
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
