"""Chunks of a target size, with the numbers of chunks along the dimensions in a given ratio.

The two methods are those of dynamic-chunks: even divisors, and scaling down in whole steps.

Of the even cuts whose size is within tolerance, the first takes the one whose chunk counts k point
most nearly along the unit vector of ratios r. That package tries every combination; this is a
branch and bound with the same answer. The misfit of a shape is the least `|scale * k - r|**2` over
all scales, the squared sine of the angle. Summed over the dimensions chosen so far it can only
grow, and it confines the scale, hence the other counts, hence the sizes that can still be reached.

In the second, size never rises with the scale, so bisection finds what that package finds by trial.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkwright.errors import NoMatchingChunks, OptionError
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import listing, warn
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning.grammar import Key, Lengths
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.variable import Variable

_Floats: TypeAlias = NDArray[np.float64]
_Rows: TypeAlias = NDArray[np.intp]

_METHODS = ("whole", "divisors", "iterative")

_TIE = 1e-14
_IRRELEVANT = 1e-200
_BLOCK = 100_000
_BEAM = 5_000
_FEW = 5_000
_PATIENCE = 3_000_000
"""Partial shapes to look at before settling. Only a ratio far out of reach needs so many."""


class RatioVariable(NamedTuple):
    """One data variable: the dataset's dimensions that it has, by position, and its item size."""

    dims: tuple[int, ...]
    itemsize: int


@frozen
class RatioProblem:
    """The dimensions to cut, their ratios, and the size of chunk to aim for."""

    lengths: Shape
    ratios: tuple[int, ...]
    """The relative number of chunks along each dimension; -1 keeps it whole."""
    members: tuple[RatioVariable, ...]
    target: int
    tolerance: float

    def nbytes(self, chunks: Sequence[int]) -> int:
        return max(
            member.itemsize * math.prod(chunks[dim] for dim in member.dims)
            for member in self.members
        )

    def nearest_first(self, shapes: Iterable[Shape]) -> list[Shape]:
        return sorted(shapes, key=lambda chunks: abs(self.nbytes(chunks) - self.target))

    @property
    def filled(self) -> "RatioProblem":
        """The same problem, with each empty dimension one record long."""
        return replace(self, lengths=tuple(max(length, 1) for length in self.lengths))


@dataclass(slots=True)
class Family:
    """Arrays that agree on the length of each dimension, as those of one xarray Dataset do."""

    lengths: dict[Key, int] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    unlimited: set[Key] = field(default_factory=set)
    given: dict[Key, int] = field(default_factory=dict)
    """The part of the ratio that concerns it."""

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


def ratio_chunks(
    variables: Sequence[Variable], request: PlanRequest, dims: Mapping[str, int]
) -> tuple[str, list[tuple[Family, Shape]]]:
    """The method that fits the largest family, and each family's chunks in its `lengths`' order.

    The size was chosen with the largest arrays in mind, and others must not spoil the plan: they
    may take another method, or the nearest size.
    """
    used = {dim for each in variables for dim in each.spec.dims}
    ratio = _checked_ratio(request, variables, [dim for dim in dims if dim not in used])
    if not (families := _families(variables, ratio)):
        return "whole", []
    lead, *lesser = families
    lead.lengths = {dim: lead.lengths[dim] for dim in dims if dim in lead.lengths} | lead.lengths
    method, chunks = _solve(lead, request)
    found, missed = [(lead, chunks)], []
    for family in lesser:
        problem = _problem(family, request)
        methods = sorted(_METHODS, key=lambda each: each != request.method or 0 in problem.lengths)
        if (match := _first_match(problem, methods)) is None:
            missed.append(repr(family.data[0].name))
        found.append((family, match[1] if match else iterative_nearest(problem.filled)[0]))
    if missed:
        warn(f"no shape for {listing(missed, 1)} is within tolerance, so the nearest is used.")
    return method, found


def _families(variables: Sequence[Variable], ratio: Lengths) -> list[Family]:
    """The families that `ratio` concerns, split by group and then by length, largest first."""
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
    for family in every:
        # Axis numbers count along a family's largest array.
        lead = max(family.data, key=lambda each: each.nbytes)
        family.given = {k: n for k, n in ratio.items if isinstance(k, str) and k in family.lengths}
        family.given |= {lead.keys[axis]: value for axis, value in ratio.on(lead).items()}
    every = [family for family in every if family.given or not ratio.items]
    return sorted(every, key=lambda family: -max(each.nbytes for each in family.data))


