"""Chunks on their way out: gathered and encoded on all cores, then stored in order.

Those that small writes are still filling wait in memory, so that each is encoded once.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from chunkwright.engine.coder import ChunkCoder, FillChunks
from chunkwright.engine.fetched import FetchedChunks
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.grid import Box, group_rows
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.selection import Part
from chunkwright.model.types import Buffer, Cell, Coord, Coords, Shape, Values
from chunkwright.planning.footprint import batch_count, roomy_batch_count, worth_sharing

_TUNE_NBYTES = 32 * 2**20
"""Less than this would spend more on choosing an encoder than it could save."""

_RETUNE_NBYTES = 2**30
_DRIFT = 1.5
"""Values that shrink so many times more, or less, than those tuned for are of another kind."""

_AHEAD_NBYTES = 2 * 2**20
_AHEAD_CHUNKS, _LEAST_AHEAD_CHUNKS = 4096, 512
"""A batch of tiny remote chunks is too little for a round of requests, so several go together."""

_FILE_SECONDS = 50e-6
_SAMPLE_NBYTES = 2 * 2**20
_EXCERPTED_NBYTES = 16 * 2**20
GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples spread evenly over a range, and in no order that the chunks could share."""

_RIPE_NBYTES = 16 * 2**20
"""Filled chunks wait until there are enough of them to keep every core busy."""

_ENTRY_NBYTES = 400


class _TuningSchedule:
    """When to tune an array's codecs: once its writes add up, and again if its values change."""

    def __init__(self, array_nbytes: int) -> None:
        self._worthwhile = array_nbytes >= _TUNE_NBYTES
        self._left_nbytes = _TUNE_NBYTES
        self._ratio: float | None = None
        """How much of its size the first write since tuning kept."""

    def is_due(self, nbytes: int) -> bool:
        """Whether to tune on this write. Another like it is likely to follow."""
        due = self._worthwhile and nbytes >= _SAMPLE_NBYTES and 2 * nbytes >= self._left_nbytes
        if due:
            self._left_nbytes, self._ratio = _RETUNE_NBYTES, None
        return due

    def note(self, nbytes: int, stored_nbytes: int) -> None:
        self._left_nbytes -= nbytes
        ratio = stored_nbytes / max(nbytes, 1)
        if self._ratio is None:
            self._ratio = ratio
        elif not self._ratio / _DRIFT <= ratio <= self._ratio * _DRIFT:
            self._left_nbytes = min(self._left_nbytes, _TUNE_NBYTES)


