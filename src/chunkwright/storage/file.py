"""A local file as a byte source."""

import os
import weakref
from collections.abc import Hashable

from chunkwright.errors import ClosedError
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import file_error
from chunkwright.system import disk


class LocalFile(ByteSource):
    """An open file, which owns `descriptor`. Reads share no position across threads or forks."""

    def __init__(self, descriptor: int, location: str) -> None:
        self.location = location
        self._descriptor = descriptor
        self._finalizer = weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, location: str) -> "LocalFile":
        try:
            return cls(os.open(location, os.O_RDONLY), location)
        except OSError as error:
            raise file_error(error, f"read {location!r}") from None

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
        if len(data) == nbytes:
            return data
        rest = bytearray(nbytes - len(data))
        self.read_into(offset + len(data), memoryview(rest))
        return data + rest

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer.nbytes:
            try:
                count = disk.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise self._failure(error) from None
            if not count:
                raise self._truncated(offset + buffer.nbytes)
            offset, buffer = offset + count, buffer[count:]

    def close(self) -> None:
        # The number may be given to another file, which a late reader must not see.
        self._descriptor = -1
        self._finalizer()

    def _failure(self, error: OSError) -> Exception:
        if self._descriptor < 0:
            return ClosedError(f"{self.location!r} was closed. Open it again to read it.")
        return file_error(error, f"read {self.location!r}")


def file_identity(status: os.stat_result) -> Hashable:
    """What differs once a file has been written to or replaced, but not once it is renamed."""
    return status.st_ino, status.st_mtime_ns, status.st_size
