"""The table in a shard that says where each of its chunks lies."""

import math
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkwright.codecs.checksums import Crc32c
from chunkwright.formats.zarr.codecs import CodecConfig
from chunkwright.model.bytes import Range
from chunkwright.model.types import Buffer, Shape

Table: TypeAlias = NDArray[np.int64]
"""An offset and a length for each chunk, in row-major order. Both are -1 if it is absent."""


@dataclass(frozen=True, slots=True)
class IndexFormat:
    """How a shard's index is encoded, and at which end it lies."""

    counts: Shape
    """Chunks along each axis of a shard."""
    at_start: bool
    checksum: bool
    entry_dtype: str

    @classmethod
    def from_settings(cls, settings: dict[str, Any], counts: Shape) -> Self | None:
        """Read the sharding codec's settings. None for index codecs other than the usual ones."""
        steps = list(map(CodecConfig.from_v3, settings["index_codecs"]))
        at_start = {"start": True, "end": False}[settings.get("index_location", "end")]
        if [step.name for step in steps] not in (["bytes"], ["bytes", "crc32c"]):
            return None
        dtype = {"little": "<i8", "big": ">i8"}[steps[0].settings.get("endian", "little")]
        return cls(counts, at_start, len(steps) == 2, dtype)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def nbytes(self) -> int:
        return 16 * self.count + 4 * self.checksum

    @property
    def range(self) -> Range:
        return 0 if self.at_start else -self.nbytes, self.nbytes

    def decode(self, stored: Buffer, shard_nbytes: int) -> Table:
        """Parse an index. ValueError, with a clause about the shard, if it is damaged."""
        if len(stored) != self.nbytes:
            raise ValueError(f"it has {shard_nbytes:,} bytes, too few for its index")
        body = memoryview(stored)[: 16 * self.count]
        if self.checksum and Crc32c().encode(body) != stored:
            raise ValueError("the checksum of its index does not match")
        table = np.frombuffer(body, self.entry_dtype).astype(np.int64, copy=False).reshape(-1, 2)
        offsets, lengths = table[(table != -1).any(axis=1)].T
        first = self.nbytes if self.at_start else 0
        end = first + shard_nbytes - self.nbytes
        if ((offsets < first) | (lengths < 0) | (lengths > end - offsets)).any():
            raise ValueError("its index points outside it")
        return table

    def assemble(self, parts: list[Buffer], table: Table) -> list[Buffer] | None:
        """A whole shard, or None if it would be empty. `table` counts from the first part."""
        if not parts:
            return None
        if self.at_start:
            table[table[:, 0] >= 0, 0] += self.nbytes
        body = table.astype(self.entry_dtype, copy=False).data.cast("B")
        index = Crc32c().encode(body) if self.checksum else body
        return [index, *parts] if self.at_start else [*parts, index]
