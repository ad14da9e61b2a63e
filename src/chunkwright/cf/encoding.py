"""Put one file's values into the coding of another, or say which value that cannot hold."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, NoReturn, Self

import numpy as np

from chunkwright.cf.calendars import parse_time_units
from chunkwright.cf.coding import MISSING_ATTRS, Coding
from chunkwright.errors import DataError
from chunkwright.model.dtypes import decode_text, dtype_metadata, encode_text
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Values

_NOT_A_TIME = np.iinfo("i8").min
_WIDEN = (
    "Leave that step out, or join the archive and the file with `chunkwright rechunk --concat`, "
    "which chooses a coding that holds both."
)


@frozen
class Encoder:
    """Converts values that are stored in the coding `source` to the fixed coding `target`.

    A number is rounded only to the nearest step of a packing, or to the nearest narrower float.
    """

    source: Coding
    target: Coding
    mask: Any
    """What the target stores for a missing value, in its held type. None if it declares none."""
    label: str
    """The source's array, as a message names it."""

    @classmethod
    def between(cls, source: Coding, target: Coding, mask: Any, label: str) -> Self:
        """Make an encoder, unless the codings differ in what no arithmetic can reconcile."""
        theirs, ours = _meaning(counted(source)), _meaning(counted(target))
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise DataError(
                    f"cannot add {label}: it has {name} {theirs.get(name, 'none')}, but the "
                    f"archive has {ours.get(name, 'none')}. Make the two agree."
                )
        mask = mask if mask in target.missing else min(target.missing, default=None)
        return cls(source, target, mask, label)

    @property
    def changes_nothing(self) -> bool:
        """Whether stored values mean the same in both codings."""
        source, target = self.source, self.target
        return source == target and source.valid == target.valid and not target.exposes(source)

    @property
    def narrows(self) -> bool:
        """Whether floats lose digits."""
        source, target = self.source.held, self.target.held
        plain = not (self.source.packed or self.target.packed or self.target.time_units)
        return plain and source.kind == target.kind == "f" and target.itemsize < source.itemsize

    def encode(self, stored: Values) -> tuple[Values, float]:
        """Convert values, and give the most by which one was rounded."""
        if self.changes_nothing:
            return stored, 0.0
        source, target = counted(self.source), counted(self.target)
        flat = stored.astype(self.source.stored, copy=False).ravel()
        if target.stored.kind in "biuf":
            cells, error = self._numbers(flat.view(source.stored), source, target)
            cells = cells.view(self.target.stored)
        else:
            cells, error = self._others(flat), 0.0
        return cells.reshape(stored.shape), error

    def uncertainty(self, stored: Values) -> Values:
        """How far each value may lie from the one that was meant, in the target's units."""
        source, target = counted(self.source), counted(self.target)
        if source.held.kind != "f" or source.packed:
            return np.zeros(stored.shape)
        theirs, ours = source.time_units, target.time_units
        scale = theirs.unit_ns / ours.unit_ns if theirs and ours else 1
        with np.errstate(invalid="ignore"):
            gaps: Values = np.where(stored % 1, np.spacing(abs(stored)), 0).astype("f8")
        return gaps * (scale / 2)

    def _numbers(self, stored: Values, source: Coding, target: Coding) -> tuple[Values, float]:
        values, absent = source.decode(stored)
        given = np.where(absent, values.dtype.type(0), values)
        exact = bool(target.time_units and target.time_units.reference)
        wanted, unfit = given, np.zeros(given.shape, bool)
        if source.time_units and (exact or source.time_units != target.time_units):
            wanted = np.zeros(given.shape, "f8" if target.packed else target.held)
            wanted[~absent], unfit[~absent] = self._times(given[~absent], source, target)
        with np.errstate(all="ignore"):
            cells, outside = _cells(wanted, target)
            cells = cells.view(target.stored)
            held, masked = target.decode(cells)
            errors = np.abs(held.astype("f8") - wanted)
        if exact and target.packed:
            unfit |= errors > 0
        # What the source's valid range masks must stay masked, by the target's range or its mask.
        invalid, masked = source.invalid(stored), masked | outside
        absent = absent | (invalid & (masked | ~target.invalid(cells)))
        present = ~(absent | invalid)
        for wrong, cause in (
            (unfit, f"is no exact count of {target.time_units and target.time_units.text!r}"),
            (outside, f"does not fit {_described(target)}"),
            (masked, "would be stored as the archive's mark for a missing value"),
            (target.invalid(cells), "lies outside the archive's valid range"),
        ):
            if (wrong := wrong & present).any():
                units = f" {source.time_units.text}" if source.time_units else ""
                self._refuse(f"{given[wrong][0]}{units}", cause)
        if absent.any():
            cells.view(target.held)[absent] = self._missing(stored[absent], source, target)
        return cells, float(errors.max(initial=0, where=present & np.isfinite(errors)))

    def _times(self, counts: Values, source: Coding, target: Coding) -> tuple[Values, Values]:
        """The nearest counts in the target's units, and which of them are other moments."""
        theirs, ours = source.time_units, target.time_units
        assert theirs is not None and ours is not None
        dtype: np.dtype[Any] = np.dtype("f8") if target.packed else target.held
        distinct, where = np.unique(counts, return_inverse=True)
        nearest, unfit = np.zeros(len(distinct), dtype), np.ones(len(distinct), bool)
        for at in np.flatnonzero(np.isfinite(distinct)):
            count = distinct[at]
            (moment,) = theirs.instants(distinct[at : at + 1]) or (
                theirs.epoch_ns + Fraction(count.item()) * theirs.unit_ns,
            )
            if not ours.shares_dates(theirs, float(moment)):
                raise DataError(
                    f"cannot add {self.label}: its calendar is {theirs.calendar}, but the "
                    f"archive's is {ours.calendar}. Make the two agree."
                )
            exact = Fraction(moment - ours.epoch_ns) / ours.unit_ns
            # No float holds a third of a day, so a fraction stands for the moments next to it.
            slack = _gap(count) * theirs.unit_ns / ours.unit_ns / 2
            if dtype.kind == "f":
                nearest[at] = float(exact)
                slack += _gap(nearest[at]) if dtype.itemsize == 8 else 0
            elif np.iinfo(dtype).min <= round(exact) <= np.iinfo(dtype).max:
                nearest[at] = round(exact)
            unfit[at] = abs(Fraction(nearest[at].item()) - exact) > slack
        return nearest[where], unfit[where]

    def _missing(self, stored: Values, source: Coding, target: Coding) -> Any:
        """What stands in the target for these cells, which are missing in the source."""
        if self.mask is not None:
            return self.mask
        if target.held.kind == "f":
            return np.nan
        if target.time_units is not None and target.held == "i8":
            return _NOT_A_TIME
        # Only some readers mask netCDF's default fill, so it can stand only for itself.
        if target.unwritten is not None and (stored == source.unwritten).all():
            return target.unwritten
        raise DataError(
            f"cannot add {self.label}: it has missing values, and the archive has no _FillValue "
            "to mark them. Give the archive's variable one."
        )

    def _others(self, stored: Values) -> Values:
        dtype = self.target.stored
        if _kind(self.target) == "text":
            given = [decode_text(e) if isinstance(e, bytes) else e for e in stored.tolist()]
            given = [encode_text(each) for each in given] if dtype.kind == "S" else given
            cells = np.array(given, dtype)
            wrong = np.array(cells.tolist(), object) != np.array(given, object)
        else:
            cells = stored.astype(dtype)
            wrong = differing(cells.astype(stored.dtype), stored, self.source)
        if wrong.any():
            self._refuse(f"{stored[wrong].tolist()[0]!r:.60}", f"does not fit {dtype}")
        return cells

    def _refuse(self, value: str, cause: str) -> NoReturn:
        raise DataError(f"cannot add {self.label}: its value {value} {cause}. {_WIDEN}")


