"""Groups, attributes, creation and modes, on every format."""

import h5py
import numpy as np
import pytest
from support.strategies import assert_same, numbered

import chunkwright as cw


def test_groups_arrays_and_attributes_come_back(place):
    values = numbered((6, 8), "f4")
    with place.create() as file:
        file.attrs["title"] = "déjà vu"
        file.create_group("empty/inner").attrs["n"] = 3
        options = {"chunks": {"x": 4}, "dims": ("y", "x"), "attrs": {"units": "K"}}
        file.create_array("model/t2m", values, compression="gzip:2", fill_value=-1, **options)
    np.testing.assert_array_equal(place.stock("model/t2m"), values)
    with cw.open(place.path) as file:
        array = file["model"]["t2m"]
        assert (file.format, sorted(file), list(file["empty"])) == (
            place.format,
            ["empty", "model"],
            ["inner"],
        )
        assert (array.shape, array.dtype, array.chunks, array.dims) == (
            (6, 8),
            "f4",
            (6, 4),
            ("y", "x"),
        )
        assert (array.fill_value, array.attrs["units"]) == (-1, "K")
        assert array.compression.startswith("gzip:2")
        assert (file.attrs["title"], file["empty/inner"].attrs["n"]) == ("déjà vu", 3)
        assert [each.name for each in file.arrays()] == ["/model/t2m"]
        assert_same(np.asarray(array), values)
        assert_same(np.array(list(array)), values)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "f4", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_scalars_and_empty_arrays_work(place, dtype, shape):
    with place.create() as file:
        file.create_array("a", numbered(shape, dtype))
    np.testing.assert_array_equal(place.stock("a"), numbered(shape, dtype))
    with cw.open(place.path) as file:
        assert_same(file["a"][()], numbered(shape, dtype)[()])


@pytest.mark.parametrize(
    "values",
    [
        np.array([True, False]),
        np.array([1 + 2j, 3], "c8"),
        np.array([1, 2], ">i4"),
        np.array([1.5, 2], "f2"),
        np.array([b"ab", b""]),
        np.array([(1, 2.5, b"x"), (2, 0, b"yz")], np.dtype("u1, >f8, S3", align=True)),
    ],
    ids=lambda values: values.dtype.str,
)
def test_hdf5_holds_every_fixed_type(tmp_path, values):
    with cw.open(tmp_path / "a.h5", "w") as file:
        file.create_array("a", values, compression="gzip")
    with h5py.File(tmp_path / "a.h5") as stock, cw.open(tmp_path / "a.h5") as file:
        assert_same(stock["a"][...], values)
        assert_same(file["a"][...], values)
        assert_same(file["a"][1], values[1])


def test_hdf5_holds_text_ragged_rows_and_array_types(tmp_path):
    with cw.open(tmp_path / "a.h5", "w") as file:
        file.create_array("text", ["a", "é", ""])[2] = "later"
        file.create_array("ragged", shape=2, dtype=h5py.vlen_dtype("i4"))[1] = np.arange(3)
        file.create_array("cells", shape=3, dtype="(2,)i2")[1:] = [[1, 2], [3, 4]]
        assert file["cells"][::-1].tolist() == [[3, 4], [1, 2], [0, 0]]
    with h5py.File(tmp_path / "a.h5") as stock:
        assert stock["text"].asstr()[...].tolist() == ["a", "é", "later"]
        assert [row.tolist() for row in stock["ragged"][...]] == [[], [0, 1, 2]]
        assert stock["cells"][...].tolist() == [[0, 0], [1, 2], [3, 4]]


def test_a_petabyte_of_unwritten_array_costs_nothing(place):
    with place.create() as file:
        array = file.create_array("a", shape=(2**24, 2**24), dtype="f4", fill_value=1.0)
        array[-1, -2:] = 5
    with cw.open(place.path) as file:
        assert file["a"][-2:, -3:].tolist() == [[1, 1, 1], [1, 5, 5]]
        assert 2**15 <= np.prod(file["a"].chunks) * 4 <= 2**25
    files = list(place.path.rglob("*")) or [place.path]
    assert sum(each.stat().st_size for each in files) < 2**25


