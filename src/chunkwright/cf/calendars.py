"""CF time units, in whole nanoseconds and Python's unbounded integers, so that nothing rounds."""

import math
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from chunkwright.model.types import Values

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNIT_WORDS = {
    _DAY: "days day d",
    3600 * _SECOND: "hours hour h hr hrs",
    60 * _SECOND: "minutes minute min mins",
    _SECOND: "seconds second s sec secs",
    10**6: "milliseconds millisecond ms msec msecs millisec millisecs",
    10**3: "microseconds microsecond us usec usecs microsec microsecs",
    1: "nanoseconds nanosecond ns",
}
_UNITS = {words.split()[0]: unit_ns for unit_ns, words in _UNIT_WORDS.items()}
_SPELLINGS = {word: unit_ns for unit_ns, words in _UNIT_WORDS.items() for word in words.split()}
_REAL_CALENDARS = ("standard", "proleptic_gregorian")
_MONTH_LENGTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_PATTERN = re.compile(
    r"""\s*(?P<unit>[a-z]+)\s+since\s+(?P<reference>
        (?P<year>[+-]?\d{1,6})(-(?P<month>\d\d?)(-(?P<day>\d\d?))?)?
        ((t|\s+)(?P<hour>\d\d?)(:(?P<minute>\d\d?)(:(?P<second>\d\d?(\.\d*)?))?)?)?
        \s*(z|utc|gmt)?
        \s*((?P<sign>[+-]|(?<=\s))(?P<zone_hour>\d\d?)(:?(?P<zone_minute>\d\d))?)?
    )\s*""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


@dataclass(frozen=True, slots=True)
class TimeUnits:
    """What "hours since 1990-01-01" means. Two spellings of one meaning are equal."""

    unit_ns: int
    epoch_ns: int
    calendar: str
    reference: str = field(compare=False)
    text: str = field(compare=False)

    def instants(self, counts: Values) -> list[int] | None:
        """The moment that each count stands for, or None if one is no whole nanosecond."""
        if counts.dtype.kind != "f":
            return [self.epoch_ns + count * self.unit_ns for count in counts.ravel().tolist()]
        if not np.isfinite(counts).all():
            return None
        instants = []
        gaps = np.abs(np.spacing(counts)).ravel().tolist()
        for count, gap in zip(counts.ravel().tolist(), gaps, strict=True):
            elapsed = _elapsed_ns(count, gap, self.unit_ns)
            if elapsed is None:
                return None
            instants.append(self.epoch_ns + elapsed)
        return instants

    def counts(self, instants: list[int], dtype: np.dtype[Any]) -> Values:
        """Invert `instants`, for moments that `TimeSpan.fits` these units and this type."""
        elapsed = [instant - self.epoch_ns for instant in instants]
        if dtype.kind == "f":
            return np.array([each / self.unit_ns for each in elapsed], dtype)
        return np.array([each // self.unit_ns for each in elapsed], dtype)

    def and_finer(self) -> list["TimeUnits"]:
        """These units, then the same epoch in ever smaller units."""
        since = self.reference and f" since {self.reference}"
        finer = [
            replace(self, unit_ns=unit_ns, text=name + since)
            for name, unit_ns in _UNITS.items()
            if unit_ns < self.unit_ns
        ]
        return [self, *finer]

    def shares_dates(self, other: "TimeUnits", earliest_ns: float) -> bool:
        """Whether both calendars give the same date to every moment from `earliest_ns` on."""
        real = self.calendar in _REAL_CALENDARS and other.calendar in _REAL_CALENDARS
        reform_ns = _day_number("proleptic_gregorian", 1582, 10, 15) * _DAY
        return self.calendar == other.calendar or (real and earliest_ns >= reform_ns)


@dataclass(slots=True)
class TimeSpan:
    """Enough about any number of moments to tell which units and types hold them all exactly."""

    epoch_ns: int
    step_ns: int = 0
    low_ns: int = 0
    high_ns: int = 0
    """These three are counted from the epoch. The step divides every moment."""

    def add(self, instants: list[int]) -> None:
        elapsed = [instant - self.epoch_ns for instant in instants]
        self.step_ns = math.gcd(self.step_ns, *elapsed)
        self.low_ns = min([self.low_ns, *elapsed])
        self.high_ns = max([self.high_ns, *elapsed])

    def fits(self, unit_ns: int, dtype: np.dtype[Any]) -> bool:
        """Whether a count of that unit, in that type, is exact for every moment."""
        parts = Fraction(self.step_ns, unit_ns).denominator
        low, high = Fraction(self.low_ns, unit_ns), Fraction(self.high_ns, unit_ns)
        if dtype.kind == "f":
            digits: int = 2 ** (np.finfo(dtype).nmant + 1)
            return parts.bit_count() == 1 and max(-low, high) * parts <= digits
        return parts == 1 and np.iinfo(dtype).min < low and high <= np.iinfo(dtype).max


def parse_time_units(units: object, calendar: object) -> TimeUnits | None:
    """Parse units of time. None for others, and for those with no exact length, as most months."""
    if isinstance(units, str) and units in _UNITS:
        return TimeUnits(_UNITS[units], 0, "none, being a duration", "", units)
    match = _PATTERN.fullmatch(units) if isinstance(units, str) else None
    if match is None:
        return None
    name, unit = calendar_name(calendar), match["unit"].lower()
    is_month = name == "360_day" and unit in ("month", "months")
    unit_ns = 30 * _DAY if is_month else _SPELLINGS.get(unit)
    try:
        day = _day_number(name, *(int(match[part] or 1) for part in ("year", "month", "day")))
    except ValueError:
        return None
    zone = 60 * int(match["zone_hour"] or 0) + int(match["zone_minute"] or 0)
    minutes = 60 * int(match["hour"] or 0) + int(match["minute"] or 0)
    minutes += zone if match["sign"] == "-" else -zone
    epoch_ns = day * _DAY + (60 * minutes + Fraction(match["second"] or 0)) * _SECOND
    if unit_ns is None or epoch_ns.denominator != 1:
        return None
    return TimeUnits(unit_ns, int(epoch_ns), name, match["reference"].strip(), match.string)


def _elapsed_ns(count: float, gap: float, unit_ns: int) -> int | None:
    """Convert a count to nanoseconds. `gap` is the distance from it to the next float.

    A float cannot hold 1/24 of a day, so it stands for the whole microsecond next to it. Readers
    round likewise, and see the same moment.
    """
    numerator, denominator = count.as_integer_ratio()
    if denominator == 1:
        return numerator * unit_ns
    exact = Fraction(numerator * unit_ns, denominator)
    for tick_ns in (1000, 1):
        nearest = round(exact / tick_ns) * tick_ns
        if abs(exact - nearest) <= 2 * gap * unit_ns:
            return nearest
    return None


def _day_number(calendar: str, year: int, month: int, day: int) -> int:
    """Days since a fixed one, which the Julian and Gregorian calendars have in common."""
    if calendar in ("standard", "julian"):
        if year == 0 or (calendar == "standard" and (year, month) == (1582, 10) and 4 < day < 15):
            raise ValueError("the calendar skips that date")
        year += year < 0
    if calendar == "standard":
        calendar = "julian" if (year, month, day) < (1582, 10, 15) else "proleptic_gregorian"
    start = _year_start(calendar, year)
    lengths = [30] * 12 if calendar == "360_day" else list(_MONTH_LENGTHS)
    lengths[1] += _year_start(calendar, year + 1) - start == 366
    if not (1 <= month <= 12 and 1 <= day <= lengths[month - 1]):
        raise ValueError("the calendar has no such date")
    return start + sum(lengths[: month - 1]) + day - 1


def _year_start(calendar: str, year: int) -> int:
    past = year - 1
    match calendar:
        case "proleptic_gregorian":
            return 365 * past + past // 4 - past // 100 + past // 400
        case "julian":
            return 365 * past + past // 4 - 2
        case "noleap":
            return 365 * past
        case "all_leap":
            return 366 * past
        case "360_day":
            return 360 * past
    raise ValueError("the calendar is unknown")


def calendar_name(calendar: object) -> str:
    name = str(calendar or "standard").strip().lower()
    return _CALENDARS.get(name, name)
