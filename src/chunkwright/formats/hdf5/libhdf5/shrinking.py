"""Shrinking an array at a cost that follows its stored chunks.

libhdf5 looks up every chunk that a shrink cuts off, written or not. Where nearly all are unwritten,
the array is made again in the new shape, and takes the place of the old one.
"""

import math
from contextlib import suppress

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5g, h5l, h5o, h5p, h5s, h5t

from chunkwright.formats.hdf5.libhdf5 import ObjectID, capi
from chunkwright.formats.hdf5.libhdf5.cells import attribute_cells, is_fixed_size, write_attribute
from chunkwright.formats.hdf5.libhdf5.chunk_index import stored_coords
from chunkwright.formats.hdf5.libhdf5.hyperslabs import read_box, write_box
from chunkwright.formats.hdf5.libhdf5.objects import attribute_names, link_names, visit_links
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Shape

_FEW_LOOKUPS = 2**18
_LOOKUPS_PER_COPY = 256
"""Copying a chunk takes about as long as looking up this many that are not there."""
SCALE_LISTS = (b"DIMENSION_LIST", b"REFERENCE_LIST")


def shrink_sparse(h5: h5py.File, old: h5py.Dataset, shape: Shape) -> bool:
    """Resize `old` by replacing it, if that is quicker and loses nothing. Says whether it did."""
    if not is_costly(old, shape) or (names := _names_if_unreferenced(h5, old.id)) is None:
        return False
    if (new := _twin(h5, old.id, shape)) is None:
        return False
    _copy_chunks(old, h5py.Dataset(new))
    _copy_attributes(old.id, new)
    attached = attachments(old)
    for user, scale, axis in attached:
        h5ds.detach_scale(user, scale, axis)
    for name in names:
        _relink(h5, name, new)
    for user, scale, axis in attached:
        h5ds.attach_scale(new if user == old.id else user, new if scale == old.id else scale, axis)
    return True


