"""Creation properties for the copy of an object, with names of other files rebased.

All are made anew. A source's own list, type or dataspace can hold the address of a message that
its file shares among objects, and HDF5 would write that address into the copy without a word.
"""

import math
import os

from h5py import h5d, h5f, h5g, h5p, h5s, h5t

from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.formats.hdf5.external import (
    LINK_PREFIX,
    SAME_FILE,
    VIRTUAL_PREFIX,
    block_name,
    is_numbered,
    locate,
    mappings,
    raw_files,
    raw_places,
)
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.cells import copy_fill
from chunkwright.storage.locations import is_remote


class Rebase:
    """A name is left alone if it already does what it did. The source itself becomes the copy."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = source, target
        self._real_source, self._real_target = map(os.path.realpath, (source, target))
        self._folder = os.path.dirname(self._real_target)

    def link(self, name: str) -> str:
        if self._is_source(name, LINK_PREFIX):
            return os.path.basename(self._real_target)
        folder, basename = self._moved(name, LINK_PREFIX)
        return os.path.join(folder, os.path.basename(name) if basename else name)

    def virtual(self, pattern: str) -> str:
        name = block_name(pattern)
        numbered = is_numbered(pattern)
        if pattern == SAME_FILE or (not numbered and self._is_source(name, VIRTUAL_PREFIX)):
            return SAME_FILE
        folder, basename = self._moved(name, VIRTUAL_PREFIX)
        return os.path.join(
            folder.replace("%", "%%"), os.path.basename(pattern) if basename else pattern
        )

    def raw(self, name: str) -> str:
        """HDF5 counts these from the working directory, so only a whole path works everywhere."""
        beside = os.path.dirname(self._real_source)
        places = map(os.path.realpath, raw_places(name, self._source))
        path = next(filter(os.path.isfile, places), None)
        if path is None:
            return name
        self._spare(path)
        return name if beside == self._folder else path

    def _is_source(self, name: str, prefix_variable: str) -> bool:
        found = locate(name, self._source, prefix_variable)
        return found is not None and found.path == self._real_source

    def _moved(self, name: str, prefix_variable: str) -> tuple[str, bool]:
        """The folder to put before a name, and whether the name's own folders are to go."""
        found = locate(name, self._source, prefix_variable)
        now = locate(name, self._target, prefix_variable)
        if found is None:
            # A dangling name must not come to mean some other file, or the copy itself.
            last = os.path.basename(name) if os.path.isabs(name) else name
            if now is None and os.path.join(self._folder, last) != self._real_target:
                return "", False
            return self._way_to(os.path.dirname(self._real_source)), os.path.isabs(name)
        self._spare(found.path)
        if not found.folder or (now and now.path == found.path and now.folder != os.curdir):
            return "", False
        return self._way_to(found.folder), found.name != name

    def _way_to(self, folder: str) -> str:
        way = os.path.relpath(os.path.realpath(folder), self._folder)
        return "" if way == os.curdir else way

    def _spare(self, path: str) -> None:
        if is_remote(self._target):
            raise UnsupportedError(
                f"cannot write {self._target!r}: {self._source!r} keeps data in {path!r}, which a "
                "file in object storage cannot reach. Copy it in with follow_links "
                "(--follow-links)."
            )
        if os.path.realpath(path) == self._real_target:
            raise OptionError(
                f"cannot write to {self._target!r}: {self._source!r} keeps data in that file, and "
                "would lose it. Choose another name for the copy."
            )


def carry_order(source: h5p.PropID, target: h5p.PropID) -> h5p.PropID:
    """Set in a new list what must be kept. A group's own list also holds addresses in its file."""
    target.set_attr_creation_order(source.get_attr_creation_order())
    target.set_attr_phase_change(*source.get_attr_phase_change())
    target.set_obj_track_times(False)
    if isinstance(source, h5p.PropGCID):
        target.set_link_creation_order(source.get_link_creation_order())
    return target


def file_properties(
    file: h5f.FileID, root: h5g.GroupID, *, consolidated: bool
) -> tuple[h5p.PropFCID, int]:
    """The creation list, and the oldest format that lets every reader of the source read on."""
    old = file.get_create_plist()
    new = carry_order(root.get_create_plist(), h5p.create(h5p.FILE_CREATE))
    new.set_userblock(old.get_userblock())
    if consolidated:
        return new, h5f.LIBVER_V18
    new.set_file_space_strategy(*old.get_file_space_strategy())
    new.set_file_space_page_size(old.get_file_space_page_size())
    superblock = old.get_version()[0]
    if superblock >= 3:
        return new, h5f.LIBVER_V110
    if superblock == 2 or object_header(root).version > 1:
        return new, h5f.LIBVER_V18
    return new, h5f.LIBVER_EARLIEST


def unshared_type(type_id: h5t.TypeID) -> h5t.TypeID:
    return h5t.decode(type_id.encode())


def unshared_space(space: h5s.SpaceID) -> h5s.SpaceID:
    if not (shape := space.shape):
        return h5s.create(space.get_simple_extent_type())
    return h5s.create_simple(shape, space.get_simple_extent_dims(maxdims=True))


def without_storage(old: h5p.PropDCID, type_id: h5t.TypeID) -> h5p.PropDCID:
    """A list with an array's fill and order, and as yet no layout or filters."""
    new = carry_order(old, h5p.create(h5p.DATASET_CREATE))
    new.set_fill_time(old.get_fill_time())
    copy_fill(old, new, type_id)
    return new


def with_raw_files(old: h5p.PropDCID, type_id: h5t.TypeID, rebase: Rebase) -> h5p.PropDCID:
    new = without_storage(old, type_id)
    new.set_alloc_time(old.get_alloc_time())
    for name, offset, nbytes in raw_files(old):
        new.set_external(os.fsencode(rebase.raw(name)), offset, nbytes)
    return new


def with_mappings(old: h5p.PropDCID, type_id: h5t.TypeID, rebase: Rebase) -> h5p.PropDCID:
    new = without_storage(old, type_id)
    new.set_layout(h5d.VIRTUAL)
    names = {name: rebase.virtual(name) for name in {each.file for each in mappings(old)}}
    for index, (file, path) in enumerate(mappings(old)):
        here, there = old.get_virtual_vspace(index), old.get_virtual_srcspace(index)
        if there.get_select_type() == h5s.SEL_ALL:
            # The file does not say how large "all" is, but a new mapping is checked for that.
            there = h5s.create_simple((_cells_per_source(here),))
        new.set_virtual(here, os.fsencode(names[file]), path.encode(), there)
    return new


def _cells_per_source(selection: h5s.SpaceID) -> int:
    if selection.get_select_type() == h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab():
        _, _, counts, block = selection.get_regular_hyperslab()
        return math.prod((*block, *(count for count in counts if count != h5s.UNLIMITED)))
    return int(selection.get_select_npoints())
