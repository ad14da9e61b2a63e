"""How an array is rounded, which of its values must stay, and the attributes that record it.

CF 1.12 (section 8.4) can record kept bits. It has no words for an absolute bound, so the step of
that is in an attribute of our own.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from chunkwright._version import __version__
from chunkwright.cf.fills import default_fill
from chunkwright.codecs.rounding import Rule, round_in_place
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Values

CONTAINER, KEPT_BITS, STEP = "quantization", "quantization_nsb", "rounding_step"
KEPT_DIGITS, ACTUAL_RANGE = "quantization_nsd", "actual_range"
_NETCDF_KEPT_BITS = "_QuantizeBitRoundNumberOfSignificantBits"
RECORD_ATTRS = (CONTAINER, KEPT_BITS, KEPT_DIGITS, STEP, ACTUAL_RANGE, _NETCDF_KEPT_BITS)
"""All that rounding may change of an array's attributes."""

CONTAINER_ATTRS = {"algorithm": "bitround", "implementation": f"Chunkwright version {__version__}"}
CONTAINER_SPEC = ArraySpec.of((), np.dtype("i4"))
_DIGIT_ATTRS = {
    KEPT_DIGITS: "significant digits",
    "_QuantizeBitGroomNumberOfSignificantDigits": "significant digits",
    "_QuantizeGranularBitRoundNumberOfSignificantDigits": "significant digits",
    "least_significant_digit": "decimal places",
}
"""How other programs record roundings that we do not repeat."""

_MARK_NAMES = {
    *("fillvalue", "missingvalue", "fmissingvalue", "codemissingvalue"),
    *("nodata", "nodatavalue"),
}
"""What CF, HDF-EOS, GPM, GDAL and others call a fill, in lower case and without underscores."""


class Rounding(NamedTuple):
    """A precision. An array that was rounded in both ways, one after the other, has both parts."""

    step: float | None = None
    """Values are multiples of this power of two."""
    keepbits: int | None = None
    """Values have this many bits after their first."""

    @classmethod
    def recorded(cls, attrs: Mapping[str, Any]) -> Self | None:
        """What an array's attributes say that we or netCDF-C have done to it."""
        steps = [step for step in numbers(attrs.get(STEP)) if math.frexp(step)[0] == 0.5]
        bits = [*numbers(attrs.get(KEPT_BITS)), *numbers(attrs.get(_NETCDF_KEPT_BITS))]
        keepbits = min((int(count) for count in bits if 1 <= count <= 52), default=None)
        return cls(max(steps, default=None), keepbits) if steps or keepbits else None

    @classmethod
    def coarsest(cls, roundings: Collection["Rounding"]) -> Self:
        """The precision that can be claimed of them all."""
        steps = [each.step for each in roundings if each.step]
        bits = [each.keepbits for each in roundings if each.keepbits]
        return cls(max(steps, default=None), min(bits, default=None))

    def record(self, attrs: Mapping[str, Any], container: str | None) -> dict[str, Any]:
        """The changes that make an array's attributes tell of this rounding. None removes one.

        Where they tell of another already, the coarser stays.
        """
        (step, keepbits), before = self, self.recorded(attrs) or Rounding()
        changes: dict[str, Any] = {}
        if step and step > (before.step or 0):
            changes[STEP] = np.float64(step)
        # A value that starts with a 1 has little more than its other digits to keep.
        digit_bits = [(digits - 1) * math.log2(10) for digits in numbers(attrs.get(KEPT_DIGITS))]
        if keepbits and keepbits < min([before.keepbits or math.inf, *digit_bits]):
            changes |= {name: None for name in (KEPT_DIGITS, CONTAINER) if name in attrs}
            changes |= {CONTAINER: container} if container else {}
            changes[KEPT_BITS] = np.int32(keepbits)
            if _NETCDF_KEPT_BITS in attrs:
                changes[_NETCDF_KEPT_BITS] = np.int32(keepbits)
        return changes

    def bound(self, values: Values) -> Values:
        """The most by which each of these doubles can change."""
        half = (self.step or 0) / 2
        share = 0 if self.keepbits is None else 2.0 ** -(self.keepbits + 1)
        return np.abs(values) * share + half * (1 + share)

    def __str__(self) -> str:
        step = [f"steps of {self.step:.7g}"] if self.step else []
        bits = [f"{self.keepbits} bit{'s' * (self.keepbits != 1)}"] if self.keepbits else []
        return " and ".join(step + bits)


