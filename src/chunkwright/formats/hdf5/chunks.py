"""An HDF5 array's chunks as stored bytes.

A few chunks of a local file come from libhdf5, one call each. Many come by positional reads,
outside its lock, once listing the index has become cheaper than asking. In a remote file we find
every chunk ourselves, as libhdf5 would wait for one node of the index at a time. A file that is
being written has one owner of the truth, so there every chunk comes from libhdf5.
"""

import math
import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from h5py import Dataset, h5d, h5f, h5i, h5p, h5t

from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.chunk_index import btree_k, list_places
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
from chunkwright.model.chunk_map import ChunkIndex
from chunkwright.model.grid import Box, Grid
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords, Values
from chunkwright.storage.ranges import read_chunks

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.index.nodes import FileFormat
    from chunkwright.formats.hdf5.index.reader import IndexReader

OpenSource: TypeAlias = Callable[[], ByteSource | None]

_KEPT_READERS = 64
_KEPT_CHUNKS = 2**16
"""So many places take a few megabytes."""

_ASKED_PER_LISTED = 16
"""Asking libhdf5 for one chunk takes about as long as parsing the places of this many."""

_FEWEST_WORTH_LISTING = 32
_FEWEST_WORTH_PARSING = 512
"""libhdf5 lists fewer chunks of a local file sooner than our parser starts."""

_LISTED_PER_FETCHED = 4
"""Reads of a remote array that have come to one in so many of its chunks list all the rest."""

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


def file_format(file: h5f.FileID) -> "FileFormat":
    from chunkwright.formats.hdf5.index.nodes import FileFormat

    fcpl = file.get_create_plist()
    address_nbytes, length_nbytes = fcpl.get_sizes()
    return FileFormat(fcpl.get_userblock(), address_nbytes, length_nbytes, btree_k(fcpl))


def index_reader(dataset: h5d.DatasetID, source: ByteSource, file: Hdf5File) -> "IndexReader":
    """A parser of a chunked array's index. `source` has the bytes of the array's file.

    A copy opens an array several times, so a remote file keeps its first few parsers.
    """
    from chunkwright.formats.hdf5.index.reader import IndexReader

    address, kept = object_header(dataset).address, file.index_readers
    if address in kept and kept[address][0].source is source:
        return kept[address][0]
    dcpl = dataset.get_create_plist()
    grid = Grid(dataset.shape, dcpl.get_chunk())
    reader = IndexReader(
        source,
        file_format(h5i.get_file_id(dataset)),
        address,
        grid,
        Dataset(dataset).maxshape,
        filtered=dcpl.get_nfilters() > 0,
    )
    chunks = grid.count + sum(count for _, count in list(kept.values()))
    if source.remote and not file.writable and len(kept) < _KEPT_READERS and chunks <= _KEPT_CHUNKS:
        kept[address] = reader, grid.count
    return reader


class Hdf5Chunks(ChunkBacking):
    """Fetches and stores chunks. `open_source` gives the file's bytes, if we may read them."""

    takes_masks = True

    def __init__(
        self,
        dataset: h5d.DatasetID,
        file: Hdf5File,
        open_source: OpenSource,
        label: str,
        layout: Layout,
        pipeline: Pipeline,
    ) -> None:
        self.label, self.layout, self.pipeline = label, layout, pipeline
        self._dataset, self._file, self._open_source = dataset, file, open_source
        self.remote = file.bytes is not None and file.bytes.remote
        self._index: ChunkIndex | None = None
        """All the chunks, once they have been listed."""
        self._listed, self._asked = False, 0
        self._direct = DirectChunks(dataset, layout, label, filtered=bool(pipeline.stages))

    @property
    def implies_fill(self) -> bool:
        return implies_fill(self._dataset.get_create_plist())

    def expect(self, coords: Coords) -> None:
        self._asked += len(coords)
        if self._listing_pays():
            self._list()
        self._covering(coords)

    def fetch_order(self, coords: Coords) -> Values | None:
        """A request runs through short gaps, so batches that interleave fetch the same bytes."""
        if not self.remote or (index := self._covering(coords)) is None:
            return None
        return index.find(coords).ranges[:, 0].argsort(kind="stable")

    def fetch(self, coords: Coords) -> Encoded:
        if (index := self._covering(coords)) is not None:
            return read_chunks(index.find(coords))
        with self._file.guard():
            found = [self._direct.read(coord) for coord in coords.tolist()]
        return Encoded([payload for payload, _ in found], [mask for _, mask in found])

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        if self.remote:
            return super().fetch_one(coord)
        with self._file.guard():
            return self._direct.read(coord)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        with self._file.guard(), self._file.gathering() if len(coords) > 1 else nullcontext():
            self._direct.write(coords, chunks)

    def stored(self) -> Coords:
        if self._parsing_pays:
            self._list()
        if self._index is not None:
            return self._index.stored()
        with self._file.guard():
            return self._direct.stored()

    def stored_count(self) -> int:
        if self.remote or self._index is not None:
            return len(self.stored())
        # Another program's SWMR writer may have stored chunks past the shape.
        with self._file.guard(), translated("list the chunks of", self.label):
            return min(int(self._dataset.get_num_chunks()), self.layout.grid.count)

    def whole_index(self) -> ChunkIndex | None:
        if self._source is not self._file.bytes:
            return None  # A link leads to it, and may come to lead elsewhere.
        self._list()
        return self._index

    @cached_property
    def _source(self) -> ByteSource | None:
        return self._open_source()

    @cached_property
    def _reader(self) -> "IndexReader | None":
        if self._source is None:
            return None
        with self._file.guard(), translated("list the chunks of", self.label):
            return index_reader(self._dataset, self._source, self._file)

    @property
    def _parsing_pays(self) -> bool:
        return self.remote or self.layout.grid.count >= _FEWEST_WORTH_PARSING

    def _listing_pays(self) -> bool:
        count = self.layout.grid.count
        if self.remote:
            return self._asked * _LISTED_PER_FETCHED >= count
        return self._asked >= _FEWEST_WORTH_LISTING + count // _ASKED_PER_LISTED

    def _list(self) -> None:
        """List all chunks, if they can be. Later calls do nothing."""
        if self._listed or self._source is None:
            return
        places = None
        if not self._parsing_pays:
            with self._file.guard(), translated("list the chunks of", self.label):
                places = list_places(self._dataset, self.layout)
        if places is not None:
            self._index = ChunkIndex.of(self._source, self.layout.grid.counts, *places)
        elif self._reader is not None:
            self._index = self._reader.whole()
        self._listed = True

    def _covering(self, coords: Coords) -> ChunkIndex | None:
        """An index that is right for `coords`, or None if libhdf5 is to be asked for them."""
        if self._index is None and self.remote and self._reader is not None:
            return self._reader.covering(coords)
        return self._index


class Hdf5UnfilteredChunks(Hdf5Chunks, UnfilteredBacking):
    """Large chunks with no filter, whose parts are read by offset or by hyperslab."""

    def locate(self, coord: Coord) -> Place | None:
        if (index := self._index) is None:
            self.expect(coords := np.array([coord], np.int64))
            index = self._covering(coords)
            if index is None:
                return None
        offset, nbytes = index.range_of(coord)
        return Place(index.source, offset) if nbytes == self.layout.chunk_nbytes else None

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

    def _listing_pays(self) -> bool:
        if self.remote:
            return super()._listing_pays()
        return self._asked * self.layout.chunk_nbytes >= self.layout.grid.count * _LISTED_NBYTES
