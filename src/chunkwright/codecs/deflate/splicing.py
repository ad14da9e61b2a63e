"""One deflate stream, spliced from the work of different encoders.

The byte planes of a shuffled chunk differ: some are constant, some noise and some smooth. ISA-L is
several times faster than libdeflate, and nearly as tight if each plane gets codes of its own. It
can end a piece on a byte boundary for another to follow; libdeflate cannot, so it only goes last.
"""

import struct
from dataclasses import dataclass
from typing import Literal, TypeAlias

import imagecodecs
import numpy as np
from isal import igzip_lib, isal_zlib

from chunkwright.codecs.buffers import pieces
from chunkwright.model.types import Buffer

Framing: TypeAlias = Literal["zlib", "gzip"]
Encoder: TypeAlias = Literal["isal", "isal runs"] | int
"""ISA-L; ISA-L looking only for runs, which suits noisy values; or a level of libdeflate."""

_ZLIB_HEADER = b"\x78\x5e"
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_STORED_HEADER = struct.Struct("<BHH")
_STORED_NBYTES = 0xFFFF
# Level 1 is no faster, and level 3 is five times slower and no tighter.
_ISAL_LEVEL = 2
_PROBE_NBYTES = 4096


@dataclass(frozen=True, slots=True)
class Recipe:
    """The first planes each go to ISA-L, and all the rest to `tail`."""

    tail: Encoder
    planes: int = 1
    head: tuple[bool, ...] = ()
    """For each of the first planes, whether it is likely to be noise and so worth a probe."""
    window_bits: int = 15
    """How far back the first planes look. Near matches cost fewer bits, far ones may be longer."""

    def encode(self, data: Buffer, framing: Framing) -> bytes:
        view, plane_nbytes = memoryview(data), len(data) // self.planes
        parts: list[Buffer] = []
        for index, noisy in enumerate(self.head):
            plane = view[index * plane_nbytes : (index + 1) * plane_nbytes]
            if noisy and is_noise(plane):
                parts += _stored(plane)
            else:
                parts.append(open_piece(plane, self.window_bits))
        parts.append(last_piece(view[len(self.head) * plane_nbytes :], self.tail))
        if framing == "zlib":
            trailer = struct.pack(">I", imagecodecs.deflate_adler32(data))
            return b"".join((_ZLIB_HEADER, *parts, trailer))
        trailer = struct.pack("<II", isal_zlib.crc32(data), len(data) % 2**32)
        return b"".join((_GZIP_HEADER, *parts, trailer))


def open_piece(data: Buffer, window_bits: int) -> bytes:
    """Raw deflate that more can follow."""
    stream = isal_zlib.compressobj(_ISAL_LEVEL, wbits=-window_bits)
    return stream.compress(data) + stream.flush(isal_zlib.Z_SYNC_FLUSH)


def last_piece(data: Buffer, encoder: Encoder) -> bytes:
    """Raw deflate that ends the stream."""
    if encoder == "isal":
        return igzip_lib.compress(data, _ISAL_LEVEL)
    if encoder == "isal runs":
        return igzip_lib.compress(data, 1, hist_bits=1)
    piece: bytes = imagecodecs.deflate_encode(data, encoder, raw=True)
    return piece


def is_noise(plane: memoryview) -> bool:
    """Whether deflate would gain nothing, found in a fraction of the time that trying takes."""
    if len(plane) < 8 * _PROBE_NBYTES:
        return False
    # A thin sample shows whether some bytes are commoner than others. LZ4 finds repeats, and
    # races through data that has none.
    sample = np.frombuffer(plane, np.uint8)[:: len(plane) // _PROBE_NBYTES | 1].tobytes()
    if len(last_piece(sample, "isal runs")) < len(sample):
        return False
    return len(imagecodecs.lz4_encode(plane)) >= len(plane)


def _stored(data: memoryview) -> list[Buffer]:
    parts: list[Buffer] = []
    for block in pieces(data, _STORED_NBYTES):
        parts += _STORED_HEADER.pack(0, len(block), len(block) ^ 0xFFFF), block
    return parts
