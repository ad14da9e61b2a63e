"""Chunks of a remote array, fetched in one round ahead of the many small calls that want them."""

from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.types import Coord, Coords


class FetchedChunks(ChunkBacking):
    """The chunks of `source` at `coords`, in memory. No others may be asked for."""

    def __init__(self, source: ChunkBacking, coords: Coords) -> None:
        self.label, self.layout, self.pipeline = source.label, source.layout, source.pipeline
        self._source, self._coords = source, coords
        payloads, self._masks = source.fetch(coords)
        # A view would keep the whole range that it came in.
        self._payloads = [None if each is None else bytes(each) for each in payloads]
        self._rows = {tuple(coord): row for row, coord in enumerate(coords.tolist())}

    def label_of(self, coord: Coord) -> str:
        return self._source.label_of(coord)

    def fetch(self, coords: Coords) -> Encoded:
        rows = [self._rows[tuple(coord)] for coord in coords.tolist()]
        masks = self._masks and [self._masks[row] for row in rows]
        return Encoded([self._payloads[row] for row in rows], masks)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        raise ReadOnlyError(f"{self.label} is only being read.")

    def stored(self) -> Coords:
        return self._coords[[payload is not None for payload in self._payloads]]
