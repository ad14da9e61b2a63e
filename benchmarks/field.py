"""The field: a synthetic temperature on which most rows are measured."""

import h5py
import netCDF4
import numpy as np

from benchmarks.harness import cached

SHAPE = (1460, 180, 360)
DIMS = ("time", "lat", "lon")
MAPS, SERIES, TINY = (1, 180, 360), (1460, 10, 10), (20, 10, 10)


def field(seed=0):
    """A smooth pattern around 273, plus noise of deviation 0.3, rounded to 1/128."""
    return np.load(cached(f"field-{seed}.npy", lambda path: np.save(path, _generate(seed))))


def _generate(seed):
    rng = np.random.default_rng(seed)
    lat = np.linspace(-np.pi / 2, np.pi / 2, SHAPE[1])[:, None]
    lon = np.linspace(0, 2 * np.pi, SHAPE[2])
    values = np.empty(SHAPE, "f4")
    for step in range(SHAPE[0]):
        season = 2 * np.pi * step / SHAPE[0]
        smooth = (
            263 + 15 * np.cos(lat) + 5 * np.sin(lat) * np.sin(season) + 3 * np.sin(lon + 8 * season)
        )
        values[step] = np.round((smooth + rng.normal(0, 0.3, SHAPE[1:])) * 128) / 128
    return values


def netcdf_maps(repeats=1):
    """The field as netCDF4 writes it, in maps with shuffle and gzip 4; `repeats` times as long."""

    def write(path):
        with netCDF4.Dataset(path, "w") as file:
            for name, length in zip(DIMS, (SHAPE[0] * repeats, *SHAPE[1:]), strict=True):
                file.createDimension(name, length)
                file.createVariable(name, "f8", (name,))[:] = np.arange(length)
            t2m = file.createVariable("t2m", "f4", DIMS, zlib=True, complevel=4, chunksizes=MAPS)
            t2m.units = "K"
            if repeats == 1:
                t2m[:] = field()
        if repeats > 1:
            with h5py.File(netcdf_maps()) as one, h5py.File(path, "r+") as many:
                source, target = one["t2m"].id, many["t2m"].id
                for step in range(SHAPE[0] * repeats):
                    _, chunk = source.read_direct_chunk((step % SHAPE[0], 0, 0))
                    target.write_direct_chunk((step, 0, 0), chunk)

    return cached(f"maps-{repeats}.nc", write)


def hdf5_tiny():
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("t2m", data=field(), chunks=TINY, compression="gzip", shuffle=True)

    return cached("tiny.h5", write)
