"""Every kind of pipeline stage, and chunks to try them on."""

import random

import numpy as np

from chunkwright.codecs.bitshuffle import Bitshuffle
from chunkwright.codecs.checksums import Crc32c, Fletcher32
from chunkwright.codecs.compressors import Blosc, Bzip2, Zstd
from chunkwright.codecs.deflate import Deflate
from chunkwright.codecs.lz import Hdf5Lz4, Lzf, NumcodecsLz4
from chunkwright.codecs.shuffle import Shuffle

STAGES = [
    *(Shuffle(3), Fletcher32(), Crc32c(), Deflate(), Deflate(4, "gzip"), Bzip2(1)),
    *(Zstd(), Zstd(checksum=True), Hdf5Lz4(), Hdf5Lz4(200), NumcodecsLz4(), Lzf()),
    *(Blosc(inner, itemsize=4) for inner in ("blosclz", "lz4", "zlib")),
    *(Blosc("zstd", 1, "bit", 4, 256), Bitshuffle(4, "none"), Bitshuffle(4)),
    *(Bitshuffle(4, block_items=32), Bitshuffle(4, "zstd"), Bitshuffle(4, "zstd", 1, 32)),
]
_FENCE = b"\xa5" * 64


def sample_chunks(nbytes):
    """Smooth, noise and constant."""
    smooth = (np.arange(nbytes, dtype="u4") // 9).tobytes()[:nbytes]
    return [smooth, random.Random(0).randbytes(nbytes), bytes(nbytes)]


def decode_all(pipeline, payloads, masks, nbytes, *, fused=False):
    """Decode a batch, and check that nothing is written on either side of its staging."""
    memory = memoryview(bytearray(_FENCE + bytes(len(payloads) * nbytes) + _FENCE))
    try:
        return list(
            map(bytes, pipeline.decode(payloads, masks, nbytes, memory[64:-64], fused=fused))
        )
    finally:
        assert memory[:64] == memory[-64:] == _FENCE