class ChunkWriter:
    """Encodes and stores whole chunks of one array."""

    def __init__(self, coder: ChunkCoder, workers: Workers) -> None:
        self.coder = coder
        self.workers = workers
        self.roomy = False
        """There is memory for longer batches."""
        self.blanks: FillChunks | None = None
        """Set while the array stores nothing that would show through a chunk that is left out."""
        self._backing = coder.backing
        self._pipeline = coder.backing.pipeline
        self._schedule = _TuningSchedule(coder.layout.grid.count * coder.nbytes)

    def write(self, coords: Coords, start: Cell, values: Values) -> None:
        """Cut the chunks at `coords` from `values`, whose corner is the cell `start`."""
        chunks = np.array(self.coder.layout.chunks, np.int64)

        def cut(batch: Coords, room: memoryview) -> None:
            self.coder.gather(values, batch * chunks - start, room)

        self.encode(coords, cut)

    def encode(self, coords: Coords, cut: Callable[[Coords, memoryview], None]) -> None:
        """Encode and store chunks, which `cut` lays end to end in kernel form, on any thread."""
        if not len(coords):
            return
        self.coder.check_size()
        nbytes = self.coder.nbytes

        def stage(batch: Coords) -> list[memoryview]:
            room = staging(len(batch) * nbytes)
            cut(batch, room)
            return [room[at : at + nbytes] for at in range(0, len(room), nbytes)]

        whole_nbytes, sizes = len(coords) * nbytes, list[int]()
        if self._schedule.is_due(whole_nbytes):
            self._pipeline = self._tuned(self._sample(coords, stage))

        def produce(batch: Coords) -> Encoded:
            encoded = self._encoded(stage(batch))
            sizes.append(sum(map(len, filter(None, encoded.payloads))))
            return encoded

        self._emit(coords, produce)
        self._schedule.note(whole_nbytes, sum(sizes))

    def _tuned(self, sample: Sequence[Buffer]) -> Pipeline:
        excerpted = len(sample[0]) < self.coder.nbytes
        return self._backing.pipeline.tuned(
            sample, fused=self.coder.fused, excerpted=excerpted, spread=self.workers.map
        )

    def _sample(self, coords: Coords, stage: Callable[[Coords], list[memoryview]]) -> list[Buffer]:
        """Chunks from all over `coords`, or if the codec allows, excerpts of more of them."""
        nbytes, itemsize = self.coder.nbytes, self.coder.layout.dtype.itemsize
        planes, items = itemsize if self.coder.fused else 1, nbytes // itemsize
        width = items
        if stretch := max((each.stretch_nbytes for each in self._pipeline.stages), default=0):
            width = min(-(-max(planes, 4) * stretch // itemsize), items)
        count = min(_SAMPLE_NBYTES // (width * itemsize), _EXCERPTED_NBYTES // nbytes, 64)
        count = min(max(count, 1), len(coords))
        picked = coords[((np.arange(count) + 0.5) * len(coords) / count).astype(int)]
        if width == items or count == 1:
            return [*stage(picked)]

        def excerpt(place: int) -> bytes:
            (chunk,) = stage(picked[place : place + 1])
            start = int((place + 1) * GOLDEN_RATIO % 1 * (items - width))
            cells = np.frombuffer(chunk, np.uint8).reshape(planes, items, -1)
            return cells[:, start : start + width].tobytes()

        return [*self.workers.map(excerpt, range(count))]

    def copy(self, coords: Coords, source: ChunkCoder) -> None:
        """Store another array's chunks, decoding only those whose masks cannot be recorded."""
        blanks = self.blanks and FillChunks(source)

        def fetch(backing: ChunkBacking, batch: Coords) -> Encoded:
            encoded = backing.fetch(batch)
            if not any(encoded.masks or ()) or self._backing.takes_masks:
                return blanks.dropped(batch, encoded) if blanks else encoded
            return self._encoded(source.decode(batch, encoded))

        if self._backing.takes_masks and not source.backing.remote:
            # With no codec at work, the memory that is planned holds longer batches.
            self._emit(coords, partial(fetch, source.backing), batch_count(source.nbytes // 2))
            return
        most = min(_AHEAD_NBYTES // max(source.nbytes, 1), _AHEAD_CHUNKS)
        tiny = most > _LEAST_AHEAD_CHUNKS
        if not (source.backing.remote and tiny) or self.coder.layout.shards is not None:
            self._emit(coords, partial(fetch, source.backing))
            return
        for some in even_slices(len(coords), most):
            self._emit(coords[some], partial(fetch, FetchedChunks(source.backing, coords[some])))

    def _encoded(self, chunks: Sequence[Buffer | None]) -> Encoded:
        blanks = self.blanks
        wanted = {
            place: chunk
            for place, chunk in enumerate(chunks)
            if chunk is not None and not (blanks and blanks.is_blank(chunk))
        }
        if not wanted:
            return Encoded([None] * len(chunks))
        payloads, masks = self._pipeline.encode([*wanted.values()], fused=self.coder.fused)
        if len(wanted) == len(chunks):
            return Encoded(payloads, masks)
        made = dict(zip(wanted, payloads, strict=True))
        skipped = dict(zip(wanted, masks or (), strict=False))
        places = range(len(chunks))
        return Encoded([*map(made.get, places)], masks and [skipped.get(at, 0) for at in places])

    def _emit(self, coords: Coords, produce: Callable[[Coords], Encoded], most: int = 0) -> None:
        """Produce batches of up to `most` on the workers, and store each write unit in one call."""
        workers, nbytes = self.workers, self.coder.nbytes
        seconds = nbytes / self._pipeline.encode_rate
        seconds += _FILE_SECONDS * self._backing.concurrent_stores
        if not self._backing.remote and not worth_sharing(len(coords), seconds, nbytes):
            workers = Workers(1)
        share = max(-(-len(coords) // (2 * workers.threads - 1)), 1)
        most = min(most or batch_count(nbytes), share)
        if self.roomy:
            most = max(most, roomy_batch_count(nbytes, len(coords), workers.threads))

        def batches(unit: Coords) -> list[Coords]:
            return [unit[batch] for batch in even_slices(len(unit), most)]

        units = batches(coords) if self.coder.layout.shards is None else self._by_shard(coords)
        if self._backing.concurrent_stores and len(units) >= 2 * workers.threads:
            workers.each(lambda unit: self._put(batches(unit), map(produce, batches(unit))), units)
            return
        everything = itertools.chain.from_iterable(map(batches, units))
        with closing(workers.map(produce, everything)) as produced:
            for some in map(batches, units):
                self._put(some, itertools.islice(produced, len(some)))

    def _put(self, batches: list[Coords], produced: Iterable[Encoded]) -> None:
        pairs: Iterable[tuple[Coords, Encoded]] = zip(batches, produced, strict=True)
        self._backing.store_batches(filter(None, map(_present, pairs)) if self.blanks else pairs)

    def _by_shard(self, coords: Coords) -> list[Coords]:
        layout = self.coder.layout
        per_shard = np.array(layout.write_unit, np.int64) // np.array(layout.chunks, np.int64)
        if not len(coords) or (coords.min(0) // per_shard != coords.max(0) // per_shard).any():
            return [coords[rows] for rows in group_rows(coords // per_shard)]
        return [coords]


def _present(batch: tuple[Coords, Encoded]) -> tuple[Coords, Encoded] | None:
    """Only the chunks that have a payload. A backing would take None as an order to delete."""
    coords, (payloads, masks) = batch
    rows = [row for row, payload in enumerate(payloads) if payload is not None]
    if len(rows) == len(payloads):
        return batch
    kept = Encoded([payloads[row] for row in rows], masks and [masks[row] for row in rows])
    return (coords[rows], kept) if rows else None


class WriteBuffer:
    """One limit for the held chunks of all of a file's arrays. At 0, nothing outlives its write."""

    def __init__(self, capacity_nbytes: int) -> None:
        self.capacity_nbytes = capacity_nbytes
        self.nbytes = 0
        self.holders: dict[BufferedChunks, None] = {}

    def flush(self) -> None:
        for holder in list(self.holders):
            holder.flush()


class BufferedChunks:
    """One array's share of a write buffer: its partly written chunks, decoded."""

    def __init__(self, writer: ChunkWriter, buffer: WriteBuffer) -> None:
        self.chunks: dict[Coord, Values] = {}
        self._writer = writer
        self._coder = writer.coder
        self._buffer = buffer
        self._unwritten: dict[Coord, int] = {}
        """Cells still to come, if no write repeats another. It only decides when to encode."""
        self._ripe: set[Coord] = set()

    def prefers(self, count: int) -> bool:
        """Whether so few whole chunks are better held, to be encoded beside later ones."""
        room = min(self._buffer.capacity_nbytes, _RIPE_NBYTES)
        return count < 2 * self._writer.workers.threads and 2 * self._coder.nbytes <= room

    def patch(self, coords: Coords, start: Cell, values: Values) -> None:
        """Write `values`, whose corner is the cell `start`, into the chunks at `coords`."""
        box, grid = Box.at(start, values.shape), self._coder.layout.grid
        most = batch_count(self._coder.nbytes) * self._writer.workers.threads
        for batch in even_slices(len(coords), most):
            boxes = {tuple(coord): grid.box(coord) for coord in coords[batch].tolist()}
            overlaps = {coord: own & box for coord, own in boxes.items()}
            absent = [coord for coord in boxes if coord not in self.chunks]
            self._hold([coord for coord in absent if overlaps[coord] != boxes[coord]])
            for coord, overlap in overlaps.items():
                if coord not in self.chunks:
                    self._add(coord, self._coder.to_array(None))
                inner = overlap.relative_to(boxes[coord].start)
                self._place(coord, inner.start, overlap.of(values, start))
            self._relieve()

    def amend(self, coord: Coord, start: Sequence[int], values: Values) -> None:
        """Write `values` into a chunk that is held, from its cell `start` on."""
        self._place(coord, start, values)
        self._relieve()

    def _place(self, coord: Coord, start: Sequence[int], values: Values) -> None:
        stop = map(operator.add, start, values.shape)
        self.chunks[coord][tuple(map(slice, start, stop))] = values
        self._unwritten[coord] -= values.size
        if self._unwritten[coord] <= 0:
            self._ripe.add(coord)

    def update(self, part: Part, order: Shape, values: Values) -> None:
        if part.coord not in self.chunks:
            self._hold([part.coord])
        self.chunks[part.coord].transpose(order)[part.inner] = values
        self._relieve()

    def adopt(self, other: "BufferedChunks") -> None:
        for coord, values in other.chunks.items():
            self._add(coord, values)
        self._unwritten.update(other._unwritten)
        self._ripe.update(other._ripe)

    def discard(self, coords: Coords) -> None:
        if self.chunks:
            self.forget([coord for coord in map(tuple, coords.tolist()) if coord in self.chunks])

    def forget(self, coords: list[Coord]) -> None:
        for coord in coords:
            del self.chunks[coord], self._unwritten[coord]
            self._ripe.discard(coord)
        self._buffer.nbytes -= len(coords) * (self._coder.nbytes + _ENTRY_NBYTES)

    def flush(self) -> None:
        self._release(sorted(self.chunks))
        self._buffer.holders.pop(self, None)

    def _hold(self, coords: list[Coord]) -> None:
        """Load stored chunks into the buffer."""
        loaded: dict[Coord, Values] = {}

        def load(batch: slice) -> None:
            chunks = self._coder.load(self._rows(coords[batch]))
            loaded.update(zip(coords[batch], map(self._coder.to_array, chunks), strict=True))

        self._writer.workers.each(load, even_slices(len(coords), batch_count(self._coder.nbytes)))
        for coord, values in loaded.items():
            # Past the array's edge a stored chunk may hold anything, and the array may grow.
            for axis, length in enumerate(self._coder.layout.grid.box(coord).shape):
                values[(*[slice(None)] * axis, slice(length, None))] = self._coder.layout.fill
            self._add(coord, values)

    def _add(self, coord: Coord, values: Values) -> None:
        self.chunks[coord] = values
        # Appends go along the first axis, so there a chunk is not full at the array's edge.
        layout = self._coder.layout
        self._unwritten[coord] = math.prod((*layout.chunks[:1], *layout.grid.box(coord).shape[1:]))
        self._buffer.nbytes += self._coder.nbytes + _ENTRY_NBYTES
        self._buffer.holders[self] = None

    def _relieve(self) -> None:
        """Store everything if the buffer is over its limit, or else the full chunks once many."""
        if self._buffer.nbytes > self._buffer.capacity_nbytes:
            self._buffer.flush()
        elif len(self._ripe) * self._coder.nbytes >= _RIPE_NBYTES and not self._coder.layout.shards:
            self._release(sorted(self._ripe))

    def _release(self, coords: list[Coord]) -> None:
        """Encode and store chunks, and drop them from the buffer."""
        nbytes = self._coder.nbytes

        def cut(batch: Coords, room: memoryview) -> None:
            for place, coord in enumerate(batch.tolist()):
                slot = room[place * nbytes : (place + 1) * nbytes]
                self._coder.from_array(self.chunks[tuple(coord)], slot)

        self._writer.encode(self._rows(coords), cut)
        self.forget(coords)

    def _rows(self, coords: list[Coord]) -> Coords:
        return np.array(coords, np.int64).reshape(len(coords), len(self._coder.layout.shape))
