"""Rows that must be decoded, served from a pool of decoded bands.

A band is the rows of one chunk, across all other axes. The pool is a single array, so a batch
is gathered from it by one NumPy call however many chunks it touches.
"""

import math
import threading
from functools import cached_property

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.rows.direct import Rows, is_stretch
from chunkwright.engine.workers import even_slices
from chunkwright.model.grid import Box
from chunkwright.model.types import Values

_OBJECT_NBYTES = 128
"""What Python spends on a value of variable length besides its content."""

_OBJECT_BAND_NBYTES = 32 * 2**10
_SAMPLED_ROWS = 16
_TASK_NBYTES = 2**20
_MOST_BANDS = 2**28
_BULK_BANDS = 16
"""A stretch of this many bands is read past the pool, and leaves it to those who come back."""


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
        self._clock = 0
        self._lock = threading.Lock()

    @cached_property
    def _pool(self) -> Values:
        return np.empty((self.slot_count * self.band_rows, *self.tail), self.layout.dtype)

    @cached_property
    def _band_in(self) -> Values:
        return np.full(self.slot_count, -1)

    @cached_property
    def _last_used(self) -> Values:
        return np.zeros(self.slot_count, np.int64)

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
                self.read_into(
                    start, self._pool[at : at + min(self.band_rows, self.length - start)]
                )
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

        access.backing.expect(len(coords))
        access.workers.each(decode, even_slices(len(coords), max(_TASK_NBYTES // coder.nbytes, 1)))
