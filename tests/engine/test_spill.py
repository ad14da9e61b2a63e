"""What goes into a scratch file by one grid comes out by another, compressed on the way or not."""

import os
import sys
from contextlib import closing

import numpy as np
import pytest

from chunkwright.engine import spill
from chunkwright.engine.spill import Spill
from chunkwright.engine.workers import Workers
from chunkwright.model.grid import Grid
from chunkwright.storage.scratch import ScratchFile


def put_all(values, file, incoming, outgoing):
    both = Spill(file, Grid(values.shape, incoming), Grid(values.shape, outgoing))
    for box in both.incoming.pieces():
        both.put(box, box.of(values), Workers(2))
    return both


def get_all(both, dtype):
    values = np.empty(both.outgoing.shape, dtype)
    for box in both.outgoing.pieces():
        both.get(box, box.of(values), Workers(2))
    return values


def taken_nbytes(file):
    return os.fstat(file.fileno()).st_blocks * 512


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "c16", "S3", "V300"])
def test_any_mixture_of_noise_and_repeats_comes_back(tmp_path, monkeypatch, dtype):
    for name, nbytes in {"_RUN": 3000, "_PROBED": 256, "_LEAST_PACKED": 600}.items():
        monkeypatch.setattr(spill, f"{name}_NBYTES", nbytes)
    rng, itemsize = np.random.default_rng(0), np.dtype(dtype).itemsize
    for _ in range(6):
        shape = (*rng.integers(2, 7, 2).tolist(), 1 + 2000 // itemsize)
        raw = rng.integers(256, size=(*shape[:2], shape[2] * itemsize), dtype="u1")
        raw[rng.random(shape[:2]) < 0.6] = 7
        grids = (tuple(rng.integers(np.array(shape) // 2, shape).tolist()) for _ in range(2))
        with closing(ScratchFile.create(str(tmp_path), 0)) as file:
            both = put_all(raw.view(dtype), file, *grids)
            assert get_all(both, dtype).tobytes() == raw.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="holes are punched only on Linux")
@pytest.mark.parametrize(("top", "share"), [(2**32, 1), (1, 0.1)])
def test_the_file_takes_only_the_space_that_it_still_needs(tmp_path, top, share):
    values = np.random.default_rng(0).integers(top, size=(4, 2**18), dtype="u4")
    with closing(ScratchFile.create(str(tmp_path), 0)) as file:
        both = put_all(values, file, (2, 2**18), (4, 2**17))
        assert 0 < taken_nbytes(file) <= 1.05 * share * values.nbytes
        assert np.array_equal(get_all(both, "u4"), values)
        assert taken_nbytes(file) < 0.02 * values.nbytes


def test_a_file_that_a_cluster_shares_can_be_read_again(tmp_path):
    values = np.arange(2**18, dtype="u4").reshape(4, -1) // 5000
    (tmp_path / "scratch").touch()
    with closing(ScratchFile.shared(str(tmp_path / "scratch"))) as file:
        both = put_all(values, file, (2, 2**16), (4, 2**15))
        assert all(np.array_equal(get_all(both, "u4"), values) for _ in range(2))
