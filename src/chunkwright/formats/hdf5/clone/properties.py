"""Creation properties for the copy of a file, a group, a type or an array.

All are made anew. A source's own list, type or dataspace can hold the address of a message that
its file shares among objects, and HDF5 would write that address into the copy without a word.
"""

import math
import os

from h5py import h5d, h5f, h5g, h5p, h5s, h5t

from chunkwright.formats.hdf5.capi import header
from chunkwright.formats.hdf5.cells import copy_fill
from chunkwright.formats.hdf5.clone.rebase import Rebase
from chunkwright.formats.hdf5.outside import mappings, raw_files


def carry_order(source: h5p.PropID, target: h5p.PropID) -> h5p.PropID:
    """Set in a new list what must be kept. A group's own list also holds addresses in its file."""
    target.set_attr_creation_order(source.get_attr_creation_order())
    target.set_attr_phase_change(*source.get_attr_phase_change())
    target.set_obj_track_times(False)
    if isinstance(source, h5p.PropGCID):
        target.set_link_creation_order(source.get_link_creation_order())
    return target


def file_properties(file: h5f.FileID, root: h5g.GroupID) -> tuple[h5p.PropFCID, tuple[str, str]]:
    """The creation list, and the range of formats that lets every reader of the source read on."""
    old = file.get_create_plist()
    new = carry_order(root.get_create_plist(), h5p.create(h5p.FILE_CREATE))
    new.set_userblock(old.get_userblock())
    new.set_file_space_strategy(*old.get_file_space_strategy())
    new.set_file_space_page_size(old.get_file_space_page_size())
    superblock = old.get_version()[0]
    if superblock >= 3:
        return new, ("v110", "latest")
    return new, ("v108" if superblock == 2 or header(root).version > 1 else "earliest", "latest")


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
