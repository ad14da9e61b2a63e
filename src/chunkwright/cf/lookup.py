"""Find the positions that labels stand for in a coordinate: numbers, dates, longitudes or text."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from chunkwright.cf.calendars import TimeUnits, date_text, parse_time_units, period
from chunkwright.cf.coding import Coding
from chunkwright.errors import OptionError
from chunkwright.model.messages import listing
from chunkwright.model.types import Values

_EAST = {"degrees_east", "degree_east", "degrees_e", "degree_e", "degreese", "degreee"}
_TURN = 360


class Found(NamedTuple):
    """The positions that a label stands for, in the order of the result."""

    positions: Values
    single: bool = False
    """The label is that of one position, so the dimension goes."""
    shifts: Values | None = None
    """For longitudes across the seam, the whole turns to add to each so that they stay in order."""


class Coordinate(ABC):
    """The values of one coordinate. `label` names it in messages."""

    def __init__(self, values: Values, present: Values, label: str) -> None:
        self.values, self.present, self.label = values, present, label

    def find(self, wanted: Any) -> Found:
        """Look up a label, a list of labels, or an inclusive slice. Each must match something."""
        if isinstance(wanted, slice):
            found = self._range(wanted.start, wanted.stop)
            if not found.positions.size:
                raise self.empty(wanted, self.extent)
            every = slice(None, None, wanted.step)
            shifts = None if found.shifts is None else found.shifts[every]
            return Found(found.positions[every], shifts=shifts)
        each = [self._one(label) for label in (wanted if isinstance(wanted, list) else [wanted])]
        positions = np.concatenate(each)
        single = not isinstance(wanted, list) and positions.size == 1 and self._is_point(wanted)
        return Found(positions, single)

    def matching(self, wanted: Any) -> Values:
        """The positions that `find` would choose from, in the coordinate's order. May be none."""
        if isinstance(wanted, slice):
            return np.sort(self._range(wanted.start, wanted.stop).positions)
        labels = wanted if isinstance(wanted, list) else [wanted]
        return np.unique(np.concatenate([self._equal(label) for label in labels]))

    def empty(self, wanted: Any, extent: str) -> OptionError:
        if isinstance(wanted, slice):
            wanted = "..".join(
                "" if end is None else str(end) for end in (wanted.start, wanted.stop)
            )
        return OptionError(f"the selection {wanted} is empty: {self.label} {extent}.")

    @property
    def ends(self) -> list[tuple[Any, str]]:
        """The least and the greatest value, each in a form that sorts across files, and as text."""
        values = self.values[self.present]
        return [self._end(each) for each in np.sort(values)[[0, -1]]] if values.size else []

    @property
    def extent(self) -> str:
        return extent_of(self.ends)

    def _one(self, label: Any) -> Values:
        if not (positions := self._equal(label)).size:
            raise self.empty(label, self.extent + self._nearest(label))
        return positions

    def _equal(self, label: Any) -> Values:
        return self._range(label, label).positions

    def _is_point(self, label: Any) -> bool:
        return True

    def _nearest(self, label: Any) -> str:
        return ""

    def _end(self, value: Any) -> tuple[Any, str]:
        return value, str(value)

    @abstractmethod
    def _range(self, first: Any, last: Any) -> Found:
        """The positions between two labels, which may come in either order. None is no limit."""


def extent_of(ends: list[tuple[Any, str]]) -> str:
    """Say how far the `ends` of some coordinates reach."""
    return f"runs from {min(ends)[1]} to {max(ends)[1]}" if ends else "has no values"


