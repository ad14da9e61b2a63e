"""HDF5's bitshuffle filter: a transpose of bits, block by block, and then LZ4 or zstd."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import imagecodecs

from chunkwright.codecs import loops, lz
from chunkwright.codecs.buffers import (
    SHARED_CALL_NBYTES,
    claimed,
    pieces,
    require_filled,
    require_header,
)
from chunkwright.codecs.compressors import Zstd
from chunkwright.codecs.speeds import SPEEDS, encode_rate
from chunkwright.model.pipeline import BadStream, Codec, Sample, allocate
from chunkwright.model.types import Buffer

try:
    from chunkwright.codecs import _bits
except ImportError:
    BUILT = False
else:
    BUILT = True

_ENCODED_AT_ONCE_NBYTES = 2**20
_ACCELERATION, _TOLERANCE = 4, 1.01


@dataclass(frozen=True, slots=True)
class Bitshuffle(Codec):
    """Blocks hold a multiple of eight items. The last few items of a chunk stay as they are."""

    itemsize: int
    inner: Literal["lz4", "zstd", "none"] = "lz4"
    level: int = 0
    """For zstd alone."""
    block_items: int = 0
    """0 is the filter's default."""
    acceleration: int = field(default=1, compare=False)
    """LZ4 may pass more quickly over the rows of bits that are noise, if a sample lost little."""

    speed = SPEEDS["bitshuffle"]

    @property
    def name(self) -> str:
        return f"bitshuffle:{self.inner}" + (f":{self.level}" if self.inner == "zstd" else "")

    @property
    def encode_rate(self) -> float:
        return encode_rate("zstd", self.level) if self.inner == "zstd" else self.speed.encode_rate

    @property
    def _block_nbytes(self) -> int:
        # The default is part of the format: a chunk with no compressor does not record it.
        return self.itemsize * (self.block_items or max(8192 // self.itemsize // 8 * 8, 128))

    def tuned(self, sample: Sample) -> Self:
        if self.inner != "lz4":
            return self
        plain, quick = (replace(self, acceleration=each) for each in (1, _ACCELERATION))

        def size(codec: Bitshuffle) -> int:
            return sum(len(codec.encode(chunk) or chunk) for chunk in sample.chunks)

        return quick if size(quick) <= _TOLERANCE * size(plain) else plain

    def encode(self, data: Buffer) -> Buffer | None:
        if len(data) % self.itemsize:
            return None
        view, step = memoryview(data), self._block_nbytes
        if self.inner == "none":
            return self._transpose(view, allocate(len(data)))
        body = self._body_nbytes(len(data))
        parts: list[Buffer] = [lz.HEADER.pack(len(data), step)]
        done = 0
        if BUILT and self.inner == "lz4":
            whole, transposer = view[: body - body % step], (_bits.address(), self.itemsize)
            if framed := loops.lz4_blocks(whole, step, self.acceleration, transposer):
                parts.append(framed)
                done = len(whole)
        # A few blocks at a time, so that their bits are still in cache for the compressor.
        span = max(_ENCODED_AT_ONCE_NBYTES // step, 1) * step
        scratch = allocate(min(span, body - done))
        for part in pieces(view[done:body], span):
            parts += self._compress(self._transpose(part, scratch[: len(part)]))
        return b"".join([*parts, view[body:]])

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        if self.inner == "none":
            return self._transpose_back(payload, self._block_nbytes, claimed(len(payload), out))
        require_header(payload, lz.HEADER.size)
        nbytes, block_nbytes = lz.HEADER.unpack_from(payload)
        out, body = claimed(nbytes, out), self._body_nbytes(nbytes)
        block_nbytes = block_nbytes or self._block_nbytes
        if block_nbytes % (8 * self.itemsize) or nbytes % self.itemsize:
            raise BadStream(f"its header claims {nbytes:,} bytes in blocks of {block_nbytes:,}")
        framed, rest = lz.split_blocks(payload, -(-body // block_nbytes))
        require_header(payload, len(payload) - len(rest) + nbytes - body)
        if body:
            self._expand(framed, min(block_nbytes, body), out[:body])
        out[body:] = rest[: nbytes - body]
        return out

    def decode_many(
        self, payloads: Sequence[Buffer], slots: Sequence[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        nbytes = len(slots[0])
        if (
            self.inner != "none"
            and nbytes == self._body_nbytes(nbytes)
            and (framed := lz.single_blocks(payloads, nbytes))
        ):
            self._expand(framed, nbytes, staging)
            return slots
        return Codec.decode_many(self, payloads, slots, staging)

    def bound(self, nbytes: int) -> int:
        if self.inner == "none":
            return nbytes
        return Codec.bound(self, nbytes) + 32 * (nbytes // self._block_nbytes)

    def _body_nbytes(self, nbytes: int) -> int:
        return nbytes - nbytes % (8 * self.itemsize)

    def _transpose(self, data: memoryview, out: memoryview) -> memoryview:
        itemsize, step = self.itemsize, self._block_nbytes
        done = _bits.transpose(data, out, itemsize, step) if BUILT and step < 2**31 else 0
        if done < len(data):
            imagecodecs.bitshuffle_encode(
                data[done:], itemsize=itemsize, blocksize=step // itemsize, out=out[done:]
            )
        return out

    def _compress(self, bits: memoryview) -> list[Buffer]:
        """The framed blocks, in any number of parts."""
        step = self._block_nbytes
        if self.inner == "lz4" and (framed := loops.lz4_blocks(bits, step, self.acceleration)):
            return [framed]
        lz4 = partial(imagecodecs.lz4_encode, level=self.acceleration)
        blocks = map(lz4 if self.inner == "lz4" else Zstd(self.level).encode, pieces(bits, step))
        return lz.join_blocks(len(bits), step, blocks)[1:]

    def _expand(self, framed: list[memoryview], block_nbytes: int, out: memoryview) -> None:
        """A few blocks at a time, so that their bits are still in cache for the transpose."""
        count = max(SHARED_CALL_NBYTES // block_nbytes, 1)
        scratch = allocate(min(count * block_nbytes, len(out)))
        for index, part in enumerate(pieces(out, count * block_nbytes)):
            some, bits = framed[index * count : (index + 1) * count], scratch[: len(part)]
            if self.inner == "lz4":
                lz.expand_lz4(some, block_nbytes, bits, may_be_stored=False)
            else:
                slots = list(pieces(bits, block_nbytes))
                decoded = Zstd().decode_many([block[4:] for block in some], slots, bits)
                for block, slot in zip(decoded, slots, strict=True):
                    require_filled(block, slot)
            self._transpose_back(bits, block_nbytes, part)

    def _transpose_back(self, bits: Buffer, block_nbytes: int, out: memoryview) -> Buffer:
        if len(bits) % self.itemsize:
            raise BadStream(f"its {len(bits):,} bytes are not whole items of {self.itemsize}")
        imagecodecs.bitshuffle_decode(
            bits, itemsize=self.itemsize, blocksize=block_nbytes // self.itemsize, out=out
        )
        return out
