"""A held dataset's values, with h5py's meanings.

Each function tries the engine, where that gives just what h5py would. Otherwise it brings the file
up to date and calls h5py, which so has the last word on every odd case and every error.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from chunkwright.arrays.held_indexes import Index, common_index
from chunkwright.arrays.held_session import Handle
from chunkwright.engine.access import Access
from chunkwright.formats.h5py_objects import converted, converts, note_cached
from chunkwright.model.grid import Box
from chunkwright.model.indexing import plain_index
from chunkwright.model.types import Values

T = TypeVar("T")


def read(handle: Handle, key: Any, dtype: Any) -> Any:
    found = handle.session.reading(handle.session.leaving_nothing, _read, handle, key, dtype)
    if found is None:
        return _read_by_library(handle, lambda node: node.__getitem__(key, dtype))
    return found


def read_all(handle: Handle, dtype: Any) -> Any:
    found = handle.session.reading(handle.session.leaving_nothing, _read, handle, (), dtype)
    return _read_by_library(handle, lambda node: node.__array__(dtype)) if found is None else found


def read_into(handle: Handle, key: Any, out: Any, out_key: Any) -> None:
    def by_engine() -> bool:
        part = _part(out, out_key)
        if part is None or not part.flags.writeable or (access := _access(handle)) is None:
            return False
        index = common_index(() if key is None else key, access.layout.shape)
        if index is None or index.shape != part.shape:
            return False
        plain = plain_index(index.terms, access.layout.shape, access.layout.chunks)
        if plain is not None and part.dtype == access.layout.dtype:
            dropped = [axis for axis, term in enumerate(index.terms) if type(term) is int]
            access.read_box(Box.at(*plain[:2]), np.expand_dims(part, dropped))
        elif converts(access.layout.dtype, part.dtype):
            part[...] = _indexed(access, index, part.dtype)
        else:
            return False
        return True

    if not handle.session.reading(handle.session.leaving_nothing, by_engine):
        _read_by_library(handle, lambda node: node.read_direct(out, key, out_key))


def write(handle: Handle, key: Any, values: Any) -> None:
    if not handle.changing(_write, handle, key, values):
        _write_by_library(handle, lambda node: node.__setitem__(key, values))


def write_from(handle: Handle, key: Any, values: Any, values_key: Any) -> None:
    part = _part(values, values_key)
    if part is None or not handle.changing(_write, handle, () if key is None else key, part):
        _write_by_library(handle, lambda node: node.write_direct(values, values_key, key))


def resize(handle: Handle, size: Any, axis: int | None) -> None:
    """Resize, and keep held the chunks that appends are filling."""
    session = handle.session

    def plan(node: Any) -> tuple[int, ...] | None:
        if not session.writable or not handle.array.plain or node.chunks is None:
            return None
        old = node.shape
        try:
            new = size if axis is None else (*old[:axis], size, *old[axis + 1 :])
            shape = tuple(map(operator.index, new))
        except TypeError:
            return None
        return shape if len(shape) == len(old) and 0 <= (axis or 0) < len(old) else None

    def by_engine() -> bool:
        if (shape := handle.read(plan)) is not None:
            session.arrays.resize(session.tree, handle.array, shape)
        return shape is not None

    if not handle.changing(by_engine):
        _write_by_library(handle, lambda node: node.resize(size, axis))


def _access(handle: Handle) -> Access | None:
    session, array = handle.session, handle.array
    if session.lent and session.writable:
        array.fast = None
    if (fast := array.fast) is None:
        fast = handle.read(lambda _: session.held_tree.is_fast(array))
    return session.access(array) if fast else None


def _read(handle: Handle, key: Any, dtype: Any) -> Any:
    if (access := _access(handle)) is None:
        return None
    dtype = None if dtype is None else np.dtype(dtype)
    if dtype is not None and not converts(access.layout.dtype, dtype):
        return None
    index = common_index(key, access.layout.shape)
    return None if index is None else _indexed(access, index, dtype)


def _indexed(access: Access, index: Index, dtype: np.dtype[Any] | None) -> Any:
    values = access.read(index.terms)
    if index.listed_shape is not None:
        values = np.ascontiguousarray(values.reshape(index.shape))
    return values if dtype is None else converted(np.asarray(values), dtype)[()]


def _write(handle: Handle, key: Any, values: Any) -> bool:
    if not handle.session.writable or (access := _access(handle)) is None:
        return False
    dtype = access.layout.dtype
    if (index := common_index(key, access.layout.shape)) is None:
        return False
    if not isinstance(values, np.ndarray) and dtype.kind == "S":
        return False
    values = np.asarray(values, None if isinstance(values, np.ndarray) else dtype)
    if not converts(values.dtype, dtype) or not _fits(values.shape, index):
        return False
    values = converted(values, dtype)
    if index.listed_shape is not None:
        values = values.reshape(index.listed_shape)
    elif values.ndim > len(index.shape):
        values = values.reshape(values.shape[values.ndim - len(index.shape) :])
    access.write(index.terms, values)
    return True


def _fits(shape: tuple[int, ...], index: Index) -> bool:
    """h5py broadcasts as NumPy does, but not to a list of positions."""
    if index.listed_shape is not None:
        return shape == index.shape
    wanted = (1,) * (len(shape) - len(index.shape)) + index.shape
    return all(n in (1, m) for n, m in zip(shape[::-1], wanted[::-1], strict=False))


def _part(array: Any, key: Any) -> Values | None:
    """The view that `key` takes of a caller's array, if h5py would take that array as it is."""
    if type(array) is not np.ndarray or not array.flags.c_contiguous:
        return None
    index = common_index(() if key is None else key, array.shape)
    return None if index is None or index.listed_shape else array[(*index.terms, ...)]


def _read_by_library(handle: Handle, call: Callable[[Any], T]) -> T:
    def run() -> T:
        if handle.session.writable and _may_show_held_chunks(handle):
            handle.session.store_held()
        elif not handle.session.writable:
            handle.read(lambda node: note_cached(node.id))
        return handle.read(call)

    return handle.session.reading(run)


def _write_by_library(handle: Handle, call: Callable[[Any], None]) -> None:
    def run() -> None:
        if handle.session.writable and _may_show_held_chunks(handle):
            handle.session.forget()
        handle.array.fast = None
        handle.change(call)

    handle.changing(run)


def _may_show_held_chunks(handle: Handle) -> bool:
    return handle.array.plain or handle.read(operator.attrgetter("is_virtual"))