class _Numbers(Coordinate):
    def _range(self, first: Any, last: Any) -> Found:
        low, high = self._number(first, -math.inf), self._number(last, math.inf)
        return Found(np.flatnonzero(self._between(self.values, *sorted([low, high]))))

    def _between(self, values: Values, low: float, high: float) -> Values:
        if values.dtype.kind == "f":
            slack = self._slack()
            values, low, high = values.astype("f8"), low - slack, high + slack
        inside: Values = self.present & (values >= low) & (values <= high)
        return inside

    def _slack(self) -> float:
        """How far rounding may have moved a value from the decimal that a user knows it by."""
        values = np.unique(self.values[self.present & np.isfinite(self.values)]).astype("f8")
        if self.values.dtype.kind != "f" or np.array_equal(values, values.round()):
            return 0.0
        with np.errstate(over="ignore"):
            single = np.array_equal(values, values.astype("f4"))
        error = float(np.finfo("f4").eps) if single else 1e-12
        step = np.diff(values).min(initial=math.inf)
        return float(min(error * np.abs(values).max(), step / 100))

    def _number(self, label: Any, default: float) -> float:
        if label is None:
            return default
        if isinstance(label, np.timedelta64 | timedelta):
            raise OptionError(f"give {label} as a number in the units of {self.label}.")
        try:
            if isinstance(label, Integral) or str(label).lstrip("+-").isdecimal():
                return int(label)
            if math.isfinite(number := float(label)):
                return number
        except (TypeError, ValueError):
            pass
        raise OptionError(
            f"{label!r} is no number, and {self.label} {self.extent}. Write a range as 40..60."
        )

    def _nearest(self, label: Any) -> str:
        if not (values := self.values[self.present]).size:
            return ""
        nearest = values[np.abs(values.astype("f8") - self._number(label, 0)).argmin()]
        return f", and comes nearest at {nearest!s}"


class _Uncounted(_Numbers):
    """Times in units or a calendar with no arithmetic, where a year must not pass for a count."""

    def _number(self, label: Any, default: float) -> float:
        if isinstance(label, str):
            raise OptionError(
                f"cannot select {label!r} from {self.label}: its units or its calendar give no "
                "exact dates. Select by position, with isel (--isel)."
            )
        return super()._number(label, default)


class Longitudes(_Numbers):
    """A range runs eastward from its first end, wherever the grid has its seam.

    Those of an `axis` are put in order. Those of stations or a track keep their order and values.
    """

    def __init__(self, values: Values, present: Values, label: str, *, axis: bool) -> None:
        super().__init__(values, present, label)
        self._axis = axis

    def _range(self, first: Any, last: Any) -> Found:
        if first is None or last is None or not self.present.any():
            return super()._range(first, last)
        west, east = self._number(first, 0), self._number(last, 0)
        present = self.values[self.present]
        falls = self._axis and np.mean([0.5, *(present[1:] < present[:-1])]) > 0.5
        if west > east and falls:
            west, east = east, west
        elif west > east:
            west, east = (west - _TURN, east) if west > _TURN / 2 else (west, east + _TURN)
        plain = self._between(self.values, west, east)
        values = np.where(self.present, self.values, 0).astype("f8")
        shifts = np.ceil((west - self._slack() - values) / _TURN) * _TURN
        if plain.sum() == present.size:
            return Found(np.flatnonzero(plain))
        inside = np.flatnonzero(self.present & (values + shifts <= east + self._slack()))
        if not self._axis:
            return Found(inside)
        # A grid may give the seam at both ends, and then the one that needs no shift is taken.
        inside = inside[np.argsort(shifts[inside] != 0, kind="stable")]
        inside = inside[np.unique((values + shifts)[inside], return_index=True)[1]]
        if np.unique(shifts[inside]).size < 2:
            return Found(np.sort(inside))
        inside = inside[::-1] if falls else inside
        return Found(inside, shifts=shifts[inside])


