"""The fast route: batches of chunks, decoded on all cores and scattered into the result."""

import itertools
import math
import operator
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.coder import ChunkCoder, FillChunks
from chunkwright.engine.workers import Workers, even_slices, tapered_slices
from chunkwright.engine.writer import BufferedChunks, ChunkWriter, WriteBuffer
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.grid import Box, row_major_strides
from chunkwright.model.pipeline import allocate
from chunkwright.model.selection import Part, Selection, axis_order, parts
from chunkwright.model.types import Buffer, Cell, Coord, Coords, Shape, Values
from chunkwright.planning.footprint import batch_count, roomy_batch_count, worth_sharing

_ENTRY_NBYTES = 300
"""What Python spends on an entry besides its bytes."""

_UNSTAGED_NBYTES = 2**20
"""To copy a smaller chunk takes less time than to find out whether it need be copied."""

_TASK_NBYTES = 16 * 2**20
"""Threads that fill the same huge page of a new result both stop to clear it, so keep apart."""


class ChunkCache:
    """Decoded chunks of all of a file's arrays, within one bound.

    The oldest entry goes first. Unlike least-recently-used, that lets a hit take no lock.
    """

    def __init__(self, capacity_nbytes: int) -> None:
        self.capacity_nbytes = capacity_nbytes
        self._entries: OrderedDict[Hashable, Buffer] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        self.get = self._entries.get

    def holds(self, count: int, chunk_nbytes: int) -> bool:
        return count * (chunk_nbytes + _ENTRY_NBYTES) <= self.capacity_nbytes

    def put(self, key: Hashable, chunk: Buffer) -> None:
        if not self.holds(1, len(chunk)):
            return
        with self._lock:
            if key not in self._entries:
                self._entries[key] = chunk
                self._nbytes += len(chunk) + _ENTRY_NBYTES
            while self._nbytes > self.capacity_nbytes:
                self._nbytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_NBYTES


