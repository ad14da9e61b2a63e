"""Between stored chunks, decoded chunks and arrays.

Chunks travel in *kernel form*: in the stored axis order and, where the pipeline starts with a
byte shuffle, still shuffled. The kernel undoes both while it copies, and only for cells wanted.
"""

from collections.abc import Sequence

import numpy as np

from chunkwright.codecs import kernel
from chunkwright.codecs.pipeline import ChunkDamage
from chunkwright.engine.workers import staging
from chunkwright.errors import CorruptError
from chunkwright.formats.backing import ChunkStore, Encoded
from chunkwright.geometry.types import Buffer, Coord, Coords, Values
from chunkwright.limits import MAX_CHUNK_NBYTES, check_limit


class ChunkCoder:
    def __init__(self, store: ChunkStore) -> None:
        self.store = store
        self.layout = layout = store.layout
        self.nbytes = layout.chunk_nbytes
        self.fused = store.pipeline.shuffle_nbytes == layout.dtype.itemsize
        order = layout.order
        self._shape = layout.chunks if order is None else tuple(layout.chunks[a] for a in order)

    def load(self, coords: Coords) -> list[Buffer | None]:
        """Chunks in this thread's staging area; None for those that are not stored."""
        return self.decode(coords, self.store.fetch(coords))

    def decode(self, coords: Coords, encoded: Encoded) -> list[Buffer | None]:
        payloads, masks = encoded
        chunks: list[Buffer | None] = [None] * len(payloads)
        places = [place for place, payload in enumerate(payloads) if payload is not None]
        if not places:
            return chunks
        self.check_size()
        try:
            decoded = self.store.pipeline.decode(
                [payload for payload in payloads if payload is not None],
                masks and [masks[place] for place in places],
                self.nbytes,
                staging(len(places) * self.nbytes),
                fused=self.fused,
            )
        except ChunkDamage as damage:
            raise self._damaged(tuple(coords[places[damage.index]].tolist()), damage) from None
        for place, chunk in zip(places, decoded, strict=True):
            chunks[place] = chunk
        return chunks

    def load_one(self, coord: Coord) -> Buffer | None:
        """One chunk in memory of its own, which a cache may keep."""
        payload, mask = self.store.fetch_one(coord)
        if payload is None:
            return None
        self.check_size()
        if not self.store.pipeline.stages and len(payload) == self.nbytes:
            return payload
        try:
            return self.store.pipeline.decode_one(payload, mask, self.nbytes, fused=self.fused)
        except ChunkDamage as damage:
            raise self._damaged(coord, damage) from None

    def scatter(self, chunks: Sequence[Buffer], origins: Coords, out: Values) -> None:
        if (order := self.layout.order) is not None:
            origins, out = origins[:, order], out.transpose(order)
        kernel.scatter(chunks, self._shape, origins, out, self.fused)

    def gather(self, values: Values, origins: Coords, room: memoryview) -> None:
        if (order := self.layout.order) is not None:
            origins, values = origins[:, order], values.transpose(order)
        kernel.gather(values, self._shape, origins, room, self.fused, self.layout.fill.tobytes())

    def to_array(self, chunk: Buffer | None) -> Values:
        """A whole chunk's values, in new memory."""
        self.check_size()
        values = np.empty(self.layout.chunks, self.layout.dtype)
        if chunk is None:
            values[...] = self.layout.fill
        else:
            self.scatter([chunk], np.zeros((1, values.ndim), np.int64), values)
        return values

    def view(self, chunk: Buffer) -> Values:
        """A whole chunk's values, in the chunk's own memory where its form allows."""
        if self.fused or self.layout.order is not None:
            return self.to_array(chunk)
        return np.ndarray(self.layout.chunks, self.layout.dtype, chunk)

    def from_array(self, values: Values, room: memoryview) -> memoryview:
        self.gather(values, np.zeros((1, values.ndim), np.int64), room)
        return room

    def check_size(self) -> None:
        if self.nbytes > MAX_CHUNK_NBYTES:
            check_limit(f"the size of a chunk of {self.store.label}", self.nbytes, MAX_CHUNK_NBYTES)

    def _damaged(self, coord: Coord, damage: ChunkDamage) -> CorruptError:
        box = self.layout.grid.box(coord)
        cells = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
        return CorruptError(
            f"chunk {coord} of {self.store.label}, which holds [{cells}], is damaged: "
            f"{damage.cause}. Restore the file from a good copy; `chunkwright verify FILE` "
            "lists every damaged chunk."
        )
