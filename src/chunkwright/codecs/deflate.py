"""Deflate, in the two framings that the formats use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import imagecodecs

from chunkwright.codecs.codec import Codec
from chunkwright.geometry.types import Buffer


@dataclass(frozen=True, slots=True)
class Deflate(Codec):
    """HDF5 and numcodecs' "zlib" use zlib framing; Zarr's "gzip" uses gzip framing."""

    level: int = 4
    framing: Literal["zlib", "gzip"] = "zlib"

    decode_rate = 1.2e9

    @property
    def name(self) -> str:
        return f"gzip:{self.level}"

    @property
    def encode_rate(self) -> float:
        return 230e6 if self.level <= 1 else 170e6 if self.level <= 6 else 40e6

    def encode(self, data: Buffer) -> Buffer:
        encode = imagecodecs.deflate_encode if self.framing == "zlib" else imagecodecs.gzip_encode
        payload: bytes = encode(data, self.level)
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        return self.decoder()(payload, out=out)

    def decoder(self) -> Callable[..., Buffer]:
        decode: Callable[..., Buffer]
        decode = imagecodecs.deflate_decode if self.framing == "zlib" else imagecodecs.gzip_decode
        return decode
