"""Put the parts of a join in the order of their coordinate, and refuse those that overlap."""

import itertools
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from chunkwright.cf.coding import Coding
from chunkwright.errors import DataError
from chunkwright.model.messages import warn
from chunkwright.model.types import Values


class CoordinateRange(NamedTuple):
    """The stretch of the coordinate that one file covers, comparable across units."""

    location: str
    low: Any
    high: Any
    direction: int
    """1 if it rises, -1 if it falls, 0 for a single value."""
    text: str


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
    ends = np.array([values.min(), values.max()])
    low, high = ends.tolist() if ends.dtype.kind in "iuf" else ends
    text = f"{values[0]} to {values[-1]}"
    if units := coding.time_units:
        unrounded = [units.epoch_ns + Fraction(end) * units.unit_ns for end in (low, high)]
        low, high = units.instants(ends) or unrounded
        text += f" {units.text}"
    direction = int(values[-1] > values[0]) - int(values[-1] < values[0])
    return CoordinateRange(location, low, high, direction, text)


def ordering(ranges: Sequence[CoordinateRange | None]) -> list[int]:
    """Positions in the order to join them. Files with no range keep theirs, after the rest."""
    known = {index: each for index, each in enumerate(ranges) if each is not None}
    falls = any(each.direction < 0 for each in known.values())
    ranked = sorted(known, key=lambda index: known[index].low, reverse=falls)
    return ranked + [index for index in range(len(ranges)) if index not in known]


def _check_numbering(locations: Sequence[str]) -> None:
    """Warn if numbered files are in the order of text, as a pattern sorts them."""
    if list(locations) != sorted(locations):
        return
    for a, b in itertools.pairwise(locations):
        if _numbered(a) > _numbered(b):
            warn(
                f"the files have no coordinate to order them, so they are joined as given, with "
                f"{a!r} before {b!r}. If their numbers should decide, list them in that order."
            )
            return


def _numbered(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def check_order(
    ranges: Sequence[CoordinateRange | None], locations: Sequence[str], path: str | None
) -> None:
    """Refuse sorted files whose coordinate at `path` overlaps, or both rises and falls."""
    if not (known := [each for each in ranges if each is not None]):
        _check_numbering(locations)
    directed = {each.direction: each for each in known}
    if 1 in directed and -1 in directed:
        raise DataError(
            f"cannot join: {path!r} rises in {directed[1].location!r}, but falls in "
            f"{directed[-1].location!r}. Make the files agree."
        )
    for a, b in itertools.pairwise(known):
        if a.low <= b.high and b.low <= a.high:
            raise DataError(
                f"cannot join: {path!r} overlaps. It runs from {a.text} in {a.location!r}, and "
                f"from {b.text} in {b.location!r}. Leave one out, or trim it."
            )
