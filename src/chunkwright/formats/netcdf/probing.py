"""Quick looks at a file, for the questions that come before its first small read."""

import itertools

from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from chunkwright.cf.fills import default_fill, is_number
from chunkwright.formats.hdf5.backing import maxshape
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import raw_fill
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, translated
from chunkwright.formats.hdf5.libhdf5.objects import visit_links
from chunkwright.formats.netcdf.catalog import DIMENSION_NUMBER, is_dimension_only, is_scale
from chunkwright.formats.netcdf.data_model import MARKER
from chunkwright.formats.suffixes import has_netcdf_suffix

_MOST_PROBED = 64
"""The library writes dimensions early, so an old file shows what it is in its first objects."""


def is_netcdf(file: Hdf5File, *, named: bool | None = None) -> bool:
    """Whether an HDF5 file is netCDF-4. `named` overrules what its suffix says."""
    named = has_netcdf_suffix(file.location) if named is None else named
    with file.guard(), translated("read", repr(file.location)):
        return is_netcdf_root(h5g.open(file.h5.id, b"/"), named=named)


def is_netcdf_root(root: h5g.GroupID, *, named: bool) -> bool:
    """Whether a root group is netCDF-4's. `named` says that its file has netCDF's suffix."""
    if h5a.exists(root, b"_NCProperties") or h5a.exists(root, MARKER):
        return True
    if not root.get_create_plist().get_link_creation_order():
        return False
    probed = itertools.count(1)

    def probe(name: bytes, link: h5l.LinkInfo) -> bool | None:
        if link.type == h5l.TYPE_HARD and h5a.exists(root, b"NAME", obj_name=name):
            numbered = h5a.exists(root, DIMENSION_NUMBER, obj_name=name)
            if numbered or is_dimension_only(h5o.open(root, name)):
                return True
        return None if next(probed) < _MOST_PROBED else False

    try:
        return visit_links(root, probe) or _is_unmarked_netcdf(root, named=named)
    except LIBRARY_ERRORS:
        return False  # A damaged object is reported to whoever reads it, and hides no other.


def _is_unmarked_netcdf(root: h5g.GroupID, *, named: bool) -> bool:
    """Whether all arrays look like the variables of an old library, which left no mark.

    h5py can give every axis a scale too, so the file must also have netCDF's suffix or its fills.
    """
    variables: list[h5d.DatasetID] = []

    def find_stranger(name: bytes, link: h5l.LinkInfo) -> bool | None:
        if link.type != h5l.TYPE_HARD:
            return True
        if isinstance(node := h5o.open(root, name), h5d.DatasetID):
            if not _is_like_a_variable(node):
                return True
            variables.append(node)
        return None if len(variables) < _MOST_PROBED else False

    if visit_links(root, find_stranger):
        return False
    return any(each.rank for each in variables) and (named or any(map(_has_netcdf_fill, variables)))


def _is_like_a_variable(node: h5d.DatasetID) -> bool:
    if h5a.exists(node, b"DIMENSION_LABELS"):
        return False
    if node.rank and not h5a.exists(node, b"DIMENSION_LIST") and not is_scale(node):
        return False
    return bool(node.get_create_plist().get_attr_creation_order())


def _has_netcdf_fill(node: h5d.DatasetID) -> bool:
    """Whether the fill is as the library leaves it: the `_FillValue`, its default, or off."""
    dcpl, type_id = node.get_create_plist(), node.get_type()
    if dcpl.get_fill_time() == h5d.FILL_TIME_NEVER:
        return True
    if dcpl.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return False
    if h5a.exists(node, b"_FillValue"):
        return True
    if type_id.get_class() not in (h5t.INTEGER, h5t.FLOAT) or not is_number(node.dtype):
        return False
    return raw_fill(dcpl, type_id) == default_fill(node.dtype).tobytes()


def longest_unlimited(file: Hdf5File) -> int:
    """The greatest length of any dataset along an axis that can grow."""
    root, lengths = h5g.open(file.h5.id, b"/"), [0]

    def measure(name: bytes, link: h5l.LinkInfo) -> None:
        if link.type == h5l.TYPE_HARD:
            lengths.extend(unlimited_lengths(h5o.open(root, name)))

    visit_links(root, measure)
    return max(lengths)


def unlimited_lengths(node: ObjectID) -> list[int]:
    if not isinstance(node, h5d.DatasetID):
        return []
    limits = maxshape(space := node.get_space())
    return [space.shape[axis] for axis, limit in enumerate(limits) if limit is None]
