"""Change several files of a folder in one rename, for readers that know nothing of commits.

Each file first becomes a symbolic link that leads, through one shared link, to its old content.
For a new file that link leads nowhere yet. Turning the shared link shows all the new contents. The
commit's own renames then replace the links.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from chunkwright.system import disk

SHARED_LINK = "shown"


class Switch(NamedTuple):
    prefix: str
    """What the paths of the transaction's files start with."""
    paths: Mapping[int, str]
    """The files that are written, by the number of their staged file, with metadata last."""
    new: Collection[int]
    """Those that replace none."""

    def throw(self, *, durable: bool) -> None:
        """Show the staged files. It can be run again after a kill at any step."""
        shared = self.prefix + SHARED_LINK
        before, after = (f"{self.prefix}{side}" for side in ("before", "after"))
        if os.path.realpath(shared) == after:
            return
        for folder in (before, after):
            with suppress(FileExistsError):
                disk.make_folder(folder)
        for number, path in self.paths.items():
            sides = [(f"{self.prefix}{number}", after), (path, before)]
            for source, folder in sides[: 1 if number in self.new else 2]:
                with suppress(FileExistsError):
                    disk.link(source, f"{folder}/{number}")
        self._point(shared, before)
        for folder in (before, after, os.path.dirname(shared)) if durable else ():
            disk.sync_folder(folder)
        # A chunk whose link broke would read as fill. So metadata is a link first, and is one last.
        for number, path in reversed([*self.paths.items()]):
            self._point(path, f"{shared}/{number}")
        self._point(shared, after)

    def replaced(self, number: int) -> str | None:
        """Where any old content of a file is kept, if a link of ours has taken its place."""
        with suppress(KeyError, OSError):
            path = self.paths[number]
            if os.readlink(path) == _relative(path, f"{self.prefix}{SHARED_LINK}/{number}"):
                return f"{self.prefix}before/{number}"
        return None

    def _point(self, path: str, target: str) -> None:
        disk.remove(draft := f"{self.prefix}link")
        disk.symlink(_relative(path, target), draft)
        disk.rename(draft, path)


def _relative(link: str, target: str) -> str:
    """So that the links survive a move or a copy of the store."""
    return os.path.relpath(target, os.path.realpath(os.path.dirname(link)))
