"""Reading a log, finished or not."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from chunkwright.arrays.indexable import ROWS_NBYTES
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import DataError, MissingObjectError
from chunkwright.formats import log_layout
from chunkwright.logs.column import Column, LogState, unmasked
from chunkwright.model.messages import suggestion
from chunkwright.storage.locations import location_of

_POLL_SECONDS = 0.05


def read_log(path: str | os.PathLike[str], *, group: str | None = None) -> "LogReader":
    """The columns of a log of ours or of HOOMD-blue's, by names such as "atoms/position".

    `group` is needed only to choose among several logs in one file.
    """
    wanted = None if group is None else log_layout.group_path(group)
    session = Session(OpenOptions(location_of(path)))
    try:
        found = session.reading(lambda: log_layout.find_log(session.tree, wanted))
        return LogReader(LogState(session, found))
    except BaseException:
        session.close(commit=False)
        raise


class LogReader(Mapping[str, Column]):
    """A log's columns by name. Each has `frames` frames, and keeps that length until `refresh`."""

    # A mapping's equality would compare all the columns.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, state: LogState) -> None:
        self._state, self._session = state, state.session
        self._columns: dict[str, Column] = {}
        self.refresh()

    @property
    def frames(self) -> int:
        return self._state.frames

    def refresh(self) -> int:
        """Take in what has been committed since, and give the new number of frames."""
        self._state.frames, names = self._session.reading(self._read_state)
        self._columns = {name: Column(self._state, name) for name in names}
        return self.frames

    def follow(self, start: int = 0, *, timeout: float | None = None) -> Iterator[dict[str, Any]]:
        """Each frame from `start` on, by column name, waiting for those still to come.

        It ends once `timeout` seconds bring no new frame. A negative `start` counts from the end.
        """
        patience = math.inf if timeout is None else timeout
        done = max(start + self.refresh(), 0) if start < 0 else start
        deadline, known = time.monotonic() + patience, self.frames
        while True:
            if self.refresh() < known:
                raise DataError(f"{self._label} was started afresh. Follow it again from 0.")
            known = self.frames
            if known > done:
                yield from self._frames(done, known)
                done, deadline = known, time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return
            else:
                time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._session.close(commit=False)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            hint = suggestion(name, self._columns, "columns")
            raise MissingObjectError(f"{self._label} has no column {name!r}. {hint}")
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._label}: {self.frames:,} frames of {list(self._columns)}>"

    @property
    def _label(self) -> str:
        return f"the log {self._state.group!r} in {self._session.options.location!r}"

    def _read_state(self) -> tuple[int, list[str]]:
        """The number of frames and the names of the columns, as of one commit."""
        tree, group = self._session.tree, self._state.group
        frames = log_layout.frame_count(tree, group)
        if 0 < self.frames == frames:
            return frames, list(self._columns)
        return frames, log_layout.column_names(tree, group)

    def _frames(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        columns = self._columns
        frame_nbytes = sum(column.nbytes for column in columns.values()) // stop
        step = max(ROWS_NBYTES // max(frame_nbytes, 1), 1)
        for first in range(start, stop, step):
            span = slice(first, min(first + step, stop))
            for row in zip(*[column[span] for column in columns.values()], strict=True):
                yield dict(zip(columns, map(unmasked, row), strict=True))
