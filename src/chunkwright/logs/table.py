"""A log's columns in the file, as its writer sees them, and whether new frames fit them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from chunkwright.errors import DataError, MissingObjectError, OptionError, UnsupportedError
from chunkwright.formats import log_layout
from chunkwright.logs.column import StoredColumn
from chunkwright.logs.frames import (
    TIMES,
    ColumnFrames,
    ColumnType,
    DType,
    FrameBatch,
    StoredFrames,
    cast,
    check_names,
    filled,
    first_dtype,
    type_name,
    wider,
)
from chunkwright.logs.opening import check_replaceable, delete_columns, prepare_group
from chunkwright.logs.session import LogSession
from chunkwright.logs.settings import LogSettings, covers
from chunkwright.model.messages import suggestion
from chunkwright.model.tree import join, split
from chunkwright.model.types import Values

_OWN_KEYS = log_layout.GROUP_KEYS | log_layout.COLUMN_KEYS


class LogTable:
    """Creates, resumes, widens and cuts the columns, and keeps their count of frames."""

    def __init__(self, settings: LogSettings, session: LogSession) -> None:
        """Open or start the log. Nothing is committed yet."""
        self.settings = settings
        self._session, self._appends, self.tree = session, session.appends, session.tree
        self.columns: dict[str, StoredColumn] = {}
        self.announced_frames = 0
        self._announced: set[str] = set()
        self._unconfirmed: list[str] = []
        """The names of columns without marks, until a frame has been given by them."""
        prepare_group(self._appends, settings)
        if (serial := session.replaced_serial) is not None:
            self.tree.set_attr(settings.group, log_layout.TRUNCATIONS_KEY, [serial + 1, 0])
            session.replaced_serial = None
        self.frames = log_layout.frame_count(self.tree, settings.group)
        self._resume()

    @property
    def started(self) -> bool:
        """Whether a first frame has settled the columns. It may have had none but absent ones."""
        return bool(self.columns or self.frames)

    def is_ragged(self, name: str) -> bool:
        column = self.columns.get(name)
        return self.settings.is_ragged(name) if column is None else column.type.ragged

    def newcomers(self, batch: FrameBatch) -> FrameBatch:
        """The part of `batch` that needs new columns: all of the first, and then optional ones.

        A column that has held only None is made anew for a compressed frame.
        """

        def is_new(name: str, rows: ColumnFrames) -> bool:
            if name in self.columns:
                return self.columns[name].type.unseen and rows.compressed is not None
            welcome = self.settings.is_optional(name) or not self.started
            return welcome and not self._is_absent(name, rows)

        return {name: rows for name, rows in batch.items() if is_new(name, rows)}

    def adopt_names(self, names: Collection[str]) -> bool:
        """Call columns by these names, if they are hard links to them. True if any was.

        Without marks, only the writer can tell which of an array's names it was logged by.
        """
        tree, group = self.tree, self.settings.group
        renamed: dict[str, str] = {}
        unnamed = [old for old in self._unconfirmed if old not in names]
        for name in names if unnamed else ():
            path = join(group, name)
            if name not in self.columns and tree.kind(path) == "array" and not tree.is_link(path):
                same = tree.identity(path)
                renamed |= {old: name for old in unnamed if tree.identity(join(group, old)) == same}
        if renamed:
            self._unconfirmed = [renamed.get(old, old) for old in self._unconfirmed]
            self._open_columns(self._unconfirmed)
        return bool(renamed)

    def create(self, new: FrameBatch, batch: FrameBatch) -> None:
        """Make the columns `new` of `batch`. After a refusal, the caller rolls the file back."""
        before, group = self.columns, self.settings.group
        if not (new or self.settings.optional):
            raise DataError("the frame is empty. Give it at least one value.")
        check_names([*before, *new])
        stems = log_layout.axis_stems([*before, *new])
        for name in new:
            if name in before:
                check_replaceable(self.tree, group, [name])
            else:
                self._check_free(name)
        types = {name: self._first_type(name, rows) for name, rows in new.items()}
        if not before:
            self._check_named(types)
        try:
            self.columns = dict(before)
            for name, column in types.items():
                stored = StoredColumn(self._appends, self.settings, name, stems[name])
                self.columns[name] = stored
                if name in before:
                    stored.resume(self.frames)
                    stored.change(column, new[name].compressed)
                    continue
                stored.create(column, new[name].compressed)
                if not log_layout.is_hoomds(self.tree, group):
                    log_layout.mark_column(self.tree, group, name)
            self._check_columns(batch)
            for name in new:
                self._fit_rows(name, batch[name])
            self._update_version(before)
        except BaseException:
            self.columns = before
            raise

    def fit(
        self, batch: FrameBatch, count: int
    ) -> tuple[dict[str, StoredFrames], dict[str, ColumnType]]:
        """Give what to store, and the new types that columns need first. It changes no values."""
        self._check_columns(batch)
        blocks, changes = {}, {}
        for name, stored in self.columns.items():
            rows = batch[name] if name in batch else ColumnFrames(None, np.ones(count, bool))
            column, blocks[name] = self._fit_rows(name, rows)
            if column != stored.type:
                self._check_storable(name, column)
                check_replaceable(self.tree, self.settings.group, [name])
                changes[name] = column
        self._unconfirmed = []
        return blocks, changes

    def change(self, changes: dict[str, ColumnType]) -> None:
        for name, column in changes.items():
            self.columns[name].change(column)
        self._update_version(self.columns)

    def append(self, blocks: dict[str, StoredFrames], count: int) -> None:
        for name, column in self.columns.items():
            column.append(blocks[name], self.frames)
        self.frames += count

    def stage(self, *, last: bool = False) -> None:
        """Write the part-filled chunks and the count, ahead of a commit."""
        for column in self.columns.values():
            column.flush(last=last)
        self._appends.count(self.settings.group, log_layout.FRAMES_KEY, self.frames)

    def check_truncation(self, frames: int) -> None:
        if frames < self.announced_frames:
            raise DataError(
                f"cannot truncate {self.settings.label} to {frames:,} frames: a stream has "
                f"announced {self.announced_frames:,}. Start a new run with a new log."
            )
        if self._is_marked():
            return
        if not frames:
            check_replaceable(self.tree, self.settings.group, self.columns)
        elif shared := log_layout.shared_column(self.tree, self.settings.group, self.columns):
            raise DataError(
                f"cannot truncate {self.settings.label}: its column {shared[0]!r} is linked with "
                f"the log {shared[1]!r}, and nothing says whose it is. Make the link a soft one."
            )

    def truncate(self, frames: int) -> None:
        """Keep the first `frames` of the frames, all of which are committed."""
        self._appends.mark_non_append()
        if frames or self._is_marked():
            for column in self.columns.values():
                column.truncate(frames)
        else:  # Without marks or rows, nothing would tell them from others' arrays.
            delete_columns(self.tree, self.settings.group, self.columns)
            self.columns = {}
        log_layout.record_truncation(self.tree, self.settings.group, frames)
        self.frames = frames

    def check_unclaimed(self, path: str, attribute: str | None) -> None:
        """Refuse a change through `log.file` to a column, or to what describes one."""
        if attribute is not None and attribute not in _OWN_KEYS:
            return
        tree = self.tree
        own = [self.settings.group] if attribute in log_layout.GROUP_KEYS else self._arrays()
        if tree.kind(path) and tree.identity(path) in map(tree.identity, own):
            raise self._claimed(
                f"the attribute {attribute!r} of {path!r}" if attribute else repr(path)
            )

    def check_movable(self, path: str) -> None:
        """Refuse to take away a name by which the log finds its arrays. Links to them may go."""
        parent, name = split(path)
        place = self.tree.identity(parent), name
        for own in (self.settings.group, *self._arrays()):
            while own != "/":
                own, last = split(own)
                if last == name and (self.tree.identity(own), last) == place:
                    raise self._claimed(repr(path))

    def _arrays(self) -> list[str]:
        return [path for column in self.columns.values() for path in column.paths]

    def _claimed(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"cannot change {what} while {self.settings.label} is open, which needs it as it is. "
            "Use append or truncate, or close the log first."
        )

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
            if not column.type.regular or column.type.dtype.kind in TIMES:
                raise DataError(
                    f"the column {name!r} of {label} is optional or ragged, or holds times, which "
                    "a stream cannot describe. Leave it out with keys=."
                )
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
        self._open_columns(names)
        self._unconfirmed = [] if self._is_marked() else names
        self.adopt_names(self.settings.dtypes.keys() | self.settings.chunks.keys() - {""})
        for name, column in self.columns.items():
            if (dtype := self.settings.dtypes.get(name)) is not None:
                self._declare(name, dtype)
            self._check_kind(name, column.type)
            column.flush(last=False)
        if names:
            self._check_named({name: column.type for name, column in self.columns.items()})
            self._update_version(self.columns)

    def _open_columns(self, names: list[str]) -> None:
        self.columns = {
            name: StoredColumn(self._appends, self.settings, name, stem)
            for name, stem in log_layout.axis_stems(names).items()
        }
        for column in self.columns.values():
            column.resume(self.frames)

    def _is_absent(self, name: str, rows: ColumnFrames) -> bool:
        """Whether this is None for an optional column, or for a group that has some."""
        if _has_value(rows):
            return False
        others = (*self.settings.optional, *self.columns)
        return self.settings.is_optional(name) or any(covers(name, each) for each in others)

    def _is_marked(self) -> bool:
        paths = (column.path for column in self.columns.values())
        return all(log_layout.COLUMN_KEY in self.tree.attrs(path) for path in paths)

    def _update_version(self, older: Collection[str]) -> None:
        """Move to the layout that the columns need, in which the `older` ones have marks too."""
        tree, group = self.tree, self.settings.group
        needed = not self.columns or any(_needs_latest(c.type) for c in self.columns.values())
        if needed and log_layout.version_of(tree, group) < log_layout.LATEST_VERSION:
            self._appends.mark_non_append()
            tree.set_attr(group, log_layout.VERSION_KEY, log_layout.LATEST_VERSION)
            for name in older:
                log_layout.mark_column(tree, group, name)

    def _check_kind(self, name: str, column: ColumnType) -> None:
        for kind, asked, stored in (
            ("optional", self.settings.is_optional(name), column.optional),
            ("ragged", self.settings.is_ragged(name), column.ragged),
        ):
            if asked and not stored:
                raise OptionError(
                    f"the column {name!r} of {self.settings.label} was not started as {kind}, and "
                    f"cannot become so. Leave it out of {kind}=, and log under another name."
                )

    def _check_columns(self, batch: FrameBatch) -> None:
        if batch.keys() == self.columns.keys():
            return
        columns, settings = self.columns, self.settings
        unknown = (name for name in batch if name not in columns and not settings.is_optional(name))
        added = [name for name in unknown if not self._is_absent(name, batch[name])]
        lacking = [name for name, c in columns.items() if name not in batch and not c.type.optional]
        if faults := [
            f"{verb} column{'s' * (len(names) > 1)} {', '.join(map(repr, names[:4]))}"
            for verb, names in (("has the new", added), ("lacks the", lacking))
            if names
        ]:
            raise DataError(
                f"the frame {' and '.join(faults)}, but every frame of {settings.label} has the "
                "same columns. Give None where there is no value, or name a new column in "
                "optional=."
            )

    def _fit_rows(self, name: str, rows: ColumnFrames) -> tuple[ColumnType, StoredFrames]:
        column, values = self.columns[name].type, rows.values
        if column.ragged and not column.optional and rows.missing is not None:
            raise DataError(
                f"the ragged column {name!r} of {self.settings.label} cannot hold None. Give an "
                "empty array, or start it in optional= too."
            )
        if rows.compressed is not None:
            if not column.unseen:
                self.columns[name].check_compressed(rows.compressed)
        elif values is not None:
            column, values = self._fit(name, column, values)
        return column, filled(rows, values, column)

    def _check_count(self, names: list[str]) -> None:
        """Refuse columns longer than `frames`. Only HOOMD leaves rows that are not data."""
        group = self.settings.group
        surplus = not log_layout.is_hoomds(self.tree, group) and any(
            self.tree.spec(join(group, name)).shape[0] > self.frames
            and not log_layout.column_layout(self.tree, group, name).indexes
            for name in names
        )
        all_regular = log_layout.version_of(self.tree, group) == log_layout.VERSION
        if surplus or (self.frames and all_regular and not names):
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

    def _check_named(self, types: dict[str, ColumnType]) -> None:
        """Refuse an option for a column that there is not, and that cannot come later."""
        settings, names = self.settings, list(types)
        for what, given in (
            ("a type is declared", settings.dtypes),
            ("chunks are given", settings.chunks.keys() - {""}),
            (
                "ragged= is given",
                [r for r in settings.ragged if not any(covers(r, n) for n in names)],
            ),
        ):
            for name in given:
                later = any(covers(name, o) or covers(o, name) for o in settings.optional)
                if name not in names and not later:
                    raise DataError(
                        f"{what} for {name!r}, which is no column of {settings.label}. "
                        f"{suggestion(name, names, 'columns')}"
                    )
        shape = settings.chunks.get("")
        known = not settings.optional and not any(column.unseen for column in types.values())
        ranks = {1 + len(column.shape) for column in types.values()}
        if isinstance(shape, tuple) and known and len(shape) not in ranks:
            raise DataError(
                f"chunks={shape} suits no column of {settings.label}. Give the frames in a chunk, "
                "and then a length for each axis of a frame."
            )

    def _check_storable(self, name: str, column: ColumnType) -> None:
        """Refuse what the file cannot hold now, while the log can still go on."""
        tree, group, dtype = self.tree, self.settings.group, column.dtype
        self.settings.chosen_chunks(name, column)
        indexes = (log_layout.FRAME_NUMBERS, log_layout.OFFSETS)
        if log_layout.version_of(tree, group) > log_layout.VERSION:
            clash = name.partition("/")[0] in indexes
        else:
            tops = {*tree.children(group), name.partition("/")[0]}
            clash = _needs_latest(column) and not tops.isdisjoint(indexes)
        if clash or (_needs_latest(column) and log_layout.is_hoomds(tree, group)):
            raise UnsupportedError(
                f"{self.settings.label} cannot have the column {name!r}: optional and ragged "
                f"columns and times need a log that is not HOOMD's, and leaves {indexes} free."
            )
        if fault := log_layout.type_fault(self.tree, dtype):
            raise UnsupportedError(
                f"the column {name!r} of {self.settings.label} cannot hold this value: {fault}. "
                "Convert it, or log to HDF5."
            )

    def _first_type(self, name: str, rows: ColumnFrames) -> ColumnType:
        declared = self.settings.dtypes.get(name)
        if name in self.columns and self.columns[name].type.declared:
            declared = self.columns[name].type.dtype
        dtype = np.dtype("f8") if declared is None else declared
        optional, ragged = self.settings.is_optional(name), self.settings.is_ragged(name)
        column = ColumnType(dtype, (), declared is not None, True, optional, ragged)
        if rows.compressed is not None:
            dtype = rows.compressed.dtype if declared is None else declared
            column = replace(column, dtype=dtype, shape=rows.compressed.shape, unseen=False)
        elif rows.values is not None:
            column = self._fit(name, column, rows.values)[0]
        self._check_storable(name, column)
        return column

    def _fit(self, name: str, column: ColumnType, values: Values) -> tuple[ColumnType, Values]:
        """The type that a column needs for `values`, widened if need be, and those in it."""
        if column.unseen:
            dtype = column.dtype if column.declared else first_dtype(values)
            column = replace(column, dtype=dtype, shape=values.shape[1:], unseen=False)
        if values.shape[1:] != column.shape:
            what = "rows of the shape" if column.ragged else "the shape"
            raise DataError(
                f"the column {name!r} of {self.settings.label} has {what} {column.shape}, not "
                f"{values.shape[1:]}. Pad the value to that shape. Only a column that was started "
                "in ragged= may change its first length."
            )
        if (fitted := cast(values, column.dtype, rounding=column.declared)) is not None:
            return column, fitted
        if not column.declared and name not in self._announced:
            for dtype in wider(column.dtype, values):
                self._session.commit()
                if self.columns[name].fits(dtype):
                    return replace(column, dtype=dtype), values.astype(dtype)
        raise self._lossy(name, column, values)

    def _lossy(self, name: str, column: ColumnType, values: Values) -> DataError:
        shown = f"these {type_name(values.dtype)} values"
        if values.size == 1:
            shown = str(values.flat[0]) if values.dtype.kind in TIMES else repr(values.item())
        if column.declared:
            cause = "it was declared so"
        elif column.dtype.kind in TIMES:
            cause = "times do not widen"
        elif name in self._announced:
            cause = "its readers were told so"
        else:
            cause = "no type holds both that and its earlier values"
        return DataError(
            f"the column {name!r} of {self.settings.label} cannot hold {shown:.60} exactly: it is "
            f"{type_name(column.dtype)}, and {cause}. Convert the value, or start a log with "
            "other dtypes=."
        )


def _has_value(rows: ColumnFrames) -> bool:
    return rows.missing is None or not rows.missing.all()


def _needs_latest(column: ColumnType) -> bool:
    return not column.regular or column.dtype.kind in TIMES
