"""Uncompressed values that are reached in parts are those that NumPy and h5py give."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import assert_same, chunkings, numbered, shapes, valid_keys

import chunkwright as cw
from chunkwright.engine import access, unfiltered
from chunkwright.errors import CorruptError
from chunkwright.formats.hdf5 import backing
from chunkwright.formats.hdf5 import chunks as hdf5_plain
from chunkwright.formats.hdf5.libhdf5 import hyperslabs
from chunkwright.formats.hdf5.libhdf5.direct_chunks import DirectChunks


def scale_down(patch, data):
    """Let arrays of a few hundred cells take every turn that large ones do."""
    call_nbytes = data.draw(st.sampled_from([0, 8, 16, 200]))
    patch.setattr(backing, "LEAST_NBYTES", 1)
    patch.setattr(backing, "_SLAB_NBYTES", 24)
    patch.setattr(hdf5_plain, "VIEW_CALL_NBYTES", call_nbytes)
    patch.setattr(hyperslabs, "VIEW_CALL_NBYTES", data.draw(st.sampled_from([0, 8, 200])))
    patch.setattr(unfiltered, "_CALL_NBYTES", call_nbytes)
    patch.setattr(unfiltered, "_MOST_RUNS", 3)
    patch.setattr(unfiltered, "_RUN_NBYTES", 64)
    patch.setattr(unfiltered, "LONG_RUN_NBYTES", 16)
    patch.setattr(unfiltered, "_UNIT_NBYTES", 16)
    patch.setattr(access, "_GATHER_NBYTES", data.draw(st.sampled_from([1, 100, 2**20])))


def partly_written(path, data):
    shape = data.draw(shapes(max_dims=3, max_side=14))
    values = numbered(shape, data.draw(st.sampled_from(["u1", ">i2", "f4", "c16", "i2,f8"])))
    chunks = data.draw(st.none() | chunkings(shape) | chunkings(shape))
    layout = {"libver": data.draw(st.sampled_from(["earliest", "latest"]))}
    with h5py.File(path, "w", userblock_size=data.draw(st.sampled_from([0, 512])), **layout) as f:
        fill = None if values.dtype.names else values.dtype.type(3)
        dataset = f.create_dataset("a", shape, values.dtype, chunks=chunks, fillvalue=fill)
        regions = list(dataset.iter_chunks()) if chunks else [...]
        some = st.lists(st.sampled_from(regions), unique_by=str)
        for region in data.draw(st.just(regions) | some):
            dataset[region] = values[region]
        return dataset[...]


@settings(max_examples=80)
@given(data=st.data())
def test_reads_and_writes_agree_with_numpy(tmp_path, data):
    model = partly_written(tmp_path / "a.h5", data)
    with pytest.MonkeyPatch.context() as patch:
        scale_down(patch, data)
        with cw.open(tmp_path / "a.h5", "r+") as file:
            for step in range(data.draw(st.integers(1, 6))):
                key = data.draw(valid_keys(model))
                if data.draw(st.booleans()):
                    new = np.roll(numbered(np.shape(model[key]), model.dtype), step + 1)
                    file["a"][key] = model[key] = new
                assert_same(file["a"][key], model[key])
                if data.draw(st.integers(0, 5)) == 0:
                    file.commit()
        with cw.open(tmp_path / "a.h5") as file:
            for key in data.draw(st.lists(valid_keys(model), min_size=1, max_size=5)):
                assert_same(file["a"][key], model[key])
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same(file["a"][...], model)


@pytest.fixture
def large(tmp_path):
    values = numbered((4, 600, 600), "f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(2, 600, 600))
    return tmp_path / "a.h5", values


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_small_read_takes_no_whole_chunk(large, mode, monkeypatch):
    path, values = large
    monkeypatch.setattr(DirectChunks, "read", lambda *_: pytest.fail("a whole chunk was read"))
    with cw.open(path, mode) as file:
        for key in [(1, 2, 3), (3, 5), np.s_[:, 7, 9], np.s_[:, ::200, 4], np.s_[2, [1, 599]]]:
            assert_same(file["a"][key], values[key])


def test_a_write_to_part_of_a_chunk_is_rolled_back(large):
    path, values = large
    before = path.read_bytes()
    with cw.open(path, "r+") as file:
        file["a"][1, 5] = -1
        assert (file["a"][1, 5] == -1).all()
        file.rollback()
        assert_same(file["a"][1, 5], values[1, 5])
    assert path.read_bytes() == before


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_chunk_that_is_too_short_is_refused(tmp_path, mode):
    with h5py.File(tmp_path / "a.h5", "w", libver="earliest") as file:
        dataset = file.create_dataset("a", (2, 600, 600), "f4", chunks=(1, 600, 600))
        dataset.id.write_direct_chunk((0, 0, 0), bytes(1000))
        dataset[1] = 7
    with cw.open(tmp_path / "a.h5", mode) as file:
        assert file["a"][1, 3, 3] == 7
        with pytest.raises(CorruptError, match=r"chunk \(0, 0, 0\)"):
            file["a"][0, 3]


@pytest.mark.parametrize("key", [np.s_[:, :, 1:3, 7], np.s_[1:, 2:, 2, 5:9], np.s_[..., 0, 0]])
def test_many_short_runs_land_in_their_places(tmp_path, key, monkeypatch):
    monkeypatch.setattr(unfiltered, "_MOST_RUNS", 4)
    values = numbered((5, 3, 40, 700), ">i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
    with cw.open(tmp_path / "a.h5") as file:
        assert_same(file["a"][key], values[key])
