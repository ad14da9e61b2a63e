"""The byte shuffle: all first bytes of the items, then all second bytes, and so on."""

from chunkwright.codecs import kernel
from chunkwright.codecs.speeds import SPEEDS
from chunkwright.model.frozen import frozen
from chunkwright.model.pipeline import BadStream, Codec, allocate
from chunkwright.model.types import Buffer


@frozen
class Shuffle(Codec):
    """Bytes left over after the last whole item stay where they are."""

    itemsize: int

    name = "shuffle"
    speed = SPEEDS[name]

    @property
    def planes(self) -> int:
        return self.itemsize

    def encode(self, data: Buffer) -> Buffer:
        out = allocate(len(data))
        kernel.shuffle(data, out, self.itemsize)
        return out

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        if len(payload) > len(out):
            raise BadStream(f"it holds {len(payload):,} bytes where {len(out):,} are expected")
        out = out[: len(payload)]
        kernel.unshuffle(payload, out, self.itemsize)
        return out

    def bound(self, nbytes: int) -> int:
        return nbytes
