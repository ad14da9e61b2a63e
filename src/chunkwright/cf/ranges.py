"""Attributes that bound a variable's values, and the cells that netCDF masks without a fill."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.cf.coding import Coding, held_cell
from chunkwright.cf.recoding import Recoding, Slabs
from chunkwright.errors import DataError

RANGE_ATTRS = ("valid_min", "valid_max", "valid_range", "actual_range")


class Ranges:
    """The range attributes of each variable in all files."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], set[tuple[Coding, Any]]] = defaultdict(set)

    def add(self, path: str, coding: Coding, attrs: Mapping[str, Any]) -> None:
        for name in RANGE_ATTRS:
            values = np.ravel(attrs.get(name, ()))
            self._seen[path, name].add(
                (coding, tuple(values) if values.dtype.kind in "iuf" else ())
            )

    def widen(self, path: str, attrs: dict[str, Any], recoding: Recoding | None) -> None:
        """Replace those in `attrs` that do not hold for the whole, or take them out."""
        for name in [name for name in RANGE_ATTRS if name in attrs]:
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


def check_undisputed(
    path: str, codings: Sequence[Coding], recoding: Recoding | None, slabs: Slabs
) -> None:
    """Refuse to unpack a byte that is missing to some readers, and a value to others."""
    if recoding is None or not any(c.packed and c.disputed is not None for c in codings):
        return
    for location, coding, stored in slabs():
        if not coding.packed or coding.disputed is None:
            continue
        cells = stored[stored == coding.disputed]
        if not (coding.decode(cells)[1] | coding.invalid(cells)).all():
            raise DataError(
                f"cannot unpack {path!r} to join it: in {location!r} it holds {coding.disputed}, "
                "netCDF's default fill, which readers of bytes may or may not take for missing. "
                "Give it a _FillValue that settles this."
            )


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
