"""Transactions on a folder: stage the changed keys, record the commit, roll forward."""

import errno
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from chunkwright.errors import ClosedError, FileError, UnsupportedError
from chunkwright.messages import file_error
from chunkwright.stores import disk, locks, signals
from chunkwright.stores.folder import write_file
from chunkwright.stores.folder_overlay import CommittedFolder, OverlaidFolder
from chunkwright.stores.folder_record import (
    Put,
    Record,
    check_inside,
    clear_work,
    has_work,
    is_covered,
    status,
)
from chunkwright.stores.keys import WORK, Parts, ancestors


class FolderRecovery(NamedTuple):
    finished_keys: int = 0
    """Written or removed by a commit that was recorded, and is now finished."""
    dropped_files: int = 0
    """Left over without a record."""


def recover_folder(root: str) -> FolderRecovery:
    """Finish or drop what a dead writer left. The caller holds `locks.claim_folder`."""
    record = Record.load(root)
    if record is None:
        done = FolderRecovery(0, len(os.listdir(f"{root}/{WORK}")) if has_work(root) else 0)
    else:
        done = FolderRecovery(len({*record.removals, *(put.key for put in record.puts)}))
        record.check()
        record.apply(durable=True)
    clear_work(root, durable=True)
    return done


class StagedFolder(OverlaidFolder):
    """The one writer's view. The caller holds `locks.claim_folder` on `root`, a real path."""

    def __init__(self, root: str, location: str, *, durable: bool) -> None:
        super().__init__(root, location)
        self._durable, self._pid = durable, os.getpid()
        self._guard = threading.Lock()
        self._numbers = itertools.count()
        self._checked: set[str] = set()
        self._unfinished = False
        """A commit was recorded, and an error stopped it from being carried out."""
        with self._changing("recover"):
            recover_folder(root)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._staged or self._removed:
            raise UnsupportedError(
                f"{self.location!r} has changes that other processes cannot see. Commit them first."
            )
        return CommittedFolder, (self.root, self.location)

    def put(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            self._remove(key, [key])
            return
        with self._changing(f"write {key!r} in"):
            self._prepare(key)
            number = next(self._numbers)
            write_file(self._staged_path(number), parts, early_writeback=self._durable)
            with self._guard:
                first = self._staged.setdefault(key, number)
            if first != number:
                disk.rename(self._staged_path(number), self._staged_path(first))

    def clear(self, folder: str) -> None:
        self._remove(folder, list(self._staged_in(folder)))

    def commit(self, order: Callable[[str], Any]) -> None:
        """New values move into place as `order` sorts their keys. If it fails, roll back."""
        with self._changing("commit to"), signals.deferred:
            if not self._staged and not self._removed:
                return
            record = self._record(order)
            record.draft(durable=self._durable)
            with _applying(self.root):
                record.commit()
                self._unfinished = True
                self._carry_out(record)

    def rollback(self) -> None:
        with self._changing("roll back"), signals.deferred:
            started = self._transaction
            self._reset()
            if started:
                clear_work(self.root, durable=False)

    def _carry_out(self, record: Record) -> None:
        try:
            record.apply(durable=self._durable)
            clear_work(self.root, durable=self._durable)
        except OSError as error:
            raise FileError(
                error.errno,
                f"the commit to {self.location!r} is recorded, but is not yet carried out: "
                f"{error.strerror or error}. Mend that; the next opening finishes the commit.",
            ) from None
        self._reset()

    def _remove(self, key: str, staged_keys: list[str]) -> None:
        with self._changing(f"delete {key!r} in"):
            if os.path.lexists(path := self.path(key)) and not is_covered(key, self._removed):
                self._prepare(key)
                if os.path.isdir(path) and not os.path.islink(path):
                    _require_writable(path)
                self._removed.add(key)
            for each in staged_keys:
                if (number := self._staged.pop(each, None)) is not None:
                    disk.remove(self._staged_path(number))

    def _prepare(self, key: str) -> None:
        """Refuse now whatever could stop the renames once the commit is recorded."""
        with self._guard:
            if not self._transaction:
                with signals.deferred:  # A rollback clears the folder only of a named transaction.
                    clear_work(self.root, durable=self._durable)
                    disk.make_folder(f"{self.root}/{WORK}")
                    self._transaction = os.urandom(8).hex()
        if (parent := key.rpartition("/")[0]) in self._checked:
            return
        staying = (each for each in ancestors(key) if not is_covered(each, self._removed))
        nearest = next(each for each in staying if os.path.lexists(self.path(each)))
        check_inside(self.root, f"{nearest}/_" if nearest else "_")
        _require_writable(os.path.join(self.path(nearest), ""))
        if os.stat(self.path(nearest)).st_dev != os.stat(self.root).st_dev:
            raise OSError(errno.EXDEV, "its folder is on another file system than the store")
        self._checked.add(parent)

    def _record(self, order: Callable[[str], Any]) -> Record:
        outermost = [
            k for k in self._removed if not is_covered(k.rpartition("/")[0], self._removed)
        ]
        puts = []
        for key in sorted(self._staged, key=order):
            staged = os.stat(self._staged_path(self._staged[key]))
            old = None if is_covered(key, self._removed) else status(self.path(key))
            if old is not None and os.path.isdir(self.path(key)):
                raise OSError(errno.ENOTEMPTY, f"a folder stands where {key!r} belongs")
            old_mtime_ns = None if old is None else old.st_mtime_ns
            puts.append(
                Put(key, self._staged[key], staged.st_size, staged.st_mtime_ns, old_mtime_ns)
            )
        removals = sorted(key for key in outermost if os.path.lexists(self.path(key)))
        return Record(self.root, self._transaction, removals, puts)

    def _reset(self) -> None:
        self._transaction, self._staged, self._removed = "", {}, set()
        self._checked, self._unfinished = set(), False

    @contextmanager
    def _changing(self, verb: str) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise ClosedError(f"{self.location!r} is being written by the process that opened it.")
        try:
            with self._guard:
                if self._unfinished:
                    recover_folder(self.root)
                    self._reset()
            yield
        except OSError as error:
            raise file_error(error, f"{verb} {self.location!r}") from None


@contextmanager
def _applying(root: str) -> Iterator[None]:
    """Give way to a reader that commits keep forcing to start again."""
    marks = locks.Lock(root)
    try:
        marks.outwait(locks.Mark.READING)
        marks.put(locks.Mark.APPLYING)
        yield
    finally:
        marks.lift(locks.Mark.APPLYING)
        marks.release()


def _require_writable(folder: str) -> None:
    os.stat(folder)
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