def test_a_new_file_appears_only_when_it_is_committed(place):
    with pytest.raises(ZeroDivisionError), place.create() as file:
        file.create_array("a", numbered((4,)))
        assert not place.path.exists()
        raise ZeroDivisionError
    assert list(place.folder.iterdir()) == []


def test_mode_x_keeps_and_mode_w_replaces_what_is_there(place):
    with place.create() as file:
        file.create_array("old", [1])
    with pytest.raises(FileExistsError):
        cw.open(place.path, "x")
    with cw.open(place.path, "w") as file:
        file.create_array("new", [2])
        assert place.stock("old") == [1]
    with cw.open(place.path) as file:
        assert list(file) == ["new"]


def test_mistakes_name_the_object_and_spoil_nothing(place):
    with place.create() as file:
        array = file.create_array("temperature", numbered((4, 4)))
        for kind, words, mistake in [
            (KeyError, "Did you mean 'temperature'", lambda: file["temperatur"]),
            (KeyError, "no attribute 'units'", lambda: array.attrs["units"]),
            (ValueError, "already", lambda: file.create_array("temperature", [1])),
            (ValueError, "already", lambda: file.create_group("temperature/inner")),
            (ValueError, "data, or a shape", lambda: file.create_array("b")),
            (ValueError, "chunks=", lambda: file.create_array("b", shape=(4, 4), chunks=(0, 2))),
            (ValueError, "dims=", lambda: file.create_array("b", [1], dims=("x", "y"))),
            (ValueError, "gzip", lambda: file.create_array("b", [1], compression="gzp")),
            (ValueError, "fill_value", lambda: file.create_array("b", [1], fill_value=0.5)),
            (ValueError, r"shape \(3,\)", lambda: file.create_array("g/b", [1, 2, 3], shape=4)),
            (ValueError, r"shape \(3,\)", lambda: array.__setitem__(0, [1, 2, 3])),
            (ValueError, "int32", lambda: array.__setitem__(0, "text")),
            (TypeError, "attribute 'x'", lambda: array.attrs.__setitem__("x", object())),
        ]:
            with pytest.raises(kind, match=words) as caught:
                mistake()
            assert isinstance(caught.value, cw.Error)
    with cw.open(place.path) as file:
        assert list(file) == ["temperature"]
        assert_same(file["temperature"][...], numbered((4, 4)))
        with pytest.raises(cw.errors.ReadOnlyError, match=r"mode 'r\+'"):
            file["temperature"][0] = 1
    with pytest.raises(cw.errors.ClosedError):
        array[0]


def test_two_names_for_one_array_never_disagree(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["b"] = file.create_dataset("a", data=numbered((8,)), chunks=(4,))
    with cw.open(tmp_path / "a.h5", "r+") as file:
        assert file["b"][1] == 2
        file["a"][1] = 50
        file["b"][2] = 60
        assert file["a"][:4].tolist() == file["b"][:4].tolist() == [1, 50, 60, 4]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_links_and_virtual_arrays_lead_to_the_other_file(tmp_path, mode):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.create_dataset("a", data=numbered((200,)), chunks=(2,))
        file["flat"] = numbered((4,))
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file.create_dataset("a", data=-numbered((200,)), chunks=(2,))
        file["linked"] = h5py.ExternalLink("other.h5", "/")
        file["nowhere"] = h5py.SoftLink("/gone")
        layout = h5py.VirtualLayout((200,), "i4")
        layout[:] = h5py.VirtualSource("other.h5", "a", (200,))
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
    with cw.open(tmp_path / "main.h5", mode) as file:
        assert sorted(file) == ["a", "linked", "virtual"]
        assert_same(file["linked/a"][...], numbered((200,)))
        assert_same(file["linked/flat"][...], numbered((4,)))
        assert_same(file["virtual"][...], numbered((200,)))
        with pytest.raises(KeyError, match="leads nowhere"):
            file["nowhere"]
        with pytest.raises(cw.Error, match=r"another file|for reading"):
            file["linked/a"][0] = 5

    (tmp_path / "other.h5").rename(tmp_path / "moved.h5")
    with (
        cw.open(tmp_path / "main.h5") as file,
        pytest.raises(FileNotFoundError, match=r"other\.h5"),
    ):
        file["virtual"][:2]
    with cw.open(tmp_path / "main.h5", missing="fill") as file:
        assert file["virtual"][:2].tolist() == [-1, -1]