def is_costly(dataset: h5py.Dataset, shape: Shape) -> bool:
    """Whether libhdf5 would look up far more chunks than are stored."""
    kept = tuple(map(min, shape, dataset.shape))
    if kept == dataset.shape or dataset.chunks is None:
        return False
    axes = zip(kept, dataset.shape, dataset.chunks, strict=True)
    untouched = math.prod(-(-n // chunk) if n == was else n // chunk for n, was, chunk in axes)
    lookups = Grid(dataset.shape, dataset.chunks).count - untouched
    return lookups > _FEW_LOOKUPS and lookups > _LOOKUPS_PER_COPY * dataset.id.get_num_chunks()


def _names_if_unreferenced(h5: h5py.File, node: h5d.DatasetID) -> list[bytes] | None:
    """All its hard links; None if the file has references, which may hold the old address."""
    address, names = capi.object_header(node).address, []

    def visit(name: bytes, link: h5l.LinkInfo) -> bool | None:
        if link.type != h5l.TYPE_HARD:
            return None
        if link.u == address:
            names.append(name)
        return has_references(h5o.open(root, name)) or None

    root = h5g.open(h5.id, b"/")
    return None if has_references(root) or visit_links(root, visit) else names


def has_references(node: ObjectID) -> bool:
    """Those of dimension scales do not count, as they are made again."""
    names = [name for name, _ in attribute_names(node, node.get_create_plist())]
    types = [h5a.open(node, name).get_type() for name in names if name not in SCALE_LISTS]
    if isinstance(node, h5d.DatasetID):
        types.append(node.get_type())
    return any(each.detect_class(h5t.REFERENCE) for each in types)


def _twin(h5: h5py.File, old: h5d.DatasetID, shape: Shape) -> h5d.DatasetID | None:
    """An unnamed, empty array that reads the same chunks, if its filters can be set alike."""
    from chunkwright.formats.hdf5.clone.properties import without_storage
    from chunkwright.formats.hdf5.clone.refilter import keep_filters

    type_id, was = old.get_type(), old.get_create_plist()
    dcpl, limits = without_storage(was, type_id), old.get_space().get_simple_extent_dims(True)
    dcpl.set_chunk(was.get_chunk())
    keep_filters(was, dcpl, type_id, was.get_chunk())
    # HDF5 lets a chunk be longer than its axis only if the array starts empty.
    new = h5d.create(h5.id, None, type_id, h5s.create_simple((0,) * len(shape), limits), dcpl)
    new.set_extent(shape)
    alike = _filters(new.get_create_plist()) == _filters(was)
    return new if alike and not capi.edge_chunks_unfiltered(was) else None


def _filters(dcpl: h5p.PropDCID) -> list[tuple[int, tuple[int, ...]]]:
    return [dcpl.get_filter(index)[:3:2] for index in range(dcpl.get_nfilters())]


def _copy_chunks(old: h5py.Dataset, new: h5py.Dataset) -> None:
    grid, type_id = Grid(old.shape, old.chunks), old.id.get_type()
    stored = stored_coords(old.id, grid, lambda c: capi.stored_nbytes(old.id, grid.box(c).start))
    for coord in stored.tolist():
        box = grid.box(tuple(coord)) & Box.whole(new.shape)
        if box.shape == old.chunks:
            mask, payload = old.id.read_direct_chunk(box.start)
            new.id.write_direct_chunk(box.start, payload, mask)
        elif box.size and not is_fixed_size(type_id):
            new[box.slices] = old[box.slices]
        elif box.size:
            values = np.empty(box.shape, f"V{type_id.get_size()}")
            read_box(old.id, type_id, box, box, values, zeroed=False)
            write_box(new.id, type_id, box, box, values)


def _copy_attributes(old: h5d.DatasetID, new: h5d.DatasetID) -> None:
    if comment := capi.comment(old):
        h5o.set_comment(new, comment)
    for name, charset in attribute_names(old, old.get_create_plist()):
        if name not in SCALE_LISTS:
            attribute = h5a.open(old, name)
            type_id, space = attribute.get_type(), attribute.get_space()
            copy = capi.create_attribute(new, name, type_id, space, charset)
            with attribute_cells(attribute, type_id) as cells:
                write_attribute(copy, type_id, cells)


def attachments(dataset: h5py.Dataset) -> list[tuple[h5d.DatasetID, h5d.DatasetID, int]]:
    """A user, a scale and an axis, for each attachment in which it is either."""
    found = []
    for axis, scales in enumerate(dataset.attrs.get("DIMENSION_LIST", ())):
        for scale in scales:
            with suppress(KeyError, ValueError):  # Tools that copy objects leave these dangling.
                found.append((dataset.id, h5py.h5r.dereference(scale, dataset.id), axis))
    for user, axis in dataset.attrs.get("REFERENCE_LIST", ()):
        with suppress(KeyError, ValueError):
            found.append((h5py.h5r.dereference(user, dataset.id), dataset.id, int(axis)))
    return [each for each in found if None not in each and h5ds.is_attached(*each)]


def _relink(h5: h5py.File, path: bytes, new: h5d.DatasetID) -> None:
    """In the same place among its neighbours, where the group remembers their order."""
    parent, _, name = path.rpartition(b"/")
    group = h5g.open(h5.id, parent or b"/")
    names = link_names(group)
    later = names[names.index(name) + 1 :]
    aside = max(names, key=len) + b"_"

    def lcpl(of: bytes) -> h5p.PropLCID:
        properties = h5p.create(h5p.LINK_CREATE)
        properties.set_char_encoding(group.links.get_info(of).cset)
        return properties

    properties = lcpl(name)
    group.unlink(name)
    h5o.link(new, group, name, properties)
    for each in later if group.get_create_plist().get_link_creation_order() else ():
        properties = lcpl(each)
        group.links.move(each, group, aside, properties)
        group.links.move(aside, group, each, properties)
