"""Write a log: when frames go from memory to the file, and what happens if they cannot."""

import math
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NoReturn, Self

from chunkwright.arrays.file import File
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import ClosedError, Error, FileError, OptionError, WrongTypeError
from chunkwright.formats.log_layout import group_path
from chunkwright.logs.buffer import buffer_for
from chunkwright.logs.column import StoredColumn
from chunkwright.logs.frames import (
    FrameBatch,
    StoredFrames,
    declared_dtype,
    flatten,
    many_frames,
    one_frame,
)
from chunkwright.logs.session import joining
from chunkwright.logs.settings import BUFFER_NBYTES, LogSettings, parse_chunks, parse_names
from chunkwright.logs.table import LogTable
from chunkwright.model.compression import parse_compression
from chunkwright.model.messages import warn
from chunkwright.model.units import parse_size, whole_number
from chunkwright.planning.request import parse_reader
from chunkwright.storage.locations import is_remote, location_of
from chunkwright.system import process, signals

_GRACE = 0.1
"""The timer lets this share of the interval pass too, so that an append commits if one comes."""

_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS, _DROP_SECONDS = 0.01, 3600.0, 5.0


class Log:
    """Frames appended to one group of an HDF5 file, or of a Zarr store if `path` ends in .zarr.

    A frame is a nested mapping of scalars and arrays, and each leaf is a column. The first
    `committed` frames survive a kill. Closing commits the rest, and so do leaving a `with` block,
    even by an exception, and the end of the interpreter. Any thread may call it.

    Args:
        mode: "a" carries on or starts; "w" starts afresh, and keeps whatever else the file
            holds; "x" refuses a file that exists.
        dtypes: Types for some columns, nested or by names such as "atoms/position". Any other
            column takes the type of its first value, and widens if a later one needs it.
        optional: Columns that may be absent from a frame, and may first appear late. The name of
            a group, such as "atoms", stands for all its columns.
        ragged: Columns whose first length may change from frame to frame.
        chunks: For new columns: the frames in a chunk, its whole shape, or either by column.
        compression: For new columns, such as "gzip:4" or "zstd".
        reads: Whether chunks are planned for reading single "frames" or whole "columns".
        reader: Who will read: "stock" (h5py or zarr-python) or "chunkwright".
        commit_seconds: Commit this often, even if appends pause. None turns that off.
        commit_frames: Commit when this many frames are waiting.
        durable: Commits survive a power cut. If false, only the death of the process.
        memory: The size of the buffer.
        threads: How many cores compress. The default is all, up to 16.
        zarr_format: 2 or 3, for a new Zarr store.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["a", "w", "x"] = "a",
        *,
        group: str = "log",
        dtypes: Mapping[str, Any] | None = None,
        optional: str | Iterable[str] | None = None,
        ragged: str | Iterable[str] | None = None,
        chunks: Any = None,
        compression: str | int | None = None,
        reads: Literal["frames", "columns"] = "frames",
        reader: Literal["stock", "chunkwright"] = "stock",
        commit_seconds: float | None = 1.0,
        commit_frames: int | None = None,
        durable: bool = True,
        memory: int | str = BUFFER_NBYTES,
        threads: int | None = None,
        zarr_format: int = 3,
    ) -> None:
        declared = flatten({} if dtypes is None else dtypes)
        settings = LogSettings(
            absolute_location(path),
            mode,
            group_path(group),
            dtypes={name: declared_dtype(each, name) for name, each in declared.items()},
            optional=parse_names("optional", optional),
            ragged=parse_names("ragged", ragged),
            chunks=parse_chunks(chunks),
            compression=parse_compression(compression),
            reads=reads,
            reader=parse_reader(reader),
            commit_seconds=commit_seconds,
            commit_frames=commit_frames,
            durable=durable,
            memory_nbytes=parse_size(memory, option="memory"),
            threads=Workers(threads).threads,
            zarr_format=zarr_format,
        )
        self._start(settings)

    def _start(self, settings: LogSettings) -> None:
        self._recorder = Recorder(settings)
        weakref.finalize(self, self._recorder.drop)

    @property
    def path(self) -> str:
        """The absolute path of the file."""
        return self._recorder.settings.location

    @property
    def group(self) -> str:
        return self._recorder.settings.group

    @property
    def file(self) -> File:
        """The log's file, for attributes, links and other arrays. It shares the log's commits."""
        return File(self._recorder.session, "/")

    @property
    def committed(self) -> int:
        """How many frames readers can see, and a kill cannot take."""
        return self._recorder.committed

    @property
    def closed(self) -> bool:
        return self._recorder.closed

    def append(self, frame: Mapping[str, Any]) -> None:
        """Add a copy of one frame. If it does not fit, none of it goes in, and the log goes on."""
        self._recorder.append(frame)

    def extend(self, frames: Iterable[Mapping[str, Any]] | Mapping[str, Any]) -> None:
        """Add many frames.

        Those of an iterable go in one by one, up to the first that does not fit. A mapping of
        columns, each with the frames along its first axis, goes in whole or not at all.
        """
        if isinstance(frames, Mapping):
            self._recorder.add(many_frames(frames, self._recorder.table.is_ragged))
        elif isinstance(frames, Iterable):
            for frame in frames:
                self._recorder.append(frame)
        else:
            raise WrongTypeError(f"extend takes frames or a mapping of columns, not {frames!r:.60}")

    def truncate(self, frames: int) -> None:
        """Keep only the first `frames` frames, and commit. A kill leaves all of them or those."""
        self._recorder.truncate(whole_number("frames", frames, 0))

    def commit(self) -> None:
        """Make every frame so far, and every other change to the file, safe and visible."""
        self._recorder.commit()

    def close(self) -> None:
        """Commit, and let go of the file. Closing again does nothing."""
        self._recorder.close()

    def __len__(self) -> int:
        """All frames, committed or not."""
        return self._recorder.frames

    def __bool__(self) -> bool:
        return not self.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(
            f"{self._recorder.settings.label} has one writer, so it cannot be pickled or copied. "
            "Pass its path, or what read_log gives."
        )

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.committed:,} committed"
        return f"<chunkwright.Log {self.group!r} in {self.path!r}: {len(self):,} frames, {state}>"


def log_with(settings: LogSettings) -> Log:
    """Open a log with settings that its constructor does not offer, such as HOOMD's layout."""
    log = Log.__new__(Log)
    log._start(settings)
    return log


