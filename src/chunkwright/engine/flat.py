"""The fast route for uncompressed values: read the wanted bytes in as few calls as pay."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.model.backing import FlatBacking
from chunkwright.model.bytes import ByteSource
from chunkwright.model.grid import Box, Grid, row_major_strides, slab
from chunkwright.model.types import Shape, Values

LONG_RUN_NBYTES = 128 * 2**10
"""Shorter runs are all Python, and threads would only queue for its lock."""

_RUN_NBYTES = 2**20
_MOST_RUNS = 4096
_CALL_NBYTES = 16 * 2**10
"""Reading past this many unwanted bytes takes as long as one more call."""


class StridedReader:
    """Reads boxes of row-major values of `shape`, whose rows may lie `record_nbytes` apart."""

    def __init__(self, shape: Shape, itemsize: int, record_nbytes: int | None = None) -> None:
        strides = row_major_strides(shape, itemsize)
        if record_nbytes is not None:
            strides[0] = record_nbytes
        self._itemsize, self._strides = itemsize, tuple(strides)

    def offset_of(self, cell: Sequence[int]) -> int:
        return sum(map(operator.mul, cell, self._strides))

    def cost(self, shape: Shape) -> float:
        """The time that reading a box takes, as a number of bytes read in one go."""
        if (span := self._span_nbytes(shape)) <= _CALL_NBYTES:
            return _CALL_NBYTES + span
        return min(self._cost(shape, axis) for axis in range(len(shape)))

    def read(self, source: ByteSource, offset: int, out: Values, cores: int) -> None:
        """Fill `out` with the box whose first cell lies at `offset`."""
        if (span := self._span_nbytes(out.shape)) <= _CALL_NBYTES or out.size == 1:
            self._read_run(source, offset, span, out)
            return
        axis = min(range(out.ndim), key=lambda axis: self._cost(out.shape, axis))
        if axis and (span := self._span_nbytes(out.shape[axis:])) <= _CALL_NBYTES:
            self._read_short_runs(source, offset, span, out, axis)
            return
        cuts = list(even_slices(out.shape[axis], max(_RUN_NBYTES // self._strides[axis], 1)))

        def read(run: Any) -> None:
            part, first = out[run], (*run[:-1], run[-1].start)
            self._read_run(
                source, offset + self.offset_of(first), self._span_nbytes(part.shape), part
            )

        runs = itertools.product(*map(range, out.shape[:axis]), cuts)
        longest = self._span_nbytes((cuts[0].stop, *out.shape[axis + 1 :]))
        Workers(cores if longest >= LONG_RUN_NBYTES else 1).each(read, runs)

    def _read_short_runs(
        self, source: ByteSource, offset: int, span: int, out: Values, axis: int
    ) -> None:
        """One run for each index of the axes before `axis`, copied to `out` many at a time."""
        counts, most = out.shape[:axis], min(_RUN_NBYTES // span, _MOST_RUNS)
        few = math.prod(counts) <= most
        for box in [Box.whole(counts)] if few else Grid(counts, slab(counts, most)).pieces():
            steps = zip(box.start, box.stop, self._strides, strict=False)
            places = itertools.product([offset], *[range(a * s, b * s, s) for a, b, s in steps])
            runs = b"".join(source.read_batch([(source, [(at, span) for at in map(sum, places)])]))
            part = out[box.slices]
            packed = row_major_strides(part.shape[:axis], span)
            strides = (*packed, *self._strides[axis:])
            part[...] = np.ndarray(part.shape, out.dtype, runs, strides=strides)

    def _cost(self, shape: Shape, axis: int) -> float:
        """Of one read for each index of the axes before `axis`."""
        if self._span_nbytes(shape[axis + 1 :]) > max(_RUN_NBYTES, self._itemsize):
            return math.inf
        return math.prod(shape[:axis]) * (_CALL_NBYTES + self._span_nbytes(shape[axis:]))

    def _span_nbytes(self, shape: Shape) -> int:
        """From the first byte to the last of a box that covers the trailing axes."""
        strides = self._strides[len(self._strides) - len(shape) :]
        return self._itemsize + sum(map(operator.mul, shape, strides)) - sum(strides)

    def _read_run(self, source: ByteSource, offset: int, nbytes: int, out: Values) -> None:
        if nbytes == out.nbytes and out.flags.c_contiguous:
            source.read_into(offset, out.reshape(-1).view(np.uint8).data)
            return
        run = staging(nbytes)
        source.read_into(offset, run)
        strides = self._strides[len(self._strides) - out.ndim :]
        out[...] = np.ndarray(out.shape, out.dtype, run, strides=strides)


class FlatAccess(Access):
    """Reads values that have no chunks by their offsets."""

    backing: FlatBacking

    def __init__(self, backing: FlatBacking, workers: Workers) -> None:
        super().__init__(backing, workers)
        layout = self.layout
        self._reader = StridedReader(layout.shape, layout.dtype.itemsize, backing.record_nbytes)

    def _read_box(self, box: Box, out: Values) -> None:
        offset = self.backing.offset + self._reader.offset_of(box.start)
        self._reader.read(self.backing.source, offset, out, self.cores)
