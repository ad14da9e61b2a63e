"""Advisory locks, which end with the process that holds them and are not passed on by fork."""

import errno
import fcntl
import os
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import Self

from chunkwright.errors import BusyError
from chunkwright.system import process

_PATIENCE_SECONDS = 30.0
_FLOCK = struct.Struct("hhqqi4x")


class Notice(IntEnum):
    """A notice on a file: a shared lock on one byte far past its end, which blocks nobody.

    Only Linux has such locks per descriptor. Elsewhere no notice is ever seen.
    """

    WRITER = 2**62
    APPLYING = 2**62 + 2
    READING = 2**62 + 4
    TIDYING = 2**62 + 6


class Lock:
    """A descriptor that serves for locks alone, so that a forked child can close it."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.descriptor = os.open(path, flags)
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self._close.atexit = False
        _OPEN.add(self)

    def names(self, path: str) -> bool:
        """Whether `path` is still a name of the locked file."""
        return names(path, self.descriptor)

    def take(self) -> bool:
        """Lock out all others. False if somebody has it."""
        return _flock(self.descriptor, fcntl.LOCK_EX)

    def put(self, notice: Notice) -> None:
        self._ask("F_OFD_SETLK", fcntl.F_RDLCK, notice)

    def lift(self, notice: Notice) -> None:
        self._ask("F_OFD_SETLK", fcntl.F_UNLCK, notice)

    def sees(self, notice: Notice) -> bool:
        """Whether anybody else has put `notice` on the file."""
        kind, _, start, _, _ = self._ask("F_OFD_GETLK", fcntl.F_WRLCK, notice)
        return kind != fcntl.F_UNLCK and start == notice

    def outwait(self, notice: Notice) -> None:
        """Wait for `notice` to go, but not for ever: its owner may have been suspended."""
        start = time.monotonic()
        while self.sees(notice) and (waited := time.monotonic() - start) < _PATIENCE_SECONDS:
            time.sleep(min(max(waited / 8, 1e-4), 0.05))

    def release(self) -> None:
        if self._close.alive:
            # A child that is between fork and exec still shares the descriptor.
            with suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            for notice in Notice:
                self.lift(notice)
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _forget(self) -> None:
        self.descriptor = -1
        self._close()

    def _ask(self, command: str, kind: int, notice: Notice) -> tuple[int, ...]:
        if sys.platform == "linux":
            request = _FLOCK.pack(kind, os.SEEK_SET, notice, 1, 0)
            with suppress(OSError, ValueError):
                return _FLOCK.unpack(fcntl.fcntl(self.descriptor, getattr(fcntl, command), request))
        return fcntl.F_UNLCK, 0, 0, 0, 0


def claim_folder(path: str, location: str) -> Lock:
    """Become the one writer of a folder, until `release`. `path` is no symbolic link."""
    lock = Lock(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if not lock.take() or not lock.names(path):
        lock.release()
        raise busy(location)
    return lock


def is_enforced(path: str) -> bool:
    """Whether the lock that the caller has taken on `path` really keeps others out."""
    with Lock(path) as rival:
        return not rival.take()


def share(descriptor: int, location: str) -> None:
    """Take the lock that HDF5's own readers take, which keeps out HDF5's own writers."""
    if os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    if not _flock(descriptor, fcntl.LOCK_SH):
        raise BusyError(
            errno.EAGAIN,
            f"cannot open {location!r}: it is locked by a program, perhaps this one, that has it "
            "open for writing. Close it there first.",
        )


@contextmanager
def holding_off_commits(path: str) -> Iterator[None]:
    """Let a commit under way end, and ask the writer to wait with the next."""
    with ExitStack() as held:
        with suppress(OSError):
            lock = held.enter_context(Lock(path))
            lock.put(Notice.READING)
            lock.outwait(Notice.APPLYING)
        yield


def busy(location: str) -> BusyError:
    """The error for a second writer."""
    return BusyError(
        errno.EAGAIN,
        f"cannot write {location!r}: another writer has it open. Close that handle or wait for "
        "that program to end; reading is possible meanwhile.",
    )


def names(path: str, descriptor: int) -> bool:
    """Whether `path` is still a name of the open file."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


def _flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks. HDF5 goes on without them too.
    return True


_OPEN = process.reset_after_fork(Lock._forget)
