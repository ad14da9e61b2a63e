"""The redo journal beside a file. Whoever has locked it is the file's one writer.

Locks do not stop `mv`, `cp` or `rm`, and some file systems have none. So the writer also checks
that the file and the journal are still the ones that it claimed.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from chunkwright.commit.journal import record
from chunkwright.commit.journal.one_step import apply_at_once, split_at_guard
from chunkwright.commit.journal.record import Extent, JournalHeader
from chunkwright.commit.journal.stand_in import drop_leftover, standing_in
from chunkwright.commit.sidecars import journal_path
from chunkwright.errors import FileError
from chunkwright.model.units import format_size
from chunkwright.system import disk, locks, open_files
from chunkwright.system.locks import Lock, Notice
from chunkwright.system.permissions import copy_permissions

NOTICE_SECONDS = 0.001
"""From the file's time moving to the first commit. A reader need not look again any sooner."""

_CLAIM_ATTEMPTS = 4
_KEPT_NBYTES = 16 << 20


class Journal:
    """The journal of the file at `path`, which need not exist yet. Methods raise OSError."""

    def __init__(self, path: str, location: str, *, durable: bool, briefly: bool = False) -> None:
        """`briefly` is for a reader that only tidies up: writers wait for it, it waits for none."""
        self.path = journal_path(path)
        self.durable = durable
        self.hides_commits = False
        """Keep the file whole for stock readers while a commit is applied, as far as can be."""
        self._file_path = path
        self._header = JournalHeader()
        self._listed = False
        self.descriptor, self._lock = _claim(self.path, location, briefly)
        self._inode = os.fstat(self.descriptor).st_ino
        self._seal = record.new_seal()
        self._known = self._read_header()
        self._unexamined = not self.empty
        self._unseen_mtime_ns: int | None = None
        with suppress(OSError):
            status = os.stat(path)
            self._unseen_mtime_ns = status.st_mtime_ns
            copy_permissions(status, self.descriptor, also=stat.S_IRUSR | stat.S_IWUSR)

    @property
    def empty(self) -> bool:
        return not os.fstat(self.descriptor).st_size

    @property
    def recorded(self) -> bool:
        """Whether it may hold a commit that is not yet safe in the file."""
        return self._unexamined or bool(self._header.table_nbytes)

    def is_ours(self) -> bool:
        """False once another writer has taken it over, which only missing locks allow."""
        return self._read_header() == self._known

    def begin(self, data: int, nbytes: int, anchor_offset: int) -> None:
        """Note that the first `nbytes` are committed, and that no commit is under way."""
        anchor = anchor_offset, record.anchor_crc(data, anchor_offset, nbytes)
        header = JournalHeader(self._header.generation, nbytes, *anchor, seal=self._seal)
        self._put(header._replace(file_inode=os.fstat(data).st_ino, journal_inode=self._inode))

    def commit(
        self, data: int, marks: Lock, extents: Sequence[Extent], nbytes: int, *, end: int
    ) -> None:
        """Write `extents`, which lie before `end`, to the file in order, and make it `nbytes` long.

        What was appended to the file is there already. If this raises with `recorded` false,
        the commit did not happen; if true, recovery decides.
        """
        extents = list(record.pieces(extents))
        self._seal = record.new_seal()
        header = self._header._replace(new_nbytes=nbytes, seal=self._seal, table_offset=end)
        if os.fstat(data).st_size > header.seal_offset:
            disk.truncate(data, header.seal_offset)
        disk.write(data, header.seal_offset, header.seal_bytes)
        table_nbytes, table_crc = record.write_table(self.descriptor, data, extents, end)
        self._sync(data)
        if self.durable and not self._listed:
            with suppress(FileNotFoundError):  # Whether the folder may move is for `Custody`.
                disk.sync_folder(os.path.dirname(self.path))
            self._listed = True
        header = header._replace(
            generation=header.generation + 1,
            tail_crc=record.tail_crc(data, header.old_nbytes, nbytes),
            table_nbytes=table_nbytes,
            table_crc=table_crc,
        )
        with self._applying(data, marks):
            self._check_undisturbed(data, header)
            self._put(header)
            self._sync(self.descriptor)
            self._check_undisturbed(data, header)
            self._apply(data, extents, hidden=self.hides_commits, at_once=self.hides_commits)

    def recover(self, data: int, marks: Lock) -> str:
        """Finish or undo what a dead writer left, and say which."""
        self._header = header = record.parse_header(self._read_header(), self.path)
        extents = record.read_commit(self.descriptor, data, header, self.path)
        self._unexamined = False
        stood_in = drop_leftover(self._file_path)
        if extents is None:
            self._header = header._replace(table_nbytes=0)
            nbytes = self._drop_tail(data)
            tail = f", with the {format_size(nbytes)} that it appended" if nbytes else ""
            return f"dropped the transaction that was open{tail}"
        # Whatever this handle's own commits are to be, the dead writer's may have been durable.
        durable, self.durable = self.durable, True
        with self._applying(data, marks):
            self._sync(data)
            generation, inode = (header.generation + 1) % 2**63, os.fstat(data).st_ino
            self._put(header._replace(generation=generation, file_inode=inode))
            self._sync(self.descriptor)
            disk.sync_folder(os.path.dirname(self.path))
            self._apply(data, extents, hidden=stood_in, at_once=True)
        self.durable = durable
        return f"finished a recorded commit of {format_size(sum(each.nbytes for each in extents))}"

    def clear(self) -> None:
        """Forget the file, because another is about to take its name."""
        if not self.empty:
            disk.truncate(self.descriptor, 0)
            self._known = b""
            self._sync(self.descriptor)
        self._header, self._unexamined = JournalHeader(self._header.generation + 1), False

    def abandon(self, data: int, nbytes: int) -> None:
        """Give back the space of a transaction that is not to be committed."""
        if os.fstat(data).st_size > nbytes:
            disk.truncate(data, nbytes)
        self.trim()

    def trim(self) -> None:
        """Cut a large journal back. A small one keeps its blocks, for a cheaper next sync."""
        with suppress(OSError):
            if not self.recorded and os.fstat(self.descriptor).st_size > _KEPT_NBYTES:
                disk.truncate(self.descriptor, record.PAYLOADS_OFFSET)

    def close(self) -> None:
        """Let go, and remove the journal unless it is needed."""
        try:
            if not self.recorded and self.is_ours() and self._lock.names(self.path):
                disk.remove(self.path)
                if self._listed:
                    disk.sync_folder(os.path.dirname(self.path))
        except OSError:
            pass  # A journal that records nothing does no harm.
        finally:
            self._lock.release()
            os.close(self.descriptor)

    def _read_header(self) -> bytes:
        return disk.pread(self.descriptor, record.HEADER_NBYTES, 0)

    def _check_undisturbed(self, data: int, header: JournalHeader) -> None:
        """Raise if another program has stepped in, as one may during a long sync."""
        if not (record.is_sealed(data, header) and self.is_ours()):
            raise OSError(errno.ESTALE, "another program changed the file during the commit")

    def _apply(self, data: int, extents: Sequence[Extent], *, hidden: bool, at_once: bool) -> None:
        header = self._header
        unseen, guarded = split_at_guard(extents) if at_once else (extents, ())
        with standing_in(self._file_path, data) if hidden else nullcontext():
            self._write(data, unseen)
            if not apply_at_once(self.descriptor, data, guarded):
                self._write(data, guarded)
            self._sync(data)
        longer = os.fstat(data).st_size > header.new_nbytes
        self.begin(data, header.new_nbytes, header.anchor_offset)
        if longer:
            ended, self._header = self._header, header
            if header.new_nbytes < header.old_nbytes:
                # A record that came back after a power cut would not match the shorter file.
                self._sync(self.descriptor)
            disk.truncate(data, header.new_nbytes)
            self._header = ended

    def _write(self, data: int, extents: Sequence[Extent]) -> None:
        for offset, nbytes, source in extents:
            disk.write(data, offset, disk.pread(self.descriptor, nbytes, source))
            if self.durable and nbytes == record.PIECE_NBYTES:
                disk.start_writeback(data)

    def _drop_tail(self, data: int) -> int:
        header, nbytes = self._header, os.fstat(data).st_size
        if not header.anchor_offset < header.old_nbytes < nbytes:
            return 0
        if record.anchor_crc(data, header.anchor_offset, header.old_nbytes) != header.anchor_crc:
            return 0  # The header is out of date, so the tail may be committed or another's.
        if self._inode == header.journal_inode and os.fstat(data).st_ino != header.file_inode:
            return 0  # The two were not copied together: another file has taken the name.
        disk.truncate(data, header.old_nbytes)
        return nbytes - header.old_nbytes

    @contextmanager
    def _applying(self, data: int, marks: Lock) -> Iterator[None]:
        self._alert_early_readers(data)
        marks.outwait(Notice.READING)
        marks.put(Notice.APPLYING)
        try:
            yield
        finally:
            marks.lift(Notice.APPLYING)

    def _alert_early_readers(self, data: int) -> None:
        """Move the file's time ahead of its bytes, for readers that found no journal to watch."""
        if self._unseen_mtime_ns is not None:
            disk.advance_mtime(data, self._unseen_mtime_ns)
            time.sleep(NOTICE_SECONDS)
            self._unseen_mtime_ns = None

    def _put(self, header: JournalHeader) -> None:
        if header.table_nbytes:
            self._header = header  # Even a write that fails may have recorded it.
        raw = header.pack().ljust(record.HEADER_NBYTES, b"\0")
        disk.write(self.descriptor, 0, raw)
        self._header, self._known = header, raw

    def _sync(self, descriptor: int) -> None:
        if self.durable:
            disk.sync(descriptor)


