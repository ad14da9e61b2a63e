"""Reading, writing, rechunking and converting the three real fields."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import imagecodecs
import numpy as np

import chunkwright as cw
from benchmarks import contenders
from benchmarks.fields import DIMS, FIELDS, field, holds, maps, netcdf_maps, series, zarr_maps
from benchmarks.harness import CORES, OURS, Race, equals, row
from benchmarks.limit import codec_limit


@row(FIELDS, against=True)
def read(name):
    """Read all, netCDF-4 maps."""
    path = netcdf_maps(name)
    readers = {
        OURS: partial(contenders.read_ours, path),
        "hidefix": partial(contenders.read_hidefix, path),
        "h5py": partial(contenders.read_h5py, path),
    }
    return Race(readers, equals(field(name)), limit=partial(codec_limit, path))


@row(FIELDS, against=True)
def write(name):
    """Write all, HDF5 maps with gzip 4."""
    values = field(name)
    layout = {"chunks": maps(values), "compression": 4, "shuffle": True}

    def ours(path):
        with cw.open(path, "w") as file:
            file.create_array("a", values, chunks=maps(values), compression="gzip:4")

    def stock(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, **layout)

    def encode(chunk):
        planes = chunk.reshape(-1, 1).view("u1").T
        return imagecodecs.deflate_encode(np.ascontiguousarray(planes), 4)

    def direct(path):
        """The most that h5py's user can do: encode on every core, and write the chunks raw."""
        with h5py.File(path, "w") as file, ThreadPoolExecutor(CORES) as pool:
            array = file.create_dataset("a", values.shape, values.dtype, **layout).id
            for step, payload in enumerate(pool.map(encode, values)):
                array.write_direct_chunk((step, 0, 0), payload)

    writers = {OURS: ours, "h5py": stock, "h5py with libdeflate on threads": direct}
    return Race(writers, holds(values, maps(values)), "maps.h5")


@row(FIELDS, against=True)
def rechunk(name):
    """Rechunk netCDF-4 maps to series, whole process."""
    source, values = netcdf_maps(name), field(name)
    commands = {
        OURS: contenders.rechunk_ours(source, series(values)),
        "nccopy": contenders.nccopy(source, series(values)),
        "h5repack": contenders.h5repack(source, series(values)),
    }
    return Race(commands, holds(values, series(values)), "series.nc")


@row(FIELDS)
def rechunk_limit(name):
    """Rechunk netCDF-4 maps to series, in-process."""
    source, values = netcdf_maps(name), field(name)
    ours = partial(cw.rechunk, source, chunks=dict(zip(DIMS, series(values), strict=True)))
    check = holds(values, series(values))
    return Race({OURS: ours}, check, "series.nc", limit=partial(codec_limit, source))


@row(FIELDS, against=True)
def zarr_read(name):
    """Read all, Zarr maps."""
    path = zarr_maps(name)
    readers = {
        OURS: partial(contenders.read_ours, path),
        "zarrs": partial(contenders.read_zarrs, path),
        "TensorStore": partial(contenders.read_tensorstore, path),
        "zarr-python": partial(contenders.read_zarr_python, path),
    }
    return Race(readers, equals(field(name)), limit=partial(codec_limit, path))


@row(FIELDS, against=True)
def zarr_rechunk(name):
    """Rechunk Zarr maps to series, whole process."""
    source, values = zarr_maps(name), field(name)
    commands = {
        OURS: contenders.rechunk_ours(source, series(values)),
        "TensorStore": contenders.tensorstore(source, series(values)),
    }
    check = holds(values, series(values))
    return Race(commands, check, "series.zarr", limit=partial(codec_limit, source))


@row(FIELDS, against=True)
def convert(name):
    """Convert netCDF-4 maps to Zarr series with zstd 3, whole process."""
    source, values = netcdf_maps(name), field(name)
    commands = {
        OURS: contenders.rechunk_ours(source, series(values), "--compression", "zstd:3"),
        "xarray with zarrs": contenders.xarray_to_zarr(source, series(values)),
    }
    return Race(commands, holds(values, series(values)), "series.zarr")
