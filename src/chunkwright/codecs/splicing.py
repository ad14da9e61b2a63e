"""One deflate stream, spliced from segments that each have an encoder of their own.

The byte planes of a shuffled chunk differ: some are constant, some noise and some smooth. ISA-L is
several times faster than libdeflate, and nearly as tight if each plane gets codes of its own. It
can end a segment on a byte boundary for another to follow; libdeflate cannot, so it only goes last.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import imagecodecs
import isal
import numpy as np
from isal import igzip_lib, isal_zlib

from chunkwright.codecs.buffers import pieces
from chunkwright.codecs.loops import addresses
from chunkwright.model.pieces import Pieces
from chunkwright.model.pipeline import allocate
from chunkwright.model.types import Buffer

try:
    from chunkwright.codecs import _splice
except ImportError:
    BUILT = False
else:
    BUILT = True

Framing: TypeAlias = Literal["zlib", "gzip"]

_ZLIB_HEADER = b"\x78\x5e"
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_STORED_HEADER = struct.Struct("<BHH")
_STORED_NBYTES = 0xFFFF
_SEAM_NBYTES = 512
_PROBED_BYTES = 2048
_LEAST_PROBED_NBYTES = 256
_MEM_LEVEL = igzip_lib.MEM_LEVEL_SMALL
"""Its short blocks follow the drift of real values, and so save about 0.5%."""

_LEAST_OPEN_WINDOW_BITS = 9
"""isal's interface in Python takes no smaller window for a segment that another is to follow."""

_FUNCTIONS = {
    "isal.igzip_lib": ["isal_deflate_init", "isal_deflate"],
    "imagecodecs._deflate": [
        "libdeflate_alloc_compressor",
        "libdeflate_deflate_compress",
        "libdeflate_free_compressor",
        "libdeflate_adler32",
        "libdeflate_crc32",
    ],
    "imagecodecs._lz4": ["LZ4_compress_default"],
}
"""What the C calls, in the order of its `Libraries`, by the extension that links each."""


class Deflater(NamedTuple):
    """A level of ISA-L with a window, or else a level of libdeflate."""

    level: int
    window_bits: int = 0
    block_tokens: int = 16 * 2**10
    """ISA-L makes new codes after so many. Only the C can ask for fewer."""


ISAL = Deflater(2, 15)
"""Level 1 is no faster, and level 3 is slower and no tighter."""
ISAL_NEAR = Deflater(2, 9)
"""Near matches cost fewer bits."""
ISAL_RUNS = Deflater(1, 1)
"""In noisy values, a match that is no run costs more than it saves."""


class Segment(NamedTuple):
    stop: float
    """Where it ends, in planes. The last segment takes all that is left."""
    encoder: Deflater
    noise_share: float = 0
    """It is stored as it is if deflate would keep this share of its size. At 0, it never is."""


class Recipe(NamedTuple):
    """How to encode chunks that are made of so many planes."""

    planes: int
    segments: tuple[Segment, ...]

    def encode(self, chunks: Sequence[Buffer], framing: Framing) -> Sequence[Buffer]:
        """The streams may be views of one buffer."""
        if BUILT and (functions := _functions()):
            packed = b"".join(
                struct.pack("dddhhI", stop, share, _most_equal(share), *encoder)
                for stop, encoder, share in self.segments
            )
            spare_nbytes = _SEAM_NBYTES * (len(self.segments) + 1) * len(chunks)
            out = allocate(sum(map(len, chunks)) * 9 // 8 + spare_nbytes)
            places, is_gzip = np.empty((len(chunks), 3), np.int64), framing == "gzip"
            if _splice.deflate_all(functions, packed, self.planes, is_gzip, chunks, out, places):
                return list(Pieces([out], places))
        return [self.encode_in_python(chunk, framing) for chunk in chunks]

    def encode_in_python(self, data: Buffer, framing: Framing) -> bytes:
        """The twin of the C loop. Its stream may differ, but not what that decodes to."""
        view, plane_nbytes, start = memoryview(data), len(data) // self.planes, 0
        parts: list[Buffer] = []
        for segment in self.segments[:-1]:
            stop = int(segment.stop * plane_nbytes)
            parts += _encoded(view[start:stop], segment, last=False)
            start = stop
        parts += _encoded(view[start:], self.segments[-1], last=True)
        if framing == "zlib":
            trailer = struct.pack(">I", imagecodecs.deflate_adler32(data))
            return b"".join((_ZLIB_HEADER, *parts, trailer))
        trailer = struct.pack("<II", isal_zlib.crc32(data), len(data) % 2**32)
        return b"".join((_GZIP_HEADER, *parts, trailer))


def is_noise(data: memoryview, share: float) -> bool:
    """Whether deflate would keep about `share` of the size or more, found without trying it."""
    if not share or len(data) < _LEAST_PROBED_NBYTES:
        return False
    # A thin sample shows whether some bytes are commoner than others. LZ4 finds repeats, and
    # races through data that has none.
    sample = np.frombuffer(data, np.uint8)[:: len(data) // _PROBED_BYTES | 1]
    counts, total = np.bincount(sample), len(sample)
    if int(counts.dot(counts)) - total > total * (total - 1) * _most_equal(share):
        return False
    return len(imagecodecs.lz4_encode(data)) > share * len(data)


def _most_equal(share: float) -> float:
    """If two bytes are equal with a chance of p, no code averages under -log2(p) bits a byte."""
    return float(256**-share)


def _encoded(data: memoryview, segment: Segment, *, last: bool) -> list[Buffer]:
    """Raw deflate that ends the stream if it is `last`, and otherwise lets more follow."""
    level, window_bits, _ = segment.encoder
    if is_noise(data, segment.noise_share):
        return _stored(data, last=last)
    if not last:
        wbits = -max(window_bits, _LEAST_OPEN_WINDOW_BITS)
        stream = isal_zlib.compressobj(level, wbits=wbits, memLevel=_MEM_LEVEL)
        return [stream.compress(data), stream.flush(isal_zlib.Z_SYNC_FLUSH)]
    if window_bits:
        return [igzip_lib.compress(data, level, mem_level=_MEM_LEVEL, hist_bits=window_bits)]
    return [imagecodecs.deflate_encode(data, level, raw=True)]


def _stored(data: memoryview, *, last: bool) -> list[Buffer]:
    blocks = list(pieces(data, _STORED_NBYTES))
    parts: list[Buffer] = []
    for block in blocks:
        final = last and block is blocks[-1]
        parts += _STORED_HEADER.pack(final, len(block), len(block) ^ 0xFFFF), block
    return parts


@cache
def _functions() -> bytes | None:
    """Their addresses, as the C takes them."""
    if isal.ISAL_MAJOR_VERSION != 2:  # The C declares a struct of that version.
        return None
    found = []
    for extension, names in _FUNCTIONS.items():
        if (own := addresses(extension, *names)) is None:
            return None
        found += own
    return struct.pack(f"{len(found)}P", *found)
