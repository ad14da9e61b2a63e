"""Read a log, finished or not, as lazy columns."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, sleep
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from chunkwright.arrays.indexable import ROWS_NBYTES, Indexable
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import (
    CorruptError,
    DataError,
    MissingDependencyError,
    MissingObjectError,
    SelectionError,
    WrongTypeError,
)
from chunkwright.formats import log_layout
from chunkwright.formats.log_layout import ColumnLayout
from chunkwright.logs.assembled import Assembled
from chunkwright.logs.frames import TEXT, blank, column_dtype, has_nan
from chunkwright.model.grid import Box, slab
from chunkwright.model.messages import suggestion
from chunkwright.model.offsets import lie_within, split
from chunkwright.model.tree import join
from chunkwright.model.types import Shape, Values
from chunkwright.storage.locations import Place, StorageOptions, location_of

if TYPE_CHECKING:
    import xarray

_POLL_SECONDS = 0.05
_CELL_NBYTES = 100
"""What Python spends on one value of a frame."""


class TruncatedError(DataError):
    """Frames that a reader counted on are gone."""


class LogState:
    """What a reader shares with its columns: the file, the group and the number of frames."""

    def __init__(self, session: Session, group: str, frames: int = 0, serial: int = 0) -> None:
        self.session, self.group, self.frames = session, group, frames
        self.serial = serial
        """The number of the last truncation that `frames` takes into account."""

    def kept_since(self, serial: int) -> int | None:
        """The fewest frames that any later truncation left. None if there has been none."""
        truncations = log_layout.truncations(self.session.tree, self.group)
        return next((frames for number, frames in truncations if number > serial), None)


class _Extent(NamedTuple):
    """How much of a column's arrays belongs to the reader's frames, as of one commit."""

    count: int  # type: ignore[assignment]
    """Of values."""
    rows: int
    masked: bool
    layout: ColumnLayout


class Column(Indexable):
    """A lazy array with a value for each frame along its first axis, or for each of `frames`.

    None reads as NaN or NaT in a column of floats, complex numbers or times. Any other column that
    holds a None gives masked arrays, and None for a single cell that has no value.
    """

    def __init__(self, state: LogState, name: str) -> None:
        self._state, self._session, self._name = state, state.session, name
        self._path = join(state.group, name)
        self._known: tuple[object, tuple[int, int], _Extent] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._state, self._name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> Shape:
        return self._session.reading(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._session.reading(self._dtype)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Its attributes, without those by which the log keeps house."""
        return _attrs(self._session, self._path, log_layout.COLUMN_KEYS)

    @property
    def optional(self) -> bool:
        return self._session.reading(self._extent).layout.frames is not None

    @property
    def masked(self) -> bool:
        """Whether it may hold None in a type that has no NaN."""
        return self._session.reading(self._is_masked)

    @property
    def frames(self) -> Values:
        """The number of the frame that each value belongs to."""
        return self._session.reading(lambda: self._numbers(0, self._extent().count))

    def between(self, start: int, stop: int) -> tuple[Values, Any]:
        """The numbers of the frames in `start:stop` that have a value, and those values."""

        def read() -> tuple[Values, Any]:
            numbers, places = self.locate(start, stop)
            return numbers, self._select(places)

        return self._session.reading(read)

    def locate(self, start: int, stop: int) -> tuple[Values, slice]:
        """As `between`, but with the index of the values in place of them."""

        def read() -> tuple[Values, slice]:
            frames, layout = range(self._state.frames)[start:stop], self._extent().layout
            first, end = self._before(layout, frames.start), self._before(layout, frames.stop)
            return self._numbers(first, end), slice(first, end)

        return self._session.reading(read)

    @property
    def chunks(self) -> Shape | None:
        return self._session.reading(self._session.spec, self._path).chunks

    def __getitem__(self, key: Any) -> Any:
        return self._session.reading(self._select, key)

    def __iter__(self) -> Iterator[Any]:
        return map(unmasked, super().__iter__())

    @property
    def _label(self) -> str:
        return f"column {self._name!r} of the log in {self._session.options.location!r}"

    def _whole(self) -> Any:
        """All values, with None where masked. Dropping the mask would pass blanks off as data."""
        values = self[...]
        return np.array(values.tolist(), object) if np.ma.is_masked(values) else np.asarray(values)

    def _shape(self) -> Shape:
        return (self._extent().rows, *self._session.spec(self._path).shape[1:])

    def _dtype(self) -> np.dtype[Any]:
        stored, time = self._session.spec(self._path).dtype, self._extent().layout.time
        return time if time is not None else TEXT if column_dtype(stored) == TEXT else stored

    def _is_masked(self) -> bool:
        extent = self._extent()
        short = self._length(self._path) < extent.rows
        return (extent.masked or short) and not has_nan(self._dtype())

    def _extent(self) -> _Extent:
        # The session keeps a spec for as long as it stays on one commit.
        state, spec = self._state, self._session.spec(self._path)
        known, view = self._known, (state.frames, state.serial)
        if known is None or known[0] is not spec or known[1] != view:
            known = self._known = spec, view, self._measure()
        return known[2]

    def _measure(self) -> _Extent:
        state, tree = self._state, self._session.tree
        if (kept := state.kept_since(state.serial)) is not None and kept < state.frames:
            raise TruncatedError(
                f"cannot read {self._label}: it had {state.frames:,} frames, and was truncated to "
                f"{kept:,}. Call refresh()."
            )
        layout = log_layout.column_layout(tree, state.group, self._name)
        rows = count = self._before(layout, state.frames)
        if layout.offsets:
            if count >= self._length(layout.offsets):
                raise self._damaged()
            rows = int(self._session.access(layout.offsets).read(count))
        if layout.indexes and not 0 <= rows <= self._length(self._path):
            raise self._damaged()
        return _Extent(count, rows, tree.kind(layout.mask) == "array", layout)

    def _damaged(self) -> CorruptError:
        return CorruptError(
            f"{self._label} is damaged: its frame numbers or offsets point outside its values. "
            "Read its arrays with chunkwright.open."
        )

    def _before(self, layout: ColumnLayout, frame: int) -> int:
        """How many values the frames before this one have."""
        if layout.frames is None:
            return frame
        numbers, count = self._session.access(layout.frames), self._length(layout.frames)
        if not count or numbers.read(count - 1) < frame:
            return count
        return bisect.bisect_left(range(count), frame, key=numbers.read)

    def _numbers(self, first: int, end: int) -> Values:
        if (path := self._extent().layout.frames) is None:
            return np.arange(first, end)
        return np.asarray(self._session.access(path).read(slice(first, end)))

    def _select(self, key: Any) -> Any:
        """Index the stored array itself if it needs no mask, padding, cutting or decoding."""
        shape, dtype = self._shape(), self._dtype()
        length = self._length(self._path)
        complete = length >= shape[0] and not self._is_masked()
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
        if (extent := self._extent()).masked:
            marked = self._within(Box(box.start[:1], box.stop[:1]), extent.layout.mask)
            missing[: marked.shape[0]] = self._session.access(extent.layout.mask).read_box(marked)
        missing[self._within(box, self._path).shape[0] :] = True
        out.T[...] = missing

    def _length(self, path: str) -> int:
        return self._session.spec(path).shape[0]

    def _within(self, box: Box, path: str) -> Box:
        """The part of `box` that an array has, which may be short."""
        stop = max(min(box.stop[0], self._length(path)), box.start[0])
        return Box(box.start, (stop, *box.stop[1:]))


