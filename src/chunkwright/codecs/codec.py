"""What every stage of a pipeline can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from chunkwright.geometry.types import Buffer


class Codec(ABC):
    """One reversible step between a chunk's values and its stored bytes.

    Each is a frozen dataclass, and any thread may call it.
    """

    __slots__ = ()

    decode_rate: ClassVar[float]
    """Rough decoded bytes a second, on one core."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def encode_rate(self) -> float: ...

    @abstractmethod
    def encode(self, data: Buffer) -> Buffer | None:
        """New memory, or None where the stock filter would be skipped for this chunk."""

    @abstractmethod
    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        """The start of `out`, or a part of `payload`. Damage raises one of `DAMAGE`."""

    def decode_many(
        self, payloads: Sequence[Buffer], slots: list[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        """Decode each of several payloads to its slot. The slots make up `staging`."""
        return list(map(self.decode, payloads, slots))

    def tuned(self, sample: Sequence[Buffer], planes: int) -> Self:
        """An equal stage, faster on inputs like `sample`, each of which is `planes` byte planes."""
        return self

    def bound(self, nbytes: int) -> int:
        """The most that any sane encoder makes of `nbytes` bytes."""
        return nbytes + nbytes // 4 + 1024


class BadStream(ValueError):
    """Damage that our own checks found. Its text is fit for a user."""


DAMAGE = (RuntimeError, ValueError, IndexError, OverflowError)
"""What the compression libraries raise for a bad stream."""


SHARED_CALL_NBYTES = 512 * 1024
"""Smaller pieces gain more from sharing one call into a library than it costs to join them."""


def allocate(nbytes: int) -> memoryview:
    """Writable memory that costs nothing until it is touched."""
    return np.empty(nbytes, np.uint8).data


def pieces(data: memoryview, nbytes: int) -> Iterator[memoryview]:
    return (data[start : start + nbytes] for start in range(0, len(data), nbytes))


def claimed(nbytes: int, out: memoryview) -> memoryview:
    """The part of `out` that a header says it will fill."""
    if nbytes > len(out):
        raise BadStream(f"its header claims {nbytes:,} bytes where {len(out):,} are expected")
    return out[:nbytes]


def require_filled(decoded: Buffer, out: memoryview) -> None:
    if len(decoded) != len(out):
        raise BadStream(f"it decodes to {len(decoded):,} bytes where its header says {len(out):,}")


def require_header(payload: Buffer, nbytes: int) -> None:
    if len(payload) < nbytes:
        raise BadStream(f"it is cut short, at {len(payload):,} bytes")
