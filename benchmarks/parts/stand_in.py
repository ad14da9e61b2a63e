"""An unchanged h5py script through the stand-in, beside our own interface and h5py itself."""

from functools import partial

import h5py

import chunkwright as cw
from benchmarks.contenders import read_ours
from benchmarks.fields import FIELDS, field, holds, maps, netcdf_maps
from benchmarks.harness import OURS, Race, equals, row

NATIVE = "chunkwright.open"


def _scripts(script):
    from chunkwright.integrations import h5py as stand_in

    return partial(script, stand_in), partial(script, h5py)


@row(FIELDS)
def stand_in_read(name):
    """Read all through the stand-in for h5py, netCDF-4 maps."""
    path = netcdf_maps(name)

    def read(library):
        with library.File(path) as file:
            return file["a"][...]

    ours, stock = _scripts(read)
    return Race({OURS: ours, NATIVE: partial(read_ours, path), "h5py": stock}, equals(field(name)))


@row(FIELDS)
def stand_in_write(name):
    """Write all through the stand-in for h5py, HDF5 maps with gzip 4."""
    values = field(name)

    def write(library, path):
        with library.File(path, "w") as file:
            file.create_dataset("a", data=values, chunks=maps(values), compression=4, shuffle=True)

    def native(path):
        with cw.open(path, "w") as file:
            file.create_array("a", values, chunks=maps(values), compression="gzip:4")

    ours, stock = _scripts(write)
    writers = {OURS: ours, NATIVE: native, "h5py": stock}
    return Race(writers, holds(values, maps(values)), "maps.h5")