def announce(log: Log, names: Collection[str] | None, frames: int = 0) -> dict[str, StoredColumn]:
    """Describe some columns, or all, to other programs, and so many `frames`.

    Those columns then no longer widen, and those frames cannot be truncated.
    """
    with log._recorder.lock:
        table = log._recorder.table
        columns = table.announce(names)
        table.announced_frames = max(table.announced_frames, frames)
        return columns


def is_zarr(log: Log) -> bool:
    return log._recorder.table.tree.format.startswith("zarr")


def absolute_location(path: object) -> str:
    """The absolute path, since a log outlasts changes of the working folder."""
    location = location_of(path)
    return location if is_remote(location) else str(Path(location).absolute())


class Recorder:
    """Buffers a log's frames, and commits them when they are due.

    The thread that appends also commits; a timer steps in only when appends pause. A second thread
    would give up the interpreter's lock at each of a commit's many system calls, and wait
    milliseconds each time for a busy caller to hand it back.
    """

    def __init__(self, settings: LogSettings) -> None:
        self.settings = settings
        self.closed = False
        self._refusal = f"{settings.label} was closed. Open it again with mode 'a'."
        self._unreported: Error | None = None
        self._stop, self._dropped = threading.Event(), False
        self._interval = math.inf if settings.commit_seconds is None else settings.commit_seconds
        self._timer = threading.Thread(target=self._run_timer, name="chunkwright-log", daemon=True)
        self._truncated = False
        with signals.deferred, joining(settings) as session:
            self.session, self.lock = session, session.pending.lock
            with session.alone():
                self.table = LogTable(settings, session)
            session.pending.changed = True
            session.commit()
            self._new_buffer()
            self.note_commit()
            session.logs[settings.group] = self
            # Registered last, it runs before the hooks that abandon the open file.
            process.at_exit(self._close_or_warn)
            if 0 < self._interval < math.inf:
                self._timer.start()

    @property
    def frames(self) -> int:
        with self.lock:
            return self.table.frames + self._buffer.count

    @property
    def waiting(self) -> bool:
        return self._truncated or self.table.frames + self._buffer.count > self.committed

    def append(self, frame: Any) -> None:
        with self.lock:
            buffer = self._buffer
            if not buffer.take(frame):
                with signals.deferred:
                    self.add(one_frame(frame, self.table.is_ragged))
                    self._buffer.learn(frame)
            elif (
                buffer.count >= buffer.limit
                or buffer.count >= self._room
                or monotonic() >= self._due
            ):
                self._flush_if_due()

    def add(self, batch: FrameBatch) -> None:
        """Add all of the frames or none, creating or widening columns as they need."""
        with self.lock, signals.deferred:
            self._settle()
            count = max((rows.length for rows in batch.values()), default=1)
            if not count:
                return
            if self.table.adopt_names(batch):
                self._new_buffer()
            if (new := self.table.newcomers(batch)) or not self.table.started:
                if self.table.started:  # A frame that is refused must not start a column.
                    self.table.fit(batch, count)
                with self.session.alone():
                    self.table.create(new, batch)
                    self._new_buffer()
            blocks, changes = self.table.fit(batch, count)
            if changes:
                self.session.commit()
                with self.session.logging():
                    self.table.change(changes)
                    self._new_buffer()
            self._put(blocks, count)
            self._flush_if_due()

    def truncate(self, frames: int) -> None:
        with self.lock, signals.deferred:
            self._settle()
            if frames > self.frames:
                raise OptionError(
                    f"cannot truncate {self.settings.label} to {frames:,} frames: it has only "
                    f"{self.frames:,}. Restart from an earlier checkpoint."
                )
            self.table.check_truncation(frames)
            self.session.commit()
            if frames < self.frames:
                with self.session.logging():
                    self._truncated = True
                    self.table.truncate(frames)
                    self._new_buffer()
                self.session.commit()

    def commit(self, *, last: bool = False) -> None:
        with self.lock:
            self._settle()
            self.session.commit(self if last else None)

    def stage(self, *, last: bool) -> None:
        self._write_buffer()
        self.table.stage(last=last)

    def note_commit(self) -> None:
        self.committed, self._truncated = self.table.frames, False
        self._due = monotonic() + self._interval
        self._measure_room()

    def check_unclaimed(self, path: str, attribute: str | None) -> None:
        self.table.check_unclaimed(path, attribute)

    def check_movable(self, path: str) -> None:
        self.table.check_movable(path)

    def stop(self, cause: str) -> str:
        lost = f"Frames after the first {self.committed:,} of {self.frames:,} may be lost"
        if self._truncated:
            lost = f"It has its {self.committed:,} frames, or the first {self.table.frames:,}"
        self._refusal = (
            f"{self.settings.label} has stopped: {cause}. {lost}. To carry on, open it again with "
            "mode 'a'."
        )
        self._mark_closed()
        return self._refusal

    def leave_parent(self) -> None:
        process.keep_alive(self)
        self.lock, self._stop, self._unreported = threading.RLock(), threading.Event(), None
        self._refusal = (
            f"{self.settings.label} belongs to the process that opened it, not to a forked child. "
            "Send the frames to that process, or give the child a log of its own."
        )
        self._mark_closed()

    def close(self) -> None:
        try:
            with self.lock, signals.deferred:
                self._await_others()
                if not self.closed or self._unreported:
                    self.commit(last=True)
                    self._mark_closed()
                    self.session.release(self.settings.group)
        finally:
            if self._stop.is_set() and self._timer.is_alive() and not self._on_timer():
                self._timer.join()

    def drop(self) -> None:
        """Close for the garbage collector, which may strike in a commit or hold up another."""
        if self._on_timer() or not self.lock.acquire(timeout=_DROP_SECONDS):
            self._dropped = True
            return
        try:
            self._close_or_warn()
        finally:
            self.lock.release()

    def _await_others(self) -> None:
        """Let others' changes to the file end, so that no commit from here on frees the lock."""
        if not self.closed:
            self.session.pending.await_others()

    def _settle(self) -> None:
        """Get ready for a change, or raise: the timer's failure once, and then ClosedError."""
        self._await_others()
        if self.closed:
            error, self._unreported = self._unreported, None
            raise error or ClosedError(self._refusal)

    def _close_or_warn(self) -> None:
        """Close where nobody is there to catch an error."""
        try:
            self.close()
        except Error as error:
            warn(str(error))

    def _put(self, blocks: dict[str, StoredFrames], count: int) -> None:
        buffer = self._buffer
        takes = buffer.takes(blocks, count)
        if not takes or count > buffer.limit - buffer.count:
            with self.session.logging():
                self._write_buffer()
        if takes:
            buffer.put(blocks, count)
            return
        with self.session.logging():
            for span in even_slices(count, max(buffer.capacity, 1)):
                parts = {name: block.part(span) for name, block in blocks.items()}
                self.table.append(parts, span.stop - span.start)
        self._measure_room()

    def _flush_if_due(self) -> None:
        if self._buffer.count >= self._room or monotonic() >= self._due:
            self.commit()
        elif self._buffer.count >= self._buffer.limit:
            with self.session.logging():
                self._write_buffer()

    def _write_buffer(self) -> None:
        if self._buffer.count:
            self.table.append(self._buffer.blocks(), self._buffer.count)
            self._buffer.clear()
            self._measure_room()

    def _new_buffer(self) -> None:
        types = {name: column.type for name, column in self.table.columns.items()}
        self._buffer = buffer_for(types, self.settings.memory_nbytes)

    def _measure_room(self) -> None:
        """Work out how many frames may wait before `commit_frames` calls for a commit."""
        self._room = (self.settings.commit_frames or math.inf) + self.committed - self.table.frames

    def _mark_closed(self) -> None:
        self.closed = True
        self._stop.set()
        process.cancel_at_exit(self._close_or_warn)
        self._buffer.clear()
        self._buffer = buffer_for({}, 0)
        self.table.frames = self.committed

    def _run_timer(self) -> None:
        while not self._stop.wait(self._timer_wait()):
            # Whoever has the lock may be waiting for this thread to end.
            if not self.lock.acquire(timeout=_SHORTEST_WAIT_SECONDS):
                continue
            try:
                self._await_others()
                if not self.closed and monotonic() >= self._due:
                    self.commit()
                if self._dropped:
                    self.close()
            except Exception as error:
                self._unreported = error if isinstance(error, Error) else FileError(self._refusal)
            finally:
                self.lock.release()

    def _timer_wait(self) -> float:
        """How many seconds the timer sleeps before it looks again."""
        left = self._due - monotonic()
        if left < 0 and self.table.frames + self._buffer.count == self.committed:
            left = self._interval  # The next append is overdue, and will commit itself.
        seconds = max(left, 0) + _GRACE * self._interval
        return min(max(seconds, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)

    def _on_timer(self) -> bool:
        return threading.current_thread() is self._timer
