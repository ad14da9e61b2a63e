"""Links, moves, copies, fields, scales, typed attributes and stored chunks, as others read them."""

import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

import chunkwright as cw
from chunkwright import errors

X = np.arange(24, dtype="i4").reshape(4, 6)


@pytest.fixture
def path(tmp_path):
    with cw.open(tmp_path / "a é.h5", "w", durable=False) as f:
        f.create_array("g/a", X, chunks=(2, 3), compression="gzip", attrs={"units": "K"})
    return tmp_path / "a é.h5"


def test_links_are_those_of_h5py(path):
    with h5py.File(path.parent / "other.h5", "w") as other:
        other["b"] = [1, 2]
    with cw.open(path, "r+") as f:
        f.link("new/härd", f["g/a"])
        f["g"].link("soft", "a", soft=True)
        f.link("nowhere", "/no", soft=True)
        f.link("far", "/b", file="other.h5")
        f["copied"] = f["g/a"]
        f["new/härd"][0, 0] = -1
        assert f["g/soft"][0, 0] == -1
        assert f["far"][...].tolist() == [1, 2]
        assert f.links() == {"nowhere": ("/no", None), "far": ("/b", "other.h5")}
        with pytest.raises(errors.ExistsError):
            f.link("nowhere", "g")
        with pytest.raises(errors.MissingObjectError):
            f.link("x", "absent")
        with pytest.raises(errors.UnsupportedError, match="another file"):
            f.link("deep/x", "far")
        assert "deep" not in f
    with h5py.File(path) as f:
        assert f["new/härd"] == f["g/a"] != f["copied"]
        assert (f["g/a"][0, 0], f["copied"][0, 0]) == (-1, 0)
        assert f.get("g/soft", getlink=True).path == "a"
        assert f.get("far", getlink=True).filename == "other.h5"


def test_a_rollback_undoes_every_edit(path):
    before = path.read_bytes()
    with cw.open(path, "r+") as f:
        f.link("hard", "g/a")
        f.copy("g", "h").copy("a", "b")
        f["g/a"].attach_scale(0, f.create_array("t", np.arange(4)))
        f["g/a"].write_chunk((0, 0), f["g/a"].read_chunk((1, 1))[0])
        f.move("g", "moved")
        f.rollback()
        assert list(f) == ["g"]
    assert path.read_bytes() == before


def test_moves_and_copies_keep_values_layout_and_attributes(place):
    with place.create() as f:
        options = {"chunks": (2, 3), "compression": "gzip:2", "dims": ("y", "x"), "fill_value": 7}
        f.create_array("g/a", X, attrs={"units": "K"}, **options)
        f["g"].attrs["title"] = "t"
        f.commit()
        f["g/a"][0, 0] = 99  # Still held in memory.
        f.copy("g", "g/inner/h")
        f.move("g/inner", "top")
        f["g"].move("a", "b")
        f["g/b"][1, 1] = -1
        with pytest.raises(errors.OptionError, match="into itself"):
            f.move("g", "g/x")
        with pytest.raises(errors.ExistsError):
            f.move("g", "top")
        with pytest.raises(errors.MissingObjectError):
            f.move("absent", "x")
    expected = np.where(X == 0, 99, X)
    assert np.array_equal(place.stock("top/h/a"), expected)
    assert np.array_equal(place.stock("g/b"), np.where(X == 7, -1, expected))
    with cw.open(place.path) as old, place.create() as f:
        assert sorted(a.name for a in old.arrays()) == ["/g/b", "/top/h/a"]
        a = f.copy(old["top"], "again")["h/a"]
        assert (a.chunks, a.compression, a.dims, a.fill_value) == tuple(options.values())
        assert (a.attrs["units"], f["again/h"].attrs["title"]) == ("K", "t")
    assert np.array_equal(place.stock("again/h/a"), expected)


def test_a_group_is_not_moved_into_itself_through_a_link(path):
    with cw.open(path, "r+") as f:
        f.link("s", "/g", soft=True)
        with pytest.raises(errors.OptionError, match="into itself"):
            f.move("g", "s/new/x")
        f.move("s", "t")
        assert (list(f["g"]), f.links()) == (["a"], {"t": ("/g", None)})


