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
from chunkwright.model.backing import Backing, FlatBacking
from chunkwright.model.bytes import ByteSource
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

    def close(self) -> None:
        """Let go of the file, even if something still refers to this reader."""

    def read_into(self, start: int, out: Values) -> None:
        self.access.read_box(Box.at((start, *[0] * len(self.tail)), out.shape), out)

    def _joined(self, memory: memoryview, starts: Values, stops: Values) -> Values:
        """Runs of the rows that lie in `memory`."""
        firsts, ends = (starts * self.row_nbytes).tolist(), (stops * self.row_nbytes).tolist()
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
        long = nbytes >= _LONG_NBYTES and (
            nbytes >= _LONG_NBYTES * len(starts) or (starts[1:] == stops[:-1]).all()
        )
        if long or self._file.nbytes < self._end:
            return super().runs(starts, stops)
        return self._joined(self._memory, starts, stops)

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
        counts = np.where(stops > starts, (stops - 1) // step - starts // step + 1, 0)
        total = int(counts.sum())
        bulk = total >= _BULK_BANDS and (stops[-1] - starts[0]) // step >= _BULK_BANDS
        if not total or self.layout.dtype.hasobject or (bulk and (starts[1:] == stops[:-1]).all()):
            return super().runs(starts, stops)
        # Each run is cut into one piece for each band that it crosses.
        run = np.repeat(np.arange(len(starts)), counts)
        bands = (starts // step - np.cumsum(counts) + counts)[run] + np.arange(total)
        firsts = np.maximum(starts[run] - bands * step, 0)
        lasts = np.minimum(stops[run] - bands * step, step)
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


def open_rows(backings: Sequence[Backing], workers: Workers, cache_nbytes: int) -> list[Rows]:
    """Readers for arrays that are read together, and keep `cache_nbytes` decoded between them.

    Most of the cache is shared out by size, so that it covers as many rows of one array as of
    another. The rest is shared evenly, which lets a small array in long chunks stay whole.
    """
    accesses = [open_access(backing, workers) for backing in backings]
    widths = {
        access: row_nbytes(access)
        for access in accesses
        if access.layout.nbytes and not isinstance(access.backing, FlatBacking)
    }
    total = sum(width * access.layout.shape[0] for access, width in widths.items())
    map_of = cache(_map_of)  # A file's arrays share one map, since each map holds a descriptor.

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

    return [reader(access) for access in accesses]


def _map_of(source: ByteSource) -> memoryview:
    """A memory map. It is empty if the source is no local file, or the system allows no map."""
    if isinstance(source, LocalFile):
        with suppress(OSError, ValueError):
            return map_file(source.fileno())
    return memoryview(b"")
