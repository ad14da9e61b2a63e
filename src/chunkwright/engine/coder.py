"""Between stored chunks, decoded chunks and arrays.

Chunks travel in *kernel form*: in the stored axis order and, where the pipeline starts with a
byte shuffle, still shuffled. The kernel undoes both while it copies, and only for cells wanted.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np

from chunkwright.codecs import kernel
from chunkwright.codecs.buffers import pieces
from chunkwright.engine.workers import staging
from chunkwright.errors import CorruptError
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.limits import MAX_CHUNK_NBYTES, check_limit
from chunkwright.model.pieces import Pieces
from chunkwright.model.pipeline import ChunkDamage
from chunkwright.model.types import Buffer, Coord, Coords, Values

_TILE_NBYTES = 256 * 2**10
_TINY_NBYTES = 64
"""A codec's framing may be as large as this, so a smaller chunk need not shrink at all."""


class ChunkCoder:
    """Decodes one array's chunks, and copies their cells to and from arrays."""

    def __init__(self, backing: ChunkBacking) -> None:
        self.backing = backing
        self.layout = layout = backing.layout
        self.nbytes = layout.chunk_nbytes
        self.fused = backing.pipeline.shuffle_nbytes == layout.dtype.itemsize
        order = layout.order
        self._shape = layout.chunks if order is None else tuple(layout.chunks[a] for a in order)

    def load(self, coords: Coords) -> Sequence[Buffer | None]:
        """Chunks in this thread's staging area; None for those that are not stored."""
        return self.decode(coords, self.backing.fetch(coords))

    def load_into(self, coords: Coords, origins: Coords, out: Values) -> None:
        """As `load` and `scatter_or_fill`, but with no copy if the chunks fill a run of `out`."""
        encoded = self.backing.fetch(coords)
        room = self._run_of(out, origins)
        if room is None or not _all_stored(encoded.payloads):
            self.scatter_or_fill(self.decode(coords, encoded), origins, out)
            return
        chunks = self.decode(coords, encoded, room)
        if isinstance(chunks, Pieces):
            if getattr(chunks.buffers[0], "obj", None) is not room.obj:
                self.scatter(chunks, origins, out)
            return
        for slot, chunk in zip(pieces(room, self.nbytes), chunks, strict=True):
            # With nothing to undo but a checksum, a chunk is still a part of its payload.
            if chunk is not None and getattr(chunk, "obj", None) is not room.obj:
                slot[:] = chunk

    def _run_of(self, out: Values, origins: Coords) -> memoryview | None:
        """The bytes of `out` in which chunks at `origins` lie whole and end to end, if they do."""
        if self.fused or self.layout.order is not None or not (out.ndim and out.flags.c_contiguous):
            return None
        chunks = self.layout.chunks
        axis = next((axis for axis, length in enumerate(chunks) if length > 1), len(chunks))
        if chunks[axis + 1 :] != out.shape[axis + 1 :]:
            return None
        if origins.min() < 0 or (origins + chunks > out.shape).any():
            return None
        # Remote chunks come in the order of their offsets in the file, which may be any.
        starts, nbytes = (origins @ out.strides).tolist(), len(origins) * self.nbytes
        if starts != [*range(starts[0], starts[0] + nbytes, self.nbytes)]:
            return None
        return np.ndarray(nbytes, np.uint8, out, starts[0]).data

    def decode(
        self, coords: Coords, encoded: Encoded, room: memoryview | None = None
    ) -> Sequence[Buffer | None]:
        """Decode the stored chunks end to end in `room`, or else in this thread's staging area."""
        payloads, masks = encoded
        if not payloads:
            return []
        if not _all_stored(payloads):
            places = [place for place, payload in enumerate(payloads) if payload is not None]
            stored = Encoded(
                [payloads[at] for at in places], masks and [masks[at] for at in places]
            )
            chunks = dict(zip(places, self.decode(coords[places], stored, room), strict=True))
            return list(map(chunks.get, range(len(payloads))))
        self.check_size()
        room = staging(len(payloads) * self.nbytes) if room is None else room
        try:
            return self.backing.pipeline.decode(
                payloads, masks, self.nbytes, room, fused=self.fused
            )
        except ChunkDamage as damage:
            raise self._damaged(tuple(coords[damage.index].tolist()), damage) from None

    def load_one(self, coord: Coord) -> Buffer | None:
        """One chunk in memory of its own, which a cache may keep."""
        payload, mask = self.backing.fetch_one(coord)
        if payload is None:
            return None
        self.check_size()
        if not self.backing.pipeline.stages and len(payload) == self.nbytes:
            return payload
        try:
            return self.backing.pipeline.decode_one(payload, mask, self.nbytes, fused=self.fused)
        except ChunkDamage as damage:
            raise self._damaged(coord, damage) from None

    def scatter_or_fill(
        self, chunks: Sequence[Buffer | None], origins: Coords, out: Values
    ) -> None:
        """As `scatter`, with fill where a chunk is None."""
        if _all_stored(chunks):
            self.scatter(chunks, origins, out)
            return
        absent = np.array([chunk is None for chunk in chunks])
        starts, stops = np.maximum(origins[absent], 0), origins[absent] + self.layout.chunks
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            out[tuple(map(slice, start, stop))] = self.layout.fill
        self.scatter([chunk for chunk in chunks if chunk is not None], origins[~absent], out)

    def scatter(self, chunks: Sequence[Buffer], origins: Coords, out: Values) -> None:
        """Copy chunks into `out`, each with its corner at its origin, as far as they reach it."""
        if (order := self.layout.order) is not None:
            origins, out = origins[:, order], out.transpose(order)
        kernel.scatter(chunks, self._shape, origins, out, self.fused)

    def gather(self, values: Values, origins: Coords, room: memoryview) -> None:
        """Cut a chunk from `values` at each origin, padded with fill, and lay them in `room`."""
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
            what = f"the size of a chunk of {self.backing.label}"
            check_limit(what, self.nbytes, MAX_CHUNK_NBYTES)

    def _damaged(self, coord: Coord, damage: ChunkDamage) -> CorruptError:
        box = self.layout.grid.box(coord)
        cells = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
        return CorruptError(
            f"chunk {coord} of {self.backing.label_of(coord)}, which holds [{cells}], is damaged: "
            f"{damage.cause}",
            cause=damage.cause,
            remedy="Restore the file from a good copy; `chunkwright verify FILE` lists every "
            "damaged chunk.",
        )


