"""The calls of libhdf5 that h5py does not wrap, or wraps with a conversion in the way.

They go to the very library that h5py has loaded, under h5py's lock, with h5py's identifiers.
A failure is an OSError with the library's own words, as it is in h5py. A function that this libhdf5
lacks is a MissingDependencyError, so a caller with another way asks `has` first.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5i, h5o, h5p, h5r, h5s, h5t
from h5py._objects import ObjectID, phil

from chunkwright.errors import MissingDependencyError
from chunkwright.model.types import Buffer, Cell, Values

DEFAULT = c_int64(0)
"""The default property list, or the whole of a dataspace."""

_DONT_FILTER_PARTIAL_CHUNKS = 0x0002
_BASIC_AND_HEADER_INFO = 0x0001 | 0x0008
_RAW = 3


class _ErrorRecord(ctypes.Structure):
    _fields_ = (
        ("codes", c_int64 * 3),
        ("line", c_uint),
        ("place", c_char_p * 2),
        ("description", c_char_p),
    )


class _ObjectInfo(ctypes.Structure):
    _fields_ = (
        ("file_number", ctypes.c_ulong),
        ("address", c_uint64),
        ("unused", c_uint64 * 6),
        ("version", c_uint),
        ("room", c_uint64 * 16),
    )


_ErrorVisitor = ctypes.PYFUNCTYPE(c_int, c_uint, ctypes.POINTER(_ErrorRecord), c_void_p)


def _library() -> ctypes.PyDLL:
    # A look-up in one of h5py's extensions also searches the libraries that it links.
    return ctypes.PyDLL(h5py.h5p.__file__)


@cache
def has(name: str) -> bool:
    """Whether this libhdf5 exports a symbol."""
    return hasattr(_library(), name)


@cache
def _function(name: str, returns: Any) -> Any:
    if not has(name):
        raise MissingDependencyError(
            f"this job needs {name}, which h5py's libhdf5 {h5py.version.hdf5_version} lacks. "
            "Install h5py from a wheel, or build it against HDF5 1.14 or later.",
            name=name,
        )
    function = _library()[name]
    function.restype = returns
    return function


def call(name: str, *arguments: Any, returns: Any = c_int) -> int:
    """Call a function whose result is negative on failure. h5py's objects stand for their ids."""
    plain = [c_int64(each.id) if isinstance(each, ObjectID) else each for each in arguments]
    with phil:
        result: int = _function(name, returns)(*plain)
        if result < 0:
            raise OSError(_last_error() or f"{name} failed")
    return result


def opened(name: str, *arguments: Any) -> ObjectID:
    """Call a function that returns a new identifier, and let h5py own that."""
    identifier = call(name, *arguments, returns=c_int64)
    with phil:
        if _function("H5Iget_type", c_int)(c_int64(identifier)) == h5i.DATASPACE:
            return h5s.SpaceID(identifier)
        return h5i.wrap_identifier(identifier)


def pointer(memory: Values) -> c_void_p:
    return c_void_p(memory.ctypes.data)


def _last_error() -> str:
    descriptions = []

    def visit(depth: int, error: Any, _: Any) -> int:
        descriptions.append((error.contents.description or b"").decode(errors="replace"))
        return 0

    _function("H5Ewalk2", c_int)(DEFAULT, 0, _ErrorVisitor(visit), None)
    return descriptions[0] if descriptions else ""


def edge_chunks_unfiltered(dcpl: h5p.PropDCID) -> bool | None:
    """Whether chunks that reach past the array skip the filters. None if HDF5 cannot be asked."""
    if not has("H5Pget_chunk_opts"):
        return None
    options = c_uint()
    try:
        call("H5Pget_chunk_opts", dcpl, byref(options))
    except OSError:
        return None
    return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)


def raw_fill(dcpl: h5p.PropDCID, type_id: h5t.TypeID) -> bytes:
    """The bytes of the fill value in a type of fixed size; zeros where it is undefined."""
    buffer = ctypes.create_string_buffer(type_id.get_size())
    if dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        call("H5Pget_fill_value", dcpl, type_id, buffer)
    return buffer.raw


def read_chunk(dataset: h5d.DatasetID, corner: Cell, likely_nbytes: int) -> tuple[int, Buffer]:
    """A chunk's mask and bytes. h5py overruns its buffer if an unfiltered chunk is too long."""
    if not has("H5Dread_chunk2"):
        found: tuple[int, bytes] = dataset.read_direct_chunk(corner)
        return found
    where, mask, nbytes = (c_uint64 * len(corner))(*corner), c_uint(), c_size_t(likely_nbytes)
    while True:
        room = np.empty(nbytes.value, np.uint8)
        call("H5Dread_chunk2", dataset, DEFAULT, where, byref(mask), pointer(room), byref(nbytes))
        if nbytes.value <= room.size:
            return mask.value, room.data[: nbytes.value]


