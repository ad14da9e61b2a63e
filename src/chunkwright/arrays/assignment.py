"""Values on their way into an array: at once if they are in memory, or else a block at a time."""

import math
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from chunkwright.arrays.fields import split_fields
from chunkwright.arrays.generated import Generated
from chunkwright.arrays.meaning import warn_of_other_meaning
from chunkwright.arrays.session import Session
from chunkwright.arrays.stored import StoredArray
from chunkwright.arrays.streams import Stream
from chunkwright.arrays.values import cast, check_is_values, described, with_fields
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer, item_nbytes
from chunkwright.errors import BudgetError, DataError, ReadOnlyError
from chunkwright.model.backing import Backing, Layout, RegionBacking
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.selection import Selection, select
from chunkwright.model.types import Coords, Shape, Values, is_sliceable
from chunkwright.model.units import format_size
from chunkwright.planning.strategy import Strategy, choose_strategy
from chunkwright.system.memory import release_pages, shared_map
from chunkwright.views.dask.allowance import allow, is_dask_array

_SMALL_NBYTES = 4 * 2**20
"""Values up to this size are read and cast in one piece."""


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
            _copy_into(_SelectionTarget(array, layout, selection), values, session, blank=blank)


def assign_fields(array: StoredArray, key: Any, values: Any) -> None:
    """Write the fields that `key` names, and keep the others. A large box goes slab by slab."""
    label, dtype = array._label, array.dtype
    names, rest = split_fields(key, dtype, label)
    values = np.asarray(values) if is_sliceable(values) else values
    # Under the lock, or another thread's write to another field of these records could be lost.
    with array._session.writing():
        selection = select(rest, array.shape, label)
        box, most = selection.box, _SMALL_NBYTES // dtype.itemsize
        forwards = all(span.step == 1 for span in selection.ranges.values())
        if box is None or box.size <= most or not forwards or dtype.hasobject:
            _write(array, rest, with_fields(np.array(array[rest], dtype), names, values, label))
            return
        field = dtype[names]
        try:
            cells = np.broadcast_to(np.asarray(values, field.base), selection.shape + field.shape)
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"cannot write those values to {names!r} of {label}: {error}") from None
        cells = cells.reshape(box.shape + field.shape)
        for piece in Grid(array.shape, array._session.access(array.name).layout.chunks).within(
            box, most
        ):
            part = cells[piece.relative_to(box.start).slices]
            _write(array, piece.slices, with_fields(array[piece.slices], names, part, label))


def append(array: StoredArray, values: Any, axis: int) -> None:
    """Grow `array` along `axis` by `values`, and shrink it again if they cannot be written."""
    session, name = array._session, array.name
    values = described(values, array.dtype, array._label)
    with session.pending.steps(), ExitStack() as stack:
        with session.writing() as tree:
            session.check_unclaimed(name)
            shape, before = array.shape, tree.own_shape(name)
            count, start = _appended(array, tuple(values.shape), axis), before[axis]
            if _is_same(array, values):
                values = _loaded(values, array)
            stop = start + (1 if count is None else count)
            after = (*shape[:axis], stop, *shape[axis + 1 :])
            stack.enter_context(session.pending.undoable(lambda: _shrink(array, after, before)))
            session.arrays.resize(tree, name, after)
        place = start if count is None else slice(start, stop)
        assign(array, (*[slice(None)] * axis, place), values)


def _shrink(array: StoredArray, grown: Shape, before: Shape) -> bool:
    """Take back an append. False if another thread has appended behind it."""
    with array._session.writing() as tree:
        now = tree.own_shape(array.name)
        if now == grown:
            array._session.arrays.resize(tree, array.name, before)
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
    if not hasattr(values, "filled") or not CAPABILITIES[array._session.tree.format].masks:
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


