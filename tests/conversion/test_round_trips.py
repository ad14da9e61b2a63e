"""Stock xarray, netCDF4, zarr-python and h5py judge each conversion."""

import json
import shutil
import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.corpus import corpus_file, corpus_files
from support.netcdf import assert_same_netcdf, groups_of, open_undecoded, write_awkward

import chunkwright as cw

ENUM_FILES = ("enums_from_netcdf.nc", "h5netcdf_test.nc")
TINY_CHUNK_FILES = ("cmip6_ozone_tiny_chunks.nc", "radar_meteoswiss_ppi.nc")
"""Their own chunks would make thousands of files, which take zarr-python seconds to read."""
UNREADABLE = ["1d.contiguous.json2.O", ".zmetadata"]

pytestmark = [
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
    pytest.mark.filterwarnings("ignore::xarray.SerializationWarning"),
]


def convert(source, target, **options):
    """The warnings that it gave, as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        cw.rechunk(source, target, **options)
    assert {each.category for each in caught} <= {cw.errors.ChunkwrightWarning}
    return "\n".join(str(each.message) for each in caught)


def assert_xarray_sees_the_same(store, original, named=""):
    with netCDF4.Dataset(original) as nc:
        groups = [group.path for group in groups_of(nc)]
    for group in groups:
        options = {"group": group, "decode_times": False, "decode_timedelta": False}
        with (
            xr.open_dataset(original, engine="netcdf4", **options) as expected,
            xr.open_dataset(store, engine="zarr", **options) as found,
        ):
            assert (set(found.coords), set(found)) == (set(expected.coords), set(expected))
            assert_same_meaning(found.attrs, expected.attrs)
            for name, variable in expected.variables.items():
                assert found[name].dims == variable.dims
                assert_same_meaning(found[name].attrs, variable.attrs)
                if f"{name}@_FillValue" in named:
                    continue
                ours, theirs = found[name].values, variable.values
                if "scale_factor" in variable.encoding and theirs.dtype == "f4":
                    # JSON has no float32, so xarray unpacks the same numbers in double precision.
                    slack = 2e-7 * np.nanmax(np.abs([*theirs.flat, 0]))
                    np.testing.assert_allclose(ours, theirs, rtol=0, atol=slack, err_msg=name)
                elif theirs.dtype.kind in "OUS":
                    assert ours.tolist() == theirs.tolist()
                else:
                    np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=name)


def assert_same_meaning(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, err_msg=name)


def assert_strict_json(store):
    for path in store.rglob("*"):
        if path.name in ("zarr.json", ".zarray", ".zattrs", ".zmetadata"):
            json.loads(path.read_text(), parse_constant=pytest.fail)


def assert_round_trip(original, folder, zarr_format, **options):
    named = convert(original, folder / "a.zarr", zarr_format=zarr_format, **options)
    assert_strict_json(folder / "a.zarr")
    assert_xarray_sees_the_same(folder / "a.zarr", original, named)
    assert not convert(folder / "a.zarr", folder / "back.nc")
    assert_same_netcdf(folder / "back.nc", original)
    return named


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("path", corpus_files("netcdf"))
@pytest.mark.slow
def test_public_netcdf_goes_to_zarr_and_back(path, zarr_format, tmp_path):
    options = {"chunks": {"time": -1}} if path.name in TINY_CHUNK_FILES else {}
    named = assert_round_trip(path, tmp_path, zarr_format, **options)
    assert ("enum_var" in named) if path.name in ENUM_FILES else not named


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_awkward_netcdf_goes_to_zarr_and_back(tmp_path, zarr_format):
    assert not assert_round_trip(write_awkward(tmp_path / "a.nc"), tmp_path, zarr_format)
    assert cw.verify(tmp_path / "a.nc", tmp_path / "a.zarr")
    assert cw.verify(tmp_path / "a.zarr", tmp_path / "back.nc")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "fill", "value"),
    [
        ("S1", b"\0", b"a"),
        (str, "NA", "a"),
        ("u8", 2**64 - 1, 1),
        ("f8", -np.inf, 1),
        ("f4", -0.0, 1),
        ("u1", False, 255),
    ],
)
def test_every_kind_of_fill_value_comes_back(tmp_path, zarr_format, dtype, fill, value):
    with open_undecoded(tmp_path / "a.nc", "w") as nc:
        nc.createDimension("x", 3)
        nc.createVariable("v", dtype, ("x",), fill_value=fill)[0] = value
        nc.createVariable("scalar", dtype, (), fill_value=fill)[...] = value
    assert_round_trip(tmp_path / "a.nc", tmp_path, zarr_format)
    assert cw.verify(tmp_path / "a.nc", tmp_path / "a.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_records_and_complex_numbers_come_back_without_their_types_names(tmp_path, zarr_format):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", auto_complex=True) as nc:
        nc.createDimension("x", 2)
        pair = nc.createCompoundType(np.dtype([("n", "i2"), ("x", "f8")]), "pair")
        nc.createVariable("record", pair, ("x",))[:] = np.array([(1, 2.5), (3, 4)], pair.dtype)
        nc.createVariable("complex", "c8", ("x",))[:] = [1j, 2]
    assert "'/pair'" in convert(tmp_path / "a.nc", tmp_path / "a.zarr", zarr_format=zarr_format)
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc", auto_complex=True) as nc:
        assert (nc["record"][:].tolist(), nc["complex"][:].tolist()) == (
            [(1, 2.5), (3, 4)],
            [1j, 2],
        )


@pytest.mark.parametrize("formats", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_masks_and_types_pass_from_one_zarr_to_another(tmp_path, formats):
    original = write_awkward(tmp_path / "a.nc")
    cw.rechunk(original, tmp_path / "a.zarr", zarr_format=formats[0])
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", zarr_format=formats[1], chunks={"x": 2})
    assert_xarray_sees_the_same(tmp_path / "b.zarr", original)
    cw.rechunk(tmp_path / "b.zarr", tmp_path / "back.nc")
    assert_same_netcdf(tmp_path / "back.nc", original)


@pytest.mark.parametrize("name", ["ascat_winds_classic.nc", "mesh_64bit_offset.nc"])
def test_classic_becomes_netcdf4_or_hdf5_in_native_order(tmp_path, name):
    original = corpus_file(f"netcdf/{name}")
    cw.rechunk(original, tmp_path / "a.nc", compression="gzip:1")
    assert_same_netcdf(tmp_path / "a.nc", original)
    cw.rechunk(original, tmp_path / "a.h5")
    with open_undecoded(original) as nc, h5py.File(tmp_path / "a.h5") as file:
        for key, variable in nc.variables.items():
            np.testing.assert_array_equal(file[key][...], variable[...], strict=True)
            assert tuple(dim.label for dim in file[key].dims) == variable.dimensions


def as_text(values):
    return [each.decode() if isinstance(each, bytes) else str(each) for each in values.flat]


def readable_arrays(store):
    for marker in [*store.rglob(".zarray"), *store.rglob("zarr.json")]:
        if marker.name == ".zarray" or json.loads(marker.read_text())["node_type"] == "array":
            yield (
                marker.parent.relative_to(store).as_posix(),
                zarr.open_array(marker.parent, mode="r"),
            )


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
@pytest.mark.parametrize("path", corpus_files("zarr"))
def test_public_zarr_becomes_netcdf_or_hdf5(path, suffix, tmp_path):
    target = tmp_path / f"a{suffix}"
    if path.name == "v2_zarrita_mixed.zarr":
        with pytest.raises(cw.Error, match=r"json2\.O.*cannot be decoded"):
            convert(path, target)
        assert not target.exists()
        path = shutil.copytree(path, tmp_path / "a.zarr", ignore=lambda *_: UNREADABLE)
    convert(path, target)
    with open_undecoded(target) if suffix == ".nc" else h5py.File(target) as file:
        for name, array in readable_arrays(path):
            found, expected = file["data" if name == "." else name], np.asarray(array[...])
            if expected.dtype.kind in "OSTU":
                assert as_text(found[...]) == as_text(expected)
            else:
                np.testing.assert_array_equal(found[...], expected, err_msg=name)


def test_xarray_sees_the_same_in_a_public_cf_store_and_its_netcdf(tmp_path):
    store = corpus_file("zarr/v2_xcube_ocean_colour.zarr")
    convert(store, tmp_path / "a.nc")
    with xr.open_zarr(store, chunks=None) as expected, xr.open_dataset(tmp_path / "a.nc") as found:
        xr.testing.assert_equal(found, expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_xarray_wrote_keeps_its_masks_in_netcdf(tmp_path, zarr_format):
    values = ("x", [1.5, np.nan, 0])
    dataset = xr.Dataset(
        {"plain": values, "masked": values, "packed": values, "flag": ("x", [True, False, True])},
        {"x": xr.date_range("2000", periods=3), "name": ("x", ["a", "é", ""])},
    )
    encoding = {
        "masked": {"_FillValue": 1e20, "dtype": "f4"},
        "packed": {"_FillValue": 0, "dtype": "i2", "scale_factor": 0.5, "add_offset": -10},
    }
    dataset.to_zarr(tmp_path / "a.zarr", encoding=encoding, zarr_format=zarr_format)
    assert not convert(tmp_path / "a.zarr", tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as found:
        xr.testing.assert_identical(found, dataset)
        assert found.flag.dtype == bool
