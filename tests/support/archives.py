"""Daily data as xarray writes and reads it, for the tests of `update`."""

import warnings

import numpy as np
import xarray as xr

KINDS = {
    "netcdf": ("archive.nc", {"unlimited_dims": ["time"]}),
    "fixed netcdf": ("archive.nc", {}),
    "zarr2": ("archive.zarr", {"zarr_format": 2}),
    "zarr3": ("archive.zarr", {"zarr_format": 3}),
    "unconsolidated zarr2": ("archive.zarr", {"zarr_format": 2, "consolidated": False}),
    "unconsolidated zarr3": ("archive.zarr", {"zarr_format": 3, "consolidated": False}),
}


def days(numbers, *, shift=0.0):
    """Each value tells its day and its place."""
    numbers = np.array(numbers)
    values = (numbers[:, None, None] + np.arange(6).reshape(2, 3) / 8 + shift).astype("f4")
    return xr.Dataset(
        {"tas": (("time", "lat", "lon"), values, {"units": "K"}), "count": ("time", numbers)},
        {
            "time": np.datetime64("2020-01-01", "ns") + numbers * np.timedelta64(1, "D"),
            "lat": [10.0, 20.0],
            "lon": [0.0, 5.0, 10.0],
        },
    )


def save(dataset, place, **options):
    with warnings.catch_warnings(action="ignore"):
        write = dataset.to_netcdf if str(place).endswith(".nc") else dataset.to_zarr
        write(place, **options)
    return place


def archive_of(dataset, folder, kind, *, chunks=(4, 2, 2), **encoding):
    name, options = KINDS[kind]
    tas = {"chunksizes" if "netcdf" in kind else "chunks": chunks} | encoding.pop("tas", {})
    return save(dataset, folder / name, encoding={"tas": tas, **encoding}, **options)


def load(place, **options):
    engine = "netcdf4" if str(place).endswith(".nc") else "zarr"
    with warnings.catch_warnings(action="ignore"):
        return xr.load_dataset(place, engine=engine, **options)


def stored_bytes(path):
    files = [path, *path.rglob("*")]
    return {each: each.read_bytes() for each in files if each.is_file()}
