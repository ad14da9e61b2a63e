"""Files as byte sources: a local one, or any seekable binary file object."""

import os
import sys
import threading
import weakref
from array import array
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Self

from chunkwright.errors import ClosedError
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.messages import file_error, file_errors
from chunkwright.model.types import Buffer, Values
from chunkwright.system import disk, process


class LocalFile(ByteSource):
    """An open file, which owns `descriptor`. Reads share no position across threads or forks."""

    def __init__(self, descriptor: int, location: str) -> None:
        self.location = location
        self._descriptor = descriptor
        self._finalizer = weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, location: str) -> "LocalFile":
        with file_errors(f"read {location!r}"):
            return cls(os.open(location, os.O_RDONLY), location)

    def inputs(self) -> list[str]:
        return [os.path.abspath(self.location)]

    def fileno(self) -> int:
        return self._descriptor

    @property
    def nbytes(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def identity(self) -> Hashable:
        return file_identity(os.fstat(self._descriptor))

    def read(self, offset: int, nbytes: int) -> bytes:
        try:
            data = disk.pread(self._descriptor, nbytes, offset)
        except OSError as error:
            raise self._failure(error) from None
        self._check_open()
        if len(data) == nbytes:
            return data
        rest = bytearray(nbytes - len(data))
        self.read_into(offset + len(data), memoryview(rest))
        return data + rest

    @classmethod
    def read_batch(cls, requests: Sequence[tuple[Self, Sequence[Range]]]) -> list[Buffer]:
        parts: list[Buffer] = []
        for file, ranges in requests:
            found = disk.read_ranges(file._descriptor, tuple(ranges), sys.maxsize)
            file._check_open()
            pairs = zip(ranges, found, strict=True)
            parts += [file.read(*wanted) if part is None else part for wanted, part in pairs]
        return parts

    def read_runs(self, offset: int, starts: "array[int]", out: Values) -> None:
        if disk.read_runs(self._descriptor, offset, starts, out) < len(starts):
            super().read_runs(offset, starts, out)  # If it fails too, it says why.
        self._check_open()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer.nbytes:
            try:
                count = disk.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise self._failure(error) from None
            self._check_open()
            if count == buffer.nbytes:
                return
            if not count:
                raise self._truncated(offset + buffer.nbytes)
            offset, buffer = offset + count, buffer[count:]

    def close(self) -> None:
        # The number may be given to another file, which a late reader must not see.
        self._descriptor = -1
        self._finalizer()

    def _check_open(self) -> None:
        """Call after a read: one that another thread's `close` overtook may have read any file."""
        if self._descriptor < 0:
            raise ClosedError(f"{self.location!r} was closed. Open it again to read it.") from None

    def _failure(self, error: OSError) -> Exception:
        self._check_open()
        return file_error(error, f"read {self.location!r}")


def file_identity(status: os.stat_result) -> Hashable:
    """What differs once a file has been written to or replaced, but not once it is renamed."""
    return status.st_ino, status.st_mtime_ns, status.st_size


_turns: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()
"""By the `id` of a file object: the lock that all of its readers share."""
process.after_fork(_turns.clear)


class FileObject(ByteSource):
    """Threads take turns at the position of `stream`, which stays its caller's to close."""

    def __init__(self, stream: IO[bytes], location: str) -> None:
        self.location, self._stream = location, stream
        self._owner, self._lock = process.Owner(), _turns.setdefault(id(stream), threading.RLock())
        with self._turn():
            stream.seek(0, os.SEEK_END)
            self._nbytes = stream.tell()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def identity(self) -> Hashable:
        """The object itself. It cannot tell of a change, so its caller must make none."""
        return id(self._stream), self._nbytes

    def read(self, offset: int, nbytes: int) -> bytes:
        parts, end = [], offset + nbytes
        with self._turn():
            self._stream.seek(offset)
            while nbytes:
                if not (part := self._stream.read(nbytes)):
                    raise self._truncated(end)
                parts.append(part)
                nbytes -= len(part)
        return b"".join(parts)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # A forked child shares the position of a real file, but not the lock.
        if not self._owner.is_current or getattr(self._stream, "closed", False):
            raise ClosedError(
                f"{self.location!r} was closed, or belongs to another process. Open it again."
            )
        with file_errors(f"read {self.location!r}"), self._lock:
            yield
