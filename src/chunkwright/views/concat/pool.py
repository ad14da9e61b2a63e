"""The few files of a join that are open at any one time."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.formats.convert.cf_tree import cf_view
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.formats.netcdf.tree import NetcdfTree
from chunkwright.formats.opening import open_tree
from chunkwright.model.backing import Backing
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.system import process

_MOST_IDLE = 16
"""An open HDF5 file holds a descriptor or two and about a megabyte of caches."""


def open_member(location: str) -> Tree:
    return cf_view(open_tree(location))


@dataclass(slots=True)
class OpenFile:
    tree: Tree
    users: int = 0
    _accesses: dict[str, Access] = field(default_factory=dict)

    def access(self, path: str, shape: Shape) -> Access:
        """`shape` is the one that the array had when the file was surveyed."""
        if (access := self._accesses.get(path)) is None:
            access = open_access(self._backing(path, shape))
            # Arrays are copied one after another, so only the last is worth its chunk index.
            self._accesses = {path: access}
        return access

    def _backing(self, path: str, shape: Shape) -> Backing:
        if isinstance(self.tree, NetcdfTree):
            # netCDF would open every variable of the file, to learn if this one needs padding.
            stored = Hdf5Tree.backing(self.tree, path)
            if stored.layout.shape == shape and not stored.layout.dtype.hasobject:
                return stored
        return self.tree.backing(path)


class FilePool:
    """Any thread may borrow. A copy made by pickling or by a fork starts with nothing open."""

    def __init__(self) -> None:
        self._start()

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePool, ()

    @contextmanager
    def borrow(self, location: str) -> Iterator[OpenFile]:
        if not self._owner.is_current:
            self._start()
        with self._lock:
            if (file := self._files.get(location)) is None:
                file = self._files[location] = OpenFile(open_member(location))
            self._files.move_to_end(location)
            file.users += 1
        try:
            yield file
        finally:
            with self._lock:
                file.users -= 1
                self._close_idle(keep=_MOST_IDLE)

    def close(self) -> None:
        if self._owner.is_current:
            with self._lock:
                self._close_idle(keep=0)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._files: OrderedDict[str, OpenFile] = OrderedDict()
        self._owner = process.Owner()

    def _close_idle(self, *, keep: int) -> None:
        idle = [location for location, file in self._files.items() if not file.users]
        for location in idle[: max(len(idle) - keep, 0)]:
            self._files.pop(location).tree.close()
