"""`verify` finds each kind of difference and of damage, and sees none where there is none."""

import json
import shutil
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command
from support.made_up import FEATURES, add_raw, field

import chunkwright as cw


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "a.h5", tmp_path / "b.h5"


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return path


def replace(group, name, value):
    del group[name]
    group[name] = value


def recreate(file, name, **options):
    values = file[name][...]
    del file[name]
    file.create_dataset(name, data=values, **options)


def assign(array, index, value):
    array[index] = value


# The file to start from, a change, and the path, kind and words of what must be reported.
_CHANGES = [
    ("links", lambda f: f.create_group("new"), "/new", "structure", "only in the second"),
    ("links", lambda f: f.id.unlink(b"gone"), "/gone", "structure", "first"),
    ("links", lambda f: replace(f, "a", field()), "/b/c/array", "link", "another name for '/a'"),
    ("links", lambda f: replace(f, "soft", h5py.SoftLink("/b")), "/soft", "link", "'/b'"),
    ("links", lambda f: replace(f, "soft", f["b/c"]), "/soft", "link", "a hard link"),
    ("links", lambda f: replace(f, "dangling", h5py.SoftLink("/x")), "/dangling", "link", "'/x'"),
    ("empties", lambda f: replace(f, "scalar", np.float32(0)), "/scalar", "values", "-0.0"),
    ("empties", lambda f: replace(f, "scalar", np.float64(-0.0)), "/scalar", "type", "float64"),
    ("empties", lambda f: replace(f, "null", np.zeros(0, "i2")), "/null", "shape", "null"),
    (
        "empties",
        lambda f: replace(f, "none", f["/"].create_group(None)),
        "/none",
        "structure",
        "group",
    ),
    ("empties", lambda f: recreate(f, "bounded"), "/bounded", "shape", "(20, None)"),
    ("empties", lambda f: recreate(f, "unwritten"), "/unwritten", "fill", "nan"),
    ("empties", lambda f: assign(f["unwritten"], (9, 2), 4), "/unwritten", "values", "nan"),
    ("attributes", lambda f: f.attrs.modify("a3", 1), "/", "attribute", "'a3' is 26"),
    ("attributes", lambda f: f.attrs.create("a3", 26), "/", "attribute", "int8"),
    ("attributes", lambda f: f.attrs.create("a3", [26], dtype="i1"), "/", "attribute", "shape"),
    ("attributes", lambda f: f.attrs.pop("huge"), "/", "attribute", "only in the first"),
    ("attributes", lambda f: h5py.h5o.set_comment(f.id, b"hm"), "/", "attribute", "comment"),
    ("variable_lengths", lambda f: assign(f["words"], (7, 2), "?"), "/words", "values", "[7, 2]"),
    ("variable_lengths", lambda f: assign(f["sparse"], (9, 9), "?"), "/sparse", "values", "'?'"),
    (
        "variable_lengths",
        lambda f: assign(f["ragged"], 3, [0, 1]),
        "/ragged",
        "values",
        "[0, 1, 2]",
    ),
    (
        "variable_lengths",
        lambda f: recreate(f, "ascii", dtype=h5py.string_dtype()),
        "/ascii",
        "type",
        "UTF-8",
    ),
    ("references", lambda f: assign(f["objects"], 1, f.ref), "/objects", "values", "to '/z'"),
    (
        "references",
        lambda f: assign(f["regions"], 0, f["z/array"].regionref[1]),
        "/regions",
        "values",
        "1:2, 0:12",
    ),
    ("committed_types", lambda f: recreate(f, "a"), "/a", "type", "named type"),
    (
        "dimension_scales",
        lambda f: f["a/array"].dims[0].attach_scale(f["x"]),
        "/a/array",
        "attribute",
        "DIMENSION_LIST",
    ),
]


@pytest.mark.parametrize(("name", "change", "path", "kind", "words"), _CHANGES)
def test_a_change_is_named(paths, name, change, path, kind, words):
    shutil.copy(FEATURES[name](paths[0]), paths[1])
    with h5py.File(paths[1], "r+") as file:
        change(file)
    report = cw.verify(*paths)
    assert not report and not cw.verify(*reversed(paths))
    first = report.differences[0]
    assert (first.path, first.kind) == (path, kind)
    assert words in first.message


