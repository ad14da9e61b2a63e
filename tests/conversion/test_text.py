"""Text, records and attribute types on their way through Zarr, as the stock libraries see them."""

import ctypes
import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import zarr

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
both_formats = pytest.mark.parametrize("zarr_format", [2, 3])

UTF8, ASCII = h5py.string_dtype(), h5py.string_dtype("ascii")
LONG = "é" * 100_000
TEXTS = {
    "utf8": np.array(["a", "", "żółw", LONG], UTF8),
    "ascii": np.array([[b"a", b""], [b"bc", b"d "]], ASCII),
    "fixed": np.array([b"abcde", b"", b"a"], "S5"),
    "fixed_utf8": np.array(["é".encode(), b""], h5py.string_dtype("utf-8", 4)),
    "scalar_utf8": np.array("é", UTF8),
    "scalar_ascii": np.array(b"2020-01-01", ASCII),
    "scalar_fixed": np.array(b"abc"),
    "blank_utf8": np.array("", UTF8),
    "blank_ascii": np.array(b"", ASCII),
    "none": np.empty((0, 2), UTF8),
}
LATIN = {
    "latin_utf8": np.array([b"ok"] * 40 + [b"caf\xe9"], UTF8),
    "latin_ascii": np.array([b"caf\xe9"], ASCII),
    "latin_fixed": np.array([b"caf\xe9"]),
    "latin_scalar": np.array(b"caf\xe9", UTF8),
}
RECORDS = {
    "flat": np.array(
        [("żółw", b"x", 1.5), ("", b"yz", 2)], [("a", UTF8), ("b", ASCII), ("c", "f4")]
    ),
    "nested": np.array([(1, ("é", b"ab"))], [("n", ">i2"), ("in", [("a", UTF8), ("b", "S3")])]),
    "arrays": np.array([(["a", "bcd"], [[1, 2]])], [("t", UTF8, (2,)), ("m", "u1", (1, 2))]),
    "numbers": np.array([((1, 2), 3)], [("in", [("x", "i1"), ("y", "f8")]), ("z", "i4")]),
    "scalar": np.array(("abc", 1), [("a", UTF8), ("n", "i4")]),
    "none": np.empty(0, [("a", UTF8)]),
}
ATTRIBUTES = {
    **{kind: np.dtype(kind).type(7) for kind in ("i1", "u1", "i2", "u4", "i8", "u8", "f4", "f8")},
    "scale_factor": np.float32(0.1),
    "largest": np.uint64(2**64 - 1),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0], "f4"),
    "nan": np.float64("nan"),
    "no_numbers": np.zeros(0, "i2"),
    "str": "żółw",
    "blank": "",
    "looks_like_json": "[1]",
    "long": LONG,
    "strs": np.array(["a", "", "é"], UTF8),
}
HDF5_ATTRIBUTES = {
    "f2": np.float16(0.5),
    "bool": np.True_,
    "bools": np.array([True, False]),
    "no_bools": np.zeros(0, bool),
    "one": np.array([3], "i4"),
    "one_double": np.array([3.0]),
    "one_str": np.array(["a"], UTF8),
    "matrix": np.eye(2, dtype="f4"),
    "no_rows": np.zeros((0, 3)),
    "no_strs": np.empty(0, UTF8),
    "str_matrix": np.array([["a"], ["b"]], UTF8),
    "null": h5py.Empty("f4"),
    "null_text": h5py.Empty("S1"),
    "bytes": np.bytes_(b"abc"),
    "blank_bytes": np.bytes_(b""),
    "utf8_bytes": np.bytes_("é".encode()),
    "utf8_list": np.array(["é".encode(), b""], h5py.string_dtype("utf-8", 3)),
    "bytes_list": np.array([b"a", b"bcd"]),
    "nul": np.bytes_(b"a\0b"),
    "latin_bytes": np.bytes_(b"\xb0C"),
    "latin_str": np.array(b"\xb0C", UTF8),
    "latin_list": np.array([b"\xb0C", b"K"], UTF8),
}


