"""The fast Lempel-Ziv compressors: LZ4 in two framings, and LZF."""

from collections.abc import Sequence
from dataclasses import dataclass

import imagecodecs

from chunkwright.codecs import blocks
from chunkwright.codecs.codec import (
    BadStream,
    Codec,
    allocate,
    claimed,
    pieces,
    require_filled,
    require_header,
)
from chunkwright.geometry.types import Buffer

_DEFAULT_BLOCK_NBYTES = 1 << 30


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
        plain = pieces(memoryview(data), block_nbytes or 1)
        packed = (min(block, imagecodecs.lz4_encode(block), key=len) for block in plain)
        return b"".join(blocks.join(len(data), block_nbytes, packed))

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, blocks.HEADER.size)
        nbytes, block_nbytes = blocks.HEADER.unpack_from(payload)
        out, block_nbytes = claimed(nbytes, out), min(block_nbytes, nbytes)
        if not block_nbytes:
            raise BadStream("its header claims blocks of no bytes")
        framed, _ = blocks.split(payload, -(-nbytes // block_nbytes))
        blocks.expand_lz4(framed, block_nbytes, out, may_be_stored=True)
        return out

    def decode_many(
        self, payloads: Sequence[Buffer], slots: list[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        nbytes = len(slots[0])
        if framed := blocks.single_blocks(payloads, nbytes):
            blocks.expand_lz4(framed, nbytes, staging, may_be_stored=True)
            return slots
        return Codec.decode_many(self, payloads, slots, staging)

    def bound(self, nbytes: int) -> int:
        count = nbytes // (self.block_nbytes or _DEFAULT_BLOCK_NBYTES) + 1
        return Codec.bound(self, nbytes) + blocks.LENGTH.size * count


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
