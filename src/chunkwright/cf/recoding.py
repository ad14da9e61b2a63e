"""One coding, and one range, for a variable that files store differently. Nothing is lost."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from chunkwright.cf.calendars import TimeSpan, TimeUnits
from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, Coding, held_cell
from chunkwright.cf.fills import default_fill
from chunkwright.errors import DataError
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Values

Slabs = Callable[[], Iterable[tuple[str, Coding, Values]]]
"""Reads a variable from every file: the file, its coding, and some of its stored values."""

_RANGE_ATTRS = ("valid_min", "valid_max", "valid_range", "actual_range")


@frozen
class Recoding:
    """Unpacked values of `dtype`, with one `fill` for all that is missing, in `time_units`."""

    dtype: np.dtype[Any]
    fill: Any = None
    time_units: TimeUnits | None = None
    masks_invalid: bool = False
    """Values outside their own file's valid range become missing ones."""

    def apply(self, coding: Coding, stored: Values) -> Values:
        """Convert one file's stored values to this coding."""
        if self.dtype.kind not in "iuf":
            return stored.astype(self.dtype)
        values, absent = coding.decode(stored)
        if self.masks_invalid:
            absent = absent | coding.invalid(stored)
        if self.time_units is not None and coding.time_units is not None:
            counts, where = np.unique(values[~absent], return_inverse=True)
            instants = coding.time_units.instants(counts)
            if instants is None:
                raise DataError("a file's times changed while it was being joined. Run it again.")
            values = np.zeros(stored.shape, self.dtype)
            values[~absent] = self.time_units.counts(instants, self.dtype)[where]
        values = values.astype(self.dtype, copy=False)
        if self.fill is not None:
            return np.where(absent, self.fill, values)
        if coding.unwritten is None:
            return values
        return np.where(stored == coding.unwritten, default_fill(self.dtype), values)

    def attrs(self, original: Mapping[str, Any]) -> dict[str, Any]:
        """The variable's attributes, with those of its old coding replaced."""
        if self.dtype.kind not in "iuf":
            return dict(original)
        replaced = (*MISSING_ATTRS, *PACKING_ATTRS)
        attrs = {name: value for name, value in original.items() if name not in replaced}
        if self.fill is not None:
            attrs = {"_FillValue": self.fill} | attrs
        if self.time_units is not None and "units" in attrs:
            attrs["units"] = self.time_units.text
        return attrs


def reconcile(
    path: str, pieces: Sequence[tuple[Coding, str]], slabs: Slabs, *, unit_ns: int | None = None
) -> Recoding | None:
    """Choose one coding for all files. None if the stored values can be joined untouched.

    `pieces` has each file's coding and location, in order.
    Times are given in `unit_ns` or a finer unit, if that is named.
    """
    codings: dict[Coding, str] = {}
    for coding, location in pieces:
        codings.setdefault(coding, location)
    exposed = any(pieces[0][0].exposes(coding) for coding, _ in pieces)
    all_units = {coding.time_units for coding in codings}
    too_coarse = any(units and unit_ns and units.unit_ns > unit_ns for units in all_units)
    # Writers choose between int64 and float64 times file by file, as the values demand.
    mixed = None not in all_units and any(c.held == "i8" for c in codings)
    mixed = mixed and any(coding.held.kind == "f" for coding in codings)
    retime = len(all_units) > 1 or too_coarse or mixed
    if len(codings) == 1 and not (retime or exposed):
        return None
    check_meanings(path, codings)
    dtype = _common_type(path, codings, retime=retime)
    if dtype.kind not in "iuf":
        return Recoding(dtype)
    if retime:
        return _retimed(path, codings, dtype, slabs, unit_ns)
    masks = {coding.missing for coding in codings}
    packed = any(coding.packed for coding in codings)
    if packed and any(c.unwritten is not None or c.valid != (None, None) for c in codings):
        return Recoding(dtype, dtype.type("nan"), masks_invalid=True)
    if masks == {frozenset()} and not exposed:
        return Recoding(dtype)
    if len(masks) == 1 and len(shared := next(iter(masks))) == 1 and not packed:
        return Recoding(dtype, dtype.type(*shared))
    if dtype.kind == "f":
        return Recoding(dtype, dtype.type("nan"))
    if dtype.itemsize == 8:
        _refuse(path, codings, "missing values", lambda coding: sorted(map(int, coding.missing)))
    # One file's missing value may be another's data. A wider type has a value that is neither.
    wider = np.dtype(f"i{2 * dtype.itemsize}")
    return Recoding(wider, wider.type(np.iinfo(wider).min))


