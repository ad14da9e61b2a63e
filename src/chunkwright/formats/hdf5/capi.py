"""The few calls of libhdf5 that h5py does not wrap, or wraps with a conversion in the way.

They go to the very library that h5py has loaded, under h5py's lock, with h5py's identifiers.
"""

import ctypes
from functools import cache
from typing import Any

import h5py
from h5py._objects import phil

_DONT_FILTER_PARTIAL_CHUNKS = 0x0002


@cache
def _library() -> ctypes.PyDLL:
    # A look-up in one of h5py's extensions also searches the libraries that it links.
    return ctypes.PyDLL(h5py.h5p.__file__)


def _call(name: str, *arguments: Any) -> int:
    """Call a function that returns a status. h5py's objects stand for their identifiers."""
    plain = [ctypes.c_int64(each.id) if hasattr(each, "id") else each for each in arguments]
    with phil:
        status: int = getattr(_library(), name)(*plain)
    if status < 0:
        raise OSError(f"{name} failed")
    return status


def edge_chunks_unfiltered(dcpl: h5py.h5p.PropDCID) -> bool | None:
    """Whether chunks that reach past the array skip the filters. None if HDF5 cannot be asked."""
    options = ctypes.c_uint()
    try:
        _call("H5Pget_chunk_opts", dcpl, ctypes.byref(options))
    except (OSError, AttributeError):
        return None
    return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)


def raw_fill(dcpl: h5py.h5p.PropDCID, type_id: h5py.h5t.TypeID) -> bytes:
    """The bytes of the fill value in a type of fixed size; zeros where it is undefined."""
    buffer = ctypes.create_string_buffer(type_id.get_size())
    if dcpl.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        _call("H5Pget_fill_value", dcpl, type_id, buffer)
    return buffer.raw
