"""Rows read straight from the file, a stretch at a time."""

import math
from collections.abc import Iterable

import numpy as np

from chunkwright.engine.base import Access
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Buffer, Values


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