def counted(coding: Coding) -> Coding:
    """The coding of NumPy's dates and durations as CF counts. Any other is given as it is."""
    if coding.stored.kind not in "Mm":
        return coding
    unit, step = np.datetime_data(coding.stored)
    if unit not in ("W", "D", "h", "m", "s", "ms", "us", "ns"):
        return coding
    since = " since 1970-01-01" * (coding.stored.kind == "M")
    units = parse_time_units(f"nanoseconds{since}", "proleptic_gregorian")
    assert units is not None
    unit_ns = int(np.timedelta64(step, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    units, counts = replace(units, unit_ns=unit_ns, text=str(coding.stored)), np.dtype("i8")
    return replace(
        coding, stored=counts, held=counts, unpacked=counts, time_units=units, meaning=()
    )


def differing(first: Values, second: Values, coding: Coding) -> Values:
    """Where stored values of one coding differ. All missing values are equal."""
    if coding.stored.kind in "iuf":
        (a, a_absent), (b, b_absent) = coding.decode(first), coding.decode(second)
        return np.asarray((a_absent != b_absent) | ((a != b) & ~a_absent))
    if coding.stored.names:
        fields = [_unequal(first[name], second[name]) for name in coding.stored.names]
        return np.asarray(np.any([each.reshape(*first.shape, -1).any(-1) for each in fields], 0))
    return _unequal(first, second)


def _unequal(a: Values, b: Values) -> Values:
    if a.dtype.kind == "O":
        return np.asarray(np.frompyfunc(_unequal_objects, 2, 1)(a, b), bool)
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _unequal_objects(a: Any, b: Any) -> bool:
    a, b = (decode_text(each) if isinstance(each, bytes) else each for each in (a, b))
    floats = isinstance(a, np.ndarray) and a.dtype.kind == "f"
    return not np.array_equal(a, b, equal_nan=floats)


def _cells(values: Values, target: Coding) -> tuple[Values, Values]:
    """Values in the target's held type, and where that cannot hold them."""
    held, numbers = target.held, values
    if target.packed:
        numbers = (values.astype("f8") - float(target.offset or 0)) / float(target.scale or 1)
        numbers = numbers if held.kind == "f" else np.rint(numbers)
    cells = numbers.astype(held)
    if held.kind == "f" and numbers.dtype.kind == "f":
        return cells, np.isinf(cells) & ~np.isinf(numbers)
    return cells, (cells != numbers) | (cells.astype(numbers.dtype) != numbers)


def _gap(count: Any) -> Fraction:
    """The distance to the next float, or 0 for a whole number, which means just what it says."""
    return Fraction(0 if count % 1 == 0 else abs(float(np.spacing(count))))


def _kind(coding: Coding) -> str:
    dtype = coding.stored
    if dtype.kind in "biuf":
        return "numbers"
    if dtype.kind in "SUT" or dtype_metadata(dtype).get("vlen") in (str, bytes):
        return "text"
    return (
        f"records of {dtype.names}" if dtype.names else {"c": "complex"}.get(dtype.kind, dtype.str)
    )


def _meaning(coding: Coding) -> dict[str, str]:
    meaning = {"the type": _kind(coding)} | dict(coding.meaning)
    if units := coding.time_units:
        meaning["units"] = "of dates" if units.reference else "of durations"
    return {name: value for name, value in meaning.items() if name not in MISSING_ATTRS}


def _described(coding: Coding) -> str:
    if coding.held.kind not in "iu":
        return f"the archive's {coding.held}"
    limits = np.array([np.iinfo(coding.held).min, np.iinfo(coding.held).max], coding.held)
    low, high = sorted(coding.decode(limits.view(coding.stored))[0].tolist())
    if coding.packed:
        return f"the archive's packing of {coding.held}, which reaches from {low:.7g} to {high:.7g}"
    return f"the archive's {coding.held}, which holds whole numbers from {low} to {high}"
