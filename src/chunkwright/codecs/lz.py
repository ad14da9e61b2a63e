"""The fast Lempel-Ziv compressors: LZ4 in two framings, and LZF."""

import struct
from dataclasses import dataclass

import imagecodecs

from chunkwright.codecs.codec import BadStream, Codec, allocate, claimed, pieces, require_header
from chunkwright.geometry.types import Buffer

BLOCKS_HEADER = struct.Struct(">QI")
"""The decoded size of the whole and of one block. Each block follows, after its own length."""
BLOCK_LENGTH = struct.Struct(">I")

_DEFAULT_BLOCK_NBYTES = 1 << 30


def block_spans(payload: Buffer, count: int) -> list[tuple[int, int]]:
    """Where each of the `count` blocks after a `BLOCKS_HEADER` starts and stops."""
    spans = []
    stop, unpack = BLOCKS_HEADER.size, BLOCK_LENGTH.unpack_from
    try:
        for _ in range(count):
            start = stop + 4
            stop = start + unpack(payload, stop)[0]
            if stop == start:
                raise BadStream("one of its blocks is empty")
            spans.append((start, stop))
    except struct.error:
        stop = len(payload) + 1
    require_header(payload, stop)
    return spans


def require_filled(decoded: Buffer, out: memoryview) -> None:
    if len(decoded) != len(out):
        raise BadStream(f"a block decodes to {len(decoded):,} bytes, not {len(out):,}")


@dataclass(frozen=True, slots=True)
class Hdf5Lz4(Codec):
    """HDF5's filter 32004. A block that would not shrink is stored as it is."""

    block_nbytes: int = 0
    """0 is the filter's default."""

    name = "lz4"
    decode_rate = 3e9
    encode_rate = 700e6

    def encode(self, data: Buffer) -> Buffer:
        block_nbytes = min(self.block_nbytes or _DEFAULT_BLOCK_NBYTES, len(data))
        parts: list[Buffer] = [BLOCKS_HEADER.pack(len(data), block_nbytes)]
        for block in pieces(memoryview(data), block_nbytes or 1):
            packed = min(block, imagecodecs.lz4_encode(block), key=len)
            parts += BLOCK_LENGTH.pack(len(packed)), packed
        return b"".join(parts)

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, BLOCKS_HEADER.size)
        nbytes, block_nbytes = BLOCKS_HEADER.unpack_from(payload)
        out, view = claimed(nbytes, out), memoryview(payload)
        if not block_nbytes:
            raise BadStream("its header claims blocks of no bytes")
        spans = block_spans(payload, -(-nbytes // block_nbytes))
        for (start, stop), block in zip(spans, pieces(out, block_nbytes), strict=True):
            if stop - start == len(block):
                block[:] = view[start:stop]
            else:
                require_filled(imagecodecs.lz4_decode(view[start:stop], out=block), block)
        return out

    def bound(self, nbytes: int) -> int:
        blocks = nbytes // (self.block_nbytes or _DEFAULT_BLOCK_NBYTES) + 1
        return Codec.bound(self, nbytes) + BLOCK_LENGTH.size * blocks


@dataclass(frozen=True, slots=True)
class NumcodecsLz4(Codec):
    """One LZ4 block after its decoded size."""

    acceleration: int = 1

    name = "lz4"
    decode_rate = 3e9
    encode_rate = 700e6

    def encode(self, data: Buffer) -> Buffer:
        payload: bytes = imagecodecs.lz4_encode(data, self.acceleration, header=True)
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, 5)
        out = claimed(int.from_bytes(payload[:4], "little"), out)
        require_filled(imagecodecs.lz4_decode(memoryview(payload)[4:], out=out), out)
        return out


@dataclass(frozen=True, slots=True)
class Lzf(Codec):
    """h5py's filter, which is skipped for a chunk that it cannot shrink."""

    name = "lzf"
    decode_rate = 700e6
    encode_rate = 350e6

    def encode(self, data: Buffer) -> Buffer | None:
        payload = imagecodecs.lzf_encode(data, out=allocate(self.bound(len(data))))
        return bytes(payload) if len(payload) < len(data) else None

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, 1)
        decoded: Buffer = imagecodecs.lzf_decode(payload, out=out)
        return decoded
