"""How one file stores one variable: its type, packing, missing values and units."""

import json
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from chunkwright.cf.calendars import TimeUnits, calendar_name, parse_time_units
from chunkwright.cf.fills import FILL_VALUE, MISSING_VALUE, as_cell, default_fill, is_number
from chunkwright.cf.units import usual_spelling
from chunkwright.model.dtypes import TEXT, dtype_metadata
from chunkwright.model.frozen import frozen
from chunkwright.model.json_values import NotJson, to_json
from chunkwright.model.types import Values

MISSING_ATTRS = (FILL_VALUE, MISSING_VALUE)
_SCALING_ATTRS = ("scale_factor", "add_offset")
PACKING_ATTRS = (*_SCALING_ATTRS, "_Unsigned")
_OWN_CALENDAR_ATTRS = ("month_lengths", "leap_year", "leap_month")
TIME_ATTRS = ("units", "calendar", *_OWN_CALENDAR_ATTRS)
_SIGNS = {"true": "u", "false": "i"}
_FLAG_ATTRS = ("flag_values", "flag_masks", "flag_meanings")


@frozen
class Coding:
    """What a variable's stored values mean. With equal codings they can be joined untouched."""

    stored: np.dtype[Any]
    held: np.dtype[Any]
    """The stored type, or its twin of the other sign where `_Unsigned` says so."""
    scale: Any
    offset: Any
    """Each is a NumPy number, or None if it would change nothing."""
    missing: frozenset[Any]
    """In the held type. NaN is always missing, and is not listed."""
    time_units: TimeUnits | None
    meaning: tuple[tuple[str, str], ...]
    """What no arithmetic can reconcile, such as other units and flags, as text by name."""
    unpacked: np.dtype[Any] = field(compare=False)
    unwritten: Any = field(compare=False)
    """netCDF's default fill, where it stands for a missing value though nothing declares it."""
    ambiguous: Any = field(compare=False)
    """The same in a type of one byte, which netCDF4 masks, but ncdump and xarray do not."""
    valid: tuple[Any, Any] = field(compare=False)
    """The least and the greatest valid value in the held type. Each is None if there is none."""

    @property
    def packed(self) -> bool:
        return self.scale is not None or self.offset is not None

    def decode(self, stored: Values) -> tuple[Values, Values]:
        """The values as a CF reader gives them, and where they are missing."""
        values = self._held(stored)
        absent = values != values
        for value in self.missing:
            absent = absent | (values == value)
        if self.unwritten is not None:
            absent = absent | (values == self.unwritten)
        if self.time_units is not None and self.held == "i8":
            absent = absent | (values == np.iinfo("i8").min)  # xarray writes NaT so, undeclared.
        if self.packed:
            values = values.astype(self.unpacked)
            with np.errstate(over="ignore"):  # Only a missing value can be that large.
                if self.scale is not None:
                    values *= self.scale
                if self.offset is not None:
                    values += self.offset
        return values, np.asarray(absent)

    def invalid(self, stored: Values) -> Values:
        """Where the values lie outside the valid range, so that netCDF masks them."""
        values, (least, greatest) = self._held(stored), self.valid
        outside = np.zeros(values.shape, bool)
        if least is not None:
            outside |= values < least
        if greatest is not None:
            outside |= values > greatest
        return outside

    def exposes(self, other: "Coding") -> bool:
        """Whether cells that `other` leaves at netCDF's default fill would be data in this one.

        That is so where this declares a `_FillValue`, even one of NaN.
        """
        declared = self.missing or (self.stored.kind == "f" and is_number(self.stored))
        undeclared = other.unwritten is not None and other.unwritten not in self.missing
        return bool(declared) and self.unwritten is None and undeclared

    def _held(self, stored: Values) -> Values:
        return stored.astype(self.stored, copy=False).view(self.held)