class RaggedColumn(Column):
    """A column whose values differ in their first length. One index gives an array, more a list."""

    @property
    def shape(self) -> Shape:
        """None stands for the length that changes."""
        count = self._session.reading(self._extent).count
        return (count, None, *super().shape[1:])  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def rows(self) -> Column:
        """The rows of all its values, end to end."""
        return Column(self._state, self._name)

    @property
    def offsets(self) -> Values:
        """Where each value starts in `rows`, and where the last one ends."""
        return self._session.reading(lambda: self._offsets(0, self._extent().count))

    @property
    def lengths(self) -> Values:
        return np.diff(self.offsets)

    def _whole(self) -> Any:
        return np.fromiter(self[:], object)

    def _offsets(self, first: int, end: int) -> Values:
        extent = self._extent()
        assert extent.layout.offsets
        offsets: Values = self._session.access(extent.layout.offsets).read(slice(first, end + 1))
        if not lie_within(offsets[:-1], offsets[1:], extent.rows):
            raise self._damaged()
        return offsets

    def _cells(self, first: int, end: int) -> list[Values]:
        offsets = self._offsets(first, end)
        return split(super()._select(slice(int(offsets[0]), int(offsets[-1]))), np.diff(offsets))

    def _select(self, key: Any) -> Any:
        terms = key if isinstance(key, tuple) else (key,)
        which = slice(None) if not terms or terms[0] is ... else terms[0]
        inner = terms if terms and terms[0] is ... else terms[1:]
        places = range(self._extent().count)
        if isinstance(which, slice) and (run := places[which]).step == 1:
            return [cell[inner] for cell in self._cells(run.start, run.start + len(run))]
        try:
            if isinstance(which, int | np.integer):
                place = places[which]
                return self._cells(place, place + 1)[0][inner]
            picked = np.arange(len(places))[which]
            return [self._cells(place, place + 1)[0][inner] for place in map(int, picked)]
        except (IndexError, TypeError) as error:
            raise SelectionError(
                f"cannot index {self._label}, which has {len(places):,} values, with "
                f"{key!r:.60}: {error}"
            ) from None


