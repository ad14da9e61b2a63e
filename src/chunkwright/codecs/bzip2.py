"""bzip2, which is slow enough that decoding on every core is the whole gain."""

import bz2
from dataclasses import dataclass

from chunkwright.codecs.speeds import SPEEDS
from chunkwright.model.pipeline import BadStream, Codec
from chunkwright.model.types import Buffer


@dataclass(frozen=True, slots=True)
class Bzip2(Codec):
    level: int = 9

    speed = SPEEDS["bzip2"]

    @property
    def name(self) -> str:
        return f"bzip2:{self.level}"

    def encode(self, data: Buffer) -> Buffer:
        return bz2.compress(data, self.level)

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        stream = bz2.BZ2Decompressor()
        try:
            decoded = stream.decompress(payload, len(out) + 1)
        except OSError as error:
            raise BadStream("its bzip2 stream is damaged") from error
        if not stream.eof or len(decoded) > len(out):
            raise BadStream(f"its bzip2 stream does not end within {len(out):,} bytes")
        out[: len(decoded)] = decoded
        return out[: len(decoded)]
