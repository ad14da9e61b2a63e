"""Large HDF5 chunks that have no filter, and so can be read and written in parts."""

import math
import operator
from functools import cached_property

import numpy as np
from h5py import h5i, h5t

from chunkwright.formats.backing import Place, PlainStore
from chunkwright.formats.hdf5.capi import unfiltered_nbytes
from chunkwright.formats.hdf5.chunks import Hdf5Chunks
from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.hyperslabs import VIEW_CALL_NBYTES, read_box, widened, write_box
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Coord, Coords, Values

LEAST_NBYTES = 256 * 2**10
"""Smaller chunks are as quickly read whole, in batches."""

_NATIVE_CALL_NBYTES = 4 * 2**10
_LISTED_NBYTES = 2 * 2**10
"""Listing a chunk takes about as long as reading this many bytes."""


class Hdf5PlainChunks(Hdf5Chunks, PlainStore):
    def expect(self, count: int) -> None:
        self._asked += count
        if self._asked * self.layout.chunk_nbytes >= self.layout.grid.count * _LISTED_NBYTES:
            self._load_index()

    def locate(self, coord: Coord) -> Place | None:
        if self._index is None and self._open_reader is not None:
            self.expect(1)
        if self._index is None or self._reader is None:
            return None
        _, offset, nbytes = self._index.entry(coord)
        return Place(self._reader, offset) if nbytes == self.layout.chunk_nbytes else None

    def part_cost(self, box: Box) -> float:
        if self._is_cached:
            return math.inf
        shape, chunks = self._around(box).shape, self.layout.chunks
        cut = [axis for axis, length in enumerate(shape) if length < chunks[axis]]
        runs = math.prod(shape[: cut[-1]]) if cut else 1
        call_nbytes = _NATIVE_CALL_NBYTES if self._file.native else VIEW_CALL_NBYTES
        return runs * call_nbytes + math.prod(shape) * self.layout.dtype.itemsize

    def read_part(self, box: Box, out: Values) -> bool:
        with self._file.guard(), translated("read", self.label):
            if whole := self._is_whole(box):
                read_box(self._dataset, self._type, box, self._around(box), out, zeroed=False)
        return whole

    def write_part(self, box: Box, values: Values) -> bool:
        with self._file.guard(), translated("write", self.label):
            if whole := self._is_whole(box):
                write_box(self._dataset, self._type, box, self._around(box), values)
        return whole

    @cached_property
    def _is_cached(self) -> bool:
        """libhdf5 reads the whole of a chunk that fits its cache, and keeps it there."""
        cache_nbytes: int = self._dataset.get_access_plist().get_chunk_cache()[1]
        return self.layout.chunk_nbytes <= cache_nbytes

    @cached_property
    def _type(self) -> h5t.TypeID:
        return self._dataset.get_type()

    def _around(self, box: Box) -> Box:
        if self._file.native or math.prod(box.shape[:-1]) == 1:
            return box
        layout = self.layout
        own = layout.grid.box([*map(operator.floordiv, box.start, layout.chunks)])
        return widened(box, own, layout.dtype.itemsize)

    def _is_whole(self, box: Box) -> bool:
        """Whether the chunk of `box` is stored, at full size. libhdf5 would not notice."""
        steps = zip(box.start, self.layout.chunks, strict=True)
        corner, full = tuple([at - at % step for at, step in steps]), self.layout.chunk_nbytes
        return self._is_indexed(corner) and unfiltered_nbytes(self._dataset, corner) == full

    def _agrees(self, coords: Coords, entries: Values) -> bool:
        """To compare such chunks costs more than most reads, and only a user block needs it."""
        if h5i.get_file_id(self._dataset).get_create_plist().get_userblock():
            return super()._agrees(coords, entries)
        numbers = np.ravel_multi_index(tuple(coords.T), self.layout.grid.counts)
        sized = (entries[:, 2] == self.layout.chunk_nbytes).all() and (entries >= 0).all()
        return bool(sized) and len(np.unique(numbers)) == len(numbers)
