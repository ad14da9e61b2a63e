"""How a reader learns that a file has a newer commit, without taking a lock.

While there is a journal, its header changes before any committed byte does. While there is
none, the file's time does, and some time ahead: a writer sees to that before its first commit.
"""

import os
import weakref
from contextlib import ExitStack
from time import monotonic

from chunkwright.commit.journal import record
from chunkwright.commit.journal.journal import NOTICE_SECONDS, claim_file
from chunkwright.commit.journal.record import HEADER_NBYTES, Extent
from chunkwright.commit.sidecars import journal_path
from chunkwright.errors import FormatError
from chunkwright.system import disk, locks, open_files, signals


class Watch:
    """One state of the open file `data`. What is read before `stale` turns true belongs to it."""

    def __init__(self, path: str, data: int) -> None:
        self._data = data
        self._path = journal_path(path)
        self._quiet_until = monotonic() + NOTICE_SECONDS
        self.status = os.fstat(data)
        self._mtime_ns = self.status.st_mtime_ns
        self.journal = -1
        self._header = b""
        if not os.access(self._path, os.F_OK):
            return
        try:
            journal = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return
        self._close = weakref.finalize(self, os.close, journal)
        header = disk.pread(journal, HEADER_NBYTES, 0)
        # If a new file has taken the name, the journal is that file's, unless it only stands in.
        if locks.names(path, data) or self._is_recorded_for_us(header):
            self.journal, self._header = journal, header

    @property
    def state(self) -> tuple[int, int, bytes]:
        return self._mtime_ns, self.status.st_size, self._header

    @property
    def begun(self) -> bool:
        """Whether a writer, alive or dead, has a transaction on the file."""
        return bool(self._header)

    @property
    def recorded(self) -> bool:
        return self.begun and bool(record.parse_header(self._header, self._path).table_nbytes)

    def stale(self) -> bool:
        journal = self.journal
        if journal < 0:
            if (now := monotonic()) < self._quiet_until:
                return False
            if os.fstat(self._data).st_mtime_ns != self._mtime_ns:
                return True
            self._quiet_until = now + NOTICE_SECONDS
            return False
        return (
            disk.pread(journal, HEADER_NBYTES, 0) != self._header or not os.fstat(journal).st_nlink
        )

    def _is_recorded_for_us(self, raw: bytes) -> bool:
        header = record.parse_header(raw, self._path)
        return bool(header.table_nbytes) and header.file_inode == self.status.st_ino

    def unapplied(self) -> tuple[list[Extent], int] | None:
        """The commit that the file may hold only part of, and the length that it gives."""
        if not self.recorded:
            return None
        header = record.parse_header(self._header, self._path)
        extents = record.read_commit(self.journal, self._data, header, self._path)
        return None if extents is None else (extents, header.new_nbytes)


def tidy(path: str, location: str) -> bool:
    """Recover after a dead writer. False if it may be alive, or if we may not write."""
    try:
        # A free lock proves nothing where locks are missing, or local to each machine.
        if not open_files.is_abandoned(os.path.realpath(journal_path(path))):
            return False
        with signals.deferred, ExitStack() as cleanup:
            data, marks, journal = claim_file(path, location, cleanup, briefly=True)
            journal.recover(data, marks)
    except FormatError:
        raise
    except OSError:
        return False
    return True
