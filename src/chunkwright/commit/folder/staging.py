"""A folder under staged changes, as its one writer and its readers see it."""

import errno
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from chunkwright.commit.folder.record import (
    RECORD,
    CommitRecord,
    Put,
    check_inside,
    clear_work,
    draft_path,
    fingerprint,
    has_work,
    is_covered,
    record_paths,
    staged_path,
    status,
)
from chunkwright.commit.journal.journal import moved
from chunkwright.commit.store import StoreFormat
from chunkwright.errors import ClosedError, CorruptError, FileError, UnsupportedError
from chunkwright.model.bytes import Range
from chunkwright.model.messages import file_error, file_errors
from chunkwright.model.types import Buffer
from chunkwright.storage.folder import Folder, write_file
from chunkwright.storage.keys import WORK, Excerpt, Parts, ancestors, under
from chunkwright.system import disk, locks, open_files, process, signals


class OverlaidFolder(Folder):
    """It reads the same before, during and after the renames that carry the changes out."""

    def __init__(self, root: str, location: str) -> None:
        super().__init__(root, location)
        self._transaction = ""
        self._staged: dict[str, int] = {}
        self._removed: set[str] = set()

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        if self._staged or self._removed:
            return [self.get(key, limit) for key in keys]
        return super().get_many(keys, limit)

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        staged = self._staged_in(folder)
        for key, nbytes in super().sizes(folder):
            if key not in staged and not is_covered(key, self._removed):
                yield key, nbytes
        for key, number in staged.items():
            if found := status(self._staged_path(number)) or status(self.path(key)):
                yield key, found.st_size

    def folders(self, folder: str) -> list[str]:
        stored = super().folders(folder)
        names = {name for name in stored if not is_covered(under(folder, name), self._removed)}
        inner = (key.removeprefix(under(folder)) for key in self._staged_in(folder))
        return list(names | {key.partition("/")[0] for key in inner if "/" in key})

    def _open(self, key: str) -> int | None:
        if (number := self._staged.get(key)) is not None:
            descriptor = self._open_path(self._staged_path(number))
            return super()._open(key) if descriptor is None else descriptor
        return None if is_covered(key, self._removed) else super()._open(key)

    def _staged_path(self, number: int) -> str:
        return staged_path(self.root, self._transaction, number)

    def _staged_in(self, folder: str) -> dict[str, int]:
        prefix = under(folder)
        return {key: n for key, n in self._staged.copy().items() if key.startswith(prefix)}


class CommittedFolder(OverlaidFolder):
    """One commit, whether or not it has been carried out. Reading it takes no lock or write.

    What was read is from that commit alone if `generation` is still `folder_generation(root)`.
    """

    def __init__(self, root: str, location: str) -> None:
        super().__init__(root, location)
        self.generation = folder_generation(root)
        with file_errors(f"read the commit record of {location!r}"):
            record = _checked_record(root)
        if record is not None:
            self._transaction, self._removed = record.transaction, set(record.removals)
            self._staged = {put.key: put.number for put in record.puts}

    def __reduce__(self) -> tuple[Any, ...]:
        return CommittedFolder, (self.root, self.location)


def _checked_record(root: str) -> CommitRecord | None:
    """The record, if it fits the folder. A live writer's may seem not to, as its files move."""
    misfits: list[tuple[str, str]] = []
    while (record := CommitRecord.load(root)) is not None:
        try:
            record.check()
            break
        except (CorruptError, FileNotFoundError) as error:
            # No name changes more than twice, so only a real misfit shows a third time.
            seen = record.transaction, str(error)
            if misfits[-2:] == [seen, seen] and CommitRecord.load(root) == record:
                raise
            misfits.append(seen)
    return record


