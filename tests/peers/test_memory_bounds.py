"""The measured peak stays within --memory where the bulk is not in plain values."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.command import COMMAND
from support.memory import peak_nbytes
from support.web import WebServer

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def rechunk_within(megabytes, *words, status=0):
    command = (*COMMAND, "rechunk", *words, "--memory", f"{megabytes}MB")
    assert (
        peak_nbytes(*command, status=status, saying="memory" if status else "") <= megabytes * 1e6
    )


def test_text_that_suddenly_grows_long(tmp_path):
    source, store, copy = (tmp_path / name for name in ("a.h5", "b.zarr", "c.nc"))
    long = "x" * 40_000
    with h5py.File(source, "w") as file:
        text = file.create_dataset("s", (12_000,), h5py.string_dtype(), chunks=(100,))
        text[:9000], text[9000:] = ["short"] * 9000, [long] * 3000
    rechunk_within(150, source, store, "--chunks", "50", "--verify")
    rechunk_within(150, store, copy, "--chunks", "5000")
    rechunk_within(150, source, tmp_path / "whole.zarr", "--chunks", "12000", status=1)
    with netCDF4.Dataset(copy) as file:
        assert file["s"][::1500].tolist() == ["short"] * 6 + [long] * 2


def test_a_join_of_long_text(tmp_path):
    parts, long = [tmp_path / "a.h5", tmp_path / "b.h5"], "x" * 40_000
    for part in parts:
        with h5py.File(part, "w") as file:
            file.create_dataset("s", (2000,), h5py.string_dtype(), chunks=(2000,))[:] = long
    rechunk_within(120, *parts, tmp_path / "both.h5", "--concat", "0", "--chunks", "100")
    with h5py.File(tmp_path / "both.h5") as file:
        assert file["s"].asstr()[1999::1000].tolist() == [long] * 3


def test_a_merge_that_cuts_large_chunks_at_an_overlap(tmp_path):
    for name in "ab":
        for first in (0, 30, 60):
            with netCDF4.Dataset(tmp_path / f"{name}_{first}.nc", "w") as file:
                for dim, length in {"time": 40, "x": 100_000}.items():
                    file.createDimension(dim, length)
                times = file.createVariable("time", "i4", "time")
                times[:] = np.arange(first, first + 40)
                layout = {"zlib": True, "complevel": 1, "chunksizes": (40, 100_000)}
                file.createVariable(name, "f4", ("time", "x"), **layout)[:] = times[:][:, None]
    options = ["--concat", "time", "--overlap", "last", "--chunks", "time=-1,x=1000"]
    rechunk_within(180, tmp_path / "*.nc", tmp_path / "cube.zarr", *options)
    assert zarr.open_array(tmp_path / "cube.zarr/b")[:, -1].tolist() == [*range(100)]


def test_large_attributes(tmp_path):
    source = tmp_path / "a.h5"
    with h5py.File(source, "w", libver="latest") as file:
        for index in range(25):
            file.create_dataset(f"a{index}", data=[1]).attrs["table"] = np.full(500_000, index)
    rechunk_within(120, source, tmp_path / "b.nc")
    rechunk_within(120, source, tmp_path / "b.zarr", status=1)
    with h5py.File(tmp_path / "b.nc") as file:
        np.testing.assert_array_equal(file["a24"].attrs["table"], np.full(500_000, 24))


def test_many_variables(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        for variable in [file.createVariable(f"v{i}", "f4", "x") for i in range(800)]:
            variable[:] = 1
    rechunk_within(110, tmp_path / "a.nc", tmp_path / "b.zarr")
    assert zarr.open_array(tmp_path / "b.zarr/v799")[:].sum() == 4


def test_a_shard_of_many_chunks(tmp_path):
    source, store, copy = (tmp_path / name for name in ("a.h5", "b.zarr", "c.h5"))
    values = np.arange(600_000, dtype="i4").reshape(600, 1000)
    with h5py.File(source, "w") as file:
        file["a"] = values
    layout = ("--chunks", "1x2", "--shards", "600x1000", "--compression", "none")
    rechunk_within(115, source, store, *layout)
    rechunk_within(160, store, copy, "--chunks", "100x100")
    rechunk_within(90, store, tmp_path / "d.h5", "--chunks", "100x100", status=1)
    with h5py.File(copy) as file:
        np.testing.assert_array_equal(file["a"], values)


@pytest.mark.parametrize("chunks", [None, (1, 100, 100)])
def test_a_file_on_a_web_server(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=np.ones((2500, 100, 100), "f4"), chunks=chunks)
    with WebServer(tmp_path) as server:
        rechunk_within(160, server.url("a.h5"), tmp_path / "b.h5", "--chunks", "2500x10x10")
