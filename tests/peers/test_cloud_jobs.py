"""Selections, batches and updates whose sources or targets lie in a bucket, read by xarray."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.command import run

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DATA = xr.Dataset(
    {name: (("time", "x"), np.arange(48.0).reshape(6, 8) + n) for n, name in enumerate("ab")},
    {"time": np.arange(6.0), "x": np.arange(8.0) * 10},
)


def put(place, name, data, folder):
    data.to_netcdf(folder / "sent.nc")
    place.client().put(name, folder / "sent.nc")


def stock(place, name):
    if name.endswith(".nc"):
        file = netCDF4.Dataset("fetched", memory=bytes(place.client().get(name).bytes()))
        return xr.load_dataset(xr.backends.NetCDF4DataStore(file))
    return xr.open_zarr(zarr.storage.ObjectStore(place.client(name), read_only=True)).load()


def flags(place):
    return [f"--storage-option={name}={value}" for name, value in place.options.items()]


@pytest.fixture
def days(az, tmp_path):
    """Azure has no login in the environment, so a job that drops its options fails."""
    for name, steps in ("in/día 1.nc", slice(3)), ("in/later/2.nc", slice(3, None)):
        put(az, name, DATA.isel(time=steps), tmp_path)
    return az


@pytest.mark.parametrize("name", ["cut.nc", "cut.zarr"])
def test_a_selection_from_a_pattern(days, name):
    places = f"{days.url}/in/**/*.nc", f"{days.url}/{name}"
    cut = "--concat=time", "--sel=x=20..50", "--sel=time=1..4", "--vars=a"
    run("rechunk", *places, *cut, "--verify", *flags(days))
    xr.testing.assert_equal(stock(days, name), DATA[["a"]].sel(x=slice(20, 50), time=slice(1, 4)))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_batch_that_is_resumed_copies_only_what_is_new(days, tmp_path, suffix):
    command = "rechunk", f"{days.url}/in/**/*.nc", f"--into={days.url}/out", f"--suffix={suffix}"
    run(*command, "--chunks=time=3,x=2", *flags(days))
    before = [entry for page in days.client("out").list() for entry in page]
    put(days, "in/3.nc", DATA, tmp_path)
    run(*command, "--chunks=time=3,x=2", "--resume", *flags(days))
    after = [entry for page in days.client("out").list() for entry in page]
    assert all(entry in after for entry in before)
    for name, steps in ("día 1", slice(3)), ("later/2", slice(3, None)), ("3", slice(None)):
        xr.testing.assert_equal(stock(days, f"out/{name}{suffix}"), DATA.isel(time=steps))


def test_a_batch_rechunks_objects_where_they_lie(days):
    command = "rechunk", f"{days.url}/in/**/*.nc", f"--into={days.url}/in", "--overwrite"
    run(*command, "--chunks=time=3,x=2", *flags(days))
    found = stock(days, "in/later/2.nc")
    assert found["a"].encoding["chunksizes"] == (3, 2)
    xr.testing.assert_equal(found, DATA.isel(time=slice(3, None)))


@pytest.mark.parametrize("remote", [False, True])
def test_an_update_from_a_pattern_with_a_selection(days, tmp_path, remote):
    archive = f"{days.url}/all.zarr" if remote else tmp_path / "all.nc"
    options = "--sel=x=20..50", "--verify", *flags(days)
    run("rechunk", f"{days.url}/in/día 1.nc", archive, "--append=time", *options)
    run("update", archive, f"{days.url}/in/**/*.nc", *options)
    found = stock(days, "all.zarr") if remote else xr.load_dataset(archive)
    xr.testing.assert_equal(found, DATA.sel(x=slice(20, 50)))
    assert days.options["account_key"] not in str(found.attrs)


def test_an_update_of_a_remote_file_is_refused(days):
    keys, places = days.listing(), (f"{days.url}/in/día 1.nc", f"{days.url}/in/later/2.nc")
    with pytest.raises(cw.errors.ReadOnlyError, match="local copy"):
        cw.update(*places, storage_options=days.options)
    assert days.listing() == keys
