"""Frames that wait in memory, in an array for each column."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import Error
from chunkwright.logs.frames import (
    NUMBERS,
    ColumnType,
    StoredFrames,
    as_array,
    blank,
    cast,
    has_nan,
)

_MOST_FRAMES = 2**16
_FEWEST_FRAMES = 4
"""Frames too large for this many to wait are better written from the caller's own arrays."""

_PYTHON_TYPES = {"f8": (float,), "i8": (int,), "b1": (bool,), "c16": (complex, float)}


class _Slot:
    """One column's part of the buffer."""

    def __init__(self, name: str, column: ColumnType, capacity: int) -> None:
        self.name, self.column = name, column
        self.values = np.empty((capacity, *column.shape), column.dtype)
        self.missing = np.zeros(capacity, bool)
        self.scalars: tuple[type, ...] = ()
        """The types that NumPy either stores exactly or refuses."""
        self.bounds: dict[type, tuple[float, float]] = {}
        """For other Python types, the values that fit without a closer look."""
        if column.dtype.kind in NUMBERS and not column.shape and not column.unseen:
            self.bounds = _bounds(column)
            self.scalars = (*_PYTHON_TYPES.get(column.dtype.str[1:], ()), column.dtype.type)


def _bounds(column: ColumnType) -> dict[type, tuple[float, float]]:
    """For Python's int and float, the range that the column takes with no further check."""
    if column.dtype.kind in "iu":
        return {int: (np.iinfo(column.dtype).min, np.iinfo(column.dtype).max)}
    if column.dtype.kind != "f" or column.dtype.itemsize > 8:
        return {}
    facts = np.finfo(column.dtype)
    exact, largest = 2 ** (facts.nmant + 1), float(facts.max)
    return {int: (-exact, exact)} | ({float: (-largest, largest)} if column.declared else {})


_Nesting: TypeAlias = dict[str, tuple[tuple[type, ...], Any, "_Slot | _Nesting"]]
"""Nested as the frames are: for each key, its slot's `scalars`, its `values` and the slot."""


class FrameBuffer:
    """Holds frames until they are written.

    A frame is copied to the row after the last, and counts only once all of it is there.
    """

    def __init__(self, columns: Mapping[str, ColumnType], nbytes: int) -> None:
        frame_nbytes = sum(column.frame_nbytes + 1 for column in columns.values())
        if any(column.dtype.kind not in NUMBERS for column in columns.values()):
            nbytes //= 2  # The strings themselves get the other half.
        capacity = min(nbytes // max(frame_nbytes, 1), _MOST_FRAMES)
        self.capacity = capacity if columns and capacity >= _FEWEST_FRAMES else 0
        self.count = 0
        self.limit = self.capacity
        """The count at which it is full. Long strings bring that forward."""
        self._slots = {name: _Slot(name, each, self.capacity) for name, each in columns.items()}
        self._nesting: _Nesting = {}
        self._nbytes = self._text_room = nbytes
        self._generation = 0

    def learn(self, frame: Mapping[str, Any]) -> None:
        """Expect frames that are nested like this one."""
        self._nesting = self._nesting_of(frame, "") if self.capacity else {}

    def take(self, frame: Any) -> bool:
        """Add a frame that needs no change to the log. False if it may, or is faulty."""
        row, generation = self.count, self._generation
        try:
            taken = self._nesting and self._copy(frame, self._nesting, row)
        except (Error, LookupError, TypeError, AttributeError, OverflowError):
            return False
        # A signal handler may have used the log meanwhile.
        if not taken or self.count != row or self._generation != generation:
            return False
        self.count = row + 1
        return True

    def put(self, blocks: Mapping[str, StoredFrames], count: int) -> None:
        """Add checked frames. The caller has made room for them, and has deferred signals."""
        rows = slice(self.count, self.count + count)
        for name, (values, missing) in blocks.items():
            slot = self._slots[name]
            slot.values[rows] = values
            if missing is not None:
                slot.missing[rows] = missing
            if values.dtype.kind not in NUMBERS:
                self._note_text(values)
        self.count += count

    def blocks(self) -> dict[str, StoredFrames]:
        """The waiting frames of each column, as views that last until `clear`."""
        rows = slice(self.count)
        return {
            name: StoredFrames(s.values[rows], s.missing[rows]) for name, s in self._slots.items()
        }

    def clear(self) -> None:
        for slot in self._slots.values():
            slot.missing[: self.count] = False
            if slot.values.dtype.kind not in NUMBERS:
                slot.values = np.empty_like(slot.values)
        self.count, self.limit, self._text_room = 0, self.capacity, self._nbytes
        self._generation += 1

    def _copy(self, frame: Any, nesting: _Nesting, row: int) -> bool:
        if len(frame) != len(nesting) or not (type(frame) is dict or isinstance(frame, Mapping)):
            return False
        for key, value in frame.items():
            scalars, values, slot = nesting[key]
            if type(value) in scalars:
                values[row] = value
            elif isinstance(slot, dict):
                if not self._copy(value, slot, row):
                    return False
            elif not self._convert(value, slot, row):
                return False
        return True

    def _convert(self, value: Any, slot: _Slot, row: int) -> bool:
        """Store a value that needs checking first. False if it does not fit as things are."""
        column, bounds = slot.column, slot.bounds.get(type(value))
        if bounds and bounds[0] <= value <= bounds[1]:
            slot.values[row] = value
            return True
        if value is None and has_nan(column.dtype):
            slot.values[row] = blank(column.dtype)
            return True
        if type(value) is not np.ndarray or value.dtype.kind not in NUMBERS:
            value = as_array(slot.name, value)
        if value.shape != column.shape or column.unseen:
            return False
        if (value := cast(value, column.dtype, rounding=column.declared)) is None:
            return False
        slot.values[row, ...] = value
        if column.dtype.kind not in NUMBERS:
            self._note_text(value)
        return True

    def _note_text(self, values: Any) -> None:
        """Count the memory of strings, and call the buffer full once they have used theirs."""
        self._text_room -= sum(map(len, values.ravel().tolist()))
        if self._text_room < 0:
            self.limit = 0

    def _nesting_of(self, frame: Mapping[str, Any], prefix: str) -> _Nesting:
        nesting: _Nesting = {}
        for key, value in frame.items():
            if isinstance(value, Mapping):
                nesting[key] = (), None, self._nesting_of(value, f"{prefix}{key}/")
            else:
                slot = self._slots[prefix + key]
                nesting[key] = slot.scalars, slot.values if slot.scalars else None, slot
        return nesting
