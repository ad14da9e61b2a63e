"""Numbered commits that differ in every way, so that any mixture of two shows."""

import os
import signal
import sys
import traceback
from contextlib import contextmanager

import h5py
import netCDF4
import numpy as np
import zarr

import chunkwright as cw

FORMATS = {"hdf5": "a.h5", "netcdf4": "a.nc", "zarr3": "a.zarr", "zarr2": "b.zarr"}


def field(number):
    """Its length and its compressed size both go up and down."""
    shape = (5 + number % 3 * 2, 60)
    return np.random.default_rng(number).integers(0, 8 ** (1 + number % 3), shape, "i4")


def expected(number):
    arrays = {"field": field(number).tolist(), f"only{number}": [number] * 300}
    return {"number": number, "flat": [number] * 200, **arrays}


def create(folder, kind, number=0):
    path = folder / FORMATS[kind]
    with cw.open(path, "w", zarr_format=2 if kind == "zarr2" else 3) as file:
        options = {"chunks": (4, 60), "maxshape": (None, 60), "dims": ("row", "column")}
        file.create_array("field", shape=(0, 60), dtype="i4", compression="gzip", **options)
        file.create_array("flat", shape=200, dtype="i4", chunks=(200,), compression=None, dims="x")
        change(file, number)
    return path


def change(file, number):
    """Resize, overwrite, set an attribute, create and delete."""
    for name in [name for name in file if name.startswith("only")]:
        del file[name]
    values = field(number)
    file["field"].resize(values.shape)
    file["field"][...] = values
    file["flat"][...] = number
    file.create_array(f"only{number}", data=np.full(300, number), chunks=(300,), dims="y")
    file.attrs["number"] = number


def number_in(path, mode="r"):
    """The commit that `path` holds, which must be whole."""
    with cw.open(path, mode) as file:
        return _whole(file.attrs["number"], {name: file[name][...] for name in file})


def stock_number_in(path):
    if path.suffix == ".zarr":
        group = zarr.open_group(path, mode="r")
        return _whole(group.attrs["number"], {name: each[...] for name, each in group.arrays()})
    if path.suffix == ".nc":
        with netCDF4.Dataset(path) as file:
            return _whole(file.number, {name: each[...] for name, each in file.variables.items()})
    with h5py.File(path) as file:
        return _whole(file.attrs["number"], {name: each[...] for name, each in file.items()})


def _whole(number, arrays):
    found = {"number": int(number), **{name: each.tolist() for name, each in arrays.items()}}
    assert found == expected(int(number))
    return int(number)


def leftovers(path):
    beside = [name for name in os.listdir(path.parent) if ".cw-" in name]
    return beside + [each.name for each in path.glob(".chunkwright")]


class Child:
    """A forked process, which starts warm. `work` gets a function that sends us a number."""

    def __init__(self, work):
        reader, writer = os.pipe()
        self.pid, self.status = os.fork(), None
        if not self.pid:
            status = 1
            try:
                work(lambda number: os.write(writer, b"%d\n" % number))
                status = 0
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(status)
        os.close(writer)
        self._lines = open(reader, "rb")  # noqa: SIM115

    def hear(self):
        return int(self._lines.readline())

    def wait(self):
        """The exit status, and the numbers not yet heard."""
        if self.status is None:
            with self._lines:
                self.rest = [int(line) for line in self._lines]
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status, self.rest

    def kill(self, number=signal.SIGKILL):
        if self.status is None:
            os.kill(self.pid, number)
        return self.wait()


@contextmanager
def running(work):
    child = Child(work)
    try:
        yield child
    finally:
        child.kill()
