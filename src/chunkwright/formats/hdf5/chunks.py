"""An HDF5 array's chunks as stored bytes.

A few chunks come from libhdf5, one call each. Many come by positional reads, outside its lock,
once listing the index has become cheaper than asking. A file that is being written has one
owner of the truth, so there every chunk comes from libhdf5.
"""

import operator
import threading

import numpy as np
from h5py import h5d

from chunkwright.codecs.pipeline import Pipeline
from chunkwright.errors import CorruptError
from chunkwright.formats.backing import ChunkStore, Encoded, PositionalReader
from chunkwright.formats.hdf5.failures import LIBRARY_ERRORS, damaged, translated
from chunkwright.formats.hdf5.file import Hdf5File
from chunkwright.formats.hdf5.index import (
    ChunkIndex,
    inside,
    is_misnumbered,
    list_chunks,
    renumbered,
)
from chunkwright.geometry.layout import Layout
from chunkwright.geometry.types import Buffer, Coord, Coords, Values

_ASKED_PER_LISTED = 4
"""Asking for one chunk takes about as long as listing this many."""

_FEWEST_WORTH_LISTING = 16
_GAP_NBYTES = 8 * 2**10
"""Reading through a gap this long is as quick as a second read."""


class Hdf5Chunks(ChunkStore):
    takes_masks = True

    def __init__(
        self,
        dataset: h5d.DatasetID,
        file: Hdf5File,
        reader: PositionalReader | None,
        label: str,
        layout: Layout,
        pipeline: Pipeline,
    ) -> None:
        self.label, self.layout, self.pipeline = label, layout, pipeline
        self._dataset, self._file, self._reader = dataset, file, reader
        self._index: ChunkIndex | None = None
        self._asked = 0
        self._listing = threading.Lock()
        self._has_chunks: bool | None = None

    def expect(self, count: int) -> None:
        self._asked += count
        if (
            self._asked >= _FEWEST_WORTH_LISTING
            and count > 1
            and self._asked * _ASKED_PER_LISTED >= self.layout.grid.count
        ):
            self._load_index()

    def fetch(self, coords: Coords) -> Encoded:
        if self._index is not None:
            return self._read(self._index.find(coords))
        with self._file.guard():
            found = [self._ask(coord) for coord in coords.tolist()]
        return Encoded([payload for payload, _ in found], [mask for _, mask in found])

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        with self._file.guard():
            return self._ask(coord)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        corners = (coords * self.layout.chunks).tolist()
        masks = chunks.masks or [0] * len(corners)
        write = self._dataset.write_direct_chunk
        with self._file.guard(), translated("write", self.label):
            for corner, payload, mask in zip(corners, chunks.payloads, masks, strict=True):
                if payload is not None:
                    write(corner, payload, mask)
                    self._has_chunks = True

    def stored(self) -> Coords:
        self._load_index()
        if self._index is not None:
            return self._index.coords()
        grid = self.layout.grid
        with self._file.guard(), translated("list the chunks of", self.label):
            if is_misnumbered(self._dataset):
                return renumbered(self._dataset, grid, lambda c: self._ask(c)[0] is not None)
            coords, _ = list_chunks(self._dataset, grid)
        return coords[inside(coords, grid)]

    def _ask(self, coord: Coord) -> tuple[Buffer | None, int]:
        if self._has_chunks is False:
            return None, 0
        try:
            corner = tuple(map(operator.mul, coord, self.layout.chunks))
            mask, payload = self._dataset.read_direct_chunk(corner)
        except (*LIBRARY_ERRORS, MemoryError) as error:
            if "not allocated" in str(error):
                return None, 0
            # With no index at all, libhdf5 reports no size, and h5py fails in one of several ways.
            with translated("read", self.label):
                if self._has_chunks is None:
                    self._has_chunks = self._dataset.get_num_chunks() > 0
            if not self._has_chunks:
                return None, 0
            raise damaged(f"read chunk {tuple(coord)} of", self.label, error) from None
        return payload, mask

    def _load_index(self) -> None:
        with self._listing:
            if self._index is not None or self._reader is None:
                return
            grid = self.layout.grid
            with translated("list the chunks of", self.label):
                if grid.count >= 2**63 or is_misnumbered(self._dataset):
                    self._reader = None
                    return
                coords, entries = list_chunks(self._dataset, grid)
            kept = inside(coords, grid)
            if kept.all() and self._agrees(coords, entries):
                self._index = ChunkIndex.of(grid, coords, entries)
            else:
                self._reader = None

    def _agrees(self, coords: Coords, entries: Values) -> bool:
        """Some versions of libhdf5 list addresses that leave out the user block."""
        largest = 4 * self.layout.chunk_nbytes + 2**16
        if len(entries) and (entries.min() < 0 or entries[:, 2].max() > largest):
            return False
        for row in {0, len(coords) // 2, len(coords) - 1} if len(coords) else ():
            try:
                (payload,), _ = self._read(entries[row : row + 1])
            except CorruptError:
                return False
            if payload is None or self._ask(coords[row].tolist()) != (
                bytes(payload),
                entries[row, 0],
            ):
                return False
        return True

    def _read(self, entries: Values) -> Encoded:
        assert self._reader is not None
        masks, offsets, sizes = entries.T
        order = np.flatnonzero(sizes)
        order = order[np.argsort(offsets[order], kind="stable")]
        starts = offsets[order]
        stops = starts + sizes[order]
        gaps = starts[1:] - stops[:-1]
        breaks = (np.flatnonzero((gaps < 0) | (gaps > _GAP_NBYTES)) + 1).tolist()
        places, firsts, lasts = order.tolist(), starts.tolist(), stops.tolist()
        payloads: list[Buffer | None] = [None] * len(entries)
        for a, b in zip([0, *breaks], [*breaks, len(places)], strict=True) if places else ():
            base = firsts[a]
            run = memoryview(self._reader.read(base, lasts[b - 1] - base))
            for place, first, last in zip(places[a:b], firsts[a:b], lasts[a:b], strict=True):
                payloads[place] = run[first - base : last - base]
        return Encoded(payloads, masks.tolist() if masks.any() else None)
