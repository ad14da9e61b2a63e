"""The fast route for uncompressed, unchunked values: read just the bytes that are wanted."""

from chunkwright.engine.base import Access
from chunkwright.engine.strided import StridedReader
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import FlatStore
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Values


class FlatAccess(Access):
    backing: FlatStore

    def __init__(self, backing: FlatStore, workers: Workers) -> None:
        super().__init__(backing, workers)
        layout = self.layout
        self._reader = StridedReader(layout.shape, layout.dtype.itemsize, backing.record_nbytes)

    def _read_box(self, box: Box, out: Values) -> None:
        offset = self.backing.offset + self._reader.offset_of(box.start)
        self._reader.read(self.backing.file, offset, out, self.cores)
