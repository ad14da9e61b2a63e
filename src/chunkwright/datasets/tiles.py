"""Many overlapping boxes of one array, read through a cache of decoded tiles.

A tile is one stored chunk, or a few if they are tiny.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import getitem
from typing import Any

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkCache
from chunkwright.engine.workers import Workers
from chunkwright.model.backing import (
    ChunkBacking,
    FlatBacking,
    RegionBacking,
    UnfilteredBacking,
    chunk_edges,
)
from chunkwright.model.grid import Box
from chunkwright.model.types import Coord, Shape, Values
from chunkwright.model.units import KiB

_MERGED_NBYTES = 64 * KiB
"""Up to this size, to find a tile takes longer than to copy from it."""


def tile_edges(access: Access, box_shape: Shape) -> list[list[int]] | None:
    """Where tiles start along each axis, and the last ends. None if they would save nothing."""
    backing, layout = access.backing, access.layout
    if isinstance(backing, FlatBacking):
        direct = not backing.source.remote
    else:
        direct = isinstance(backing, UnfilteredBacking) and not backing.remote
    if direct or layout.dtype.hasobject or not layout.shape or not layout.nbytes:
        return None
    merged = [1] * len(box_shape)
    while 2 * math.prod(merged) * layout.chunk_nbytes <= _MERGED_NBYTES:
        across = np.divide(box_shape, np.multiply(merged, layout.chunks))
        if across.max() < 2:
            break
        merged[across.argmax()] *= 2
    return [
        [*chunk_edges(backing, axis)[:-1:step].tolist(), layout.shape[axis]]
        for axis, step in enumerate(merged)
    ]


class TileReader:
    """Reads boxes of one shape. Besides `cache`, it holds `buffer_nbytes`, or else one tile."""

    def __init__(
        self, access: Access, box_shape: Shape, cache: ChunkCache, buffer_nbytes: int
    ) -> None:
        self.access = access
        self.edges = tile_edges(access, box_shape)
        self._box_shape, self._cache, self._key = box_shape, cache, object()
        self._lengths = [np.diff(each).tolist() for each in self.edges or ()]
        largest = math.prod(map(max, self._lengths))
        self._at_once = max(buffer_nbytes // (largest * access.layout.dtype.itemsize or 1), 1)

    def read(self, starts: Sequence[Sequence[int]]) -> Values:
        """The boxes at `starts`, stacked. No tile is decoded twice for one call."""
        dtype = self.access.layout.dtype
        out = np.empty((len(starts), *self._box_shape), dtype)
        if self.edges is None:
            for number, start in enumerate(starts):
                self.access.read_box(Box.at(tuple(start), self._box_shape), out[number, ...])
            return out

        copies = defaultdict(list)
        along = [
            {first: list(_overlaps(edges, first, length)) for first in set(firsts)}
            for edges, length, *firsts in zip(self.edges, self._box_shape, *starts, strict=True)
        ]
        for number, start in enumerate(starts):
            for overlap in itertools.product(*map(getitem, along, start)):
                coord, within_box, within_tile = zip(*overlap, strict=True)
                copies[coord].append(((number, *within_box), within_tile))

        def copy_from(coord: Coord, tile: Values) -> None:
            for within_out, within_tile in copies[coord]:
                out[within_out] = tile[within_tile]

        missing = []
        for coord in copies:
            if (kept := self._cache.get((self._key, coord))) is None:
                missing.append(coord)
            else:
                shape: list[Any] = [*map(getitem, self._lengths, coord)]
                copy_from(coord, np.ndarray(shape, dtype, kept))
        missing.sort()  # Neighbours in a join share their file.
        for first in range(0, len(missing), self._at_once):
            some = missing[first : first + self._at_once]
            for coord, tile in zip(some, self._load(some), strict=True):
                copy_from(coord, tile)
                self._cache.put((self._key, coord), tile.reshape(-1).view(np.uint8).data)
        return out

    def _box(self, coord: Coord) -> Box:
        pairs = [edges[at : at + 2] for edges, at in zip(self.edges or (), coord, strict=True)]
        return Box(*zip(*pairs, strict=True))

    def _load(self, coords: list[Coord]) -> list[Values]:
        access, backing = self.access, self.access.backing
        boxes = [self._box(coord) for coord in coords]
        tiles = [np.empty(box.shape, access.layout.dtype) for box in boxes]
        if isinstance(backing, ChunkBacking):
            backing.expect(np.concatenate([access.grid.touched(box) for box in boxes]))
        serial = isinstance(backing, RegionBacking) and not backing.concurrent_reads

        def load(number: int) -> None:
            access.read_box(boxes[number], tiles[number])

        (Workers(1) if serial else access.workers).each(load, range(len(boxes)))
        return tiles


def _overlaps(edges: list[int], start: int, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Each tile that a stretch meets, and what they share, from the start of each in turn."""
    stop = start + length
    for at in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
        edge = edges[at]
        low, high = max(start, edge), min(stop, edges[at + 1])
        yield at, slice(low - start, high - start), slice(low - edge, high - edge)
