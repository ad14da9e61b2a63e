"""Arrays of one kind share a spec and a plan. Each must still be seen and copied as it is."""

import h5py
import numpy as np
import pytest
from support.hdf5_oracle import assert_same_hdf5

import chunkwright as cw
from chunkwright.formats.hdf5 import tree


def write_mixture(path, seed):
    """Many small arrays, which differ in few enough ways for most kinds to recur."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    with h5py.File(path, "w", libver=pick("earliest", "latest")) as file:
        file["type"] = np.dtype("f4")
        groups = [file, *(file.create_group(f"g{n}", track_order=n == 0) for n in range(3))]
        for number in range(60):
            shape = pick((), (0,), (3,), (4,), (4, 2))
            options = {"dtype": pick("f4", "f4", ">i2", "S3", file["type"])}
            if shape in ((4,), (4, 2)):
                grown = {"chunks": (2,) * len(shape), "maxshape": (pick(None, 9), *shape[1:])}
                options |= pick({}, grown, grown | {"compression": "gzip"})
            if options["dtype"] == "f4":
                options |= pick({}, {}, {"fillvalue": pick(1, 2)})
            array = pick(*groups).create_dataset(f"a{number}", shape, **options)
            array[...] = random.integers(99, size=shape).astype(array.dtype)
            array.attrs["note"] = pick("K", np.bytes_("m"), 1.5, [1, 2], h5py.Empty("f4"))
            if (extra := pick(*[None] * 6, "label", "alias", "pointer")) == "alias":
                file[f"z{number}"] = array
            elif extra == "pointer":
                pick(*groups).attrs["to"] = array.attrs["self"] = array.ref
            elif extra == "label" and shape:
                array.dims[0].label = f"d{number}"
            file.attrs["last"] = array.ref
    return path


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_arrays_are_left_unopened_only_if_their_headers_agree(tmp_path, monkeypatch, libver):
    """Each odd array differs in one thing from the many before it."""
    source, opened = tmp_path / "source.h5", []
    odd = {"dtype": ">f4", "fillvalue": 7, "track_order": True, "shape": (2, 2), "chunks": (2,)}
    with h5py.File(source, "w", libver=libver, userblock_size=512) as file:
        for number, options in enumerate([{}] * 40 + [{name: odd[name]} for name in odd] * 2):
            values = np.arange(4, dtype="f4") + number
            file.create_dataset(f"a{number:02}", data=values, **options).attrs["n"] = number
        file["a30"].attrs["n"] = file["a35"].ref
        file["a31"].dims[0].label, file["a32"].dims[0].label = "x", "y"
        file["b"] = file["a36"]
    real = tree.small_array
    monkeypatch.setattr(
        tree, "small_array", lambda *a, **k: opened.append(a[0].id) or real(*a, **k)
    )
    with h5py.File(source) as stock, cw.open(source) as ours:
        cw.plan(ours)
        assert 16 < len(opened) <= 17 + 3 + 2 * len(odd)
        for name, array in stock.items():
            own = ours[name]
            assert (own.shape, own.dtype, own.chunks) == (array.shape, array.dtype, array.chunks)
            assert (own.fill_value, own.dims[0] or "") == (array.fillvalue, array.dims[0].label)
    cw.rechunk(source, tmp_path / "copy.h5")
    assert_same_hdf5(tmp_path / "copy.h5", source)


def test_small_arrays_in_chunks_are_alike_wherever_their_chunks_lie(tmp_path, monkeypatch):
    source, opened = tmp_path / "source.h5", []
    options = [{"chunks": (2,)}] * 40 + [{"chunks": (3,)}, {"chunks": (2,), "shuffle": True}]
    with h5py.File(source, "w") as file:
        for number, each in enumerate(options):
            array = file.create_dataset(f"a{number:02}", (6,), "f4", compression="gzip", **each)
            array[: number % 7] = number
    real = tree.small_array
    monkeypatch.setattr(tree, "small_array", lambda *a, **k: opened.append(1) or real(*a, **k))
    report = cw.rechunk(source, tmp_path / "copy.h5")
    assert len(opened) == 17 + 2
    assert [each.chunks for each in report.arrays] == [each["chunks"] for each in options]
    assert_same_hdf5(tmp_path / "copy.h5", source)


@pytest.mark.parametrize("seed", range(6))
def test_each_of_many_small_arrays_is_reported_and_copied_as_h5py_sees_it(tmp_path, seed):
    source = write_mixture(tmp_path / "source.h5", seed)
    report = cw.rechunk(source, tmp_path / "copy.h5")
    assert_same_hdf5(tmp_path / "copy.h5", source)
    cw.rechunk(source, tmp_path / "gzip.h5", compression="gzip:2", arrays="g1", verify=True)
    assert len(report.arrays) == 60
    with h5py.File(source) as stock, cw.open(source) as ours:
        cw.plan(ours)  # It walks the file, and so takes the short cut to the specs.
        for each in report.arrays:
            array, own = stock[each.name], ours[each.name]
            assert (each.shape, each.chunks) == (array.shape, array.chunks)
            assert (own.shape, own.maxshape, own.dtype) == (
                array.shape,
                array.maxshape,
                array.dtype,
            )
            assert own.fill_value == array.fillvalue
            assert own.dims == tuple(dim.label or None for dim in array.dims)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_small_arrays_keep_their_fills_and_the_order_of_their_attributes(tmp_path, libver):
    """Attributes leave the header when they are many or large, and not at once when fewer again."""
    source, copy, random = tmp_path / "source.h5", tmp_path / "copy.h5", np.random.default_rng(0)
    with h5py.File(source, "w", libver=libver) as file:
        for number in range(48):
            array = file.create_dataset(f"a{number:02}", (3,), "f4", fillvalue=7, track_order=True)
            array[: number % 2] = number
            for name in random.permutation(list("abcdefghijkl"))[: number % 12]:
                array.attrs[name] = number
            for name in list(array.attrs)[: number % 5]:
                del array.attrs[name]
            if number % 13 == 12:
                array.attrs["Large"] = np.arange(9000.0)
    cw.rechunk(source, copy)
    assert_same_hdf5(copy, source)
    with h5py.File(source) as old, h5py.File(copy, "r+") as new:
        for name, array in new.items():
            added = list("ZYXWVUTSR")
            array.attrs.update(dict.fromkeys(added, 0))
            assert list(array.attrs) == [*old[name].attrs, *added]


@pytest.mark.parametrize("seed", range(3))
def test_new_attributes_are_stored_as_h5py_stores_them(tmp_path, seed):
    random = np.random.default_rng(seed)
    dtypes = ["i1", "<u2", ">i4", "u8", "f2", ">f4", "f8", "S1", "S7", "?", "c8"]
    dtypes += [h5py.enum_dtype({"a": 0}, "i1"), h5py.string_dtype("utf-8", 7)]
    shapes = [(), (1,), (5,), (2, 3), (0,)]
    with cw.open(tmp_path / "a.h5", "w") as ours, h5py.File(tmp_path / "b.h5", "w") as theirs:
        for _ in range(60):
            name = random.choice(["a", "é"]) + str(random.integers(20))
            numbers = random.integers(0, 100, shapes[random.integers(len(shapes))])
            values = np.asarray(numbers).astype(dtypes[random.integers(len(dtypes))]).T
            ours.attrs[name] = theirs.attrs[name] = values
    with h5py.File(tmp_path / "a.h5") as ours, h5py.File(tmp_path / "b.h5") as theirs:
        assert set(ours.attrs) == set(theirs.attrs)
        for name in theirs.attrs:
            one, other = ours.attrs.get_id(name), theirs.attrs.get_id(name)
            assert (one.shape, one.get_type()) == (other.shape, other.get_type())
            np.testing.assert_array_equal(ours.attrs[name], theirs.attrs[name])
