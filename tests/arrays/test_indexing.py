"""One suite for every format: indexing gives NumPy's results."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import assert_same, chunkings, keys, numbered, shapes

import chunkwright as cw
from chunkwright.model.pipeline import Pipeline


def check_read(array, model, key):
    try:
        expected = model[key]
    except IndexError:
        with pytest.raises(cw.errors.SelectionError):
            array[key]
    else:
        assert_same(array[key], expected)


@settings(max_examples=40)
@given(data=st.data())
def test_reads_give_what_numpy_gives(place, data):
    model = numbered(data.draw(shapes(min_side=0 if place.format == "hdf5" else 1)))
    with place.create() as file:
        file.create_array("a", model, chunks=data.draw(chunkings(model.shape)), compression="gzip")
    with cw.open(place.path) as file:
        for _ in range(8):
            check_read(file["a"], model, data.draw(keys(model.shape)))


@pytest.mark.parametrize(
    "options", [{}, {"chunks": True, "scaleoffset": 0}], ids=["flat", "library"]
)
@settings(max_examples=40)
@given(data=st.data())
def test_reads_of_what_h5py_wrote_give_what_numpy_gives(tmp_path, options, data):
    model = numbered(data.draw(shapes(max_dims=3, max_side=60)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=model, **options)
    with cw.open(tmp_path / "a.h5") as file:
        for _ in range(6):
            check_read(file["a"], model, data.draw(keys(model.shape)))


def test_large_contiguous_arrays_are_read_in_runs_of_every_kind(tmp_path):
    model = numbered((5, 700, 900), ">f8")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["a"] = model
    s = np.s_
    with cw.open(tmp_path / "a.h5") as file:
        for key in (..., s[:, 3], s[:, :, 7], s[:, 5, 5], s[1:4, 100:, 1:], s[::-1, ::-1, :600]):
            assert_same(file["a"][key], model[key])


@settings(max_examples=40)
@given(data=st.data())
def test_writes_do_what_numpy_does(place, data):
    shape = data.draw(shapes())
    model, chunks = np.full(shape, -7, "i4"), data.draw(chunkings(shape))
    options = {"chunks": chunks, "compression": data.draw(st.sampled_from([None, "gzip:1"]))}
    if place.format == "zarr3" and data.draw(st.booleans()):
        options["shards"] = tuple(2 * length for length in chunks)
    # A small budget forces held chunks out between one write and the next.
    with place.create(memory=data.draw(st.sampled_from([None, 4000]))) as file:
        array = file.create_array("a", shape=shape, dtype="i4", fill_value=-7, **options)
        for step in range(5):
            key = data.draw(keys(shape))
            try:
                values = numbered(model[key].shape) * 10 + step
            except IndexError:
                continue
            values = step if data.draw(st.booleans()) else values
            array[key] = model[key] = values
            check_read(array, model, data.draw(keys(shape)))
    np.testing.assert_array_equal(place.stock("a"), model)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (4, "index 4 is out of bounds for axis 0"),
        ((0, [1, -6]), "index -6 is out of bounds for axis 1"),
        ((0, np.array([2**63 + 1], "u8")), "out of bounds"),
        ((0, 0, 0), "3 indices"),
        ((..., ...), "more than one ellipsis"),
        (1.5, "with 1.5"),
        ("time", "no field 'time'"),
        (np.ones(3, bool), r"a mask of shape \(3,\)"),
        (([0, 1], [0, 1, 2]), "numpy.ix_"),
    ],
)
def test_a_bad_index_is_an_index_error_that_names_the_array(tmp_path, key, words):
    with cw.open(tmp_path / "a.h5", "w") as file:
        with pytest.raises(IndexError, match=words) as caught:
            file.create_array("a", numbered((4, 5)))[key]
        assert isinstance(caught.value, cw.Error) and "'/a'" in str(caught.value)


def test_a_read_decodes_each_chunk_that_it_needs_once_and_no_other(tmp_path, monkeypatch):
    model, decoded, decode = numbered((40, 40)), [], Pipeline.decode
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=model, chunks=(10, 10), compression="gzip")

    def counting(self, payloads, *arguments, **options):
        decoded.append(len(payloads))
        return decode(self, payloads, *arguments, **options)

    monkeypatch.setattr(Pipeline, "decode", counting)
    for key, count in [([35, 2, 35, -39, 3], 8), (np.s_[::20, ::-1], 8), (model % 2 == 0, 16)]:
        decoded.clear()
        with cw.open(tmp_path / "a.h5", memory=1) as file:
            assert_same(file["a"][key], model[key])
        assert sum(decoded) == count


def test_results_are_the_callers_own_to_change(place):
    with place.create() as file:
        file.create_array("a", numbered((4, 4)), chunks=(4, 4))
    with cw.open(place.path) as file:
        file["a"][0][:] = 0
        assert file["a"][0, 0] == 1
