"""CF time units, in whole nanoseconds and Python's unbounded integers, so that nothing rounds."""

import bisect
import math
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from chunkwright.model.frozen import frozen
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
_MONTH = 30 * _DAY
_MONTH_UNITS = {"years": 12 * _MONTH, "months": _MONTH}
_BY_MONTHS = ", counted in months from day "
"""Uneven months are counted as if each had 30 days, which keeps every date in its own month.

That is a calendar of its own, and one for each day on which the months start. So such a count is
never converted to days, or to months that start on another day.
"""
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
_DATE = re.compile(
    r"""(?P<year>[+-]?\d{4}(?=\d{4}(t|\s|$)|\d\d$|$)|[+-]?\d{1,6}(?=[-/]))
        ((?P<dash>[-/]?)(?P<month>\d\d?)((?P=dash)(?P<day>\d\d?)
        ((t|\s+)(?P<hour>\d\d?)(:?(?P<minute>\d\d)(:?(?P<second>\d\d)(\.(?P<part>\d{1,9}))?)?)?
        \s*(z|utc|(?P<sign>[+-])(?P<zone_hour>\d\d)(:?(?P<zone_minute>\d\d))?)?)?)?)?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


@frozen
class TimeUnits:
    """What "hours since 1990-01-01" means. Two spellings of one meaning are equal."""

    unit_ns: int
    epoch_ns: int
    calendar: str
    reference: str = field(compare=False)
    text: str = field(compare=False)

    @property
    def uneven(self) -> bool:
        """Whether it counts months or years that differ in length."""
        return _BY_MONTHS in self.calendar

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
            for name, unit_ns in (_MONTH_UNITS if self.uneven else _UNITS).items()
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
    """Parse units of time. None for others, and in a calendar that we cannot count in."""
    if isinstance(units, str) and units in _UNITS:
        return TimeUnits(_UNITS[units], 0, "none, being a duration", "", units)
    match = _PATTERN.fullmatch(units) if isinstance(units, str) else None
    if match is None:
        return None
    name, unit = calendar_name(calendar), match["unit"].lower()
    months_ns = _MONTH_UNITS.get(f"{unit.removesuffix('s')}s")
    unit_ns, uneven = months_ns or _SPELLINGS.get(unit), months_ns and name != "360_day"
    date = [int(match[part] or 1) for part in ("year", "month", "day")]
    try:
        day = _day_number("360_day" if uneven else name, *date)
    except ValueError:
        return None
    zone = 60 * int(match["zone_hour"] or 0) + int(match["zone_minute"] or 0)
    minutes = 60 * int(match["hour"] or 0) + int(match["minute"] or 0)
    minutes += zone if match["sign"] == "-" else -zone
    epoch_ns = day * _DAY + (60 * minutes + Fraction(match["second"] or 0)) * _SECOND
    if unit_ns is None or epoch_ns.denominator != 1:
        return None
    if uneven:
        name += _BY_MONTHS + date_text(int(epoch_ns) % _MONTH, "360_day")[8:].removeprefix("0")
    return TimeUnits(unit_ns, int(epoch_ns), name, match["reference"].strip(), match.string)


def period(text: str, calendar: str, *, bounding: bool = False) -> tuple[int, int]:
    """The first moment of a date such as "1991-06", and the first after it. Else a ValueError.

    As the end of a range, which is `bounding`, a day that only the real calendar has lies
    between its month and the next: "1991-12-31" ends a year of 360 days too.
    """
    match = _DATE.fullmatch(text.strip())
    if match is None or len(match["year"]) < 3:
        raise ValueError("write the year first, in four digits, as in 1991-06-30T12:00")
    year, month, day = (int(match[part] or 1) for part in ("year", "month", "day"))
    following = year + 1 + (year == -1 and calendar in ("standard", "julian"))
    after = (year, month + 1) if match["month"] and month < 12 else (following, 1)
    try:
        start = _day_number(calendar, year, month, day) * _DAY
    except ValueError:
        if not bounding or day < 29:
            raise
        _day_number("proleptic_gregorian", year, month, day)
        return (_day_number(calendar, *after, 1) * _DAY,) * 2
    if not match["day"]:
        return start, _day_number(calendar, *after, 1) * _DAY
    length = _DAY
    for part, count in (("hour", 24), ("minute", 60), ("second", 60)):
        if match[part]:
            if int(match[part]) >= count:
                raise ValueError("a day has no such time")
            length //= count
            start += int(match[part]) * length
    if match["part"]:
        length //= 10 ** len(match["part"])
        start += int(match["part"]) * length
    zone = 60 * _SECOND * (60 * int(match["zone_hour"] or 0) + int(match["zone_minute"] or 0))
    start += zone if match["sign"] == "-" else -zone
    return start, start + length


def date_text(instant: int, calendar: str) -> str:
    """A moment as "1991-06-30", with the time of day to the second unless that is midnight."""
    number, rest = divmod(instant, _DAY)
    julian = calendar == "julian"
    if calendar == "standard":
        julian = number < _day_number(calendar, 1582, 10, 15)
        calendar = "julian" if julian else "proleptic_gregorian"
    years = range(min(number // 360, 0) - 1, max(number // 360, 0) + 3)
    year = years[bisect.bisect(years, number, key=lambda each: _year_start(calendar, each)) - 1]
    year -= julian and year < 1  # There is no year 0.
    starts = [_day_number(calendar, year, month, 1) for month in range(1, 13)]
    month = bisect.bisect(starts, number)
    date = f"{year:0{4 + (year < 0)}}-{month:02}-{number - starts[month - 1] + 1:02}"
    minutes, second = divmod(rest // _SECOND, 60)
    return f"{date}T{minutes // 60:02}:{minutes % 60:02}:{second:02}" if rest else date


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
    lengths = [30] * 12 if calendar == "360_day" or _BY_MONTHS in calendar else list(_MONTH_LENGTHS)
    lengths[1] += _year_start(calendar, year + 1) - start == 366
    if not (1 <= month <= 12 and 1 <= day <= lengths[month - 1]):
        raise ValueError("the calendar has no such date")
    return start + sum(lengths[: month - 1]) + day - 1


def _year_start(calendar: str, year: int) -> int:
    past = year - 1
    match "360_day" if _BY_MONTHS in calendar else calendar:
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
