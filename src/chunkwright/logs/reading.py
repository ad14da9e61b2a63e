"""Read a log, finished or not, as lazy columns."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from chunkwright.arrays.indexable import ROWS_NBYTES, Indexable
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import DataError, MissingObjectError
from chunkwright.formats import log_layout
from chunkwright.formats.log_layout import mask_path
from chunkwright.logs.assembled import Assembled
from chunkwright.logs.frames import TEXT, blank, column_dtype, has_nan
from chunkwright.model.grid import Box, slab
from chunkwright.model.messages import suggestion
from chunkwright.model.tree import join
from chunkwright.model.types import Shape, Values
from chunkwright.storage.locations import Place, StorageOptions, location_of

_POLL_SECONDS = 0.05


class LogState:
    """What a reader shares with its columns: the file, the group and the number of frames."""

    def __init__(self, session: Session, group: str) -> None:
        self.session, self.group, self.frames = session, group, 0


class Column(Indexable):
    """A lazy array with the frames along its first axis.

    None reads as NaN in a column of floats or complex numbers. Any other column that holds a
    None gives masked arrays, and None for a single cell that has no value.
    """

    def __init__(self, state: LogState, name: str) -> None:
        self._state, self._session, self._name = state, state.session, name
        self._path, self._mask_path = join(state.group, name), mask_path(state.group, name)
        self._masked: tuple[object, bool] = None, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self._state, self._name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> Shape:
        stored = self._session.reading(self._session.spec, self._path).shape
        return (self._state.frames, *stored[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = self._session.reading(self._session.spec, self._path).dtype
        return TEXT if column_dtype(stored) == TEXT else stored

    @property
    def chunks(self) -> Shape | None:
        return self._session.reading(self._session.spec, self._path).chunks

    def __getitem__(self, key: Any) -> Any:
        return self._session.reading(self._read, key)

    def __iter__(self) -> Iterator[Any]:
        return map(unmasked, super().__iter__())

    @property
    def _label(self) -> str:
        return f"column {self._name!r} of the log in {self._session.options.location!r}"

    def _whole(self) -> Any:
        """All values, with None where masked. Dropping the mask would pass blanks off as data."""
        values = self[...]
        return np.array(values.tolist(), object) if np.ma.is_masked(values) else np.asarray(values)

    def _read(self, key: Any) -> Any:
        """Index the stored array itself if it needs no mask, padding, cutting or decoding."""
        shape, dtype = self.shape, self.dtype
        length = self._length(self._path)
        complete = length >= shape[0] and (has_nan(dtype) or not self._has_mask())
        if complete and (access := self._session.access(self._path)).layout.dtype == dtype:
            if type(key) is int and -shape[0] <= key < shape[0]:
                return access.read(key % shape[0])
            if length == shape[0]:
                return access.read(key)
        chunks = self.chunks or slab(shape, 2**16 // dtype.itemsize)
        values = Assembled(self._label, shape, dtype, chunks, self._read_values)[key]
        if complete or has_nan(dtype):
            return values
        missing = Assembled(self._label, shape, np.dtype(bool), chunks, self._read_missing)[key]
        if not isinstance(values, np.ndarray):
            return None if missing else values
        return np.ma.MaskedArray(values, missing)

    def _read_values(self, box: Box, out: Values) -> None:
        access, stored = self._session.access(self._path), self._within(box, self._path)
        count = stored.shape[0]
        if access.layout.dtype == out.dtype:
            access.read_box(stored, out[:count])
        elif out.dtype == TEXT:
            texts = [_decoded(each) for each in access.read_box(stored).flat]
            out[:count] = np.array(texts, TEXT).reshape(stored.shape)
        else:
            out[:count] = access.read_box(stored)
        if count < len(out):
            out[count:] = blank(out.dtype)

    def _read_missing(self, box: Box, out: Values) -> None:
        missing = np.zeros(len(out), bool)
        if self._has_mask():
            marked = self._within(Box(box.start[:1], box.stop[:1]), self._mask_path)
            missing[: marked.shape[0]] = self._session.access(self._mask_path).read_box(marked)
        missing[self._within(box, self._path).shape[0] :] = True
        out.T[...] = missing

    def _has_mask(self) -> bool:
        # The session keeps a spec for as long as it stays on one commit.
        spec, (asked_at, masked) = self._session.spec(self._path), self._masked
        if spec is not asked_at:
            masked = self._session.tree.kind(self._mask_path) == "array"
            self._masked = spec, masked
        return masked

    def _length(self, path: str) -> int:
        return self._session.spec(path).shape[0]

    def _within(self, box: Box, path: str) -> Box:
        """The part of `box` that an array has, which may be short."""
        stop = max(min(box.stop[0], self._length(path)), box.start[0])
        return Box(box.start, (stop, *box.stop[1:]))


def unmasked(row: Any) -> Any:
    """One frame of a masked array as it was appended: None, or a plain value."""
    if not isinstance(row, np.ma.MaskedArray):
        return row
    return None if np.ma.is_masked(row) else row.data


def _decoded(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def read_log(
    path: Place, *, group: str | None = None, storage_options: StorageOptions | None = None
) -> "LogReader":
    """The columns of a log of ours or of HOOMD-blue's, by names such as "atoms/position".

    `group` is needed only to choose among several logs in one file.
    """
    wanted = None if group is None else log_layout.group_path(group)
    session = Session(OpenOptions(location_of(path, storage_options)))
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
