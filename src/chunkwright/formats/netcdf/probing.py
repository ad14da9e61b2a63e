"""Quick looks at a file, for the questions that come before its first small read."""

import itertools

from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5s
from h5py._objects import ObjectID

from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.file import Hdf5File
from chunkwright.formats.netcdf.catalog import is_dimension_only

_MOST_PROBED = 64
"""The library writes dimensions early, so an old file shows what it is in its first objects."""


def is_netcdf(file: Hdf5File) -> bool:
    with file.guard(), translated("read", repr(file.location)):
        root = h5g.open(file.h5.id, b"/")
        if h5a.exists(root, b"_NCProperties") or h5a.exists(root, b"_nc3_strict"):
            return True
        if not root.get_create_plist().get_link_creation_order():
            return False
        probed = itertools.count(1)

        def probe(name: bytes, link: h5l.LinkInfo) -> bool | None:
            if link.type == h5l.TYPE_HARD and h5a.exists(root, b"NAME", obj_name=name):
                numbered = h5a.exists(root, b"_Netcdf4Dimid", obj_name=name)
                if numbered or is_dimension_only(h5o.open(root, name)):
                    return True
            return None if next(probed) < _MOST_PROBED else False

        return bool(root.links.visit(probe, info=True, order=h5.ITER_NATIVE))


def longest_unlimited(file: Hdf5File) -> int:
    """The greatest length of any dataset along an axis that can grow."""
    root, lengths = h5g.open(file.h5.id, b"/"), [0]

    def measure(name: bytes, link: h5l.LinkInfo) -> None:
        if link.type == h5l.TYPE_HARD:
            lengths.extend(unlimited_lengths(h5o.open(root, name)))

    root.links.visit(measure, info=True, order=h5.ITER_NATIVE)
    return max(lengths)


def unlimited_lengths(node: ObjectID) -> list[int]:
    if not isinstance(node, h5d.DatasetID):
        return []
    space = node.get_space()
    limits = space.get_simple_extent_dims(True) or ()
    if h5s.UNLIMITED not in limits:
        return []
    return [n for n, limit in zip(space.shape, limits, strict=True) if limit == h5s.UNLIMITED]
