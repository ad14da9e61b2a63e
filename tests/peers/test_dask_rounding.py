"""Rounding on a real cluster."""

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from support.archives import load

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1GB"}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize(
    ("sources", "name"), [("0.nc", "cube.nc"), ("0.nc", "cube.zarr"), ("[08].nc", "cube.zarr")]
)
def test_workers_round_and_report_the_error(client, tmp_path, sources, name):
    values = np.random.default_rng(0).random((24, 200, 200), "f4")
    whole = xr.Dataset({"a": (("time", "y", "x"), values)}, {"time": np.arange(24)})
    for start in 0, 8, 16:
        layout = {"encoding": {"a": {"zlib": True}}, "unlimited_dims": ["time"]}
        whole.isel(time=slice(start, start + 8)).to_netcdf(tmp_path / f"{start}.nc", **layout)
    expected, steps = np.round(values * 64) / 64, 8 if sources == "0.nc" else 16
    options = {"chunks": {"time": 4}, "concat": "time" if steps > 8 else None}
    with get_task_stream(client) as stream:
        report = cw.rechunk(
            tmp_path / sources, tmp_path / name, max_error=0.01, executor=client, **options
        )
    assert any("move_block" in str(task["key"]) for task in stream.data)
    (array,) = (each for each in report.arrays if each.rounding)
    assert array.max_error == np.abs(expected - values)[:steps].max()
    cw.update(tmp_path / name, [tmp_path / "8.nc", tmp_path / "16.nc"], executor=client)
    assert np.array_equal(load(tmp_path / name).a, expected)