def _claim(path: str, location: str, briefly: bool) -> tuple[int, Lock]:
    for _ in range(1 if briefly else _CLAIM_ATTEMPTS):
        # The last holder removes the file before it lets go, perhaps while we open it.
        with ExitStack() as undo:
            descriptor = disk.create(path, exclusive=False)
            undo.callback(os.close, descriptor)
            try:
                lock = undo.enter_context(Lock(path, os.O_RDWR))
            except FileNotFoundError:
                continue
            if briefly:
                lock.put(Notice.TIDYING)
            taken = lock.take() and (not briefly or locks.is_enforced(path))
            if taken and lock.names(path) and locks.names(path, descriptor):
                undo.pop_all()
                return descriptor, lock
            if not briefly:
                lock.outwait(Notice.TIDYING)
    raise locks.busy(location)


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
    marks = cleanup.enter_context(Lock(path))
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
        self.may_move = False
        """Commit to the file even after it was renamed or deleted, as a plain descriptor would."""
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
                "while it was open here (`touch` counts). What was not yet committed is dropped. "
                "Open it again.",
            )

    def check_names(self) -> None:
        """Raise unless the next opening would find the file and its journal, after a crash too."""
        if not locks.names(self._path, self._data):
            if self.may_move:
                return
            raise moved(self._location)
        if not locks.names(self._journal.path, self._journal.descriptor):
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


def moved(location: str) -> FileError:
    return FileError(
        errno.ESTALE,
        f"cannot write {location!r}: it, or a folder above it, was renamed, replaced or deleted "
        "while it was open. Its earlier commits went with it. Open it again where it is now.",
    )
