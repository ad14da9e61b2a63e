"""What a folder could hold if the process, or the power, failed at each change made to it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from chunkwright.system import disk

CHANGES = ("create", "write", "make_folder", "rename", "rename_new", "exchange", "remove")
SYNCS = ("sync_file", "sync_folder")


@contextmanager
def before_each_step(action):
    """Call `action(name, arguments)` before every write, rename and sync."""

    def wrap(name, real):
        def wrapped(*arguments, **options):
            action(name, arguments)
            return real(*arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in (*CHANGES, *SYNCS, "write_file"):
            patch.setattr(disk, name, wrap(name, getattr(disk, name)))
        yield


class Inode:
    def __init__(self, is_folder):
        self.is_folder = is_folder
        self.content = self.synced = b""


class Drive:
    """Watches a folder, and keeps apart what has been synced from what has not.

    Bytes last once their file is synced, and a change of names once each folder in it is. Until
    then either may be lost, in any order, though a rename happens whole or not at all.
    """

    def __init__(self, top):
        self.top, self.root = Path(top), Inode(True)
        self._inodes, self._pins, self._names = {}, [], {}
        self._log = []
        """Changes of names: what goes, what comes, and the folders that are yet to be synced."""
        self._about_to_sync = None
        self.observe()
        for _, _, unsynced in self._log:
            unsynced.clear()
        for inode in self._inodes.values():
            inode.synced = inode.content

    def close(self):
        for descriptor in self._pins:
            os.close(descriptor)

    def observe(self, name=None, arguments=()):
        """Take in the step that has ended, and note the one that is to come."""
        if (synced := self._about_to_sync) is not None:
            synced.synced = synced.content
            for _, _, unsynced in self._log:
                unsynced.discard(synced)
        names = dict(self._scan(self.top, self.root))
        changed = {p for p in {*names, *self._names} if names.get(p) is not self._names.get(p)}
        gone = {place: self._names[place] for place in changed if place in self._names}
        come = {place: names[place] for place in changed if place in names}
        # A removal of many files is not one step.
        for goes in [gone] if come else [{place: inode} for place, inode in gone.items()]:
            self._log.append((goes, come, {folder for folder, _ in (*goes, *come)}))
        for inode in set(gone.values()) - set(names.values()):
            for _, came, unsynced in self._log:
                if came:  # What was moved out of a folder does not wait for it once it is gone.
                    unsynced.discard(inode)
        self._names = names
        self._about_to_sync = self._inode(Path(arguments[0])) if name in SYNCS else None

    def after_kill(self, target):
        shutil.copytree(self.top, target)

    def after_power_cut(self, target, random):
        names, luck = {}, random.choice([0.1, 0.5, 0.9])
        for gone, come, unsynced in self._log:
            moved = {place: inode for place, inode in gone.items() if inode in come.values()}
            possible = all(names.get(place) is inode for place, inode in (moved or gone).items())
            if possible and (not unsynced or random.random() < luck):
                names = {place: inode for place, inode in names.items() if place not in gone} | come
        self._build(Path(target), self.root, names, random)

    def _inode(self, path):
        if path == self.top:
            return self.root
        number = path.stat().st_ino
        if number not in self._inodes:
            self._inodes[number] = Inode(path.is_dir())
            self._pins.append(os.open(path, os.O_RDONLY))  # Or the number could be used again.
        return self._inodes[number]

    def _scan(self, path, folder):
        for child in path.iterdir():
            inode = self._inode(child)
            yield (folder, child.name), inode
            if inode.is_folder:
                yield from self._scan(child, inode)
            else:
                inode.content = child.read_bytes()

    def _build(self, path, inode, names, random):
        if not inode.is_folder:
            content = inode.content
            torn = [inode.synced, content[: len(content) // 2], bytes(len(content)), content]
            path.write_bytes(content if inode.synced == content else random.choice(torn))
            return
        path.mkdir()
        for (folder, name), child in names.items():
            if folder is inode:
                self._build(path / name, child, names, random)
