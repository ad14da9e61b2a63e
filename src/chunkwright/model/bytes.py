"""Bytes at rest, wherever they lie: a file, a zip member, an object or a file object."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Sequence
from typing import Self, TypeAlias

import numpy as np

from chunkwright.errors import CorruptError
from chunkwright.model.types import Buffer, Values

Range: TypeAlias = tuple[int, int]
"""An offset and a length, in bytes."""


def bytes_of(contiguous: Values) -> memoryview:
    return np.ndarray(contiguous.nbytes, np.uint8, contiguous).data


class ByteSource(ABC):
    """Bytes that any thread may read by offset. A read past the end raises CorruptError."""

    location: str
    """Its name in messages."""
    remote: bool = False
    """Reads wait on a network, so they should be few, long and sent together."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A value that differs whenever the bytes that a read would give may differ."""

    def inputs(self) -> list[str]:
        """The absolute name of the file or object in which it lies, if it has one."""
        return []

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> Buffer: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, buffer.nbytes)

    @classmethod
    def read_batch(cls, requests: Sequence[tuple[Self, Sequence[Range]]]) -> list[Buffer]:
        """Read ranges of sources of this kind, all at once where that is quicker, and in order."""
        return [source.read(at, nbytes) for source, ranges in requests for at, nbytes in ranges]

    def read_runs(self, offset: int, starts: "array[int]", out: Values) -> None:
        """Fill a contiguous array with runs of one length, which begin `starts` past `offset`."""
        nbytes = out.nbytes // len(starts)
        ranges = [(offset + start, nbytes) for start in starts]
        bytes_of(out)[:] = b"".join(self.read_batch([(self, ranges)]))

    def close(self) -> None:  # noqa: B027
        """Let go of any handle of its own."""

    def _truncated(self, end: int) -> CorruptError:
        return CorruptError(
            f"{self.location!r} is truncated: it has {self.nbytes:,} bytes, but its data reach to "
            f"byte {end:,}. Copy or download it again."
        )