Between: TypeAlias = Callable[[Column, int, int], tuple[Values, Any]]
"""Gives what to show of a column, in the form that `Column.between` does."""


def _attrs(session: Session, path: str, own: frozenset[str]) -> Mapping[str, Any]:
    attrs = session.reading(lambda: dict(session.tree.attrs(path)))
    return MappingProxyType({key: value for key, value in attrs.items() if key not in own})


def _names(given: str | Iterable[str] | None, default: Iterable[str]) -> Iterable[str]:
    return default if given is None else [given] if isinstance(given, str) else given


@contextmanager
def _needing(package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingDependencyError(f"that needs {package} ({error}). Install it.") from error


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
        return _attrs(self._session, self._state.group, log_layout.GROUP_KEYS)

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
        return dataset(self, self._state, _names(columns, self))

    def _batches(
        self,
        start: int,
        timeout: float | None,
        on_truncate: Callable[[int], object] | None,
        between: Between,
    ) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """As `follow`, but some frames at a time, with the number of the first."""
        patience = math.inf if timeout is None else timeout
        known, serial = self.refresh(), self._state.serial
        done = max(start + known, 0) if start < 0 else start
        deadline = monotonic() + patience

        def step() -> tuple[int | None, list[dict[str, Any]]]:
            """As of one commit: how many frames a truncation has kept, and the next frames."""
            state = self._state
            kept = state.kept_since(serial)
            if state.serial < serial or (kept is None and state.frames < known):
                kept = 0  # The file was replaced.
            return (kept, []) if kept is not None else (None, self._frames(done, between))

        while True:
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
        serial = max(log_layout.truncations(tree, state.group), default=(0, 0))[0]
        if frames and (frames, serial) == (state.frames, state.serial):
            return frames, serial, self._columns
        columns = {}
        for name in log_layout.column_names(tree, state.group):
            ragged = log_layout.RAGGED_KEY in tree.attrs(join(state.group, name))
            columns[name] = (RaggedColumn if ragged else Column)(state, name)
        return frames, serial, columns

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
