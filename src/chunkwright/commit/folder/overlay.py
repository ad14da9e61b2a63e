"""A folder as it will be once staged changes are carried out."""

import os
from collections.abc import Hashable, Iterator
from typing import Any

from chunkwright.commit.folder.record import CommitRecord, is_covered, staged_path, status
from chunkwright.errors import CorruptError
from chunkwright.model.messages import file_error
from chunkwright.storage.folder import Folder
from chunkwright.storage.keys import under


class OverlaidFolder(Folder):
    """It reads the same before, during and after the renames that carry the changes out."""

    def __init__(self, root: str, location: str) -> None:
        super().__init__(root, location)
        self._transaction = ""
        self._staged: dict[str, int] = {}
        self._removed: set[str] = set()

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
        try:
            record = _checked_record(root)
        except OSError as error:
            raise file_error(error, f"read the commit record of {location!r}") from None
        if record is not None:
            self._transaction, self._removed = record.transaction, set(record.removals)
            self._staged = {put.key: put.number for put in record.puts}

    def __reduce__(self) -> tuple[Any, ...]:
        return CommittedFolder, (self.root, self.location)


def _checked_record(root: str) -> CommitRecord | None:
    """The record, if it fits the folder. A live writer's may seem not to, as its files move."""
    last = None
    while (record := CommitRecord.load(root)) is not None:
        try:
            record.check()
            break
        except (CorruptError, FileNotFoundError) as error:
            # Each file moves once, so only a real misfit shows twice while the record stands.
            seen = record.transaction, str(error)
            if seen == last and CommitRecord.load(root) == record:
                raise
            last = seen
    return record


def folder_generation(root: str) -> Hashable:
    """It changes before a commit touches any key, and when the folder is replaced."""
    try:
        found = os.stat(root)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
