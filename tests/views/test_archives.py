"""Folders as they were downloaded become the cubes that xarray makes of them."""

import numpy as np
import pytest
import xarray as xr
from support.corpus import corpus_file

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, DataError

pytestmark = [
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore:these attributes differ"),
]
CFTIME = xr.coders.CFDatetimeCoder(use_cftime=True)
MINIMAL = {"data_vars": "minimal", "coords": "minimal", "compat": "equals"}


def archive(name):
    return sorted(corpus_file(f"../archives/{name}").glob("*.nc"))


def load(path):
    return xr.load_dataset(path, decode_times=CFTIME)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"concat": "time"}])
def test_one_variable_to_a_file(tmp_path, options):
    paths = archive("one_variable_each")
    cw.rechunk(paths, tmp_path / "cube.zarr", **options)
    expected = xr.merge(map(load, paths), compat="equals", join="exact")
    xr.testing.assert_equal(load(tmp_path / "cube.zarr"), expected)


@pytest.mark.parametrize("overlap", [pytest.param("first", marks=pytest.mark.slow), "last"])
def test_a_repeated_month(tmp_path, overlap):
    paths = archive("repeated_month")
    with pytest.raises(DataError, match="overlaps at 2099-12-16"):
        cw.rechunk(paths, tmp_path / "cube.nc", concat="time")
    cw.rechunk(paths, tmp_path / "cube.nc", concat="time", overlap=overlap, verify=True)
    expected = xr.concat(map(load, paths), "time", **MINIMAL).drop_duplicates("time", keep=overlap)
    xr.testing.assert_equal(found := load(tmp_path / "cube.nc"), expected)
    assert "tracking_id" not in found.attrs
    assert found.time_bnds.encoding["chunksizes"] == found.time_bnds.shape


def test_an_ensemble_in_two_calendars(tmp_path):
    paths = archive("ensemble")
    with pytest.warns(ChunkwrightWarning, match="same dates in the calendars noleap, proleptic"):
        cw.rechunk(paths, tmp_path / "cube.zarr", stack="member", labels=r"300_(.+?)_.*_(r\d)i")
    expected = xr.concat(map(load, paths), "member", join="override")
    labels = np.array(["ACCESS1-0_r1", "BNU-ESM_r1", "CCSM4_r1", "CCSM4_r2"], object)
    xr.testing.assert_equal(load(tmp_path / "cube.zarr"), expected.assign_coords(member=labels))


@pytest.mark.slow
def test_a_counter_that_is_always_zero(tmp_path):
    paths = archive("constant_counter")
    cw.rechunk(paths, tmp_path / "cube.nc", concat="time_counter", overlap="keep")
    expected = xr.concat(map(load, paths), "time_counter", **MINIMAL)
    xr.testing.assert_equal(load(tmp_path / "cube.nc"), expected)
