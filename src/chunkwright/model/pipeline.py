"""The stages between a chunk's values and its stored bytes, run over batches of chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from chunkwright.model.compression import CodecSpeed
from chunkwright.model.frozen import frozen
from chunkwright.model.pieces import Pieces
from chunkwright.model.types import Buffer

DAMAGE = (RuntimeError, ValueError, IndexError, OverflowError)
"""What the compression libraries raise for a bad stream."""

_COPY_RATE = 10e9

Spread: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Does what `map` does, perhaps on several threads."""


class Sample(NamedTuple):
    """What a codec is tuned on."""

    chunks: Sequence[Buffer]
    planes: int = 1
    """How many byte planes each has."""
    excerpted: bool = False
    """Each is a stretch from every plane of a longer chunk."""
    spread: Spread = map


class Codec(ABC):
    """One reversible step between a chunk's values and its stored bytes.

    Each is a frozen dataclass, and any thread may call it.
    """

    __slots__ = ()

    speed: ClassVar[CodecSpeed]
    stretch_nbytes: ClassVar[int] = 0
    """So much of each plane of a chunk will do to tune it. At 0, that takes whole chunks."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def encode_rate(self) -> float:
        """Rough bytes a second on one core, at its own settings."""
        return self.speed.encode_rate

    @property
    def planes(self) -> int:
        """How many byte planes its output has. Only a byte shuffle makes more than one."""
        return 1

    @abstractmethod
    def encode(self, data: Buffer) -> Buffer | None:
        """Encode into new memory. None means that the stock filter would skip this chunk."""

    def encode_many(self, chunks: Sequence[Buffer]) -> Sequence[Buffer | None]:
        return list(map(self.encode, chunks))

    @abstractmethod
    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        """Decode into the start of `out`, or to a part of `payload`. Damage raises `DAMAGE`."""

    def decode_many(
        self, payloads: Sequence[Buffer], slots: Sequence[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        """Decode each of several payloads to its slot. The slots make up `staging`."""
        return list(map(self.decode, payloads, slots))

    def tuned(self, sample: Sample) -> Self:
        """An equal stage that is faster on inputs like the sample's."""
        return self

    def bound(self, nbytes: int) -> int:
        """The most that any sane encoder makes of `nbytes` bytes."""
        return nbytes + nbytes // 4 + 1024


class BadStream(ValueError):
    """Damage that our own checks found. Its text is fit for a user."""


def allocate(nbytes: int) -> memoryview:
    """Writable memory that costs nothing until it is touched."""
    return np.empty(nbytes, np.uint8).data


class ChunkDamage(Exception):
    """A chunk that does not decode. Whoever knows the array and the chunk words the error."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause
        """A clause about the chunk: "its fletcher32 checksum does not match"."""

    def __str__(self) -> str:
        return self.cause


@frozen
class Pipeline:
    """Stages in the order of writing. Equal pipelines can swap their stored bytes.

    Bit i of a mask says that stage i was skipped for a chunk. With `fused=True` the first stage,
    a byte shuffle, is left to the kernel: chunks go in and come out shuffled.
    """

    stages: tuple[Codec, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(stage.name for stage in self.stages)

    @property
    def shuffle_nbytes(self) -> int:
        """The item size of a leading byte shuffle that moves anything, or else 0."""
        return self.stages[0].planes if self.stages and self.stages[0].planes > 1 else 0

    @property
    def decode_rate(self) -> float:
        """Rough decoded bytes a second, on one core."""
        return 1 / (1 / _COPY_RATE + sum(1 / stage.speed.decode_rate for stage in self.stages))

    @property
    def encode_rate(self) -> float:
        return 1 / (1 / _COPY_RATE + sum(1 / stage.encode_rate for stage in self.stages))

    def decode(
        self,
        payloads: Sequence[Buffer],
        masks: Sequence[int] | None,
        nbytes: int,
        staging: memoryview,
        *,
        fused: bool,
    ) -> Sequence[Buffer]:
        """Decode chunks of `nbytes` each, to slices of `staging` or of the payloads."""
        count, steps = len(payloads), len(self.stages) - fused
        masked = masks is not None and any(masks)
        if count == 1:
            return [self._decode(0, payloads[0], masks[0] if masks else 0, staging[:nbytes], fused)]
        plain = not steps and not masked
        if plain and isinstance(payloads, Pieces) and (payloads.places[:, 2] == nbytes).all():
            return payloads
        staging = staging[: count * nbytes]
        slots = Pieces.end_to_end(staging, count, nbytes)
        if count and steps == 1 and not masked:
            # On any doubt the careful loop below finds which chunk it was, and why.
            with suppress(*DAMAGE):
                chunks = self.stages[-1].decode_many(payloads, slots, staging)
                if chunks is slots or set(map(len, chunks)) == {nbytes}:
                    return chunks
        return [
            self._decode(index, payload, 0 if masks is None else masks[index], slot, fused)
            for index, (payload, slot) in enumerate(zip(payloads, slots, strict=True))
        ]

    def decode_one(self, payload: Buffer, mask: int, nbytes: int, *, fused: bool = False) -> Buffer:
        """Decode one chunk into memory that nothing else will change."""
        out = allocate(nbytes)
        chunk = self._decode(0, payload, mask, out, fused)
        return chunk if getattr(chunk, "obj", None) is out.obj else bytes(chunk)

    def encode(
        self, chunks: Sequence[Buffer], *, fused: bool
    ) -> tuple[list[Buffer], list[int] | None]:
        """Encode `chunks` to payloads in new memory, with their masks unless all are 0."""
        payloads, masks = list(chunks), [0] * len(chunks)
        for position in range(fused, len(self.stages)):
            for place, encoded in enumerate(self.stages[position].encode_many(payloads)):
                if encoded is None:
                    masks[place] |= 1 << position
                else:
                    payloads[place] = encoded
        for place, chunk in enumerate(chunks):
            if payloads[place] is chunk:
                payloads[place] = bytes(chunk)
        return payloads, masks if any(masks) else None

    def tuned(
        self,
        sample: Sequence[Buffer],
        *,
        fused: bool,
        excerpted: bool = False,
        spread: Spread = map,
    ) -> Self:
        """An equal pipeline that encodes chunks like those of `sample` faster.

        Its output stays within about 2% of the size that the stock compressor gives.
        """
        stages = list(self.stages)
        for position in range(fused, len(stages)):
            if position > fused:
                sample = [stages[position - 1].encode(data) or data for data in sample]
            planes = stages[position - 1].planes if position else 1
            stages[position] = stages[position].tuned(Sample(sample, planes, excerpted, spread))
        return type(self)(tuple(stages))

    def _decode(self, index: int, data: Buffer, mask: int, out: memoryview, fused: bool) -> Buffer:
        # Each stage may give no more than the stages before it could have made of a chunk.
        steps, limit = [], len(out)
        for position in range(fused, len(self.stages)):
            if not mask >> position & 1:
                stage = self.stages[position]
                steps.append((stage, limit))
                limit = stage.bound(limit)
        while steps:
            stage, limit = steps.pop()
            try:
                data = stage.decode(data, allocate(limit) if steps else out)
            except BadStream as error:
                raise ChunkDamage(index, str(error)) from None
            except DAMAGE as error:
                cause = f"its {stage.name} stream is damaged, or holds more than {limit:,} bytes"
                raise ChunkDamage(index, cause) from error
        if len(data) != len(out):
            raise ChunkDamage(index, f"it decodes to {len(data):,} bytes, not {len(out):,}")
        if fused and mask & 1:
            out[:] = self.stages[0].encode(data) or data
            return out
        return data