def test_nans_are_told_apart_by_their_bits(paths):
    nans = np.array([0x7FC00000, 0x7FC00001], "u4").view("f4")
    assert cw.verify(write(paths[0], nans), write(paths[1], nans, chunks=(1,)))
    assert cw.verify(paths[0], write(paths[1], nans[[0, 0]])).differences[0].index == (1,)


def test_padding_is_not_content(paths):
    record = np.dtype([("a", "u1"), ("b", "u4")], align=True)
    for path, padding in zip(paths, (0, 0xEE), strict=True):
        with h5py.File(path, "w") as file:
            cells = np.array([[1, padding, padding, padding, 2, 0, 0, 0]], "u1")
            add_raw(file, b"x", h5py.h5t.py_create(record), cells)
    assert cw.verify(*paths)


_boxes = st.lists(
    st.tuples(st.integers(0, 399), st.integers(0, 299), st.integers(0, 2)), max_size=4
)
_chunks = st.none() | st.tuples(st.integers(20, 400), st.integers(20, 300))


@settings(max_examples=25)
@given(_boxes, st.tuples(_boxes, _chunks, st.booleans()), st.tuples(_boxes, _chunks, st.booleans()))
def test_the_first_index_is_numpys_however_the_arrays_are_stored(tmp_path_factory, shared, a, b):
    folder, arrays = tmp_path_factory.mktemp("verify"), []
    for name, (own, chunks, fill) in {"a.h5": a, "b.h5": b}.items():
        with h5py.File(folder / name, "w") as file:
            array = file.create_dataset("x", (400, 300), "f4", chunks=chunks, fillvalue=fill)
            for row, column, value in shared + own:
                array[row : row + 70, column : column + 70] = value
            arrays.append(array[...])
    found = [
        d for d in cw.verify(folder / "a.h5", folder / "b.h5").differences if d.kind == "values"
    ]
    differing = np.argwhere(arrays[0] != arrays[1]).tolist()
    assert [list(each.index) for each in found] == differing[:1]
    if len(differing) > 1:
        assert f"{len(differing) - 1:,} more" in found[0].message


def test_maps_meet_series_in_less_memory_than_the_array_takes(paths):
    values = np.arange(200 * 200 * 250, dtype="f4").reshape(200, 200, 250)
    write(paths[0], values, chunks=(1, 200, 250))
    values[150, 3, 4] = values[151, 0, 0] = -1
    write(paths[1], values, chunks=(200, 10, 10))
    assert cw.verify(*paths, memory="25MB", threads=1).differences[0].index == (150, 3, 4)
    with pytest.raises(cw.Error, match=r"cannot compare '/x'.*Raise memory"):
        cw.verify(*paths, memory="1MB")


def write_netcdf(path, format, last=3.0, units="K"):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("time", None)
        file.createVariable("t", "f4", ("time",), fill_value=-1)[:] = [1, 2, last]
        file["t"].setncatts({"units": units, "valid_max": np.int16(9)})
    return path


@pytest.mark.parametrize("name", ["b.nc", "b.zarr"])
def test_formats_are_compared_by_what_they_mean(tmp_path, name):
    source = write_netcdf(tmp_path / "a.nc", "NETCDF3_CLASSIC")
    cw.rechunk(source, copy := tmp_path / name)
    assert cw.verify(source, copy) and cw.verify(copy, source)
    other = write_netcdf(tmp_path / "c.nc", "NETCDF3_CLASSIC", last=4.0, units="C")
    assert [str(each) for each in cw.verify(other, copy).differences] == [
        "/t: the value at [2] is 4.0 in the first file and 3.0 in the second",
        "/t: attribute 'units' is C in the first file and K in the second",
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file["t"].setncattr("valid_max", np.int32(9)), "int16"),
        (lambda file: file.createDimension("unused", 2), "dimension 'unused'"),
        (lambda file: file.renameDimension("time", "day"), "dimension 'time' is 3 (unlimited)"),
        (lambda file: file.setncattr("title", "new"), "'title' is only in the second"),
    ],
)
def test_netcdf_files_are_compared_as_netcdf_shows_them(tmp_path, change, words):
    a = write_netcdf(tmp_path / "a.nc", "NETCDF4")
    b = write_netcdf(tmp_path / "b.nc", "NETCDF4_CLASSIC")
    assert cw.verify(a, b)
    with netCDF4.Dataset(b, "a") as file:
        change(file)
    assert words in str(report := cw.verify(a, b)) and not report


