"""Read a log, finished or not, as lazy columns."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NoReturn, Self

from chunkwright.arrays.indexable import ROWS_NBYTES
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import (
    MissingDependencyError,
    MissingObjectError,
    WrongTypeError,
)
from chunkwright.formats import log_layout
from chunkwright.logs.lazy_columns import (
    Between,
    Column,
    LogState,
    TruncatedError,
    columns_of,
    unmasked,
    users_attrs,
)
from chunkwright.model.messages import suggestion
from chunkwright.storage.locations import Place, StorageOptions, location_of

if TYPE_CHECKING:
    import xarray

_POLL_SECONDS = 0.05
_CELL_NBYTES = 100
"""What Python spends on one value of a frame."""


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
    """A log's columns by name. They show its first `frames` frames, until `refresh`."""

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

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes of its group, without those by which the log keeps house."""
        return users_attrs(self._session, self._state.group, log_layout.GROUP_KEYS)

    def refresh(self) -> int:
        """Take in what has been committed since, and give the new number of frames."""
        state = self._state
        state.frames, state.serial, self._columns = self._session.reading(self._read_state)
        return self.frames

    def follow(
        self,
        start: int = 0,
        *,
        timeout: float | None = None,
        on_truncate: Callable[[int], object] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Each frame from `start` on, by column name, waiting for those still to come.

        It ends once `timeout` seconds bring no new frame. A negative `start` counts from the end.
        If frames that it has passed are truncated, it raises; or it calls `on_truncate` with the
        number of frames kept, and goes on from there.
        """
        for _, frames in self._batches(start, timeout, on_truncate, Column.between):
            yield from frames

    def to_pandas(self, columns: str | Iterable[str] | None = None) -> Any:
        """A DataFrame with a row for each frame, in which None and absent values are missing.

        By default it has the columns of scalars. Any other that you name has an array in each cell.
        """
        with _needing("pandas"):
            from chunkwright.logs.dataframe import dataframe
        scalars = [name for name, column in self.items() if column.ndim == 1]
        return dataframe({name: self[name] for name in _names(columns, scalars)}, self.frames)

    def to_xarray(self, columns: str | Iterable[str] | None = None) -> "xarray.Dataset":
        """A lazy Dataset along the dimension "frame", in which None is missing."""
        with _needing("xarray"):
            from chunkwright.logs.variables import dataset
        return dataset(self, self._state, _names(columns, self), self.attrs)

    def _batches(
        self,
        start: int,
        timeout: float | None,
        on_truncate: Callable[[int], object] | None,
        between: Between,
    ) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """As `follow`, but some frames at a time, with the number of the first."""
        patience = math.inf if timeout is None else timeout
        self._turn_to_new_file()
        known, serial = self.refresh(), self._state.serial
        done = max(start + known, 0) if start < 0 else start
        deadline = monotonic() + patience

        def step() -> tuple[int | None, list[dict[str, Any]]]:
            """As of one commit: how many frames a truncation has kept, and the next frames."""
            state = self._state
            kept = state.kept_since(serial)
            if replaced or state.serial < serial or (kept is None and state.frames < known):
                kept = 0  # The file was replaced.
            return (kept, []) if kept is not None else (None, self._frames(done, between))

        while True:
            replaced = self._turn_to_new_file()
            self.refresh()
            kept, frames = self._session.reading(step)
            passed, known, serial = min(done, known), self.frames, self._state.serial
            if kept is not None:
                if kept < passed:
                    self._report(kept, on_truncate)
                    done = kept
            elif frames:
                yield done, frames
                done, deadline = done + len(frames), monotonic() + patience
            elif monotonic() >= deadline:
                return
            else:
                sleep(_POLL_SECONDS)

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

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Or pandas and NumPy would take it for the list of its names."""
        raise WrongTypeError(f"{self._label} is no array. For a DataFrame, call its to_pandas().")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._label}: {self.frames:,} frames of {list(self._columns)}>"

    @property
    def _label(self) -> str:
        return f"the log {self._state.group!r} in {self._session.options.location!r}"

    def _turn_to_new_file(self) -> bool:
        """Mode "w" may replace the file, and the one that is open then never grows again."""
        if replaced := self._session.reopen_if_replaced():
            self._state.frames = 0  # So that the columns are listed anew.
        return replaced

    def _report(self, kept: int, on_truncate: Callable[[int], object] | None) -> None:
        if on_truncate is None:
            event = f"truncated to {kept:,} frames" if kept else "started afresh"
            raise TruncatedError(
                f"{self._label} was {event}. Follow it again from {kept}, or give on_truncate=."
            )
        on_truncate(kept)

    def _read_state(self) -> tuple[int, int, dict[str, Column]]:
        """The number of frames, that of the last truncation, and the columns, as of one commit."""
        tree, state = self._session.tree, self._state
        frames = log_layout.frame_count(tree, state.group)
        serial = log_layout.last_truncation(tree, state.group)
        if frames and (frames, serial) == (state.frames, state.serial):
            return frames, serial, self._columns
        return frames, serial, columns_of(state)

    def _frames(self, start: int, between: Between) -> list[dict[str, Any]]:
        """The frames from `start` on, or as many as take little memory."""
        if start >= self.frames:
            return []
        columns = self._columns
        frame_nbytes = sum(
            column.nbytes + _CELL_NBYTES * len(column) for column in columns.values()
        )
        stop = min(start + max(ROWS_NBYTES * self.frames // max(frame_nbytes, 1), 1), self.frames)
        frames: list[dict[str, Any]] = [{} for _ in range(start, stop)]
        for name, column in columns.items():
            numbers, values = between(column, start, stop)
            for number, value in zip(numbers.tolist(), values, strict=True):
                frames[number - start][name] = unmasked(value)
        return frames


def _names(given: str | Iterable[str] | None, default: Iterable[str]) -> Iterable[str]:
    return default if given is None else [given] if isinstance(given, str) else given


@contextmanager
def _needing(package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingDependencyError(f"that needs {package} ({error}). Install it.") from error
