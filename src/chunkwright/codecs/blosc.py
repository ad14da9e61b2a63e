"""Blosc 1 frames, which HDF5 and Zarr store alike."""

import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np

from chunkwright.codecs.buffers import claimed, require_header
from chunkwright.codecs.speeds import SPEEDS, blosc_encode_rate
from chunkwright.model.compression import ShuffleKind
from chunkwright.model.pipeline import BadStream, Codec
from chunkwright.model.types import Buffer

BLOSC_SHUFFLES: tuple[ShuffleKind, ...] = ("none", "byte", "bit")
"""In the order of the numbers that Blosc gives them."""

_HEADER = struct.Struct("<4xIII")


@dataclass(frozen=True, slots=True)
class Blosc(Codec):
    """The settings matter only to `encode`: a frame describes itself.

    Each call has a context of its own and one thread, so threads and fork are safe.
    """

    inner: str = "lz4"
    level: int = 5
    shuffle: ShuffleKind = "byte"
    itemsize: int = 1
    block_nbytes: int = 0
    """0 lets Blosc choose."""

    speed = SPEEDS["blosc"]

    @property
    def name(self) -> str:
        return f"blosc:{self.inner}:{self.level}"

    @property
    def encode_rate(self) -> float:
        return blosc_encode_rate(self.inner)

    def encode(self, data: Buffer) -> Buffer:
        # imagecodecs takes the item size from the buffer, whatever `typesize` says.
        itemsize = self.itemsize if self.itemsize and not len(data) % self.itemsize else 1
        payload: bytes = imagecodecs.blosc_encode(
            np.frombuffer(data, f"S{itemsize}"),
            self.level,
            compressor=self.inner,
            shuffle=BLOSC_SHUFFLES.index(self.shuffle),
            typesize=itemsize,
            blocksize=self.block_nbytes,
            numthreads=1,
        )
        return payload

    def decode(self, payload: Buffer, out: memoryview) -> Buffer:
        # Blosc is never told how long its input is: it believes the header.
        require_header(payload, _HEADER.size)
        nbytes, _, stored_nbytes = _HEADER.unpack_from(payload)
        if not _HEADER.size <= stored_nbytes <= len(payload):
            raise BadStream(f"its header claims {stored_nbytes:,} bytes of {len(payload):,} stored")
        decoded: Buffer = imagecodecs.blosc_decode(payload, numthreads=1, out=claimed(nbytes, out))
        return decoded
