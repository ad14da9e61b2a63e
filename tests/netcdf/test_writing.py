import shutil
import subprocess

import h5py
import numpy as np
import pytest
import xarray as xr
from support.netcdf import assert_reads_as_netcdf4, dimensions_of, open_undecoded, write_awkward

import chunkwright as cw

FIELD = np.arange(24, dtype="f4").reshape(4, 2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new.nc"


def assert_sound(path):
    """Every stock reader takes it, and HDF5's own links between scales and arrays agree."""
    assert_reads_as_netcdf4(path)
    if shutil.which("ncdump"):
        subprocess.run(["ncdump", path], check=True, capture_output=True)

    def check(_, node):
        for user, axis in node.attrs.get("REFERENCE_LIST", ()):
            assert node.file[user].dims[axis][0] == node
        for scales in node.attrs.get("DIMENSION_LIST", ()):
            assert [node.file[scale].is_scale for scale in scales] == [True]

    with h5py.File(path) as file:
        file.visititems(check)


@pytest.mark.parametrize("order", [("time", "x", "field"), ("field", "x", "time")])
def test_coordinates_may_come_before_or_after_their_users(path, order):
    arrays = {
        "time": {"data": np.arange(4.0), "dims": ("time",), "maxshape": (None,)},
        "x": {"data": [10, 20, 30], "dims": ("x",)},
        "field": {"data": FIELD, "dims": ("time", "y", "x"), "maxshape": (None, 2, 3)},
    }
    with cw.open(path, "w") as file:
        for name in order:
            file.create_array(name, compression="gzip", **arrays[name])
    assert_sound(path)
    with open_undecoded(path, "a") as nc:
        assert tuple(nc.variables) == order
        nc["field"][4], nc["time"][4] = 7, 4
        nc.createVariable("later", "i2", ("y",))[:] = [1, 2]
    with xr.open_dataset(path) as dataset:
        assert dict(dataset.sizes) == {"time": 5, "y": 2, "x": 3}
        np.testing.assert_array_equal(dataset.field.sel(x=20), [*FIELD[:, :, 1], [7, 7]])


def test_unnamed_axes_are_given_dimensions(path):
    with cw.open(path, "w") as file:
        file.create_array("square", data=np.eye(3))
        file.create_array("line", data=np.ones(3))
        file.create_array("grows", data=np.ones(3), maxshape=(None,)).resize(5)
        assert file["line"].shape == (3,)
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert [length for _, length in dimensions_of(nc)] == [(3, False), (3, False), (5, True)]


def test_groups_share_outer_dimensions_or_hide_them(path):
    with cw.open(path, "w") as file:
        file.create_array("x", data=[1, 2], dims=("x",))
        file.create_array("shares/v", data=[3, 4], dims=("x",))
        file.create_array("hides/v", data=[5, 6, 7], dims=("x",))
        with pytest.raises(ValueError, match=r"'x' of length 3.*fixed at 2"):
            file.create_array("shares/w", data=[5, 6, 7], dims=("x",))
        with pytest.raises(FileExistsError, match="dimension"):
            file.create_array("w", data=[1], dims=("hides",))
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert (list(nc["shares"].dimensions), list(nc["hides"].dimensions)) == ([], ["x"])


@pytest.mark.parametrize("order", [("x", "other", "v"), ("v", "other", "x")])
def test_a_variable_may_have_the_name_of_a_dimension_that_is_not_its_own(path, order):
    dims = {"x": ("y",), "other": ("y",), "v": ("x",)}
    with cw.open(path, "w") as file:
        for name in order:
            file.create_array(name, data=[ord(name[0])] * 2, dims=dims[name])
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert [(name, v.dimensions, v[0]) for name, v in nc.variables.items()] == [
            (name, dims[name], ord(name[0])) for name in order
        ]


@pytest.mark.parametrize(
    "values",
    [
        np.array(["", "é", "two words"]),
        np.array([b"a", b"", b"c"]),
        np.array([1, 2, 1], h5py.enum_dtype({"sun": 1, "rain": 2}, "u1")),
        np.array([(1, 2.5), (3, 4.5), (5, 0)], np.dtype([("n", "i4"), ("x", "f8")], align=True)),
        np.array([True, False, True]),
        np.array([1, 2, 3], ">i4"),
    ],
    ids=["strings", "chars", "enum", "record", "bool", "big-endian"],
)
def test_netcdf4_reads_each_kind_of_type(path, values):
    with cw.open(path, "w") as file:
        file.create_array("v", data=values, dims=("x",), compression="gzip")
        file.create_array("g/again", data=values, dims=("x",))
    with open_undecoded(path) as nc:
        assert nc["v"][:].tolist() == nc["g/again"][:].tolist() == values.tolist()
        assert [each.enum_dict for each in nc.enumtypes.values() if values.dtype.metadata] in (
            [],
            [{"sun": 1, "rain": 2}],
        )
    with cw.open(path) as file:
        assert file["v"][:].tolist() == values.tolist()


def test_attributes_take_netcdfs_types(path):
    attrs = {"text": "héllo", "empty": "", "list": ["a", "é"], "n": 3, "pair": np.float32([1, 2])}
    with cw.open(path, "w") as file:
        file.attrs.update(attrs)
        for name, value in {"bad": {"a": 1}, "grid": np.eye(2), "CLASS": "x", " x": 1}.items():
            with pytest.raises(cw.Error, match=repr(name)):
                file.attrs[name] = value
    assert_sound(path)
    with open_undecoded(path) as nc:
        np.testing.assert_equal(vars(nc), attrs)
    with h5py.File(path) as file:
        assert (file.attrs.get_id("text").dtype.kind, file.attrs["list"].dtype.kind) == ("S", "O")


def test_a_fill_value_set_before_any_values_is_what_unwritten_cells_hold(path):
    with cw.open(path, "w") as file:
        time = file.create_array("time", shape=(4,), dtype="f4", dims=("time",), chunks=(2,))
        file.create_array("user", data=np.arange(4), dims=("time",))
        time.attrs["units"] = "s"
        assert time[0] > 1e36
        time.attrs["_FillValue"] = -9999
        time[:1] = 5
        with pytest.raises(ValueError, match="own type, int64"):
            file["user"].attrs["_FillValue"] = 0.5
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert list(nc.variables) == ["time", "user"]
        assert vars(nc["time"]) == {"units": "s", "_FillValue": -9999}
        assert nc["time"]._FillValue.dtype == "f4"
        assert nc["time"][:].tolist() == [5, -9999, -9999, -9999]


@pytest.mark.filterwarnings("ignore:.*has values already")
@pytest.mark.parametrize("written", [1, 4])
def test_a_late_fill_value_loses_no_values(path, written):
    with cw.open(path, "w") as file:
        array = file.create_array("v", shape=(4,), dtype="i2", dims=("x",), chunks=(2,))
        array[:written] = 5
        array.attrs["_FillValue"] = -1
    with open_undecoded(path) as nc:
        assert nc["v"][:written].tolist() == [5] * written


def test_a_storage_fill_invents_no_mask(path):
    with cw.open(path, "w") as file:
        file.create_array("ones", shape=(2,), dtype="f4", dims=("x",), fill_value=1)
    with xr.open_dataset(path) as dataset:
        assert dataset.ones.values.tolist() == [1, 1]


def test_variables_grow_along_their_shared_dimension(path):
    with cw.open(path, "w") as file:
        growing = {"shape": (0,), "dtype": "i4", "dims": ("time",), "maxshape": (None,)}
        time, v = file.create_array("time", **growing), file.create_array("v", **growing)
        for step in range(3):
            time.append(step)
            v.append(10 * step)
        time.resize(5)
        assert v.shape == (5,)
        v[4] = 40
        file.create_array("longer", data=np.arange(6), dims=("time",))
        assert v.shape == (6,)
        with pytest.raises(ValueError, match="fixed at 2"):
            file.create_array("fixed", data=[1, 2], dims=("x",)).resize(1)
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert nc["v"][:].tolist() == [0, 10, 20, -(2**31) + 1, 40, -(2**31) + 1]


def test_deleting_leaves_the_rest_sound(path):
    with cw.open(write_awkward(path), "r+") as file:
        for name in ("time", "x", "y", "inner", "short"):
            del file[name]
        file.create_array("x", data=[1, 2, 3], dims=("x",))
    assert_sound(path)
    with open_undecoded(path) as nc:
        assert nc["packed"].dimensions == ("time", "y", "x")
        assert not {"time", "y", "short"} & set(nc.variables)


def test_a_rollback_forgets_dimensions_and_stays_netcdf(path):
    with cw.open(path, "w") as file:
        file.create_array("v", data=[1, 2], dims=("x",))
        file.rollback()
        file.create_array("v", data=[1, 2, 3], dims=("x",))
    assert_sound(path)


def test_netcdf4_reads_unwritten_text_that_has_a_fill(tmp_path):
    with cw.open(tmp_path / "a.nc", "w") as file:
        file.create_array("v", shape=(3,), chunks=(1,), dtype=str, fill_value="NA")[0] = "a"
    with open_undecoded(tmp_path / "a.nc") as nc:
        assert nc["v"][:].tolist() == ["a", "NA", "NA"]
