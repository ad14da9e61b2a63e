"""The framing that HDF5's LZ4 and bitshuffle filters share.

A header gives the decoded size of the whole and of one block, and each block follows its own
length. A "framed" block includes that length. Blocks are often too small for a call each.
"""

import struct
from collections.abc import Iterable, Sequence

import imagecodecs

from chunkwright.codecs.codec import (
    SHARED_CALL_NBYTES,
    BadStream,
    pieces,
    require_filled,
    require_header,
)
from chunkwright.geometry.types import Buffer

HEADER = struct.Struct(">QI")
LENGTH = struct.Struct(">I")


def split(payload: Buffer, count: int) -> tuple[list[memoryview], memoryview]:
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


def join(nbytes: int, block_nbytes: int, blocks: Iterable[Buffer]) -> list[Buffer]:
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