class ChunkAccess(Access):
    """Reads through a cache of decoded chunks, and writes through a buffer of partial ones."""

    backing: ChunkBacking

    def __init__(
        self, backing: ChunkBacking, workers: Workers, cache: ChunkCache, buffer: WriteBuffer
    ) -> None:
        super().__init__(backing, workers)
        self.coder = ChunkCoder(backing)
        self.writer = ChunkWriter(self.coder, workers)
        self.held = BufferedChunks(self.writer, buffer)
        self._cache = cache
        self._edition = object()
        """Part of each cache key. A write replaces it, which orphans what was cached before."""

    def _read_cell(self, coord: Coord, origin: Sequence[int]) -> Any:
        if coord in self.held.chunks or self.layout.order is not None:
            return super()._read_cell(coord, origin)
        chunk, dtype = self._load_one(coord, keep=True), self.layout.dtype
        if chunk is None:
            return self.layout.fill.copy()[()]
        place = -sum(map(operator.mul, origin, self._strides))
        if self.coder.fused:
            item = chunk[place :: len(chunk) // dtype.itemsize]
        else:
            item = chunk[place * dtype.itemsize : (place + 1) * dtype.itemsize]
        return np.frombuffer(bytearray(item), dtype)[0]

    @cached_property
    def _strides(self) -> list[int]:
        return row_major_strides(self.layout.chunks)

    def _read_within(self, coord: Coord, origin: Sequence[int], out: Values) -> None:
        if (held := self.held.chunks.get(coord)) is not None:
            out[...] = Box.at([-first for first in origin], out.shape).of(held)
            return
        if out.nbytes == self.coder.nbytes >= _UNSTAGED_NBYTES and not self._in_memory(coord):
            self.coder.load_into(np.array([coord], np.int64), np.array([origin], np.int64), out)
            return
        chunk = self._load_one(coord, keep=out.nbytes * 2 <= self.coder.nbytes)
        if chunk is None:
            out[...] = self.layout.fill
        else:
            self.coder.scatter((chunk,), np.array([origin], np.int64), out)

    def _read_result(self, box: Box, out: Values) -> None:
        self._read_box(box, out, roomy=True)

    def _read_box(self, box: Box, out: Values, *, roomy: bool = False) -> None:
        chunks, spans = self.layout.chunks, self.grid.spans(box)
        count = math.prod(map(len, spans))
        if count == 1:
            origin = [-(start % step) for start, step in zip(box.start, chunks, strict=True)]
            self._read_within(tuple([span.start for span in spans]), origin, out)
            return
        keep = out.nbytes * 2 <= count * self.coder.nbytes
        keep = keep and self._cache.holds(count, self.coder.nbytes)
        coords = self.grid.touched(box)
        self.backing.expect(coords)
        if (rows := self.backing.fetch_order(coords)) is not None:
            coords = coords[rows]
        workers, most = self._share(count)
        if (roomy or self.roomy) and count > most * workers.threads:
            most = roomy_batch_count(self.coder.nbytes, count, workers.threads)

        def read(task: slice) -> None:
            for batch in even_slices(task.stop - task.start, most):
                some = coords[task][batch]
                origins = some * chunks - box.start
                if keep or self.held.chunks:
                    self.coder.scatter_or_fill(self._load(some, keep=keep), origins, out)
                else:
                    self.coder.load_into(some, origins, out)

        longest = _TASK_NBYTES // self.coder.nbytes
        workers.each(read, tapered_slices(count, most, longest, workers.threads))

    def _gather(self, selection: Selection, gathered: Values) -> None:
        queue, order = parts(selection, self.grid), axis_order(selection)
        while some := list(itertools.islice(queue, 2**14)):
            self._gather_parts(some, order, gathered)

    def _gather_parts(self, wanted: list[Part], order: Shape, gathered: Values) -> None:
        coords = np.array([part.coord for part in wanted], np.int64)
        keep = self._cache.holds(len(wanted), self.coder.nbytes)
        blank = np.broadcast_to(self.layout.fill, self.layout.chunks)
        self.backing.expect(coords)
        if (rows := self.backing.fetch_order(coords)) is not None:
            coords, wanted = coords[rows], [wanted[row] for row in rows.tolist()]

        def read(batch: slice) -> None:
            chunks = self._load(coords[batch], keep=keep)
            for part, chunk in zip(wanted[batch], chunks, strict=True):
                values = blank if chunk is None else self.coder.view(chunk)
                gathered[part.outer] = values.transpose(order)[part.inner]

        workers, most = self._share(len(wanted))
        workers.each(read, even_slices(len(wanted), most))

    def _share(self, count: int) -> tuple[Workers, int]:
        """Who reads `count` chunks, and how many go in a batch."""
        workers, nbytes = self.workers, self.coder.nbytes
        seconds = nbytes / self.backing.pipeline.decode_rate
        if not self.backing.remote and not worth_sharing(count, seconds, nbytes):
            workers = Workers(1)
        return workers, min(batch_count(nbytes), -(-count // workers.threads))

    def _in_memory(self, coord: Coord) -> bool:
        return coord in self.held.chunks or self._cache.get((self._edition, coord)) is not None

    def _load_one(self, coord: Coord, *, keep: bool) -> Buffer | None:
        if (chunk := self._cache.get((self._edition, coord))) is None:
            chunk = self.coder.load_one(coord)
            if keep and chunk is not None:
                self._cache.put((self._edition, coord), chunk)
        return chunk

    def _load(self, coords: Coords, *, keep: bool) -> Sequence[Buffer | None]:
        if not keep and not self.held.chunks:
            return self.coder.load(coords)
        names = list(map(tuple, coords.tolist()))
        chunks = [self._recall(name) for name in names]
        if places := [place for place, chunk in enumerate(chunks) if chunk is None]:
            for place, chunk in zip(places, self.coder.load(coords[places]), strict=True):
                chunks[place] = chunk
                if keep and chunk is not None:
                    self._cache.put((self._edition, names[place]), bytes(chunk))
        return chunks

    def _recall(self, coord: Coord) -> Buffer | None:
        if (held := self.held.chunks.get(coord)) is not None:
            return self.coder.from_array(held, allocate(self.coder.nbytes))
        return self._cache.get((self._edition, coord))

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        self._begin_write()
        box = Box.at(start, values.shape)
        coords = self.grid.touched(box) if only is None else only
        axes = zip(box.start, box.stop, self.layout.chunks, self.layout.shape, strict=True)
        whole = np.ones(len(coords), bool)
        for along, (first, stop, step, length) in zip(coords.T, axes, strict=True):
            whole &= along >= -(-first // step)
            if stop < length:
                whole &= along < stop // step
        if self.held.prefers(int(whole.sum())):
            whole[:] = False
        covered = coords if whole.all() else coords[whole]
        self.held.discard(covered)
        self.writer.write(covered, start, values)
        self.held.patch(coords[~whole], start, values)

    def _write_held(self, coord: Coord, origin: Sequence[int], values: Values) -> bool:
        if is_held := coord in self.held.chunks:
            self._begin_write()
            self.held.amend(coord, [*map(operator.neg, origin)], values)
        return is_held

    def omit_fill(self) -> None:
        super().omit_fill()
        if self.omits_fill:
            self.writer.blanks = FillChunks(self.coder)

    def _scatter(self, selection: Selection, gathered: Values) -> None:
        self._begin_write()
        order = axis_order(selection)
        for part in parts(selection, self.grid):
            self.held.update(part, order, gathered[part.outer])

    def _begin_write(self) -> None:
        self._edition = object()
        self.writer.workers, self.writer.roomy = self.workers, self.roomy

    def stored(self) -> Coords:
        self.flush()
        return self.backing.stored()

    def flush(self) -> None:
        self.held.flush()

    def hand_over(self, grown: Access) -> None:
        """Pass what is held to the access that follows this one when the array has grown."""
        chunks = dict(self.held.chunks)
        if isinstance(grown, ChunkAccess):
            grown.held.adopt(self.held)
        else:
            for coord, values in chunks.items():
                box = self.grid.box(coord)
                grown.write_box(box.start, values[Box.whole(box.shape).slices])
        self.held.forget(list(chunks))
        self.held.flush()

    def store_encoded(self, coords: Coords, chunks: Encoded) -> None:
        """Store chunks that the caller has encoded."""
        self._begin_write()
        self.held.discard(coords)
        self.backing.store(coords, chunks)

    def copy_stored(self, source: "ChunkAccess", coords: Coords) -> None:
        """Take over chunks from an array whose stored bytes mean the same as ours."""
        self._begin_write()
        self.held.discard(coords)
        source.flush()
        source.backing.expect(coords)
        self.writer.copy(coords, source.coder)
