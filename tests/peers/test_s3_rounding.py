"""Rounding to and from a bucket, on a real server."""

import numpy as np
import pytest
import xarray as xr
import zarr

import chunkwright as cw


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_an_archive_in_a_bucket_is_rounded_updated_and_fetched(s3, tmp_path, dtype):
    values = np.random.default_rng(0).random((4, 500)).astype(dtype)
    data = xr.Dataset({"v": (("time", "x"), values)}, {"time": range(4)})
    cw.rechunk(data.isel(time=slice(2)), s3.url, max_error=2**-5, verify=True)
    assert cw.update(s3.url, data, verify=True).added == 2
    expected = np.round(values * 16) / 16
    stored = zarr.open_array(zarr.storage.ObjectStore(s3.client()), path="v", mode="r")
    assert np.array_equal(stored[:], expected) and stored.attrs["rounding_step"] == 1 / 16
    with pytest.warns(cw.errors.ChunkwrightWarning, match="errors add up"):
        cw.rechunk(s3.url, f"{s3.url}.nc", max_error=0.25, compression="auto", verify=True)
    cw.rechunk(f"{s3.url}.nc", tmp_path / "back.nc")
    assert np.array_equal(xr.load_dataset(tmp_path / "back.nc").v, np.round(expected * 2) / 2)
