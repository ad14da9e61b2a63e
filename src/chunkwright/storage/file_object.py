"""A seekable binary file object as a byte source."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import IO

from chunkwright.errors import ClosedError
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import file_error
from chunkwright.system import process


class FileObject(ByteSource):
    """Threads take turns at the position of `stream`, which stays its caller's to close."""

    def __init__(self, stream: IO[bytes], location: str) -> None:
        self.location, self._stream = location, stream
        self._owner, self._lock = process.Owner(), threading.Lock()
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
        if not self._owner.is_current or self._stream.closed:
            raise ClosedError(
                f"{self.location!r} was closed, or belongs to another process. Open it again."
            )
        try:
            with self._lock:
                yield
        except OSError as error:
            raise file_error(error, f"read {self.location!r}") from None
