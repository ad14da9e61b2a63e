"""What people who come from NumPy, h5py, netCDF4 and zarr-python type without thinking."""

import operator
import os
import re
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import chunkwright as cw
from chunkwright import errors


def test_assigning_to_a_name_creates_an_array(place):
    with place.create() as f:
        f["g/x"] = (1, 2, 3)
        with pytest.raises(errors.ExistsError):
            f["g/x"] = [4]
    assert_array_equal(place.stock("g/x"), [1, 2, 3])


def test_a_comparison_with_values_is_a_mask(place):
    with place.create() as f:
        a = f.create_array("a", data=[0, 7, 0, 8])
        a[a != 0] = 1
        a[a == np.zeros(4)] = 2
    assert_array_equal(place.stock("a"), [2, 1, 2, 1])


def test_handles_on_one_object_are_equal(place):
    with place.create() as f:
        a, b = (f.create_array(name, data=[1]) for name in ("g/a", "g/b"))
        assert a == f["g"]["a"] != b
        assert f == f["/"] != f["g"]
        assert len({a, b, f["g/a"], f["g"], f["g"]}) == 3


def test_a_shape_in_the_place_of_data_is_pointed_out(place):
    with place.create() as f, pytest.warns(errors.ChunkwrightWarning, match=r"shape=\(3, 4\)"):
        f.create_array("a", (3, 4), dtype="f4")


def test_chunks_as_zarr_and_dask_spell_them(place):
    with place.create() as f:
        assert f.create_array("a", shape=(3, 4), chunks=(None, 2)).chunks == (3, 2)
        planned = f.create_array("b", shape=(3, 4)).chunks
        assert f.create_array("c", shape=(3, 4), chunks="auto").chunks == planned


def test_fields_are_read_and_written_by_name(place):
    records = np.zeros(3, [("a", "i4"), ("b", "f8"), ("c", "u1")])
    with place.create() as f:
        array = f.create_array("r", data=records)
        array["b"] = records["b"] = [1, 2, 3]
        with pytest.raises(errors.DataError):
            array["a"] = [1, 2]
        assert array[["b", "c"]].tolist() == records[["b", "c"]].tolist()


def test_text_from_a_list_may_later_be_longer(place):
    with place.create() as f:
        f.create_array("t", data=["a", "b"])[0] = "longer"
    assert place.stock("t")[0] in ("longer", b"longer")


@pytest.mark.parametrize("data", [iter([1]), {"a": 1}, [None], {1, 2}])
def test_what_is_no_array_is_not_stored_as_its_repr(place, data):
    with place.create() as f:
        with pytest.raises(cw.Error):
            f.create_array("a", data=data)
        assert not list(f)


@pytest.mark.parametrize("suffix", [".h5", ".nc"])
@pytest.mark.parametrize("bad", [5, None, "a\0b"])
def test_what_is_no_text_is_refused_before_any_write(tmp_path, suffix, bad):
    with cw.open(tmp_path / f"f{suffix}", "w", durable=False) as f:
        text = f.create_array("t", data=["a", "b"], chunks=1)
        with pytest.raises(errors.DataError):
            text[[0, 1]] = ["changed", bad]
    with h5py.File(tmp_path / f"f{suffix}") as stock:
        assert stock["t"][...].tolist() == [b"a", b"b"]


def test_an_array_that_was_rolled_back_can_be_printed(place):
    with place.create() as f:
        a = f.create_array("a", data=[1])
        f.rollback()
        assert "gone" in repr(a)


def test_masked_cells_stay_missing_in_netcdf(tmp_path):
    import netCDF4

    values = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])
    with cw.open(tmp_path / "f.nc", "w", durable=False) as f:
        f.create_array("default", data=values)
        f.create_array("declared", data=values, attrs={"_FillValue": -9.0})
    with netCDF4.Dataset(tmp_path / "f.nc") as stock:
        assert stock["default"][:].tolist() == stock["declared"][:].tolist() == [1, None, 3]


