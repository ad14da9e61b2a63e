"""The one opening of a file that its logs and their `file` share, and with it their commits."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.engine.access import Access
from chunkwright.errors import (
    BusyError,
    CorruptError,
    DataError,
    ExistsError,
    FileError,
    FormatError,
    OptionError,
    UnsupportedError,
)
from chunkwright.formats.opening import append_operations, open_tree
from chunkwright.logs.opening import file_mode, replaced_serial
from chunkwright.logs.settings import LogSettings
from chunkwright.model.messages import warn
from chunkwright.model.tree import Tree
from chunkwright.system import process, signals

T = TypeVar("T")

_REFUSALS = (CorruptError, DataError, ExistsError, FormatError, OptionError, UnsupportedError)


class Member(Protocol):
    """An open log, as the session of its file sees it."""

    @property
    def waiting(self) -> bool:
        """Whether it has frames, or a truncation, to commit."""

    def stage(self, *, last: bool) -> None:
        """Write all that waits into the transaction."""

    def note_commit(self) -> None: ...

    def check_unclaimed(self, path: str, attribute: str | None) -> None:
        """Refuse a change to what only the log may change."""

    def check_movable(self, path: str) -> None: ...

    def stop(self, cause: str) -> str:
        """Close without a commit, and give the message that later calls will raise."""

    def leave_parent(self) -> None:
        """Close a forked child's copy, which must not write what its parent will."""


