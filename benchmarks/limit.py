"""The codec limit: what decoding and encoding alone would take, spread evenly over all cores.

The codec libraries are called directly, on a sample of the chunks of the array "a". Fetching,
shuffling and copying are left out.
"""

import itertools
import time
import zlib
from functools import partial

import h5py
import imagecodecs
import numpy as np
from isal import igzip_lib

from benchmarks.harness import CORES

TOLERANCE = 1.02
DEFLATERS = [
    bytes,  # Deflate can store a plane of noise as it is.
    partial(igzip_lib.compress, level=1, hist_bits=1),
    partial(igzip_lib.compress, level=2, hist_bits=9),
    partial(igzip_lib.compress, level=2),
    *(partial(imagecodecs.deflate_encode, level=level, raw=True) for level in (1, 2, 4, 6)),
]
ZSTD_LEVELS = [partial(imagecodecs.zstd_encode, level=level) for level in (1, 2, 3)]


def codec_limit(source=None, target=None):
    """Seconds to decode every chunk of `source`, and to encode every chunk of `target`."""
    return ((_decoding(source) if source else 0) + (_encoding(target) if target else 0)) / CORES


def _decoding(path):
    payloads, scale, decode = _sample(path, 200)
    room = bytearray(len(decode(payloads[0])))
    seconds, _ = _cost(partial(decode, out=room), payloads)
    return seconds * scale


def _encoding(path):
    """The fastest choice of encoders that is within 2% of the size from gzip 4 or zstd 3.

    Each byte plane of a shuffled chunk may have its own encoder.
    """
    payloads, scale, decode = _sample(path, 20)
    chunks = [decode(payload) for payload in payloads]
    if path.is_dir():
        planes, encoders, usual = [chunks], ZSTD_LEVELS, ZSTD_LEVELS[-1]
    else:
        with h5py.File(path) as file:
            itemsize = file["a"].dtype.itemsize
        grids = [np.frombuffer(chunk, "u1").reshape(itemsize, -1) for chunk in chunks]
        planes = [[grid[plane].data for grid in grids] for plane in range(itemsize)]
        encoders, usual = DEFLATERS, partial(zlib.compress, level=4)
    allowed = TOLERANCE * sum(len(usual(chunk)) for chunk in chunks)
    costs = [[_cost(encode, plane) for encode in {*encoders, usual}] for plane in planes]
    totals = [np.sum(choice, axis=0) for choice in itertools.product(*costs)]
    return min(seconds for seconds, nbytes in totals if nbytes <= allowed) * scale


def _sample(path, count):
    """Stored chunks at even steps, how many each stands for, and the function that decodes one."""

    def spread(items):
        taken = min(count, len(items))
        return [items[(2 * n + 1) * len(items) // (2 * taken)] for n in range(taken)]

    if path.is_dir():
        chunks = sorted(each for each in (path / "a" / "c").rglob("*") if each.is_file())
        payloads, decode = [each.read_bytes() for each in spread(chunks)], imagecodecs.zstd_decode
    else:
        with h5py.File(path) as file:
            array, chunks = file["a"].id, []
            array.chunk_iter(chunks.append)
            payloads = [array.read_direct_chunk(each.chunk_offset)[1] for each in spread(chunks)]
        decode = imagecodecs.deflate_decode
    return payloads, len(chunks) / len(payloads), decode


def _cost(function, buffers):
    """The seconds that the best of three passes over the buffers takes, and the bytes it gives."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        nbytes = sum(len(function(buffer)) for buffer in buffers)
        times.append(time.perf_counter() - began)
    return min(times), nbytes
