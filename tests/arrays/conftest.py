import itertools

import pytest

import chunkwright as cw

FORMATS = {"hdf5": (".h5", 3), "netcdf4": (".nc", 3), "zarr2": (".zarr", 2), "zarr3": (".zarr", 3)}


class Place:
    """Makes files of one format, and reads them back with that format's own library."""

    def __init__(self, folder, format):
        self.folder, self.format, self._numbers = folder, format, itertools.count()

    def create(self, **options):
        suffix, zarr_format = FORMATS[self.format]
        self.path = self.folder / f"f {next(self._numbers)} é[1]{suffix}"
        return cw.open(self.path, "w", zarr_format=zarr_format, durable=False, **options)

    def stock(self, name):
        if self.format == "hdf5":
            import h5py
            import hdf5plugin  # noqa: F401

            with h5py.File(self.path) as file:
                return file[name][...]
        if self.format == "netcdf4":
            import netCDF4

            with netCDF4.Dataset(self.path) as file:
                file.set_auto_maskandscale(False)
                return file[name][...]
        import zarr

        return zarr.open_array(self.path / name, mode="r")[...]


@pytest.fixture(params=FORMATS)
def place(request, tmp_path):
    return Place(tmp_path, request.param)
