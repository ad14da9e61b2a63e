"""Frames that wait in memory, in an array for each column."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from chunkwright.errors import Error
from chunkwright.logs.frames import (
    FIXED,
    NUMBERS,
    ColumnType,
    StoredFrames,
    as_array,
    blank,
    cast,
    flatten,
    has_nan,
    is_none,
)
from chunkwright.model.types import Values

_MOST_FRAMES = 2**16
_FEWEST_FRAMES = 4
"""Frames too large for this many to wait are better written from the caller's own arrays."""

_PYTHON_TYPES = {"f8": (float,), "i8": (int,), "b1": (bool,), "c16": (complex, float)}
_ARRAY_NBYTES = 300
"""What Python spends on keeping an array, besides its values."""


class _Slot:
    """One column's part of the buffer."""

    def __init__(self, name: str, column: ColumnType, capacity: int) -> None:
        self.name, self.column = name, column
        self.values = np.empty((capacity, *column.shape), column.dtype)
        self.missing = np.zeros(capacity, bool)
        self.cells: Any = self.values
        """The quickest way to set one of the `values`."""
        if column.dtype in (np.float64, np.int64) and not column.shape:
            self.cells = self.values.view(column.dtype.char).data  # It takes no byte order.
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
"""Nested as the frames are: for each key, its slot's `scalars`, its `cells` and the slot."""


class FrameBuffer:
    """Holds frames until they are written.

    A frame is copied to the row after the last, and counts only once all of it is there.
    """

    def __init__(self, columns: Mapping[str, ColumnType], nbytes: int) -> None:
        frame_nbytes = sum(column.frame_nbytes + 1 for column in columns.values())
        if any(column.dtype.kind not in FIXED for column in columns.values()):
            nbytes //= 2  # The strings themselves get the other half.
        capacity = min(nbytes // max(frame_nbytes, 1), _MOST_FRAMES)
        self.capacity = capacity if capacity >= _FEWEST_FRAMES else 0
        self.count = 0
        self.limit = self.capacity
        """The count at which it is full. Long strings bring that forward."""
        self._slots = {name: _Slot(name, each, self.capacity) for name, each in columns.items()}
        self._nesting: _Nesting | None = None
        self._nbytes = self._spare_nbytes = nbytes
        self._generation = 0

    def learn(self, frame: Mapping[str, Any]) -> None:
        """Expect frames that are nested like this one."""
        self._nesting = self._nesting_of(frame, "") if self.capacity else None

    def take(self, frame: Any) -> bool:
        """Add a frame that needs no change to the log. False if it may, or is faulty."""
        row, generation = self.count, self._generation
        try:
            taken = self._nesting is not None and self._copy(frame, self._nesting, row)
        except (Error, LookupError, TypeError, AttributeError, OverflowError, ValueError):
            return False
        # A signal handler may have used the log meanwhile.
        if not taken or self.count != row or self._generation != generation:
            return False
        self.count = row + 1
        return True

    def takes(self, blocks: Mapping[str, StoredFrames], count: int) -> bool:
        """Whether these frames could wait here, were it empty."""
        return count <= self.capacity and not any(block.encoded for block in blocks.values())

    def put(self, blocks: Mapping[str, StoredFrames], count: int) -> None:
        """Add checked frames. The caller has made room for them, and has deferred signals."""
        rows = slice(self.count, self.count + count)
        for name, (values, missing, *_) in blocks.items():
            slot = self._slots[name]
            slot.values[rows] = values
            if missing is not None:
                slot.missing[rows] = missing
            if values.dtype.kind not in FIXED:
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
            if slot.values.dtype.kind not in FIXED:
                slot.values = np.empty_like(slot.values)
        self.count, self.limit, self._spare_nbytes = 0, self.capacity, self._nbytes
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
        if column.dtype.kind not in FIXED:
            self._note_text(value)
        return True

    def _note_text(self, values: Any) -> None:
        """Count the memory of strings, and call the buffer full once they have used theirs."""
        self._spend(sum(map(len, values.ravel().tolist())))

    def _spend(self, nbytes: int) -> None:
        self._spare_nbytes -= nbytes
        if self._spare_nbytes < 0:
            self.limit = 0

    def _nesting_of(self, frame: Mapping[str, Any], prefix: str) -> _Nesting:
        nesting: _Nesting = {}
        for key, value in frame.items():
            if isinstance(value, Mapping):
                nesting[key] = (), None, self._nesting_of(value, f"{prefix}{key}/")
            elif slot := self._slots.get(prefix + key):  # An optional one may be yet to come.
                nesting[key] = slot.scalars, slot.cells if slot.scalars else None, slot
        return nesting


class IrregularBuffer(FrameBuffer):
    """Also holds optional and ragged columns, whose values wait as they come."""

    def __init__(self, columns: Mapping[str, ColumnType], nbytes: int) -> None:
        super().__init__({name: c for name, c in columns.items() if c.regular}, nbytes // 2)
        self._irregular = {name: c for name, c in columns.items() if not c.regular}
        self._cells: dict[int, dict[str, Values]] = {}
        """By row, the rows that each of those columns gains."""
        if self.capacity:
            self._nesting = self._nesting_of(dict.fromkeys(self._slots), "")

    def learn(self, frame: Mapping[str, Any]) -> None:
        """Frames differ in their nesting, so they are flattened."""

    def takes(self, blocks: Mapping[str, StoredFrames], count: int) -> bool:
        return count == 1 and super().takes(blocks, count)

    def put(self, blocks: Mapping[str, StoredFrames], count: int) -> None:
        self._cells[self.count] = {
            name: self._kept(block.values)
            for name in self._irregular
            if (block := blocks[name]).frames is None or len(block.frames)
        }
        super().put({name: blocks[name] for name in self._slots}, count)

    def blocks(self) -> dict[str, StoredFrames]:
        blocks = super().blocks()
        for name, column in self._irregular.items():
            rows = [row for row in range(self.count) if name in self._cells[row]]
            cells = [self._cells[row][name] for row in rows]
            blocks[name] = StoredFrames(
                np.concatenate([np.empty((0, *column.shape), column.dtype), *cells]),
                frames=np.array(rows, np.int64) if column.optional else None,
                lengths=np.array([*map(len, cells)], np.int64) if column.ragged else None,
            )
        return blocks

    def clear(self) -> None:
        self._cells = {}
        super().clear()

    def _copy(self, frame: Any, nesting: _Nesting, row: int) -> bool:
        flat, cells = flatten(frame), {}
        for name, column in self._irregular.items():
            if is_none(value := flat.pop(name, None)) and column.optional:
                continue
            values = as_array(name, value) if column.ragged else as_array(name, value)[None]
            if not values.ndim or values.shape[1:] != column.shape or column.unseen:
                return False
            if (fitted := cast(values, column.dtype, rounding=column.declared)) is None:
                return False
            cells[name] = self._kept(fitted)
        self._cells[row] = cells
        return super()._copy(flat, nesting, row)

    def _kept(self, values: Values) -> Values:
        self._spend(values.nbytes + _ARRAY_NBYTES)
        if values.dtype.kind not in FIXED:
            self._note_text(values)
        return values.copy()


def buffer_for(columns: Mapping[str, ColumnType], nbytes: int) -> FrameBuffer:
    regular = all(column.regular for column in columns.values())
    return (FrameBuffer if regular else IrregularBuffer)(columns, nbytes if columns else 0)
