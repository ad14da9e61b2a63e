"""Masks are neither invented nor lost, and what cannot be carried is named."""

import json
import os
from contextlib import nullcontext

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.netcdf import assert_same_netcdf, open_undecoded, write_awkward

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


def make_store(path, zarr_format, arrays, **attrs):
    """`arrays` maps a name to its dimensions, its values and zarr-python's options."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format, attributes=attrs)
    for name, (dims, values, options) in arrays.items():
        named = {"dimension_names": dims} if zarr_format == 3 else {}
        array = group.create_array(name, data=np.asarray(values), **named, **options)
        if zarr_format == 2 and dims:
            array.attrs["_ARRAY_DIMENSIONS"] = dims
    return path


def xarray_values(path, name):
    options = {"consolidated": False} if path.suffix == ".zarr" else {}
    with xr.open_dataset(path, **options) as dataset:
        return dataset[name].values


@pytest.mark.parametrize("target", ["a.nc", "b.zarr"])
def test_zarrs_default_fill_does_not_become_a_mask(tmp_path, target):
    store = make_store(tmp_path / "a.zarr", 2, {"v": (["x"], [0, 1, 2], {"chunks": (1,)})})
    with pytest.warns(ChunkwrightWarning, match="took zeros for data.*'/v'"):
        cw.rechunk(store, tmp_path / target)
    assert xarray_values(tmp_path / target, "v").tolist() == [0, 1, 2]


@pytest.mark.parametrize(("target", "options"), [("a.nc", {}), ("b.zarr", {"zarr_format": 2})])
@pytest.mark.parametrize("mask", [None, "AAAAAAAA+H8="])
def test_chunks_left_out_under_one_fill_are_written_under_another(tmp_path, target, options, mask):
    settings = {"chunks": (2,), "fill_value": 0, "attributes": {"_FillValue": mask} if mask else {}}
    store = make_store(tmp_path / "a.zarr", 3, {"v": (["x"], [0.0, 0, 1, 2], settings)})
    assert not (store / "v/c/0").exists()
    cw.rechunk(store, tmp_path / target, **options)
    assert xarray_values(tmp_path / target, "v").tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_netcdf4_masks_no_white_pixel(tmp_path, zarr_format):
    store = make_store(tmp_path / "a.zarr", zarr_format, {"v": (None, np.uint8([0, 255]), {})})
    cw.rechunk(store, tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as nc:
        assert nc["v"][:].tolist() == [0, 255]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_vast_sparse_array_stays_sparse_both_ways(tmp_path, zarr_format):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (10**6, 10**6), "f4", chunks=(9, 9), fillvalue=1.5)[5, 5] = 7
    cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", zarr_format=zarr_format)
    assert zarr.open_array(tmp_path / "a.zarr/v")[5, 5:11].tolist() == [7, *[1.5] * 5]
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as nc:
        assert (nc["v"][5, 5:7].tolist(), nc["v"][-1, -1], vars(nc["v"])) == ([7, 1.5], 1.5, {})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_nan_and_infinity_are_named_and_come_back(tmp_path, zarr_format):
    attrs = {"missing_value": np.float32("nan"), "valid_range": np.float32([0, np.inf]), "s": "NaN"}
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as nc:
        nc.createDimension("x", 2)
        nc.createVariable("v", "f4", ("x",))[:] = [1, np.nan]
        nc["v"].setncatts(attrs)
    with pytest.warns(ChunkwrightWarning, match=": '/v@valid_range'$"):
        cw.rechunk(tmp_path / "a.nc", tmp_path / "a.zarr", zarr_format=zarr_format, verify=True)
    np.testing.assert_array_equal(xarray_values(tmp_path / "a.zarr", "v"), [1, np.nan])
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as nc:
        assert repr(vars(nc["v"])) == repr(attrs)


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("values", "fill", "missing"),
    [
        (np.float32([1, np.nan]), np.nan, np.float32("nan")),
        (np.int16([1, 2]), None, np.float32("nan")),
        (np.float32([1, -9]), None, np.float32([np.nan, -9])),
        (np.float64([1, np.inf]), None, np.inf),
        (np.array(["a", "NA"], object), "NA", None),
        (np.array(["a", ""], object), "", None),
    ],
)
def test_xarray_masks_the_same_cells(tmp_path, zarr_format, values, fill, missing):
    with open_undecoded(tmp_path / "a.nc", "w") as nc:
        nc.createDimension("x", 2)
        dtype = str if values.dtype.hasobject else values.dtype
        nc.createVariable("v", dtype, ("x",), fill_value=fill)[:] = values
        nc["v"].setncatts({} if missing is None else {"missing_value": missing})
    with pytest.warns(match="TensorStore") if missing is np.inf else nullcontext():
        cw.rechunk(tmp_path / "a.nc", tmp_path / "a.zarr", zarr_format=zarr_format, verify=True)
    found = xr.load_dataset(tmp_path / "a.zarr", engine="zarr")
    expected = xr.load_dataset(tmp_path / "a.nc")
    xr.testing.assert_identical(found, expected)
    assert found.v.dtype == expected.v.dtype
    found.to_netcdf(tmp_path / "saved.nc")
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc")
    assert_same_netcdf(tmp_path / "b.nc", tmp_path / "a.nc")


def test_nan_that_zarr_python_wrote_stays_a_number(tmp_path):
    store = make_store(tmp_path / "a.zarr", 2, {}, span=[0, float("inf")])
    with pytest.warns(ChunkwrightWarning, match="TensorStore.*'/@span'"):
        cw.rechunk(store, tmp_path / "b.zarr", verify=True)
    assert dict(zarr.open_group(tmp_path / "b.zarr").attrs) == {"span": [0, np.inf]}


def test_the_old_default_fill_of_text_is_no_mask(tmp_path):
    arrays = {"v": (["x"], np.array(["0", "1"], "T"), {"fill_value": "0"})}
    cw.rechunk(make_store(tmp_path / "a.zarr", 2, arrays), tmp_path / "b.zarr")
    assert xarray_values(tmp_path / "b.zarr", "v").tolist() == ["0", "1"]


@pytest.fixture
def ome(tmp_path):
    nested = {"chunks": (1, 2), "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    arrays = {"0": (None, np.ones((2, 2)), nested)}
    store = make_store(tmp_path / "a.zarr", 2, arrays, multiscales=[{"version": "0.4"}])
    zarr.create_group(store / "OME", zarr_format=2)
    (store / "OME/METADATA.ome.xml").write_text("<OME/>")
    (store / "tables/cells").mkdir(parents=True)
    (store / "tables/cells/part.csv").write_text("1,2")
    return store


def test_a_store_keeps_its_other_files_and_its_nesting(ome):
    cw.rechunk(ome, ome, zarr_format=2, compression="gzip", overwrite=True)
    assert (ome / "OME/METADATA.ome.xml").read_text() == "<OME/>"
    assert (ome / "tables/cells/part.csv").read_text() == "1,2"
    assert (ome / "0/1/0").is_file()


def test_other_files_that_cannot_be_carried_are_named_and_never_replaced(ome, tmp_path):
    with pytest.warns(ChunkwrightWarning) as caught:
        cw.rechunk(ome, tmp_path / "a.h5")
    assert "'/tables', '/OME/METADATA.ome.xml'" in str([each.message for each in caught])
    os.truncate(ome / "tables/cells/part.csv", 2**25)
    with pytest.warns(ChunkwrightWarning, match="no part of Zarr.*: '/tables'$"):
        cw.rechunk(ome, tmp_path / "b.zarr", zarr_format=2)
    with pytest.raises(cw.Error, match="would lack '/tables'"):
        cw.rechunk(ome, ome, zarr_format=2, overwrite=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_unwritten_text_keeps_its_fill_for_stock_readers(tmp_path, zarr_format):
    arrays = {"v": (["x"], np.array(["a", "NA", "NA"], "T"), {"chunks": (1,), "fill_value": "NA"})}
    store = make_store(tmp_path / "a.zarr", zarr_format, arrays)
    cw.rechunk(store, tmp_path / "a.nc")
    cw.rechunk(store, tmp_path / "a.h5")
    with open_undecoded(tmp_path / "a.nc") as nc, h5py.File(tmp_path / "a.h5") as file:
        assert nc["v"][:].tolist() == file["v"].asstr()[:].tolist() == ["a", "NA", "NA"]


def test_json_attributes_become_netcdfs(tmp_path):
    attrs = {"nested": {"a": [1, None]}, "none": None, "yes": True, "mixed": [1, "a"], "a/b": 2.5}
    typed = {"attributes": {"valid_range": [0, 9], "NAME": ["x", "y"]}}
    store = make_store(tmp_path / "a.zarr", 3, {"v": (["x"], np.int16([1]), typed)}, **attrs)
    with pytest.warns(ChunkwrightWarning) as caught:
        cw.rechunk(store, tmp_path / "a.nc", verify=True)
    assert all(f"@{name}'" in str([w.message for w in caught]) for name in [*attrs, "NAME"])
    with netCDF4.Dataset(tmp_path / "a.nc") as nc:
        for name in ("nested", "none", "mixed"):
            assert json.loads(nc.getncattr(name)) == attrs[name]
        assert (nc.yes, nc.a_b, nc["v"].NAME_) == (1, 2.5, ["x", "y"])
        assert nc["v"].valid_range.dtype == "i2"


def test_types_that_netcdf_lacks_are_widened(tmp_path):
    arrays = {
        "half": np.float16([0.1, 2]),
        "when": np.array(["2000-01-01T06", "NaT"], "M8[s]"),
        "wait": np.array([90, 5], "m8[s]"),
        "text": np.array(["é", "abc"]),
        "flag": np.array([True, False]),
    }
    store = make_store(tmp_path / "a.zarr", 3, {k: (["x"], v, {}) for k, v in arrays.items()})
    cw.rechunk(store, tmp_path / "a.nc", verify=True)
    for name, values in arrays.items():
        np.testing.assert_array_equal(xarray_values(tmp_path / "a.nc", name), values)


def test_one_name_with_two_lengths_becomes_two_dimensions(tmp_path):
    arrays = {"a": (["x"], [1, 2, 3], {}), "x": (["x"], [1, 2], {})}
    with pytest.warns(ChunkwrightWarning, match="renamed dimensions.*'/a'"):
        cw.rechunk(make_store(tmp_path / "a.zarr", 3, arrays), tmp_path / "a.nc", verify=True)
    with open_undecoded(tmp_path / "a.nc") as nc:
        assert (nc["x"].dimensions, nc["a"].dimensions) == (("x",), ("x_3",))


def test_awkward_names_become_ones_that_netcdf4_finds(tmp_path):
    arrays = {"v": (["x", ""], [[1, 2]], {}), "x/w": (["y"], [1], {})}
    store = make_store(tmp_path / "a.zarr", 3, arrays, **{"e\u0301": 1, "": 2})
    with pytest.warns(ChunkwrightWarning, match="renamed"):
        cw.rechunk(store, tmp_path / "a.nc", verify=True)
    with open_undecoded(tmp_path / "a.nc") as nc:
        assert (nc["v"].dimensions[0], vars(nc)) == ("x_1", {"_": 2, "\xe9": 1})
    with pytest.warns(ChunkwrightWarning, match="renamed"):
        cw.rechunk(store, tmp_path / "a.h5", verify=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("values", "attrs", "masked"),
    [
        (np.float32([1, -9999.9]), {"_FillValue": np.float64(-9999.9)}, True),
        (np.int8([1, -1]), {"_FillValue": np.uint8(255), "_Unsigned": "true"}, True),
        (np.int8([1, -15]), {"_FillValue": np.int16(-9999)}, False),
    ],
)
def test_a_fill_value_of_another_type(tmp_path, zarr_format, values, attrs, masked):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values).attrs.update(attrs)
        file["v"].dims[0].label = "x"
    with nullcontext() if masked else pytest.warns(ChunkwrightWarning, match="no cell"):
        cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", zarr_format=zarr_format, verify=True)
    assert np.isnan(xarray_values(tmp_path / "a.zarr", "v")).tolist() == [False, masked]


def test_what_zarr_cannot_hold_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"], file["text"] = np.arange(3), ["é", "b"]
        file["v_again"], file["soft"], file["type"] = file["v"], h5py.SoftLink("/v"), np.dtype("f4")
        file["null"] = h5py.Empty("f4")
        file.create_dataset("refs", (1,), h5py.ref_dtype)[0] = file["v"].ref
        file["v"].attrs.update(ref=file["v"].ref, complex=1j, kept=np.bytes_(b"text"))
    with pytest.warns(ChunkwrightWarning) as caught:
        cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr")
    for name in ("v_again", "soft", "type", "null", "refs", "v@ref", "v@complex"):
        assert any(f"'/{name}'" in str(each.message) for each in caught), name
    group = zarr.open_group(tmp_path / "a.zarr")
    assert sorted(group) == ["text", "v"]
    assert (group["text"][:].tolist(), dict(group["v"].attrs)) == (["é", "b"], {"kept": "text"})


@pytest.mark.parametrize(
    ("name", "renamed"), [("..", "_."), ("zarr.json", "zarr.json_"), ("a\\..\n", "a_.._")]
)
def test_no_name_leads_out_of_the_store(tmp_path, name, renamed):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group(name)["v"] = [1, 2]
    with pytest.warns(ChunkwrightWarning, match="renamed these objects"):
        cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", verify=True)
    assert zarr.open_group(tmp_path / "a.zarr")[renamed]["v"][:].tolist() == [1, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "a.zarr"]


@pytest.mark.parametrize("arrays", [{"ragged": h5py.vlen_dtype("i4")}, {"a\n": "i4", "a_": "i4"}])
def test_what_would_lose_values_is_refused(tmp_path, arrays):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, dtype in arrays.items():
            file.create_dataset(name, (2,), dtype)
    with pytest.raises(cw.errors.UnsupportedError, match=f"'/{name}'"):
        cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


def test_codecs_map_to_ones_that_the_targets_readers_have(tmp_path):
    cw.rechunk(write_awkward(tmp_path / "a.nc"), tmp_path / "a.zarr")
    assert "Zstd" in repr(zarr.open_array(tmp_path / "a.zarr/packed").compressors)
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert file["packed"].compression == "gzip"


def test_notes_yield_to_later_changes_and_a_newer_version_is_refused(tmp_path):
    cw.rechunk(write_awkward(tmp_path / "a.nc"), tmp_path / "a.zarr")
    group = zarr.open_group(tmp_path / "a.zarr", mode="r+", use_consolidated=False)
    group.attrs["n"] = 300.5
    group["inner/v"].resize((5, 4))
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.nc")
    with open_undecoded(tmp_path / "b.nc") as nc:
        assert (nc.n, nc["inner/v"].dimensions, nc["inner/v"].shape) == (
            300.5,
            ("time", "z"),
            (5, 4),
        )
    group.attrs["_nc_chunkwright"] = {"version": 3}
    with pytest.raises(cw.errors.FormatError, match="Upgrade"):
        cw.rechunk(tmp_path / "a.zarr", tmp_path / "c.nc")


def test_text_that_is_not_utf8_is_copied_from_classic_as_it_is(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as nc:
        nc.units = b"\xb0C"
    cw.rechunk(tmp_path / "a.nc", tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as nc:
        assert nc.getncattr("units", encoding="latin-1") == "°C"
