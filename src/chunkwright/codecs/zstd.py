"""Zstandard frames, which HDF5 and Zarr store alike."""

from dataclasses import dataclass

import imagecodecs

from chunkwright.codecs.codec import Codec
from chunkwright.geometry.types import Buffer


@dataclass(frozen=True, slots=True)
class Zstd(Codec):
    level: int = 3
    checksum: bool = False
    """Frames that we write end in a checksum. One that is there is always checked."""

    decode_rate = 1e9

    @property
    def name(self) -> str:
        return f"zstd:{self.level}"

    @property
    def encode_rate(self) -> float:
        return 250e6 if self.level <= 4 else 60e6 if self.level <= 12 else 6e6

    def encode(self, data: Buffer) -> Buffer:
        payload: bytes = imagecodecs.zstd_encode(data, self.level)
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        decoded: Buffer = imagecodecs.zstd_decode(payload, out=out)
        return decoded
