"""Values of any HDF5 type as the C library holds them in memory, with no conversion.

NumPy has no twin for many types (24-bit integers, space-padded text, sequences of records with
references inside), and h5py converts or refuses them. Cells are exact for all.
"""

import ctypes
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t
from h5py._objects import phil

from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, call, has, pointer
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.hyperslabs import spaces
from chunkwright.model.grid import Box
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import KiB, MiB
from chunkwright.system import signals

Cells: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[np.uint8]]
"""The last axis runs over the bytes of one value. Values of variable length are C pointers."""

SMALL_NBYTES = 64 * KiB
"""HDF5 has read an array of this size before the engine has planned how to."""

_RUN_NBYTES = 2 * MiB
_RUN_CELLS = 256
"""Where lengths cannot be told ahead: however short some values are, the next may be long."""

_WEIGHED_CELLS = 2**14

_STORED_NBYTES = 16
_SOFT = 1
_INIT = 0
_NAME = b"chunkwright lengths"
_Conversion = ctypes.PYFUNCTYPE(c_int, c_int64, c_int64, ctypes.POINTER(c_int), *[c_void_p] * 6)


def is_text(type_id: h5t.TypeID) -> bool:
    """Whether the type is a string of variable length."""
    return isinstance(type_id, h5t.TypeStringID) and bool(type_id.is_variable_str())


def is_fixed_size(type_id: h5t.TypeID) -> bool:
    """Whether a value is all in its own bytes, and so means the same in any file."""
    if isinstance(type_id, h5t.TypeCompoundID):
        return all(is_fixed_size(type_id.get_member_type(i)) for i in range(type_id.get_nmembers()))
    if isinstance(type_id, h5t.TypeArrayID):
        return is_fixed_size(type_id.get_super())
    return not (isinstance(type_id, h5t.TypeVlenID | h5t.TypeReferenceID) or is_text(type_id))


def has_references(type_id: h5t.TypeID) -> bool:
    """Whether the type holds a reference, at any depth."""
    return bool(type_id.detect_class(h5t.REFERENCE))


def parts(type_id: h5t.TypeID, cells: Cells) -> Iterator[tuple[h5t.TypeID, Cells]]:
    """Views of the members of records and the items of array types, down to what is neither."""
    if isinstance(type_id, h5t.TypeCompoundID):
        for index in range(type_id.get_nmembers()):
            member, offset = type_id.get_member_type(index), type_id.get_member_offset(index)
            yield from parts(member, cells[..., offset : offset + member.get_size()])
    elif isinstance(type_id, h5t.TypeArrayID):
        item, count = type_id.get_super(), math.prod(type_id.get_array_dims())
        yield from parts(item, cells.reshape(*cells.shape[:-1], count, item.get_size()))
    else:
        yield type_id, cells


def texts(cells: Cells) -> list[bytes]:
    """The strings that cells point at, in row-major order. A null pointer is an empty string."""
    pointers = np.ascontiguousarray(cells)
    strings = (ctypes.c_char_p * math.prod(cells.shape[:-1])).from_address(pointers.ctypes.data)
    return [each or b"" for each in strings[:]]


def sequences(item: h5t.TypeID, cells: Cells) -> Iterator[Cells]:
    """Views of the sequences that cells point at, in row-major order."""
    size = item.get_size()
    for length, address in np.ascontiguousarray(cells).view(np.uintp).reshape(-1, 2).tolist():
        memory = (ctypes.c_char * (length * size)).from_address(address) if length else bytearray()
        yield np.frombuffer(memory, np.uint8).reshape(length, size)


def weight_nbytes(type_id: h5t.TypeID, cells: Cells) -> int:
    """The memory that cells take, with all that they point at."""
    total = cells.nbytes
    for part, view in parts(type_id, cells):
        if is_text(part):
            total += sum(map(len, texts(view)))
        elif isinstance(part, h5t.TypeVlenID):
            item = part.get_super()
            if is_fixed_size(item):
                lengths = np.ascontiguousarray(view).view(np.uintp)[..., 0]
                total += int(lengths.sum()) * item.get_size()
            else:
                total += sum(weight_nbytes(item, each) for each in sequences(item, view))
    return total


@contextmanager
def _room(type_id: h5t.TypeID, shape: Shape) -> Iterator[Cells]:
    """Empty cells. What the library allocates for them is freed on leaving."""
    cells = np.zeros((*shape, type_id.get_size()), np.uint8)
    try:
        yield cells
    finally:
        if cells.size and not is_fixed_size(type_id):
            space = h5s.create_simple((math.prod(shape),))
            reclaim = "H5Treclaim" if has("H5Treclaim") else "H5Dvlen_reclaim"  # Before HDF5 1.12.
            call(reclaim, type_id, space, DEFAULT, pointer(cells))