class LogSession(Session):
    """A commit covers every log in the file, and all changes that were made through its `File`.

    It closes with its last log. `pending.lock` guards the logs too.
    """

    def __init__(self, settings: LogSettings) -> None:
        self.logs: dict[str, Member] = {}
        self._key, self._editor = os.path.realpath(settings.location), 0
        self._logged = False
        """Whether the transaction holds writes of a log, which a rollback would lose."""
        location, mode = settings.location, file_mode(settings)
        self.replaced_serial = replaced_serial(settings) if mode == "w" else None
        options = (settings.threads, None, settings.zarr_format, settings.durable)
        super().__init__(OpenOptions(location, mode, *options))
        self.appends = append_operations(self.tree)
        self._identity = _identity(self._key)

    def _open(self, options: OpenOptions) -> Tree:
        return open_tree(
            options.location,
            options.mode,
            zarr_format=options.zarr_format,
            durable=options.durable,
            appending=options.mode != "r",
        )

    def commit(self, closing: Member | None = None) -> None:
        """Commit, if anything waits. The log that is `closing` will get no more frames."""
        if not self.tree.writable:
            return
        with self.pending.lock:
            self.pending.await_others()
            if self.closed or not (self.pending.anything or self._waiting()):
                return
            with self.logging():
                spoilt = self._drop_spoilt_changes()
                logs = self._waiting()
                for log in logs:
                    log.stage(last=log is closing)
                super().commit()
                self._identity = _identity(self._key)  # A new file has only now got its name.
                self.appends.note_commit()
                for log in logs:
                    log.note_commit()
            self._logged = False
            if spoilt:
                warn(
                    f"a change to {self.options.location!r} was left half made, so all changes "
                    "since the last commit were undone. Make them again. No frame is lost."
                )

    def rollback(self) -> None:
        if self.tree.writable:
            raise UnsupportedError(
                f"cannot roll back {self.options.location!r}: it shares its commits with a log. "
                "To take back frames, call the log's truncate."
            )

    def close(self, *, commit: bool) -> None:
        """While a log has the file, only commit: it closes with the last of them."""
        if not (self.writable and self.logs):
            super().close(commit=commit)
        elif commit:
            self.commit()

    def release(self, group: str) -> None:
        """Let go of one log, and after the last of the file."""
        self.logs.pop(group, None)
        if not self.logs and not self.closed:
            try:
                self.close(commit=False)
            finally:
                del _open[self._key]

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Around a log's writes. A failure stops all logs: going on would hide the lost frames."""
        with signals.deferred:
            try:
                self.forget()
                yield
                self._logged = True
                self.forget()
            except BaseException as error:
                cause = str(error).rstrip(".")
                messages = [log.stop(cause) for log in self.logs.values()]
                self.logs.clear()
                with suppress(Exception):
                    self.release("")
                if messages and isinstance(error, OSError):
                    raise FileError(error.errno or errno.EIO, " ".join(messages)) from error
                raise

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around changes that may be refused part of the way, and are then undone."""
        if self.logs:
            self.commit()
        with self.logging():
            try:
                yield
                return
            except _REFUSALS as error:
                refusal = error
                if self.logs:
                    self._roll_back()
        raise refusal

    @contextmanager
    def writing(self) -> Iterator[Tree]:
        # A change that Ctrl-C left half made would cost the frames that share its commit.
        with signals.deferred, super().writing() as tree, self._editing(threading.get_ident()):
            self.appends.mark_non_append()
            yield tree

    def reading(self, read: Callable[..., T], *arguments: Any) -> T:
        if not self.writable:
            return super().reading(read, *arguments)
        with self.pending.lock, self._editing(0):
            return read(*arguments)

    def access(self, path: str) -> Access:
        if self._editor == threading.get_ident():
            self.check_unclaimed(path)
        return super().access(path)

    def check_unclaimed(self, path: str, attribute: str | None = None) -> None:
        for log in self.logs.values():
            log.check_unclaimed(path, attribute)

    def check_movable(self, path: str) -> None:
        for log in self.logs.values():
            log.check_movable(path)

    def _drop_spoilt_changes(self) -> bool:
        """Undo a half-made change to the file, if no log has written since the last commit."""
        try:
            self.pending.check_whole("The file holds its last commit.")
        except FileError:
            if self._logged:
                raise
            self._roll_back()
            return True
        return False

    def _roll_back(self) -> None:
        self.appends.mark_non_append()
        super().rollback()
        self.appends.note_commit()

    @contextmanager
    def _editing(self, thread: int) -> Iterator[None]:
        """Note the thread whose `access` is for writing, or 0."""
        before, self._editor = self._editor, thread
        try:
            yield
        finally:
            self._editor = before

    def _waiting(self) -> list[Member]:
        return [log for log in self.logs.values() if log.waiting]

    def _check_joinable(self, settings: LogSettings) -> None:
        if settings.mode == "x":
            raise ExistsError(
                errno.EEXIST, f"{settings.location!r} exists already. Use mode 'a' to add a log."
            )
        if settings.group in self.logs or (settings.hoomd and settings.mode == "w"):
            raise BusyError(
                f"cannot open {settings.label}: this process is writing it already. Close that "
                "log first, or choose another group."
            )
        if settings.durable and not self.options.durable:
            raise OptionError(
                f"{settings.label} would share its commits with a log that has durable=False. "
                "Give both the same."
            )


@contextmanager
def joining(settings: LogSettings) -> Iterator[LogSession]:
    """Lock the session of a log's file, which is opened if no other log has it."""
    key = os.path.realpath(settings.location)
    while True:
        with _opening:
            if new := (session := _open.get(key)) is None:
                session = _open[key] = LogSession(settings)
        assert session is not None
        with session.pending.lock:
            session.pending.await_others()
            if session.closed:
                continue
            if not new and session._identity != _identity(key):
                # Its file has lost the name. It stays listed, so that a fork still lets go of it.
                with _opening:
                    if _open.get(key) is session:
                        session._key = f"{key}\0{id(session)}"
                        _open[session._key] = _open.pop(key)
                continue
            if not new:
                session._check_joinable(settings)
            try:
                yield session
            finally:
                session.release("")
            return


def _identity(path: str) -> tuple[int, int] | None:
    """The device and inode that a path leads to, if any."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


def _leave_parent() -> None:
    global _opening
    _opening = threading.RLock()
    for session in _open.values():
        process.keep_alive(session.appends, session.logs)
        logs, session.logs = session.logs, {}
        for log in logs.values():
            log.leave_parent()
    _open.clear()


_open: dict[str, LogSession] = {}
_opening = threading.RLock()
process.after_fork(_leave_parent)
