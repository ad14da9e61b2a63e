"""An array's codecs, in one form for both formats, and what we read and write them with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkwright.codecs.checksums import Crc32c, Fletcher32
from chunkwright.codecs.compressors import BLOSC_SHUFFLES, Blosc, Bzip2, Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.lz import NumcodecsLz4
from chunkwright.codecs.shuffle import Shuffle
from chunkwright.model.bytes import Range
from chunkwright.model.compression import BLOSC_COMPRESSORS, Compression, ShuffleKind
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import Codec
from chunkwright.model.types import Buffer, Shape

SHARDING = "sharding_indexed"
SHUFFLE_WORDS: dict[ShuffleKind, str] = {
    "none": "noshuffle",
    "byte": "shuffle",
    "bit": "bitshuffle",
}
CHECKSUMS = ("crc32c", "fletcher32", "crc32", "adler32", "jenkins_lookup3")
FOREIGN_COMPRESSORS = ("bz2", "lzma", "pcodec")

Table: TypeAlias = NDArray[np.int64]
"""An offset and a length for each chunk, in row-major order. Both are -1 if it is absent."""


class CodecConfig(NamedTuple):
    """One codec or filter."""

    name: str
    settings: dict[str, Any]
    document: Any
    """As the metadata spells it, but never as a bare name, which not every reader takes."""

    @classmethod
    def from_v2(cls, document: Any) -> "CodecConfig":
        return cls(str(document["id"]), dict(document), document)

    @classmethod
    def from_v3(cls, document: Any) -> "CodecConfig":
        named: Any = {"name": document} if isinstance(document, str) else document
        name = named["name"].removeprefix("numcodecs.")
        return cls(name, dict(named.get("configuration") or {}), named)


def flattened(steps: Sequence[CodecConfig]) -> list[CodecConfig]:
    """With each sharding codec followed by the codecs inside it."""
    flat = []
    for step in steps:
        flat.append(step)
        if step.name == SHARDING:
            flat += flattened(list(map(CodecConfig.from_v3, step.settings["codecs"])))
    return flat


def stage_for(step: CodecConfig, itemsize: int) -> Codec | None:
    """Our stage for a codec from bytes to bytes, if we have one."""
    settings = step.settings
    match step.name:
        case "gzip" | "zlib":
            level = int(settings.get("level", 1))
            framing: Any = step.name
            return Deflate(level if 0 <= level <= 9 else 6, framing)
        case "zstd":
            return Zstd(min(int(settings.get("level") or 3), 22), bool(settings.get("checksum")))
        case "blosc":
            return _blosc(settings, itemsize)
        case "lz4":
            return NumcodecsLz4(int(settings.get("acceleration", 1)))
        case "bz2":
            return Bzip2(min(max(int(settings.get("level", 1)), 1), 9))
        case "shuffle":
            return Shuffle(min(max(int(settings.get("elementsize", 4)), 1), 2**31 - 1))
        case "crc32c" if settings.get("location") in (None, "end"):
            return Crc32c()
        case "fletcher32":
            return Fletcher32()
    return None


def compression_of(steps: Sequence[CodecConfig], itemsize: int) -> Compression | None:
    """The nearest description. Of several compressors it names the last."""
    found = Compression("none")
    for step in steps:
        match stage_for(step, itemsize):
            case Deflate(level=level):
                found = Compression("gzip", level)
            case Zstd(level=level):
                found = Compression("zstd", level)
            case Blosc(inner=inner, level=level, shuffle=shuffle):
                unusual = None if shuffle == "byte" else shuffle
                found = Compression("blosc", level, unusual, False, inner)
            case NumcodecsLz4():
                found = Compression("lz4")
            case _ if step.name in FOREIGN_COMPRESSORS:
                found = Compression(step.name)
    names = {step.name for step in steps}
    if "shuffle" in names and found.name != "blosc":
        found = replace(found, shuffle="byte")
    found = replace(found, checksum=not names.isdisjoint(CHECKSUMS))
    return None if found == Compression("none") else found


def _blosc(settings: dict[str, Any], itemsize: int) -> Blosc | None:
    inner, level = settings.get("cname", "lz4"), int(settings.get("clevel", 5))
    itemsize = int(settings.get("typesize") or itemsize)
    word = settings.get("shuffle", 1)
    by_word = {word: kind for kind, word in SHUFFLE_WORDS.items()} | dict(enumerate(BLOSC_SHUFFLES))
    # Anything else, such as numcodecs' -1, leaves the choice to the item size.
    shuffle = by_word.get(word, "bit" if itemsize == 1 else "byte")
    block_nbytes = int(settings.get("blocksize") or 0)
    if inner not in BLOSC_COMPRESSORS or not 0 <= level <= 9 or not 0 <= block_nbytes < 2**31:
        return None
    return Blosc(inner, level, shuffle, itemsize if 0 < itemsize < 256 else 1, block_nbytes)


@frozen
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
