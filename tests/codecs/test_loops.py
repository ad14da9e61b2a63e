"""The loops in C agree with zlib and with h5py."""

import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.strategies import chunkings, shapes

from chunkwright.codecs import loops
from chunkwright.formats.hdf5.libhdf5 import chunk_index
from chunkwright.model.grid import Grid

pytestmark = pytest.mark.skipif(not loops.BUILT, reason="the install found no C compiler")


@given(data=st.data(), nbytes=st.integers(1, 300))
def test_streams_inflate_as_in_zlib_and_any_misfit_is_noticed(data, nbytes):
    chunks = data.draw(
        st.lists(st.binary(min_size=nbytes, max_size=nbytes), min_size=1, max_size=5)
    )
    payloads, room = [zlib.compress(chunk) for chunk in chunks], bytearray(nbytes * len(chunks) + 1)
    assert loops.inflate_all(payloads, memoryview(room)[:-1])
    assert room == b"".join(chunks) + b"\0"

    at = data.draw(st.integers(0, len(chunks) - 1))
    wrong_sum = payloads[at][:-1] + bytes([payloads[at][-1] ^ 1])
    for misfit in (zlib.compress(chunks[at] + b"x"), zlib.compress(chunks[at][1:]), wrong_sum, b""):
        assert not loops.inflate_all(
            [*payloads[:at], misfit, *payloads[at + 1 :]], memoryview(room)[:-1]
        )
        assert room[-1] == 0


@given(data=st.data(), libver=st.sampled_from(["earliest", "latest"]))
def test_an_index_is_listed_as_h5py_lists_it(tmp_path, data, libver):
    shape = data.draw(shapes())
    grid = Grid(shape, data.draw(chunkings(shape)))
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("a", shape, "u1", chunks=grid.chunks, compression="lzf")
        dataset[: data.draw(st.integers(0, shape[0]))] = 1
        file.flush()
        coords, entries = chunk_index.list_chunks(dataset.id, grid)
        expected = chunk_index._list_in_python(dataset.id, len(shape))
    np.testing.assert_array_equal(np.hstack([coords * grid.chunks, entries]), expected)
