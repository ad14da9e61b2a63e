"""An HDF5 file whose objects are held open, as h5py holds them, and not found by their paths.

So an object may be moved, lose its last name or never have had one, and still be read and written.
"""

import io
import math
import os
import weakref
from collections.abc import Hashable
from typing import Any

import h5py
from h5py import h5d, h5f, h5g, h5i, h5o, h5p, h5r, h5z

from chunkwright.errors import CorruptError, FileError, UnsupportedError
from chunkwright.formats.hdf5.backing import stored_layout, why_library
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.file.reading import ReadingFile, SourceFile
from chunkwright.formats.hdf5.file.writing import WritingFile
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.high_level import (
    LinkingGroup,
    file_properties,
    give_chunk_cache,
)
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.formats.hdf5.regions import is_home
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.model.backing import is_wrapped
from chunkwright.model.dtypes import encode_text
from chunkwright.model.transaction import Transaction
from chunkwright.model.tree import Mode
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB
from chunkwright.storage.locations import is_remote
from chunkwright.system import locks

_NEVER_SKIPPED = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_LEAST_CACHE_NBYTES, _MOST_CACHE_NBYTES = 8 * MiB, 256 * MiB


class HeldArray(str):
    """Stands where a tree takes a path. Its text is the array's name, which only messages use."""

    node: h5d.DatasetID
    plain: bool
    """Whether its type and its filters are ones that the engine handles."""
    fast: bool | None = None
    """Whether the engine may serve it in its present state, once that has been asked."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__


class HeldTree(Hdf5Tree):
    """Plain HDF5, whatever conventions the file follows."""

    def __init__(self, file: Hdf5File) -> None:
        super().__init__(file)
        self._held: weakref.WeakValueDictionary[Hashable, HeldArray] = weakref.WeakValueDictionary()

    def root(self) -> h5py.Group:
        return LinkingGroup(h5g.open(self.file.h5.id, b"/"), self._lapl)

    def adopt(self, node: Any) -> Any:
        """An object that h5py has opened, made to follow links and keep chunks as it must."""
        if isinstance(node, h5py.Group):
            return LinkingGroup(node.id, self._lapl)
        if isinstance(node, h5py.Dataset) and self._needs_chunk_cache(node):
            layer = node.chunks[0] * math.prod(
                -(-length // chunk) * chunk
                for length, chunk in zip(node.shape[1:], node.chunks[1:], strict=True)
            )
            nbytes = min(_LEAST_CACHE_NBYTES + layer * node.dtype.itemsize, _MOST_CACHE_NBYTES)
            give_chunk_cache(node, self.file.h5.id, nbytes)
        return node

    def _needs_chunk_cache(self, dataset: h5py.Dataset) -> bool:
        """Whether libhdf5 runs its filters. A lossy one would lose more with each row written."""
        if not self.writable or not (dcpl := dataset.id.get_create_plist()).get_nfilters():
            return False
        layout, typed = stored_layout(dataset.id, dcpl)
        by_library = typed and why_library(dataset.id, layout)
        return bool(by_library and self.is_home(dataset) and dataset.name)

    def is_at(self, location: str) -> bool:
        """Whether a path leads to this file now, and it is being written."""
        return isinstance(self.file, _TunedFile) and self.file.is_at(location)

    def follow(self, node: Any, step: Any) -> Any:
        """The object to which a name or a reference leads from `node`."""
        if isinstance(step, h5r.Reference):
            found = h5r.dereference(step, node.id)
        else:
            name = step if isinstance(step, bytes) else encode_text(step)
            found = h5o.open(node.id, name, lapl=self._lapl)
        if isinstance(found, h5g.GroupID):
            return LinkingGroup(found, self._lapl)
        node = (h5py.Dataset if isinstance(found, h5d.DatasetID) else h5py.Datatype)(found)
        del found  # It would keep the dataset open.
        return self.adopt(node)

    def is_home(self, node: Any) -> bool:
        return is_home(node.id, self.file)

    def address(self, node: Any) -> int:
        return object_header(node.id).address

    def hold(self, dataset: h5py.Dataset) -> HeldArray:
        """The same for all of h5py's objects on one array."""
        node, identity = dataset.id, object_header(dataset.id)[:2]
        if (held := self._held.get(identity)) is not None and held.node.valid:
            return held
        held = self._held[identity] = HeldArray(text(h5i.get_name(node) or b"(anonymous)"))
        layout, typed = stored_layout(node, node.get_create_plist())
        own = not self.writable or is_home(node, self.file)
        simple = bool(typed and own and node.shape and not is_wrapped(layout.dtype))
        held.node, held.plain = node, simple and not why_library(node, layout)
        return held

    def is_fast(self, held: HeldArray) -> bool:
        if held.fast is None:
            held.fast = held.plain and not (self.writable and _may_change_its_one_mask(held.node))
        return held.fast

    def find(self, path: str) -> ObjectID | None:
        return path.node if isinstance(path, HeldArray) else super().find(path)

    def own_shape(self, path: str) -> Shape:
        return tuple(self.open(path).shape)

    def resize(self, path: str, shape: Shape) -> None:
        """Resize in place, with h5py's errors. An array that was made anew would not be held."""
        assert isinstance(path, HeldArray)
        with self.file.guard():
            path.fast = None
            path.node.set_extent(shape)