def _checked_ratio(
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


def _solve(family: Family, request: PlanRequest) -> tuple[str, Shape]:
    """Find a family's chunks by the method asked for, or raise `NoMatchingChunks`."""
    keys, problem = list(family.lengths), _problem(family, request)
    if family.given and (missing := [key for key in keys if key not in family.given]):
        default = request.default_ratio
        effect = "stay whole" if default == -1 else f"take the default ratio, {default}"
        warn(f"the ratio leaves out some dimensions, which {effect}: {_listed(missing)}.")
    if request.method != "auto" and (empty := [key for key in keys if family.lengths[key] == 0]):
        raise NoMatchingChunks(
            f"method={request.method!r} cannot cut {_listed(empty)}, of length 0. "
            "Use method='auto', or plan from a Schema with the length that you expect."
        )
    methods = list(_METHODS) if request.method == "auto" else [request.method]
    if (match := _first_match(problem, methods)) is None:
        raise _refusal(problem.filled, keys, [each for each in methods if each != "whole"])
    return match


def _problem(family: Family, request: PlanRequest) -> RatioProblem:
    assert request.size is not None
    keys = list(family.lengths)
    members = {
        RatioVariable(tuple(map(keys.index, each.keys)), each.itemsize) for each in family.data
    }
    ratios = tuple(family.given.get(key, request.default_ratio) for key in keys)
    lengths = tuple(family.lengths.values())
    return RatioProblem(lengths, ratios, tuple(members), request.size[0], request.tolerance)


def _whole(problem: RatioProblem) -> Shape | None:
    """One chunk, if that is below the target. An empty dimension takes the records that fit."""
    chunks = list(problem.filled.lengths)
    if problem.nbytes(chunks) >= problem.target:
        return None
    empty = [dim for dim, length in enumerate(problem.lengths) if length == 0]
    if empty and (growing := tuple(m for m in problem.members if empty[0] in m.dims)):
        records = problem.target / replace(problem, members=growing).nbytes(chunks)
        chunks[empty[0]] = int(records ** (1 / max(m.dims.count(empty[0]) for m in growing)))
    return tuple(chunks)


def _first_match(problem: RatioProblem, methods: list[str]) -> tuple[str, Shape] | None:
    for method in methods:
        solver = divisor_chunks if method == "divisors" else iterative_chunks
        if (chunks := _whole(problem) if method == "whole" else solver(problem.filled)) is not None:
            return method, chunks
    return None


def _refusal(problem: RatioProblem, keys: list[Key], methods: list[str]) -> NoMatchingChunks:
    nearest = {"divisors": divisor_nearest, "iterative": iterative_nearest}
    shapes = dict.fromkeys(shape for method in methods for shape in nearest[method](problem))
    near = problem.nearest_first(shapes)[:2]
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


def divisor_chunks(problem: RatioProblem) -> Shape | None:
    """The best shape strictly within tolerance. Ties go to the longest leading chunks."""
    margin = problem.tolerance * problem.target
    low, high = math.floor(problem.target - margin) + 1, math.ceil(problem.target + margin) - 1
    return _DivisorSearch(problem, low, high).run() if low <= high else None


def divisor_nearest(problem: RatioProblem) -> list[Shape]:
    """The best shapes of the sizes just below and just above the target, nearest first."""
    sizes = _DivisorSearch(problem, problem.target, problem.target).all_sizes()
    shapes = []
    for side in (sizes[sizes <= problem.target][::-1], sizes[sizes > problem.target]):
        # A size that one variable can have is out of reach if another is then larger.
        found = (_DivisorSearch(problem, size, size).run() for size in side[:8])
        shapes += [chunks] if (chunks := next(filter(None, found), None)) else []
    return problem.nearest_first(shapes or [_DivisorSearch(problem, 0, math.inf).smallest()])


class _Partial(NamedTuple):
    """Many shapes, one to a row, with the same first few dimensions chosen."""

    chunks: NDArray[np.int64]
    along: _Floats
    """The sum of r * k."""
    square: _Floats
    """The sum of k * k."""
    misfit: _Floats
    nbytes: _Floats
    """A column for each variable."""

    @property
    def level(self) -> int:
        return int(self.chunks.shape[1])

    def take(self, rows: _Rows | slice) -> "_Partial":
        sums = (self.along[rows], self.square[rows], self.misfit[rows])
        return _Partial(self.chunks[rows], *sums, self.nbytes[rows])


class _DivisorSearch:
    def __init__(self, problem: RatioProblem, low: float, high: float) -> None:
        self._problem = problem = replace(problem, members=_largest(problem.members))
        self._low, self._high = float(low), float(high)
        cut = {d: _divisors(n) for d, n in enumerate(problem.lengths) if problem.ratios[d] != -1}
        # Dimensions that leave little choice, or that weigh most, confine the others most.
        self._dims = sorted(cut, key=lambda d: (min(len(cut[d]), 5), -problem.ratios[d]))
        self._options = [cut[dim] for dim in self._dims]
        ratios = np.array([problem.ratios[dim] for dim in self._dims], np.float64)
        self._ratios = ratios / math.hypot(*ratios)
        self._powers = np.array(
            [[member.dims.count(dim) for member in problem.members] for dim in self._dims]
        ).reshape(len(self._dims), len(problem.members))
        self._base = np.array(
            [float(replace(problem, members=(m,)).nbytes(self.smallest())) for m in problem.members]
        )
        self._reachable = [self._products(member) for member in range(len(self._base))]
        self._best: Shape | None = None
        self._bound = 0.0
        self._seen = 0

    def smallest(self) -> Shape:
        return self._shape([1] * len(self._dims))

    def all_sizes(self) -> _Floats:
        each = [base * levels[0] for base, levels in zip(self._base, self._reachable, strict=True)]
        sizes = np.unique(np.concatenate(each))
        possible: _Floats = sizes[sizes >= self._base.max()]
        return possible

    def run(self) -> Shape | None:
        if not self._dims:
            return self.smallest() if self._low <= self._base.max() <= self._high else None
        zero = np.zeros(1)
        start = _Partial(np.empty((1, 0), np.int64), zero, zero, zero, self._base[None])
        # A tight bound prunes nearly everything, so try those first.
        tightest = 0 if math.prod(map(len, self._options)) <= _FEW else -8
        for self._bound in 4.0 ** np.arange(tightest, 1):
            self._extend(start)
            if self._best is not None:
                break
        if self._seen > _PATIENCE:
            warn(
                f"{len(self._dims)} dimensions have too many divisors to compare them all, so "
                "the ratio may be met less closely than it could be. Try method='iterative'."
            )
        return self._best

    def _products(self, member: int) -> list[_Floats]:
        """For each level, the factors by which the dimensions from there on can grow a chunk."""
        levels = [np.ones(1)]
        for options, powers in zip(self._options[::-1], self._powers[::-1], strict=True):
            factors = np.unique(options.astype(np.float64) ** powers[member])
            products = np.unique(np.multiply.outer(levels[0], factors))
            # One that is too large stays, to name the nearest size above the target.
            kept = np.searchsorted(products, self._high / self._base[member], "right") + 1
            levels.insert(0, products[:kept])
        return levels

    def _extend(self, partial: _Partial) -> None:
        partial = self._branch(partial)
        partial = partial.take(np.flatnonzero(partial.misfit <= self._bound + _TIE))
        partial = self._unbeaten(self._viable(partial))
        partial = partial.take(np.argsort(partial.misfit, kind="stable"))
        if partial.level == len(self._dims):
            self._record(partial.chunks, partial.misfit)
            return
        # Out of patience, follow only the most promising few: there must still be an answer.
        rows = _BEAM if self._seen > _PATIENCE else _BLOCK
        step = max(rows // len(self._options[partial.level]), 1)
        for first in range(0, len(partial.misfit), step):
            if partial.misfit[first] > self._bound + _TIE or (first and self._seen > _PATIENCE):
                break
            self._extend(partial.take(slice(first, first + step)))

    def _branch(self, partial: _Partial) -> _Partial:
        """Each shape, with each chunk length for the next dimension that the bound allows."""
        level, options = partial.level, self._options[partial.level]
        first, stop = self._span(partial, level) if level else (0, len(options))
        places = np.arange(len(options))[:, None]
        picks, rows = np.nonzero((first <= places) & (places < stop))
        parents, chunks = partial.take(rows), options[picks]
        counts = options[-1] / chunks
        along, square = parents.along + self._ratios[level] * counts, parents.square + counts**2
        self._seen += len(chunks)
        return _Partial(
            np.column_stack([parents.chunks, chunks]),
            along,
            square,
            (self._ratios[: level + 1] ** 2).sum() - along**2 / square,
            parents.nbytes * chunks[:, None].astype(np.float64) ** self._powers[level],
        )

    def _leeway(self, partial: _Partial) -> tuple[_Floats, _Floats, _Floats]:
        """The error left for any other dimension, the best scale, and how far it may move."""
        slack = np.sqrt(np.maximum(self._bound - partial.misfit, 0) + 100 * _TIE)
        return slack, partial.along / partial.square, slack / np.sqrt(partial.square)

    def _span(self, partial: _Partial, later: int) -> tuple[_Rows, _Rows]:
        """Where the chunk lengths that the bound allows a later dimension start and stop."""
        slack, scale, play = self._leeway(partial)
        options, ratio = self._options[later].astype(np.float64), self._ratios[later]
        shortest = options[-1] * (scale - play) / (ratio + slack)
        longest = options[-1] * (scale + play) / np.maximum(ratio - slack, 1e-30)
        return options.searchsorted(shortest), options.searchsorted(longest, "right")

    def _viable(self, partial: _Partial) -> _Partial:
        """The shapes that may yet reach the size without passing the bound on the misfit."""
        least, most = np.ones_like(partial.nbytes), np.ones_like(partial.nbytes)
        viable = np.ones(len(partial.misfit), np.bool_)
        for later in range(partial.level, len(self._dims)):
            first, stop = self._span(partial, later)
            viable &= first < stop
            factors = self._options[later][:, None].astype(np.float64) ** self._powers[later]
            least *= factors.take(first, axis=0, mode="clip")
            most *= factors.take(stop - 1, axis=0, mode="clip")
        viable &= (partial.nbytes * least <= self._high).all(axis=1)
        # A variable that must stay too small decides nothing, so it need not set shapes apart.
        nbytes = np.where(partial.nbytes * most < self._low, _IRRELEVANT, partial.nbytes)
        least, most = np.maximum(least, self._low / nbytes), np.minimum(most, self._high / nbytes)
        reaches = np.zeros_like(viable)
        for member, levels in enumerate(self._reachable):
            first = levels[partial.level].searchsorted(least[:, member])
            reaches |= first < levels[partial.level].searchsorted(most[:, member], "right")
        return partial._replace(nbytes=nbytes).take(np.flatnonzero(viable & reaches))

    def _unbeaten(self, partial: _Partial) -> _Partial:
        """Without those that a shape of the same sizes beats at every scale still open to them."""
        _, scale, play = self._leeway(partial)
        kinds = np.vstack([np.floor(8 * np.log2(scale)), partial.nbytes.T])
        rows = np.lexsort((partial.misfit, *kinds))
        leads = np.diff(kinds[:, rows], prepend=np.nan).any(axis=0)
        rivals = rows[leads][np.cumsum(leads) - 1]
        along, square = (sums[rows] - sums[rivals] for sums in (partial.along, partial.square))
        ends = scale[rows] + np.outer([-1, 1], play[rows])
        beaten = (ends * (ends * square - 2 * along) > _TIE).all(axis=0) & (ends[0] > 0)
        return partial.take(rows[~beaten])

    def _record(self, chunks: NDArray[np.int64], misfit: _Floats) -> None:
        if not len(misfit):
            return
        tied = [self._shape(row) for row in chunks[misfit <= misfit[0] + _TIE].tolist()]
        if self._best is not None and misfit[0] >= self._bound - _TIE:
            tied.append(self._best)
        self._best, self._bound = max(tied), min(self._bound, float(misfit[0]))

    def _shape(self, chosen: list[int]) -> Shape:
        by_dim = dict(zip(self._dims, chosen, strict=True))
        return tuple(by_dim.get(dim, n) for dim, n in enumerate(self._problem.lengths))


def _largest(members: tuple[RatioVariable, ...]) -> tuple[RatioVariable, ...]:
    """Without the variables whose chunk is never larger than that of another."""
    kept: list[RatioVariable] = []
    for member in sorted(set(members), key=lambda m: (-len(m.dims), -m.itemsize, m.dims)):
        if not any(
            other.itemsize >= member.itemsize
            and all(other.dims.count(dim) >= member.dims.count(dim) for dim in member.dims)
            for other in kept
        ):
            kept.append(member)
    return tuple(kept)


def _divisors(length: int) -> NDArray[np.int64]:
    """In rising order."""
    stop, step = math.isqrt(length) + 1, 2**20
    blocks = (np.arange(first, min(first + step, stop)) for first in range(1, stop, step))
    small = np.concatenate([block[length % block == 0] for block in blocks])
    return np.union1d(small, length // small)


def iterative_chunks(problem: RatioProblem) -> Shape | None:
    """The shape nearest the target in size, if it is within tolerance, ends included."""
    chunks = iterative_nearest(problem)[0]
    low, high = (problem.target * (1 + sign * problem.tolerance) for sign in (-1, 1))
    return chunks if low <= problem.nbytes(chunks) <= high else None


def iterative_nearest(problem: RatioProblem) -> list[Shape]:
    """The shapes on either side of the target, nearest first; the lower scale wins a tie."""
    scales = range(1, max(_scaled(problem, 1)) + 1)

    def first_within(nbytes: int) -> int:
        return bisect_left(
            scales, True, key=lambda s: problem.nbytes(_scaled(problem, s)) <= nbytes
        )

    below = first_within(problem.target)
    indexes = [below] if below < len(scales) else []
    if below > 0:
        indexes.insert(0, first_within(problem.nbytes(_scaled(problem, scales[below - 1]))))
    return problem.nearest_first(_scaled(problem, scales[index]) for index in indexes)


def _scaled(problem: RatioProblem, scale: int) -> Shape:
    return tuple(
        length if ratio == -1 else max(1, round(length / ratio / scale))
        for length, ratio in zip(problem.lengths, problem.ratios, strict=True)
    )
