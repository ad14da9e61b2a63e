"""Whole arrays in and out by block: assignment from anything, blocks, merging and growing."""

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support.strategies import assert_same, chunkings, numbered, shapes

import chunkwright as cw
from chunkwright.arrays import assignment
from chunkwright.model.pipeline import Pipeline


@pytest.fixture
def streamed(monkeypatch):
    """Small values take the same way as large ones."""
    monkeypatch.setattr(assignment, "_SMALL_NBYTES", 0)


@pytest.mark.parametrize("kind", ["ours", "h5py", "zarr", "memmap", "dask"])
def test_any_array_like_is_copied_by_block(place, streamed, kind):
    values, path = numbered((30, 40, 20), "i2"), place.folder / "source"
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file.create_dataset("a", data=values, chunks=(1, 40, 20))
    np.save(path.with_suffix(".npy"), values)
    with cw.open(path.with_suffix(".h5")) as ours, h5py.File(path.with_suffix(".h5")) as stock:
        source = {
            "ours": lambda: ours["a"],
            "h5py": lambda: stock["a"],
            "zarr": lambda: zarr.create_array({}, data=values, chunks=(7, 20, 20)),
            "memmap": lambda: np.load(path.with_suffix(".npy"), mmap_mode="r"),
            "dask": lambda: da.from_array(values, chunks=(11, 30, 20)),
        }[kind]()
        with place.create() as file:
            file.create_array("a", source, dtype="f4", chunks=(30, 8, 8))
            file.create_array(
                "b", shape=(2, 33, 40, 20), dtype="i4", fill_value=0, chunks=(1, 8, 8, 8)
            )[:, 3:] = source
    np.testing.assert_array_equal(place.stock("a"), values)
    np.testing.assert_array_equal(
        place.stock("b"), np.pad([values] * 2, [(0, 0), (3, 0), (0, 0), (0, 0)])
    )


@settings(max_examples=80)
@given(data=st.data())
def test_streamed_assignment_does_what_numpy_does(tmp_path, streamed, data):
    model = -numbered(data.draw(shapes(max_dims=3)))
    key = data.draw(npst.basic_indices(model.shape, allow_newaxis=True))
    shape = model[key].shape[data.draw(st.integers(0, 1)) :]
    shape = tuple(data.draw(st.sampled_from([length, length, 1])) for length in shape)
    with cw.open(tmp_path / "a.h5", "w", durable=False) as file:
        array = file.create_array("a", model, chunks=data.draw(chunkings(model.shape)))
        array[key] = cw.sources.arange(np.prod(shape, dtype=int), shape=shape)
        model[key] = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        assert_same(array[...], model)


def test_values_may_come_from_the_same_file(place, streamed):
    values = numbered((40, 40))
    with place.create() as file:
        a = file.create_array("a", values, chunks=(8, 8))
        file.create_array("b", da.from_array(a, chunks=10, name=False) + 1)
        a[::-1] = a
    np.testing.assert_array_equal(place.stock("a"), values[::-1])
    np.testing.assert_array_equal(place.stock("b"), values + 1)


def test_a_shape_mismatch_is_refused_before_any_write(place, streamed):
    with place.create() as file:
        array = file.create_array("a", numbered((8, 8)), chunks=(2, 2))
        with pytest.raises(cw.errors.DataError, match=r"\(7, 8\) to a selection of shape \(8, 8\)"):
            array[...] = cw.sources.full((7, 8), 0)
    np.testing.assert_array_equal(place.stock("a"), numbered((8, 8)))


def test_an_assignment_that_stops_half_way_cannot_be_committed(tmp_path):
    class Failing:
        shape, dtype = (3000, 4000), np.dtype("f4")

        def __getitem__(self, key):
            if key[0].stop == 3000:
                raise ZeroDivisionError
            return np.float32(1)

    with cw.open(tmp_path / "a.h5", "w") as file:
        array = file.create_array("a", shape=Failing.shape, dtype="f4", chunks=(100, 4000))
        with pytest.raises(ZeroDivisionError):
            file.create_array("b", Failing(), chunks=(100, 4000))
        file.commit()
        with pytest.raises(ZeroDivisionError):
            array[...] = Failing()
        with pytest.raises(cw.Error, match="Roll back"):
            file.commit()
        file.rollback()
        assert (list(file), array[0, 0]) == (["a"], 0)


