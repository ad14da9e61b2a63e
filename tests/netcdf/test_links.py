"""Links into netCDF-4 files are followed by netCDF's rules."""

import h5py
import netCDF4
import numpy as np
import pytest

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")


def write_linked(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("station", 5)
        file.createDimension("step", None)
        file.createDimension("letter", 2)
        file.createVariable("depth", "f4", ("step", "station"))[:] = np.arange(15).reshape(3, 5)
        file.createVariable("short", "i2", ("step",))[:1] = 4
        file.createVariable("letter", "i4", ("station",))[:] = [5, 6, 7, 8, 9]
        file.createVariable("station", "S1", ("station", "letter"))[:] = np.full((5, 2), b"a")
        file["depth"].units = "m"


def write_source(path, **links):
    if path.suffix == ".nc":
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("time", 4)
            file.createDimension("x", 7)
            file.createVariable("v", "f4", ("time", "x"))[:] = 1
    with h5py.File(path, "a") as file:
        file.update({name: h5py.ExternalLink(*link) for name, link in links.items()})
    return path


def contents(group):
    return {name: len(dim) for name, dim in group.dimensions.items()}, {
        name: (each.dimensions, each[:].tolist(), each.__dict__)
        for name, each in group.variables.items()
    }


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
@pytest.mark.parametrize("by_zarr", [False, True])
def test_a_linked_root_becomes_a_group_with_its_own_dimensions(tmp_path, name, by_zarr):
    write_linked(tmp_path / "one.nc")
    write_linked(tmp_path / "two.nc")
    source = write_source(tmp_path / name, one=("one.nc", "/"), two=("two.nc", "/"))
    copy = tmp_path / ("b.zarr" if by_zarr else "b.nc")
    assert cw.rechunk(source, copy, follow_links=True, verify=True).verified
    assert cw.verify(copy, source)
    if by_zarr:
        cw.rechunk(copy, tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as ours, netCDF4.Dataset(tmp_path / "one.nc") as theirs:
        assert contents(ours["one"]) == contents(ours["two"]) == contents(theirs)
    with cw.open(copy, "r+") as file:
        assert file["two/depth"].dims == ("step", "station")
        file["two/letter"][1] = 0
    (difference,) = cw.verify(source, copy).differences
    assert difference.path.endswith("letter") and difference.index == (1,)


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_a_linked_variable_takes_none_of_the_copys_dimensions_by_number(tmp_path, name):
    write_linked(tmp_path / "one.nc")
    source = write_source(tmp_path / name, depth=("one.nc", "/depth"))
    assert cw.rechunk(source, tmp_path / "b.nc", follow_links=True, verify=True).verified
    with cw.open(tmp_path / "b.nc") as file:
        assert not {"time", "x"} & set(file["depth"].dims)
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["depth"][:].tolist() == np.arange(15).reshape(3, 5).tolist()


def test_a_linked_root_is_read_as_netcdf_shows_it(tmp_path):
    write_linked(tmp_path / "one.nc")
    source = write_source(tmp_path / "a.nc", one=("one.nc", "/"))
    with cw.open(source) as file, netCDF4.Dataset(tmp_path / "one.nc") as theirs:
        theirs.set_auto_mask(False)
        assert list(file["one"]) == list(theirs.variables)
        for name, variable in theirs.variables.items():
            assert file["one"][name].dims == variable.dimensions
            assert file["one"][name][...].tolist() == variable[:].tolist()
