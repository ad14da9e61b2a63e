"""Keep libhdf5's copy of an object away from its chunk caches.

It filters a cached chunk anew, which rounds a lossy one twice and can overrun a buffer. A cache
lasts while any handle of ours has the array open, and nothing empties it safely.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
from h5py import h5d, h5f, h5fd, h5i

from chunkwright.formats.hdf5.libhdf5 import phil
from chunkwright.formats.hdf5.libhdf5.capi import object_header, open_at
from chunkwright.formats.hdf5.libhdf5.native import descriptor_of

_cached: weakref.WeakValueDictionary[int, h5d.DatasetID] = weakref.WeakValueDictionary()


def note_cached(dataset: h5d.DatasetID) -> None:
    """Say that libhdf5 is to decode chunks of this array."""
    with phil:
        _cached[id(dataset)] = dataset


@contextmanager
def uncached(node: Any) -> Iterator[Any]:
    """The object, through an opening of its own if libhdf5 may hold chunks of its file."""
    with phil:
        noted = any(each.valid and each.fileno == node.fileno for each in list(_cached.values()))
    file = h5i.get_file_id(node) if noted else None
    # A file that is read through a Python object shares its caches with no other opening.
    if file is None or file.get_access_plist().get_driver() == h5fd.fileobj_driver:
        yield node
        return
    swmr = bool(file.get_intent() & h5f.ACC_SWMR_READ)
    with open(os.dup(descriptor_of(file)), "rb") as stream, h5py.File(stream, swmr=swmr) as twin:
        yield open_at(twin.id, object_header(node).address)
