"""Stock netCDF4 as the judge of what a netCDF file holds."""

import contextlib

import netCDF4
import numpy as np

import chunkwright as cw
from chunkwright.formats.opening import open_tree


@contextlib.contextmanager
def open_undecoded(path, mode="r"):
    with netCDF4.Dataset(path, mode) as nc:
        nc.set_auto_maskandscale(False)
        nc.set_auto_chartostring(False)
        yield nc


def groups_of(group):
    yield group
    for child in group.groups.values():
        yield from groups_of(child)


def assert_same_attrs(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert isinstance(found[name], type(value)), name
        np.testing.assert_array_equal(found[name], value, strict=True, err_msg=name)


def dimensions_of(group):
    return [(name, (len(dim), dim.isunlimited())) for name, dim in group.dimensions.items()]


def assert_reads_as_netcdf4(path):
    with (
        open_undecoded(path) as nc,
        cw.open(path) as file,
        contextlib.closing(open_tree(str(path))) as tree,
    ):
        for group in groups_of(nc):
            ours = file[group.path]
            assert list(tree.dimensions(group.path).items()) == dimensions_of(group)
            assert_same_attrs(ours.attrs, vars(group))
            children = tree.children(group.path)
            for kind, names in {"array": group.variables, "group": group.groups}.items():
                paths = {name: f"{group.path.rstrip('/')}/{name}" for name in children}
                assert [name for name in children if tree.kind(paths[name]) == kind] == list(names)
            for name, variable in group.variables.items():
                assert (ours[name].dims, ours[name].shape) == (variable.dimensions, variable.shape)
                assert_same_attrs(ours[name].attrs, vars(variable))
                np.testing.assert_array_equal(
                    ours[name][...], variable[...], strict=variable.dtype is not str, err_msg=name
                )


def assert_same_netcdf(path, original):
    """Equal in all that netCDF4 shows, down to the order of things and their types."""
    with open_undecoded(path) as found, open_undecoded(original) as expected:
        for ours, theirs in zip(groups_of(found), groups_of(expected), strict=True):
            assert (ours.path, dimensions_of(ours)) == (theirs.path, dimensions_of(theirs))
            assert_same_attrs(vars(ours), vars(theirs))
            assert list(ours.variables) == list(theirs.variables)
            for name, variable in theirs.variables.items():
                assert ours[name].dimensions == variable.dimensions
                assert _type_of(ours[name]) == _type_of(variable)
                assert_same_attrs(vars(ours[name]), vars(variable))
                np.testing.assert_array_equal(
                    ours[name][...], variable[...], strict=True, err_msg=name
                )


def _type_of(variable):
    datatype = variable.datatype
    return variable.dtype, datatype.name, getattr(datatype, "enum_dict", None)


def write_awkward(path):
    """One of everything that netCDF-4 lays out in a way of its own."""
    with open_undecoded(path, "w") as nc:
        lengths = {"y": 2, "time": None, "x": 3, "letters": 4, "unused": 7, "never": None}
        for name, length in lengths.items():
            nc.createDimension(name, length)
        nc.setncatts({"title": "héllo", "empty": "", "names": ["a", "bé"], "n": np.uint8(3)})
        nc.setncatts({"pair": np.float32([0.1, 2]), "none": np.int16([]), "big": np.uint64(2**63)})
        packed = nc.createVariable("packed", "i2", ("time", "y", "x"), fill_value=-99, zlib=True)
        packed.setncatts({"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)})
        packed.valid_range = np.int16([-50, 50])
        packed.set_auto_maskandscale(False)
        packed[:] = np.r_[-99, 0:29].reshape(5, 2, 3)
        nc.createVariable("time", "f8", ("time",))[:] = range(5)
        nc["time"].units = "days since 2000-01-01"
        nc.createVariable("short", "f4", ("time",), fill_value=np.nan)[:2] = [1, 2]
        nc.createVariable("zero_is_data", "i4", ("x",))[:] = [0, 1, 2]
        nc.createVariable("zero_is_missing", "i4", ("x",), fill_value=0)[:] = [0, 1, 2]
        nc.createVariable("late_mask", "f4", ("x",), fill_value=1e20)[:1] = 0.1
        nc.createVariable("x", "f4", ("y",))[:] = [5, 6]
        nc.createVariable("y", "S1", ("y", "letters"))[:] = np.array([*"abcdefg", ""]).reshape(2, 4)
        nc.createVariable("words", str, ("time",))[:3] = np.array(["", "é", "two words"], object)
        nc.createVariable("scalar", "i8")[...] = 2**60 + 1
        nc.createVariable("no_records", "f4", ("never", "x"))
        for flag in ("true", "false"):
            nc.createVariable(f"unsigned_{flag}", "i1", ("x",))[:] = [-1, -100, 5]
            nc[f"unsigned_{flag}"]._Unsigned = flag
        inner = nc.createGroup("inner")
        inner.createDimension("z", 2)
        inner.createVariable("v", "u2", ("time", "z"))[:] = np.arange(10).reshape(5, 2)
    return path