def convert(source, target, **options):
    """The warnings of a verified conversion, as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cw.errors.ChunkwrightWarning)
        cw.rechunk(source, target, verify=True, **options)
    return "\n".join(str(each.message) for each in caught)


def write_hdf5(path, arrays, attrs=()):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, dtype=values.dtype)
        file.attrs.update(attrs)
    return path


def plain(value):
    """Nested lists, with all text as bytes."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def exact(dtype):
    if dtype.base.names:
        return [(name, exact(dtype.base[name])) for name in dtype.base.names], dtype.shape
    return dtype.base.str, h5py.check_string_dtype(dtype.base), dtype.shape


def assert_same_arrays(first, second):
    with h5py.File(first) as a, h5py.File(second) as b:
        for name, old in a.items():
            assert (name, exact(b[name].dtype), b[name].shape) == (
                name,
                exact(old.dtype),
                old.shape,
            )
            assert plain(b[name][()]) == plain(old[()])


def typed(attrs):
    return {name: (type(v), getattr(v, "dtype", None), repr(v)) for name, v in attrs.items()}


@both_formats
def test_text_goes_to_zarr_and_comes_back_as_it_was(tmp_path, zarr_format):
    source = write_hdf5(tmp_path / "a.h5", TEXTS | LATIN)
    said = convert(source, tmp_path / "a.zarr", zarr_format=zarr_format)
    assert said.endswith("must be: '/latin_scalar', '/latin_utf8'")
    for name, values in (TEXTS | LATIN).items():
        assert plain(zarr.open_array(tmp_path / "a.zarr" / name)[...]) == plain(values), name
    convert(tmp_path / "a.zarr", tmp_path / "b.zarr", zarr_format=5 - zarr_format)
    assert not convert(tmp_path / "b.zarr", tmp_path / "b.h5")
    assert_same_arrays(source, tmp_path / "b.h5")


@pytest.mark.parametrize("via", ["a.h5", "a.zarr"])
def test_netcdf4_reads_all_text_but_what_a_warning_names(tmp_path, via):
    convert(write_hdf5(tmp_path / "a.h5", TEXTS | LATIN), tmp_path / "a.zarr")
    said = convert(tmp_path / via, tmp_path / "a.nc")
    (line,) = [line for line in said.splitlines() if "not UTF-8" in line]
    assert line.endswith(": " + ", ".join(f"'/{name}'" for name in sorted(LATIN)))
    with netCDF4.Dataset(tmp_path / "a.nc") as nc:
        for name, values in TEXTS.items():
            assert plain(nc[name][...]) == plain(values), name


@both_formats
def test_records_are_readable_in_zarr_and_come_back_as_they_were(tmp_path, zarr_format):
    source = write_hdf5(tmp_path / "a.h5", RECORDS)
    said = convert(source, tmp_path / "a.zarr", zarr_format=zarr_format)
    assert "fixed length" in said
    assert "one field for each value" in said
    group = zarr.open_group(tmp_path / "a.zarr")
    assert group["flat"][...].tolist() == [("żółw", b"x", 1.5), ("", b"yz", 2)]
    assert group["arrays"].dtype.names == ("t[0]", "t[1]", "m[0][0]", "m[0][1]")
    assert group["arrays"][...].tolist() == [("a", "bcd", 1, 2)]
    nested = {2: (1, "é", b"ab"), 3: (1, ("é", b"ab"))}[zarr_format]
    assert group["nested"][...].tolist() == [nested]
    convert(tmp_path / "a.zarr", tmp_path / "b.zarr", zarr_format=5 - zarr_format)
    assert not convert(tmp_path / "b.zarr", tmp_path / "b.h5")
    assert_same_arrays(source, tmp_path / "b.h5")


