"""xarray objects that are computed on a real cluster, or written to a bucket."""

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with LocalCluster(n_workers=1, **options) as cluster:
        yield cluster


@pytest.mark.parametrize("default", [False, True])
def test_the_cluster_runs_each_task_once(cluster, tmp_path, default):
    array = xr.DataArray(np.random.default_rng(0).random((6, 4)), dims=("time", "x"), name="a")
    with Client(cluster, set_as_default=default) as client:
        lazy = array.chunk(time=2).persist() if default else array.chunk(time=2)
        anomaly, executor = lazy - lazy.mean("time"), None if default else client
        with get_task_stream(client) as stream:
            cw.rechunk(anomaly, tmp_path / "a.nc", chunks=(6, 1), executor=executor, verify=True)
    keys = [task["key"] for task in stream.data]
    assert len(keys) == len(set(keys)) > 3
    xr.testing.assert_allclose(xr.load_dataarray(tmp_path / "a.nc"), array - array.mean("time"))


@pytest.mark.parametrize("name", ["a.zarr", "a.nc"])
def test_a_lazy_array_goes_to_a_bucket(cloud, name):
    array = xr.DataArray(np.arange(24.0).reshape(6, 4), dims=("time", "x"), name="a")
    url, options = f"{cloud.url}/{name}", {"storage_options": cloud.options}
    cw.rechunk(array.chunk(time=2), url, chunks=(6, 1), **options)
    xr.testing.assert_identical(xr.load_dataarray(url, engine="chunkwright", **options), array)
