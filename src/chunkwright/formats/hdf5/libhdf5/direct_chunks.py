"""Read and write an array's stored chunks through libhdf5, one call each."""

import operator

from h5py import h5d

from chunkwright.formats.hdf5.libhdf5.capi import read_chunk, stored_nbytes, unfiltered_nbytes
from chunkwright.formats.hdf5.libhdf5.chunk_index import stored_coords
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, damaged, translated
from chunkwright.model.backing import Encoded, Layout
from chunkwright.model.types import Buffer, Cell, Coord, Coords

_UNSTORED = ("chunk storage is not allocated", "chunk address isn't defined")
"""libhdf5 tells a chunk that was never written from one that it cannot read only by its words.

Were they to change, such a chunk would be reported as damaged. None would be misread.
"""


class DirectChunks:
    """libhdf5's direct chunk reads and writes, with filter masks that are always right."""

    def __init__(
        self, dataset: h5d.DatasetID, layout: Layout, label: str, *, filtered: bool
    ) -> None:
        self._dataset, self._layout, self._label, self._filtered = dataset, layout, label, filtered
        self._has_index: bool | None = None
        self._latest: tuple[Cell, int] | None = None
        """The corner and the mask of the chunk that was written last."""

    def read(self, coord: Coord) -> tuple[Buffer | None, int]:
        """A chunk's stored bytes, or None if it was never written, and its filter mask."""
        corner = tuple(map(operator.mul, coord, self._layout.chunks))
        if not self._is_indexed(corner):
            return None, 0
        try:
            if self._filtered:
                mask, payload = self._dataset.read_direct_chunk(corner)
            else:
                mask, payload = read_chunk(self._dataset, corner, self._layout.chunk_nbytes)
        except (*LIBRARY_ERRORS, MemoryError) as error:
            if any(words in str(error) for words in _UNSTORED):
                return None, 0
            raise damaged(f"read chunk {tuple(coord)} of", self._label, error) from None
        return payload, self._latest[1] if self._latest and self._latest[0] == corner else mask

    def write(self, coords: Coords, chunks: Encoded) -> None:
        corners = (coords * self._layout.chunks).tolist()
        masks = chunks.masks or [0] * len(corners)
        write = self._dataset.write_direct_chunk
        # The sizes of a chunk that skipped its compressor, without a checksum and with one.
        nbytes = self._layout.chunk_nbytes
        unfiltered = (nbytes, nbytes + 4) if self._filtered else ()
        with translated("write", self._label):
            for corner, payload, mask in zip(corners, chunks.payloads, masks, strict=True):
                if payload is None:
                    continue
                if mask or len(payload) in unfiltered:
                    self._force_new_mask(corner, len(payload), mask)
                write(corner, payload, mask)
                self._has_index, self._latest = True, (tuple(corner), mask)
            if self._latest is not None and self._filtered:
                self._evict_lookup(self._latest[0])

    def stored(self) -> Coords:
        """The coords of the chunks that have been written."""
        grid = self._layout.grid
        with translated("list the chunks of", self._label):
            return stored_coords(self._dataset, grid, lambda c: self.read(c)[0] is not None)

    def has_full_size(self, corner: Cell) -> bool:
        """Whether an unfiltered chunk is stored, at full size. libhdf5 reads one without asking."""
        full = self._layout.chunk_nbytes
        return self._is_indexed(corner) and unfiltered_nbytes(self._dataset, corner) == full

    def _force_new_mask(self, corner: list[int], nbytes: int, mask: int) -> None:
        """Change a chunk's size, since libhdf5 keeps its old mask if that stays the same."""
        old, old_mask = self.read(tuple(map(operator.floordiv, corner, self._layout.chunks)))
        if old is not None and len(old) == nbytes and old_mask != mask:
            self._dataset.write_direct_chunk(corner, bytes(nbytes + 1), mask)

    def _evict_lookup(self, corner: Cell) -> None:
        """Look up another chunk. libhdf5 remembers the last, with its mask from before a write."""
        counts = self._layout.grid.counts
        if (axis := next((a for a, count in enumerate(counts) if count > 1), None)) is not None:
            other = list(corner)
            other[axis] = 0 if corner[axis] else self._layout.chunks[axis]
            stored_nbytes(self._dataset, other)

    def _is_indexed(self, corner: Cell) -> bool:
        """Whether there is a chunk index. With none, h5py allocates a size that was never set."""
        if self._has_index is None:
            sized = stored_nbytes(self._dataset, corner) != 0
            with translated("read", self._label):
                self._has_index = sized or self._dataset.get_num_chunks() > 0
        return self._has_index
