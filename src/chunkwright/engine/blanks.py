"""Telling the chunks that hold only fill, which a copy need not store."""

from functools import cached_property
from typing import Any

import numpy as np

from chunkwright.engine.coder import ChunkCoder
from chunkwright.errors import CorruptError
from chunkwright.formats.backing import Encoded
from chunkwright.geometry.types import Buffer, Coords, Values
from chunkwright.limits import MAX_CHUNK_NBYTES

_TILE_NBYTES = 256 * 2**10
_TINY_NBYTES = 64
"""A codec's framing may be as large as this, so a smaller chunk need not shrink at all."""


class Blanks:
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
        """Fill is either squeezed to very little, or stored as it is."""
        nbytes, whole = len(payload), self._coder.nbytes
        if nbytes < whole:
            return nbytes <= whole // 8 + _TINY_NBYTES and nbytes <= self._squeezed_nbytes
        middle = bytes(payload[nbytes // 2 : nbytes // 2 + 16])
        return whole <= _TINY_NBYTES or not middle.strip(self._fill)

    @cached_property
    def _squeezed_nbytes(self) -> int:
        """The most that another encoder of the same codecs makes of a blank chunk."""
        blank = b"".join(tile[: part.stop - part.start] for part, tile in self._tiles)
        (ours,), _ = self._coder.store.pipeline.encode([blank], fused=self._coder.fused)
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