def test_a_packed_netcdf4_variable_is_not_cut_to_whole_numbers(tmp_path):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "packed.nc", "w") as stock:
        stock.createDimension("x", 2)
        packed = stock.createVariable("v", "i2", ("x",))
        packed.scale_factor = 0.25
        packed[:] = [0.25, 1.5]
        with cw.open(tmp_path / "f.h5", "w", durable=False) as f:
            assert f.create_array("v", data=packed)[...].tolist() == [0.25, 1.5]


def test_appends_catch_up_with_a_longer_neighbour(tmp_path):
    import netCDF4

    with cw.open(tmp_path / "f.nc", "w", durable=False) as f:
        time = f.create_array("time", shape=(0,), dtype="i4", dims="time")
        v = f.create_array("v", shape=(0, 2), dtype="i4", dims=("time", "x"))
        time.append([10, 11, 12])
        v.append([0, 0])
        with pytest.raises(errors.DataError):
            v.append(cw.sources.stream([1], (1, 2), "i4"))
        v.append([[1, 1], [2, 2]])
    with netCDF4.Dataset(tmp_path / "f.nc") as stock:
        assert stock["v"][:].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_records_of_several_variables_encode_each_chunk_once(tmp_path, monkeypatch):
    from chunkwright.formats.hdf5.chunks import Hdf5Chunks
    from chunkwright.formats.hdf5.regions import Hdf5Regions

    writes = []
    for owner, name in ((Hdf5Chunks, "store"), (Hdf5Regions, "write")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real: (writes.append(a), real(*a))[1])
    with cw.open(tmp_path / "f.nc", "w", durable=False) as f:
        arrays = [f.create_array(name, shape=(0,), dims="t", chunks=20) for name in "tuv"]
        for step in range(20):
            for array in arrays:
                array.append(step)
    assert len(writes) == 3
    with h5py.File(tmp_path / "f.nc") as stock:
        assert all(stock[name][...].tolist() == [*range(20)] for name in "tuv")


