"""Many chunks in a few buffers."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from chunkwright.model.types import Buffer, Values


class Pieces(Sequence[memoryview]):
    """Parts of `buffers`. Each int64 row of `places` is a buffer's number, an offset and a length.

    The C reads these two attributes, so a batch can pass through with no object for each chunk.
    """

    __slots__ = ("buffers", "places")

    def __init__(self, buffers: list[Buffer], places: Values) -> None:
        self.buffers, self.places = buffers, places

    @classmethod
    def end_to_end(cls, data: Buffer, count: int, nbytes: int) -> Self:
        return cls([data], _end_to_end(count, nbytes))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return Pieces(self.buffers, self.places[row].copy())
        number, offset, nbytes = self.places[row].tolist()
        return memoryview(self.buffers[number])[offset : offset + nbytes]

    def __iter__(self) -> Iterator[memoryview]:
        views = [memoryview(buffer) for buffer in self.buffers]
        return (views[number][at : at + nbytes] for number, at, nbytes in self.places.tolist())


@lru_cache(32)
def _end_to_end(count: int, nbytes: int) -> Values:
    places = np.zeros((count, 3), np.int64)
    places[:, 1], places[:, 2] = np.arange(count) * nbytes, nbytes
    places.flags.writeable = False
    return places
