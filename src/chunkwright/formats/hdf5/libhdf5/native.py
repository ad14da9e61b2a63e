"""Read-only handles on which HDF5 does its own I/O, each with a cache that is up to date.

HDF5 gives all handles that a process has on one file through one driver a single metadata
cache, however old. So we stay off the default driver, which the caller's own h5py uses, and
share a cache only if it was filled from the same state of the file.
"""

import itertools
import os
import weakref
from collections.abc import Hashable
from ctypes import POINTER, byref, c_int
from functools import cache

import h5py
from h5py import h5f, h5p

from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, call


class _Filling:
    """The state of the file from which one of HDF5's caches was filled."""

    def __init__(self, state: Hashable) -> None:
        self.state = state


_TAGS = itertools.count(2**20 + 1)
_FILLINGS: "weakref.WeakValueDictionary[object, _Filling]" = weakref.WeakValueDictionary()


def open_native(
    path: str, state: Hashable, *, swmr: bool = False, needed: bool = False
) -> h5py.File | None:
    """Open a file whose cache shows `state`, or give None if another state holds the cache.

    With `needed`, the default driver is tried too.
    """
    flags = h5f.ACC_RDONLY | (h5f.ACC_SWMR_READ if swmr else 0)
    for driver in ("log", "sec2") if needed else ("log",):
        with h5py._objects.phil:
            # Only writing uses this size. It comes back to us if the cache is a new one.
            (access := _access(driver)).set_meta_block_size(tag := next(_TAGS))
            try:
                identifier = h5f.open(os.fsencode(path), flags, fapl=access)
            except OSError as error:
                if "already open" in str(error):
                    continue  # Another handle has it in or out of SWMR mode, unlike this one.
                raise
            filling = _FILLINGS.get(number := identifier.fileno)
            if filling is None and _has_new_cache(identifier, tag):
                filling = _FILLINGS[number] = _Filling(state)
            if filling is not None and filling.state == state:
                file = h5py.File(identifier)
                file._filling = filling
                return file
            identifier.close()
    return None


def close_native(file: h5py.File) -> None:
    """Close a handle, without h5py's search for open objects where there are none."""
    with h5py._objects.phil:
        if file.id and h5f.get_obj_count(file.id, h5f.OBJ_ALL | h5f.OBJ_LOCAL) == 1:
            file.id._close()
        else:
            file.close()


def descriptor_of(identifier: h5f.FileID) -> int:
    """The descriptor through which HDF5 reads a file. h5py gives only the default driver's."""
    handle = POINTER(c_int)()
    call("H5Fget_vfd_handle", identifier, DEFAULT, byref(handle))
    return handle.contents.value


def _has_new_cache(identifier: h5f.FileID, tag: int) -> bool:
    alone = h5f.get_obj_count(h5f.OBJ_ALL, h5f.OBJ_ALL & ~h5f.OBJ_DATATYPE) == 1
    return bool(alone or identifier.get_access_plist().get_meta_block_size() == tag)


@cache
def _access(driver: str) -> h5p.PropFAID:
    access = h5p.create(h5p.FILE_ACCESS)
    if driver == "log":
        access.set_fapl_log(b"", 0, 0)  # With nothing to log, it is the default driver's twin.
    else:
        access.set_fapl_sec2()
    return access