def _all_stored(chunks: Sequence[Buffer | None]) -> TypeGuard[Sequence[Buffer]]:
    return isinstance(chunks, Pieces) or all(chunk is not None for chunk in chunks)


class FillChunks:
    """Compares chunks in kernel form with the fill by their bytes, so NaNs and zeros stay apart."""

    def __init__(self, coder: ChunkCoder) -> None:
        self._coder = coder
        self._fill = fill = coder.layout.fill.tobytes()
        patterns = (
            [bytes([byte]) for byte in fill] if coder.fused and len(set(fill)) > 1 else [fill]
        )
        span = coder.nbytes // len(patterns)
        self._tiles: list[tuple[slice, bytes]] = []
        for plane, pattern in enumerate(patterns):
            tile = pattern * max(min(span, _TILE_NBYTES // len(patterns)) // len(pattern), 1)
            end = (plane + 1) * span
            starts = range(plane * span, end, len(tile))
            self._tiles += [(slice(at, min(at + len(tile), end)), tile) for at in starts]

    def is_blank(self, chunk: Buffer) -> bool:
        # Most chunks show at their first byte that they hold something else.
        return chunk[0] == self._fill[0] and all(
            tile.startswith(chunk[part]) for part, tile in self._tiles
        )

    def dropped(self, coords: Coords, encoded: Encoded) -> Encoded:
        """Stored chunks, with None for the blank ones. Only likely ones are decoded to find out."""
        if self._coder.nbytes > MAX_CHUNK_NBYTES:
            return encoded
        likely = [each if each and self._is_likely(each) else None for each in encoded.payloads]
        try:
            chunks = self._coder.decode(coords, Encoded(likely, encoded.masks))
        except CorruptError:
            return encoded  # Damage is carried over, as it is in the chunks that are not decoded.
        payloads = [
            None if chunk is not None and self.is_blank(chunk) else payload
            for payload, chunk in zip(encoded.payloads, chunks, strict=True)
        ]
        return Encoded(payloads, encoded.masks)

    def _is_likely(self, payload: Buffer) -> bool:
        """Whether a payload may be all fill, which is squeezed to very little or left as it is."""
        nbytes, whole = len(payload), self._coder.nbytes
        if nbytes < whole:
            return nbytes <= whole // 8 + _TINY_NBYTES and nbytes <= self._squeezed_nbytes
        middle = bytes(payload[nbytes // 2 : nbytes // 2 + 16])
        return whole <= _TINY_NBYTES or not middle.strip(self._fill)

    @cached_property
    def _squeezed_nbytes(self) -> int:
        """The most that another encoder of the same codecs makes of a blank chunk."""
        blank = b"".join(tile[: part.stop - part.start] for part, tile in self._tiles)
        (ours,), _ = self._coder.backing.pipeline.encode([blank], fused=self._coder.fused)
        return 2 * len(ours) + len(blank) // 64


def only_fill(values: Values, fill: Values) -> bool:
    """Whether every cell has the very bits of `fill`, or for text its characters."""
    if not values.dtype.hasobject:
        raw = f"V{values.dtype.itemsize}"
        return bool((values.view(raw) == fill.view(raw)).all())
    cell: Any = fill[()]
    if isinstance(cell, str | bytes):
        return all(each == cell for each in values.flat)
    return isinstance(cell, np.ndarray) and not cell.size and not any(map(np.size, values.flat))
