"""The record of a commit to a folder, and carrying it out. docs/formats.md gives the layout.

Every step is a rename whose outcome shows on disk, so a record can be carried out any number
of times. Functions raise plain OSError for what the file system refuses.
"""

import json
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self
from zlib import crc32

from chunkwright.commit.folder.switch import SHARED_LINK, Switch
from chunkwright.errors import CorruptError, FormatError, UnsupportedError
from chunkwright.storage.folder import make_parents
from chunkwright.storage.keys import WORK, ancestors, is_key
from chunkwright.system import disk

VERSION = 3
RECORD = f"{WORK}/commit.json"

_SAMPLE_NBYTES = 4096
_SAMPLED_FILES = 1024


class Fingerprint(NamedTuple):
    """Of a file, or of a folder with all that it holds."""

    content: int
    """A checksum of names, sizes, and both ends of the first files. A copy has the same."""
    times: int
    """A checksum of the modification times."""


class Put(NamedTuple):
    key: str
    number: int
    """Of the staged file."""
    nbytes: int
    mtime_ns: int
    """Of the staged file. If it is another, the store was copied, and no time means anything."""
    old_mtime_ns: int | None
    """Of the file that it replaces, if any."""


@dataclass(frozen=True)
class CommitRecord:
    root: str
    transaction: str
    removals: list[str]
    """Files and folders that exist, none inside another. They go before any put."""
    puts: list[Put]
    found: dict[str, Fingerprint | None] | None
    """What the commit removes, replaces or relies on, as it was. None in version 1."""
    dated: bool = True
    """False if the store was copied without its times, or there is no telling."""
    switched: tuple[int, ...] = ()
    """The numbers of the puts that stock readers are to see change at once. Since version 3."""

    @classmethod
    def load(cls, root: str) -> Self | None:
        path = f"{root}/{RECORD}"
        if not has_work(root):
            return None
        try:
            with open(path, "rb") as file:
                fields, mtime_ns = json.load(file), os.fstat(file.fileno()).st_mtime_ns
            if fields["version"] not in (1, 2, VERSION):
                raise FormatError(
                    f"{path!r} records an unfinished commit in version {fields['version']!r:.20} "
                    f"of its layout, and this release knows up to {VERSION}. Upgrade Chunkwright."
                )
            puts = [Put(*entry) for entry in fields["put"]]
            found = None
            if fields["version"] > 1:
                listed = dict(fields["found"]).items()
                found = {key: None if each is None else Fingerprint(*each) for key, each in listed}
            dated = fields.get("mtime_ns") == mtime_ns
            removals, switched = list(fields["remove"]), tuple(fields.get("switch", ()))
            record = cls(root, fields["transaction"], removals, puts, found, dated, switched)
            record._validate()
        except FileNotFoundError:
            return None
        except FormatError:
            raise
        except (ValueError, TypeError, LookupError, RecursionError):
            raise cls._stuck(root, "its record is damaged") from None
        return record

    def draft(self, descriptor: int, *, durable: bool) -> None:
        """Write the record to the empty file at `draft_path`, a name that means nothing yet."""
        # No copy is given a time in the past, unless all files keep theirs.
        mtime_ns = os.fstat(descriptor).st_mtime_ns - 2 * 10**9
        fields = {"transaction": self.transaction, "remove": self.removals, "put": self.puts}
        version = {"version": VERSION, "switch": self.switched} if self.switched else {"version": 2}
        text = json.dumps({**version, **fields, "found": self.found, "mtime_ns": mtime_ns})
        disk.write(descriptor, 0, text.encode())
        os.utime(descriptor, ns=(mtime_ns, mtime_ns))
        if durable:
            disk.sync_tree(f"{self.root}/{WORK}")
            disk.sync_folder(self.root)

    def commit(self) -> None:
        disk.rename(draft_path(self.root, self.transaction), f"{self.root}/{RECORD}")

    def check(self) -> None:
        """Raise unless the folder is as this commit, cut short anywhere, would have left it."""
        pending = set()
        refilled = {each for put in self.puts for each in (put.key, *ancestors(put.key))}
        for number, key in enumerate(self.removals):
            if not os.path.lexists(self._work_path(f"old-{number}")):
                check_inside(self.root, key)
                pending.add(key)
                self._check_removal(key)
            elif key not in refilled and os.path.lexists(f"{self.root}/{key}"):
                raise self._changed(key)
        for put in self.puts:
            self._check_put(put, hidden=is_covered(put.key, pending))
        for key in {*(self.found or ())} - {*self.removals, *(put.key for put in self.puts)}:
            self._check_found(key)

    def apply(self, *, durable: bool, check_root: Callable[[], None] = lambda: None) -> None:
        """Carry the commit out. `check_root` raises if another folder has taken the name."""
        if durable:
            disk.sync_folder(f"{self.root}/{WORK}")
        check_root()
        # Readers watch the folder's time. It moves after the record, and before any key.
        disk.advance_mtime(self.root, os.stat(self.root).st_mtime_ns)
        for number, key in enumerate(self.removals):
            if not os.path.lexists(old := self._work_path(f"old-{number}")):
                check_root()
                disk.rename(f"{self.root}/{key}", old)
        waiting = [put for put in self.puts if os.path.lexists(self._work_path(put.number))]
        one_for_each_folder = {put.key.rpartition("/")[0]: put.key for put in waiting}.values()
        made = [key for key in one_for_each_folder if make_parents(self.root, key)]
        if durable and (made or self.removals):
            self._sync_folders(made + self.removals)
        first_switched = next(iter(self._switch.paths), None)
        for put in waiting:
            if put.number == first_switched:
                with suppress(OSError):  # Not every file system has links.
                    self._switch.throw(durable=durable)
            disk.rename(self._work_path(put.number), f"{self.root}/{put.key}")
        if durable:
            self._sync_folders([put.key for put in self.puts])
        check_root()
        disk.remove(f"{self.root}/{RECORD}")

    @cached_property
    def _switch(self) -> Switch:
        numbers = set(self.switched)
        paths = {put.number: f"{self.root}/{put.key}" for put in self.puts if put.number in numbers}
        new = {put.number for put in self.puts if put.old_mtime_ns is None}
        return Switch(self._work_path(""), paths, new)

    def _check_removal(self, key: str) -> None:
        if not os.path.lexists(path := f"{self.root}/{key}"):
            raise self._stuck(self.root, f"another program has deleted {key!r} since")
        if next(_files(path), None) is None:
            return  # Empty folders hold nothing to lose.
        if self.found is not None:
            self._check_found(key)
        elif any(self._is_dated_by(put) for put in self.puts):
            recorded_ns = os.stat(f"{self.root}/{RECORD}").st_mtime_ns
            if any(found.st_mtime_ns > recorded_ns for _, found in _files(path)):
                raise self._changed(key)

    def _check_put(self, put: Put, *, hidden: bool) -> None:
        """`hidden` if what has the key now is yet to be removed."""
        present = None
        if not hidden:
            check_inside(self.root, put.key)
            present = status(f"{self.root}/{put.key}")
        staged = status(self._work_path(put.number))
        if (new := staged or present) is None or new.st_size != put.nbytes:
            raise self._stuck(self.root, f"the new value of {put.key!r} is gone")
        if staged is None:
            if self.dated and new.st_mtime_ns != put.mtime_ns:
                raise self._changed(put.key)
        elif self.found is None:
            if self._is_dated_by(put) and (present and present.st_mtime_ns) != put.old_mtime_ns:
                raise self._changed(put.key)
        elif put.old_mtime_ns is not None:
            self._check_found(put.key, self._switch.replaced(put.number))
        elif present is not None and not self._switch.replaced(put.number):
            raise self._changed(put.key)

    def _check_found(self, key: str, moved_to: str | None = None) -> None:
        then, now = (self.found or {}).get(key), fingerprint(moved_to or f"{self.root}/{key}")
        if now != then and (self.dated or not (now and then) or now.content != then.content):
            raise self._changed(key)

    def _is_dated_by(self, put: Put) -> bool:
        staged = status(self._work_path(put.number))
        return staged is not None and staged.st_mtime_ns == put.mtime_ns

    def _changed(self, key: str) -> CorruptError:
        return self._stuck(self.root, f"another program has written {key!r} since")

    def _work_path(self, name: object) -> str:
        return staged_path(self.root, self.transaction, name)

    def _sync_folders(self, keys: list[str]) -> None:
        for folder in sorted({WORK} | {folder for key in keys for folder in ancestors(key)}):
            disk.sync_folder(f"{self.root}/{folder}".rstrip("/"))

    def _validate(self) -> None:
        keys = [*self.removals, *(put.key for put in self.puts), *(self.found or ())]
        if not (
            re.fullmatch("[0-9a-f]+", self.transaction)
            and all(is_key(key) and not is_covered(key, {WORK}) for key in keys)
            and all(type(put.number) is int for put in self.puts)
        ):
            raise ValueError("a name that no commit of ours would have")

    @staticmethod
    def _stuck(root: str, cause: str) -> CorruptError:
        linked = has_work(root) and any(
            name.endswith(SHARED_LINK) for name in os.listdir(f"{root}/{WORK}")
        )
        caution = " Links lead into that folder, so do that in a copy made with `cp -rL`."
        return CorruptError(
            f"cannot finish the interrupted commit in {root!r}: {cause}. Restore the store from a "
            f"copy, or delete its folder {WORK!r} to keep it as it is, with part of that commit."
            + caution
            * linked
        )


