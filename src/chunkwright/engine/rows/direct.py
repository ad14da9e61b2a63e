"""Rows read straight from the file: a stretch at a time, or out of a memory map.

Touching a map beyond the end of its file kills the process, so every call first checks the
file's length. Nothing that is returned points into the map.
"""

import math
import sys
from collections.abc import Iterable

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.model.backing import FlatBacking
from chunkwright.model.bytes import ByteSource
from chunkwright.model.grid import Box
from chunkwright.model.types import Buffer, Values
from chunkwright.storage.file import LocalFile
from chunkwright.system.memory import map_file

_LONG_NBYTES = 64 * 2**10
"""From here a read is as quick as the map, and adds nothing to the resident size."""

_WINDOW_NBYTES = 4 * 2**10
"""Copying this much takes about as long as one turn of a Python loop."""

_WINDOWS_NBYTES = 4 * 2**20
_FEWEST_WINDOWS = 16


class Rows:
    """An array by its first axis. Any thread may call it, and results own their memory.

    Row numbers are int64 arrays of one axis, which the caller has checked against `length`.
    """

    def __init__(self, access: Access) -> None:
        self.access = access
        self.layout = layout = access.layout
        self.length, self.tail = layout.shape[0], layout.shape[1:]
        self.row_nbytes = math.prod(self.tail) * layout.dtype.itemsize

    def take(self, rows: Values) -> Values:
        return self.runs(rows, rows + 1)

    def runs(self, starts: Values, stops: Values) -> Values:
        """The rows `start:stop` of each pair, one run after another."""
        out = np.empty((int((stops - starts).sum()), *self.tail), self.layout.dtype)
        if not out.size:
            return out
        apart = starts[1:] != stops[:-1]
        firsts, lasts = starts[np.append(True, apart)], stops[np.append(apart, True)]
        at = 0
        for start, stop in zip(firsts.tolist(), lasts.tolist(), strict=True):
            self.read_into(start, out[at : at + stop - start])
            at += stop - start
        return out

    def gather(self, starts: Values, stops: Values) -> tuple[Values, Values]:
        """The same runs, perhaps with other rows between them, and the place where each begins."""
        counts = stops - starts
        return self.runs(starts, stops), counts.cumsum() - counts

    def close(self) -> None:
        """Let go of the file, even if something still refers to this reader."""

    def read_into(self, start: int, out: Values) -> None:
        self.access.read_box(Box.at((start, *[0] * len(self.tail)), out.shape), out)

    def _joined(self, memory: memoryview, starts: Values, stops: Values) -> Values:
        """Runs of the rows that lie in `memory`."""
        spans: Iterable[tuple[int, int]] = zip(
            (starts * self.row_nbytes).tolist(), (stops * self.row_nbytes).tolist(), strict=True
        )
        joined = bytearray().join([memory[start:stop] for start, stop in spans])
        return np.ndarray((len(joined) // self.row_nbytes, *self.tail), self.layout.dtype, joined)


def windows(memory: Buffer, offsets: Values, nbytes: int) -> Values:
    """A row of `nbytes` from each of `offsets`, copied in one call."""
    sliding = np.ndarray((len(memory) - nbytes + 1,), f"V{nbytes}", memory, strides=(1,))
    return np.ndarray((len(offsets), nbytes), np.uint8, sliding[offsets])


def is_stretch(rows: Values) -> bool:
    """Whether each row follows the one before."""
    return bool(len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all())


class FileMap:
    """A memory map of a file, shared by its arrays since each map holds a descriptor."""

    def __init__(self, file: LocalFile) -> None:
        self.file = file
        self.memory = map_file(file.fileno())

    @classmethod
    def of(cls, source: ByteSource) -> "FileMap | None":
        """Map a source. None if it is no local file, or the system allows no map."""
        try:
            return cls(source) if isinstance(source, LocalFile) else None
        except (OSError, ValueError):
            return None

    def covers(self, backing: FlatBacking) -> bool:
        end = backing.offset + backing.layout.nbytes
        return backing.record_nbytes is None and end <= len(self.memory)


class MappedRows(Rows):
    """Rows of an array without chunks: short runs from a map, and long ones from the file."""

    def __init__(self, access: Access, mapped: FileMap) -> None:
        super().__init__(access)
        assert isinstance(access.backing, FlatBacking)
        self._file = mapped.file
        self._end = access.backing.offset + self.layout.nbytes
        self._memory = mapped.memory[access.backing.offset : self._end]

    def close(self) -> None:
        # A thread that is still copying keeps the map until it is done. Later calls go to the file.
        self._end, self._memory = sys.maxsize, memoryview(b"")

    def take(self, rows: Values) -> Values:
        long = len(rows) * self.row_nbytes >= _LONG_NBYTES and is_stretch(rows)
        if long or self.row_nbytes >= _LONG_NBYTES or self._file.nbytes < self._end:
            return super().runs(rows, rows + 1)
        # As bytes, because HDF5 aligns nothing and `take` copies all of an unaligned array.
        taken = np.ndarray((self.length, self.row_nbytes), np.uint8, self._memory).take(rows, 0)
        return np.ndarray((len(rows), *self.tail), self.layout.dtype, taken)

    def runs(self, starts: Values, stops: Values) -> Values:
        nbytes = int((stops - starts).sum()) * self.row_nbytes
        long = nbytes >= _LONG_NBYTES and (
            nbytes >= _LONG_NBYTES * len(starts) or (starts[1:] == stops[:-1]).all()
        )
        if long or self._file.nbytes < self._end:
            return super().runs(starts, stops)
        return self._joined(self._memory, starts, stops)

    def gather(self, starts: Values, stops: Values) -> tuple[Values, Values]:
        """Short runs are all copied at the length of the longest, which spares a loop."""
        count = len(starts)
        longest = int((stops - starts).max()) if count >= _FEWEST_WINDOWS else 0
        nbytes = longest * self.row_nbytes
        short = 0 < nbytes <= _WINDOW_NBYTES and count * nbytes <= _WINDOWS_NBYTES
        if not short or self._file.nbytes < self._end:
            return super().gather(starts, stops)
        firsts = np.minimum(starts, self.length - longest)
        copied = windows(self._memory, firsts * self.row_nbytes, nbytes)
        values = np.ndarray((count * longest, *self.tail), self.layout.dtype, copied)
        return values, np.arange(0, len(values), longest) + (starts - firsts)