class _SlicedSource(RegionBacking):
    """Anything with a shape, a dtype and slicing, broadcast and cast to fit `into`."""

    in_file = False

    def __init__(self, values: Any, into: RegionBacking) -> None:
        self._values, self._map = values, shared_map(values)
        target, self._target_label = into.layout, into.label
        self.label = f"the values of shape {tuple(values.shape)} to {into.label}"
        shape, chunks = target.shape, _chunks_of(values)
        self._as_it_is = isinstance(values, StoredArray) and values.shape == shape
        if isinstance(values, Generated | np.ndarray) and self._map is None:
            chunks = target.chunks
        elif chunks is None or tuple(values.shape) != shape:
            order = -1 if self._map is not None and values.flags.fnc else 1
            chunks = slab(shape[::order], 2**16 // max(target.dtype.itemsize, 1))[::order]
        self.layout = Layout(shape, target.dtype, chunks, target.fill)
        self.concurrent_reads = isinstance(values, Generated | np.ndarray)
        # Ours and Dask's read a large box on all cores.
        self.whole_boxes = isinstance(values, StoredArray) or hasattr(values, "dask")

    def read(self, box: Box, out: Values) -> None:
        # The source makes a copy or two of what it is asked for, which the budget does not count.
        cells = max(box.size // 8, _SMALL_NBYTES // max(out.itemsize, 1))
        for piece in self.layout.grid.within(box, cells):
            self._read_piece(piece, piece.of(out, box.start))

    def _read_piece(self, box: Box, out: Values) -> None:
        own = tuple(self._values.shape)
        spans = [slice(None)] * (len(own) - len(box.start)) + list(box.slices)
        key = [
            slice(None) if n == 1 else span for n, span in zip(own[::-1], spans[::-1], strict=False)
        ]
        out[...] = cast(self._values[tuple(key[::-1])], self.layout, self._target_label)
        if self._map is not None:
            release_pages(self._map)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written")

    def stored(self) -> Coords | None:
        if not self._as_it_is or self._values.chunks is None:
            return None
        session = self._values._session
        access = session.reading(session.access, self._values.name)
        same = access.layout.dtype == self.layout.dtype and not self.layout.dtype.hasobject
        if not same or access.layout.fill.tobytes() != self.layout.fill.tobytes():
            return None
        found: Coords | None = session.reading(lambda: session.access(self._values.name).stored())
        return found


class _SelectionTarget(RegionBacking):
    """The cells of an array that a selection without index arrays names, in its result's shape."""

    whole_boxes = True

    def __init__(self, array: StoredArray, layout: Layout, selection: Selection) -> None:
        self._array, self._selection = array, selection
        self.label, self.written = array._label, False
        # Both shapes have the same lengths above 1 in the same order; that pairs their axes.
        long_axes = iter([axis for axis, span in selection.ranges.items() if len(span) != 1])
        self._axes = [None if length == 1 else next(long_axes) for length in selection.shape]

        def seen(unit: Shape) -> Shape:
            steps = {axis: abs(span.step) for axis, span in selection.ranges.items()}
            return tuple(1 if a is None else math.ceil(unit[a] / steps[a]) for a in self._axes)

        shards = layout.shards and seen(layout.shards)
        self.layout = Layout(
            selection.shape, layout.dtype, seen(layout.chunks), layout.fill, shards
        )

    def read(self, box: Box, out: Values) -> None:
        out[...] = cast(self._array[self._key(box)], self.layout, self.label).reshape(out.shape)

    def write(self, box: Box, values: Values) -> None:
        session, key = self._array._session, self._key(box)
        shape = [len(range(*s.indices(n))) for s, n in zip(key, self._array.shape, strict=True)]
        with session.writing():
            self.written = True
            session.access(self._array.name).write(key, values.reshape(shape))

    def _key(self, box: Box) -> tuple[slice, ...]:
        spans = dict(self._selection.ranges)
        for axis, part in zip(self._axes, box.slices, strict=True):
            if axis is not None:
                spans[axis] = spans[axis][part]
        return tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in spans.values())


def _chunks_of(values: Any) -> Shape | None:
    """The chunk shape of a foreign array, if any. Dask and xarray list every block's length."""
    chunks = getattr(values, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) != len(values.shape):
        return None
    return tuple(max(int(np.max(length)), 1) for length in chunks)


def _wraps_dask(values: Any) -> bool:
    """Whether it is an xarray array over Dask's. Asking any other for its `data` would load it."""
    is_xarray = hasattr(type(values), "dims") and hasattr(type(values), "__dask_graph__")
    return is_xarray and values.__dask_graph__() is not None


def _copy_into(target: _SelectionTarget, values: Any, session: Session, *, blank: bool) -> None:
    """Copy `values` a block at a time. A `blank` array is new, and is deleted if this fails."""

    def transfer(source: Backing) -> Transfer:
        ends = open_access(source, session.workers), open_access(target, session.workers)
        return Transfer(*ends, blank=blank)

    def in_order(rows: Backing) -> bool:
        try:
            return blank and _strategy(transfer(rows), session).kind == "one pass"
        except BudgetError:
            return False

    try:
        with ExitStack() as stack:
            source: Backing
            reserved = 0
            if isinstance(values, Stream):
                folder = session.scratch or "."
                source = stack.enter_context(values._backing(target, folder, in_order))
            elif is_dask_array(lazy := values.data if _wraps_dask(values) else values):
                from chunkwright.views.dask.computation import ComputedArray

                allowance = allow(
                    [lazy],
                    session.memory,
                    session.workers.threads,
                    f"the values for {target.label}",
                    strict=False,
                    folder=session.scratch,
                )
                once = lazy.size == math.prod(target.layout.shape)
                computed = stack.enter_context(closing(ComputedArray(lazy, allowance, once=once)))
                source, reserved = _SlicedSource(computed, target), allowance.nbytes
            else:
                source = _SlicedSource(values, target)
            _run(transfer(source), session, reserved)
    except BaseException:
        if target.written:
            session.pending.fail()
        raise


def merge(array: StoredArray, delta: StoredArray) -> None:
    """Copy into `array` just the chunks that `delta` stores."""
    warn_of_other_meaning(array, delta)
    with array._session.writing():
        for name in ("shape", "chunks"):
            if getattr(array, name) != getattr(delta, name):
                raise DataError(
                    f"cannot merge {delta._label} into {array._label}: its {name} is "
                    f"{getattr(delta, name)}, not {getattr(array, name)}. Create it like that."
                )
        if not np.can_cast(delta.dtype, array.dtype):
            raise DataError(
                f"cannot merge {delta._label} into {array._label}: {delta.dtype} values do not "
                f"all fit in {array.dtype}. Create it like its target."
            )

        def take() -> None:
            source, target = delta._session.access(delta.name), array._session.access(array.name)
            _run(Transfer(source, target, only_stored=True), array._session)

        # A second attempt would not take back the chunks of the first, so ask that none be needed.
        with delta._session.tree.block_commits():
            delta._session.reading(take)


def _run(transfer: Transfer, session: Session, reserved_nbytes: int = 0) -> None:
    if transfer.idle:
        return
    strategy = _strategy(transfer, session, reserved_nbytes)
    if strategy.memory_nbytes + reserved_nbytes > session.spare_memory:
        with session.writing():
            session.arrays.flush()
    transfer.run(strategy, session.scratch)


def _strategy(transfer: Transfer, session: Session, reserved_nbytes: int = 0) -> Strategy:
    """Choose how to copy: beside the write buffer if that fits, or else in the whole budget."""
    job, cores = transfer.job(spillable=session.scratch is not None), session.workers.threads
    for nbytes in session.spare_memory - reserved_nbytes, session.memory - reserved_nbytes:
        with suppress(BudgetError):
            return choose_strategy(job, nbytes, cores)
    return choose_strategy(job, session.memory, cores)
