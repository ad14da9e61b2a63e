"""How long the strings and sequences of an HDF5 array are, without reading them.

A cell of variable length is stored as a count of items and an address in a heap. libhdf5 has no
call that gives the counts, but it hands over the stored bytes through a conversion that does
nothing, and so takes care of chunks, filters and virtual arrays.
"""

import ctypes
from ctypes import c_int, c_int64, c_void_p
from functools import cache

import numpy as np
from h5py import h5d, h5t
from h5py._objects import phil
from numpy.typing import NDArray

from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, call, has, pointer
from chunkwright.formats.hdf5.libhdf5.hyperslabs import spaces
from chunkwright.model.grid import Box
from chunkwright.system import signals

_STORED_NBYTES = 16
_SOFT = 1
_INIT = 0
_NAME = b"chunkwright lengths"
_Conversion = ctypes.PYFUNCTYPE(c_int, c_int64, c_int64, ctypes.POINTER(c_int), *[c_void_p] * 6)


def cell_nbytes(dataset: h5d.DatasetID, box: Box) -> NDArray[np.int64] | None:
    """The bytes that each cell of `box` points at. None for what is nested or cannot be read."""
    if not has("H5Tregister") or (twin := _twin(dataset.get_type())) is None:
        return None
    type_id, item_nbytes = twin
    stored = np.zeros((*box.shape, len(item_nbytes), _STORED_NBYTES // 4), "<u4")
    leave = _Conversion(_convert_nothing)
    conversion = (_SOFT, _NAME, h5t.vlen_create(h5t.STD_U8LE), _bits(), leave)
    with signals.deferred, phil:
        call("H5Tregister", *conversion)
        try:
            call("H5Dread", dataset, type_id, *spaces(dataset, box), DEFAULT, pointer(stored))
        except OSError:
            return None
        finally:
            call("H5Tunregister", _SOFT, _NAME, c_int64(-1), c_int64(-1), leave)
    return np.asarray(stored[..., 0] @ np.array(item_nbytes, np.int64))


def _twin(type_id: h5t.TypeID) -> tuple[h5t.TypeID, list[int]] | None:
    """A type of only the parts of variable length, as stored, and the size of an item of each."""
    if isinstance(type_id, h5t.TypeStringID):
        return (_bits(), [1]) if type_id.is_variable_str() else None
    if isinstance(type_id, h5t.TypeVlenID):
        return _bits(), [type_id.get_super().get_size()]
    if not isinstance(type_id, h5t.TypeCompoundID):
        return None
    twins = {
        type_id.get_member_name(index): twin
        for index in range(type_id.get_nmembers())
        if (twin := _twin(type_id.get_member_type(index)))
    }
    if not twins:
        return None
    record = h5t.create(h5t.COMPOUND, sum(member.get_size() for member, _ in twins.values()))
    sizes: list[int] = []
    for name, (member, item_nbytes) in twins.items():
        record.insert(name, len(sizes) * _STORED_NBYTES, member)
        sizes += item_nbytes
    return record, sizes


@cache
def _bits() -> h5t.TypeID:
    """An opaque cell. Nothing else converts variable lengths to bits, so we displace nothing."""
    bits = h5t.STD_B8LE.copy()
    bits.set_size(_STORED_NBYTES)
    return bits


def _convert_nothing(
    source: int, target: int, command: "ctypes._Pointer[c_int]", *_: object
) -> int:
    """Leave the stored bytes as they are. It turns down the smaller cells of short addresses."""
    fits = command[0] != _INIT or call("H5Tget_size", c_int64(source)) == _STORED_NBYTES
    return 0 if fits else -1
