"""One data key of a run, as a lazy array."""

import itertools
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from chunkwright.arrays.indexable import Indexable
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Shape, Values
from chunkwright.integrations.bluesky.resources import Events
from chunkwright.logs.assembled import Assembled


class Piece(NamedTuple):
    """Events that follow one another both in a file and in the run."""

    events: Events
    start: int
    stop: int


class StreamArray(Indexable):
    """Events along the first axis or, with `concat`, their frames."""

    def __init__(
        self, label: str, event: Shape, dtype: np.dtype[Any], pieces: list[Piece], *, concat: bool
    ) -> None:
        self._described, self._event, self._dtype, self._pieces = label, event, dtype, pieces
        self._concat = concat and bool(event)
        self._starts = [0, *itertools.accumulate(each.stop - each.start for each in pieces)]

    @property
    def shape(self) -> Shape:
        if self._concat:
            return (self._starts[-1] * self._event[0], *self._event[1:])
        return (self._starts[-1], *self._event)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __getitem__(self, key: Any) -> Any:
        step = self._pieces[0].events.chunk_events if self._pieces else 1
        chunks = (step, *[max(length, 1) for length in self.shape[1:]])
        read = self._read_frames if self._concat else self._read_events
        return Assembled(self._label, self.shape, self._dtype, chunks, read)[key]

    @property
    def _label(self) -> str:
        return self._described

    def _read_events(self, box: Box, out: Values) -> None:
        first = done = box.start[0]
        while done < box.stop[0]:
            at = bisect_right(self._starts, done) - 1
            piece, count = self._pieces[at], min(box.stop[0], self._starts[at + 1]) - done
            start = piece.start + done - self._starts[at]
            part = Box.at((start, *box.start[1:]), (count, *box.shape[1:]))
            out[done - first : done - first + count] = piece.events.read(part)
            done += count

    def _read_frames(self, box: Box, out: Values) -> None:
        frames = self._event[0]
        first, skipped = divmod(box.start[0], frames)
        events = Box((first, 0, *box.start[1:]), (-(-box.stop[0] // frames), frames, *box.stop[1:]))
        values = np.empty(events.shape, out.dtype)
        self._read_events(events, values)
        out[...] = values.reshape(-1, *box.shape[1:])[skipped : skipped + len(out)]