@both_formats
def test_an_array_type_is_a_record_in_zarr(tmp_path, zarr_format):
    cells = {"t": (UTF8, [["é", ""]]), "s": ("S2", [[b"ab", b"c"]]), "n": ("i2", [[1, 2]])}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, (item, values) in cells.items():
            file.create_dataset(name, (2,), np.dtype((item, (2,))))[:] = np.array(values * 2, item)
    assert "one field" in convert(tmp_path / "a.h5", tmp_path / "a.zarr", zarr_format=zarr_format)
    for name, (_, values) in cells.items():
        assert plain(zarr.open_array(tmp_path / "a.zarr" / name)[...]) == plain(values * 2)
    assert not convert(tmp_path / "a.zarr", tmp_path / "b.h5")
    assert_same_arrays(tmp_path / "a.h5", tmp_path / "b.h5")


def test_text_in_a_record_is_characters_in_netcdf(tmp_path):
    source = write_hdf5(tmp_path / "a.h5", {"flat": RECORDS["flat"]})
    assert "fixed length" in convert(source, tmp_path / "a.nc")
    convert(tmp_path / "a.nc", tmp_path / "a.zarr")
    convert(tmp_path / "a.zarr", tmp_path / "b.nc")
    assert plain(zarr.open_array(tmp_path / "a.zarr/flat")[...]) == plain(RECORDS["flat"])
    for name in "a.nc", "b.nc":
        with netCDF4.Dataset(tmp_path / name) as nc:
            assert plain(nc["flat"][...]) == plain(RECORDS["flat"])