def test_links_and_scales_are_refused_outside_hdf5(tmp_path):
    for name in ("a.nc", "a.zarr"):
        with cw.open(tmp_path / name, "w") as f:
            a = f.create_array("a", [1])
            for edit in (lambda: f.link("b", "a"), a.make_scale):
                with pytest.raises(errors.UnsupportedError, match="plain HDF5"):
                    edit()
            assert f.links() == {}


def test_scales_follow_copies_and_deletions(path):
    with cw.open(path, "r+") as f:
        a = f["g/a"]
        a.attach_scale(0, f.create_array("time", np.arange(4)))
        f.create_array("g/x", np.arange(6)).make_scale("across")
        a.attach_scale(-1, "x")
        a.attach_scale(1, "x")
        assert a.dims == ("time", "x")
        assert a.scales == ((f["time"],), (f["g/x"],))
        with pytest.raises(errors.OptionError, match="is a scale"):
            f["time"].attach_scale(0, "g/x")
        with pytest.raises(errors.OptionError, match="not a scale"):
            a.detach_scale(0, "x")
        f.copy("g", "h")
        f.copy("g", "i")["a"].detach_scale("time", f["time"])
        del f["i/x"]
    with cw.open(path) as old, cw.open(path.parent / "b.h5", "w") as f:
        f.copy(old["g"], "g")

    def scales(array):
        return [[scale.name for scale in axis.values()] for axis in array.dims]

    with h5py.File(path) as f, h5py.File(path.parent / "b.h5") as other:
        assert f["g/a"].dims[1].keys() == ["across"]
        assert scales(f["h/a"]) == [["/time"], ["/h/x"]]
        assert scales(f["i/a"]) == [[], []]
        assert scales(other["g/a"]) == [[], ["/g/x"]]
        assert len(f["time"].attrs["REFERENCE_LIST"]) == 2


def test_references_are_not_copied_to_another_file(path):
    with h5py.File(path, "r+") as f:
        f["g"].attrs["best"] = f["g/a"].ref
        f["g"].create_dataset("refs", data=[f.ref, f["g/a"].ref], dtype=h5py.ref_dtype)
    with cw.open(path, "r+") as old, cw.open(path.parent / "b.h5", "w") as f:
        with pytest.raises(errors.UnsupportedError, match="references"):
            f.copy(old["g"], "g")
        old.copy("g", "h")
    with h5py.File(path) as f:
        assert f[f["h"].attrs["best"]].name == "/g/a"
        assert [f[each].name for each in f["h/refs"]] == ["/", "/g/a"]


@pytest.mark.parametrize("length", [6, 300_000])
def test_fields_are_written_as_numpy_writes_them(path, length):
    twin = np.zeros((2, length), [("x", "f4"), ("n", "i2"), ("v", "u1", 3)])
    with cw.open(path, "r+") as f:
        a = f.create_array("r", twin)
        a["x"] = twin["x"] = np.arange(length)
        a[1, 2:, "n"] = twin["n"][1, 2:] = 5
        a["v", :, ::-2] = twin["v"][:, ::-2] = [1, 2, 3]
        a[:, 1:, "n", "x"] = twin[["n", "x"]][:, 1:] = (8, 0.5)
        a[0, 0, "v"] = twin["v"][0, 0] = 9
        a[:, [0, 3], "n"] = twin["n"][:, [0, 3]] = [-1, -2]
        assert np.array_equal(a[1, :4, "x"], twin["x"][1, :4])
        with pytest.raises(errors.SelectionError, match="no field 'y'"):
            a[0, "y"] = 1
        with pytest.raises(errors.DataError):
            a["x"] = [1, 2, 3, 4]
    with h5py.File(path) as f:
        assert np.array_equal(f["r"], twin)


def test_cells_of_variable_length_are_written_alone_and_in_fields(path):
    ragged = h5py.vlen_dtype("i4")
    with cw.open(path, "r+") as f:
        a = f.create_array("v", shape=3, dtype=ragged)
        a[0], a[1:] = [1, 2, 3], [[4], [5, 6]]
        r = f.create_array("r", shape=2, dtype=[("s", h5py.string_dtype()), ("v", ragged)])
        r["v"] = [[1], [2, 3]]
        r[0, "v"], r[1, "s"] = [7, 8, 9], "é"
    with h5py.File(path) as f:
        assert [each.tolist() for each in f["v"]] == [[1, 2, 3], [4], [5, 6]]
        assert [(s.decode(), v.tolist()) for s, v in f["r"]] == [("", [7, 8, 9]), ("é", [2, 3])]


