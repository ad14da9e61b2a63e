"""The order of the steps of a join: of whole parts by their coordinate, or step by step."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from chunkwright.cf.calendars import TimeUnits, date_text
from chunkwright.cf.coding import Coding
from chunkwright.errors import DataError
from chunkwright.model.messages import warn
from chunkwright.model.types import Values

OVERLAP_WAYS = (
    "Take each step from the first or the last source that has it with overlap (--overlap first, "
    "--overlap last), or every step in the order given (--overlap keep)."
)
_SAME_STEPS = (
    " As they cover the same range, first or last may lose a whole file. If they are members or "
    "runs, give them a dimension with stack (--stack member), and labels that tell them apart."
)
_FAR = 10


class Run(NamedTuple):
    """Steps that follow one another, both in the part of this number and in the whole."""

    part: int
    start: int
    length: int


class CoordinateRange(NamedTuple):
    """The stretch of the coordinate that one file covers, comparable across units."""

    location: str
    low: Any
    high: Any
    direction: int
    """1 if it rises, -1 if it falls, 0 for a single value."""
    units: TimeUnits | None

    @property
    def text(self) -> str:
        ends = (self.high, self.low) if self.direction < 0 else (self.low, self.high)
        return " to ".join(key_text(end, self.units) for end in ends)


def keys_of(values: Values, units: TimeUnits | None) -> list[Any]:
    """Decoded values of a coordinate, in terms that compare across files."""
    if units is None:
        return values.tolist() if values.dtype.kind in "iuf" else list(values)
    exact = (units.epoch_ns + Fraction(each) * units.unit_ns for each in values.tolist())
    return units.instants(values) or list(exact)


def key_text(key: Any, units: TimeUnits | None) -> str:
    """One of `keys_of` as a message gives it."""
    if units is not None and units.reference:
        return date_text(int(key), units.calendar)
    if units is not None:
        return f"{float(key / units.unit_ns):.10g} {units.text}"
    return f"{key:.10g}" if isinstance(key, float) else str(key)


def coordinate_range(
    stored: Values, coding: Coding, path: str, location: str
) -> CoordinateRange | None:
    """Measure a coordinate. None if it is empty, or is text and so has no order of its own."""
    if not stored.size or stored.dtype.kind not in "iufMm":
        return None
    values, absent = coding.decode(stored)
    if absent.any() or not np.isfinite(values).all():
        raise DataError(
            f"cannot put {location!r} in order: its coordinate {path!r} has missing values. "
            "Leave the file out, or mend it."
        )
    low, high = keys_of(np.array([values.min(), values.max()]), coding.time_units)
    direction = int(values[-1] > values[0]) - int(values[-1] < values[0])
    return CoordinateRange(location, low, high, direction, coding.time_units)


def ordering(ranges: Sequence[CoordinateRange | None], *, reverse: bool) -> list[int]:
    """Positions in the order to join them. Files with no range keep theirs, after the rest."""
    known = {index: each for index, each in enumerate(ranges) if each is not None}
    ranked = sorted(known, key=lambda index: known[index].low, reverse=reverse)
    return ranked + [index for index in range(len(ranges)) if index not in known]


def check_numbering(locations: Sequence[str], cause: str) -> None:
    """Warn if numbered files are in the order of text, as a pattern sorts them."""
    if list(locations) != sorted(locations):
        return
    for a, b in itertools.pairwise(locations):
        if _numbered(a) > _numbered(b):
            warn(
                f"{cause}, with {a!r} before {b!r}. If their numbers should decide, list them in "
                "that order."
            )
            return


def _numbered(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def check_directions(ranges: Iterable[CoordinateRange | None], path: str) -> None:
    """Refuse a coordinate that both rises and falls."""
    directed = {each.direction: each for each in ranges if each is not None}
    if 1 in directed and -1 in directed:
        raise DataError(
            f"cannot join: {path!r} rises in {directed[1].location!r}, but falls in "
            f"{directed[-1].location!r}. Sort the steps with overlap (--overlap first), or take "
            "them in the order given (--overlap keep)."
        )


def check_apart(ranges: Iterable[CoordinateRange | None], path: str) -> None:
    """Refuse sorted files whose coordinates overlap."""
    for a, b in itertools.pairwise(filter(None, ranges)):
        if a.low <= b.high and b.low <= a.high:
            if a.location == b.location:
                raise DataError(
                    f"cannot join: {path!r} overlaps, as {a.location!r} is among the sources "
                    "twice. Name it once."
                )
            shared = a._replace(low=max(a.low, b.low), high=min(a.high, b.high))
            where = f"from {shared.text}"
            if shared.low == shared.high:
                where = f"at {key_text(shared.low, a.units)}"
            raise DataError(
                f"cannot join: {path!r} overlaps {where}. It runs from {a.text} in {a.location!r}, "
                f"and from {b.text} in {b.location!r}. {OVERLAP_WAYS}"
                + _SAME_STEPS
                * ((a.low, a.high) == (b.low, b.high))
            )


def rounded_steps(steps: Iterable[tuple[Any, float]]) -> dict[Any, Any]:
    """Find keys that are another's but for rounding. Each comes with how far off it may be.

    Two count as one step only if all others are far away. The more exact key then stands for both.
    """
    errors = dict(sorted(steps, reverse=True))
    keys = [-math.inf, *sorted(errors), math.inf]
    found = {}
    for before, a, b, after in zip(keys, keys[1:], keys[2:], keys[3:], strict=False):
        if b - a < min(errors[a] + errors[b], (a - before) / _FAR, (after - b) / _FAR):
            exact, rounded = sorted((a, b), key=errors.__getitem__)
            found[rounded] = exact
    return found


def runs_of(steps: Iterable[tuple[int, int]]) -> list[Run]:
    """Gather steps, each a part's number and a position in that part."""
    together = itertools.groupby(enumerate(steps), lambda each: (each[1][0], each[1][1] - each[0]))
    return [Run(*next(group)[1], 1 + sum(1 for _ in group)) for _, group in together]