def test_blocks_are_chunks_cut_to_the_array(place):
    model = numbered((10, 7))
    with place.create() as file:
        array = file.create_array("a", model, chunks=(4, 3))
        assert array.blocks.shape == (3, 3)
        assert_same(array.blocks[-1, 2], model[8:, 6:])
        array.blocks[0, 1] = model[:4, 3:6] = -numbered((4, 3))
        with pytest.raises(IndexError, match="blocks of '/a'"):
            array.blocks[3, 0]
        with pytest.raises(ValueError, match="shape"):
            array.blocks[2, 2] = np.ones((4, 3))
    with cw.open(place.path) as file:
        blocks = list(file["a"].iter_blocks())
    assert [(r[0].start, r[1].start) for r, _ in blocks] == [
        (y, x) for y in (0, 4, 8) for x in (0, 3, 6)
    ]
    for region, values in blocks:
        assert_same(values, model[region])


def test_blocks_in_order_show_writes_that_are_made_on_the_way(place):
    with place.create() as file:
        array = file.create_array("a", [1, 0, 0, 0], chunks=1)
        for (region,), values in array.iter_blocks():
            array[region.stop : region.stop + 1] = values * 2
    assert place.stock("a").tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize("compression", ["gzip", None])
def test_merge_takes_only_the_chunks_that_are_stored(place, compression):
    model = numbered((8, 8))
    with cw.open(place.folder / "delta.h5", "w") as other, place.create() as file:
        delta = other.create_array(
            "d", shape=(8, 8), dtype="i4", chunks=(4, 4), compression=compression
        )
        delta[5, 1], model[4:, :4], model[5, 1] = -3, 0, -3
        array = file.create_array("a", numbered((8, 8)), chunks=(4, 4), compression="gzip")
        array.merge(delta)
        with pytest.raises(ValueError, match="its chunks"):
            array.merge(other.create_array("e", shape=(8, 8), dtype="i4", chunks=(2, 2)))
    np.testing.assert_array_equal(place.stock("a"), model)


def test_cells_that_come_back_into_view_read_as_fill(place):
    if place.format == "netcdf4":
        options = {"dims": ("t", "x"), "maxshape": (None, 3)}
    else:
        options = {"dims": ("t", "x")}
    with place.create() as file:
        array = file.create_array("a", numbered((6, 3)), chunks=(4, 2), fill_value=-1, **options)
        array.resize(1, "t")
        array.resize((3, 3))
        array.append([7, 8, 9])
        array.append(np.zeros((2, 3)))
        with pytest.raises(ValueError, match="All other axes must match"):
            array.append(np.zeros((2, 2)))
    assert place.stock("a").tolist() == [[1, 2, 3], *[[-1] * 3] * 2, [7, 8, 9], *[[0] * 3] * 2]


def test_records_written_one_at_a_time_are_encoded_once(place, monkeypatch):
    encoded, encode = [], Pipeline.encode

    def counting(self, chunks, **options):
        encoded.append(len(chunks))
        return encode(self, chunks, **options)

    monkeypatch.setattr(Pipeline, "encode", counting)
    with place.create() as file:
        array = file.create_array(
            "a", shape=(0, 6), dtype="i4", chunks=(25, 3), compression="gzip", maxshape=(None, 6)
        )
        for record in numbered((50, 6)):
            array.append(record)
    assert sum(encoded) == 4
    np.testing.assert_array_equal(place.stock("a"), numbered((50, 6)))


def test_a_source_that_makes_its_own_copy_is_asked_for_a_part_of_each_block(tmp_path):
    class Lazy:
        shape, dtype, chunks, dask = (2048, 2048), np.dtype("f8"), (2048, 16), None
        largest = 0

        def __getitem__(self, key):
            values = np.broadcast_to(1.0, self.shape)[key]
            self.largest = max(self.largest, values.nbytes)
            return values

    with cw.open(tmp_path / "f.h5", "w", memory="200MB", durable=False) as f:
        assert f.create_array("a", data=(source := Lazy()), chunks=(16, 2048))[...].all()
    assert source.largest <= 4 * 2**20
