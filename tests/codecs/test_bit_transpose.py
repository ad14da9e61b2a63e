"""Our bitshuffle encoder, against imagecodecs' transpose and HDF5's own filter."""

import io

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest

from chunkwright.codecs import loops
from chunkwright.codecs.bitshuffle import Bitshuffle
from chunkwright.model.pipeline import Sample


@pytest.mark.parametrize("block_items", [0, 8, 32, 256, 768, 4104, 2**15])
@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8])
def test_the_transpose_is_that_of_imagecodecs(itemsize, block_items):
    random = np.random.default_rng(itemsize + block_items)
    for count in (7, 32, 2**15, *random.integers(1, 40_000, 4)):
        data = random.bytes(count * itemsize)
        expected = imagecodecs.bitshuffle_encode(data, itemsize=itemsize, blocksize=block_items)
        assert Bitshuffle(itemsize, "none", block_items=block_items).encode(data) == expected


@pytest.mark.parametrize("inner", ["lz4", "zstd"])
def test_hdf5_decodes_a_chunk_of_several_spans(inner):
    random = np.random.default_rng(0)
    values = random.integers(0, 9, 2**20 + 4099, "u2")
    values[600_000:620_000] = random.integers(0, 2**16, 20_000)
    with h5py.File(io.BytesIO(), "w") as file:
        filters = hdf5plugin.Bitshuffle(cname=inner)
        array = file.create_dataset("x", values.shape, "u2", chunks=values.shape, **filters)
        array.id.write_direct_chunk((0,), Bitshuffle(2, inner, 1).encode(values.tobytes()))
        assert np.array_equal(array, values)


@pytest.mark.parametrize("acceleration", [1, 4])
def test_the_loop_in_c_makes_the_blocks_of_imagecodecs(monkeypatch, acceleration):
    random = np.random.default_rng(acceleration)
    chunks = [
        random.integers(0, 2 ** random.integers(1, 17), 4 * random.integers(9000), "u2").tobytes()
        for _ in range(12)
    ]
    chunks += [b"", b"ab", random.bytes(2**15)]
    codecs = [
        Bitshuffle(itemsize, block_items=items, acceleration=acceleration)
        for itemsize in (1, 2, 4, 8)
        for items in (0, 64, 2**14)
    ]
    assert loops.lz4_blocks(memoryview(chunks[-1]), 8, acceleration)
    payloads = [codec.encode(chunk) for codec in codecs for chunk in chunks]
    monkeypatch.setattr(loops, "BUILT", False)
    assert payloads == [codec.encode(chunk) for codec in codecs for chunk in chunks]


def test_lz4_is_accelerated_only_where_that_costs_little():
    random = np.random.default_rng(0)
    noisy = random.integers(0, 32, 2**16, "u2").tobytes()
    sparse = random.poisson(0.02, 2**16).astype("u2").tobytes()
    stock = Bitshuffle(2)
    assert [stock.tuned(Sample([each])).acceleration > 1 for each in (noisy, sparse)] == [
        True,
        False,
    ]
    assert stock.tuned(Sample([noisy])) == stock
