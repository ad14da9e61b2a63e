"""Values that are not in memory, copied into an array within its file's budget."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from chunkwright.arrays.generated import Generated
from chunkwright.arrays.meaning import warn_of_other_meaning
from chunkwright.arrays.session import Session
from chunkwright.arrays.stored import StoredArray
from chunkwright.arrays.streams import Stream
from chunkwright.arrays.values import cast
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Transfer
from chunkwright.errors import BudgetError, DataError, ReadOnlyError
from chunkwright.model.backing import Backing, Layout, RegionBacking
from chunkwright.model.grid import Box, slab
from chunkwright.model.selection import Selection
from chunkwright.model.types import Coords, Shape, Values
from chunkwright.planning.strategy import Strategy, choose_strategy
from chunkwright.system.memory import release_pages, shared_map

_PIECE_NBYTES = 4 * 2**20


class SlicedSource(RegionBacking):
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
            order = -1 if self._map is not None and np.isfortran(values) else 1
            chunks = slab(shape[::order], 2**16 // max(target.dtype.itemsize, 1))[::order]
        self.layout = Layout(shape, target.dtype, chunks, target.fill)
        self.concurrent_reads = isinstance(values, Generated | np.ndarray)
        # Ours and Dask's read a large box on all cores.
        self.whole_boxes = isinstance(values, StoredArray) or hasattr(values, "dask")

    def read(self, box: Box, out: Values) -> None:
        # The source makes a copy or two of what it is asked for, which the budget does not count.
        cells = max(box.size // 8, _PIECE_NBYTES // max(out.itemsize, 1))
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


class SelectionTarget(RegionBacking):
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


def copy_into(target: SelectionTarget, values: Any, session: Session, *, blank: bool) -> None:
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
            if isinstance(values, Stream):
                folder = session.scratch or "."
                source = stack.enter_context(values._backing(target, folder, in_order))
            else:
                source = SlicedSource(values, target)
            _run(transfer(source), session)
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


def _run(transfer: Transfer, session: Session) -> None:
    if transfer.idle:
        return
    strategy = _strategy(transfer, session)
    if strategy.memory_nbytes > session.spare_memory:
        with session.writing():
            session.flush()
    transfer.run(strategy, session.scratch)


def _strategy(transfer: Transfer, session: Session) -> Strategy:
    """Choose how to copy: beside the write buffer if that fits, or else in the whole budget."""
    job, cores = transfer.job(spillable=session.scratch is not None), session.workers.threads
    try:
        return choose_strategy(job, session.spare_memory, cores)
    except BudgetError:
        return choose_strategy(job, session.memory, cores)