def check_meanings(path: str, codings: Mapping[Coding, str]) -> None:
    """Refuse codings that no arithmetic can reconcile, such as other units or flags."""
    if len({coding.time_units is None for coding in codings}) > 1:
        _refuse(path, codings, "units", functools.partial(_meaning, "units"))
    for name in dict.fromkeys(name for coding in codings for name, _ in coding.meaning):
        if len({_meaning(name, coding) for coding in codings}) > 1:
            _refuse(path, codings, name, functools.partial(_meaning, name))


def _meaning(name: str, coding: Coding) -> str | None:
    if name == "units" and coding.time_units:
        return repr(coding.time_units.text)
    return dict(coding.meaning).get(name)


def _common_type(path: str, codings: Mapping[Coding, str], *, retime: bool) -> np.dtype[Any]:
    dtypes = [coding.unpacked for coding in codings]
    kinds = {dtype.kind for dtype in dtypes}
    if not (kinds <= set("iuf") or (len(kinds) == 1 and kinds <= set("SUMmc"))):
        _refuse(path, codings, "type", lambda coding: coding.stored)
    common = np.result_type(*dtypes)
    wide = any(coding.held.kind in "iu" and coding.held.itemsize == 8 for coding in codings)
    # No float holds every 64-bit integer. Times are exempt, as each of theirs is checked.
    if common.kind == "f" and wide and not retime:
        _refuse(path, codings, "type", _type_and_packing)
    return common


def _type_and_packing(coding: Coding) -> str:
    packing = f" times {coding.scale or 1} plus {coding.offset or 0}"
    return f"{coding.held}{packing if coding.packed else ''}"


def _retimed(
    path: str,
    codings: Mapping[Coding, str],
    dtype: np.dtype[Any],
    slabs: Slabs,
    unit_ns: int | None,
) -> Recoding:
    """The first file's units and type if they hold every moment, or else the nearest that do."""
    all_units = [coding.time_units for coding in codings if coding.time_units is not None]
    span, any_absent = TimeSpan(all_units[0].epoch_ns), False
    earliest = math.inf
    candidates = _candidates(all_units[0], dtype, unit_ns or all_units[0].unit_ns)
    for location, coding, stored in slabs():
        values, absent = coding.decode(stored)
        units = coding.time_units
        instants = units.instants(np.unique(values[~absent])) if units else None
        if instants is not None:
            span.add(instants)
            candidates = [each for each in candidates if span.fits(each[0].unit_ns, each[1])]
        if instants is None or not candidates:
            raise DataError(
                f"cannot join {path!r}: its times in {location!r} cannot be given exactly in "
                f"{all_units[0].text!r} or any finer unit. Give all the files the same time units."
            )
        any_absent, earliest = any_absent or bool(absent.any()), min([earliest, *instants])
    if not all(all_units[0].shares_dates(units, earliest) for units in all_units):
        _refuse(path, codings, "calendar", lambda c: c.time_units and c.time_units.calendar)
    units, dtype = candidates[0]
    fill = dtype.type("nan" if dtype.kind == "f" else np.iinfo(dtype).min)
    return Recoding(dtype, fill if any_absent else None, units)


def _candidates(
    first: TimeUnits, dtype: np.dtype[Any], unit_ns: int
) -> list[tuple[TimeUnits, np.dtype[Any]]]:
    kinds = ("f8", "i8") if dtype.kind == "f" else ("i8",)
    # The least integer may be needed for what is missing, and for an unsigned type that is zero.
    dtypes = [*([] if dtype.kind == "u" else [dtype]), *map(np.dtype, kinds)]
    all_units = [units for units in first.and_finer() if units.unit_ns <= unit_ns]
    return [(units, each) for units in all_units for each in dtypes]


