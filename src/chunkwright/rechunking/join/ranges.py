"""Attributes that bound a variable's values. For the whole, they must bound those of every file."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.rechunking.join.coding import Coding, held_cell
from chunkwright.rechunking.join.recoding import Recoding

RANGE_ATTRS = ("valid_min", "valid_max", "valid_range", "actual_range")


class Ranges:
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


def _limits(name: str, values: tuple[Any, ...], coding: Coding, recoding: Recoding | None) -> Any:
    """One file's limits in the terms of the whole, or None if they have no such terms."""
    if not values or (recoding is not None and recoding.clock is not None):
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