class _Dates(Coordinate):
    """A partial date stands for all of its year, month, day, hour, minute or second."""

    def __init__(self, values: Values, present: Values, label: str, units: TimeUnits) -> None:
        super().__init__(values, present, label)
        self._units = units

    def _range(self, first: Any, last: Any) -> Found:
        ends = [
            None if end is None else self._period(end, first is not last) for end in (first, last)
        ]
        early, late = sorted(filter(None, ends)) if all(ends) else ends
        if early and late and ends[0] and ends[1] and ends[0][0] < ends[1][1]:
            early, late = ends  # As in 1991-06..1991, one end may lie within the other.
        inside = self.present.copy()
        if early:
            inside &= self._from(early[0])
        if late:
            inside &= ~self._from(late[1])
        return Found(np.flatnonzero(inside))

    def _from(self, instant: int) -> Values:
        """Where the coordinate has reached a moment. Only close calls need exact arithmetic."""
        units, counts = self._units, self.values.astype("f8")
        limit = (instant - units.epoch_ns) / units.unit_ns
        reached: Values = counts >= limit
        close = np.abs(counts - limit) <= abs(limit) * 1e-15 + 1000 / units.unit_ns
        for position in np.flatnonzero(close & self.present):
            if exact := units.instants(self.values[position : position + 1]):
                reached[position] = exact[0] >= instant
        return reached

    def _period(self, label: Any, bounding: bool) -> tuple[int, int]:
        if isinstance(label, Real):
            raise OptionError(
                f"{label!r} could be a year or a count of {self._units.text}, as {self.label} "
                "holds dates. Give a date as text, such as '1991' or '1991-06-30'."
            )
        text = label.isoformat() if hasattr(label, "isoformat") else str(label)
        try:
            start, stop = period(text, self._units.calendar, bounding=bounding)
        except ValueError as error:
            raise OptionError(
                f"{text!r} is no date of the {self._units.calendar} calendar: {error}. "
                f"{self.label} {self.extent}. Write a range as 1991..1992-06."
            ) from None
        return (start, start + 1) if self._is_point(label) else (start, stop)

    def _is_point(self, label: Any) -> bool:
        """Whether it is a moment. Text, and a date with no time of day, are periods."""
        return hasattr(label, "hour") or isinstance(label, np.datetime64)

    def _end(self, value: Any) -> tuple[Any, str]:
        units = self._units
        (instant,) = units.instants(np.array([value])) or [
            units.epoch_ns + round(float(value) * units.unit_ns)
        ]
        return instant, date_text(instant, units.calendar)


class _Text(Coordinate):
    def _range(self, first: Any, last: Any) -> Found:
        """Text has no order of its own, so a range runs from one label's place to the other's."""
        low = 0 if first is None else self._one(first)[0]
        high = len(self.values) - 1 if last is None else self._one(last)[-1]
        return Found(np.arange(min(low, high), max(low, high) + 1))

    def _equal(self, label: Any) -> Values:
        return np.flatnonzero(self.values == _text(label))

    def matching(self, wanted: Any) -> Values:
        return (
            np.arange(len(self.values)) if isinstance(wanted, slice) else super().matching(wanted)
        )

    @property
    def extent(self) -> str:
        return f"has {listing(map(repr, self.values), 8) or 'no values'}"


def read_coordinate(
    stored: Values, coding: Coding, attrs: Mapping[str, Any], name: str, label: str, *, axis: bool
) -> Coordinate:
    """Understand a coordinate's stored values. Characters along a second axis are text.

    An `axis` is named like its dimension. Any other is one of many things known of each position.
    """
    kind = stored.dtype.kind
    if kind in "OSTU":
        rows = (row.tobytes().rstrip(b"\0 ") for row in stored) if stored.ndim > 1 else stored
        return _Text(np.array([*map(_text, rows)], object), np.ones(len(stored), bool), label)
    if kind == "M":
        unit = np.datetime_data(stored.dtype)[0]
        unit = unit if unit in ("ms", "us", "ns") else "s"
        units = parse_time_units(f"{unit} since 1970-01-01", "proleptic_gregorian")
        assert units is not None
        return _Dates(stored.astype(f"M8[{unit}]").view("i8"), ~np.isnat(stored), label, units)
    if kind not in "iuf":
        raise OptionError(f"{label} holds {stored.dtype}. Select by position, with isel (--isel).")
    values, absent = coding.decode(stored)
    if coding.time_units and coding.time_units.reference:
        return _Dates(values, np.isfinite(values) & ~absent, label, coding.time_units)
    unit = _text(attrs.get("units", "")).strip().lower()
    named = (
        "longitude" in (name.lower(), _text(attrs.get("standard_name"))) or name.lower() == "lon"
    )
    # Model grids also call a count of columns, or a distance, "lon".
    angles = unit in ("degree", "degrees") or (not unit and (abs(values[~absent]) <= _TURN).all())
    if unit in _EAST or (named and angles):
        return Longitudes(values, np.isfinite(values) & ~absent, label, axis=axis)
    return (_Uncounted if " since " in unit else _Numbers)(values, ~absent, label)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
