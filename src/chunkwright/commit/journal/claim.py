"""The right to change one file in place, and the proof that it is still that file.

Locks cannot give that. They do not stop `mv`, `cp` or `rm`, and some file systems have none.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from chunkwright.commit.journal.journal import Journal
from chunkwright.errors import FileError
from chunkwright.system import locks, open_files
from chunkwright.system.locks import Lock, Notice


class FileClaim(NamedTuple):
    """What the one writer of a file holds: its descriptor, its lock and its journal."""

    data: int
    marks: Lock
    journal: Journal


def claim_file(
    path: str, location: str, cleanup: ExitStack, *, durable: bool = True, briefly: bool = False
) -> FileClaim:
    """Become the writer of the file at `path` until `cleanup` closes. Recover it next."""
    os.close(os.open(path, os.O_RDWR))  # Leave no journal beside what cannot be written.
    journal = Journal(path, location, durable=durable, briefly=briefly)
    cleanup.callback(journal.close)
    # Only now is the name ours, and safe from being given to a new file.
    data = os.open(path, os.O_RDWR)
    cleanup.callback(os.close, data)
    return FileClaim(data, mark_as_ours(path, location, cleanup), journal)


def mark_as_ours(path: str, location: str, cleanup: ExitStack) -> Lock:
    """Keep out HDF5's own writers, and ours that know the file by another name."""
    marks = Lock(path)
    cleanup.callback(marks.release)
    locks.share(marks.descriptor, location)
    marks.put(Notice.WRITER)
    if marks.sees(Notice.WRITER):
        raise locks.busy(location)
    return marks


class Custody:
    """Checks that no other program has touched a claimed file, which is or is to be at `path`."""

    def __init__(self, claim: FileClaim, path: str, location: str) -> None:
        self._data, _, self._journal = claim
        self._path, self._location = path, location
        self._lost = False
        self._identities = os.fstat(self._data), os.fstat(self._journal.descriptor)
        self.settle()

    def settle(self) -> None:
        """Take the file's present state as our own doing."""
        status = os.fstat(self._data)
        self._nbytes = status.st_size
        self._mtime_ns: int | None = status.st_mtime_ns

    def check_bytes(self) -> None:
        """Raise, now and from now on, if anybody else has written to the file or its journal."""
        self._lost = self._lost or (
            os.lseek(self._data, 0, os.SEEK_END) != self._nbytes
            or (self._mtime_ns is not None and self._was_written())
        )
        self.check_journal()

    def check_journal(self) -> None:
        """Raise if the journal is another's. That is all that a write to the journal could harm."""
        if self._lost or not self._journal.is_ours():
            self._lost = True
            raise FileError(
                errno.ESTALE,
                f"cannot write {self._location!r}: another program has changed or recovered it "
                "while it was open here. What was not yet committed is dropped. Open it again.",
            )

    def check_names(self) -> None:
        """Raise unless the next opening would find the file and its journal, after a crash too."""
        if not _is_at(self._path, self._identities[0]):
            raise moved(self._location)
        if not _is_at(self._journal.path, self._identities[1]):
            raise FileError(
                errno.ESTALE,
                f"cannot commit to {self._location!r}: another program has removed its journal "
                f"{self._journal.path!r}. Open the file again.",
            )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a change of our own, which may fail part of the way."""
        self.check_bytes()
        try:
            yield
        except OSError as error:
            self._lost = error.errno == errno.ESTALE
            raise
        finally:
            self.settle()

    def before_append(self, end: int) -> None:
        """Check, and expect a write that ends at `end`. If that write fails, `settle`."""
        self.check_bytes()
        # From here on the length tells, and asking for the time would slow each write.
        self._nbytes, self._mtime_ns = max(self._nbytes, end), None

    def _was_written(self) -> bool:
        # A server may move a file's time well after our own last write.
        return os.fstat(self._data).st_mtime_ns != self._mtime_ns and open_files.is_local(
            self._path
        )


def _is_at(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False


def moved(location: str) -> FileError:
    return FileError(
        errno.ESTALE,
        f"cannot write {location!r}: it, or a folder above it, was renamed, replaced or deleted "
        "while it was open. Its earlier commits went with it. Open it again where it is now.",
    )
