"""The fast route to an array that has a key for each chunk."""

from collections.abc import Sequence

import numpy as np

from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords
from chunkwright.storage.keys import KeyStore


class KeyedChunks(ChunkBacking):
    """Chunks that are each one value of a store. It pickles without a handle."""

    concurrent_stores = True

    def __init__(self, store: KeyStore, meta: ArrayMeta, pipeline: Pipeline) -> None:
        self.label, self.layout, self.pipeline = meta.label, meta.layout, pipeline
        self.remote = store.remote
        self._store, self._keys, self._null_fill = store, meta.keys, meta.null_fill
        self._limit = 2 * self.layout.chunk_nbytes + 2**20
        """No sane encoder makes more of a chunk."""

    @property
    def implies_fill(self) -> bool:
        return not self._null_fill

    def fetch(self, coords: Coords) -> Encoded:
        return Encoded(self._store.get_many(self._named(coords), self._limit))

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        return self._store.get(self._keys.key(coord), self._limit), 0

    def store(self, coords: Coords, chunks: Encoded) -> None:
        values = [None if each is None else [each] for each in self._explicit(chunks.payloads)]
        self._store.put_many(list(zip(self._named(coords), values, strict=True)))

    def stored(self) -> Coords:
        return self._keys.stored(self._store, self.layout.grid.counts)

    def _named(self, coords: Coords) -> list[str]:
        return list(map(self._keys.key, coords.tolist()))

    def _explicit(self, payloads: Sequence[Buffer | None]) -> Sequence[Buffer | None]:
        """Put a chunk of fill for each None under a null fill, which readers take for anything."""
        if not self._null_fill or all(payload is not None for payload in payloads):
            return payloads
        values = np.full(self.layout.chunks, self.layout.fill).tobytes()
        (blank,), _ = self.pipeline.encode([values], fused=False)
        return [blank if payload is None else payload for payload in payloads]
