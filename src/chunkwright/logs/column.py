"""One column of a log, as its readers see it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from chunkwright.arrays.indexable import Indexable
from chunkwright.arrays.session import Session
from chunkwright.formats.log_layout import mask_path
from chunkwright.logs.assembled import Assembled
from chunkwright.logs.types import TEXT, blank, column_dtype, has_nan
from chunkwright.model.grid import Box, slab
from chunkwright.model.tree import join
from chunkwright.model.types import Shape, Values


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
