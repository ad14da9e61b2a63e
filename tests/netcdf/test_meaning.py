"""A netCDF-4 file stays what it declares to be, and readable by netCDF4."""

import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from support.joins import without_history

import chunkwright as cw
from chunkwright.advice.inspection import inspect
from chunkwright.errors import ChunkwrightWarning


def series(path, year=2000, format="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=format) as f:
        f.createDimension("time", None)
        f.createDimension("x", 2)
        f.createVariable("time", "f8", ("time",))[:] = [0, 1, 2]
        f["time"].units = f"days since {year}-01-01"
        f.createVariable("x", "f4", ("x",))[:] = [5, 6]
        f.createVariable("v", "f4", ("time", "x"))[:] = np.arange(6).reshape(3, 2)
    return path


def unmarked(path, year=2000):
    with h5py.File(series(path, year), "r+") as f:
        for node in f, *f.values():
            for name in {"_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"} & {*node.attrs}:
                del node.attrs[name]
    return path


@pytest.mark.parametrize("suffix", [".nc", ".dat"])
@pytest.mark.filterwarnings("ignore:.*regular but for a gap")
def test_a_file_with_no_marker_opens_converts_and_joins_as_netcdf(tmp_path, suffix):
    paths = [unmarked(tmp_path / f"{year}{suffix}", year) for year in (2000, 2001)]
    parts = [xr.load_dataset(path, engine="netcdf4") for path in paths]
    xr.testing.assert_identical(xr.load_dataset(paths[0], engine="chunkwright"), parts[0])
    cw.rechunk(paths[0], tmp_path / "copy.nc", chunks={"time": 2}, verify=True)
    cw.rechunk(paths[0], tmp_path / "a.zarr", verify=True)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "a.zarr", engine="zarr"), parts[0])
    cw.rechunk(paths, tmp_path / "both.nc", concat="time")
    both = without_history(xr.load_dataset(tmp_path / "both.nc"))
    xr.testing.assert_identical(both, xr.concat(parts, "time"))


def test_dimensions_with_no_numbers_keep_their_identity_in_an_update(tmp_path):
    with cw.open(path := unmarked(tmp_path / "a.nc"), "r+") as f:
        del f["time"]
        f.create_array("w", np.ones((3, 2)), dims=("time", "x"))
    with netCDF4.Dataset(path) as f:
        assert list(f.dimensions) == ["time", "x"]
        assert f["v"].dimensions == f["w"].dimensions == ("time", "x")


@pytest.mark.parametrize("track_order", [False, True])
def test_plain_hdf5_with_scales_stays_hdf5(tmp_path, track_order):
    with h5py.File(tmp_path / "a.h5", "w", track_order=track_order) as f:
        f.create_dataset("x", data=[1.0, 2.0], track_order=track_order).make_scale("x")
        f.create_dataset("v", data=[3, 4], track_order=track_order).dims[0].attach_scale(f["x"])
    assert inspect(tmp_path / "a.h5").format == "hdf5"


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.attrs.update(a=2**40),
        lambda f: f["v"].attrs.update(a=["one", "two"]),
        lambda f: f.create_group("g"),
        lambda f: f.create_array("g/a", np.zeros(2), dims="x"),
        lambda f: f.create_array("a", np.zeros(2, "i8"), dims="x"),
        lambda f: f.create_array("a", np.zeros(2, "u1"), dims="x"),
        lambda f: f.create_array("a", np.array(["one", "two"]), dims="x"),
        lambda f: f.create_array("a", np.zeros(2), dims="n", maxshape=(None,)),
        lambda f: f.create_array("a", np.zeros((2, 3)), dims=("x", "time")),
    ],
)
def test_a_change_outside_the_classic_model_is_refused(tmp_path, change):
    path = series(tmp_path / "a.nc", format="NETCDF4_CLASSIC")
    before = xr.load_dataset(path)
    with cw.open(path, "r+") as f, pytest.raises(cw.Error, match="classic model"):
        change(f)
    xr.testing.assert_identical(xr.load_datatree(path), xr.DataTree(before))