def _may_change_its_one_mask(node: h5d.DatasetID) -> bool:
    """Whether an array has a single chunk, to which a write may give another filter mask.

    While the array is open, libhdf5 would keep the old mask until it has looked up another chunk.
    """
    dcpl = node.get_create_plist()
    if not dcpl.get_nfilters():
        return False
    if any(length > chunk for length, chunk in zip(node.shape, dcpl.get_chunk(), strict=True)):
        return not all(node.shape)
    filters = {dcpl.get_filter(index)[0] for index in range(dcpl.get_nfilters())}
    masked = node.get_num_chunks() and node.get_chunk_info(0).filter_mask
    return bool(masked or not filters <= _NEVER_SKIPPED)


class _TunedFile(WritingFile):
    """A journalled file with the format and the alignment that h5py's options ask for."""

    def __init__(self, location: str, fapl: h5p.PropFAID, **options: Any) -> None:
        self._fapl = fapl
        super().__init__(location, appending=False, **options)
        self._custody.may_move = True

    def is_at(self, location: str) -> bool:
        if self._new:
            return os.path.realpath(location) == self._path
        return not self.closed and locks.names(location, self._claim.data)

    def _access(self) -> h5p.PropFAID:
        return self._fapl.copy()


class _MemoryFile(Transaction, Hdf5File):
    """A file in this process's memory. No kill can leave it half written, so it has no journal."""

    writable, native = True, True

    def __init__(self, location: str, h5: h5py.File) -> None:
        self.location, self.h5 = location, h5

    @property
    def closed(self) -> bool:
        return not self.h5

    def native_reader(self) -> h5py.File:
        return self.h5

    def _commit(self, *, last: bool) -> None:
        self.h5.flush()

    def _rollback(self) -> None:
        raise UnsupportedError(f"{self.location!r} is in memory, and cannot be rolled back")

    def _release(self) -> None:
        self.h5.close()


def open_held(location: str, mode: Mode, options: dict[str, Any], *, durable: bool) -> HeldTree:
    """Open a file as `h5py.File` would with those keywords, but through the journal."""
    fapl, fcpl = file_properties(options)
    if mode == "r":
        return HeldTree(_open_remote(location) if is_remote(location) else ReadingFile(location))
    if is_remote(location):
        raise UnsupportedError(
            f"the stand-in for h5py does not support writing to {location}. Give a local path, or "
            "an io.BytesIO."
        )
    exists = os.path.exists(location)
    if mode != "x" and os.path.isfile(location) and not os.path.getsize(location):
        # Whoever made it, as `tempfile` does, may still have it open. So it must stay that file.
        h5f.create(os.fsencode(location), h5f.ACC_TRUNC, fapl=fapl, fcpl=fcpl).close()
        mode = "r+"
    if mode == "r+" or (mode == "a" and exists):
        return HeldTree(_TunedFile(location, fapl, durable=durable))
    try:
        file = _TunedFile(location, fapl, durable=durable, fcpl=fcpl, overwrite=mode == "w")
    except CorruptError as error:  # A new file cannot be damaged.
        cause = error.__context__ or error
        raise FileError(f"cannot create {location!r} with those options: {cause}") from None
    if not exists:
        file.commit()  # Scripts expect it to be there from now on, and it replaces nothing.
    return HeldTree(file)


def open_in_memory(location: str, source: Any, mode: str, options: dict[str, Any]) -> HeldTree:
    """Open an `io.BytesIO`, a name with the core driver, or else a file's image or None."""
    options = options | {"rdcc_nbytes": 0}
    if isinstance(source, io.BytesIO) or "driver" in options:
        return HeldTree(_MemoryFile(location, h5py.File(source, mode, **options)))
    return HeldTree(_MemoryFile(location, h5py.File.in_memory(source, **options)))


def _open_remote(location: str) -> Hdf5File:
    from chunkwright.storage.opening import open_file

    source = open_file(location)
    try:
        return SourceFile(source)
    except BaseException:
        source.close()
        raise