@frozen
class Validity:
    """Which values of an array are data, by the reckoning of every reader."""

    least: Any
    greatest: Any
    marks: Values
    """The fills and missing values."""

    @classmethod
    def of(cls, dtype: np.dtype[Any], attrs: Mapping[str, Any], fill: Any) -> Self:
        """For an array of floats, whose unwritten cells read as `fill`.

        Some readers bring an attribute to the array's type and others do not, and some take text
        for a number. A value is data only if they all think so.
        """
        kind = np.dtype(f"f{dtype.itemsize}").type
        names = (name for name in attrs if name.replace("_", "").casefold() in _MARK_NAMES)
        marks = [mark for name in names for mark in numbers(attrs[name])]
        # Zero is what most formats fill with unasked, so it marks nothing unless it is declared.
        marks += [mark for mark in (*numbers(fill), float(default_fill(np.dtype("f8")))) if mark]
        most, ends = float(np.finfo(kind).max), sorted(numbers(attrs.get("valid_range")))
        low = max([-most, *numbers(attrs.get("valid_min")), *ends[:-1][:1]])
        high = min([most, *numbers(attrs.get("valid_max")), *ends[1:][-1:]])
        with np.errstate(all="ignore"):
            least, greatest, cells = kind(low), kind(high), np.unique(np.array(marks, kind))
            least = np.nextafter(least, kind(np.inf)) if float(least) < low else least
            greatest = np.nextafter(greatest, kind(-np.inf)) if float(greatest) > high else greatest
        return cls(least, greatest, cells[np.isfinite(cells)])

    def holds(self, values: Values) -> Values:
        """Where the values are data. NaN and the infinities are not."""
        valid = np.asarray((values >= self.least) & (values <= self.greatest))
        for mark in self.marks:
            valid &= values != mark
        return valid


class Rounder:
    """Rounds the values of one array of floats, each by itself. It pickles."""

    def __init__(self, rounding: Rounding, validity: Validity) -> None:
        self.rounding, self.validity = rounding, validity
        self._dtype, (step, keepbits) = validity.marks.dtype, rounding
        kind = np.finfo(self._dtype)
        # A step that is too large for the arithmetic gives way to a finer one.
        exponent = min(math.frexp(step or 0)[1] - 1 + kind.nmant, kind.maxexp - 2)
        shift = 2.0**exponent if step and exponent > kind.minexp else 0.0
        dropped = max(kind.nmant - keepbits, 0) if keepbits else 0
        limits = float(validity.least), float(validity.greatest)
        self._rule = Rule(shift, dropped, *limits, validity.marks)

    def __call__(self, values: Values) -> float:
        """Round in place, in any order of bytes or of cells. Return the largest change."""
        own = np.require(values, self._dtype, ["C", "A"])
        largest = round_in_place(own.reshape(-1), self._rule)
        if own is not values:
            values[...] = own
        return largest

    def explains(self, exact: Values, rounded: Values) -> Values:
        """Where both values are data, and differ by no more than this rounding can cause."""
        with np.errstate(all="ignore"):
            wide = exact.astype("f8")
            near = np.abs(wide - rounded) <= self.rounding.bound(wide)
            return np.asarray(near & self.validity.holds(exact) & self.validity.holds(rounded))

    def record(self, attrs: Mapping[str, Any], container: str | None) -> dict[str, Any]:
        """The changes to an array's attributes once it is rounded. None removes one."""
        changes = self.rounding.record(attrs, container)
        known = np.asarray(attrs.get(ACTUAL_RANGE, ()))
        if known.size == 2 and known.dtype.kind == "f":
            # Rounding keeps the order of values, so the ends of the range stay its ends.
            with np.errstate(all="ignore"):
                ends = known.astype(self._dtype)
            if self(ends):
                changes[ACTUAL_RANGE] = ends.astype(known.dtype)
        return changes


def other_roundings(attrs: Mapping[str, Any], rounding: Rounding | None) -> str:
    """In words, what an array's attributes say was done to it, unless that is just `rounding`."""
    found = Rounding.recorded(attrs)
    words = [str(found)] if found and found != rounding else []
    words += [
        f"{n:g} {unit}" for name, unit in _DIGIT_ATTRS.items() for n in numbers(attrs.get(name))
    ]
    return " and ".join(dict.fromkeys(words))


def is_container(attrs: Mapping[str, Any]) -> bool:
    """Whether these are the attributes of CF's description of a quantization."""
    return all(name in attrs for name in CONTAINER_ATTRS)


def numbers(value: Any) -> list[float]:
    """The numbers that an attribute holds or spells, but for NaN."""
    found = []
    for item in np.ravel(np.asarray(value, object)):
        words = item.decode(errors="replace") if isinstance(item, bytes) else item
        for word in words.replace(",", " ").split() if isinstance(words, str) else [item]:
            with suppress(TypeError, ValueError, OverflowError):
                found.append(float(word))
    return [number for number in found if not math.isnan(number)]
