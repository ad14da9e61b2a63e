"""The fast route for uncompressed, unchunked values: read just the bytes that are wanted."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from chunkwright.engine.base import Access
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.formats.backing import FlatStore
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Shape, Values

_RUN_NBYTES = 2**20
_CALL_NBYTES = 16 * 2**10
"""Reading past this many unwanted bytes takes as long as one more call."""


class FlatAccess(Access):
    backing: FlatStore

    def __init__(self, backing: FlatStore, workers: Workers) -> None:
        super().__init__(backing, workers)
        shape, self._itemsize = self.layout.shape, self.layout.dtype.itemsize
        strides = [math.prod(shape[axis + 1 :]) * self._itemsize for axis in range(len(shape))]
        if backing.record_nbytes is not None:
            strides[0] = backing.record_nbytes
        self._strides = tuple(strides)

    def _read_box(self, box: Box, out: Values) -> None:
        offset = self.backing.offset + sum(map(operator.mul, box.start, self._strides))
        if out.size == 1 or self._span_nbytes(out.shape) <= _CALL_NBYTES:
            self._read_run(offset, out)
            return
        axis = min(range(out.ndim), key=lambda axis: self._cost(out.shape, axis))
        cuts = list(even_slices(out.shape[axis], max(_RUN_NBYTES // self._strides[axis], 1)))
        runs = itertools.product(*map(range, out.shape[:axis]), cuts)

        def read(run: Any) -> None:
            first = [cell if isinstance(cell, int) else cell.start for cell in run]
            self._read_run(offset + sum(map(operator.mul, first, self._strides)), out[run])

        # Short runs are all Python, and threads would only queue for its lock.
        long_runs = self._span_nbytes(out.shape[axis:]) >= _RUN_NBYTES // 8
        (self.workers if long_runs else Workers(1)).each(read, runs)

    def _cost(self, shape: Shape, axis: int) -> float:
        """Of one read for each index of the axes before `axis`."""
        if self._span_nbytes(shape[axis + 1 :]) > max(_RUN_NBYTES, self._itemsize):
            return math.inf
        return math.prod(shape[:axis]) * (_CALL_NBYTES + self._span_nbytes(shape[axis:]))

    def _span_nbytes(self, shape: Shape) -> int:
        """From the first byte to the last of a box that covers the trailing axes."""
        steps = zip(reversed(shape), reversed(self._strides), strict=False)
        return self._itemsize + sum((length - 1) * stride for length, stride in steps)

    def _read_run(self, offset: int, out: Values) -> None:
        nbytes = self._span_nbytes(out.shape)
        if nbytes == out.nbytes and out.flags.c_contiguous:
            self.backing.file.read_into(offset, out.reshape(-1).view(np.uint8).data)
            return
        run = staging(nbytes)
        self.backing.file.read_into(offset, run)
        strides = self._strides[len(self._strides) - out.ndim :]
        out[...] = np.ndarray(out.shape, out.dtype, run, strides=strides)