def _refuse(
    path: str, codings: Mapping[Coding, str], what: str, value: Callable[[Coding], object]
) -> NoReturn:
    first, *others = codings
    other = next((coding for coding in others if value(coding) != value(first)), others[0])
    raise DataError(
        f"cannot join {path!r} without loss: it has {what} {value(first)} in {codings[first]!r}, "
        f"but {value(other)} in {codings[other]!r}. Make the files agree, or join them apart."
    )


class Ranges:
    """The range attributes of each variable in all files."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], set[tuple[Coding, Any]]] = defaultdict(set)

    def add(self, path: str, coding: Coding, attrs: Mapping[str, Any]) -> None:
        for name in _RANGE_ATTRS:
            values = np.ravel(attrs.get(name, ()))
            self._seen[path, name].add(
                (coding, tuple(values) if values.dtype.kind in "iuf" else ())
            )

    def widen(self, path: str, attrs: dict[str, Any], recoding: Recoding | None) -> None:
        """Replace those in `attrs` that do not hold for the whole, or take them out."""
        for name in [name for name in _RANGE_ATTRS if name in attrs]:
            seen = self._seen[path, name]
            if len(seen) == 1:
                continue
            limits = [_limits(name, values, coding, recoding) for coding, values in seen]
            if any(each is None for each in limits):
                del attrs[name]
                continue
            known = np.concatenate([each for each in limits if each is not None])
            ends = np.array([known.min(), known.max()])
            if recoding is None:
                ends = ends.astype(np.asarray(attrs[name]).dtype)
            attrs[name] = {"valid_min": ends[0], "valid_max": ends[1]}.get(name, ends)


def _limits(name: str, values: tuple[Any, ...], coding: Coding, recoding: Recoding | None) -> Any:
    """One file's limits in the terms of the whole, or None if they have no such terms."""
    if not values or (recoding is not None and recoding.time_units is not None):
        return None
    # CF gives actual_range unpacked, and many writers the valid range too, in the unpacked type.
    is_unpacked = coding.packed and values[0].dtype.kind == "f" and coding.stored.kind != "f"
    if name == "actual_range" or is_unpacked:
        return np.array(values)
    cells = [held_cell(value, coding.stored, coding.held) for value in values]
    flips = coding.scale is not None and coding.scale < 0 and name != "valid_range"
    if recoding is None:
        return np.array(values if any(cell is None for cell in cells) else cells)
    if flips or any(cell is None for cell in cells):
        return None
    return coding.decode(np.array(cells).view(coding.stored))[0].astype(recoding.dtype)


def check_stay_masked(
    path: str, codings: Sequence[Coding], recoding: Recoding | None, slabs: Slabs
) -> None:
    """Refuse if a cell that only its own file's valid range masks would become a value."""
    limits = {coding.valid for coding in codings}
    retimed = recoding is not None and recoding.time_units is not None
    unchanged = len(limits) == 1 and not retimed
    if unchanged or limits == {(None, None)} or (recoding and recoding.masks_invalid):
        return
    lows, highs = zip(*limits, strict=True)
    widest = (
        None if retimed or None in lows else min(lows),
        None if retimed or None in highs else max(highs),
    )
    for location, coding, stored in slabs():
        exposed = coding.invalid(stored) & ~replace(coding, valid=widest).invalid(stored)
        if (exposed & ~coding.decode(stored)[1]).any():
            raise DataError(
                f"cannot join {path!r} without loss: its valid range in {location!r} masks cells "
                "that one for all the files would not. Give all the files the same valid_range, "
                "valid_min and valid_max, or set those cells to the fill value."
            )


def check_unambiguous(
    path: str, codings: Sequence[Coding], recoding: Recoding | None, slabs: Slabs
) -> None:
    """Refuse to unpack a byte that is missing to some readers, and a value to others."""
    if recoding is None or not any(c.packed and c.ambiguous is not None for c in codings):
        return
    for location, coding, stored in slabs():
        if not coding.packed or coding.ambiguous is None:
            continue
        cells = stored[stored == coding.ambiguous]
        if not (coding.decode(cells)[1] | coding.invalid(cells)).all():
            raise DataError(
                f"cannot unpack {path!r} to join it: in {location!r} it holds {coding.ambiguous}, "
                "netCDF's default fill, which readers of bytes may or may not take for missing. "
                "Give it a _FillValue that settles this."
            )
