"""The record of a commit to a folder, and carrying it out. docs/zarr.md gives the layout.

Every step is a rename whose outcome shows on disk, so a record can be carried out any number
of times. Functions raise plain OSError for what the file system refuses.
"""

import json
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

from chunkwright.errors import CorruptError, FormatError, UnsupportedError
from chunkwright.stores import disk
from chunkwright.stores.folder import make_parents
from chunkwright.stores.keys import WORK, ancestors, is_key

VERSION = 1
RECORD = f"{WORK}/commit.json"

_TICK_SECONDS = 3.0
"""The coarsest file systems count time in steps of two seconds."""


class Put(NamedTuple):
    key: str
    number: int
    """Of the staged file."""
    nbytes: int
    mtime_ns: int
    """Of the staged file. If it is another, the store was copied, and no time means anything."""
    old_mtime_ns: int | None
    """Of the file that it replaces, if any."""


@dataclass(frozen=True, slots=True)
class Record:
    root: str
    transaction: str
    removals: list[str]
    """Files and folders that exist, none inside another. They go before any put."""
    puts: list[Put]

    @classmethod
    def load(cls, root: str) -> Self | None:
        path = f"{root}/{RECORD}"
        if not has_work(root):
            return None
        try:
            with open(path, "rb") as file:
                fields = json.load(file)
            if fields["version"] != VERSION:
                raise FormatError(
                    f"{path!r} records an unfinished commit in version {fields['version']!r:.20} "
                    f"of its layout, and this release knows version {VERSION}. Upgrade Chunkwright."
                )
            puts = [Put(*entry) for entry in fields["put"]]
            record = cls(root, fields["transaction"], list(fields["remove"]), puts)
            record._validate()
        except FileNotFoundError:
            return None
        except FormatError:
            raise
        except (ValueError, TypeError, LookupError, RecursionError):
            raise cls._stuck(root, "its record is damaged") from None
        return record

    def draft(self, *, durable: bool) -> None:
        """Write the record under a name that means nothing yet."""
        fields = {"transaction": self.transaction, "remove": self.removals, "put": self.puts}
        text = json.dumps({"version": VERSION, **fields})
        disk.write_file(self._work_path("record"), text.encode())
        if durable:
            disk.sync_tree(f"{self.root}/{WORK}")
            disk.sync_folder(self.root)

    def commit(self) -> None:
        disk.rename(self._work_path("record"), f"{self.root}/{RECORD}")

    def check(self) -> None:
        """Raise unless the folder is as this commit, cut short anywhere, would have left it."""
        pending = set()
        for number, key in enumerate(self.removals):
            if not os.path.lexists(self._work_path(f"old-{number}")):
                check_inside(self.root, key)
                pending.add(key)
                if not os.path.lexists(f"{self.root}/{key}"):
                    raise self._stuck(self.root, f"another program has deleted {key!r} since")
        for put in self.puts:
            present = None
            if not is_covered(put.key, pending):
                check_inside(self.root, put.key)
                present = status(f"{self.root}/{put.key}")
            staged = status(self._work_path(put.number))
            if (found := staged or present) is None or found.st_size != put.nbytes:
                raise self._stuck(self.root, f"the new value of {put.key!r} is gone")
            untouched = staged is not None and staged.st_mtime_ns == put.mtime_ns
            if untouched and present is not None and present.st_mtime_ns != put.old_mtime_ns:
                raise self._stuck(self.root, f"another program has written {put.key!r} since")

    def apply(self, *, durable: bool) -> None:
        work = f"{self.root}/{WORK}"
        if durable:
            disk.sync_folder(work)
        _alert_readers(self.root)
        for number, key in enumerate(self.removals):
            if not os.path.lexists(old := self._work_path(f"old-{number}")):
                disk.rename(f"{self.root}/{key}", old)
        waiting = [put for put in self.puts if os.path.lexists(self._work_path(put.number))]
        one_for_each_folder = {put.key.rpartition("/")[0]: put.key for put in waiting}.values()
        made = [key for key in one_for_each_folder if make_parents(self.root, key)]
        if durable and (made or self.removals):
            self._sync_folders(made + self.removals)
        for put in waiting:
            disk.rename(self._work_path(put.number), f"{self.root}/{put.key}")
        if durable:
            self._sync_folders([put.key for put in self.puts])
        disk.remove(f"{self.root}/{RECORD}")

    def _work_path(self, name: object) -> str:
        return staged_path(self.root, self.transaction, name)

    def _sync_folders(self, keys: list[str]) -> None:
        for folder in sorted({WORK} | {folder for key in keys for folder in ancestors(key)}):
            disk.sync_folder(f"{self.root}/{folder}".rstrip("/"))

    def _validate(self) -> None:
        keys = [*self.removals, *(put.key for put in self.puts)]
        if not (
            re.fullmatch("[0-9a-f]+", self.transaction)
            and all(is_key(key) and not is_covered(key, {WORK}) for key in keys)
            and all(type(put.number) is int for put in self.puts)
        ):
            raise ValueError("a name that no commit of ours would have")

    @staticmethod
    def _stuck(root: str, cause: str) -> CorruptError:
        return CorruptError(
            f"cannot finish the interrupted commit in {root!r}: {cause}. Restore the store from a "
            f"copy, or delete its folder {WORK!r} to keep it as it is, with part of that commit."
        )


def staged_path(root: str, transaction: str, name: object) -> str:
    """Names differ between transactions, so that a slow reader never gets a later one's file."""
    return f"{root}/{WORK}/{transaction}-{name}"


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
    """`root` has no links in it."""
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


def _alert_readers(root: str) -> None:
    """Readers watch the folder's time, so it must move after the record and before any key."""
    seen, deadline = os.stat(root).st_mtime_ns, time.monotonic() + _TICK_SECONDS
    os.utime(root)
    while os.stat(root).st_mtime_ns == seen and time.monotonic() < deadline:
        time.sleep(0.0005)
        os.utime(root)
