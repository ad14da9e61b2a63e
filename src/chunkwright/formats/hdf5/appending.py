"""Appends to HDF5 arrays that stay open from one commit to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

import numpy as np
from h5py import h5a, h5ds, h5o, h5s, h5t

from chunkwright.formats.hdf5.editing import Hdf5Editor
from chunkwright.formats.hdf5.file.writing import WritingFile
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.shrinking import attachments
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.model.appending import AppendOperations
from chunkwright.model.tree import Tree, split
from chunkwright.model.types import Shape, Values

_memory_space = lru_cache(maxsize=32)(h5s.create_simple)
"""The columns of a commit mostly share their shape."""


class Hdf5AppendOperations(AppendOperations):
    """Appends in place. Other programs may read on through a commit, unless `mark_non_append`."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self._tree = cast(Hdf5Tree, tree)
        self._file = cast(WritingFile, self._tree.file)
        self._h5 = self._file.h5
        self._arrays: dict[str, tuple[Any, h5t.TypeID]] = {}
        self._counters: dict[tuple[str, str], h5a.AttrID] = {}

    def in_place(self, path: str) -> bool:
        with self._file.guard():
            return not self._array(path)[0].get_create_plist().get_nfilters()

    def extend(self, path: str, start: int, values: Values) -> None:
        shape = values.shape
        with self._file.guard(), translated("write", self._tree.label(path)):
            dataset, memory_type = self._array(path)
            dataset.set_extent((start + shape[0], *shape[1:]))
            if values.size:
                stored = dataset.get_space()
                stored.select_hyperslab((start,) + (0,) * (len(shape) - 1), shape)
                dataset.write(
                    _memory_space(shape), stored, np.ascontiguousarray(values), memory_type
                )

    def resize(self, path: str, shape: Shape) -> None:
        with self._file.guard(), translated("resize", self._tree.label(path)):
            self._array(path)[0].set_extent(shape)

    def count(self, path: str, name: str, value: int) -> None:
        # h5py would make a new attribute and rename it, which is more than an append.
        with self._file.guard(), translated("set an attribute of", self._tree.label(path)):
            if (path, name) not in self._counters:
                self._counters[path, name] = h5a.open(self._tree.node(path).id, name.encode())
            self._counters[path, name].write(np.array(value, np.int64), h5t.NATIVE_INT64)

    def mark_non_append(self) -> None:
        self._file.appending = False
        self._forget()

    @contextmanager
    def replacing(self, path: str) -> Iterator[None]:
        tree, editor = self._tree, Hdf5Editor(self._tree)
        with self._file.guard(), translated("replace", tree.label(path)):
            old = tree.own_node(path)
            aliases = self._other_names(path) if h5o.get_info(old.id).rc > 1 else []
            scale_name = h5ds.get_scale_name(old.id) if h5ds.is_scale(old.id) else None
            ties = attachments(old)
            for tie in ties:
                h5ds.detach_scale(*tie)
            # None stands for the array itself.
            ties = [(None, s, axis) if u == old.id else (u, None, axis) for u, s, axis in ties]
            del old
        yield
        for alias in aliases:
            tree.delete(alias)
            editor.create_alias(alias, path)
        with self._file.guard(), translated("replace", tree.label(path)):
            new = tree.own_node(path)
            if scale_name is not None:
                new.attrs.pop("CLASS", None)  # libhdf5 knows it only in a type of its own.
                h5ds.set_scale(new.id, scale_name)
            for user, scale, axis in ties:
                h5ds.attach_scale(user or new.id, scale or new.id, axis)

    def note_commit(self) -> None:
        self._file.appending = True
        if self._file.h5 is not self._h5:
            self._h5 = self._file.h5
            self._forget()

    def _other_names(self, path: str) -> list[str]:
        """The hard links to an array, but for the one at `path`."""
        tree = self._tree

        def place(link: str) -> object:
            parent, name = split(link)
            return tree.identity(parent), name

        names = (entry.path for entry in tree.entries("/") if entry.kind in ("array", "alias"))
        own = tree.identity(path)
        return [each for each in names if tree.identity(each) == own and place(each) != place(path)]

    def _array(self, path: str) -> tuple[Any, h5t.TypeID]:
        if (found := self._arrays.get(path)) is None:
            dataset = self._tree.own_node(path).id
            found = self._arrays[path] = dataset, h5t.py_create(dataset.dtype)
        return found

    def _forget(self) -> None:
        with self._file.guard():  # HDF5 may write as it closes an array.
            self._arrays, self._counters = {}, {}
