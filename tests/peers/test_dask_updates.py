"""Updates whose chunks are encoded on a real cluster."""

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from support.archives import KINDS, load, save

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize(("kind", "chunks"), [("netcdf", "chunksizes"), ("zarr3", "chunks")])
def test_workers_encode_the_new_steps_with_the_old_ones_beside_them(client, tmp_path, kind, chunks):
    values = np.random.default_rng(0).integers(0, 999, (20, 200, 200)).astype("f8")
    whole = xr.Dataset({"a": (("time", "y", "x"), values)}, {"time": np.arange(20)})
    name, options = KINDS[kind]
    encoding = {"a": {chunks: (4, 50, 50), "dtype": "f4"}}
    archive = save(whole.isel(time=slice(6)), tmp_path / name, encoding=encoding, **options)
    for start in 6, 13:
        save(whole.isel(time=slice(start, start + 7)), tmp_path / f"new{start}.nc")
    with get_task_stream(client) as stream:
        cw.update(archive, tmp_path / "new*.nc", executor=client, verify=True)
    assert any("move_block" in str(task["key"]) for task in stream.data)
    xr.testing.assert_equal(load(archive), whole)
