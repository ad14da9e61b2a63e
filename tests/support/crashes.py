"""A disk that can fail at any operation, and says what a kill or a power cut would leave on it.

It looks at the real folder after each operation of `stores.disk`, so it needs to understand
none but the syncs, and a change that went round that module simply counts as never synced.
"""

import os
import shutil
import stat
import threading
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from chunkwright.system import disk

SECTOR = 512
CHANGES = [
    *("create", "write", "write_at_once", "truncate", "make_folder", "remove", "link", "symlink"),
    *("rename", "rename_new", "exchange"),
]
SYNCS = ["sync", "sync_folder", "sync_tree"]


class Killed(BaseException):
    """The process is gone: nothing that it still tries has any effect."""


class Moment(NamedTuple):
    """The disk between two operations. Files and folders go by inode number."""

    operation: str
    note: object
    root: int
    versions: dict
    """For each file, what it has held since its last sync. A symbolic link holds a str."""
    names: dict
    """(folder, name) -> inode, as far as that is safe."""
    renames: tuple
    """Later changes to names, each of which a power cut keeps or loses as a whole."""

    def after_kill(self, folder):
        names = dict(self.names)
        for change in self.renames:
            names |= change
        return self._build(folder, names, lambda versions: versions[-1])

    def after_power_cut(self, folder, random):
        names, lost, share = dict(self.names), set(), random.choice([0.1, 0.5, 0.9])
        for change in self.renames:
            if lost & change.keys() or random.random() > share:
                lost |= change.keys()
            else:
                names |= change
        return self._build(folder, names, lambda versions: _torn(versions, random))

    def _build(self, folder, names, content):
        shutil.rmtree(folder, ignore_errors=True)
        pending = [(folder, self.root)]
        for path, inode in pending:
            if inode in self.versions:
                held = content(self.versions[inode])
                (path.symlink_to if isinstance(held, str) else path.write_bytes)(held)
                continue
            path.mkdir()
            pending += [(path / name, to) for (at, name), to in names.items() if at == inode and to]
        return folder


def _torn(versions, random):
    share = random.choice([0, 0.5, 0.9, 1])

    def pick():
        return versions[-1] if random.random() < share else random.choice(versions)

    if len(versions) == 1 or random.random() < 0.15:
        return versions[0]
    nbytes = len(pick())
    sectors = (pick()[at : at + SECTOR].ljust(SECTOR, b"\0") for at in range(0, nbytes, SECTOR))
    return b"".join(sectors)[:nbytes]


class Disk:
    """While entered, no sync really waits. Without a folder, it keeps no moments."""

    def __init__(self, folder=None, *, skip_sync=None):
        self.moments = []
        self.note = None
        """Kept with each moment: what the test had been told by then."""
        self.count = 0
        self._folder = folder
        self._skip_sync = skip_sync
        self._fault = None
        self._lock = threading.RLock()
        self._pinned, self._versions, self._seen, self._renames = {}, {}, {}, []
        if folder:
            self._look()
            self._versions = {inode: each[-1:] for inode, each in self._versions.items()}
            self._names, self._renames = dict(self._seen), []

    def __enter__(self):
        fakes = {name: self._wrap(name, getattr(disk, name)) for name in CHANGES + SYNCS}
        self._patch = mock.patch.multiple(disk, **fakes)
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()
        for descriptor in self._pinned.values():
            os.close(descriptor)

    @contextmanager
    def failing(self, after, fault, *, once=False):
        """Let `after` operations pass, and call `fault(name)` before each of the rest."""
        self._fault, self._once, self._struck = (self.count + after, fault), once, []
        try:
            yield self._struck
        finally:
            self._fault = None

    def mark(self, note):
        self.note = note
        self._keep("mark")

    def _wrap(self, name, real):
        def operation(*arguments, **options):
            with self._lock:
                self.count += 1
                if self._fault and self.count > self._fault[0]:
                    fault = self._fault[1]
                    self._struck.append(name)
                    self._fault = None if self._once else self._fault
                    fault(name)
                try:
                    if name in CHANGES:
                        return real(*arguments, **options)
                    return self._sync(name, *arguments)
                finally:
                    self._keep(name)

        return operation

    def _keep(self, operation):
        if self._folder:
            self._look()
            state = dict(self._versions), dict(self._names), tuple(self._renames)
            moment = Moment(operation, self.note, os.stat(self._folder).st_ino, *state)
            if not self.moments or self.moments[-1][1:] != moment[1:]:
                self.moments.append(moment)

    def _sync(self, name, target):
        if not self._folder or (self._skip_sync and self._skip_sync(name, target)):
            return
        self._look()
        inodes = {os.stat(target).st_ino}
        if name == "sync_tree":
            for folder, folders, files in os.walk(target):
                inodes |= {os.stat(f"{folder}/{each}").st_ino for each in folders + files}
        for inode in inodes & self._versions.keys():
            self._versions[inode] = self._versions[inode][-1:]
        # A name is safe once its own folder is synced, and with it all earlier uses of that name.
        needed, safe, unsafe = set(), [], []
        for change in reversed(self._renames):
            places = [place for place, to in change.items() if to] or change
            if needed & change.keys() or any(folder in inodes for folder, _ in places):
                needed |= change.keys()
                safe.insert(0, change)
            else:
                unsafe.insert(0, change)
        for change in safe:
            self._names |= change
        self._renames = unsafe

    def _look(self):
        now, pending = {}, [self._folder]
        for folder in pending:
            parent = os.stat(folder).st_ino
            for entry in os.scandir(folder):
                now[parent, entry.name] = inode = entry.inode()
                if inode not in self._pinned:  # So that its number is not used again.
                    flags = os.O_PATH | os.O_NOFOLLOW if entry.is_symlink() else os.O_RDONLY
                    self._pinned[inode] = os.open(entry.path, flags)
                if entry.is_symlink():
                    self._versions[inode] = (os.readlink(entry.path),)
                    continue
                status = os.fstat(self._pinned[inode])
                if stat.S_ISDIR(status.st_mode):
                    pending.append(entry.path)
                    continue
                content = os.pread(self._pinned[inode], status.st_size, 0)
                versions = self._versions.setdefault(inode, (b"",))
                if content != versions[-1]:
                    self._versions[inode] = (*versions, content)
        places = now.keys() | self._seen.keys()
        change = {at: now.get(at) for at in places if now.get(at) != self._seen.get(at)}
        if change:
            self._renames.append(change)
        self._seen = now


def die(operation):
    raise Killed(operation)
