"""Values on their way into an array: at once if they are in memory, or else a block at a time."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from chunkwright.arrays.array import Array
from chunkwright.arrays.creation import checked_dtype
from chunkwright.arrays.streams import Stream
from chunkwright.arrays.views import SelectionTarget, SlicedSource, cast
from chunkwright.engine.access import open_access
from chunkwright.engine.transfer import Transfer, item_nbytes
from chunkwright.errors import BudgetError, DataError
from chunkwright.formats.backing import Backing
from chunkwright.geometry.selection import Selection, select
from chunkwright.geometry.types import Values
from chunkwright.units import format_size

_SMALL_NBYTES = 4 * 2**20
"""Values up to this size are simply read and cast in one piece."""


def described(data: Any, dtype: Any, label: str) -> Any:
    """`data` as something with a shape and a dtype."""
    if _is_sliceable(data):
        return data
    wanted = None if dtype is None else checked_dtype(dtype, label)
    try:
        return np.asarray(data, wanted)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"cannot make an array of the values for {label}: {error}") from None


def assign(array: Array, key: Any, values: Any, *, blank: bool = False) -> None:
    """`blank` says that the array is new, and will be deleted if this fails."""
    session = array._session
    with session.writing():
        access = session.access(array.name)
        layout, label = access.layout, access.label
        if _is_at_hand(values, layout.dtype):
            one_cell = layout.dtype == object and select(key, layout.shape, label).scalar
            access.write(
                key, _in_cell(values, layout.dtype) if one_cell else cast(values, layout, label)
            )
            return
        selection = select(key, layout.shape, label)
        # A view of no memory checks the shapes as NumPy would, before anything is read or written.
        selection.gather(np.broadcast_to(np.False_, values.shape), label)
    # The lock is free from here on: the values may come from this same file, on other threads.
    if _must_load(array, selection, values):
        assign(array, key, _loaded(values, array))
        return
    target = SelectionTarget(array, layout, selection)
    try:
        with ExitStack() as stack:
            source: Backing
            if isinstance(values, Stream):
                source = stack.enter_context(values._backing(target, session, in_order=blank))
            else:
                source = SlicedSource(values, target.layout)
            ends = open_access(source, session.workers), open_access(target, session.workers)
            Transfer(*ends, blank=blank).run_within(session.spare_memory, session.scratch)
    except BaseException:
        if target.written:
            session.fail()
        raise


def append(array: Array, values: Any, axis: int) -> None:
    session = array._session
    with session.writing() as tree:
        old, values = array.shape, described(values, array.dtype, array._label)
        shape = tuple(values.shape)
        others = (*old[:axis], *old[axis + 1 :])
        if shape != others and (len(shape), *shape[:axis], *shape[axis + 1 :]) != (
            len(old),
            *others,
        ):
            raise DataError(
                f"cannot append values of shape {shape} to {array._label}, of shape {old}, along "
                f"axis {axis}. All other axes must match."
            )
        start = tree.own_shape(array.name)[axis]
        stop = start + (1 if shape == others else shape[axis])
        if _is_same(array, values):
            values = _loaded(values, array)
        session.resize(tree, array.name, (*old[:axis], max(stop, old[axis]), *old[axis + 1 :]))
    with session.undoable(lambda: array.resize(old)):
        assign(
            array, (*[slice(None)] * axis, start if shape == others else slice(start, stop)), values
        )


def _is_sliceable(values: Any) -> bool:
    return hasattr(values, "shape") and isinstance(getattr(values, "dtype", None), np.dtype)


def _is_at_hand(values: Any, dtype: np.dtype[Any]) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype == dtype or values.nbytes <= _SMALL_NBYTES
    return not _is_sliceable(values) or isinstance(values, np.generic)


def _in_cell(value: Any, dtype: np.dtype[Any]) -> Values:
    cell = np.empty((), dtype)
    cell[()] = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    return cell


def _must_load(array: Array, selection: Selection, values: Any) -> bool:
    size = math.prod(values.shape)
    sparse_source = isinstance(values, Array) and size * values.dtype.itemsize > 2**16
    small = size * item_nbytes(values.dtype) <= _SMALL_NBYTES and not sparse_source
    broadcast_stream = isinstance(values, Stream) and size != math.prod(selection.shape)
    return small or broadcast_stream or selection.point_shape is not None or _is_same(array, values)


def _is_same(array: Array, values: Any) -> bool:
    if not isinstance(values, Array) or values._session is not array._session:
        return False
    tree = array._session.tree
    return bool(tree.identity(values.name) == tree.identity(array.name))


def _loaded(values: Any, array: Array) -> Values:
    nbytes = math.prod(values.shape) * (values.dtype.itemsize + array.dtype.itemsize)
    if nbytes > max(array._session.spare_memory, 4 * _SMALL_NBYTES):
        raise BudgetError(
            f"cannot assign {format_size(nbytes)} to {array._label} within its memory budget: "
            "values that go through index arrays, or come from the array itself, are read whole. "
            "Assign them in parts, or open the file with more memory."
        )
    layout = array._session.reading(lambda: array._session.access(array.name).layout)
    return layout.shown(cast(np.asarray(values), layout, array._label))  # type: ignore[no-any-return]
