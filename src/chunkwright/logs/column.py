"""One column in the file, as its log's writer sees it."""

import bisect
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from chunkwright.engine.appender import Appender
from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import CorruptError, DataError, UnsupportedError
from chunkwright.formats import log_layout
from chunkwright.formats.log_layout import FRAME_DIM, ColumnLayout, column_dims
from chunkwright.logs.frames import (
    TIMES,
    ColumnType,
    CompressedFrame,
    DType,
    StoredFrames,
    blank,
    cast,
    column_dtype,
    has_nan,
)
from chunkwright.logs.opening import make_groups
from chunkwright.logs.settings import LogSettings
from chunkwright.model.appending import AppendOperations
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.compression import Compression
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import join, split
from chunkwright.model.types import Shape, Values

_MASK = ColumnType(np.dtype(bool), ())
_INDEX = ColumnType(np.dtype(np.int64), ())


class StoredColumn:
    """Appends to a column's array, to its indexes and, from its first None on, to its mask."""

    type: ColumnType

    def __init__(
        self, appends: AppendOperations, settings: LogSettings, name: str, axis_stem: str
    ) -> None:
        """Name a column. Call `create` or `resume` next."""
        self._appends, self._tree, self._settings = appends, appends.tree, settings
        self._workers = Workers(settings.threads)
        self.name, self.path = name, join(settings.group, name)
        self._axis_stem = axis_stem
        self._mask_path = log_layout.mask_path(settings.group, name)
        self._mask: Appender | None = None
        self._frames: Appender | None = None
        self._offsets: Appender | None = None

    @property
    def masked(self) -> bool:
        return self._mask is not None

    @property
    def paths(self) -> list[str]:
        """Those of all its arrays."""
        return [self.path, *self._layout.indexes, *[self._mask_path] * self.masked]

    def create(self, column: ColumnType, compressed: CompressedFrame | None = None) -> None:
        """Make its arrays. If its first frame is `compressed`, they are to take such frames."""
        self._layout = layout = ColumnLayout.of(
            self._settings.group, self.name, optional=column.optional, ragged=column.ragged
        )
        self._create_values(column, *self._coding(column, compressed))
        if layout.frames:
            self._tree.set_attr(self.path, log_layout.OPTIONAL_KEY, 1)
            self._frames = self._create_beside(layout.frames, _INDEX, FRAME_DIM)
        if layout.offsets:
            self._tree.set_attr(self.path, log_layout.RAGGED_KEY, 1)
            self._offsets = self._create_beside(layout.offsets, _INDEX, "edge")
            self._offsets.append(np.zeros(1, np.int64))

    def resume(self, frames: int) -> None:
        """Carry on from `frames`, whatever length another writer left."""
        spec, attrs = self._tree.spec(self.path), self._tree.attrs(self.path)
        self._layout = layout = log_layout.column_layout(
            self._tree, self._settings.group, self.name
        )
        dtype = column_dtype(spec.dtype) if layout.time is None else layout.time
        if dtype is None:
            raise UnsupportedError(
                f"cannot append to {self._settings.label}: {self.path!r} has the type "
                f"{spec.dtype}, which no log of ours has. Start a new log."
            )
        self.type = ColumnType(
            dtype,
            spec.shape[1:],
            log_layout.DECLARED_KEY in attrs,
            optional=bool(layout.frames),
            ragged=bool(layout.offsets),
        )
        self.chunks, unseen = spec.chunks or (), log_layout.UNSEEN_KEY in attrs
        if not self.type.regular:
            self._resume_indexes(frames)
        self._values = self._cut(self.path, frames if self.type.regular else spec.shape[0])
        if self._tree.kind(self._mask_path) == "array":
            self._mask = self._cut(self._mask_path, self._values.length)
            self._repeat(self._mask, _MASK, False, self._values.length)
        if spec.maxshape[0] is not None:  # As in a log that was converted from Zarr.
            self.change(self.type)
        # HOOMD may have appended values since, and would not have removed the attribute.
        if unseen and not any(each.size for each in self._present()):
            self.type = replace(self.type, unseen=True)
        if self.type.regular:
            self._pad(frames)

    def declare(self) -> None:
        """Keep its present type for good."""
        if not self.type.declared:
            self._appends.mark_non_append()
            self._tree.set_attr(self.path, log_layout.DECLARED_KEY, 1)
            self.type = replace(self.type, declared=True)

    def append(self, block: StoredFrames, first: int) -> None:
        """Add frames, of which the first has that number."""
        if self._frames and block.frames is not None and len(block.frames):
            self._frames.append(block.frames + first)
        if self._offsets and block.lengths is not None and len(block.lengths):
            self._offsets.append(block.lengths.cumsum() + self._values.length)
        if block.encoded is not None:
            self._values.append_encoded(block.encoded)
            self._mark(None)
        elif len(block.values):
            self._append_rows(block.values, block.missing)

    def flush(self, *, last: bool) -> None:
        """Write the part-filled chunks, ahead of a commit."""
        for array in (self._values, self._mask, self._frames, self._offsets):
            if array is not None:
                array.seal(last=last)

    def truncate(self, frames: int) -> None:
        """Keep what the first `frames` frames hold. All of it has been flushed."""
        length = frames
        if (numbers := self._frames) is not None:
            length = bisect.bisect_left(
                range(numbers.length), frames, key=lambda i: _at(numbers, i)
            )
            numbers.truncate(length)
        if self._offsets is not None:
            count, length = length + 1, _at(self._offsets, length)
            self._offsets.truncate(count)
        self._values.truncate(length)
        if self._mask is not None:
            self._mask.truncate(length)

    def check_compressed(self, frame: CompressedFrame) -> None:
        """Refuse a frame that is no chunk of this array."""
        spec, backing = self._tree.spec(self.path), self._tree.backing(self.path)
        label = f"the column {self.name!r} of {self._settings.label}"
        if not isinstance(backing, ChunkBacking):
            raise UnsupportedError(f"{label} takes no compressed frames. Decompress the frame.")
        whole = (
            spec.chunks == (1, *frame.shape) and spec.shape[1:] == frame.shape and not spec.shards
        )
        typed = self.type.dtype == frame.dtype
        if not (whole and typed and _alike(frame, spec.compression, backing.pipeline)):
            raise DataError(
                f"{label} has {self.type.dtype} in chunks of {spec.chunks}, encoded by "
                f"{list(backing.pipeline.names)}, so it cannot take {frame.shape} {frame.dtype} "
                f"in {frame.compression}. Decompress the frame, or start a new column."
            )
        if frame.verify:
            try:
                place = np.zeros((1, len(spec.shape)), np.int64)
                ChunkCoder(backing).decode(place, Encoded([frame.data]))
            except CorruptError as error:
                raise DataError(
                    f"the bytes for {label} are not {frame.shape} {frame.dtype} as "
                    f"{frame.compression} stores them in {self._tree.format}: {error.cause}. Check "
                    "the shape, the type and the compression."
                ) from None

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` holds every value that has been appended."""
        return all(cast(values, dtype) is not None for values in self._present())

    def change(self, column: ColumnType, compressed: CompressedFrame | None = None) -> None:
        """Store the column again, by way of a scratch file, under a type that it `fits`."""
        if self.type.unseen:
            length = self._values.length
            self._replace(column, *self._coding(column, compressed))
            self._pad(length)
            return
        folder = os.path.dirname(os.path.realpath(self._settings.location))
        with tempfile.TemporaryFile(dir=folder) as scratch:
            for block in self._blocks():
                block = block if column == self.type else _widened(block, column.dtype)
                pickle.dump(block, scratch)
            end = scratch.tell()
            scratch.seek(0)
            compression = self._tree.spec(self.path).compression
            self._replace(column, None if compression and compression.foreign else compression)
            while scratch.tell() < end:
                self._append_rows(*pickle.load(scratch))

    def _coding(
        self, column: ColumnType, first: CompressedFrame | None
    ) -> tuple[Compression | None, Shape | None]:
        """The compression for a column's first value, and the chunks if that settles them."""
        if first is None:
            return self._settings.compression, None
        return first.compression, (1, *column.shape)

    def _append_rows(self, values: Values, missing: Values | None) -> None:
        if self._mask is None and missing is not None and missing.any():
            self._start_mask()
        self._values.append(values)
        self._mark(missing)

    def _mark(self, missing: Values | None) -> None:
        """Bring the mask up to the length of the values."""
        if (mask := self._mask) is not None:
            count = self._values.length - mask.length
            mask.append(np.zeros(count, bool) if missing is None else missing)

    def _resume_indexes(self, frames: int) -> None:
        """Refuse indexes that another program has put out of step with the values."""
        layout, count, sound = self._layout, frames, True
        if layout.frames:
            self._frames = self._reopen(layout.frames)
            count = self._frames.length
            sound = not count or _at(self._frames, count - 1) < frames
        if layout.offsets:
            self._offsets = self._reopen(layout.offsets)
            sound = sound and self._offsets.length == count + 1
            count = _at(self._offsets, count) if sound else count
        if not sound or count != self._tree.spec(self.path).shape[0]:
            raise DataError(
                f"cannot append to {self._settings.label}: it counts {frames:,} frames, but "
                f"{self.path!r} and {layout.indexes} do not agree with that. Resize them."
            )

    def _reopen(self, path: str) -> Appender:
        """Get ready to append to an index, storing it anew if a conversion fixed its length."""
        array = Appender(self._appends, path, self._workers)
        if self._tree.spec(path).maxshape[0] is not None:
            numbers = array.read(slice(None))
            self._appends.mark_non_append()
            self._tree.delete(path)
            array = self._create_beside(path, _INDEX, "edge")
            array.append(numbers)
        return array

    def _replace(
        self, column: ColumnType, compression: Compression | None, chunks: Shape | None = None
    ) -> None:
        """Put an empty array with the same attributes and links in the column's place."""
        self._appends.mark_non_append()
        with self._appends.replacing(self.path):
            attrs = dict(self._tree.attrs(self.path))
            attrs.pop(log_layout.UNSEEN_KEY, None)
            old = self._tree.spec(self.path)
            self._tree.delete(self.path)
            if self._mask is not None:
                self._mask = None
                self._tree.delete(self._mask_path)
            # Chunks may have been chosen, and other programs may have been told of them.
            same = old.maxshape[0] is None and not (self.type.unseen or self._settings.hoomd)
            self._create_values(column, compression, old.chunks if same else chunks)
            for key, value in attrs.items():
                self._tree.set_attr(self.path, key, value)

    def _create_values(
        self, column: ColumnType, compression: Compression | None, chunks: Shape | None = None
    ) -> None:
        chunks = chunks or self._settings.chosen_chunks(self.name, column)
        spec = self._settings.spec(column, self._tree.format, compression, chunks)
        rank, optional, ragged = len(spec.shape), column.optional, column.ragged
        dims = column_dims(self._axis_stem, rank, optional=optional, ragged=ragged)
        self.type, self._values = column, self._create(self.path, spec, dims)
        self.chunks = self._tree.spec(self.path).chunks or ()
        if column.declared:
            self._tree.set_attr(self.path, log_layout.DECLARED_KEY, 1)
        if column.unseen:
            self._tree.set_attr(self.path, log_layout.UNSEEN_KEY, 1)
        if column.dtype.kind in TIMES:
            for key, value in log_layout.time_attrs(column.dtype).items():
                self._tree.set_attr(self.path, key, value)

    def _create_beside(self, path: str, kind: ColumnType, axis: str | None = None) -> Appender:
        """Make a mask, or an index along an `axis` of its own."""
        spec = self._settings.spec(kind, self._tree.format, None)
        return self._create(path, spec, (f"{self._axis_stem}_{axis}" if axis else FRAME_DIM,))

    def _create(self, path: str, spec: ArraySpec, dims: tuple[str, ...]) -> Appender:
        self._appends.mark_non_append()
        make_groups(self._tree, split(path)[0])
        named = self._tree.format.startswith("zarr")  # xarray opens no Zarr array without names.
        self._tree.create_array(path, replace(spec, dims=dims) if named else spec)
        return Appender(self._appends, path, self._workers)

    def _cut(self, path: str, length: int) -> Appender:
        """Cut an array down to `length` if it is longer, and get ready to append to it."""
        shape = self._tree.spec(path).shape
        if shape[0] > length:
            self._appends.mark_non_append()
            self._tree.resize(path, (length, *shape[1:]))
        return Appender(self._appends, path, self._workers)

    def _start_mask(self) -> None:
        self._mask = self._create_beside(self._mask_path, _MASK)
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
            block = values.read(span)
            times = self.type.dtype.kind in TIMES
            yield block.astype(self.type.dtype) if times else block, missing.astype(bool)

    def _present(self) -> Iterator[Values]:
        """The stored values that are not None, a few at a time."""
        for values, missing in self._blocks():
            yield values[~np.isnan(values)] if has_nan(values.dtype) else values[~missing]


def _at(index: Appender, place: int) -> int:
    return int(index.read(slice(place, place + 1))[0])


def _alike(frame: CompressedFrame, stored: Compression | None, pipeline: Pipeline) -> bool:
    """Whether an array decodes a frame as it was encoded. The level does not matter to that."""
    given = frame.compression
    if stored is None or (given.name, given.checksum) != (stored.name, stored.checksum):
        return False
    if given.name == "blosc":  # Its own header tells its compressor and its shuffle.
        return not pipeline.shuffle_nbytes
    shuffled = given.shuffle == "byte" and frame.dtype.itemsize > 1
    return given.inner == stored.inner and shuffled == bool(pipeline.shuffle_nbytes)


def _widened(block: tuple[Values, Values], dtype: DType) -> tuple[Values, Values]:
    values, missing = block
    with np.errstate(all="ignore"):
        values = values.astype(dtype)
    values[missing] = blank(dtype)
    return values, missing & (not has_nan(dtype))
