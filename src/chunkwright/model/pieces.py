"""Many chunks in one buffer."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from chunkwright.model.types import Buffer, Values


class Pieces(Sequence[memoryview]):
    """Parts of `data`, one for each row of `ranges`: an offset and a length, in int64.

    The C reads these two attributes, so a batch can pass through with no object for each chunk.
    """

    __slots__ = ("data", "ranges")

    def __init__(self, data: Buffer, ranges: Values) -> None:
        self.data, self.ranges = memoryview(data), np.ascontiguousarray(ranges, np.int64)

    @classmethod
    def end_to_end(cls, data: Buffer, count: int, nbytes: int) -> Self:
        ranges = np.empty((count, 2), np.int64)
        ranges[:, 0], ranges[:, 1] = np.arange(count) * nbytes, nbytes
        return cls(data, ranges)

    def __len__(self) -> int:
        return len(self.ranges)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return Pieces(self.data, self.ranges[row])
        offset, nbytes = self.ranges[row].tolist()
        return self.data[offset : offset + nbytes]

    def __iter__(self) -> Iterator[memoryview]:
        data = self.data
        return (data[offset : offset + nbytes] for offset, nbytes in self.ranges.tolist())