def read_coding(dtype: np.dtype[Any], attrs: Mapping[str, Any], fill: Any) -> Coding:
    """Read a variable's coding from its attributes. `fill` is what unwritten cells read as."""
    stored = TEXT if dtype.kind == "T" else dtype if dtype.isnative else dtype.newbyteorder("=")
    numeric = dtype.kind in "iuf"
    sign = _SIGNS.get(str(attrs.get("_Unsigned")).lower()) if dtype.kind in "iu" else None
    held = np.dtype(f"{sign}{dtype.itemsize}") if sign else stored
    scale = _number(attrs.get("scale_factor"), neutral=1) if numeric else None
    offset = _number(attrs.get("add_offset"), neutral=0) if numeric else None
    # A calendar of the file's own has no arithmetic here, so its units must be equal.
    counted = numeric and "month_lengths" not in attrs
    units = parse_time_units(attrs.get("units"), attrs.get("calendar")) if counted else None

    meaning = {name: attrs.get(name) for name in (*_FLAG_ATTRS, *_OWN_CALENDAR_ATTRS)}
    meaning["enum"] = sorted(dtype_metadata(dtype).get("enum", {}).items()) or None
    if units is None:
        calendar = calendar_name(attrs.get("calendar"))
        meaning |= {"units": usual_spelling(attrs.get("units")), "calendar": calendar}
    if not numeric:
        meaning |= {name: attrs.get(name) for name in MISSING_ATTRS}
    else:
        meaning |= _unread(attrs)
    default = _unwritten(attrs, stored, fill) if numeric and held == stored else None
    return Coding(
        stored=stored,
        held=held,
        scale=scale,
        offset=offset,
        missing=_missing(attrs, stored, held) if numeric else frozenset(),
        time_units=units,
        meaning=tuple((name, spell(value)) for name, value in meaning.items() if value is not None),
        unpacked=_unpacked(held, scale, offset),
        unwritten=default if stored.itemsize > 1 else None,
        ambiguous=default if stored.itemsize == 1 else None,
        valid=_valid(attrs, stored, held) if numeric else (None, None),
    )


def spell(value: Any) -> str:
    """An attribute as text, which is equal for equal values."""
    try:
        return json.dumps(to_json(value), ensure_ascii=False)
    except NotJson:
        return repr(value)


def held_cell(value: Any, stored: np.dtype[Any], held: np.dtype[Any]) -> Any:
    """An attribute's number in the held type. Writers give it in either of the two."""
    cell = as_cell(value, stored)
    return as_cell(value, held) if cell is None else cell.view(held)


def _number(value: Any, *, neutral: int) -> Any:
    values = np.ravel(value)
    if values.size != 1 or values.dtype.kind not in "iuf" or values[0] == neutral:
        return None
    return values[0] if values.dtype.kind == "f" else np.float64(values[0])


def _unread(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Packing and missing values that we cannot apply, but that another reader may.

    Some writers give them as text, or give a scale for each band.
    """
    found = {}
    for name in (name for name in (*_SCALING_ATTRS, *MISSING_ATTRS) if name in attrs):
        values = np.ravel(attrs[name])
        if values.dtype.kind in "SUT" or (name in _SCALING_ATTRS and values.size > 1):
            found[name] = attrs[name]
    return found


def _missing(
    attrs: Mapping[str, Any], stored: np.dtype[Any], held: np.dtype[Any]
) -> frozenset[Any]:
    given = [attrs[name] for name in MISSING_ATTRS if name in attrs]
    values = [v for each in given for v in (each if np.ndim(each) else [each])]
    cells = [held_cell(value, stored, held) for value in values]
    return frozenset(cell for cell in cells if cell is not None and cell == cell)


def _unwritten(attrs: Mapping[str, Any], stored: np.dtype[Any], fill: Any) -> Any:
    """A file with fill turned off holds it too. Only as a float can it be nothing else, though."""
    default = default_fill(stored)[()]
    certain = stored.kind == "f" or fill == default
    return default if FILL_VALUE not in attrs and default and certain else None


def _valid(attrs: Mapping[str, Any], stored: np.dtype[Any], held: np.dtype[Any]) -> tuple[Any, Any]:
    limits = list(np.ravel(attrs.get("valid_range", ())))
    if len(limits) != 2:
        limits = [attrs.get("valid_min"), attrs.get("valid_max")]
    # Limits of a float type on integers are in unpacked terms, and stay true when unpacked.
    least, greatest = (
        None
        if limit is None or (stored.kind != "f" and np.asarray(limit).dtype.kind == "f")
        else held_cell(limit, stored, held)
        for limit in limits
    )
    return least, greatest


def _unpacked(held: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    """The type that CF prescribes, unless it would give two stored integers the same value."""
    factors = [factor for factor in (scale, offset) if factor is not None]
    if not factors:
        return held
    dtype = np.result_type(held, np.float32, *factors)
    if held.kind == "f":
        return dtype
    step = abs(float(1 if scale is None else scale))
    largest = abs(float(offset or 0)) + step * np.iinfo(held).max
    return dtype if step > 2 * largest * np.finfo(dtype).eps else np.dtype("f8")