def test_updates_and_copies_keep_the_classic_model(tmp_path):
    with cw.open(path := series(tmp_path / "a.nc", format="NETCDF4_CLASSIC"), "r+") as f:
        f.attrs.update(step=1, steps=[1, 2], title="text")
        f.create_array("w", np.ones((3, 2), "i2"), dims=("time", "x"))
    cw.rechunk(path, tmp_path / "b.nc", chunks={"time": 2}, compression="gzip")
    with netCDF4.Dataset(tmp_path / "b.nc") as f:
        assert (f.data_model, f.step.dtype, f.steps.dtype) == ("NETCDF4_CLASSIC", "i4", "i4")
        assert (f.step, f["w"][:].sum()) == (1, 6)


@pytest.mark.filterwarnings("ignore:.*regular but for a gap")
def test_joins_and_the_way_back_from_zarr_keep_the_classic_model(tmp_path):
    parts = [series(tmp_path / f"{year}.nc", year, "NETCDF4_CLASSIC") for year in (2000, 2001)]
    with netCDF4.Dataset(parts[0], "a") as f:
        f.title, f["v"].flags = "żółw", np.int16([1, 2])
    with pytest.warns(ChunkwrightWarning, match="attributes differ"):
        cw.rechunk(parts, tmp_path / "both.nc", concat="time", verify=True)
    cw.rechunk(tmp_path / "both.nc", tmp_path / "a.zarr")
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "back.nc", verify=True)
    for name in "both.nc", "back.nc":
        with netCDF4.Dataset(tmp_path / name) as f:
            assert (f.data_model, f.title, f["v"][:].sum()) == ("NETCDF4_CLASSIC", "żółw", 30)


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.create_array("wide", np.ones(2, "i8"), dims=("x",)),
        lambda f: f.create_group("g"),
        lambda f: f["v"].attrs.update(names=["a", "b"]),
    ],
)
def test_a_copy_that_outgrows_the_classic_model_says_so(tmp_path, change):
    cw.rechunk(series(tmp_path / "a.nc", format="NETCDF4_CLASSIC"), tmp_path / "a.zarr")
    with cw.open(tmp_path / "a.zarr", "r+") as f:
        change(f)
    with pytest.warns(ChunkwrightWarning, match="left netCDF's classic model"):
        cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc", verify=True)
    with netCDF4.Dataset(tmp_path / "b.nc") as f:
        assert f.data_model == "NETCDF4"


@pytest.mark.parametrize("codec", ["lz4", "lzf", "bitshuffle", "blosc:snappy"])
def test_a_filter_that_netcdf4_lacks_is_warned_of(tmp_path, codec):
    def warned():
        return pytest.warns(ChunkwrightWarning, match="stock netCDF4 cannot read")

    cw.rechunk(series(tmp_path / "a.nc"), tmp_path / "a.zarr")
    for source in "a.nc", "a.zarr":
        with warned():
            cw.rechunk(tmp_path / source, tmp_path / "b.nc", compression=codec, overwrite=True)
    with warned():
        cw.rechunk(tmp_path / "b.nc", tmp_path / "kept.nc")
    with cw.open(tmp_path / "c.nc", "w") as f, warned():
        f.create_array("a", np.ones(9), compression=codec)


def test_netcdf4_reads_the_filters_that_get_no_warning(tmp_path):
    with cw.open(tmp_path / "a.nc", "w") as f:
        for codec in "gzip", "zstd", "blosc", "blosc:zstd", "blosc:zlib", "blosc:blosclz":
            f.create_array(codec, np.ones(5000), compression=codec)
    read = "import netCDF4; f = netCDF4.Dataset('a.nc'); print(sum(f[v][-1] for v in f.variables))"
    assert subprocess.check_output([sys.executable, "-c", read], cwd=tmp_path) == b"6.0\n"
