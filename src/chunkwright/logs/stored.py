"""One column in the file, as its writer sees it."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from chunkwright.engine.appender import Appender
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import UnsupportedError
from chunkwright.formats import log_layout
from chunkwright.logs.frames import StoredFrames
from chunkwright.logs.opening import make_groups
from chunkwright.logs.settings import LogSettings
from chunkwright.logs.types import ColumnType, DType, blank, cast, column_dtype, has_nan
from chunkwright.model.appending import AppendOperations
from chunkwright.model.compression import Compression
from chunkwright.model.tree import join, split
from chunkwright.model.types import Values

_MASK = ColumnType(np.dtype(bool), ())


class StoredColumn:
    """Appends to a column's array and, from its first None on, to a mask of that length."""

    type: ColumnType

    def __init__(self, appends: AppendOperations, settings: LogSettings, name: str) -> None:
        """Name a column. Call `create` or `resume` next."""
        self._appends, self._tree, self._settings = appends, appends.tree, settings
        self._workers = Workers(settings.threads)
        self.path = join(settings.group, name)
        self._mask_path = log_layout.mask_path(settings.group, name)
        self._mask: Appender | None = None

    @property
    def masked(self) -> bool:
        return self._mask is not None

    def create(self, column: ColumnType, compression: Compression | None) -> None:
        self.type = column
        self._values = self._create(self.path, column, compression)
        self.chunks = self._tree.spec(self.path).chunks or ()
        if column.declared:
            self._tree.set_attr(self.path, log_layout.DECLARED_KEY, 1)
        if column.unseen:
            self._tree.set_attr(self.path, log_layout.UNSEEN_KEY, 1)

    def resume(self, frames: int) -> None:
        """Carry on from `frames`, whatever length another writer left."""
        spec, attrs = self._tree.spec(self.path), self._tree.attrs(self.path)
        dtype = column_dtype(spec.dtype)
        if dtype is None:
            raise UnsupportedError(
                f"cannot append to {self._settings.label}: {self.path!r} has the type "
                f"{spec.dtype}, which no log of ours has. Start a new log."
            )
        self.type = ColumnType(dtype, spec.shape[1:], log_layout.DECLARED_KEY in attrs)
        self.chunks, unseen = spec.chunks or (), log_layout.UNSEEN_KEY in attrs
        self._values = self._cut(self.path, frames)
        if self._tree.kind(self._mask_path) == "array":
            self._mask = self._cut(self._mask_path, self._values.length)
            self._repeat(self._mask, _MASK, False, self._values.length)
        if spec.maxshape[0] is not None:  # As in a log that was converted from Zarr.
            self.change(self.type)
        # HOOMD may have appended values since, and would not have removed the attribute.
        if unseen and not any(each.size for each in self._present()):
            self.type = replace(self.type, unseen=True)
        self._pad(frames)

    def declare(self) -> None:
        """Keep its present type for good."""
        if not self.type.declared:
            self._appends.mark_non_append()
            self._tree.set_attr(self.path, log_layout.DECLARED_KEY, 1)
            self.type = replace(self.type, declared=True)

    def append(self, block: StoredFrames) -> None:
        values, missing = block
        if self._mask is None and missing is not None and missing.any():
            self._start_mask()
        self._values.append(values)
        if self._mask is not None:
            self._mask.append(np.zeros(len(values), bool) if missing is None else missing)

    def flush(self, *, last: bool) -> None:
        """Write the part-filled chunks, ahead of a commit."""
        self._values.seal(last=last)
        if self._mask is not None:
            self._mask.seal(last=last)

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` holds every value that has been appended."""
        return all(cast(values, dtype) is not None for values in self._present())

    def change(self, column: ColumnType) -> None:
        """Store the column again, by way of a scratch file, under a type that it `fits`."""
        if self.type.unseen:
            length = self._values.length
            self._replace(column, self._settings.compression)
            self._pad(length)
            return
        folder = os.path.dirname(os.path.realpath(self._settings.location))
        with tempfile.TemporaryFile(dir=folder) as scratch:
            count = 0
            for block in self._blocks():
                count += 1
                pickle.dump(
                    block if column == self.type else _widened(block, column.dtype), scratch
                )
            scratch.seek(0)
            compression = self._tree.spec(self.path).compression
            self._replace(column, None if compression and compression.foreign else compression)
            for _ in range(count):
                self.append(StoredFrames(*pickle.load(scratch)))

    def _replace(self, column: ColumnType, compression: Compression | None) -> None:
        """Put an empty array with the same attributes in the column's place."""
        self._appends.mark_non_append()
        attrs = dict(self._tree.attrs(self.path))
        attrs.pop(log_layout.UNSEEN_KEY, None)
        self._tree.delete(self.path)
        if self._mask is not None:
            self._mask = None
            self._tree.delete(self._mask_path)
        self.create(column, compression)
        for key, value in attrs.items():
            self._tree.set_attr(self.path, key, value)

    def _create(self, path: str, column: ColumnType, compression: Compression | None) -> Appender:
        self._appends.mark_non_append()
        make_groups(self._tree, split(path)[0])
        self._tree.create_array(path, self._settings.spec(column, self._tree.format, compression))
        return Appender(self._appends, path, self._workers)

    def _cut(self, path: str, length: int) -> Appender:
        """Cut an array down to `length` if it is longer, and get ready to append to it."""
        shape = self._tree.spec(path).shape
        if shape[0] > length:
            self._appends.mark_non_append()
            self._tree.resize(path, (length, *shape[1:]))
        return Appender(self._appends, path, self._workers)

    def _start_mask(self) -> None:
        self._mask = self._create(self._mask_path, _MASK, None)
        if self._settings.hoomd:
            masks = join(self._settings.group, log_layout.MASKS)
            self._tree.set_attr(masks, log_layout.VERSION_KEY, log_layout.VERSION)
        self._repeat(self._mask, _MASK, False, self._values.length)

    def _pad(self, length: int) -> None:
        """Add None up to `length`."""
        if self._values.length < length and not has_nan(self.type.dtype) and self._mask is None:
            self._start_mask()
        self._repeat(self._values, self.type, blank(self.type.dtype), length)
        if self._mask is not None:
            self._repeat(self._mask, _MASK, True, length)

    def _repeat(self, array: Appender, column: ColumnType, value: object, length: int) -> None:
        """Append `value` until the array has `length` frames."""
        for span in self._spans(length - array.length, column):
            array.append(np.full((span.stop - span.start, *column.shape), value, column.dtype))

    def _spans(self, count: int, column: ColumnType) -> Iterable[slice]:
        # Converting a block takes a few copies of it, in a wider type.
        most = self._settings.memory_nbytes // 8 // max(column.frame_nbytes, 1)
        return even_slices(count, max(most, 1))

    def _blocks(self) -> Iterator[tuple[Values, Values]]:
        """All stored frames and which of them are None, a few at a time."""
        self.flush(last=False)
        # Until an array is opened anew, libhdf5 misreports the mask of the chunk last written.
        self._appends.mark_non_append()
        values = open_access(self._tree.backing(self.path), self._workers)
        mask = self._mask and open_access(self._tree.backing(self._mask_path), self._workers)
        for span in self._spans(self._values.length, self.type):
            missing = mask.read(span) if mask else np.zeros(span.stop - span.start)
            yield values.read(span), missing.astype(bool)

    def _present(self) -> Iterator[Values]:
        """The stored values that are not None, a few at a time."""
        for values, missing in self._blocks():
            yield values[~np.isnan(values)] if has_nan(values.dtype) else values[~missing]


def _widened(block: tuple[Values, Values], dtype: DType) -> tuple[Values, Values]:
    values, missing = block
    with np.errstate(all="ignore"):
        values = values.astype(dtype)
    values[missing] = blank(dtype)
    return values, missing & (not has_nan(dtype))
