"""An HDF5 array's chunks as stored bytes.

A few chunks come from libhdf5, one call each. Many come by positional reads, outside its lock,
once listing the index has become cheaper than asking. A file that is being written has one
owner of the truth, so there every chunk comes from libhdf5.
"""

import math
import operator
import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np
from h5py import h5d, h5i, h5p, h5t

from chunkwright.errors import CorruptError
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5.chunk_index import inside, is_listable, list_chunks
from chunkwright.formats.hdf5.libhdf5.direct_chunks import DirectChunks
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.hyperslabs import (
    VIEW_CALL_NBYTES,
    read_box,
    widened,
    write_box,
)
from chunkwright.model.backing import ChunkBacking, Encoded, Layout, Place, UnfilteredBacking
from chunkwright.model.bytes import ByteSource
from chunkwright.model.chunk_map import ChunkIndex, chunk_numbers
from chunkwright.model.grid import Box
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords, Values
from chunkwright.storage.ranges import read_chunks

_ASKED_PER_LISTED = 4
"""Asking for one chunk takes about as long as listing this many."""

_FEWEST_WORTH_LISTING = 16

LEAST_NBYTES = 256 * 2**10
"""Smaller chunks are as quickly read whole, in batches."""

_NATIVE_CALL_NBYTES = 4 * 2**10
_LISTED_NBYTES = 2 * 2**10
"""Listing a chunk takes about as long as reading this many bytes."""


def implies_fill(dcpl: h5p.PropDCID) -> bool:
    """Whether an array takes space a chunk at a time, and reads as its fill where it has none."""
    return bool(
        dcpl.get_layout() == h5d.CHUNKED
        and dcpl.get_alloc_time() == h5d.ALLOC_TIME_INCR
        and dcpl.get_fill_time() != h5d.FILL_TIME_NEVER
        and dcpl.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED
    )


class Hdf5Chunks(ChunkBacking):
    """Fetches and stores chunks. `open_source` gives the file's bytes, and is called once."""

    takes_masks = True

    def __init__(
        self,
        dataset: h5d.DatasetID,
        file: Hdf5File,
        open_source: Callable[[], ByteSource | None] | None,
        label: str,
        layout: Layout,
        pipeline: Pipeline,
    ) -> None:
        self.label, self.layout, self.pipeline = label, layout, pipeline
        self._dataset, self._file, self._open_source = dataset, file, open_source
        self.remote = file.bytes is not None and file.bytes.remote
        self._index: ChunkIndex | None = None
        self._asked = 0
        self._listing = threading.Lock()
        self._direct = DirectChunks(dataset, layout, label, filtered=bool(pipeline.stages))

    @property
    def implies_fill(self) -> bool:
        return implies_fill(self._dataset.get_create_plist())

    def expect(self, count: int) -> None:
        self._asked += count
        if (
            self._asked >= _FEWEST_WORTH_LISTING
            and self._asked * _ASKED_PER_LISTED >= self.layout.grid.count
        ):
            self._load_index()

    def fetch(self, coords: Coords) -> Encoded:
        if self._index is not None:
            return read_chunks(self._index.find(coords))
        with self._file.guard():
            found = [self._direct.read(coord) for coord in coords.tolist()]
        return Encoded([payload for payload, _ in found], [mask for _, mask in found])

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        with self._file.guard():
            return self._direct.read(coord)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        with self._file.guard():
            self._direct.write(coords, chunks)

    def stored(self) -> Coords:
        self._load_index()
        if self._index is not None:
            return self._index.stored()
        with self._file.guard():
            return self._direct.stored()

    def stored_count(self) -> int:
        """Count without listing. Another program's SWMR writer may have stored past the shape."""
        with self._file.guard(), translated("list the chunks of", self.label):
            return min(int(self._dataset.get_num_chunks()), self.layout.grid.count)

    def _load_index(self) -> None:
        """Load the chunk index, or note that it cannot be trusted. Later calls do nothing."""
        with self._listing:
            open_source, self._open_source = self._open_source, None
            if open_source is None or (source := open_source()) is None:
                return
            grid = self.layout.grid
            with self._file.guard(), translated("list the chunks of", self.label):
                if grid.count >= 2**63 or not is_listable(self._dataset):
                    return
                coords, entries = list_chunks(self._dataset, grid)
                trusted = inside(coords, grid).all() and self._agrees(source, coords, entries)
            if trusted:
                ranges, masks = entries[:, 1:], entries[:, 0]
                self._index = ChunkIndex.of(source, grid.counts, coords, ranges, masks)

    def _agrees(self, source: ByteSource, coords: Coords, entries: Values) -> bool:
        """Whether a listing is plausible, and three of its chunks are those that libhdf5 reads.

        Some versions of libhdf5 list addresses that leave out the user block.
        """
        sizes, largest = entries[:, 2], 4 * self.layout.chunk_nbytes + 2**16
        if len(entries) and (entries.min() < 0 or not 0 < sizes.min() <= sizes.max() <= largest):
            return False
        for row in {0, len(coords) // 2, len(coords) - 1} if len(coords) else ():
            mask, offset, nbytes = entries[row].tolist()
            try:
                payload = source.read(offset, nbytes)
            except CorruptError:
                return False
            asked, asked_mask = self._direct.read(coords[row].tolist())
            if (bytes(asked or b""), asked_mask) != (bytes(payload), mask):
                return False
        return True


class Hdf5UnfilteredChunks(Hdf5Chunks, UnfilteredBacking):
    """Large chunks with no filter, whose parts are read by offset or by hyperslab."""

    def expect(self, count: int) -> None:
        self._asked += count
        if self._asked * self.layout.chunk_nbytes >= self.layout.grid.count * _LISTED_NBYTES:
            self._load_index()

    def locate(self, coord: Coord) -> Place | None:
        if self._index is None and self._open_source is not None:
            self.expect(1)
        if self._index is None:
            return None
        offset, nbytes = self._index.range_of(coord)
        return Place(self._index.source, offset) if nbytes == self.layout.chunk_nbytes else None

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
        """Whether a chunk fits libhdf5's cache, so that to read a part is to read it whole."""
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
        steps = zip(box.start, self.layout.chunks, strict=True)
        return self._direct.has_full_size(tuple([at - at % step for at, step in steps]))

    def _agrees(self, source: ByteSource, coords: Coords, entries: Values) -> bool:
        """Check sizes alone, unless there is a user block: to compare such chunks is slow."""
        if h5i.get_file_id(self._dataset).get_create_plist().get_userblock():
            return super()._agrees(source, coords, entries)
        numbers = chunk_numbers(coords, self.layout.grid.counts)
        sized = (entries[:, 2] == self.layout.chunk_nbytes).all() and (entries >= 0).all()
        return bool(sized) and len(np.unique(numbers)) == len(numbers)
