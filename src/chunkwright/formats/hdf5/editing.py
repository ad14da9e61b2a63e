"""Changes to an HDF5 file that other formats have no words for: links, and dimension scales."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5g, h5l, h5o, h5p, h5t

from chunkwright.errors import DataError, OptionError, UnsupportedError
from chunkwright.formats.hdf5.backing import stored_layout
from chunkwright.formats.hdf5.chunks import Hdf5Chunks
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.filters import load_plugins
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.chunk_caches import uncached
from chunkwright.formats.hdf5.libhdf5.direct_chunks import DirectChunks
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.objects import attribute_names, text
from chunkwright.formats.hdf5.libhdf5.shrinking import SCALE_LISTS, attachments, has_references
from chunkwright.formats.hdf5.regions import is_home
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.dtypes import encode_text
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.tree import USER_DEFINED, Link, split
from chunkwright.model.types import Coords


class Hdf5Editor:
    """Edits one tree. A path that is to be made is free, and its parent exists."""

    def __init__(self, tree: Hdf5Tree) -> None:
        self._tree = tree

    def link_at(self, path: str) -> Link | None:
        """Where the soft or external link at `path` points. None if there is none."""
        if not self._tree.is_link(path):
            return None
        parent, name = split(path)
        with self._calling("read", path):
            group, stored = self._tree.open(parent), encode_text(name)
            kind = group.links.get_info(stored).type
            if kind == h5l.TYPE_SOFT:
                return Link(text(group.links.get_val(stored)))
            if kind != h5l.TYPE_EXTERNAL:
                return USER_DEFINED
            file, target = group.links.get_val(stored)
        return Link(text(target), os.fsdecode(file))

    def create_link(self, path: str, link: Link) -> None:
        with self._calling("create", path):
            group, name, lcpl = self._place(path)
            target = encode_text(link.target)
            if link.file is None:
                group.links.create_soft(name, target, lcpl)
            else:
                group.links.create_external(name, os.fsencode(link.file), target, lcpl)

    def create_alias(self, path: str, target: str) -> None:
        """Give the object at `target` another name: a hard link."""
        with self._calling("create", path):
            h5o.link(self._tree.own_node(target).id, *self._place(path))

    def move(self, source: str, path: str) -> None:
        tree = self._tree
        if not tree.is_link(source) and tree.kind(source) == "group":
            inside = (entry.path for entry in tree.walk(source) if entry.kind == "group")
            # libhdf5 would oblige, and leave no way to reach the group.
            if tree.identity(split(path)[0]) in map(tree.identity, inside):
                raise OptionError(f"cannot move {tree.label(source)} into itself, to {path!r}")
        with self._calling("create", path):
            group, name, _ = self._place(source)
            group.links.move(name, *self._place(path))

    def copy(self, origin: "Hdf5Editor", source: str, path: str) -> None:
        """Copy an object of any HDF5 file, and all below it, with its chunks as they are stored."""
        tree = self._tree
        origin._tree._latest = "", None  # It would keep an array open, with its chunk cache.
        below = [e.path[len(source) :] for e in origin._tree.walk(source) if e.link is None]
        below = ["", *(f"/{each.lstrip('/')}" for each in below[1:])]
        with origin._tree.file.guard(), self._calling("create", path):
            olds = [origin._tree.open(source.rstrip("/") + each or "/") for each in below]
            home = is_home(olds[0], tree.file)
            if not home and any(map(has_references, olds)):
                raise UnsupportedError(
                    f"cannot copy {origin._tree.label(source)} to another file: it holds "
                    "references, which would lead nowhere. Copy its whole file with `rechunk`."
                )
            for old in olds:
                if isinstance(old, h5d.DatasetID):
                    load_plugins(old.get_create_plist())
            group, name, lcpl = self._place(path)
            with uncached(olds[0]) as top:
                h5o.copy(top, b".", group, name, lcpl=lcpl)
            copies = {old: tree.open(path + each) for old, each in zip(olds, below, strict=True)}
            _attach_copies(copies, home=home)
            for old, new in copies.items():
                if has_references(old):
                    _restore_references(old, new)

    def make_scale(self, path: str, name: str) -> None:
        with self._calling("set the scale", path):
            node = self._tree.own_node(path).id
            if h5a.exists(node, b"DIMENSION_LIST"):
                raise OptionError(
                    f"{self._tree.label(path)} has scales of its own, so it cannot be one. "
                    "Detach them first."
                )
            if h5a.exists(node, b"CLASS") and not self._is_scale(path):
                raise OptionError(
                    f"{self._tree.label(path)} cannot be a scale, as its attribute 'CLASS' says "
                    "that it is something else. Delete that attribute first."
                )
            h5ds.set_scale(node, encode_text(name))

    def attach_scale(self, path: str, axis: int, scale: str) -> None:
        tree = self._tree
        if self._is_scale(path) or tree.identity(path) == tree.identity(scale):
            raise OptionError(f"{tree.label(path)} is a scale, so it cannot have one")
        with self._calling("set a scale of", path):
            user, node = tree.own_node(path).id, tree.own_node(scale).id
            if not self._is_scale(scale):
                self.make_scale(scale, split(scale)[1])
            if not h5ds.is_attached(user, node, axis):
                h5ds.attach_scale(user, node, axis)

    def detach_scale(self, path: str, axis: int, scale: str) -> None:
        tree = self._tree
        with self._calling("delete a scale of", path):
            user, node = tree.own_node(path), tree.own_node(scale)
            if (user.id, node.id, axis) not in attachments(user):
                raise OptionError(f"{scale!r} is not a scale of axis {axis} of {tree.label(path)}")
            h5ds.detach_scale(user.id, node.id, axis)

    def release(self, path: str) -> None:
        """Before an array loses its last name, detach it from its scales, or from its users."""
        tree = self._tree
        if tree.is_link(path) or tree.kind(path) != "array":
            return
        with self._calling("delete", path):
            node = tree.own_node(path)
            if (attached := attachments(node)) and h5o.get_info(node.id).rc == 1:
                for each in attached:
                    h5ds.detach_scale(*each)

    def scales(self, path: str) -> list[list[str]]:
        """For each axis, the paths of the scales that are attached to it."""
        with self._calling("read the scales of", path):
            node = self._tree.node(path)
            found: list[list[str]] = [[] for _ in range(node.ndim)]
            if not is_home(node.id, self._tree.file):
                raise UnsupportedError(
                    f"the scales of {self._tree.label(path)} lie in another file. Open that file."
                )
            for user, scale, axis in attachments(node):
                if user == node.id and (name := h5py.h5i.get_name(scale)):
                    found[axis].append(text(name))
        return found

    def stored_chunks(self, path: str) -> ChunkBacking:
        """The chunks of an array that is on the library route, with no pipeline to decode them."""
        with self._calling("read", path):
            node = self._tree.open(path)
            return _OpaqueChunks(node, self._tree.file, self._tree.label(path))

    def check_own(self, path: str) -> None:
        """Refuse an object that lies in another file."""
        with self._calling("write", path):
            self._tree.own_node(path)

    def _is_scale(self, path: str) -> bool:
        kind = self._tree.attrs(path).get("CLASS")
        return isinstance(kind, bytes) and kind == b"DIMENSION_SCALE"

    def _place(self, path: str) -> tuple[h5g.GroupID, bytes, h5p.PropLCID]:
        """The group, the name and the properties of the link at `path`."""
        parent, name = split(path)
        lcpl = h5p.create(h5p.LINK_CREATE)
        lcpl.set_char_encoding(h5t.CSET_ASCII if name.isascii() else h5t.CSET_UTF8)
        return self._tree.own_node(parent).id, encode_text(name), lcpl

    @contextmanager
    def _calling(self, action: str, path: str) -> Iterator[None]:
        with self._tree.file.guard(), translated(action, self._tree.label(path)):
            yield


class _OpaqueChunks(Hdf5Chunks):
    """Chunks whose filters, or whose type, only libhdf5 understands."""

    def __init__(self, node: h5d.DatasetID, file: Hdf5File, label: str) -> None:
        dcpl = node.get_create_plist()
        layout = stored_layout(node, dcpl)[0]
        layout = replace(layout, dtype=np.dtype(f"V{node.get_type().get_size()}"))
        super().__init__(node, file, lambda: None, label, layout, Pipeline())
        self._filtered = dcpl.get_nfilters() > 0
        self._direct = DirectChunks(node, layout, label, filtered=self._filtered)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        nbytes = self.layout.chunk_nbytes
        if not self._filtered and any(len(each or b"") != nbytes for each in chunks.payloads):
            raise DataError(f"{self.label} has no filter, so a chunk must have {nbytes:,} bytes")
        super().store(coords, chunks)


def _attach_copies(copies: dict[ObjectID, ObjectID], *, home: bool) -> None:
    """Attach each copy to its scale's copy or, at `home`, to the scale itself if that has none.

    libhdf5 copies the lists of scales and users as they are, with the originals' addresses.
    """
    arrays = {old: new for old, new in copies.items() if isinstance(old, h5d.DatasetID)}
    for new in arrays.values():
        for name in SCALE_LISTS:
            if h5a.exists(new, name):
                h5a.delete(new, name)
    for old, new in arrays.items():
        for user, scale, axis in attachments(h5py.Dataset(old)):
            if user == old and (home or scale in arrays):
                h5ds.attach_scale(new, arrays.get(scale, scale), axis)


def _restore_references(old: ObjectID, new: ObjectID) -> None:
    """Let a copy refer to what its original does. libhdf5 clears references, even in one file."""
    for name, _ in attribute_names(old, old.get_create_plist()):
        attribute = h5a.open(old, name)
        refers = attribute.get_type().detect_class(h5t.REFERENCE)
        if refers and name not in SCALE_LISTS and attribute.shape is not None:
            values = np.zeros(attribute.shape, attribute.dtype)
            memory_type = h5t.py_create(attribute.dtype)
            attribute.read(values, memory_type)
            h5a.open(new, name).write(values, memory_type)
    if isinstance(old, h5d.DatasetID) and old.get_type().detect_class(h5t.REFERENCE):
        source, target = h5py.Dataset(old), h5py.Dataset(new)
        if old.get_storage_size():
            for region in source.iter_chunks() if source.chunks else [...]:
                target[region] = source[region]
