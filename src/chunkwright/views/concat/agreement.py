"""Whether parts agree on an array that the whole has only once, and by how much they differ."""

import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

import numpy as np

from chunkwright.cf.calendars import TimeUnits, date_text
from chunkwright.cf.coding import Coding
from chunkwright.cf.recoding import check_meanings
from chunkwright.errors import DataError
from chunkwright.model.grid import Box
from chunkwright.model.messages import listing, warn
from chunkwright.model.tree import split
from chunkwright.model.types import Values
from chunkwright.views.concat.backing import PartPool, Piece, comparable, slab_boxes
from chunkwright.views.concat.sorting import keys_of
from chunkwright.views.concat.steps import inserted, is_index, replaced
from chunkwright.views.concat.survey import Survey, refusal
from chunkwright.views.options import SourceOptions

_ROUNDING = 0.01
"""A tolerance is not offered for more than this share of a value, as it would hide a real fault."""


class Difference(NamedTuple):
    """The most by which two parts differ in an array, in the units of the first."""

    path: str
    size: float
    """Infinite if it is no number, as for text or a value that only one part has."""
    first: Piece
    other: Piece


class Agreement:
    """Applies `coord_tolerance` and `varying`, and refuses the differences that they leave."""

    def __init__(self, survey: Survey, options: SourceOptions, pool: PartPool) -> None:
        self._survey, self._options, self._pool = survey, options, pool
        self._refused: list[Difference] = []
        self._calendars: dict[str, set[str]] = {}

    def repeats(self, path: str, pieces: Sequence[Piece], *, in_steps: bool) -> bool:
        """Whether an array that lacks the dimension must gain it, as its pieces differ.

        `in_steps` says that its parts have one step each, where that needs no option.
        """
        first, *others = {id(piece): piece for piece in pieces}.values()
        varying, grid = self._options.varying, self._is_grid(path)
        if varying == "first" and not grid:
            return False
        pairs = ((first, other) for other in others)
        if (difference := self._largest(path, pairs, None)) is None:
            return False
        if (in_steps or varying == "repeat") and not grid and self._survey.dim is not None:
            return True
        self._refused.append(difference)
        return False

    def compare(
        self, path: str, axis: int, pieces: Sequence[Piece], others: Iterable[Piece | int]
    ) -> None:
        """Compare a joined array between two tracks. A number stands for steps that one lacks."""
        if self._options.varying == "first":
            return
        if difference := self._largest(path, _side_by_side(pieces, others), axis):
            self._refused.append(difference)

    def conclude(self) -> None:
        """Refuse, or else warn of what was let pass unasked."""
        if self._refused:
            raise self._refusal(min(self._refused, key=lambda each: not self._is_grid(each.path)))
        for path, calendars in self._calendars.items():
            if path not in self._survey.bounds:
                warn(
                    f"{path!r} has the same dates in the calendars {listing(sorted(calendars))}. "
                    "The result has that of the first file."
                )

    def _is_grid(self, path: str) -> bool:
        """Whether it places the cells of a dimension, so that another's would misplace them."""
        path = self._survey.bounds.get(path, path)
        return path in self._survey.specs and is_index(path, self._survey.specs[path])

    def _takes_tolerance(self, path: str) -> bool:
        """Without names for its axes, nothing tells a coordinate from other arrays."""
        dims = self._survey.specs[path].dims
        return path in self._survey.coordinates or (bool(dims) and not any(dims))

    def _largest(
        self, path: str, pairs: Iterable[tuple[Piece, Piece]], axis: int | None
    ) -> Difference | None:
        found = (Difference(path, self._measure(path, a, b, axis), a, b) for a, b in pairs)
        largest = max(found, key=lambda each: each.size, default=None)
        tolerance = self._options.coord_tolerance if self._takes_tolerance(path) else 0
        return largest if largest is not None and largest.size > tolerance else None

    def _measure(self, path: str, a: Piece, b: Piece, axis: int | None) -> float:
        if a.coding != b.coding:
            check_meanings(path, {a.coding: a.part.location, b.coding: b.part.location})
        shape = a.shape
        if axis is not None:
            shape = (inserted if a.step else replaced)(shape, axis, a.length)
        size = 0.0
        for box in slab_boxes(shape, a.coding.stored):
            x, y = (self._read(path, piece, box, axis) for piece in (a, b))
            if a.coding != b.coding or x.dtype != y.dtype or comparable(x) != comparable(y):
                size = max(size, self._distance(path, x, a.coding, y, b.coding))
        return size

    def _read(self, path: str, piece: Piece, box: Box, axis: int | None) -> Values:
        stored = self._pool.read(path, piece, box if axis is None else piece.own(box, axis))
        if axis is not None and piece.step:
            stored = np.broadcast_to(np.expand_dims(stored, axis), box.shape)
        return stored.ravel()

    def _distance(self, path: str, x: Values, ours: Coding, y: Values, theirs: Coding) -> float:
        if not {x.dtype.kind, y.dtype.kind} <= set("iuf"):
            text = {x.dtype.kind, y.dtype.kind} <= set("OSTU")
            x, y = (x.astype("O"), y.astype("O")) if text else (x, y)
            if not text and ours.stored != theirs.stored:
                return math.inf
            return 0.0 if comparable(x) == comparable(y.astype(x.dtype)) else math.inf
        (x, absent), (y, also_absent) = ours.decode(x), theirs.decode(y)
        if (absent != also_absent).any():
            return math.inf
        x, y = x[~absent], y[~absent]
        finite = np.isfinite(x).all() and np.isfinite(y).all()
        if ours.time_units and theirs.time_units and finite:
            return self._time_apart(path, x, ours.time_units, y, theirs.time_units)
        if {x.dtype.kind, y.dtype.kind} != {"f"} and 8 in (x.itemsize, y.itemsize):
            x, y = x.astype("O"), y.astype("O")  # No float holds every 64-bit integer.
        else:
            x, y = x.astype("f8"), y.astype("f8")
        unequal = x != y
        if not unequal.any():
            return 0.0
        return float(np.abs(x[unequal] - y[unequal]).max()) or 1.0

    def _time_apart(
        self, path: str, x: Values, ours: TimeUnits, y: Values, theirs: TimeUnits
    ) -> float:
        pairs = list(zip(keys_of(x, ours), keys_of(y, theirs), strict=True))
        if ours.shares_dates(theirs, min(map(min, pairs), default=math.inf)):
            return float(max((abs(a - b) for a, b in pairs), default=0) / ours.unit_ns)
        if not (ours.reference and theirs.reference):
            return math.inf
        for a, b in pairs:
            same_second = date_text(int(a), ours.calendar) == date_text(int(b), theirs.calendar)
            if not same_second or (a - b) % 10**9:
                return math.inf
        self._calendars.setdefault(path, set()).update((ours.calendar, theirs.calendar))
        return 0.0

    def _in_one_track(self, difference: Difference) -> bool:
        """Whether the two parts hold the same joined arrays, and so different steps."""
        parts, axes = (difference.first.part, difference.other.part), self._survey.axes.keys()
        held = [axes & each.pieces.keys() for each in self._survey.summaries if each.part in parts]
        return held[0] == held[-1]

    def _sample(self, path: str, piece: Piece) -> Values:
        box = next(slab_boxes(piece.shape, piece.coding.stored))
        values, absent = piece.coding.decode(self._pool.read(path, piece, box).ravel())
        return values[~absent & np.isfinite(values)].astype("f8")

    def _is_reversed(self, difference: Difference) -> bool:
        path, size, first, other = difference
        if size == math.inf or not is_index(path, self._survey.specs[path]):
            return False
        x, y = self._sample(path, first), self._sample(path, other)
        if x.shape != y.shape or first.coding.time_units != other.coding.time_units:
            return False
        return bool(abs(x - y[::-1]).max() < size * _ROUNDING)

    def _may_be_rounding(self, difference: Difference) -> bool:
        """Whether it is small beside a grid's cells, or else beside the values themselves."""
        path, size, first, _ = difference
        values = np.unique(self._sample(path, first))
        if self._is_grid(path) and len(values) > 1:
            return bool(size < np.diff(values).max() / 2)
        return bool(size <= _ROUNDING * max(abs(values).max(initial=0), 1))

    def _refusal(self, difference: Difference) -> DataError:
        path, size, first, other = difference
        dim, ways = self._survey.dim, []
        amount = f"by up to {size:.3g}" if size < math.inf else _kind(first.coding, other.coding)
        if not self._is_grid(path):
            ways.append("take the first file's with varying (--varying first)")
            if dim is not None and path not in self._survey.axes and self._in_one_track(difference):
                ways.append(f"give it the dimension {dim!r} (--varying repeat)")
            ways.append("leave it out with drop (--drop)")
        else:
            name = split(self._survey.bounds.get(path, path))[1]
            if self._options.concat is None:
                ways.append(f"join the files along it with concat (--concat {name})")
            ways.append(f"take a range in which they agree with sel (--sel {name}=A..B)")
            ways.append("leave it out with drop (--drop) if the cells match all the same")
        way = ", ".join(ways[:-1]) + ", or " * (len(ways) > 1) + ways[-1]
        if self._is_reversed(difference):
            amount, name = "in their order, which is reversed", split(path)[1]
            way = f"turn some of the files round first, with --into FOLDER --isel {name}=::-1"
        elif size < math.inf and self._takes_tolerance(path) and self._may_be_rounding(difference):
            sizes = (each.size for each in self._refused if self._is_grid(each.path))
            most = max([size, *filter(math.isfinite, sizes)])
            enough = Context(2, ROUND_CEILING).create_decimal(repr(most))
            way = (
                "if that is only rounding, allow it with coord_tolerance (--coord-tolerance "
                f"{float(enough):g}). Otherwise {way}"
            )
        cause = (
            f"{path!r} has one set of values in {first.part.location!r}, but another in "
            f"{other.part.location!r}. They differ {amount}. {way[0].upper()}{way[1:]}."
        )
        if more := sorted({each.path for each in self._refused} - {path}):
            cause += f" These differ too: {listing(map(repr, more))}."
        return refusal(dim, cause)


def _kind(ours: Coding, theirs: Coding) -> str:
    """What a difference that has no size lies in."""
    a, b = ours.time_units, theirs.time_units
    if a and b and a.calendar != b.calendar:
        return f"in their dates, which are of the calendars {a.calendar} and {b.calendar}"
    numeric = {ours.stored.kind, theirs.stored.kind} <= set("iuf")
    return "in which cells are missing or infinite" if numeric else "in content"


def _side_by_side(
    pieces: Sequence[Piece], others: Iterable[Piece | int]
) -> Iterator[tuple[Piece, Piece]]:
    """Cut two tracks at the ends of the pieces of both, and pair what they have."""
    ours, used = iter(pieces), 0
    piece = next(ours)
    for other in others:
        done, length = 0, other if isinstance(other, int) else other.length
        while done < length:
            while used == piece.length:
                if (following := next(ours, None)) is None:
                    return
                piece, used = following, 0
            count = min(length - done, piece.length - used)
            if not isinstance(other, int) and other.part is not piece.part:
                yield piece.cut(used, count), other.cut(done, count)
            done, used = done + count, used + count
