"""Zstandard, Blosc 1 and bzip2: streams that describe themselves, alike in every format."""

import bz2
import struct
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Self

import imagecodecs
import numpy as np

from chunkwright.codecs import loops
from chunkwright.codecs.buffers import claimed, require_header
from chunkwright.codecs.speeds import SPEEDS, blosc_encode_rate, encode_rate
from chunkwright.model.compression import ShuffleKind
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import BadStream, Codec, Sample
from chunkwright.model.types import Buffer

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_TOLERANCE = 1.01
_HIGHEST_TUNED = 9
"""Whoever asks for more wants the smallest file, and the trial itself would be slow."""

_MOST_SAMPLED_NBYTES = 8 * 2**20

BLOSC_SHUFFLES: tuple[ShuffleKind, ...] = ("none", "byte", "bit")
"""In the order of the numbers that Blosc gives them."""

_BLOSC_HEADER = struct.Struct("<4xIII")


@frozen
class Zstd(Codec):
    level: int = 3
    checksum: bool = False
    """Frames that we write end in a checksum. One that is there is always checked."""
    tuned_level: int | None = field(default=None, compare=False)
    """A quicker level that did as well as `level` on a sample."""

    speed = SPEEDS["zstd"]

    @property
    def name(self) -> str:
        return f"zstd:{self.level}"

    @property
    def encode_rate(self) -> float:
        return encode_rate("zstd", self.level)

    def tuned(self, sample: Sample) -> Self:
        chunks = sample.chunks
        if not 1 < self.level <= _HIGHEST_TUNED or sum(map(len, chunks)) > _MOST_SAMPLED_NBYTES:
            return self

        def size(level: int) -> int:
            return sum(sample.spread(lambda c: len(imagecodecs.zstd_encode(c, level)), chunks))

        allowed = _TOLERANCE * size(self.level)
        quicker = (level for level in (1, 2, 3) if level < self.level and size(level) <= allowed)
        return replace(self, tuned_level=next(quicker, None))

    def encode(self, data: Buffer) -> Buffer:
        level = self.tuned_level or self.level
        if self.checksum or self.level < 0:
            # imagecodecs has neither setting, and numcodecs is slower to import.
            from numcodecs import zstd

            payload: bytes = zstd.compress(data, level, self.checksum)
        else:
            payload = imagecodecs.zstd_encode(data, level)
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        decoded: Buffer = imagecodecs.zstd_decode(payload, out=out)
        return decoded

    def decode_many(
        self, payloads: Sequence[Buffer], slots: Sequence[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        if loops.unzstd_all(payloads, staging):
            return slots
        return Codec.decode_many(self, payloads, slots, staging)


def zstd_nbytes(frame: Buffer) -> int | None:
    """The decoded size that the start of a frame promises, if it does."""
    if len(frame) < 6 or frame[:4] != _ZSTD_MAGIC:
        return None
    # RFC 8878, 3.1.1.1: the descriptor says which fields lie before the size, and its width.
    size_flag, single_segment, dictionary_flag = frame[4] >> 6, frame[4] >> 5 & 1, frame[4] & 3
    start = 6 - single_segment + (0, 1, 2, 4)[dictionary_flag]
    stop = start + (single_segment, 2, 4, 8)[size_flag]
    promised = int.from_bytes(frame[start:stop], "little") + (256 if size_flag == 1 else 0)
    return promised if stop > start else None


@frozen
class Blosc(Codec):
    """The settings matter only to `encode`: a frame describes itself.

    Each call has a context of its own and one thread, so threads and fork are safe.
    """

    inner: str = "lz4"
    level: int = 5
    shuffle: ShuffleKind = "byte"
    itemsize: int = 1
    block_nbytes: int = 0
    """0 lets Blosc choose."""

    speed = SPEEDS["blosc"]

    @property
    def name(self) -> str:
        return f"blosc:{self.inner}:{self.level}"

    @property
    def encode_rate(self) -> float:
        return blosc_encode_rate(self.inner, self.level)

    def encode(self, data: Buffer) -> Buffer:
        # imagecodecs takes the item size from the buffer, whatever `typesize` says.
        itemsize = self.itemsize if self.itemsize and not len(data) % self.itemsize else 1
        payload: bytes = imagecodecs.blosc_encode(
            np.frombuffer(data, f"S{itemsize}"),
            self.level,
            compressor=self.inner,
            shuffle=BLOSC_SHUFFLES.index(self.shuffle),
            typesize=itemsize,
            blocksize=self.block_nbytes,
            numthreads=1,
        )
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        # Blosc is never told how long its input is: it believes the header.
        require_header(payload, _BLOSC_HEADER.size)
        nbytes, _, stored_nbytes = _BLOSC_HEADER.unpack_from(payload)
        if not _BLOSC_HEADER.size <= stored_nbytes <= len(payload):
            raise BadStream(f"its header claims {stored_nbytes:,} bytes of {len(payload):,} stored")
        decoded: Buffer = imagecodecs.blosc_decode(payload, numthreads=1, out=claimed(nbytes, out))
        return decoded


@frozen
class Bzip2(Codec):
    level: int = 9

    speed = SPEEDS["bzip2"]

    @property
    def name(self) -> str:
        return f"bzip2:{self.level}"

    def encode(self, data: Buffer) -> Buffer:
        return bz2.compress(data, self.level)

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        stream = bz2.BZ2Decompressor()
        try:
            decoded = stream.decompress(payload, len(out) + 1)
        except OSError as error:
            raise BadStream("its bzip2 stream is damaged") from error
        if not stream.eof or len(decoded) > len(out):
            raise BadStream(f"its bzip2 stream does not end within {len(out):,} bytes")
        out[: len(decoded)] = decoded
        return out[: len(decoded)]
