"""A copy stores no chunk that holds only its fill, wherever other readers see no difference."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import chunkwright as cw


def corner_of_data(fill, length=200):
    values = np.full((length, length), fill, "f4")
    values[0, :3] = 1, 2, 3
    return values


def stored_count(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "a", mode="r").nchunks_initialized
    with h5py.File(path) as file:
        return file["a"].id.get_num_chunks()


def read(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "a", mode="r")[...]
    with h5py.File(path) as file:
        return file["a"][...]


@pytest.mark.parametrize("target", ["b.h5", "b.zarr"])
@pytest.mark.parametrize(("length", "chunks"), [(200, None), (200, (30, 70)), (20, (3, 7))])
@pytest.mark.parametrize(
    ("fill", "filters"),
    [
        (0, {}),
        (np.nan, {"compression": "gzip", "compression_opts": 1}),
        (-999.5, {"compression": "gzip", "shuffle": True, "fletcher32": True}),
        (-999.5, {"compression": "gzip", "compression_opts": 0}),
    ],
)
def test_only_the_chunk_with_data_is_stored(tmp_path, target, length, chunks, fill, filters):
    source, target, values = tmp_path / "a.h5", tmp_path / target, corner_of_data(fill, length)
    with h5py.File(source, "w") as file:
        file.create_dataset("a", data=values, chunks=(length // 4,) * 2, fillvalue=fill, **filters)
    cw.rechunk(source, target, chunks=chunks or (50, 50), verify=True)
    assert stored_count(target) == 1
    assert read(target).tobytes() == values.tobytes()


@pytest.mark.parametrize("target", ["b.h5", "b.zarr"])
@pytest.mark.parametrize(("fill", "bits"), [(0.0, 0x8000_0000), (np.nan, 0x7FC0_0001)])
def test_a_value_that_only_compares_equal_to_the_fill_is_stored(tmp_path, target, fill, bits):
    values = np.full((200, 200), bits, "u4").view("f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(50, 50), fillvalue=fill)
    cw.rechunk(tmp_path / "a.h5", tmp_path / target, chunks=(100, 100))
    assert read(tmp_path / target).tobytes() == values.tobytes()


def test_a_shard_lists_only_its_chunks_with_data(tmp_path):
    values, target = corner_of_data(0), tmp_path / "b.zarr"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
    cw.rechunk(tmp_path / "a.h5", target, chunks=(10, 10), shards=(100, 100), compression=None)
    (shard,) = (each for each in (target / "a/c").rglob("*") if each.is_file())
    assert shard.stat().st_size == 10 * 10 * 4 + 100 * 16 + 4
    np.testing.assert_array_equal(read(target), values)


def test_every_chunk_is_stored_where_an_absent_one_has_no_sure_value(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("y", 200), file.createDimension("x", 200)
        file.createVariable("a", "f4", ("y", "x"), fill_value=False)[:] = corner_of_data(0)
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    config = {"write_empty_chunks": True}
    group.create_array("a", data=corner_of_data(0), fill_value=None, config=config)
    for suffix in ".nc", ".zarr":
        source, target = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
        cw.rechunk(source, target, chunks=(100, 100), zarr_format=2 if suffix == ".zarr" else None)
        assert stored_count(target) == 4


@pytest.mark.parametrize("chunks", [None, (100, 100)])
@pytest.mark.parametrize("name", ["both.h5", "both.zarr"])
def test_a_join_stores_no_chunk_of_fill(tmp_path, name, chunks):
    parts = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for part in parts:
        with h5py.File(part, "w") as file:
            file.create_dataset("a", data=corner_of_data(-9), chunks=(50, 50), fillvalue=-9)
    cw.rechunk(parts, tmp_path / name, concat=0, chunks=chunks, verify=True)
    assert stored_count(tmp_path / name) == 2
