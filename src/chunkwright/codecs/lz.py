"""The fast Lempel-Ziv compressors: LZ4 in its framings, and LZF.

A header gives the decoded size of the whole and of one block, and each block follows its own
length. A "framed" block includes that length. Blocks are often too small for a call each.
"""

import struct
from collections.abc import Iterable, Sequence

import imagecodecs

from chunkwright.codecs.buffers import (
    SHARED_CALL_NBYTES,
    claimed,
    pieces,
    require_filled,
    require_header,
)
from chunkwright.codecs.speeds import SPEEDS
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import BadStream, Codec, allocate
from chunkwright.model.types import Buffer

HEADER = struct.Struct(">QI")
LENGTH = struct.Struct(">I")

_DEFAULT_BLOCK_NBYTES = 1 << 30


def split_blocks(payload: Buffer, count: int) -> tuple[list[memoryview], memoryview]:
    """The `count` framed blocks after the header, and what follows them."""
    view, blocks = memoryview(payload), []
    start, unpack = HEADER.size, LENGTH.unpack_from
    try:
        for _ in range(count):
            stop = start + 4 + unpack(view, start)[0]
            if stop == start + 4:
                raise BadStream("one of its blocks is empty")
            blocks.append(view[start:stop])
            start = stop
    except struct.error:
        start = len(view) + 1
    require_header(view, start)
    return blocks, view[start:]


def single_blocks(payloads: Sequence[Buffer], nbytes: int) -> list[memoryview] | None:
    """The framed blocks of chunks that each are one small block of `nbytes`, or else None."""
    if nbytes > SHARED_CALL_NBYTES:
        return None
    header = bytes(payloads[0][: HEADER.size])
    require_header(header, HEADER.size)
    total_nbytes, block_nbytes = HEADER.unpack(header)
    if not total_nbytes == nbytes <= block_nbytes or min(map(len, payloads)) <= 16:
        return None
    if any(payload[:16] != header + LENGTH.pack(len(payload) - 16) for payload in payloads):
        return None
    return [memoryview(payload)[HEADER.size :] for payload in payloads]


def join_blocks(nbytes: int, block_nbytes: int, blocks: Iterable[Buffer]) -> list[Buffer]:
    """The parts of a payload, from blocks that are not yet framed."""
    parts: list[Buffer] = [HEADER.pack(nbytes, block_nbytes)]
    for block in blocks:
        parts += LENGTH.pack(len(block)), block
    return parts


def expand_lz4(
    blocks: Sequence[memoryview], block_nbytes: int, out: memoryview, *, may_be_stored: bool
) -> None:
    """Fill `out` from framed blocks.

    To the LZ4 filter, a block as long as its decoded size was stored as it is. To bitshuffle it
    is LZ4 like any other.
    """
    last_nbytes = len(out) - block_nbytes * (len(blocks) - 1)
    if len(blocks) > 1 and (
        may_be_stored
        or (block_nbytes + 4 not in map(len, blocks) and last_nbytes + 4 != len(blocks[-1]))
    ):
        joined = b"".join((HEADER.pack(len(out), block_nbytes), *blocks))
        require_filled(imagecodecs.lz4h5_decode(joined, out=out), out)
        return
    for block, slot in zip(blocks, pieces(out, block_nbytes), strict=True):
        if may_be_stored and len(block) - 4 == len(slot):
            slot[:] = block[4:]
        else:
            require_filled(imagecodecs.lz4_decode(block[4:], out=slot), slot)


@frozen
class Hdf5Lz4(Codec):
    """HDF5's filter 32004. A block that would not shrink is stored as it is."""

    block_nbytes: int = 0
    """0 is the filter's default."""

    name = "lz4"
    speed = SPEEDS[name]

    def encode(self, data: Buffer) -> Buffer:
        block_nbytes = min(self.block_nbytes or _DEFAULT_BLOCK_NBYTES, len(data))
        plain = pieces(memoryview(data), block_nbytes or 1)
        packed = (min(block, imagecodecs.lz4_encode(block), key=len) for block in plain)
        return b"".join(join_blocks(len(data), block_nbytes, packed))

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, HEADER.size)
        nbytes, block_nbytes = HEADER.unpack_from(payload)
        out, block_nbytes = claimed(nbytes, out), min(block_nbytes, nbytes)
        if not block_nbytes:
            raise BadStream("its header claims blocks of no bytes")
        framed, _ = split_blocks(payload, -(-nbytes // block_nbytes))
        expand_lz4(framed, block_nbytes, out, may_be_stored=True)
        return out

    def decode_many(
        self, payloads: Sequence[Buffer], slots: Sequence[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        nbytes = len(slots[0])
        if framed := single_blocks(payloads, nbytes):
            expand_lz4(framed, nbytes, staging, may_be_stored=True)
            return slots
        return Codec.decode_many(self, payloads, slots, staging)

    def bound(self, nbytes: int) -> int:
        count = nbytes // (self.block_nbytes or _DEFAULT_BLOCK_NBYTES) + 1
        return Codec.bound(self, nbytes) + LENGTH.size * count


@frozen
class NumcodecsLz4(Codec):
    """One LZ4 block after its decoded size."""

    acceleration: int = 1

    name = "lz4"
    speed = SPEEDS[name]

    def encode(self, data: Buffer) -> Buffer:
        payload: bytes = imagecodecs.lz4_encode(data, self.acceleration, header=True)
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, 5)
        out = claimed(int.from_bytes(payload[:4], "little"), out)
        require_filled(imagecodecs.lz4_decode(memoryview(payload)[4:], out=out), out)
        return out


@frozen
class Lzf(Codec):
    """h5py's filter, which is skipped for a chunk that it cannot shrink."""

    name = "lzf"
    speed = SPEEDS[name]

    def encode(self, data: Buffer) -> Buffer | None:
        payload = imagecodecs.lzf_encode(data, out=allocate(self.bound(len(data))))
        return bytes(payload) if len(payload) < len(data) else None

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        require_header(payload, 1)
        decoded: Buffer = imagecodecs.lzf_decode(payload, out=out)
        return decoded
