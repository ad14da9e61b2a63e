"""Three fields of real values, from NOAA's data in Debian's package ferret-datasets.

The originals are small, so copies are stacked along time. Each copy is shifted in space, so that
neighbouring values stay real and no chunk holds a repeat.
"""

import os
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import zarr

from benchmarks.harness import cached, shrunk

FOLDER = Path(os.environ.get("FERRET_DATA", "/usr/share/ferret-vis/data"))
FIELDS = ("winds", "packed", "ocean")
DIMS = ("time", "lat", "lon")
TINY = (20, 10, 10)


def field(name):
    """The values of a field: about 200 MB, by time, lat and lon."""
    return np.load(cached(f"{name}.npy", lambda path: np.save(path, lengthened(name, 200e6))))


def lengthened(name, nbytes):
    maps = _original(name)
    count = max(shrunk(nbytes) // maps.nbytes, 1)
    shifts = np.random.default_rng(0).integers(maps.shape[1:], size=(count, 2))
    return np.concatenate([np.roll(maps, tuple(shift), (1, 2)) for shift in shifts])


def _original(name):
    if name == "packed":
        winds = _original("winds")
        return np.round(winds / (np.abs(winds).max() / 32000)).astype("i2")
    if not FOLDER.is_dir():
        raise SystemExit(f"There is no {FOLDER}. Install ferret-datasets, or set FERRET_DATA.")
    path, variable = {
        "winds": ("monthly_navy_winds.cdf", "UWND"),
        "ocean": ("ocean_atlas_subset.nc", "TEMP"),
    }[name]
    with netCDF4.Dataset(FOLDER / path) as file:
        file.set_auto_maskandscale(False)
        values = file[variable][...]
    return values.reshape(-1, *values.shape[-2:])


def maps(values):
    """The chunk shape that holds one step of time."""
    return (1, *values.shape[1:])


def series(values):
    """The chunk shape that holds all of time."""
    return (len(values), 8, 8)


def write_netcdf(path, values, *, start=0, unlimited=False):
    """Write the variable "a" and its coordinates, in maps with shuffle and gzip 4."""
    with netCDF4.Dataset(path, "w") as file:
        for dim, length in zip(DIMS, values.shape, strict=True):
            file.createDimension(dim, None if unlimited and dim == "time" else length)
            first = start if dim == "time" else 0
            file.createVariable(dim, "f8", (dim,))[:] = first + np.arange(length)
        layout = {"zlib": True, "complevel": 4, "chunksizes": maps(values)}
        file.createVariable("a", values.dtype, DIMS, **layout)[:] = values


def netcdf_maps(name):
    return cached(f"{name}-maps.nc", lambda path: write_netcdf(path, field(name)))


def hdf5_tiny(name):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=field(name), chunks=TINY, compression=4, shuffle=True)

    return cached(f"{name}-tiny.h5", write)


def zarr_maps(name):
    """The field as zarr-python writes it by default, in format 3 with zstd: 16 maps to a chunk."""

    def write(path):
        values = field(name)
        _write_zarr(path, values, chunks=(16, *values.shape[1:]))

    return cached(f"{name}-maps.zarr", write)


def zarr_tiny(name):
    def write(path):
        _write_zarr(path, field(name), chunks=TINY, shards=(400, 80, 150))

    return cached(f"{name}-tiny.zarr", write)


def _write_zarr(path, values, **layout):
    zarr.create_group(path).create_array("a", data=values, dimension_names=DIMS, **layout)


def holds(values, chunks):
    """A check that h5py or zarr-python finds these values, in these chunks, in an output's "a"."""

    def compare(array):
        assert array.chunks == chunks, array.chunks
        assert array.dtype == values.dtype and np.array_equal(array[...], values)

    def check(path):
        if path.is_dir():
            compare(zarr.open_array(path, path="a", mode="r"))
        else:
            with h5py.File(path) as file:
                compare(file["a"])

    return check
