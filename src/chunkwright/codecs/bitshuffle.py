"""HDF5's bitshuffle filter: a transpose of bits, block by block, and then LZ4 or zstd."""

from dataclasses import dataclass
from typing import Literal

import imagecodecs

from chunkwright.codecs.codec import BadStream, Codec, allocate, claimed, pieces, require_header
from chunkwright.codecs.lz import BLOCK_LENGTH, BLOCKS_HEADER, block_spans, require_filled
from chunkwright.codecs.zstd import Zstd
from chunkwright.geometry.types import Buffer


@dataclass(frozen=True, slots=True)
class Bitshuffle(Codec):
    """Blocks hold a multiple of eight items. The last few items of a chunk stay as they are."""

    itemsize: int
    inner: Literal["lz4", "zstd", "none"] = "lz4"
    level: int = 0
    """For zstd alone."""
    block_items: int = 0
    """0 is the filter's default."""

    decode_rate = 1.5e9

    @property
    def name(self) -> str:
        return f"bitshuffle:{self.inner}" + (f":{self.level}" if self.inner == "zstd" else "")

    @property
    def encode_rate(self) -> float:
        return Zstd(self.level).encode_rate if self.inner == "zstd" else 700e6

    @property
    def _block_nbytes(self) -> int:
        # The default is part of the format: a chunk with no compressor does not record it.
        return self.itemsize * (self.block_items or max(8192 // self.itemsize // 8 * 8, 128))

    def encode(self, data: Buffer) -> Buffer | None:
        if len(data) % self.itemsize:
            return None
        bits = allocate(len(data))
        imagecodecs.bitshuffle_encode(
            data, itemsize=self.itemsize, blocksize=self._block_nbytes // self.itemsize, out=bits
        )
        if self.inner == "none":
            return bits
        body = self._body_nbytes(len(data))
        encode = imagecodecs.lz4_encode if self.inner == "lz4" else Zstd(self.level).encode
        parts: list[Buffer] = [BLOCKS_HEADER.pack(len(data), self._block_nbytes)]
        for packed in map(encode, pieces(bits[:body], self._block_nbytes)):
            parts += BLOCK_LENGTH.pack(len(packed)), packed
        return b"".join([*parts, bits[body:]])

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        if self.inner == "none":
            return self._transpose_back(payload, self._block_nbytes, claimed(len(payload), out))
        require_header(payload, BLOCKS_HEADER.size)
        nbytes, block_nbytes = BLOCKS_HEADER.unpack_from(payload)
        out = claimed(nbytes, out)
        block_nbytes = block_nbytes or self._block_nbytes
        if block_nbytes % (8 * self.itemsize):
            raise BadStream(f"its header claims blocks of {block_nbytes:,} bytes")
        bits = self._expand(memoryview(payload), nbytes, block_nbytes)
        return self._transpose_back(bits, block_nbytes, out)

    def bound(self, nbytes: int) -> int:
        if self.inner == "none":
            return nbytes
        return Codec.bound(self, nbytes) + 32 * (nbytes // self._block_nbytes)

    def _body_nbytes(self, nbytes: int) -> int:
        return nbytes - nbytes % (8 * self.itemsize)

    def _expand(self, payload: memoryview, nbytes: int, block_nbytes: int) -> memoryview:
        bits, body = allocate(nbytes), self._body_nbytes(nbytes)
        spans = block_spans(payload, -(-body // block_nbytes))
        decode = imagecodecs.lz4_decode if self.inner == "lz4" else Zstd().decode
        for (start, stop), block in zip(spans, pieces(bits[:body], block_nbytes), strict=True):
            require_filled(decode(payload[start:stop], out=block), block)
        end = spans[-1][1] if spans else BLOCKS_HEADER.size
        require_header(payload, end + nbytes - body)
        bits[body:] = payload[end : end + nbytes - body]
        return bits

    def _transpose_back(self, bits: Buffer, block_nbytes: int, out: memoryview) -> Buffer:
        if len(bits) % self.itemsize:
            raise BadStream(f"its {len(bits):,} bytes are not whole items of {self.itemsize}")
        imagecodecs.bitshuffle_decode(
            bits, itemsize=self.itemsize, blocksize=block_nbytes // self.itemsize, out=out
        )
        return out
