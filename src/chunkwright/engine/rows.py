"""Many scattered rows of an array in one call, with no Python spent on each chunk.

Rows that need no decoding come a stretch at a time, or out of a memory map. Touching a map beyond
the end of its file kills the process, so every call first checks the file's length. Nothing that
is returned points into the map.

The others come from a pool of decoded bands. A band is the rows of one chunk, across all other
axes. The pool is a single array, so one NumPy call gathers a batch from any number of chunks.
"""

import math
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.model.backing import Backing, ChunkBacking, FlatBacking
from chunkwright.model.bytes import ByteSource
from chunkwright.model.chunk_map import ChunkIndex, Indexed
from chunkwright.model.grid import Box
from chunkwright.model.types import Buffer, Values
from chunkwright.storage.file import LocalFile
from chunkwright.system.memory import map_file

_LONG_NBYTES = 64 * 2**10
"""From here a read is as quick as the map, and adds nothing to the resident size."""

_WINDOW_NBYTES = 4 * 2**10
"""Copying this much takes about as long as one turn of a Python loop."""

_WINDOWS_NBYTES = 4 * 2**20
_FEWEST_WINDOWS = 16
_MOST_CELLS = 256

_OBJECT_NBYTES = 128
"""What Python spends on a value of variable length besides its content."""

_OBJECT_BAND_NBYTES = 32 * 2**10
_SAMPLED_ROWS = 16
_TASK_NBYTES = 2**20
_MOST_BANDS = 2**28
_BULK_BANDS = 16
"""A stretch of this many bands is read past the pool, and leaves it to those who come back."""