def folder_generation(root: str) -> Hashable:
    """It changes before a commit touches any key, and when the folder is replaced."""
    try:
        found = os.stat(root)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def recover_folder(root: str) -> str:
    """Finish or drop what a dead writer left, and say which. The caller has claimed the folder."""
    record = CommitRecord.load(root)
    if record is None:
        count = len(os.listdir(f"{root}/{WORK}")) if has_work(root) else 0
        done = f"removed {count:,} staged files that belong to no commit"
    else:
        count = len({*record.removals, *(put.key for put in record.puts)})
        done = f"finished a recorded commit of {count:,} keys"
        record.check()
        record.apply(durable=True)
    clear_work(root, durable=True)
    return done


def is_abandoned(root: str) -> bool:
    """Whether the work folder's writer is certainly dead. The caller holds `locks.claim_folder`.

    That it got the lock proves nothing where locks are missing, or local to each machine.
    """
    if not (locks.is_enforced(root) and open_files.is_local(root)):
        return False
    for path in record_paths(root):
        with suppress(FileNotFoundError):
            if not open_files.is_abandoned(path):
                return False
    return True


class StagedFolder(OverlaidFolder):
    """A folder with its one writer's changes. The caller holds `locks.claim_folder` on `root`.

    `root` is a real path. It works by name, so each step checks that the name still leads to the
    same folder.
    """

    def __init__(
        self, root: str, top: str, location: str, format: StoreFormat, *, durable: bool
    ) -> None:
        """`top` is the folder that was opened."""
        super().__init__(root, location)
        self._durable, self._owner = durable, process.Owner()
        self._format, self._committed = format, Folder(root, location)
        self.switches: Callable[[str], bool] | None = None
        """Tells the keys that stock readers are to see change at once."""
        self._guard = threading.Lock()
        self._numbers = itertools.count()
        self._checked: set[str] = set()
        self._nbytes: dict[str, int] = {}
        """Of each staged value."""
        self._versions: dict[str, dict[str, Hashable]] = {}
        """Of the committed metadata that was read, by folder and key. None where absent."""
        self._draft = -1
        self._unfinished = False
        """A commit was recorded, and an error stopped it from being carried out."""
        self._folders: dict[str, os.stat_result] = {}
        with self._changing("recover"), ExitStack() as pins:
            for path in {root, self.path(top)}:
                # While it is open, no other folder can get its number.
                descriptor = os.open(path, os.O_RDONLY)
                pins.callback(os.close, descriptor)
                self._folders[path] = os.fstat(descriptor)
            recover_folder(root)
            self._pins = pins.pop_all()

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
                if (first := self._staged.setdefault(key, number)) != number:
                    disk.rename(self._staged_path(number), self._staged_path(first))
                self._nbytes[key] = sum(map(len, parts))

    def clear(self, folder: str) -> None:
        self._remove(folder, list(self._staged_in(folder)))

    def commit(self) -> None:
        """Record the changes, and move them into place. If it fails, roll back."""
        if not self._staged and not self._removed and self._owner.is_current:
            return
        with self._changing("commit to"), signals.deferred:
            if not self._staged and not self._removed:
                return  # They were those of an unfinished commit.
            record = self._record()
            record.draft(self._draft, durable=self._durable)
            with locks.Lock(self.root) as marks:
                # Give way to a reader that commits keep forcing to start again.
                marks.outwait(locks.Notice.READING)
                marks.put(locks.Notice.APPLYING)
                self._check_place()
                self._check_work()
                record.commit()
                self._unfinished = True
                self._carry_out(record)

    def rollback(self) -> None:
        if self._owner.is_current and not self._is_in_place():
            self._reset()  # The staged files went with the folder, whose next opening clears them.
            return
        with self._changing("roll back"), signals.deferred:
            ours = self._owns_work()
            self._reset()
            self._versions = {}
            if ours:
                clear_work(self.root, durable=False)

    def close(self) -> None:
        """What cannot be cleared away now is cleared by the next opening."""
        with suppress(OSError):
            self.rollback()
        self._reset()
        self._folders = {}
        self._pins.close()

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        found = [self._read_unchecked(key, None, limit) for key in keys]
        self._check_place()
        return [each and each.parts[0] for each in found]

    def _read(self, key: str, ranges: Sequence[Range] | None, limit: int) -> Excerpt | None:
        found = self._read_unchecked(key, ranges, limit)
        self._check_place()
        return found

    def _read_unchecked(
        self, key: str, ranges: Sequence[Range] | None, limit: int
    ) -> Excerpt | None:
        found = super()._read(key, ranges, limit)
        if self._format.is_metadata(key) and not (
            key in self._staged or is_covered(key, self._removed)
        ):
            self._versions_beside(key).setdefault(key, found and found.identity)
        return found

    def _open(self, key: str) -> int | None:
        if (number := self._staged.get(key)) is None or self._unfinished:
            return super()._open(key)
        if (descriptor := self._open_path(self._staged_path(number))) is None:
            self._check_place()
            raise self._disturbed()
        return descriptor

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        self._check_place()
        return super()._entries(folder)

    def _carry_out(self, record: CommitRecord) -> None:
        try:
            record.apply(durable=self._durable, check_root=self._check_place)
            self._check_arrival(record)
            clear_work(self.root, durable=self._durable)
        except FileError:
            raise
        except OSError as error:
            self._check_place()
            raise FileError(
                error.errno,
                f"the commit to {self.location!r} is recorded, but is not yet carried out: "
                f"{error.strerror or error}. Mend that; the next opening finishes the commit.",
            ) from None
        self._check_place()
        self._note_commit()

    def _check_arrival(self, record: CommitRecord) -> None:
        """Raise unless each file arrived. To `apply`, one that was removed looks as if moved."""
        for put in record.puts:
            found = status(self.path(put.key))
            if found is None or (found.st_size, found.st_mtime_ns) != (put.nbytes, put.mtime_ns):
                raise FileError(
                    errno.ESTALE,
                    f"another program changed {put.key!r} in {self.location!r} during the commit, "
                    "so the store may hold only part of it. Write these changes again.",
                )

    def _note_commit(self) -> None:
        if self._removed:
            for folder in [each for each in self._versions if is_covered(each, self._removed)]:
                del self._versions[folder]
        for key in filter(self._format.is_metadata, [*self._removed, *self._staged]):
            self._versions_beside(key)[key] = self._version(key)
        self._reset()

    def _is_in_place(self) -> bool:
        try:
            return all(os.path.samestat(os.stat(path), was) for path, was in self._folders.items())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _check_place(self) -> None:
        if not self._is_in_place():
            raise moved(self.location)

    def _owns_work(self) -> bool:
        return self._draft >= 0 and locks.names(
            draft_path(self.root, self._transaction), self._draft
        )

    def _check_work(self) -> None:
        if not self._owns_work():
            raise self._disturbed()

    def _disturbed(self) -> FileError:
        return FileError(
            errno.ESTALE,
            f"cannot write {self.location!r}: another program has removed or changed what was "
            f"staged in its folder {WORK!r}. Roll back, and make the changes again.",
        )

    def _versions_beside(self, key: str) -> dict[str, Hashable]:
        return self._versions.setdefault(key.rpartition("/")[0], {})

    def _version(self, key: str) -> Hashable:
        try:
            found = os.stat(self.path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    def _relied_on(self) -> list[str]:
        """The metadata in and above the changed folders, which must be as it was read."""
        above = {each for key in [*self._staged, *self._removed] for each in ancestors(key)}
        versions = {
            key: version
            for folder in above | self._removed
            for key, version in self._versions.get(folder, {}).items()
        }
        for key, version in versions.items():
            if self._version(key) != version:
                raise FileError(
                    errno.ESTALE,
                    f"cannot commit to {self.location!r}: another program has changed or replaced "
                    f"{key!r} while it was open here. Roll back, or open it again.",
                )
        return [key for key, version in versions.items() if version is not None]

    def _remove(self, key: str, staged_keys: list[str]) -> None:
        with self._changing(f"delete {key!r} in"):
            if os.path.lexists(path := self.path(key)) and not is_covered(key, self._removed):
                self._prepare(key)
                if os.path.isdir(path) and not os.path.islink(path):
                    _require_writable(path)
                    self._format.check_deletable(self._committed, key)
                self._removed.add(key)
            for each in staged_keys:
                if (number := self._staged.pop(each, None)) is not None:
                    disk.remove(self._staged_path(number))

    def _prepare(self, key: str) -> None:
        """Refuse now whatever could stop the renames once the commit is recorded."""
        with self._guard:
            if not self._transaction:
                with signals.deferred:  # A rollback clears the folder only of a named transaction.
                    self._begin()
        if (parent := key.rpartition("/")[0]) in self._checked:
            return
        staying = (each for each in ancestors(key) if not is_covered(each, self._removed))
        nearest = next(each for each in staying if os.path.lexists(self.path(each)))
        check_inside(self.root, f"{nearest}/_" if nearest else "_")
        _require_writable(os.path.join(self.path(nearest), ""))
        if os.stat(self.path(nearest)).st_dev != os.stat(self.root).st_dev:
            raise OSError(errno.EXDEV, "its folder is on another file system than the store")
        self._checked.add(parent)

    def _begin(self) -> None:
        if os.path.lexists(f"{self.root}/{RECORD}"):
            raise locks.busy(self.location)  # Missing locks have let another writer in.
        clear_work(self.root, durable=self._durable)
        disk.make_folder(f"{self.root}/{WORK}")
        transaction = os.urandom(8).hex()
        self._draft = disk.create(draft_path(self.root, transaction))
        self._transaction = transaction

    def _record(self) -> CommitRecord:
        self._check_work()
        outermost = [
            k for k in self._removed if not is_covered(k.rpartition("/")[0], self._removed)
        ]
        puts, kept = [], {key for key in self._relied_on() if not is_covered(key, self._removed)}
        for key in sorted(self._staged, key=self._format.writing_order):
            staged = status(self._staged_path(self._staged[key]))
            if staged is None or staged.st_size != self._nbytes[key]:
                raise self._disturbed()
            old = None if is_covered(key, self._removed) else status(self.path(key))
            if old is not None and os.path.isdir(self.path(key)):
                raise OSError(errno.ENOTEMPTY, f"a folder stands where {key!r} belongs")
            old_mtime_ns = None if old is None else old.st_mtime_ns
            puts.append(
                Put(key, self._staged[key], staged.st_size, staged.st_mtime_ns, old_mtime_ns)
            )
        removals = sorted(key for key in outermost if os.path.lexists(self.path(key)))
        for key in removals:
            if os.path.isdir(self.path(key)):
                self._format.check_deletable(self._committed, key)  # A file may have come since.
        replaced = (put.key for put in puts if put.old_mtime_ns is not None)
        found = {key: fingerprint(self.path(key)) for key in sorted({*removals, *replaced, *kept})}
        switched = self._switched(puts, self.switches) if self.switches else ()
        return CommitRecord(self.root, self._transaction, removals, puts, found, switched=switched)

    def _switched(self, puts: list[Put], wanted: Callable[[str], bool]) -> tuple[int, ...]:
        numbers = tuple(
            put.number for put in puts if wanted(put.key) and not os.path.islink(self.path(put.key))
        )
        return numbers if len(numbers) > 1 else ()

    def _reset(self) -> None:
        draft, self._draft = self._draft, -1
        self._transaction, self._staged, self._removed = "", {}, set()
        self._checked, self._nbytes, self._unfinished = set(), {}, False
        if draft >= 0:
            os.close(draft)

    @contextmanager
    def _changing(self, verb: str) -> Iterator[None]:
        if not self._owner.is_current:
            raise ClosedError(f"{self.location!r} is being written by the process that opened it.")
        try:
            self._check_place()
            with self._guard:
                if self._unfinished:
                    recover_folder(self.root)
                    self._note_commit()
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._transaction:
                self._check_place()
                self._check_work()
            raise file_error(error, f"{verb} {self.location!r}") from None


def _require_writable(folder: str) -> None:
    os.stat(folder)
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
