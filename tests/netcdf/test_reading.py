import contextlib

import h5py
import netCDF4
import numpy as np
import pytest
from support.corpus import corpus_files
from support.netcdf import assert_reads_as_netcdf4, write_awkward

import chunkwright as cw
from chunkwright.formats.opening import open_tree


def format_of(path):
    with contextlib.closing(open_tree(str(path))) as tree:
        return tree.format


def strip(path, *names):
    def remove(_, node):
        for name in names:
            node.attrs.pop(name, None)

    with h5py.File(path, "r+") as file:
        remove("/", file)
        file.visititems(remove)


@pytest.mark.parametrize("path", corpus_files("netcdf"))
def test_public_files_read_as_netcdf4_does(path):
    assert_reads_as_netcdf4(path)


def test_an_awkward_file_reads_as_netcdf4_does(tmp_path):
    assert_reads_as_netcdf4(write_awkward(tmp_path / "a.nc"))


@pytest.mark.parametrize("lacks", [(), ("_Netcdf4Coordinates", "_Netcdf4Dimid")])
def test_an_old_file_is_known_by_its_dimensions(tmp_path, lacks):
    with netCDF4.Dataset(tmp_path / "old.h5", "w") as nc:
        group = nc.createGroup("inner")
        group.createDimension("x", 2)
        group.createDimension("y", 3)
        group.createVariable("v", "i4", ("y", "x"))[:] = 1
    strip(tmp_path / "old.h5", "_NCProperties", *lacks)
    assert format_of(tmp_path / "old.h5") == "netcdf4"
    assert_reads_as_netcdf4(tmp_path / "old.h5")


@pytest.mark.parametrize("track_order", [False, True])
def test_dimension_scales_alone_do_not_make_netcdf(tmp_path, track_order):
    with h5py.File(tmp_path / "plain.nc", "w", track_order=track_order) as file:
        file["x"], file["v"], file["nowhere"] = [1, 2], [3, 4], h5py.SoftLink("/gone")
        file["x"].make_scale("x")
        file["v"].dims[0].attach_scale(file["x"])
    assert format_of(tmp_path / "plain.nc") == "hdf5"


def test_axes_without_scales_get_the_librarys_phony_names(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as nc:
        nc.createDimension("x", 2)
    with h5py.File(tmp_path / "a.nc", "r+") as file:
        file["square"], file["line"] = np.ones((3, 3)), np.ones(2)
        file["g/inner"], file["g/h/deep"], file["k/last"] = np.ones((3, 4)), np.ones(5), np.ones(6)
        file["line"].attrs["fixed"] = np.array([b"ab", b"c"])
    assert_reads_as_netcdf4(tmp_path / "a.nc")


@pytest.mark.parametrize("fill", [None, False, -1])
def test_a_short_variable_is_padded_to_its_unlimited_dimension(tmp_path, fill):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as nc:
        nc.createDimension("time", None)
        nc.createVariable("short", "i4", ("time",), fill_value=fill, chunksizes=(3,))[:2] = [1, 2]
        nc.createGroup("g").createVariable("long", "i4", ("time",))[:5] = range(5)
    with cw.open(tmp_path / "a.nc") as file:
        # No dimension has been asked for yet.
        assert file["short"][...].tolist() == [1, 2, *[-1 if fill == -1 else -(2**31) + 1] * 3]
    assert_reads_as_netcdf4(tmp_path / "a.nc")


def test_a_dimension_without_a_coordinate_is_no_array(tmp_path):
    with cw.open(write_awkward(tmp_path / "a.nc")) as file:
        assert "letters" not in file
        with pytest.raises(KeyError, match="letters"):
            file["letters"]