def staged_path(root: str, transaction: str, name: object) -> str:
    """Names differ between transactions, so that a slow reader never gets a later one's file."""
    return f"{root}/{WORK}/{transaction}-{name}"


def draft_path(root: str, transaction: str) -> str:
    """The record to be. Its writer has it open throughout, which shows that the writer lives."""
    return staged_path(root, transaction, "record")


def record_paths(root: str) -> list[str]:
    """The record and the drafts of one. The record comes last, since a draft may become it."""
    drafts = [name for name in os.listdir(f"{root}/{WORK}") if name.endswith("-record")]
    return [*(f"{root}/{WORK}/{name}" for name in drafts), f"{root}/{RECORD}"]


def fingerprint(path: str) -> Fingerprint | None:
    """Sum up a file or a folder. None if no file is there."""
    content = times = count = 0
    for count, (each, found) in enumerate(_files(path), 1):
        content = crc32(os.fsencode(f"{each[len(path) :]}\0{found.st_size}\0"), content)
        if stat.S_ISREG(found.st_mode):
            times = crc32(b"%d\0" % found.st_mtime_ns, times)
            if count <= _SAMPLED_FILES:
                content = crc32(_sample(each, found.st_size), content)
    return Fingerprint(content, times) if count else None


def _files(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders, level by level and by name, so that metadata comes early."""
    paths = deque([path])
    while paths:
        if found := status(path := paths.popleft()):
            if stat.S_ISDIR(found.st_mode):
                paths += (f"{path}/{name}" for name in sorted(os.listdir(path)))
            else:
                yield path, found


def _sample(path: str, nbytes: int) -> bytes:
    with disk.opened(path) as descriptor:
        if nbytes <= 2 * _SAMPLE_NBYTES:
            return disk.pread(descriptor, nbytes, 0)
        ends = 0, nbytes - _SAMPLE_NBYTES
        return b"".join(disk.pread(descriptor, _SAMPLE_NBYTES, offset) for offset in ends)


def has_work(root: str) -> bool:
    work = f"{root}/{WORK}"
    return os.path.isdir(work) and not os.path.islink(work)


def clear_work(root: str, *, durable: bool) -> None:
    """Remove the work folder, which must hold no record."""
    if durable and has_work(root):
        # A record that came back after a power cut would remove its keys a second time.
        disk.sync_folder(f"{root}/{WORK}")
    disk.remove(f"{root}/{WORK}")


def is_covered(key: str, removals: Collection[str]) -> bool:
    return bool(removals) and any(each in removals for each in (key, *ancestors(key)))


def check_inside(root: str, key: str) -> None:
    """Raise if a link leads `key` out of `root`, a real path."""
    if not any(os.path.islink(f"{root}/{each}") for each in ancestors(key) if each):
        return
    folder = os.path.realpath(os.path.dirname(f"{root}/{key}"))
    if not f"{folder}/".startswith(f"{root}/"):
        raise UnsupportedError(
            f"cannot change {key!r} in {root!r}: a link leads from there to {folder!r}, outside "
            "the store. Open that folder itself to change it."
        )


def status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