class Rows:
    """An array by its first axis. Any thread may call it, and results own their memory.

    Row numbers are int64 arrays of one axis, which the caller has checked against `length`.
    """

    def __init__(self, access: Access) -> None:
        self.access = access
        self.layout = layout = access.layout
        self.length, self.tail = layout.shape[0], layout.shape[1:]
        self.row_nbytes = math.prod(self.tail) * layout.dtype.itemsize

    def take(self, rows: Values) -> Values:
        return self.runs(rows, rows + 1)

    def runs(self, starts: Values, stops: Values) -> Values:
        """The rows `start:stop` of each pair, one run after another."""
        out = np.empty((int((stops - starts).sum()), *self.tail), self.layout.dtype)
        if not out.size:
            return out
        apart = starts[1:] != stops[:-1]
        firsts, lasts = starts[np.append(True, apart)], stops[np.append(apart, True)]
        at = 0
        for start, stop in zip(firsts.tolist(), lasts.tolist(), strict=True):
            self.read_into(start, out[at : at + stop - start])
            at += stop - start
        return out

    def gather(self, starts: Values, stops: Values) -> tuple[Values, Values]:
        """The same runs, perhaps with other rows between them, and the place where each begins."""
        counts = stops - starts
        return self.runs(starts, stops), counts.cumsum() - counts

    def cells(self, offsets: "Rows", rows: Values) -> tuple[Values, Values] | None:
        """The runs from `offsets[row]` to `offsets[row + 1]`, and their lengths, with few calls.

        None if `take` and `runs` must do that, or if the offsets are damaged.
        """
        return None

    def close(self) -> None:
        """Let go of the file, even if something still refers to this reader."""

    def read_into(self, start: int, out: Values) -> None:
        self.access.read_box(Box.at((start, *[0] * len(self.tail)), out.shape), out)

    def _joined(
        self, memory: memoryview, starts: Values, stops: Values, origins: Values | None = None
    ) -> Values:
        """Runs of the rows that lie in `memory`, each counted from its offset in `origins`."""
        starts, stops = starts * self.row_nbytes, stops * self.row_nbytes
        if origins is not None:
            starts, stops = starts + origins, stops + origins
        firsts, ends = starts.tolist(), stops.tolist()
        joined = bytearray().join([memory[a:b] for a, b in zip(firsts, ends, strict=True)])
        return np.ndarray((len(joined) // self.row_nbytes, *self.tail), self.layout.dtype, joined)


def windows(memory: Buffer, offsets: Values, nbytes: int) -> Values:
    """A row of `nbytes` from each of `offsets`, copied in one call."""
    sliding = np.ndarray((len(memory) - nbytes + 1,), f"V{nbytes}", memory, strides=(1,))
    return np.ndarray((len(offsets), nbytes), np.uint8, sliding[offsets])


def is_stretch(rows: Values) -> bool:
    """Whether each row follows the one before."""
    return bool(len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all())


class MappedRows(Rows):
    """Rows of an array without chunks: short runs from a map, and long ones from the file."""

    def __init__(self, access: Access, backing: FlatBacking, mapped: memoryview) -> None:
        super().__init__(access)
        self._file = backing.source
        self._end = backing.offset + self.layout.nbytes
        self._memory = mapped[backing.offset : self._end]

    def close(self) -> None:
        # A thread that is still copying keeps the map until it is done. Later calls go to the file.
        self._end, self._memory = sys.maxsize, memoryview(b"")

    def take(self, rows: Values) -> Values:
        long = len(rows) * self.row_nbytes >= _LONG_NBYTES and is_stretch(rows)
        if long or self.row_nbytes >= _LONG_NBYTES or self._file.nbytes < self._end:
            return super().runs(rows, rows + 1)
        # As bytes, because HDF5 aligns nothing and `take` copies all of an unaligned array.
        taken = np.ndarray((self.length, self.row_nbytes), np.uint8, self._memory).take(rows, 0)
        return np.ndarray((len(rows), *self.tail), self.layout.dtype, taken)

    def runs(self, starts: Values, stops: Values) -> Values:
        nbytes = int((stops - starts).sum()) * self.row_nbytes
        if _are_long(starts, stops, nbytes) or self._file.nbytes < self._end:
            return super().runs(starts, stops)
        return self._joined(self._memory, starts, stops)

    def cells(self, offsets: Rows, rows: Values) -> tuple[Values, Values] | None:
        if not isinstance(offsets, MappedRows) or offsets._file is not self._file:
            return None
        long = self.layout.nbytes >= _LONG_NBYTES * offsets.length
        if long or len(rows) > _MOST_CELLS or self._file.nbytes < max(self._end, offsets._end):
            return None
        edges = np.ndarray((offsets.length,), offsets.layout.dtype, offsets._memory)
        starts, stops = edges[rows], edges[1:][rows]
        memory, step, length = self._memory, self.row_nbytes, self.length
        spans = zip(starts.tolist(), stops.tolist())  # noqa: B905
        pieces = [memory[a * step : b * step] for a, b in spans if 0 <= a <= b <= length]
        if len(pieces) < len(rows):
            return None
        joined = bytearray().join(pieces)
        values = np.ndarray((len(joined) // step, *self.tail), self.layout.dtype, joined)
        return values, stops - starts

    def gather(self, starts: Values, stops: Values) -> tuple[Values, Values]:
        """Short runs are all copied at the length of the longest, which spares a loop."""
        count = len(starts)
        longest = int((stops - starts).max()) if count >= _FEWEST_WINDOWS else 0
        nbytes = longest * self.row_nbytes
        short = 0 < nbytes <= _WINDOW_NBYTES and count * nbytes <= _WINDOWS_NBYTES
        if not short or self._file.nbytes < self._end:
            return super().gather(starts, stops)
        firsts = np.minimum(starts, self.length - longest)
        copied = windows(self._memory, firsts * self.row_nbytes, nbytes)
        values = np.ndarray((count * longest, *self.tail), self.layout.dtype, copied)
        return values, np.arange(0, len(values), longest) + (starts - firsts)


class MappedChunkRows(Rows):
    """Rows of an array whose chunks are whole rows with no codec, from a map."""

    def __init__(self, access: Access, index: ChunkIndex, mapped: memoryview) -> None:
        super().__init__(access)
        self._file, self._memory, self._end = index.source, mapped, len(mapped)
        self._offsets, self._step = index.ranges[:, 0].astype(np.int64), self.layout.chunks[0]

    def close(self) -> None:
        self._end, self._memory = sys.maxsize, memoryview(b"")

    def take(self, rows: Values) -> Values:
        long = len(rows) * self.row_nbytes >= _LONG_NBYTES and is_stretch(rows)
        if long or self.row_nbytes >= _LONG_NBYTES or self._file.nbytes < self._end:
            return super().runs(rows, rows + 1)
        bands, within = np.divmod(rows, self._step)
        offsets = self._offsets[bands] + within * self.row_nbytes
        taken = windows(self._memory, offsets, self.row_nbytes)
        return np.ndarray((len(rows), *self.tail), self.layout.dtype, taken)

    def runs(self, starts: Values, stops: Values) -> Values:
        nbytes = int((stops - starts).sum()) * self.row_nbytes
        if _are_long(starts, stops, nbytes) or self._file.nbytes < self._end:
            return super().runs(starts, stops)
        bands, firsts, lasts = _cut(starts, stops, self._step)
        return self._joined(self._memory, firsts, lasts, self._offsets[bands])


def _are_long(starts: Values, stops: Values, nbytes: int) -> bool:
    return nbytes >= _LONG_NBYTES and (
        nbytes >= _LONG_NBYTES * len(starts) or bool((starts[1:] == stops[:-1]).all())
    )


def _cut(starts: Values, stops: Values, step: int) -> tuple[Values, Values, Values]:
    """Runs in one piece for each band that they cross: its band, and its rows within that."""
    counts = np.where(stops > starts, (stops - 1) // step - starts // step + 1, 0)
    run = np.repeat(np.arange(len(starts)), counts)
    bands = (starts // step - np.cumsum(counts) + counts)[run] + np.arange(len(run))
    firsts = np.maximum(starts[run] - bands * step, 0)
    return bands, firsts, np.minimum(stops[run] - bands * step, step)


def row_nbytes(access: Access) -> int:
    """The memory that a decoded row takes. Values of variable length are sampled."""
    length, *tail = access.layout.shape
    if not access.layout.dtype.hasobject:
        return access.layout.nbytes // length
    count = min(length, _SAMPLED_ROWS)
    sample = Rows(access).take(np.arange(count) * (length // count)).ravel().tolist()
    content = sum(
        len(cell) if isinstance(cell, str | bytes) else getattr(cell, "nbytes", 0)
        for cell in sample
    )
    return content // count + math.prod(tail) * _OBJECT_NBYTES


class CachedRows(Rows):
    """Rows from a pool of decoded bands, in which the least recently used makes way."""

    def __init__(self, access: Access, row_nbytes: int, capacity_nbytes: int) -> None:
        super().__init__(access)
        self.decoded_nbytes = row_nbytes * self.length
        self.band_rows = min(self.layout.chunks[0], self.length)
        if self.layout.dtype.hasobject:
            self.band_rows = min(self.band_rows, max(_OBJECT_BAND_NBYTES // row_nbytes, 1))
        band_count = -(-self.length // self.band_rows)
        self.slot_count = min(capacity_nbytes // (self.band_rows * row_nbytes), band_count)
        if band_count > _MOST_BANDS:
            band_count = self.slot_count = 0
        # Slots count from 1 here, so that untouched pages of zeros mean "not held".
        self._slot_of = np.zeros(band_count, np.int32)
        self._last_used = np.zeros(self.slot_count, np.int64)
        self._clock = 0
        self._lock = threading.Lock()

    @cached_property
    def _pool(self) -> Values:
        return np.empty((self.slot_count * self.band_rows, *self.tail), self.layout.dtype)

    @cached_property
    def _band_in(self) -> Values:
        return np.full(self.slot_count, -1)

    def take(self, rows: Values) -> Values:
        if not len(rows) or (len(rows) >= _BULK_BANDS * self.band_rows and is_stretch(rows)):
            return super().runs(rows, rows + 1)
        bands, within = np.divmod(rows, self.band_rows)
        with self._lock:
            if (slots := self._hold(bands)) is not None:
                taken: Values = self._pool[slots * self.band_rows + within]
                return taken
        if self.layout.dtype.hasobject:
            return super().runs(rows, rows + 1)
        return np.ascontiguousarray(self.access.read(rows))

    def runs(self, starts: Values, stops: Values) -> Values:
        step = self.band_rows
        bands, firsts, lasts = _cut(starts, stops, step)
        total = len(bands)
        bulk = total >= _BULK_BANDS and (stops[-1] - starts[0]) // step >= _BULK_BANDS
        if not total or self.layout.dtype.hasobject or (bulk and (starts[1:] == stops[:-1]).all()):
            return super().runs(starts, stops)
        with self._lock:
            if (slots := self._hold(bands)) is not None:
                memory = self._pool.reshape(-1).view(np.uint8).data
                return self._joined(memory, slots * step + firsts, slots * step + lasts)
        return super().runs(starts, stops)

    def _hold(self, bands: Values) -> Values | None:
        """The slot of each band, once all are in the pool. None if they do not fit."""
        if not self.slot_count:
            return None
        self._clock += 1
        slots = self._slot_of[bands]
        if not slots.all():
            held, missing = np.unique(slots[slots > 0]) - 1, np.unique(bands[slots == 0])
            if len(held) + len(missing) > self.slot_count:
                return None
            self._last_used[held] = self._clock
            self._admit(missing)
            slots = self._slot_of[bands]
        found: Values = slots.astype(np.int64) - 1
        self._last_used[found] = self._clock
        return found

    def _admit(self, bands: Values) -> None:
        slots = np.argpartition(self._last_used, len(bands) - 1)[: len(bands)]
        # In this order, a failure or an interrupt leaves no band pointing at another's values.
        evicted = self._band_in[slots]
        self._slot_of[evicted[evicted >= 0]] = 0
        self._band_in[slots] = -1
        if isinstance(self.access, ChunkAccess):
            self._decode(self.access, bands, slots)
        else:
            for band, slot in zip(bands.tolist(), slots.tolist(), strict=True):
                start, at = band * self.band_rows, slot * self.band_rows
                count = min(self.band_rows, self.length - start)
                self.read_into(start, self._pool[at : at + count])
        self._band_in[slots] = bands
        self._slot_of[bands] = slots + 1

    def _decode(self, access: ChunkAccess, bands: Values, slots: Values) -> None:
        """Decode bands into slots. A chunk longer than its band is cut by the pool's end."""
        across = access.grid.touched(Box.whole((1, *self.tail)))
        coords = np.tile(across, (len(bands), 1))
        coords[:, 0] = np.repeat(bands, len(across))
        origins = coords * self.layout.chunks
        origins[:, 0] = np.repeat(slots * self.band_rows, len(across))
        pool, coder = self._pool, access.coder

        def decode(batch: slice) -> None:
            coder.scatter_or_fill(coder.load(coords[batch]), origins[batch], pool)

        access.backing.expect(coords)
        access.workers.each(decode, even_slices(len(coords), max(_TASK_NBYTES // coder.nbytes, 1)))


def open_rows(
    backings: Sequence[Backing], workers: Workers, cache_nbytes: int, *, map_chunks: bool = False
) -> list[Rows]:
    """Readers for arrays that are read together, and keep `cache_nbytes` decoded between them.

    Most of the cache is shared out by size, so that it covers as many rows of one array as of
    another. The rest is shared evenly, which lets a small array in long chunks stay whole.
    With `map_chunks`, chunks of whole rows that need no decoding are mapped and not cached.
    """
    accesses = [open_access(backing, workers) for backing in backings]
    map_of = cache(_map_of)  # A file's arrays share one map, since each map holds a descriptor.
    mapped_chunks = {
        access: MappedChunkRows(access, index, map_of(index.source))
        for access in (accesses if map_chunks else ())
        if (index := _plain_row_chunks(access.backing))
        and index.ranges.sum(axis=1).max() <= len(map_of(index.source))
    }
    widths = {
        access: row_nbytes(access)
        for access in accesses
        if access.layout.nbytes
        and not isinstance(access.backing, FlatBacking)
        and access not in mapped_chunks
    }
    total = sum(width * access.layout.shape[0] for access, width in widths.items())

    def reader(access: Access) -> Rows:
        backing = access.backing
        if access in widths:
            share = 0.75 * widths[access] * access.layout.shape[0] / total + 0.25 / len(widths)
            return CachedRows(access, widths[access], int(share * cache_nbytes))
        if isinstance(backing, FlatBacking) and access.layout.nbytes:
            mapped, end = map_of(backing.source), backing.offset + access.layout.nbytes
            if backing.record_nbytes is None and end <= len(mapped):
                return MappedRows(access, backing, mapped)
        return Rows(access)

    return [mapped_chunks.get(access) or reader(access) for access in accesses]


def _plain_row_chunks(backing: Backing) -> ChunkIndex | None:
    """Where an array's chunks lie, if all are stored, with no codec, and hold whole rows."""
    layout = backing.layout
    plain = isinstance(backing, ChunkBacking) and not backing.pipeline.stages and not backing.remote
    if not (plain and layout.nbytes and layout.chunks[1:] == layout.shape[1:]):
        return None
    index = backing.whole_index() if isinstance(backing, Indexed) else None
    chunk_nbytes = math.prod(layout.chunks) * layout.dtype.itemsize
    whole = index and index.numbers is None and (index.ranges[:, 1] == chunk_nbytes).all()
    return index if whole else None


def _map_of(source: ByteSource) -> memoryview:
    """A memory map. It is empty if the source is no local file, or the system allows no map."""
    if isinstance(source, LocalFile):
        with suppress(OSError, ValueError):
            return map_file(source.fileno())
    return memoryview(b"")