def test_a_virtual_array_shows_held_writes_to_its_source(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as stock:
        stock.create_dataset("source", data=np.zeros(8), chunks=(4,), compression="gzip")
        layout = h5py.VirtualLayout((8,), "f8")
        layout[:] = h5py.VirtualSource(".", "source", (8,))
        stock.create_virtual_dataset("view", layout)
    with cw.open(tmp_path / "f.h5", "r+", durable=False) as f:
        for value in (1, 2):
            f["source"][1] = value
            assert f["view"][1] == value


def test_an_array_without_chunks_comes_in_slabs(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as stock:
        stock["a"] = values = np.arange(3 * 2**19).reshape(-1, 512)
    with cw.open(tmp_path / "f.h5") as f:
        blocks = list(f["a"].iter_blocks())
    assert len(blocks) > 1
    assert_array_equal(np.concatenate([block for _, block in blocks]), values)


@pytest.mark.parametrize("name", ["empty.h5", "empty.nc"])
def test_mode_a_takes_over_an_empty_temporary_file(tmp_path, name):
    (tmp_path / name).touch()
    with cw.open(tmp_path / name, "a", durable=False) as f:
        f["a"] = [1]
    with h5py.File(tmp_path / name) as stock:
        assert stock["a"][0] == 1


def test_mode_a_takes_over_an_empty_temporary_folder(tmp_path):
    import zarr

    (tmp_path / "empty.zarr").mkdir()
    with cw.open(tmp_path / "empty.zarr", "a", durable=False) as f:
        f["a"] = [1]
    assert zarr.open_group(tmp_path / "empty.zarr")["a"][0] == 1


@pytest.mark.parametrize("dims", [None, ("new", "kept"), ("v", "kept")])
def test_a_failed_netcdf_variable_leaves_no_dimension(tmp_path, dims):
    import netCDF4

    with cw.open(tmp_path / "f.nc", "w", durable=False) as f:
        f.create_array("other", data=[1, 2], dims="kept")
        with pytest.raises(errors.DataError, match="too short"):
            f.create_array("v", data=cw.sources.stream([1], (3, 2), "f4"), dims=dims)
        f.create_array("later", data=[1, 2, 3, 4], dims="new")
    with netCDF4.Dataset(tmp_path / "f.nc") as stock:
        assert {name: len(dim) for name, dim in stock.dimensions.items()} == {"kept": 2, "new": 4}
        assert stock["later"][:].tolist() == [1, 2, 3, 4]


def test_a_stream_may_be_a_named_pipe(tmp_path):
    values = np.arange(2**20)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(values.tobytes(),), daemon=True).start()
    with cw.open(tmp_path / "f.h5", "w", durable=False) as f:
        a = f.create_array("a", data=cw.sources.stream(pipe, values.shape, values.dtype))
        assert_array_equal(a[...], values)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("order", "CF")
def test_a_memory_map_does_not_stay_resident(tmp_path, order):
    values = np.arange(2**20).reshape(1024, 1024).copy(order)
    np.save(tmp_path / "values.npy", values)
    mapped = np.load(tmp_path / "values.npy", mmap_mode="r")
    with cw.open(tmp_path / "f.h5", "w", durable=False) as f:
        assert_array_equal(f.create_array("a", data=mapped)[...], values)
    maps = Path("/proc/self/smaps").read_text()
    assert re.search(r"Rss: +(\d+)", maps.partition(f"{tmp_path}/values.npy")[2])[1] == "0"


def test_changes_to_a_private_memory_map_are_kept(tmp_path):
    np.save(tmp_path / "values.npy", np.zeros(2**20))
    mapped = np.load(tmp_path / "values.npy", mmap_mode="c")
    mapped[:] = 1
    with cw.open(tmp_path / "f.h5", "w", durable=False) as f:
        assert f.create_array("a", data=mapped, dtype="f4")[...].all() and mapped.all()


def test_attributes_follow_changes_commits_and_rollbacks(place):
    with place.create() as f:
        f.attrs["names"] = ["a", "b"]
        f.commit()
        with cw.open(place.path) as reader:
            f.attrs["names"][0] = reader.attrs["names"][0] = "only a copy"
            assert list(f.attrs["names"]) == list(reader.attrs["names"]) == ["a", "b"]
            del f.attrs["names"]
            assert not f.attrs
            f.rollback()
            assert list(f.attrs) == ["names"]
            f.attrs["step"] = 1
            assert (f.attrs["step"], reader.attrs.get("step")) == (1, None)
            f.commit()
            assert reader.attrs["step"] == 1


def test_comparisons_and_membership_are_numpys(tmp_path):
    values = np.arange(12.0).reshape(3, 4)
    with cw.open(tmp_path / "a.h5", "w") as file:
        array = file.create_array("a", values, chunks=(2, 2))
        for compare in (operator.lt, operator.le, operator.gt, operator.ge):
            assert (compare(array, 5) == compare(values, 5)).all()
        assert 3 in array
        assert 3.5 not in array
        array[array > 5] = 0
        assert (array[...] == np.where(values > 5, 0, values)).all()


def test_a_group_is_not_taken_for_its_names(tmp_path):
    with cw.open(tmp_path / "a.h5", "w") as file:
        text = file.create_array("g/a", ["x"])
        for store in (file.create_array, file.__setitem__):
            with pytest.raises(TypeError, match="names, not values"):
                store("copy", file["g"])
        with pytest.raises(TypeError, match="names, not values"):
            text[...] = file["g"]
        assert list(file) == ["g"]
        file.commit()
        cw.rechunk(file, tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as copy:
        assert copy["g/a"].asstr()[...].tolist() == ["x"]


@pytest.mark.parametrize("base", ["f4", ">i2"])
def test_an_array_type_takes_a_fill(tmp_path, base):
    with cw.open(tmp_path / "a.h5", "w") as file:
        array = file.create_array("a", shape=2, dtype=(base, (3,)), chunks=1, fill_value=[1, 2, 3])
        array[0] = 7
        assert array[...].tolist() == [[7, 7, 7], [1, 2, 3]]
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["a"][...].tolist() == [[7, 7, 7], [1, 2, 3]]