@contextmanager
def attribute_cells(attribute: h5a.AttrID, type_id: h5t.TypeID) -> Iterator[Cells]:
    """Read an attribute. What the cells point at is freed on leaving."""
    shape: Shape | None = attribute.shape
    with _room(type_id, (0,) if shape is None else shape) as cells:
        if cells.size:
            call("H5Aread", attribute, type_id, pointer(cells))
        yield cells


def write_attribute(attribute: h5a.AttrID, type_id: h5t.TypeID, cells: Cells) -> None:
    if cells.size:
        call("H5Awrite", attribute, type_id, pointer(cells))


@contextmanager
def fill_cells(dcpl: h5p.PropDCID, type_id: h5t.TypeID) -> Iterator[Cells]:
    """The fill value; zeros where it is undefined."""
    with _room(type_id, ()) as cells:
        if dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            call("H5Pget_fill_value", dcpl, type_id, pointer(cells))
        yield cells


def copy_fill(source: h5p.PropDCID, target: h5p.PropDCID, type_id: h5t.TypeID) -> None:
    defined = source.fill_value_defined()
    if defined != h5d.FILL_VALUE_DEFAULT:
        with fill_cells(source, type_id) as cells:
            write_fill(target, type_id, None if defined == h5d.FILL_VALUE_UNDEFINED else cells)


def write_fill(dcpl: h5p.PropDCID, type_id: h5t.TypeID, cells: Cells | None) -> None:
    call("H5Pset_fill_value", dcpl, type_id, None if cells is None else pointer(cells))


@contextmanager
def array_cells(
    dataset: h5d.DatasetID, type_id: h5t.TypeID, box: Box, label: str
) -> Iterator[Cells]:
    """Read a box. What the cells point at is freed on leaving."""
    with _room(type_id, box.shape) as cells:
        with translated("read", label):
            call("H5Dread", dataset, type_id, *spaces(dataset, box), DEFAULT, pointer(cells))
        yield cells


def write_array(dataset: h5d.DatasetID, type_id: h5t.TypeID, box: Box, cells: Cells) -> None:
    call("H5Dwrite", dataset, type_id, *spaces(dataset, box), DEFAULT, pointer(cells))


def chunk_cells(dataset: h5d.DatasetID) -> int:
    """How many cells a chunk has; 0 if the array is not chunked."""
    dcpl = dataset.get_create_plist()
    return math.prod(dcpl.get_chunk()) if dcpl.get_layout() == h5d.CHUNKED else 0


class Pace:
    """Cuts boxes of the first of `datasets` into runs that take little memory."""

    def __init__(self, *datasets: h5d.DatasetID) -> None:
        self._dataset = datasets[0]
        # Each run may decode its chunk again, so a long chunk is allowed long runs.
        filtered = (each for each in datasets if each.get_create_plist().get_nfilters())
        self._most = max([_RUN_CELLS, *(chunk_cells(each) // 64 for each in filtered)])
        self._cells = 4

    def runs(self, boxes: Iterable[Box]) -> Iterator[Box]:
        for box in boxes:
            done, size = 0, box.size
            while done < size:
                stretch = _run(box, done, _WEIGHED_CELLS)
                yield from self._runs_in(stretch)
                done += stretch.size

    def _runs_in(self, box: Box) -> Iterator[Box]:
        lengths = cell_nbytes(self._dataset, box) if box.size > 1 else None
        totals = None if lengths is None else np.concatenate([[0], np.cumsum(lengths)])
        done, size = 0, box.size
        while done < size:
            count = self._cells
            if totals is not None:
                stop = np.searchsorted(totals, totals[done] + _RUN_NBYTES, "right") - 1
                count = max(min(count, int(stop) - done), 1)
            run = _run(box, done, count)
            yield run
            done += run.size

    def learn(self, type_id: h5t.TypeID, cells: Cells) -> None:
        """Size the next run by the one just read."""
        fitting = math.prod(cells.shape[:-1]) * _RUN_NBYTES // weight_nbytes(type_id, cells)
        self._cells = max(1, min(fitting, 4 * self._cells, self._most))


def _run(box: Box, first: int, cells: int) -> Box:
    """The largest box of at most `cells` that goes on in row-major order from cell `first`."""
    start, shape, step = list(box.start), [1] * len(box.start), 1
    for axis, length in reversed(list(enumerate(box.shape))):
        first, index = divmod(first, length)
        start[axis] += index
        shape[axis] = max(1, min(length - index, cells // step))
        step = step * length if shape[axis] == length else cells + 1
    return Box.at(start, shape)


def cell_nbytes(dataset: h5d.DatasetID, box: Box) -> Values | None:
    """The bytes that each cell of `box` points at. None for what is nested or cannot be read.

    A cell of variable length is stored as a count of items and an address in a heap. libhdf5 has no
    call that gives the counts, but it hands over the stored bytes through a conversion that does
    nothing, and so takes care of chunks, filters and virtual arrays.
    """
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
    if is_text(type_id):
        return _bits(), [1]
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
