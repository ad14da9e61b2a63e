"""Values on their way into an array: at once if they are in memory, or else a block at a time."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from chunkwright.arrays.bulk import SelectionTarget, copy_into
from chunkwright.arrays.meaning import warn_of_other_meaning
from chunkwright.arrays.stored import StoredArray
from chunkwright.arrays.streams import Stream
from chunkwright.arrays.values import cast, check_is_values, described
from chunkwright.engine.transfer import item_nbytes
from chunkwright.errors import BudgetError, DataError
from chunkwright.model.selection import Selection, select
from chunkwright.model.types import Shape, Values, is_sliceable
from chunkwright.model.units import format_size
from chunkwright.system.memory import shared_map

_SMALL_NBYTES = 4 * 2**20
"""Values up to this size are simply read and cast in one piece."""


def assign(array: StoredArray, key: Any, values: Any, *, blank: bool = False) -> None:
    """Do `array[key] = values`. A `blank` array is new, and is deleted if this fails."""
    session = array._session
    if isinstance(values, StoredArray) and not blank:
        warn_of_other_meaning(array, values)
    if isinstance(values, np.ndarray):
        values = _unmasked(values, array)
        at_hand = values.nbytes <= _SMALL_NBYTES or (
            values.dtype == array.dtype and shared_map(values) is None
        )
    else:
        check_is_values(values, array._label)
        at_hand = not is_sliceable(values) or isinstance(values, np.generic)
    if at_hand:
        _write(array, key, values)
        return
    with session.pending.steps():
        with session.writing():
            layout, label = session.access(array.name).layout, array._label
            selection = select(key, layout.shape, label)
            # A view of no memory checks the shapes as NumPy would, before anything is written.
            selection.gather(np.broadcast_to(np.False_, values.shape), label)
        # The lock is free from here on: the values may come from this file, on other threads.
        if _must_load(array, selection, values):
            _write(array, key, _loaded(values, array))
        else:
            copy_into(SelectionTarget(array, layout, selection), values, session, blank=blank)


def append(array: StoredArray, values: Any, axis: int) -> None:
    """Grow `array` along `axis` by `values`, and shrink it again if they cannot be written."""
    session, name = array._session, array.name
    values = described(values, array.dtype, array._label)
    with session.pending.steps(), ExitStack() as stack:
        with session.writing() as tree:
            shape, before = array.shape, tree.own_shape(name)
            count, start = _appended(array, tuple(values.shape), axis), before[axis]
            if _is_same(array, values):
                values = _loaded(values, array)
            stop = start + (1 if count is None else count)
            after = (*shape[:axis], stop, *shape[axis + 1 :])
            stack.enter_context(session.pending.undoable(lambda: _shrink(array, after, before)))
            session.resize(tree, name, after)
        place = start if count is None else slice(start, stop)
        assign(array, (*[slice(None)] * axis, place), values)


def _shrink(array: StoredArray, grown: Shape, before: Shape) -> bool:
    """Take back an append. False if another thread has appended behind it."""
    with array._session.writing() as tree:
        now = tree.own_shape(array.name)
        if now == grown:
            array._session.resize(tree, array.name, before)
    return now in (grown, before)


def _appended(array: StoredArray, shape: Shape, axis: int) -> int | None:
    """How many steps values of that shape add, or None if they are one step without the axis."""
    own = array.shape
    others = (*own[:axis], *own[axis + 1 :])
    if shape == others:
        return None
    if len(shape) != len(own) or (*shape[:axis], *shape[axis + 1 :]) != others:
        raise DataError(
            f"cannot append values of shape {shape} to {array._label}, of shape {own}, along "
            f"axis {axis}. All other axes must match."
        )
    return shape[axis]


def _write(array: StoredArray, key: Any, values: Any) -> None:
    with array._session.writing():
        access = array._session.access(array.name)
        layout, label = access.layout, access.label
        if layout.dtype == object and select(key, layout.shape, label).scalar:
            values = _in_cell(values, layout.dtype)
        access.write(key, cast(values, layout, label))


def _unmasked(values: Any, array: StoredArray) -> Any:
    """Masked cells become missing ones in netCDF. Other formats have no such thing."""
    if not hasattr(values, "filled") or array._session.tree.format != "netcdf4":
        return values
    fill = np.asarray(array.attrs.get("_FillValue", array.fill_value), array.dtype).reshape(())
    cells = np.full(values.shape, fill)
    np.copyto(cells, values.data, casting="unsafe", where=~np.ma.array(values).recordmask)
    return cells


def _in_cell(value: Any, dtype: np.dtype[Any]) -> Values:
    cell = np.empty((), dtype)
    cell[()] = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    return cell


def _must_load(array: StoredArray, selection: Selection, values: Any) -> bool:
    size = math.prod(values.shape)
    sparse_source = isinstance(values, StoredArray) and size * values.dtype.itemsize > 2**16
    small = size * item_nbytes(values.dtype) <= _SMALL_NBYTES and not sparse_source
    broadcast_stream = isinstance(values, Stream) and size != math.prod(selection.shape)
    return small or broadcast_stream or selection.point_shape is not None or _is_same(array, values)


def _is_same(array: StoredArray, values: Any) -> bool:
    if not isinstance(values, StoredArray) or values._session is not array._session:
        return False
    session = array._session
    identity = session.tree.identity
    return session.reading(lambda: bool(identity(values.name) == identity(array.name)))


def _loaded(values: Any, array: StoredArray) -> Values:
    if isinstance(values, np.ndarray) and values.dtype == array.dtype:
        return values
    nbytes = math.prod(values.shape) * (values.dtype.itemsize + array.dtype.itemsize)
    if nbytes > max(array._session.spare_memory, 4 * _SMALL_NBYTES):
        raise BudgetError(
            f"cannot assign {format_size(nbytes)} to {array._label} within its memory budget: "
            "values that go through index arrays, or come from the array itself, are read whole. "
            "Assign them in parts, or open the file with more memory."
        )
    return np.asarray(values)
