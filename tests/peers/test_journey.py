"""A folder in a bucket is selected, rounded and joined on Dask, updated, and trained from."""

import pickle

import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster, get_task_stream
from support.command import run

import chunkwright as cw
from chunkwright.integrations.torch import ChunkSampler

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

DIMS = ("time", "lat", "lon")
REGION = "--sel=lat=-60..60,lon=-60..120"
LIMIT = "--max-error=0.01"


def weather():
    """Each day's field is nine tenths of the last one's, and some noise."""
    fields = np.random.default_rng(0).normal(0, 1, (2, 36, 91, 360)).astype("f4")
    for day in range(1, 36):
        fields[:, day] += 0.9 * fields[:, day - 1]
    coords = {
        "time": xr.date_range("2021-01-01", periods=36),
        "lat": ("lat", np.arange(90.0, -91, -2), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(360.0), {"units": "degrees_east"}),
    }
    return xr.Dataset({"u": (DIMS, fields[0]), "v": (DIMS, fields[1])}, coords)


def test_from_a_remote_folder_to_a_trained_model(s3, tmp_path):
    whole = weather()
    periods = {"era/early": slice(15), "era/late": slice(15, 30), "new/days": slice(29, None)}
    for key, days in periods.items():
        for name in whole:
            maps = {name: {"zlib": True, "complevel": 1, "chunksizes": (1, 91, 360)}}
            whole[[name]].isel(time=days).to_netcdf(tmp_path / "one.nc", encoding=maps)
            s3.client().put(f"{key}/{name}.nc", tmp_path / "one.nc")
    era, new, cube = (f"{s3.url}/{name}" for name in ("era", "new", "cube.zarr"))

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        on_dask = f"--scheduler={cluster.scheduler_address}"
        reads = "--read=time=2,lat=16,lon=16", "--append=time=1"
        with get_task_stream(client) as stream:
            run("rechunk", era, cube, "--concat=time", REGION, LIMIT, *reads, on_dask)
        assert any("move_block" in str(task["key"]) for task in stream.data)
        updated = run("update", cube, new, REGION, on_dask)
        assert "6 steps added, 0 replaced, 1 skipped" in updated.stdout
    run("verify", era, new, cube, "--concat=time", "--overlap=first", REGION, LIMIT)

    expected = whole.assign_coords(lon=(whole.lon + 180) % 360 - 180).sortby("lon")
    expected = (expected.sel(lat=slice(60, -60), lon=slice(-60, 120)) * 64).round() / 64
    store = zarr.storage.ObjectStore(s3.client("cube.zarr"), read_only=True)
    xr.testing.assert_equal(xr.open_zarr(store, chunks=None), expected)

    with cw.Windows(cube, {"time": 2, "lat": 16, "lon": 16}, stride={"time": 1}) as windows:
        order = list(ChunkSampler(windows, seed=0, batch_size=32))
        assert sorted(order) == list(range(35 * 3 * 11))
        with pickle.loads(pickle.dumps(windows)) as in_worker:
            batch = in_worker[order]
        assert np.array_equal(batch["v"][0], expected.v.isel(windows.where(order[0])))
    today, tomorrow = batch["u"][:, 0].ravel(), batch["u"][:, 1].ravel()
    assert np.polyfit(today, tomorrow, 1)[0] == pytest.approx(0.9, abs=0.01)