@both_formats
def test_zarrs_own_records_with_text_go_to_hdf5(tmp_path, zarr_format):
    rows = np.array([("żółw", 1), ("", 2)], [("gene", "U4"), ("n", "i2")])
    zarr.create_array(tmp_path / "a.zarr", name="v", data=rows, zarr_format=zarr_format)
    assert not convert(tmp_path / "a.zarr", tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert plain(file["v"][...]) == plain(rows)


def test_the_longest_text_is_found_wherever_it_lies(tmp_path):
    dtype = np.dtype([("a", UTF8)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (90, 70), dtype, chunks=(40, 30))[89, 69] = ("the last",)
    convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert zarr.open_array(tmp_path / "a.zarr/v")[89, 68:].tolist() == [("",), ("the last",)]


def test_unwritten_records_with_text_read_as_h5py_reads_them(tmp_path):
    dtype = np.dtype([("n", "i4"), ("names", UTF8, 2), ("site", [("code", UTF8)])])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (6,), dtype, chunks=(2,))[5] = (1, ["a", "b"], ("c",))
    convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    convert(tmp_path / "a.zarr", tmp_path / "b.h5")
    with h5py.File(tmp_path / "a.h5") as first, h5py.File(tmp_path / "b.h5") as second:
        assert plain(second["v"][...]) == plain(first["v"][...])


def test_a_record_with_text_keeps_the_fill_that_a_c_program_chose(tmp_path):
    dtype = np.dtype([("n", "i8"), ("text", UTF8)])
    type_id, dcpl = (
        h5py.h5t.py_create(dtype, logical=True),
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
    )
    text = ctypes.c_char_p(b"none")
    cell = np.array([7, ctypes.cast(text, ctypes.c_void_p).value])
    handles = [ctypes.c_int64(each.id) for each in (dcpl, type_id)]
    ctypes.CDLL(h5py.h5p.__file__).H5Pset_fill_value(*handles, ctypes.c_void_p(cell.ctypes.data))
    dcpl.set_chunk((1,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"v", type_id, h5py.h5s.create_simple((2,)), dcpl)
        file["v"][1] = (1, "one")
        assert file["v"][0].tolist() == (7, b"none")
    convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert zarr.open_array(tmp_path / "a.zarr/v")[...].tolist() == [(7, "none"), (1, "one")]


@both_formats
def test_hdf5_attributes_come_back_in_their_types(tmp_path, zarr_format):
    source = write_hdf5(tmp_path / "a.h5", {}, ATTRIBUTES | HDF5_ATTRIBUTES)
    said = convert(source, tmp_path / "a.zarr", zarr_format=zarr_format)
    assert "'/@latin_bytes', '/@latin_list', '/@latin_str', '/@nul'" in said
    attrs = zarr.open_group(tmp_path / "a.zarr").attrs
    assert (attrs["bytes"], attrs["one"], attrs["latin_str"]) == ("abc", [3], "\ufffdC")
    convert(tmp_path / "a.zarr", tmp_path / "b.zarr", zarr_format=5 - zarr_format)
    assert not convert(tmp_path / "b.zarr", tmp_path / "b.h5")
    with h5py.File(source) as a, h5py.File(tmp_path / "b.h5") as b:
        assert typed(b.attrs) == typed(a.attrs)


@pytest.mark.parametrize("via", ["a.h5", "a.zarr"])
def test_hdf5_attributes_reach_netcdf_or_are_named(tmp_path, via):
    convert(write_hdf5(tmp_path / "a.h5", {}, ATTRIBUTES | HDF5_ATTRIBUTES), tmp_path / "a.zarr")
    said = convert(tmp_path / via, tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as nc:
        assert set(nc.ncattrs()) == {*ATTRIBUTES, *HDF5_ATTRIBUTES}
        assert (nc.scale_factor.dtype, nc.bytes_list, nc.null_text) == ("f4", ["a", "bcd"], "")
    for name in "bool", "matrix", "str_matrix":
        assert f"'/@{name}'" in said


@both_formats
def test_netcdf_attributes_come_back_in_their_types(tmp_path, zarr_format):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as nc:
        nc.setncatts(ATTRIBUTES | {"strs": ["a", "", "é"], "latin": b"\xb0C"})
    convert(tmp_path / "a.nc", tmp_path / "a.zarr", zarr_format=zarr_format)
    assert not convert(tmp_path / "a.zarr", tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as a, netCDF4.Dataset(tmp_path / "b.nc") as b:
        assert typed(b.__dict__) == typed(a.__dict__)
        assert b.getncattr("latin", encoding="latin-1") == "°C"


def test_notes_take_a_new_version_only_if_they_need_it_and_yield_to_later_changes(tmp_path):
    source = write_hdf5(tmp_path / "a.h5", {"g/v": RECORDS["flat"]}, {"a": np.bytes_(b"abc")})
    convert(source, tmp_path / "a.zarr")
    group = zarr.open_group(tmp_path / "a.zarr", use_consolidated=False)
    assert [each.attrs["_nc_chunkwright"]["version"] for each in (group, group["g"])] == [1, 2]
    group.attrs["a"] = "longer now"
    rows = np.array([("a", b"b", 0.1)], [("a", "U1"), ("b", "S1"), ("c", "f8")])
    group["g"].create_array("v", data=rows, overwrite=True)
    convert(tmp_path / "a.zarr", tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert (file.attrs["a"], plain(file["g/v"][...])) == ("longer now", plain(rows))


def test_cells_too_large_for_an_hdf5_fill_are_converted_and_joined(tmp_path):
    text = np.array([b"a" * 70_000, b"b"])
    records = np.array([(text[0], 1), (b"", 2)], [("a", text.dtype), ("n", "i2")])
    source = write_hdf5(tmp_path / "a.h5", {"text": text, "records": records})
    convert(source, tmp_path / "a.zarr")
    convert(tmp_path / "a.zarr", tmp_path / "b.h5")
    convert(tmp_path / "a.zarr", tmp_path / "b.nc")
    assert_same_arrays(source, tmp_path / "b.h5")
    convert([source, tmp_path / "b.h5"], tmp_path / "both.h5", concat=0)
    with h5py.File(tmp_path / "both.h5") as file:
        assert file["text"][:].tolist() == text.tolist() * 2


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_pandas_reads_its_file_after_a_trip_through_zarr(tmp_path, layout):
    frame = pd.DataFrame({"a": np.arange(50) % 7, "b": 1.5})
    frame.to_hdf(tmp_path / "a.h5", key="d", format=layout, data_columns=True)
    convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    convert(tmp_path / "a.zarr", tmp_path / "b.h5")
    pd.testing.assert_frame_equal(pd.read_hdf(tmp_path / "b.h5"), frame)
    if layout == "table":
        assert len(pd.read_hdf(tmp_path / "b.h5", where="a == 3")) == 7
