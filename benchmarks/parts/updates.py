"""What it costs to add a day to an archive, and whether that grows with the archive."""

import os
import shutil
import warnings
from functools import partial

import netCDF4
import numpy as np

import chunkwright as cw
from benchmarks.fields import field, holds, maps, write_netcdf
from benchmarks.harness import OURS, Race, cached, mean_time, row

_DAYS = 10
_SHORT = "ours, on a tenth of the length"


@row(["netCDF-4", "Zarr"])
def add_day(kind):
    """Add one map of winds to 200 MB of them in {}, and commit."""
    import xarray as xr

    warnings.filterwarnings("ignore", "Consolidated metadata")
    values, suffix = field("winds"), ".zarr" if kind == "Zarr" else ".nc"
    long = len(values) - _DAYS
    short = long // 10

    def archive(length):
        write = partial(write_netcdf, values=values[:length], unlimited=True)
        file = cached(f"archive-{length}.nc", write)

        def convert(path):
            layout = {"a": {"chunks": maps(values)}, "time": {"chunks": (512,)}}
            xr.load_dataset(file).drop_encoding().to_zarr(path, encoding=layout)

        return cached(f"archive-{length}.zarr", convert) if kind == "Zarr" else file

    def days(length):
        return [
            cached(f"day-{at}.nc", partial(write_netcdf, values=values[at : at + 1], start=at))
            for at in range(length, length + _DAYS)
        ]

    def by_xarray(path, day):
        xr.load_dataset(day).to_zarr(path, append_dim="time")

    def by_netcdf4(path, day):
        with netCDF4.Dataset(path, "a") as old, netCDF4.Dataset(day) as new:
            end = len(old.dimensions["time"])
            old["a"][end], old["time"][end] = new["a"][0], new["time"][0]

    def adding(add, length):
        original, files = archive(length), days(length)

        def run(path):
            (shutil.copytree if kind == "Zarr" else shutil.copyfile)(original, path)
            os.sync()
            return mean_time(partial(add, path), files)

        return run

    def check(path):
        with xr.open_dataset(path) as found:
            length = found.sizes["time"]
            assert length - _DAYS in (short, long)
            assert np.array_equal(found.time, np.arange(length))
        holds(values[:length], maps(values))(path)

    peer = ("xarray", by_xarray) if kind == "Zarr" else ("netCDF4", by_netcdf4)
    return Race(
        {
            OURS: adding(cw.update, long),
            f"{peer[0]}, with no checks and no sync": adding(peer[1], long),
            _SHORT: adding(cw.update, short),
        },
        check,
        f"archive{suffix}",
        compare_sizes=False,
        note=lambda seconds: (
            f"At ten times the length it takes {seconds[OURS] / seconds[_SHORT]:.2f} times as long"
        ),
    )
