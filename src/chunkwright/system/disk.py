"""Positional reads, and every change that we make to a file system.

Call these as `disk.write(...)`, never through `from disk import`, so that tests can cut any change
short. They raise plain OSError. Calls that only Linux has are looked up in the C library.
"""

import _thread
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
import time
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from chunkwright.model.types import Buffer, Values
from chunkwright.system import process

AT_ONCE_NBYTES, AT_ONCE_PIECES = 1 << 20, 1024
"""The most that `write_at_once` takes: what any user's pipe holds, and what one `readv` fills."""

_AT_FDCWD = -100
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_SYNC_FILE_RANGE_WRITE = 2
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_FICLONE = 0x40049409
_FEW_FILES = 64
_LARGE_NBYTES = 64 << 10
_TICK_SECONDS = 3.0
"""The coarsest file systems count time in steps of two seconds."""
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REFUSED = (*_UNSUPPORTED, errno.EBADF, errno.EACCES, errno.EPERM)
"""Some file systems sync no descriptor that is only for reading."""
_PATIENCE_SECONDS = 10.0


def _read_and_copy(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    data = os.pread(descriptor, buffers[0].nbytes, offset)
    buffers[0][: len(data)] = data
    return len(data)


# Aliases, so that a small read pays for no call of ours. Either may give fewer bytes than asked.
pread = os.pread
preadv: Callable[[int, Sequence[memoryview], int], int] = getattr(os, "preadv", _read_and_copy)
"""Read into a buffer. macOS has had it only since version 11."""

try:
    from chunkwright.system import _reads

    read_runs, read_ranges, read_files = _reads.read_runs, _reads.read_ranges, _reads.read_files
except ImportError:

    def read_runs(descriptor: int, offset: int, starts: "array[int]", out: Values, /) -> int:
        """Read runs of one length into `out`, and count the whole ones. Without C, read none."""
        return 0

    def read_ranges(
        descriptor: int, ranges: tuple[tuple[int, int], ...], end: int, /
    ) -> list[bytes | None]:
        """The bytes of each range before `end`, or None as in `read_files`."""
        return [None] * len(ranges)

    def read_files(paths: tuple[str, ...], most_nbytes: int, /) -> list[bytes | None]:
        """The bytes of each file, or None if it is left to the caller. Without C, all are."""
        return [None] * len(paths)


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor that is closed on leaving."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def create(path: str, *, exclusive: bool = True, mode: int = 0o666) -> int:
    """Open a file for reading and writing, and make it if need be."""
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | (os.O_EXCL if exclusive else 0)
    return os.open(path, flags, mode)


def make_folder(path: str) -> None:
    os.mkdir(path)


def link(source: str, target: str) -> None:
    os.link(source, target)


def symlink(text: str, path: str) -> None:
    os.symlink(text, path)


def reflink(source: int, target: int) -> bool:
    """Make an empty file share all the blocks of another. False if the system cannot."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return True
    return False


def write(descriptor: int, offset: int, data: Buffer) -> None:
    """Write all of `data`, whose `len` must count bytes."""
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def write_at_once(descriptor: int, pieces: Sequence[tuple[int, bytes]]) -> bool:
    """Write bytes at their offsets inside a file, in order, so that a kill leaves all or none.

    One `readv` moves them from a pipe into a map of the file. Linux looks for a signal only where
    that would have to wait, so the pipe is filled and the pages are made writable first. It does
    look during a `write`, and during a read from a file. False if they are yet to be written.
    """
    if sys.platform == "linux":
        import mmap

        content = b"".join(data for _, data in pieces)
        with suppress(OSError), ExitStack() as held:
            outlet, inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            held.callback(os.close, outlet)
            held.callback(os.close, inlet)
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, len(content))
            if os.write(inlet, content) < len(content):
                return False
            mapped = held.enter_context(memoryview(held.enter_context(mmap.mmap(descriptor, 0))))
            places = [held.enter_context(mapped[at : at + len(data)]) for at, data in pieces]
            # Only the kernel touches the map, so a bad page is an error and no SIGBUS.
            for place, (at, data) in zip(places, pieces, strict=True):
                if os.preadv(descriptor, [place], at) < len(data):
                    return False
            return os.readv(outlet, places) == len(content)
    return False


def write_file(path: str, data: Buffer) -> None:
    """Write a whole file, and do not sync it."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        write(descriptor, 0, data)
        if len(data) >= _LARGE_NBYTES:
            start_writeback(descriptor)


def append(path: str, data: Buffer, *, durable: bool) -> None:
    """Add to the end of a file in one call, so that other processes may do so too."""
    new = not os.path.exists(path)
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW) as descriptor:
        if os.write(descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        if durable:
            sync(descriptor)
    if durable and new:
        sync_folder(os.path.dirname(os.path.abspath(path)))


def truncate(descriptor: int, nbytes: int) -> None:
    os.ftruncate(descriptor, nbytes)


def punch_hole(descriptor: int, offset: int, nbytes: int) -> None:
    """Give back the space of a range that will not be read again, where the system can."""
    if call := _libc("fallocate64"):
        call(descriptor, _KEEP_SIZE | _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(nbytes))


def advance_mtime(file: str | int, seen_ns: int) -> None:
    """Touch a file or folder until its modification time is no longer `seen_ns`."""
    deadline = time.monotonic() + _TICK_SECONDS
    while os.stat(file).st_mtime_ns == seen_ns and time.monotonic() < deadline:
        os.utime(file)
        if os.stat(file).st_mtime_ns == seen_ns:
            time.sleep(0.0005)


def start_writeback(descriptor: int) -> None:
    """Send what was written on its way without waiting, so that a later `sync` is short."""
    if call := _libc("sync_file_range"):
        call(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


class EarlySync:
    """Syncs a growing file on another thread, so that a later `sync` is short.

    Writeback alone leaves the bytes in the drive's cache, which may take as long again to empty.
    Lustre, and Linux before 4.13, tell only the first sync of a lost write. So a failure here is
    kept for the file's next `sync` to raise.
    """

    def __init__(self) -> None:
        self._running = _thread.allocate_lock()
        self._failure: OSError | None = None

    def start(self, descriptor: int) -> None:
        """Do nothing while the last one runs, or where Linux's /proc is missing."""
        if not self._running.acquire(blocking=False):
            return
        with suppress(OSError, RuntimeError), ExitStack() as undo:
            undo.callback(self._running.release)
            # A copy of the descriptor would keep the writer's locks after the file is closed.
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            undo.callback(os.close, own)
            _EARLY_SYNCS[_inode(own)] = self
            # `Thread.start` would wait for the thread, whose collector may need the caller's locks.
            _thread.start_new_thread(self._run, (own,))
            undo.pop_all()

    def settle(self) -> None:
        """Raise a kept failure. The wait is bounded, as the thread may need the caller's locks."""
        if self._running.acquire(timeout=_PATIENCE_SECONDS):
            self._running.release()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _run(self, own: int) -> None:
        try:
            with open(own, "rb", buffering=0):
                os.fdatasync(own)
        except OSError as error:
            if error.errno not in _REFUSED:
                self._failure = error.with_traceback(None)
        finally:
            self._running.release()


_EARLY_SYNCS: "weakref.WeakValueDictionary[tuple[int, int], EarlySync]"
_EARLY_SYNCS = weakref.WeakValueDictionary()
process.after_fork(_EARLY_SYNCS.clear)


def _inode(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def sync(descriptor: int) -> None:
    """Wait until a file's bytes and length would survive a power cut."""
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full)  # On macOS, fsync stops at the drive's cache.
        except OSError:
            os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)
    if _EARLY_SYNCS and (early := _EARLY_SYNCS.get(_inode(descriptor))):
        early.settle()


def sync_folder(path: str) -> None:
    """Wait until the names in a folder would survive a power cut, where that can be asked."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def sync_file(path: str) -> None:
    with opened(path) as descriptor:
        sync(descriptor)


def sync_tree(path: str) -> None:
    """Sync a folder and all that it holds."""
    listing = []
    count = 0
    for folder, _, names in os.walk(path):
        listing.append((folder, names))
        count += len(names) + 1
        # Each sync flushes the drive, so for many files one of the whole file system is quicker.
        if count > _FEW_FILES and _sync_file_system(path):
            return
    for folder, names in listing:
        for name in names:
            sync_file(os.path.join(folder, name))
        sync_folder(folder)


def rename(source: str, target: str) -> None:
    """Move `source` to `target`, replacing a file that is there."""
    os.replace(source, target)


def rename_new(source: str, target: str) -> None:
    """Move `source` to `target`, or raise FileExistsError."""
    if _renameat2(source, target, _RENAME_NOREPLACE):
        return
    try:
        os.link(source, target)
    except OSError:
        # A folder, or a file system without hard links. Renaming never replaces a full folder.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)
    else:
        os.unlink(source)


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step. False if the system cannot."""
    return _renameat2(first, second, _RENAME_EXCHANGE)


def remove(path: str) -> None:
    """Delete a file, or a folder with all that it holds. It need not exist."""
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        try:
            os.rmdir(path)  # Each commit to a folder leaves an empty one, and this is one call.
        except OSError:
            shutil.rmtree(path)
    except FileNotFoundError:
        pass


def _sync_file_system(path: str) -> bool:
    with opened(path) as descriptor:
        return _try_libc("syncfs", descriptor, path=path)


def _renameat2(source: str, target: str, flags: int) -> bool:
    names = _AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target)
    return _try_libc("renameat2", *names, flags, path=target)


def _try_libc(name: str, *arguments: object, path: str) -> bool:
    """Make a C call. False if the system does not offer it; any other failure names `path`."""
    if (call := _libc(name)) is None:
        return False
    if call(*arguments) == 0:
        return True
    if (number := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(number, os.strerror(number), path)


@cache
def _libc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), name, None)
