"""Large HDF5 chunks that have no filter, and so can be read and written in parts."""

import math
import operator
from functools import cached_property

import numpy as np
from h5py import h5i

from chunkwright.formats.backing import Place, PlainStore
from chunkwright.formats.hdf5.capi import chunk_nbytes
from chunkwright.formats.hdf5.chunks import Hdf5Chunks
from chunkwright.formats.hdf5.failures import translated
from chunkwright.formats.hdf5.spaces import spaces
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Coord, Coords, Values

LEAST_NBYTES = 256 * 2**10
"""Smaller chunks are as quickly read whole, in batches."""

_LISTED_NBYTES = 2 * 2**10
"""Listing a chunk takes about as long as reading this many bytes."""


class Hdf5PlainChunks(Hdf5Chunks, PlainStore):
    @cached_property
    def call_nbytes(self) -> float:  # type: ignore[override]
        # libhdf5 reads the whole of a chunk that fits its cache, and keeps it there.
        cache_nbytes = self._dataset.get_access_plist().get_chunk_cache()[1]
        if self.layout.chunk_nbytes <= cache_nbytes:
            return math.inf
        return 4 * 2**10 if self._file.native else 32 * 2**10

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

    def read_part(self, box: Box, out: Values) -> bool:
        with self._file.guard(), translated("read", self.label):
            if not self._is_whole(box):
                return False
            room = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
            self._dataset.read(*spaces(self._dataset, box), room, self._dataset.get_type())
        if room is not out:
            out[...] = room
        return True

    def write_part(self, box: Box, values: Values) -> bool:
        with self._file.guard(), translated("write", self.label):
            if not self._is_whole(box):
                return False
            values = np.ascontiguousarray(values)
            self._dataset.write(*spaces(self._dataset, box), values, self._dataset.get_type())
        return True

    def _is_whole(self, box: Box) -> bool:
        """Whether the chunk of `box` is stored, at full size. libhdf5 would not notice."""
        corner = tuple(
            map(operator.sub, box.start, map(operator.mod, box.start, self.layout.chunks))
        )
        return (
            self._is_indexed(corner)
            and chunk_nbytes(self._dataset, corner) == self.layout.chunk_nbytes
        )

    def _agrees(self, coords: Coords, entries: Values) -> bool:
        """To compare such chunks costs more than most reads, and only a user block needs it."""
        if h5i.get_file_id(self._dataset).get_create_plist().get_userblock():
            return super()._agrees(coords, entries)
        numbers = np.ravel_multi_index(tuple(coords.T), self.layout.grid.counts)
        sized = (entries[:, 2] == self.layout.chunk_nbytes).all() and (entries >= 0).all()
        return bool(sized) and len(np.unique(numbers)) == len(numbers)
