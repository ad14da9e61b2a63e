"""Frames that are encoded while the next ones are appended."""

import zlib

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
from support.logs import stock

import chunkwright as cw


@pytest.mark.parametrize(
    "chunks",
    [1, *(pytest.param(each, marks=pytest.mark.slow) for each in (None, 2, (1, 200, 300)))],
)
def test_overlapping_stores_what_one_thread_does(path, chunks):
    random = np.random.default_rng(0)
    images = random.integers(0, 8, (7, 520, 1030), "u2")
    images[:, 100:120] = random.integers(0, 2**16, (20, 1030))  # These blocks do not shrink.
    compression = "bitshuffle" if path.suffix == ".h5" else "blosc"
    options = {"compression": compression, "chunks": chunks, "memory": "1MB", "durable": False}
    for threads in (1, 3):
        with cw.Log(path, "w", threads=threads, commit_seconds=None, **options) as log:
            reused = np.empty_like(images[0])
            for number in (0, 1, 2, 6, 6, 6, 3, 4, 5, 6):
                if number == 3:
                    log.truncate(3)
                reused[...] = images[number]
                log.append({"image": reused})
                shown = log.file["log/image"]
                assert not len(shown) or shown[-1].any()
        assert np.array_equal(stock(path)[1]["image"], images)
    if chunks == 1 and path.suffix == ".h5":
        with h5py.File(path) as file:
            assert file["log/image"].id.get_storage_size() < images.nbytes / 3


@pytest.mark.parametrize("dtypes", [None, {"image": "u2"}])
def test_a_compressed_frame_may_follow_none(tmp_path, dtypes):
    image = np.arange(12, dtype="u2").reshape(3, 4)
    packed = zlib.compress(image)
    with cw.Log(path := tmp_path / "a.h5", dtypes=dtypes, durable=False) as log:
        log.append({"n": 0, "image": None})
        log.file["log/image"].attrs["units"] = "counts"
        with pytest.raises(cw.Error, match="'image'"):
            log.append({"n": 9, "image": cw.CompressedFrame(packed, (5, 5), "u2", "gzip")})
        log.append({"n": 1, "image": None})
        log.append({"n": 2, "image": cw.CompressedFrame(packed, (3, 4), "u2", "gzip")})
    with h5py.File(path) as file:
        assert file["log/n"][:].tolist() == [0, 1, 2]
        assert file["log/_none/image"][:].tolist() == [True, True, False]
        assert file["log/image"].attrs["units"] == "counts"
        assert file["log/image"].id.read_direct_chunk((2, 0, 0)) == (0, packed)
        assert np.array_equal(file["log/image"][2], image)
