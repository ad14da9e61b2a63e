"""`create_array` and `rechunk` read chunks and shards alike."""

import h5py
import numpy as np
import pytest
import zarr

import chunkwright as cw

ARRAY = {"shape": (20, 30), "dtype": "f4", "dims": ("y", "x")}


@pytest.mark.parametrize(
    ("chunks", "meant"),
    [
        ("5x6", (5, 6)),
        (" 5 \N{MULTIPLICATION SIGN} 6 ", (5, 6)),
        ("(5, -1)", (5, 30)),
        ("y=5,x=all", (5, 30)),
        ("y/5,x/", (5, 30)),
        ("{'x': 6}", (20, 6)),
        ("-1=6", (20, 6)),
        ({0: 5}, (5, 30)),
        ([5.0, None], (5, 30)),
        (np.array([5, 6]), (5, 6)),
        ((np.array(5), np.uint8(6)), (5, 6)),
        (" Auto", (20, 30)),
        (True, (20, 30)),
    ],
    ids=str,
)
def test_chunks_mean_the_same_to_both(tmp_path, chunks, meant):
    with cw.open(tmp_path / "a.nc", "w", durable=False) as file:
        file.create_array("made", chunks=chunks, **ARRAY)
        file.create_array("copied", chunks=False, **ARRAY)
    cw.rechunk(tmp_path / "a.nc", tmp_path / "b.nc", chunks=chunks, arrays=["copied"])
    with h5py.File(tmp_path / "b.nc") as file:
        assert file["made"].chunks == file["copied"].chunks == meant


@pytest.mark.parametrize(
    ("shards", "meant"),
    [
        ("10x12", (10, 12)),
        ("y=10,x=-1", (10, 30)),
        ("1200B", (10, 30)),
        ("auto", (20, 30)),
        ("none", None),
    ],
)
def test_shards_mean_the_same_to_both(tmp_path, shards, meant):
    with cw.open(tmp_path / "a.zarr", "w", durable=False) as file:
        file.create_array("made", chunks="5x6", shards=shards, **ARRAY)
        file.create_array("copied", chunks="5x6", **ARRAY)
    cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", shards=shards, arrays=["copied"])
    assert zarr.open_array(tmp_path / "a.zarr/made").shards == meant
    assert zarr.open_array(tmp_path / "b.zarr/copied").shards == meant


@pytest.mark.parametrize("number", [int, str, np.int32])
def test_one_number_is_the_length_of_every_axis_of_a_new_array(tmp_path, number):
    with cw.open(tmp_path / "a.zarr", "w", durable=False) as file:
        array = file.create_array("a", chunks=number(5), shards=number(10), **ARRAY)
        assert (array.chunks, array.shards) == ((5, 5), (10, 10))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunks": "5x5x5"}, "for each axis"),
        ({"chunks": "(5,)"}, "for each axis"),
        ({"chunks": "5x0"}, "at least 1"),
        ({"chunks": 2.5}, "whole number"),
        ({"chunks": "X=5"}, "Did you mean 'x'"),
        ({"chunks": {2: 5}}, "axis 2"),
        ({"chunks": "x=1,000"}, "ambiguous"),
        ({"chunks": {"x": 5, 1: 6}}, "twice"),
        ({"chunks": np.array(5)}, "a tuple or text"),
        ({"shards": "1MB"}, "only Zarr format 3"),
    ],
    ids=str,
)
def test_a_refusal_names_the_array_and_the_cause(tmp_path, options, cause):
    with cw.open(tmp_path / "a.h5", "w", durable=False) as file:
        with pytest.raises(cw.errors.OptionError, match=cause) as refusal:
            file.create_array("t2m", **ARRAY, **options)
        assert "'/t2m' in" in str(refusal.value)
        assert not list(file)
