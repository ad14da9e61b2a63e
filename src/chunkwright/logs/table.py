"""A log's columns in the file, as its writer sees them, and whether new frames fit them."""

import os
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from chunkwright.engine.appender import Appender
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import DataError, MissingObjectError, OptionError, UnsupportedError
from chunkwright.formats import log_layout
from chunkwright.logs.frames import (
    ColumnFrames,
    ColumnType,
    DType,
    FrameBatch,
    StoredFrames,
    blank,
    cast,
    check_names,
    column_dtype,
    filled,
    has_nan,
    type_name,
    wider,
)
from chunkwright.logs.opening import check_replaceable, delete_columns, make_groups, open_log
from chunkwright.logs.settings import LogSettings
from chunkwright.model.appending import AppendOperations
from chunkwright.model.compression import Compression
from chunkwright.model.messages import suggestion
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
            for block in self._blocks():
                block = block if column == self.type else _widened(block, column.dtype)
                pickle.dump(block, scratch)
            end = scratch.tell()
            scratch.seek(0)
            compression = self._tree.spec(self.path).compression
            self._replace(column, None if compression and compression.foreign else compression)
            while scratch.tell() < end:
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


class LogTable:
    """Creates, resumes and widens the columns, and commits them with their count of frames."""

    def __init__(self, settings: LogSettings, commit_all: Callable[[], None]) -> None:
        """Open the log. `commit_all` writes and commits the frames that wait in memory."""
        self.settings = settings
        self._commit_all = commit_all
        self._appends = open_log(settings)
        self.tree = self._appends.tree
        self.columns: dict[str, StoredColumn] = {}
        self._announced: set[str] = set()
        try:
            self.frames = log_layout.frame_count(self.tree, settings.group)
            self._resume()
            self.commit()
        except BaseException:
            self.tree.close()
            raise

    def create(self, batch: FrameBatch) -> None:
        """Make the columns for the first frames. A refusal leaves none."""
        check_names(batch)
        self._check_declared(list(batch))
        for name in batch:
            self._check_free(name)
        types = {name: self._first_type(name, rows) for name, rows in batch.items()}
        columns = {name: StoredColumn(self._appends, self.settings, name) for name in batch}
        try:
            for name, column in columns.items():
                column.create(types[name], self.settings.compression)
                if not log_layout.is_hoomds(self.tree, self.settings.group):
                    self.tree.set_attr(column.path, log_layout.COLUMN_KEY, name)
        except (OptionError, UnsupportedError):
            self._appends.mark_non_append()
            self.tree.transaction.rollback()
            raise
        self.columns = columns

    def fit(self, batch: FrameBatch) -> tuple[dict[str, StoredFrames], dict[str, ColumnType]]:
        """Give what to store, and the new types that columns need first. It changes no values."""
        if batch.keys() != self.columns.keys():
            raise self._other_columns(batch)
        blocks, changes = {}, {}
        for name, rows in batch.items():
            column, values = self.columns[name].type, rows.values
            if values is not None:
                column, values = self._fit(name, column, values)
            if column != self.columns[name].type:
                self._check_storable(name, column.dtype)
                check_replaceable(self.tree, self.settings.group, [name])
                changes[name] = column
            blocks[name] = filled(rows, values, column)
        return blocks, changes

    def append(self, blocks: dict[str, StoredFrames], count: int) -> None:
        for name, column in self.columns.items():
            column.append(blocks[name])
        self.frames += count

    def commit(self, *, last: bool = False) -> None:
        for column in self.columns.values():
            column.flush(last=last)
        if self.frames:
            self._appends.count(self.settings.group, log_layout.FRAMES_KEY, self.frames)
        self._appends.commit()

    def announce(self, names: Collection[str] | None) -> dict[str, StoredColumn]:
        """Describe some columns, or all, to other programs. Their types then no longer widen."""
        label = self.settings.label
        if not self.columns:
            raise DataError(f"{label} has no columns to describe yet. Append a frame first.")
        announced = {}
        for name in self.columns if names is None else names:
            if (column := self.columns.get(name)) is None:
                hint = suggestion(name, self.columns, "columns")
                raise MissingObjectError(f"{label} has no column {name!r}. {hint}")
            if column.masked or column.type.unseen:
                raise DataError(
                    f"the column {name!r} of {label} holds None, which a stream would show as a "
                    "value. Log NaN in a column of floats, or leave it out with keys=."
                )
            announced[name] = column
        self._announced.update(announced)
        return announced

    def _resume(self) -> None:
        group = self.settings.group
        names = log_layout.own_columns(self.tree, group)
        if not self.frames and log_layout.is_hoomds(self.tree, group):
            if names:  # HOOMD leaves these when its first frame fails.
                self._appends.mark_non_append()
                delete_columns(self.tree, group, names)
            return
        self._check_count(names)
        if not self.frames:
            return
        self._check_declared(names)
        for name in names:
            self.columns[name] = column = StoredColumn(self._appends, self.settings, name)
            column.resume(self.frames)
            if (dtype := self.settings.dtypes.get(name)) is not None:
                self._declare(name, dtype)

    def _check_count(self, names: list[str]) -> None:
        """Refuse columns longer than `frames`. Only HOOMD leaves rows that are not data."""
        group = self.settings.group
        surplus = not log_layout.is_hoomds(self.tree, group) and any(
            self.tree.spec(join(group, name)).shape[0] > self.frames for name in names
        )
        if surplus or (self.frames and not names):
            raise DataError(
                f"cannot append to {self.settings.label}: it counts {self.frames:,} frames, but "
                f"its columns have another length. Set its attribute {log_layout.FRAMES_KEY!r} to "
                "their length, or resize them."
            )

    def _check_free(self, name: str) -> None:
        """Refuse a new column whose path is taken by something else."""
        path = join(self.settings.group, name)
        kinds: tuple[str | None, ...] = (None,)
        while path != self.settings.group:
            if self.tree.is_link(path) or self.tree.kind(path) not in kinds:
                raise DataError(
                    f"{name!r} cannot be a column of {self.settings.label}: {path!r} is there "
                    "already, and is no part of the log. Choose another name."
                )
            path, kinds = split(path)[0], (None, "group")

    def _declare(self, name: str, dtype: DType) -> None:
        column = self.columns[name]
        if column.type.unseen and column.type.dtype != dtype:
            check_replaceable(self.tree, self.settings.group, [name])
            column.change(replace(column.type, dtype=dtype, declared=True))
        if column.type.dtype != dtype:
            raise OptionError(
                f"the column {name!r} of {self.settings.label} is {type_name(column.type.dtype)}, "
                f"and cannot be declared {type_name(dtype)}. Leave it out, or start a new log."
            )
        column.declare()

    def _check_declared(self, names: list[str]) -> None:
        for name in self.settings.dtypes:
            if name not in names:
                raise DataError(
                    f"a type is declared for {name!r}, which is no column of "
                    f"{self.settings.label}. {suggestion(name, names, 'columns')}"
                )

    def _check_storable(self, name: str, dtype: DType) -> None:
        """Refuse a type that the format lacks now, while the log can still go on."""
        if fault := log_layout.type_fault(self.tree, dtype):
            raise UnsupportedError(
                f"the column {name!r} of {self.settings.label} cannot hold this value: {fault}. "
                "Convert it, or log to HDF5."
            )

    def _first_type(self, name: str, rows: ColumnFrames) -> ColumnType:
        declared = self.settings.dtypes.get(name)
        dtype = np.dtype("f8") if declared is None else declared
        column = ColumnType(dtype, (), declared is not None, unseen=True)
        return column if rows.values is None else self._fit(name, column, rows.values)[0]

    def _fit(self, name: str, column: ColumnType, values: Values) -> tuple[ColumnType, Values]:
        """The type that a column needs for `values`, widened if need be, and those in it."""
        if column.unseen:
            dtype = column.dtype if column.declared else values.dtype
            column = ColumnType(dtype, values.shape[1:], column.declared)
        if values.shape[1:] != column.shape:
            raise DataError(
                f"the column {name!r} of {self.settings.label} has the shape {column.shape}, not "
                f"{values.shape[1:]}. Pad the value to that shape, or start a new log."
            )
        if (fitted := cast(values, column.dtype, rounding=column.declared)) is not None:
            return column, fitted
        if not column.declared and name not in self._announced:
            for dtype in wider(column.dtype, values):
                self._commit_all()
                if self.columns[name].fits(dtype):
                    return replace(column, dtype=dtype), values.astype(dtype)
        raise self._lossy(name, column, values)

    def _lossy(self, name: str, column: ColumnType, values: Values) -> DataError:
        shown = (
            repr(values.item()) if values.size == 1 else f"these {type_name(values.dtype)} values"
        )
        if column.declared:
            cause = "it was declared so"
        elif name in self._announced:
            cause = "its readers were told so"
        else:
            cause = "no type holds both that and its earlier values"
        return DataError(
            f"the column {name!r} of {self.settings.label} cannot hold {shown:.60} exactly: it is "
            f"{type_name(column.dtype)}, and {cause}. Convert the value, or start a log with "
            "other dtypes=."
        )

    def _other_columns(self, batch: FrameBatch) -> DataError:
        added = [name for name in batch if name not in self.columns]
        lacking = [name for name in self.columns if name not in batch]
        faults = [
            f"{verb} column{'s' * (len(names) > 1)} {', '.join(map(repr, names[:4]))}"
            for verb, names in (("has the new", added), ("lacks the", lacking))
            if names
        ]
        return DataError(
            f"the frame {' and '.join(faults)}, but every frame of "
            f"{self.settings.label} has the same columns. Give None where there is no value, or "
            "start a new log."
        )
