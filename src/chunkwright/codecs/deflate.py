"""Deflate in the two framings that the formats use."""

import zlib
from collections.abc import Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Self

import imagecodecs

from chunkwright.codecs import loops
from chunkwright.codecs.buffers import STRETCH_NBYTES, require_header
from chunkwright.codecs.speeds import SPEEDS, encode_rate
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import BadStream, Codec, Sample
from chunkwright.model.types import Buffer

if TYPE_CHECKING:
    from chunkwright.codecs.splicing import Framing
    from chunkwright.codecs.tuning import Tuning

# imagecodecs reads into a gzip header without checking that there is one.
_GZIP_FRAMING_NBYTES = 18


@frozen
class Deflate(Codec):
    """HDF5 and numcodecs' "zlib" use zlib framing; Zarr's "gzip" uses gzip framing."""

    level: int = 4
    framing: "Framing" = "zlib"
    tuning: "Tuning | None" = field(default=None, compare=False)

    speed = SPEEDS["gzip"]
    stretch_nbytes = STRETCH_NBYTES

    def __post_init__(self) -> None:
        if self.level == zlib.Z_DEFAULT_COMPRESSION:
            object.__setattr__(self, "level", 6)

    @property
    def name(self) -> str:
        return f"gzip:{self.level}"

    @property
    def encode_rate(self) -> float:
        return self.tuning.rate if self.tuning else encode_rate("gzip", self.level)

    def tuned(self, sample: Sample) -> Self:
        from chunkwright.codecs.tuning import tune

        return replace(self, tuning=tune(sample, min(self.level, 9)))

    def encode(self, data: Buffer) -> Buffer:
        return self.encode_many([data])[0]

    def encode_many(self, chunks: Sequence[Buffer]) -> Sequence[Buffer]:
        if (tuning := self.tuning) is None:
            return list(map(self._untuned, chunks))
        payloads = tuning.recipe.encode(chunks, self.framing)
        return [
            payload if tuning.vouches_for(len(payload) / max(len(data), 1)) else self._untuned(data)
            for data, payload in zip(chunks, payloads, strict=True)
        ]

    def _untuned(self, data: Buffer) -> Buffer:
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
        self, payloads: Sequence[Buffer], slots: Sequence[memoryview], staging: memoryview
    ) -> Sequence[Buffer]:
        if loops.inflate_all(payloads, staging, self.framing):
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