def test_attributes_take_the_type_asked_for(path):
    colours = h5py.enum_dtype({"red": 0, "blue": 1}, "u1")
    cases = [(1, ">f4"), ([1, 2], "u2"), ("é", "S8"), ("é", h5py.string_dtype("utf-8", 4))]
    cases += [
        (1, colours),
        ("x", h5py.string_dtype("ascii")),
        ([[1], [2, 3]], h5py.vlen_dtype("i2")),
    ]
    with cw.open(path, "r+") as f:
        for number, (value, dtype) in enumerate(cases):
            f.attrs.create(str(number), value, dtype=dtype)
        for value, dtype in [(1.5, "i4"), (np.int64(300), "u1"), ("long", "S2"), (1e99, "f4")]:
            with pytest.raises(errors.DataError):
                f.attrs.create("0", value, dtype=dtype)
    with h5py.File(path) as f:
        for number, (_, dtype) in enumerate(cases):
            wanted = h5py.h5t.py_create(np.dtype(dtype), logical=True)
            assert f.attrs.get_id(str(number)).get_type() == wanted, dtype
        assert (f.attrs["0"], f.attrs["2"].decode(), f.attrs["6"][1].tolist()) == (1, "é", [2, 3])


def test_a_stored_chunk_goes_in_as_it_is(place):
    with place.create() as f:
        a = f.create_array("a", X, chunks=(2, 4), compression="gzip")
        b = f.create_array("b", shape=X.shape, dtype="i4", chunks=(2, 4), compression="gzip")
        assert b.read_chunk((0, 0)) is None
        b[0, 0] = 5  # Held in memory, and then replaced.
        for where in np.ndindex(a.blocks.shape):
            b.write_chunk(where, *a.read_chunk(where))
            assert b.read_chunk(where) == a.read_chunk(where)
        with pytest.raises(errors.DataError, match="no chunk of"):
            b.write_chunk((0, 0), zlib.compress(b"short"))
        with pytest.raises(errors.SelectionError, match="Count in chunks"):
            b.write_chunk((2, 4), b"x")
        assert np.array_equal(b, X)
    assert np.array_equal(place.stock("b"), X)


@pytest.mark.parametrize("options", [hdf5plugin.Bitshuffle(), hdf5plugin.Zfp(reversible=True)])
def test_chunks_that_h5py_compressed_are_stored_with_their_masks(path, options):
    with h5py.File(path, "r+") as f:
        payload = f.create_dataset("a", data=X, chunks=X.shape, **options).id.read_direct_chunk(
            (0, 0)
        )[1]
        f.create_dataset("b", (8, 6), "i4", chunks=X.shape, **options)
    with cw.open(path, "r+") as f:
        f["b"].write_chunk((0, 0), payload)
        f["b"].write_chunk((1, 0), -X, filter_mask=1)
        assert f["b"].read_chunk((0, 0)) == (payload, 0)
        assert np.array_equal(f["b"], [*X, *-X])
    with h5py.File(path) as f:
        assert np.array_equal(f["b"], [*X, *-X])


SWMR_WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as f:
    a = f.create_dataset("a", (0,), "i8", maxshape=(None,), chunks=(7,), compression="gzip")
    f.swmr_mode = True
    print(flush=True)
    for line in sys.stdin:
        start = len(a)
        a.resize((int(line),))
        a[start:] = range(start, len(a))
        a.flush()
        print(flush=True)
"""


def test_a_reader_follows_an_swmr_writer(tmp_path):
    command = [sys.executable, "-c", SWMR_WRITER, tmp_path / "a.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with cw.open(tmp_path / "a.h5") as f:
            a, seen = f["a"], 0
            for length in (3, 5, 100, 6000):
                assert a.shape == (seen,)
                writer.stdin.write(b"%d\n" % length)
                writer.stdin.flush()
                writer.stdout.readline()
                a.refresh()
                assert (a[-1], a[...].tolist()) == (length - 1, list(range(seen := length)))
            writer.communicate()
            f.refresh()
            assert a[-1] == 5999
