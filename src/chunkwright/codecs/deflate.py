"""Deflate in the two framings that the formats use, and the splicing and tuning that make it fast.

The byte planes of a shuffled chunk differ: some are constant, some noise and some smooth. ISA-L is
several times faster than libdeflate, and nearly as tight if each plane gets codes of its own. It
can end a piece on a byte boundary for another to follow; libdeflate cannot, so it only goes last.

Tuning chooses, from a sample, the fastest recipe that is about as tight as zlib. Sizes are measured
and times are modelled, so the same sample always gives the same choice.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple, Self, TypeAlias

import imagecodecs
import numpy as np
from isal import igzip_lib, isal_zlib

from chunkwright.codecs import loops
from chunkwright.codecs.buffers import pieces, require_header
from chunkwright.codecs.speeds import ISAL_RATE, ISAL_RUNS_RATE, LEVEL_RATES, SPEEDS, encode_rate
from chunkwright.model.pipeline import BadStream, Codec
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
_NEAR_NOISE = 0.98
"""Of a plane that keeps this share of its size, a stored copy is much faster to write and read."""

# The aim is 2% over all the data. The rest is left for what the sample did not show.
_TOLERANCE = 1.016
_ROUNDED_TOLERANCE = 0.99
"""Whoever gave up bits for size wants no less from the codec, and ISA-L can often beat zlib."""

_EXCERPT_NBYTES = 640_000
_MOST_PLANES = 16
_CALL_SECONDS = 12e-6
_RATES: dict[Encoder, float] = {"isal": ISAL_RATE, "isal runs": ISAL_RUNS_RATE}
_RATES.update(LEVEL_RATES["gzip"].items())

# imagecodecs reads into a gzip header without checking that there is one.
_GZIP_FRAMING_NBYTES = 18


class Recipe(NamedTuple):
    """The first planes each go to ISA-L, and all the rest to `tail`."""

    tail: Encoder
    planes: int = 1
    head: tuple[bool, ...] = ()
    """For each of the first planes, whether it is likely to be noise and so worth a probe."""
    window_bits: int = 15
    """How far back the first planes look. Near matches cost fewer bits, far ones may be longer."""
    lenient: int = 0
    """So many of the first planes are stored even where deflate would gain a little."""

    def encode(self, data: Buffer, framing: Framing) -> bytes:
        view, plane_nbytes = memoryview(data), len(data) // self.planes
        parts: list[Buffer] = []
        for index, noisy in enumerate(self.head):
            plane = view[index * plane_nbytes : (index + 1) * plane_nbytes]
            if is_near_noise(plane) if index < self.lenient else noisy and is_noise(plane):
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


def is_near_noise(plane: memoryview) -> bool:
    """Whether deflate would gain under about 2%. It is quick enough for a plane of any size."""
    sample = np.frombuffer(plane, np.uint8)[:: 2 * len(plane) // _PROBE_NBYTES | 1]
    counts, total = np.bincount(sample), len(sample)
    # If two bytes are equal with a chance of p, no code averages under -log2(p) bits a byte.
    if int(counts.dot(counts)) - total > total * (total - 1) / 256**_NEAR_NOISE:
        return False
    return len(imagecodecs.lz4_encode(plane)) >= _NEAR_NOISE * len(plane)


def _stored(data: memoryview) -> list[Buffer]:
    parts: list[Buffer] = []
    for block in pieces(data, _STORED_NBYTES):
        parts += _STORED_HEADER.pack(0, len(block), len(block) ^ 0xFFFF), block
    return parts


class Tuning(NamedTuple):
    recipe: Recipe
    rate: float
    """Rough bytes a second."""
    ratios: tuple[float, float]
    """The least and the most that a sampled chunk kept of its size."""

    def vouches_for(self, ratio: float) -> bool:
        """Whether a chunk is like the sampled ones, or else too small to matter beside them."""
        least, most = self.ratios
        return least / 1.3 <= ratio <= most * 1.3 or ratio < least / 20


def tune(sample: Sequence[Buffer], level: int, planes: int) -> Tuning | None:
    """None if nothing fits. `planes` is the item size of the shuffle that came before, or 1."""
    # At its highest levels zlib can take ten times as long.
    chunks = _excerpts(sample, planes, _EXCERPT_NBYTES if level < 7 else _EXCERPT_NBYTES // 4)
    if not chunks or not level:
        return None
    planes = planes if planes <= _MOST_PLANES else 1
    zlib_nbytes = sum(len(zlib.compress(chunk, level)) for chunk in chunks)
    nbytes = len(chunks[0])
    cut = [list(pieces(chunk, nbytes // planes)) for chunk in chunks]
    noisy = tuple(any(is_noise(each[plane]) for each in cut) for plane in range(planes - 1))

    @cache
    def head_size(plane: int, window_bits: int) -> int:
        return sum(len(open_piece(each[plane], window_bits)) for each in cut)

    @cache
    def tail_size(plane: int, encoder: Encoder) -> int:
        return sum(len(last_piece(each[plane], encoder)) for each in cut)

    def promising(recipe: Recipe, allowed: float) -> bool:
        """Recipes share the trials of single planes, which rule most of them out."""
        head = sum(head_size(plane, recipe.window_bits) for plane in range(len(recipe.head)))
        tail = sum(tail_size(plane, recipe.tail) for plane in range(len(recipe.head), planes))
        return head + tail <= allowed

    def window_bits(head: int) -> int:
        return min((15, 9), key=lambda bits: sum(head_size(plane, bits) for plane in range(head)))

    def fitted(recipe: Recipe, allowed: float) -> Tuning | None:
        sizes = [len(recipe.encode(chunk, "zlib")) for chunk in chunks]
        ratios = min(sizes) / nbytes, max(sizes) / nbytes
        tuning = Tuning(recipe, nbytes / _seconds(recipe, nbytes), ratios)
        return tuning if sum(sizes) <= allowed else None

    def lenient(recipe: Recipe, allowed: float) -> Tuning | None:
        """Spend the room that is left on storing the first planes, if most are near noise."""
        count = 0
        while count < planes - 1 and 2 * sum(is_near_noise(c[count]) for c in cut) > len(cut):
            count += 1
        head = (True,) * count + recipe.head[count:]
        return fitted(recipe._replace(head=head, lenient=count), allowed) if count else None

    recipes = [
        Recipe(tail, planes, noisy[:head], window_bits(head))
        for tail in _RATES
        if isinstance(tail, str) or tail <= level + 2
        for head in range(planes)
    ]
    recipes.sort(key=lambda recipe: _seconds(recipe, nbytes))
    trials = [(recipe, _TOLERANCE) for recipe in recipes]
    if planes >= 4 and _is_rounded(cut):
        trials[:0] = ((each, _ROUNDED_TOLERANCE) for each in recipes if isinstance(each.tail, str))
    for recipe, tolerance in trials:
        allowed = tolerance * zlib_nbytes
        if recipe.head and not promising(recipe, allowed):
            continue
        if tuning := fitted(recipe, allowed):
            return lenient(recipe, allowed) or tuning
    return None


def _is_rounded(cut: Sequence[Sequence[Buffer]]) -> bool:
    """Whether the lowest plane is all but constant, beside one that holds leading digits."""

    def changes(plane: int) -> int:
        planes = (np.frombuffer(each[plane], np.uint8) for each in cut)
        return sum(int(np.count_nonzero(each[1:] != each[:-1])) for each in planes)

    return 4 * changes(0) < changes(-2)


def _seconds(recipe: Recipe, nbytes: int) -> float:
    plane_nbytes = nbytes / recipe.planes
    head = sum(0.2 if noisy else 1 for noisy in recipe.head) / _RATES["isal"]
    tail = (recipe.planes - len(recipe.head)) / _RATES[recipe.tail]
    return plane_nbytes * (head + tail) + _CALL_SECONDS * (len(recipe.head) + 1)


def _excerpts(sample: Sequence[Buffer], planes: int, most_nbytes: int) -> list[memoryview]:
    """Chunks of one size, few and small enough to try quickly.

    A large chunk stands in as several small ones, each a stretch of items from every plane.
    """
    items = min(map(len, sample), default=0) // planes
    if not items:
        return []
    width = min(items, max(most_nbytes // planes, 1))
    stretches = [(chunk, at) for chunk in sample for at in range(0, items - width + 1, width)]
    count = min(len(stretches), max(4 * most_nbytes // (width * planes), min(len(sample), 8)))
    excerpts = []
    for index in range(count):
        chunk, at = stretches[(2 * index + 1) * len(stretches) // (2 * count)]
        grid = np.frombuffer(chunk, np.uint8, items * planes).reshape(planes, items)
        excerpts.append(grid[:, at : at + width].ravel().data)
    return excerpts


@dataclass(frozen=True, slots=True)
class Deflate(Codec):
    """HDF5 and numcodecs' "zlib" use zlib framing; Zarr's "gzip" uses gzip framing."""

    level: int = 4
    framing: Framing = "zlib"
    tuning: Tuning | None = field(default=None, compare=False)

    speed = SPEEDS["gzip"]

    def __post_init__(self) -> None:
        if self.level == zlib.Z_DEFAULT_COMPRESSION:
            object.__setattr__(self, "level", 6)

    @property
    def name(self) -> str:
        return f"gzip:{self.level}"

    @property
    def encode_rate(self) -> float:
        return self.tuning.rate if self.tuning else encode_rate("gzip", self.level)

    def tuned(self, sample: Sequence[Buffer], planes: int) -> Self:
        return replace(self, tuning=tune(sample, min(self.level, 9), planes))

    def encode(self, data: Buffer) -> Buffer:
        if self.tuning and len(data):
            payload = self.tuning.recipe.encode(data, self.framing)
            if self.tuning.vouches_for(len(payload) / len(data)):
                return payload
        encode = imagecodecs.deflate_encode if self.framing == "zlib" else imagecodecs.gzip_encode
        untuned: bytes = encode(data, self.level)
        return untuned

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        if self.framing == "zlib":
            decoded: Buffer = imagecodecs.deflate_decode(payload, out=out)
            return decoded
        require_header(payload, _GZIP_FRAMING_NBYTES)
        decoded = imagecodecs.gzip_decode(payload, out=out)
        # libdeflate stops after one member, and the last member ends in its own size.
        if len(decoded) == len(out) == int.from_bytes(payload[-4:], "little"):
            return decoded
        return _inflate_members(payload, out)

    def decode_many(
        self, payloads: Sequence[Buffer], slots: list[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        if self.framing == "zlib" and loops.inflate_all(payloads, staging):
            return slots
        return Codec.decode_many(self, payloads, slots, staging)


def _inflate_members(payload: Buffer, out: memoryview) -> Buffer:
    """A gzip stream may be several streams end to end, and padded with zeros."""
    filled = 0
    while payload:
        member = zlib.decompressobj(wbits=31)
        try:
            part = member.decompress(payload, len(out) - filled + 1)
        except zlib.error as error:
            raise BadStream("its gzip stream is damaged") from error
        if not member.eof or filled + len(part) > len(out):
            raise BadStream(f"its gzip stream does not end within {len(out):,} bytes")
        out[filled : filled + len(part)] = part
        filled += len(part)
        payload = member.unused_data.lstrip(b"\0")
    return out[:filled]
