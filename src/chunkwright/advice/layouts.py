"""Decide the chunks and shards that each array has in a copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from chunkwright.advice.pytables import indexed_arrays, warn_of_kept_chunks
from chunkwright.advice.survey import naming_links, recompressed, survey_schema, survey_tree
from chunkwright.advice.tables import shape_text
from chunkwright.codecs.speeds import codec_speed
from chunkwright.errors import OptionError
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.limits import MAX_CHUNK_NBYTES
from chunkwright.model.messages import warn
from chunkwright.model.schema import Schema
from chunkwright.model.spec import Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning.explicit import default_for, explicit_chunks
from chunkwright.planning.grammar import Lengths, is_auto, parse_shape
from chunkwright.planning.request import PlanRequest, read_request
from chunkwright.planning.shards import choose_shards
from chunkwright.planning.variable import Variable

if TYPE_CHECKING:
    from chunkwright.advice.plan import Plan

_ONLY_FOR_PLAN = ("measure", "plot", "calibrate", "format")


def choose_layouts(
    tree: Tree | Schema,
    *,
    target_format: Format,
    chunks: Any = None,
    shards: Any = None,
    arrays: Sequence[str] | None = None,
    follow_links: bool = False,
    compression: Any = "keep",
    **plan_options: Any,
) -> dict[str, Relayout]:
    """By path, the layout of each array whose chunks or shards are to change.

    `compression` is that of the copy; it bears on the plan, and is not in the result.
    The arrays of a schema have paths such as "/t2m".
    """
    for name in _ONLY_FOR_PLAN:
        if plan_options.get(name):
            raise OptionError(f"{name} is an option of plan. Pass the plan it gives as chunks.")
    options = {name: value for name, value in plan_options.items() if name not in _ONLY_FOR_PLAN}
    request = read_request({**options, "format": target_format, "shards": shards})
    if chunks is not None and request.asks_for_chunks:
        raise OptionError("chunks gives the shape, so reads, size and ratio cannot. Give one kind.")
    needs_chunks = not CAPABILITIES[request.format].contiguous
    if chunks is None and arrays is None and not (request.asks_for_chunks or needs_chunks):
        return {}
    file, dims = (None, tree.dims) if isinstance(tree, Schema) else (tree, {})
    if isinstance(tree, Schema):
        variables = survey_schema(tree, arrays)
    else:
        labels = request.ratio is not None
        variables = survey_tree(tree, arrays=arrays, follow_links=follow_links, coordinates=labels)
    if not variables and (chunks is not None or request.asks_for_chunks):
        from chunkwright.advice.explanation import NOTHING_TO_CHUNK

        warn(f"no chunks change. {NOTHING_TO_CHUNK}")
        chunks, request = None, read_request({"format": target_format})
    stored_as = None if file is None else file.format
    variables = recompressed(variables, compression, stored_as, request.format)
    with naming_links(file, follow_links=follow_links):
        if variables and isinstance(request.shards, Lengths):
            request.shards.check(variables)
        if request.asks_for_chunks or is_auto(chunks):
            from chunkwright.advice.plan import Plan
            from chunkwright.planning.planner import choose_chunks

            chunks = Plan(*choose_chunks(variables, request, codec_speed, dims=dims))
            if chunks.method == "iterative" and request.method == "auto":
                warn("no even divisors give that size, so the iterative method chose the chunks.")
        chosen = _Chosen(chunks, variables, request)
    layouts = {variable.path: chosen.layout(variable) for variable in variables}
    if file is not None and any(layouts.values()):
        indexed = indexed_arrays(file, list(file.walk(follow_links=follow_links)))
        chunked = {each.path: each.spec.chunks for each in variables if each.path in indexed}
        kept = [at for at, old in chunked.items() if (new := layouts[at]) and new.chunks != old]
        warn_of_kept_chunks(kept)
        layouts |= dict.fromkeys(kept)
    if needs_chunks and arrays is not None and file is not None:
        others = survey_tree(file, follow_links=follow_links)
        plain = _Chosen(None, others, replace(request, shards=None))
        layouts = {variable.path: plain.layout(variable) for variable in others} | layouts
    return {path: layout for path, layout in layouts.items() if layout is not None}


class _Chosen:
    """What `chunks` means for each array, be it a plan, some lengths or nothing."""

    def __init__(self, chunks: Any, variables: Sequence[Variable], request: PlanRequest) -> None:
        self._request = request
        self._plan = _as_plan(chunks)
        self._lengths: Lengths | None = None
        self._seen: set[tuple[str, tuple[str | None, ...]]] = set()
        if self._plan is not None:
            self._seen = {(each.path, each.spec.dims) for each in self._plan._variables}
            self._lengths = self._plan_lengths(self._plan, variables)
        elif chunks is not None:
            self._lengths = parse_shape(chunks, "chunks")
            self._lengths.check(variables)

    def _plan_lengths(self, plan: "Plan", variables: Sequence[Variable]) -> Lengths:
        """A plan's lengths, for arrays that it has not seen. Axis numbers need the same rank."""
        numbered = any(isinstance(key, int) for key in plan.chunks)
        rank = len(next(iter(plan.arrays.values())).chunks) if numbered else None
        lengths = Lengths("the plan", tuple(plan.chunks.items()), rank)
        fits = ((each.path, each.spec.dims) in self._seen or lengths.on(each) for each in variables)
        if plan.arrays and not any(fits):
            raise OptionError(
                f"the plan is for {', '.join(map(repr, plan.chunks))}, and no array here has "
                "such dimensions. Plan for this file."
            )
        return lengths

    def layout(self, variable: Variable) -> Relayout | None:
        """The new layout of `variable`, or None if nothing changes."""
        spec = variable.spec
        request, chunks = self._request, self._asked(variable)
        planned = self._plan is not None and chunks is not None
        can = CAPABILITIES[request.format]
        if chunks is None and spec.chunks is None and not can.contiguous:
            chunks = spec.whole if variable.index else default_for(variable, request.format)
            planned = True
        if (chunks := chunks or spec.chunks) is None:
            return None
        if chunks != spec.chunks:
            _check_size(variable, chunks)
        if not can.shards:
            # HDF5 allows no chunk longer than a fixed axis, so one of length 0 allows none.
            barren = can.maxshape and 0 in spec.maxshape
            return None if barren or chunks == spec.chunks else Relayout(chunks)
        shards = self._shards(variable, chunks, planned=planned)
        same = (chunks, shards) == (spec.chunks, spec.shards)
        return None if same else Relayout(chunks, shards=shards)

    def _asked(self, variable: Variable) -> Shape | None:
        if self._plan is not None and (variable.path, variable.spec.dims) in self._seen:
            own = self._plan.arrays.get(variable.name)
            if own is None or not variable.index:
                return variable.spec.fit(own.chunks) if own else None
        return explicit_chunks(variable, self._lengths) if self._lengths else None

    def _shards(self, variable: Variable, chunks: Shape, *, planned: bool) -> Shape | None:
        request, plan = self._request, self._plan
        if (
            plan
            and CAPABILITIES[plan._request.format].shards
            and request.shards in (None, plan._request.shards)
        ):
            own = plan.arrays.get(variable.name)
            if own and own.chunks == chunks:
                return own.shards
        return choose_shards(variable, chunks, request.shards, request.storage, planned=planned)


def _as_plan(chunks: Any) -> "Plan | None":
    """`chunks` if it is a plan. Its plain forms are told without importing the planner."""
    if chunks is None or isinstance(chunks, str | Mapping | Sequence):
        return None
    from chunkwright.advice.plan import Plan

    return chunks if isinstance(chunks, Plan) else None


def _check_size(variable: Variable, chunks: Shape) -> None:
    if variable.nbytes_of(chunks) > MAX_CHUNK_NBYTES:
        raise OptionError(
            f"chunks of {shape_text(chunks, variable.spec.dims)} for {variable.name!r} would hold "
            f"{format_size(variable.nbytes_of(chunks))}, and a chunk must be under 4 GiB. "
            "Give shorter lengths for more of its dimensions, or plan from the reads."
        )
