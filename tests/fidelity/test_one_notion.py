"""`verify` and `rechunk(verify=True)` pass the same copies, and see the same differences."""

import shutil

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")


def write_netcdf(path, format="NETCDF4", fill=None):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("v", "f4", ("time", "x"))[:] = np.ones((2, 3))
        file.createVariable("short", "i2", ("time",))[:1] = 4
        file.createVariable("x", "i4", ("time",))[:] = [5, 6]
        file["v"].setncatts({"units": "K", "offset": 0.0})
        if fill is not None:
            file["v"].setncattr("_FillValu_", fill)
    if fill is not None and format == "NETCDF4":
        with h5py.File(path, "r+") as file:
            file["v"].attrs["_FillValue"] = file["v"].attrs.pop("_FillValu_")
    elif fill is not None:  # The library refuses a fill of another type, as old writers did not.
        path.write_bytes(path.read_bytes().replace(b"_FillValu_", b"_FillValue"))
    return path


def add(file, name, value):
    file[name] = value


def replace(file, name, value):
    del file[name]
    file[name] = value


_EXTRAS = {
    "soft": lambda f: add(f, "soft", h5py.SoftLink("/v")),
    "dangling": lambda f: add(f, "dangling", h5py.SoftLink("/nothing")),
    "alias": lambda f: add(f, "z", f["v"]),
    "cycle": lambda f: add(f.create_group("g"), "up", f["g"]),
    "array": lambda f: add(f, "array", h5py.ExternalLink("data.h5", "/group/y")),
    "group": lambda f: add(f, "group", h5py.ExternalLink("data.h5", "/group")),
    "type": lambda f: add(f, "type", np.dtype("i2,f4")),
    "reference": lambda f: f.attrs.create("where", f["v"].ref),
    "null": lambda f: add(f, "null", h5py.Empty("f4")),
}
_FILLS = [None, np.float64("nan"), np.float64(1e20), np.float64(-9), np.int16(1), "none"]


def write_source(folder, format, extras, fill=None):
    with h5py.File(folder / "data.h5", "w") as file:
        file["group/y"] = np.arange(4.0)
        file["group/soft"] = h5py.SoftLink("/group/y")
    if format == "HDF5":
        with h5py.File(source := folder / "a.h5", "w") as file:
            file["v"] = np.ones((2, 3), "f4")
            file["v"].attrs.update({} if fill is None else {"_FillValue": fill})
    else:
        source = write_netcdf(folder / "a.nc", format, fill)
    if format != "NETCDF3_CLASSIC":
        with h5py.File(source, "r+") as file:
            for name in sorted(extras):
                _EXTRAS[name](file)
    return source


@settings(max_examples=25)
@given(
    st.sampled_from(["NETCDF4", "HDF5", "NETCDF3_CLASSIC"]),
    st.sets(st.sampled_from(list(_EXTRAS))),
    st.sampled_from(_FILLS),
    st.sampled_from([("b.nc", None), ("b.h5", None), ("b.zarr", 2), ("b.zarr", 3)]),
    st.booleans(),
)
def test_a_copy_passes_both_until_it_is_changed(tmp_path_factory, format, extras, fill, to, follow):
    folder = tmp_path_factory.mktemp("notion")
    source, copy = write_source(folder, format, extras, fill), folder / to[0]
    assert cw.rechunk(source, copy, zarr_format=to[1], follow_links=follow, verify=True).verified
    for report in cw.verify(source, copy), cw.verify(copy, source):
        assert report, str(report)
    with cw.open(copy, "r+") as file:
        file["v"][1, 2] = 7
    assert [each.index for each in cw.verify(source, copy).differences] == [(1, 2)]


@pytest.mark.parametrize(
    ("change", "path", "kind"),
    [
        (lambda f: replace(f, "soft", h5py.SoftLink("/short")), "/soft", "link"),
        (lambda f: replace(f, "dangling", h5py.SoftLink("/else")), "/dangling", "link"),
        (lambda f: replace(f, "z", f["v"][...]), "/z", "link"),
        (lambda f: f.id.unlink(b"soft"), "/soft", "structure"),
        (lambda f: f["array"].write_direct(np.zeros(4)), "/array", "values"),
        (lambda f: f["array"].attrs.create("new", 1), "/array", "attribute"),
        (lambda f: replace(f, "type", np.dtype("i4,f4")), "/type", "type"),
        (lambda f: f.attrs.create("where", f["short"].ref), "/", "attribute"),
        (lambda f: f["v"].attrs.create("offset", [-0.0]), "/v", "attribute"),
        (lambda f: f["v"].attrs.create("offset", [0.0], dtype="f4"), "/v", "attribute"),
        (lambda f: f["_nc4_non_coord_x"].write_direct(np.zeros(2, "i4")), "/x", "values"),
    ],
)
def test_a_change_to_a_copy_of_netcdf_is_seen(tmp_path, change, path, kind):
    extras = {"soft", "dangling", "alias", "array", "type", "reference"}
    source = write_source(tmp_path, "NETCDF4", extras)
    cw.rechunk(source, copy := tmp_path / "b.nc", follow_links=True)
    with h5py.File(copy, "r+") as file:
        change(file)
    assert (path, kind) in [(each.path, each.kind) for each in cw.verify(source, copy).differences]


def test_netcdf_of_another_writer_is_equal(tmp_path):
    theirs = write_netcdf(tmp_path / "a.nc")
    cw.rechunk(write_netcdf(tmp_path / "old.nc", "NETCDF3_CLASSIC"), ours := tmp_path / "b.nc")
    with h5py.File(shutil.copy(theirs, tmp_path / "c.nc"), "r+") as file:
        file["v"].attrs.update(units="K", offset=0.0)  # Text of any length, and a scalar.
    assert cw.verify(theirs, ours) and cw.verify(ours, tmp_path / "c.nc")


@pytest.mark.parametrize("name", ["b.nc", "b.h5"])
def test_a_copy_of_netcdf_that_only_its_suffix_marks_is_equal(tmp_path, name):
    with h5py.File(source := tmp_path / "a.nc", "w", track_order=True) as file:
        file.create_dataset("x", data=[1, 2], track_order=True).make_scale("x")
        file.create_dataset("v", data=[3, 4], track_order=True).dims[0].attach_scale(file["x"])
    assert cw.rechunk(source, tmp_path / name, verify=True).verified
    assert cw.verify(source, tmp_path / name) and cw.verify(tmp_path / name, source)
