"""Chunks of a target size, with the numbers of chunks along the dimensions in a given ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from chunkwright.errors import NoMatchingChunks, OptionError
from chunkwright.model.messages import warn
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning.grammar import Key, Lengths
from chunkwright.planning.ratio.methods import (
    RatioProblem,
    RatioVariable,
    divisor_chunks,
    divisor_nearest,
    iterative_chunks,
    iterative_nearest,
)
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.variable import Variable

_METHODS = ("whole", "divisors", "iterative")
_SOLVERS = {"divisors": divisor_chunks, "iterative": iterative_chunks}
_NEAREST = {"divisors": divisor_nearest, "iterative": iterative_nearest}


class RatioAnswer(NamedTuple):
    """Chunk lengths by dimension, and the method that found them."""

    chunks: dict[Key, int]
    method: str


@dataclass(slots=True)
class Family:
    """Arrays that agree on the length of each dimension, as those of one xarray Dataset do."""

    lengths: dict[Key, int] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    unlimited: set[Key] = field(default_factory=set)

    @property
    def data(self) -> list[Variable]:
        return [each for each in self.variables if not each.coordinate] or self.variables

    def admit(self, variable: Variable) -> bool:
        """Add `variable` if its lengths agree with the family's, and say whether they did.

        A variable that is behind the others along an unlimited dimension still belongs.
        """
        unlimited = {variable.keys[axis] for axis in variable.spec.unlimited}
        own = dict(zip(variable.keys, variable.spec.shape, strict=True))
        clashes = {key for key, length in own.items() if self.lengths.get(key, length) != length}
        if clashes - (unlimited & self.unlimited):
            return False
        self.lengths |= {key: max(length, self.lengths.get(key, 0)) for key, length in own.items()}
        self.unlimited |= unlimited
        self.variables.append(variable)
        return True


def families(variables: Sequence[Variable]) -> list[Family]:
    """Split variables by group, and then by length. The largest array's family comes first."""
    found: dict[object, list[Family]] = {}
    for variable in variables:
        spec = variable.spec
        # Two unnamed axes have nothing to do with one another, unless the arrays look alike.
        unnamed = None in spec.dims
        key = (spec.dims, spec.shape) if unnamed else variable.path.rpartition("/")[0]
        near = found.setdefault(key, [])
        if not any(family.admit(variable) for family in near):
            near.append(Family())
            near[-1].admit(variable)
    every = [family for near in found.values() for family in near]
    return sorted(every, key=lambda family: -max(each.nbytes for each in family.data))


def checked_ratio(
    request: PlanRequest, variables: Sequence[Variable], spare: Sequence[Key]
) -> Lengths:
    """The ratio, checked against the variables. `spare` dimensions are declared but unused."""
    assert request.ratio is not None
    ratio = request.ratio.without(spare)
    if request.allow_extra_dims and (extra := ratio.unknown(variables)):
        warn(f"the ratio names {_listed(extra)}, which the data lacks; that part is ignored.")
        ratio = ratio.without(extra)
    try:
        ratio.check(variables)
    except OptionError as error:
        raise OptionError(
            f"{error} To ignore it, set allow_extra_dims (--allow-extra-dims)."
        ) from None
    return ratio


def given_ratios(family: Family, ratio: Lengths) -> dict[Key, int]:
    """The ratios that concern a family. Axis numbers count along its largest array."""
    given: dict[Key, int] = {
        key: value for key, value in ratio.items if isinstance(key, str) and key in family.lengths
    }
    lead = max(family.data, key=lambda each: each.nbytes)
    return given | {lead.keys[axis]: value for axis, value in ratio.on(lead).items()}


def warn_of_defaults(family: Family, given: dict[Key, int], default: int) -> None:
    """Warn of the dimensions that a ratio leaves out."""
    if given and (missing := [key for key in family.lengths if key not in given]):
        effect = "stay whole" if default == -1 else f"take the default ratio, {default}"
        warn(f"the ratio leaves out some dimensions, which {effect}: {_listed(missing)}.")


def solve(family: Family, given: dict[Key, int], request: PlanRequest) -> RatioAnswer:
    """Find a family's chunks by the method asked for, or raise `NoMatchingChunks`."""
    keys, problem = list(family.lengths), _problem(family, given, request)
    if request.method != "auto" and (empty := [key for key in keys if family.lengths[key] == 0]):
        raise NoMatchingChunks(
            f"method={request.method!r} cannot cut {_listed(empty)}, of length 0. "
            "Use method='auto', or plan from a Schema with the length that you expect."
        )
    methods = list(_METHODS) if request.method == "auto" else [request.method]
    if (answer := _first_match(problem, keys, methods)) is None:
        raise _refusal(_filled(problem), keys, [each for each in methods if each in _NEAREST])
    return answer


