"""Rows added to the end of an array, at a cost that does not grow with what it holds."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkwright.codecs.buffers import pieces
from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.engine.writer import ChunkWriter
from chunkwright.model.appending import AppendOperations
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.grid import Box, Grid
from chunkwright.model.pipeline import Pipeline, allocate
from chunkwright.model.types import Buffer, Coords, Shape, Values

_FIRST_TUNING_NBYTES = 8 * 2**20
_RETUNING_NBYTES = 2**30

_TASK_NBYTES = 2**20
_MOST_ENCODING_NBYTES = 128 * 2**20
"""The bound on the copies of one array's rows that wait for the workers."""


class _Encoding(NamedTuple):
    """Rows that the workers are encoding."""

    shape: Shape
    """Of the array, once it has them."""
    nbytes: int
    coords: Coords
    batches: list[Future[Encoded]]

    def result(self) -> Encoded:
        """Wait for all the chunks."""
        done = [future.result() for future in self.batches]
        masks = [mask for each in done for mask in each.masks or [0] * len(each.payloads)]
        return Encoded([payload for each in done for payload in each.payloads], masks)


class Appender:
    """Appends to one array. The rows of a part-filled chunk, the *tail*, wait until `seal`.

    An encoded chunk changes size as it fills. Where chunks share a file it would have to move,
    and a reader that still had its old address would decode whatever came to lie there. So where
    a chunk may skip the pipeline, a tail is stored unfiltered, and stays so once it is full.

    Large appends are copied, and encoded while the caller makes the next. Only the caller's thread
    stores them, and the array grows as it does.
    """

    def __init__(self, operations: AppendOperations, path: str, workers: Workers) -> None:
        self._operations, self._path, self._workers = operations, path, workers
        backing = operations.tree.backing(path)
        self._layout = layout = backing.layout
        self.length = layout.shape[0]
        self._in_place = operations.in_place(path)
        self._pipeline: Pipeline | None = None
        self._until_tuning_nbytes = _FIRST_TUNING_NBYTES
        self._tail: Values | None = None
        self._sealed_length = self.length
        self._tail_is_unfiltered = False
        self._encoding: deque[_Encoding] = deque()
        self._encodes = isinstance(backing, ChunkBacking) and bool(backing.pipeline.stages)

    def append(self, values: Values) -> None:
        """Add rows, keeping no reference to `values`."""
        values = values.astype(self._layout.dtype, copy=False)
        if self._in_place:
            self._operations.extend(self._path, self.length, values)
            self.length += len(values)
            return
        step = self._layout.chunks[0]
        if self.length % step:
            values = self._fill_tail(values)
        if whole := len(values) - len(values) % step:
            self.length += whole
            self._store(values[:whole], unfiltered=False)
        if whole < len(values):
            self._fill_tail(values[whole:])

    def append_encoded(self, payload: Buffer) -> None:
        """Add a row that is one whole chunk, as it is to be stored."""
        self._finish_encoding()
        self.length = self._sealed_length = self.length + 1
        self._operations.resize(self._path, (self.length, *self._layout.shape[1:]))
        coord = (self.length - 1,) + (0,) * (len(self._layout.shape) - 1)
        self._chunks().store(np.array([coord], np.int64), Encoded([payload]))

    def truncate(self, length: int) -> None:
        """Keep only the first `length` rows."""
        if length >= self.length:
            return
        self.seal()
        self._operations.mark_non_append()
        # libhdf5 may cut an encoded chunk by the wrong mask, so the new tail is stored afresh.
        start = length if self._in_place else length - length % self._layout.chunks[0]
        tail = self.read(slice(start, length))
        self._operations.tree.resize(self._path, (start, *self._layout.shape[1:]))
        self.length = self._sealed_length = start
        self._tail, self._tail_is_unfiltered = None, False
        if len(tail):
            self.append(tail)

    def read(self, rows: slice) -> Values:
        """Rows that have been sealed."""
        values: Values = open_access(self._operations.tree.backing(self._path), self._workers).read(
            rows
        )
        return values

    def seal(self, *, last: bool = False) -> None:
        """Store the tail. If it is the `last`, it will not grow, and so may be encoded."""
        self._finish_encoding()
        if self._tail is not None and self._sealed_length < self.length:
            rows = self.length % self._layout.chunks[0]
            self._tail_is_unfiltered = self._tail_is_unfiltered or not last
            self._store(self._tail[:rows], unfiltered=self._tail_is_unfiltered)

    def _fill_tail(self, values: Values) -> Values:
        """Take what the tail has room for, and give back the rest."""
        step = self._layout.chunks[0]
        rows = self.length % step
        if self._tail is None:
            self._tail = np.empty((step, *self._layout.shape[1:]), self._layout.dtype)
            if rows:
                self._adopt_tail(self._tail[:rows])
        taken = values[: step - rows]
        self._tail[rows : rows + len(taken)] = taken
        self.length += len(taken)
        if rows + len(taken) == step:
            self._store(self._tail, unfiltered=self._tail_is_unfiltered)
            self._tail_is_unfiltered = False
        return values[len(taken) :]

    def _adopt_tail(self, out: Values) -> None:
        """Read the tail that an earlier writer left."""
        backing, box = self._operations.tree.backing(self._path), self._end(out)
        open_access(backing, self._workers).read_box(box, out)
        if isinstance(backing, ChunkBacking) and backing.takes_masks:
            masks = backing.fetch(backing.layout.grid.touched(box)).masks
            self._tail_is_unfiltered = set(masks or ()) == {_skipping(backing.pipeline)}
            if not self._tail_is_unfiltered:
                # libhdf5 keeps a chunk's old mask when one of the same size replaces it.
                self._operations.mark_non_append()
                self._operations.resize(self._path, (box.start[0], *box.shape[1:]))

    def _store(self, values: Values, *, unfiltered: bool) -> None:
        """Grow the array to end with `values`, which start on a chunk's border."""
        box = self._end(values)
        self._sealed_length = self.length
        if not unfiltered and self._overlaps(values):
            self._start_encoding(box, values)
            return
        self._finish_encoding()
        self._operations.resize(self._path, box.stop)
        if not values.size:
            return
        backing = self._operations.tree.backing(self._path)
        if not isinstance(backing, ChunkBacking):
            self._operations.mark_non_append()
            open_access(backing, self._workers).write_box(box.start, values)
            return
        coords = backing.layout.grid.touched(box)
        if unfiltered and backing.takes_masks:
            _store_unfiltered(backing, coords, box, values)
        else:
            backing.pipeline = self._tuned(backing, values)
            ChunkWriter(ChunkCoder(backing), self._workers).write(coords, box.start, values)

    def _overlaps(self, values: Values) -> bool:
        """Whether these rows are worth handing over, and end on a chunk's border."""
        sized = _TASK_NBYTES <= values.nbytes <= _MOST_ENCODING_NBYTES // 2
        whole = not len(values) % self._layout.chunks[0] and self._layout.shards is None
        return sized and whole and self._encodes and self._workers.shares

    def _start_encoding(self, box: Box, values: Values) -> None:
        """Hand rows over, and store the earlier ones that are due while the workers have these."""
        chunks, due = self._layout.chunks, self._take_due(values.nbytes)
        backing = self._grown_for(due)
        coder, coords, batches = ChunkCoder(backing), Grid(box.stop, chunks).touched(box), []
        # The tasks get no hold on the array, which only this thread may close.
        encode = partial(_encode, self._tuned(backing, values), coder.nbytes, fused=coder.fused)
        for span in even_slices(len(coords), max(_TASK_NBYTES // coder.nbytes, 1)):
            room = allocate((span.stop - span.start) * coder.nbytes)
            coder.gather(values, coords[span] * chunks - box.start, room)
            batches.append(self._workers.submit(encode, room))
        self._encoding.append(_Encoding(box.stop, values.nbytes, coords, batches))
        for each in due:
            backing.store(each.coords, each.result())

    def _take_due(self, coming_nbytes: int) -> list[_Encoding]:
        due = []
        while self._encoding and self._is_oldest_due(coming_nbytes):
            due.append(self._encoding.popleft())
        return due

    def _is_oldest_due(self, coming_nbytes: int) -> bool:
        """Whether it is ready, or later ones would keep the workers busy, or memory is short."""
        oldest, *later = self._encoding
        nbytes = coming_nbytes + sum(each.nbytes for each in self._encoding)
        return (
            all(future.done() for future in oldest.batches)
            or sum(len(each.batches) for each in later) >= self._workers.threads
            or nbytes > _MOST_ENCODING_NBYTES // 2
        )

    def _grown_for(self, due: Sequence[_Encoding]) -> ChunkBacking:
        if due:
            self._operations.resize(self._path, due[-1].shape)
        return self._chunks()

    def _finish_encoding(self) -> None:
        while self._encoding:
            oldest = self._encoding.popleft()
            self._grown_for([oldest]).store(oldest.coords, oldest.result())

    def _tuned(self, backing: ChunkBacking, values: Values) -> Pipeline:
        """The pipeline to use, tuned anew once enough appends have added up."""
        self._until_tuning_nbytes -= values.nbytes
        if self._until_tuning_nbytes <= 0:
            coder = ChunkCoder(backing)
            # The middle chunk, as the edge of an image is often dark or masked.
            sample, middle = allocate(coder.nbytes), np.array([values.shape]) // 2
            coder.gather(values, middle - middle % self._layout.chunks, sample)
            self._pipeline = backing.pipeline.tuned([sample], fused=coder.fused)
            self._until_tuning_nbytes = _RETUNING_NBYTES
        return self._pipeline or backing.pipeline

    def _chunks(self) -> ChunkBacking:
        backing = self._operations.tree.backing(self._path)
        assert isinstance(backing, ChunkBacking)
        return backing

    def _end(self, values: Values) -> Box:
        return Box.at((self.length - len(values),) + (0,) * (values.ndim - 1), values.shape)


def _encode(pipeline: Pipeline, nbytes: int, room: memoryview, *, fused: bool) -> Encoded:
    return Encoded(*pipeline.encode([*pieces(room, nbytes)], fused=fused))


def _skipping(pipeline: Pipeline) -> int:
    return (1 << len(pipeline.stages)) - 1


def _store_unfiltered(backing: ChunkBacking, coords: Coords, box: Box, values: Values) -> None:
    layout = backing.layout
    for coord in coords:
        part = layout.grid.box(coord.tolist())
        chunk = np.full(layout.chunks, layout.fill, layout.dtype)
        chunk[Box.whole(part.shape).slices] = values[part.relative_to(box.start).slices]
        backing.store(coord[None], Encoded([chunk.tobytes()], [_skipping(backing.pipeline)]))
