"""The peak memory of an update."""

import numpy as np
import pytest
import xarray as xr
from support.archives import load, save
from support.command import COMMAND
from support.memory import peak_nbytes

pytestmark = pytest.mark.slow


def test_more_new_data_than_fits_is_converted_and_compared_within_the_memory(tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (80, 500, 500), "i2").astype("f8")
    whole = xr.Dataset({"a": (("time", "y", "x"), values)}, {"time": np.arange(80)})
    series = {"chunks": (100, 50, 50), "dtype": "f4", "compressors": None}
    archive = save(whole.isel(time=slice(10)), tmp_path / "a.zarr", encoding={"a": series})
    maps = {"chunksizes": (1, 500, 500)}
    source = save(whole, tmp_path / "new.nc", encoding={"a": maps})
    words = ["update", archive, source, "--memory", "150MB", "--verify"]
    assert peak_nbytes(*COMMAND, *words) <= 150e6 < values.nbytes
    xr.testing.assert_equal(load(archive), whole)