def settle(family: Family, given: dict[Key, int], request: PlanRequest) -> RatioAnswer:
    """Find chunks by the method asked for, or else by any, or else the "nearest" in size."""
    keys, problem = list(family.lengths), _problem(family, given, request)
    methods = sorted(_METHODS, key=lambda each: each != request.method or 0 in problem.lengths)
    if answer := _first_match(problem, keys, methods):
        return answer
    chunks = iterative_nearest(_filled(problem))[0]
    return RatioAnswer(dict(zip(keys, chunks, strict=True)), "nearest")


def _problem(family: Family, given: dict[Key, int], request: PlanRequest) -> RatioProblem:
    assert request.size is not None
    keys = list(family.lengths)
    members = {
        RatioVariable(tuple(map(keys.index, each.keys)), each.itemsize) for each in family.data
    }
    ratios = tuple(given.get(key, request.default_ratio) for key in keys)
    lengths = tuple(family.lengths.values())
    return RatioProblem(lengths, ratios, tuple(members), request.size[0], request.tolerance)


def _filled(problem: RatioProblem) -> RatioProblem:
    """The same problem, with each empty dimension one record long."""
    return replace(problem, lengths=tuple(max(length, 1) for length in problem.lengths))


def _whole(problem: RatioProblem) -> Shape | None:
    """One chunk, if that is below the target. An empty dimension takes the records that fit."""
    chunks = list(_filled(problem).lengths)
    if problem.nbytes(chunks) >= problem.target:
        return None
    empty = [dim for dim, length in enumerate(problem.lengths) if length == 0]
    if empty and (growing := tuple(m for m in problem.members if empty[0] in m.dims)):
        records = problem.target / replace(problem, members=growing).nbytes(chunks)
        chunks[empty[0]] = int(records ** (1 / max(m.dims.count(empty[0]) for m in growing)))
    return tuple(chunks)


def _first_match(problem: RatioProblem, keys: list[Key], methods: list[str]) -> RatioAnswer | None:
    for method in methods:
        chunks = _whole(problem) if method == "whole" else _SOLVERS[method](_filled(problem))
        if chunks is not None:
            return RatioAnswer(dict(zip(keys, chunks, strict=True)), method)
    return None


def _refusal(problem: RatioProblem, keys: list[Key], methods: list[str]) -> NoMatchingChunks:
    shapes = dict.fromkeys(shape for method in methods for shape in _NEAREST[method](problem))
    near = sorted(shapes, key=lambda chunks: abs(problem.nbytes(chunks) - problem.target))[:2]
    return NoMatchingChunks(
        f"no chunk shape is within tolerance={problem.tolerance:g} of "
        f"{format_size(problem.target)} by the {' or the '.join(methods)} method. "
        f"Nearest: {'; '.join(_describe(problem, keys, chunks) for chunks in near)}. "
        + _way_out(problem, methods)
    )


def _describe(problem: RatioProblem, keys: list[Key], chunks: Shape) -> str:
    nbytes = problem.nbytes(chunks)
    miss = abs(nbytes - problem.target) / problem.target
    # Rounded up to two figures, and strictly, since the divisors method leaves its ends out.
    step = 10.0 ** (math.floor(math.log10(miss)) - 1) if miss else 0.001
    admits = (math.floor(miss / step + 1e-9) + 1) * step
    shape = Lengths("chunks", tuple(zip(keys, chunks, strict=True)))
    return f"{shape} ({format_size(nbytes)}), which tolerance={admits:.3g} admits"


def _way_out(problem: RatioProblem, methods: list[str]) -> str:
    least = [n if r == -1 else 1 for n, r in zip(problem.lengths, problem.ratios, strict=True)]
    if problem.nbytes(least) > problem.target:
        return "The dimensions kept whole are too large: give them a ratio, or raise the size."
    other = "" if len(methods) > 1 else ", or use method='auto'"
    return f"Raise the tolerance, or change the size or the ratio{other}."


def _listed(keys: Sequence[Key]) -> str:
    return ", ".join(map(repr, keys))
