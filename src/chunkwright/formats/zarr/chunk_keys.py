"""The key under which each chunk, or each shard, is stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chunkwright.geometry.types import Coord, Coords, Shape
from chunkwright.stores.keys import KeyStore, under


@dataclass(frozen=True, slots=True)
class ChunkKeys:
    folder: str
    separator: str
    marked: bool
    """Keys start with "c", as in the default encoding of format 3."""

    def key(self, coord: Sequence[int]) -> str:
        parts = ("c", *coord) if self.marked else coord or (0,)
        return under(self.folder, self.separator.join(map(str, parts)))

    def coord(self, key: str, rank: int) -> Coord | None:
        """The position that a key in the folder stands for, or None if it is not a chunk's."""
        parts = key[len(under(self.folder)) :].split(self.separator)[self.marked :][:rank]
        if len(parts) == rank and all(part.isdecimal() and len(part) < 19 for part in parts):
            coord = tuple(map(int, parts))
            if self.key(coord) == key:
                return coord
        return None

    def sizes(self, store: KeyStore, rank: int) -> Iterator[tuple[Coord, int]]:
        """Each stored key's position and size, even where it lies outside the array."""
        for key, nbytes in store.sizes(self.folder):
            if (coord := self.coord(key, rank)) is not None:
                yield coord, nbytes

    def stored(self, store: KeyStore, counts: Shape) -> Coords:
        """The stored positions inside a grid of `counts`, in row-major order."""
        found = sorted(coord for coord, _ in self.sizes(store, len(counts)))
        coords = np.array(found, np.int64).reshape(len(found), len(counts))
        return coords[(coords < np.array(counts, np.int64)).all(axis=1)]
