"""Chunks that lie whole in the result are decoded there, and all others as before."""

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import assert_same, numbered, shapes

import chunkwright as cw
from chunkwright.codecs import kernel
from chunkwright.engine.workers import tapered_slices

FILTERS = [
    {},
    {"fletcher32": True},
    {"compression": "gzip"},
    {"compression": "gzip", "fletcher32": True},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
]


@settings(max_examples=40)
@given(data=st.data(), shape=shapes(max_dims=3, max_side=12), filters=st.sampled_from(FILTERS))
def test_slabs_read_as_in_h5py(tmp_path, data, shape, filters):
    axis = data.draw(st.integers(0, len(shape) - 1))
    chunks = (*[1] * axis, data.draw(st.integers(1, shape[axis])), *shape[axis + 1 :])
    values = numbered(shape, data.draw(st.sampled_from(["u1", ">i2", "f8"])))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("a", shape, values.dtype, chunks=chunks, fillvalue=9, **filters)
        written = data.draw(st.sampled_from([..., ..., np.s_[::3]]))
        array[written] = values[written]
        expected = array[...]
    cuts = tuple(data.draw(st.just(slice(None)) | st.slices(length)) for length in shape)
    with cw.open(tmp_path / "a.h5") as file:
        for key in cuts, ...:
            assert_same(file["a"][key], expected[key])


@pytest.mark.parametrize("key", [..., np.s_[4:8], np.s_[4:]])
def test_whole_chunks_are_not_copied(tmp_path, monkeypatch, key):
    values = numbered((12, 256, 256), "f4")
    zarr.create_group(tmp_path / "a.zarr").create_array("a", data=values, chunks=(4, 256, 256))
    monkeypatch.delattr(kernel, "scatter")
    with cw.open(tmp_path / "a.zarr") as file:
        assert_same(file["a"][key], values[key])


@pytest.mark.parametrize("dtype", ["M8[s]", "c16", "S3"])
def test_types_that_have_no_buffer_format_or_odd_sizes(tmp_path, dtype):
    values = np.arange(60).reshape(6, 10).astype(dtype)
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("a", data=values, chunks=(2, 10))
    with cw.open(tmp_path / "a.zarr") as file:
        assert_same(file["a"][...], values)


@given(*[st.integers(low, high) for low, high in [(0, 500), (1, 9), (0, 60), (1, 8)]])
def test_tapered_tasks_cover_all_once_and_never_grow(count, least, most, threads):
    tasks = [range(count)[task] for task in tapered_slices(count, least, most, threads)]
    lengths = list(map(len, tasks))
    assert [number for task in tasks for number in task] == list(range(count))
    assert lengths == sorted(lengths, reverse=True)
    assert all(length <= max(least, most) for length in lengths)