def stored_nbytes(dataset: h5d.DatasetID, corner: Sequence[int]) -> int | None:
    """A chunk's size: 0 if the array has no index yet, and None if the index lacks the chunk."""
    where, nbytes = (c_uint64 * len(corner))(*corner), c_uint64()
    try:
        call("H5Dget_chunk_storage_size", dataset, where, byref(nbytes))
    except OSError:
        return None
    return nbytes.value


def unfiltered_nbytes(dataset: h5d.DatasetID, corner: Cell) -> int | None:
    """As `stored_nbytes`, but the size that `read_chunk` would find for a chunk with no filter."""
    if not has("H5Dread_chunk2"):
        return stored_nbytes(dataset, corner)
    where, mask, nbytes = (c_uint64 * len(corner))(*corner), c_uint(), c_size_t()
    try:
        call("H5Dread_chunk2", dataset, DEFAULT, where, byref(mask), None, byref(nbytes))
    except OSError:
        return None
    return nbytes.value


class ObjectHeader(NamedTuple):
    file_number: int
    """It changes when the file is closed and opened again, and is never used twice."""
    address: int
    version: int


def object_header(node: ObjectID) -> ObjectHeader:
    """Where an object lies. `h5o.get_info` would walk the whole chunk index to tell."""
    if not has("H5Oget_info2"):  # It is deprecated, and a build may leave it out.
        slow = h5o.get_info(node)
        return ObjectHeader(slow.fileno, slow.addr, slow.hdr.version)
    info = _ObjectInfo()
    call("H5Oget_info2", node, byref(info), _BASIC_AND_HEADER_INFO)
    return ObjectHeader(info.file_number, info.address, info.version)


def open_at(anywhere: ObjectID, address: int) -> ObjectID:
    """The object at an address of the file that holds `anywhere`."""
    return opened("H5Rdereference2", anywhere, DEFAULT, h5r.OBJECT, byref(c_uint64(address)))


def comment(node: ObjectID) -> bytes:
    """An object's comment, however long."""
    length = call("H5Oget_comment", node, None, c_size_t(0), returns=ctypes.c_ssize_t)
    if not length:
        return b""
    buffer = ctypes.create_string_buffer(length + 1)
    call("H5Oget_comment", node, buffer, c_size_t(length + 1), returns=ctypes.c_ssize_t)
    return buffer.value


def create_attribute(
    node: ObjectID, name: bytes, type_id: h5t.TypeID, space: h5s.SpaceID, name_charset: int
) -> h5a.AttrID:
    """Create an attribute whose name has a character set. h5py marks every name as ASCII."""
    if name_charset == h5t.CSET_ASCII:
        return h5a.create(node, name, type_id, space)
    kind = ctypes.cast(_function("H5P_CLS_ATTRIBUTE_CREATE_ID_g", None), ctypes.POINTER(c_int64))
    acpl = c_int64(call("H5Pcreate", kind.contents, returns=c_int64))
    try:
        call("H5Pset_char_encoding", acpl, name_charset)
        return opened("H5Acreate2", node, name, type_id, space, acpl, DEFAULT)
    finally:
        call("H5Pclose", acpl)


def commit_unnamed(file: ObjectID, type_id: h5t.TypeID, tcpl: h5p.PropTCID) -> None:
    """Store a type in a file. It stays there if a link or an object refers to it when it closes."""
    call("H5Tcommit_anon", file, type_id, tcpl, DEFAULT)


def set_oldest_format(file: h5f.FileID, version: int) -> None:
    """Write objects from now on in no older a format than that of an `h5f.LIBVER_` version."""
    call("H5Fset_libver_bounds", file, version, h5f.LIBVER_LATEST)


@contextmanager
def oldest_format(file: h5f.FileID, version: int) -> Iterator[None]:
    """`set_oldest_format`, for the objects that are made within the block."""
    before = file.get_access_plist().get_libver_bounds()[0]
    set_oldest_format(file, version)
    try:
        yield
    finally:
        set_oldest_format(file, before)


def free_sections(file: h5f.FileID, *, raw_only: bool = False) -> list[tuple[int, int]]:
    """The address and length of each gap in a file, or of those that are kept for values."""
    kind = _RAW if raw_only else 0
    count = call("H5Fget_free_sections", file, kind, c_size_t(0), None, returns=ctypes.c_ssize_t)
    sections = np.zeros((count, 2), np.uint64)
    if count:
        call("H5Fget_free_sections", file, kind, c_size_t(count), pointer(sections))
    return [(address, nbytes) for address, nbytes in sections.tolist()]