def damage_chunks(path, *corners):
    with h5py.File(path) as file:
        chunks = [file["x"].id.get_chunk_info_by_coord(corner) for corner in corners]
    with open(path, "r+b") as stream:
        for chunk in chunks:
            stream.seek(chunk.byte_offset + chunk.size // 2)
            stream.write(b"rot!")


@pytest.mark.parametrize(
    "options",
    [{"compression": "gzip"}, {"fletcher32": True}, {"compression": "szip", "fletcher32": True}],
)
def test_every_damaged_chunk_is_named(paths, options):
    good, bad = (write(path, field((40, 30)), chunks=(10, 10), **options) for path in paths)
    damage_chunks(bad, (10, 20), (30, 0))
    assert cw.verify(good)
    assert [each.chunk for each in cw.verify(bad).differences] == [(1, 2), (3, 0)]
    assert "chunk (1, 2), which holds [10:20, 20:30], is damaged" in str(cw.verify(bad))
    assert cw.verify(good, bad).differences[0].kind == "damage"


def test_a_damaged_object_does_not_hide_the_others(paths):
    with h5py.File(write(paths[0], field(), chunks=(5, 6), fletcher32=True), "r+") as file:
        address = h5py.h5o.get_info(file.create_group("group").id).addr
    damage_chunks(paths[0], (5, 0))
    with open(paths[0], "r+b") as stream:
        stream.seek(address)
        stream.write(b"rot!")
    assert [each.path for each in cw.verify(paths[0]).differences] == ["/group", "/x"]


@pytest.mark.parametrize("shards", [None, (20, 30)])
def test_damage_in_zarr_is_named(tmp_path, shards):
    store = tmp_path / "a.zarr"
    zarr.create_array(store, data=field((40, 30)), chunks=(10, 10), shards=shards)
    assert cw.verify(store)
    chunk = store / "c/1/0"
    chunk.write_bytes(b"rot!" + chunk.read_bytes()[4:])
    assert [each.chunk for each in cw.verify(store).differences] == [(2, 0) if shards else (1, 0)]


@pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")
def test_a_dimension_that_netcdf_had_to_rename_is_no_difference(tmp_path):
    with cw.open(tmp_path / "a.zarr", "w") as file:
        for name, length in {"fine": 8, "coarse": 4}.items():
            file.create_array(name, np.ones(length), dims=("x",))
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "a.nc", verify=True)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert len(file.dimensions) == 2
    assert cw.verify(tmp_path / "a.nc", tmp_path / "a.zarr")


def test_the_command_exits_with_1_on_a_difference(paths):
    a, b = write(paths[0], [1, 2, 3]), write(paths[1], [1, 2, 4])
    assert "are equal" in command.run("verify", a, a).stdout
    assert "is intact" in command.run("verify", a).stdout
    assert "/x: the value at [2] is 3" in command.run("verify", a, b, expect=1).stdout
    result = json.loads(command.run("verify", a, b, "--json", expect=1).stdout)
    assert (result["equal"], result["differences"][0]["index"]) == (False, [2])
    assert "nothing.h5" in command.run("verify", a, "nothing.h5", expect=1).stderr


@pytest.mark.parametrize(("count", "length"), [(1, 4_000_000), (2, 4_000_000), (2, 10)])
def test_a_chunk_too_large_for_the_memory_is_refused_before_it_is_read(paths, count, length):
    values = np.random.default_rng(0).random(length)
    path = write(paths[0], values, chunks=(4_000_000,), maxshape=(None,), fletcher32=True)
    assert cw.verify(*[path] * count)
    tracemalloc.start()
    try:
        with pytest.raises(cw.errors.BudgetError, match="Raise memory"):
            cw.verify(*[path] * count, memory="20MB")
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**6
    finally:
        tracemalloc.stop()
