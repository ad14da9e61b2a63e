"""Writes to arrays whose filters round."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning


@pytest.mark.parametrize("options", [{"scaleoffset": 1}, hdf5plugin.Zfp(accuracy=0.1)])
def test_whole_chunks_keep_the_bound_and_parts_warn_once(tmp_path, options):
    values = np.random.default_rng(0).normal(0, 5, (40, 20))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", values.shape, "f8", chunks=(16, 16), **options)
    with cw.open(tmp_path / "a.h5", "r+") as file:
        array = file["a"]
        array[:16], array[16:] = values[:16], values[16:]
        assert abs(array[...] - values).max() <= 0.1
        with pytest.warns(ChunkwrightWarning, match=r"'/a'.*whole chunks, of \(16, 16\)"):
            array[0] = values[0]
        array[1] = values[1]
