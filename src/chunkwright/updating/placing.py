"""Find where each new step belongs in an archive, by its coordinate."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from chunkwright.cf.calendars import date_text
from chunkwright.cf.coding import Coding
from chunkwright.cf.encoding import counted
from chunkwright.engine.access import Access
from chunkwright.errors import DataError
from chunkwright.model.dtypes import decode_text
from chunkwright.model.grid import Box
from chunkwright.model.messages import warn
from chunkwright.model.types import Values
from chunkwright.views.concat.gaps import find_gaps
from chunkwright.views.options import Overlap

Positions = NDArray[np.int64]

_TAIL = 8
"""This many of the archive's last steps are enough to tell its direction and its spacing."""


class Placer:
    """The coordinate of an archive. Only as much of its end is read as the new steps reach."""

    def __init__(self, access: Access, coding: Coding, new_location: str) -> None:
        self._access, self._coding, self._new = access, coding, new_location
        (self._length,) = access.layout.shape

    def place(self, stored: Values, slack: Values, overlap: Overlap) -> Positions:
        """The position of each new step, whose coordinate is given in the archive's coding.

        A step of the archive that is no further away than its `slack` is the same step. The
        position is -1 for a step that gives way to another of the new data.
        """
        keys = self._keys(stored, f"the coordinate in {self._new!r}")
        chosen = self._distinct(keys, overlap)
        positions = np.full(len(keys), -1, np.int64)
        if len(keys):
            positions[chosen] = self._positions(keys[chosen], slack[chosen])
        return positions

    def name(self, stored: Values) -> str:
        """One value of the coordinate in words."""
        return self._text(self._keys(stored.reshape(1), self._access.label)[0])

    def _positions(self, keys: Values, slack: Values) -> Positions:
        old, direction = self._tail(keys, slack)
        start = self._length - len(old)
        positions = _find(old, keys, slack)
        fresh = np.flatnonzero(positions < 0)
        positions += start
        units = counted(self._coding).time_units
        if not direction and units and units.reference:
            direction = 1  # Dates run forward, even if a restart has repeated some.
        if direction:
            fresh = fresh[np.argsort(keys[fresh])[::direction]]
            if len(fresh) and len(old):
                last = old.max() if direction > 0 else old.min()
                if not _beyond(keys[fresh[0]], last, direction):
                    self._refuse_insertion(keys[fresh[0]], last)
            self._report_gap(old[-_TAIL:], keys[fresh])
        positions[fresh] = self._length + np.arange(len(fresh))
        return positions

    def _tail(self, keys: Values, slack: Values) -> tuple[Values, int]:
        """The end of the coordinate that may hold `keys`, and 1, -1, or 0 if it has no order."""
        count, first = _TAIL, self._read(0, min(self._length, 1))
        while True:
            start = max(self._length - count, 0)
            old = self._read(start, self._length)
            direction = _direction(np.concatenate([first, old]) if start else old)
            if self._length < 2 and keys.dtype.kind != "O":
                # The archive has no direction yet. Time runs forward, and else the new data tell.
                ahead = np.concatenate([old, keys[_find(old, keys, slack) < 0]])
                direction = 1 if counted(self._coding).time_units else _direction(ahead)
            if not start or (direction and _beyond(keys, old[0], direction).all()):
                return old, direction
            count = 8 * count if direction else self._length

    def _read(self, start: int, stop: int) -> Values:
        return self._keys(self._access.read_box(Box((start,), (stop,))), self._access.label)

    def _keys(self, stored: Values, label: str) -> Values:
        """Values that compare as the coordinate's do: numbers, or else text and tuples."""
        coding = counted(self._coding)
        if coding.stored.kind not in "iuf":
            items = (decode_text(e) if isinstance(e, bytes) else e for e in stored.tolist())
            return np.fromiter(items, object, len(stored))
        values, absent = coding.decode(stored.astype(self._coding.stored).view(coding.stored))
        if absent.any() or not np.isfinite(values).all():
            raise DataError(
                f"cannot place the new steps: {label} has missing values. Mend it, or take those "
                "steps out."
            )
        return values

    def _distinct(self, keys: Values, overlap: Overlap) -> Positions:
        """The new steps that count, in their own order."""
        chosen: dict[Any, int] = {}
        for at, key in enumerate(keys.tolist()):
            if key in chosen and overlap == "refuse":
                raise DataError(
                    f"cannot place the new steps: {self._new!r} has {self._text(key)} twice. "
                    "Choose one with --overlap first or --overlap last."
                )
            if key not in chosen or overlap == "last":
                chosen[key] = at
        return np.array(sorted(chosen.values()), np.int64)

    def _report_gap(self, old: Values, fresh: Values) -> None:
        """Warn of missing steps, since an update cannot put them in later."""
        keys = np.concatenate([old, fresh])
        if gaps := [at for at in find_gaps(keys) if at + 1 >= len(old)]:
            before, after = map(self._text, keys[gaps[0] : gaps[0] + 2])
            warn(f"{self._access.label} gets a gap between {before} and {after}.")

    def _refuse_insertion(self, key: Any, last: Any) -> NoReturn:
        raise DataError(
            f"cannot add the step {self._text(key)} from {self._new!r}: {self._access.label} "
            f"lacks it, but has gone on to {self._text(last)}, and an update adds only at the end. "
            "Leave it out with --sel, or join the archive and the file with `chunkwright rechunk "
            "--concat`. If the order does not matter, use --overlap keep."
        )

    def _text(self, key: Any) -> str:
        units = counted(self._coding).time_units
        if self._coding.stored.kind == "M" and units:
            return str(np.array(key, "i8").view(self._coding.stored))
        if units and units.reference and (instants := units.instants(np.array([key]))):
            return date_text(instants[0], units.calendar)
        return f"{key} {units.text}" if units else repr(key) if isinstance(key, str) else str(key)


def _direction(keys: Values) -> int:
    if keys.dtype.kind == "O":
        return 0
    return 1 if (keys[1:] > keys[:-1]).all() else -int((keys[1:] < keys[:-1]).all())


def _beyond(keys: Any, key: Any, direction: int) -> Any:
    return keys > key if direction > 0 else keys < key


def _find(old: Values, keys: Values, slack: Values) -> Positions:
    """The last position of each key in `old`, or of the nearest within its slack, or else -1."""
    known = {key: at for at, key in enumerate(old.tolist())}
    found = np.array([known.get(key, -1) for key in keys.tolist()], np.int64)
    if keys.dtype.kind != "f" or not known:
        return found
    if keys.dtype == "f8":  # Programs that compute the same double may differ in its last digit.
        slack = np.maximum(slack, np.where(keys % 1, np.spacing(abs(keys)), 0))
    ordered = np.unique(old)
    after = np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)
    above, below = ordered[after], ordered[(after - 1).clip(0)]
    nearest = np.where(abs(above - keys) < abs(below - keys), above, below)
    for at in np.flatnonzero((found < 0) & (abs(nearest - keys) <= slack)):
        if known[nearest[at].item()] not in found:
            found[at] = known[nearest[at].item()]
    return found
