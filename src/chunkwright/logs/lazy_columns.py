"""The columns of a log as lazy arrays, which show the frames that their reader knows of."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.arrays.indexable import Indexable
from chunkwright.arrays.session import Session
from chunkwright.errors import (
    CorruptError,
    DataError,
    SelectionError,
)
from chunkwright.formats import log_layout
from chunkwright.formats.log_layout import ColumnLayout
from chunkwright.logs.assembled import Assembled
from chunkwright.logs.frames import TEXT, blank, column_dtype, has_nan
from chunkwright.model.grid import Box, slab
from chunkwright.model.offsets import lie_within, split
from chunkwright.model.tree import join
from chunkwright.model.types import Shape, Values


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
        return users_attrs(self._session, self._path, log_layout.COLUMN_KEYS)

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


def users_attrs(session: Session, path: str, own: frozenset[str]) -> Mapping[str, Any]:
    """An object's attributes, but for the log's `own`."""
    attrs = session.reading(lambda: dict(session.tree.attrs(path)))
    return MappingProxyType({key: value for key, value in attrs.items() if key not in own})


def unmasked(row: Any) -> Any:
    """One frame of a masked array as it was appended: None, or a plain value."""
    if not isinstance(row, np.ma.MaskedArray):
        return row
    return None if np.ma.is_masked(row) else row.data


def _decoded(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def columns_of(state: LogState) -> dict[str, Column]:
    """The columns that the log has, as of one commit."""
    tree, columns = state.session.tree, {}
    for name in log_layout.column_names(tree, state.group):
        ragged = log_layout.RAGGED_KEY in tree.attrs(join(state.group, name))
        columns[name] = (RaggedColumn if ragged else Column)(state, name)
    return columns
