"""`chunkwright rechunk` as users run it."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
import time

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.command import COMMAND, run
from support.corpus import corpus_file
from support.strategies import numbered

import chunkwright as cw
from chunkwright.engine import progress
from chunkwright.engine.transfer import Mover
from chunkwright.errors import OptionError

VALUES = numbered((200, 40, 60), "f4")


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def test_reading_along_time_gives_chunks_that_are_long_in_time(maps, tmp_path):
    result = run("rechunk", maps, tmp_path / "série [1].NC", "--read", "time", "--verify")
    assert "verified" in result.stdout and not result.stderr
    with netCDF4.Dataset(tmp_path / "série [1].NC") as file:
        chunks = file["t2m"].chunking()
        assert chunks[0] == 200 and 2**15 <= np.prod(chunks) * 4 <= 2**17
        assert file["t2m"].filters()["complevel"] == 4
        np.testing.assert_array_equal(file["t2m"][:], VALUES)


def test_a_dry_run_prints_the_plan_and_writes_nothing(maps, tmp_path):
    words = ["rechunk", maps, tmp_path / "out.nc", "--chunks", "time=-1,lat=10", "--dry-run"]
    text = run(*words).stdout
    assert all(
        word in text for word in ("200 x 10 x 60", "one pass", "passes", "memory", "scratch")
    )
    (array,) = [
        a for a in json.loads(run(*words, "--json").stdout)["arrays"] if a["name"] == "/t2m"
    ]
    assert (array["old_chunks"], array["chunks"]) == ([1, 40, 60], [200, 10, 60])
    assert names(tmp_path) == ["maps.nc"]


def test_with_no_options_chunks_move_undecoded(maps, tmp_path):
    report = cw.rechunk(maps, tmp_path / "out.nc")
    assert [array.strategy for array in report.arrays if array.name == "/t2m"] == ["copy"]
    with h5py.File(maps) as old, h5py.File(tmp_path / "out.nc") as new:
        assert old["t2m"].id.read_direct_chunk((7, 0, 0)) == new["t2m"].id.read_direct_chunk(
            (7, 0, 0)
        )


@pytest.mark.parametrize(
    ("compression", "expected"), [("gzip:1", ("gzip", 1, True)), (None, (None, None, False))]
)
def test_compression_changes_only_where_it_is_asked_for(maps, tmp_path, compression, expected):
    cw.rechunk(maps, tmp_path / "out.nc", compression=compression, arrays="t2m")
    with h5py.File(tmp_path / "out.nc") as file:
        assert (
            file["t2m"].compression,
            file["t2m"].compression_opts,
            file["t2m"].shuffle,
        ) == expected
        assert (file["t2m"].chunks, file["lat"].chunks) == ((1, 40, 60), None)
        np.testing.assert_array_equal(file["t2m"], VALUES)


def test_overwrite_is_needed_and_may_replace_the_source(maps, tmp_path):
    before = maps.read_bytes()
    assert "--overwrite" in run("rechunk", maps, maps, "--chunks", "50x8x8", expect=1).stderr
    assert maps.read_bytes() == before
    run("rechunk", maps, maps, "--chunks", "50x8x8", "--overwrite", "--verify")
    with netCDF4.Dataset(maps) as file:
        assert file["t2m"].chunking() == [50, 8, 8]
        np.testing.assert_array_equal(file["t2m"][:], VALUES)
    assert names(tmp_path) == ["maps.nc"]


@pytest.mark.parametrize("name", ["maps.nc", "out.zarr"])
def test_a_copy_that_fails_verification_is_never_published(maps, tmp_path, monkeypatch, name):
    before, write = maps.read_bytes(), Mover._write

    def faulty(self, block, values, *rest):
        if "t2m" in self._target.label and type(self._target).__name__ == "ChunkAccess":
            values[3, 4, 5] = np.zeros((), values.dtype)
        write(self, block, values, *rest)

    monkeypatch.setattr(Mover, "_write", faulty)
    with pytest.raises(cw.Error, match=r"(?s)not published.*\[3, 4, 5\]"):
        cw.rechunk(maps, tmp_path / name, chunks={"time": -1}, overwrite=True, verify=True)
    assert names(tmp_path) == ["maps.nc"] and maps.read_bytes() == before


def test_sparse_stays_sparse_and_costs_what_is_stored(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (2**24, 2**24), "f4", chunks=(100, 100), fillvalue=-1)
        dataset[150, 150], dataset[-1, -1] = 1, 2
    cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5", chunks=(200, 50), memory="100MB", verify=True)
    with h5py.File(tmp_path / "b.h5") as file:
        assert file["a"].id.get_num_chunks() == 2
        assert (file["a"][150, 150], file["a"][-1, -1], file["a"][5000, 5000]) == (1, 2, -1)


def test_a_shape_may_begin_with_a_whole_axis(maps, tmp_path):
    run("rechunk", maps, tmp_path / "out.nc", "--chunks", "-1x10x10")
    with h5py.File(tmp_path / "out.nc") as file:
        assert file["t2m"].chunks == (200, 10, 10)


@pytest.mark.parametrize("name", ["", "new/"])
def test_a_folder_is_no_name_for_a_file(maps, tmp_path, name):
    with pytest.raises(OptionError, match="folder"):
        cw.rechunk(maps, f"{tmp_path}/{name}", overwrite=True)
    assert names(tmp_path) == [maps.name]


def test_a_netcdf_copy_of_plain_hdf5_is_netcdf(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("a", data=np.eye(6), compression="lzf")
        array.dims[0].label, array.dims[1].label = "row", "column"
    assert cw.rechunk(tmp_path / "a.h5", tmp_path / "b.nc", verify=True).format == "netcdf4"
    with netCDF4.Dataset(tmp_path / "b.nc", "a") as file:
        assert file["a"].dimensions == ("row", "column")
        np.testing.assert_array_equal(file["a"][:], np.eye(6))


def test_a_report_shows_no_shards_that_the_format_lacks(maps, tmp_path):
    cw.rechunk(maps, tmp_path / "a.zarr", chunks="10x10x10", shards="100x20x20")
    report = cw.rechunk(tmp_path / "a.zarr", tmp_path / "b.zarr", zarr_format=2, dry_run=True)
    assert [array.shards for array in report.arrays] == [None] * 4


def test_a_zarr_store_of_any_name_is_replaced_by_one(tmp_path):
    zarr.create_array(tmp_path / "store", shape=(9,), dtype="i4", chunks=(1,))[:] = 7
    cw.rechunk(tmp_path / "store", tmp_path / "store", chunks=(3,), overwrite=True)
    array = zarr.open_array(tmp_path / "store")
    assert (array.chunks, array[:].tolist()) == ((3,), [7] * 9)


def damage_a_chunk(path):
    with h5py.File(path) as file:
        offset = file["t2m"].id.get_chunk_info_by_coord((150, 0, 0)).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 30)
        file.write(b"damage")


BAD = {
    "missing": (os.remove, [], 1, "No such file"),
    "empty": (lambda path: path.write_bytes(b""), [], 1, "empty"),
    "truncated": (lambda path: os.truncate(path, 40_000), [], 1, "40,000"),
    "text": (lambda path: path.write_text("time,t2m\n" * 200), [], 1, "HDF5"),
    "corrupt chunk": (damage_a_chunk, ["--read", "time"], 1, "chunk (150, 0, 0) of '/t2m'"),
    "dimension": (None, ["--read", "tiem"], 2, "Did you mean 'time'"),
    "budget": (None, ["--read", "time", "--memory", "10MB"], 1, "Raise memory to"),
    "memory": (None, ["--memory", "lots"], 2, "memory"),
    "threads": (None, ["--threads", "0"], 2, "threads"),
    "scratch": (None, ["--scratch", "/no/such/folder"], 1, "scratch folder"),
    "resume": (None, ["--resume"], 2, "Zarr"),
}


@pytest.mark.parametrize(("spoil", "options", "status", "words"), BAD.values(), ids=BAD)
def test_bad_input_gets_a_short_message_and_leaves_nothing(
    maps, tmp_path, spoil, options, status, words
):
    if spoil is not None:
        spoil(maps)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    result = run("rechunk", maps, tmp_path / "out.nc", *options, expect=status)
    assert words in result.stderr and len(result.stderr.splitlines()) == 1 and not result.stdout
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("target", "memory", "words"),
    [
        ("out.h5", "2GB", "out.h5"),
        ("out.zarr", "2GB", "out.zarr"),
        ("out.h5", "100MB", "scratch file"),
    ],
)
@pytest.mark.slow
def test_a_full_disk_leaves_nothing(large, tmp_path, target, memory, words):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    options = ["--chunks", "1200x10x10", "--memory", memory]
    options += ["--compression", "zstd"] * target.endswith(".zarr")  # Chunks must pass the limit.
    result = run("rechunk", large[0], tmp_path / target, *options, expect=1, preexec_fn=limit_files)
    assert words in result.stderr and "too large" in result.stderr
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("number", "target"), [(signal.SIGINT, "out.h5"), (signal.SIGTERM, "out.zarr")]
)
def test_an_interrupt_leaves_nothing(large, tmp_path, number, target):
    options = ["--chunks", "1200x10x10", "--compression", "gzip:9", "--memory", "120MB"]
    with subprocess.Popen(
        [*COMMAND, "rechunk", large[0], tmp_path / target, *options],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not names(tmp_path) and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.3)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "interrupted" in errors and "Traceback" not in errors
    assert names(tmp_path) == []


def test_captured_output_gets_no_progress_bar(capsys, monkeypatch):
    with progress.Progress(10**9, True) as bar:
        now = time.monotonic()
        monkeypatch.setattr(progress.time, "monotonic", lambda: now + 3600)
        bar.advance(10**8)
    assert capsys.readouterr() == ("", "")


def test_a_notebook_gets_a_progress_bar(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.Progress(10**9, True) as bar:
        now = time.monotonic()
        monkeypatch.setattr(progress.time, "monotonic", lambda: now + 20)
        bar.advance(10**8)
    assert "100M/1.00G" in stream.getvalue()


def test_long_work_shows_its_rate_and_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.Progress(10**9, True) as bar:
        bar.advance(10**8)
        assert not capsys.readouterr().err
        now = time.monotonic()
        monkeypatch.setattr(progress.time, "monotonic", lambda: now + 20)
        bar.advance(10**8)
        assert "200M/1.00G [00:20<01:20, 10.0MB/s]" in capsys.readouterr().err.replace(
            "9.99", "10.0"
        ).replace("01:21", "01:20")


def test_progress_counts_arrays_of_every_kind(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["small"], file["text"], file["large"] = np.ones(9), ["a"] * 99, np.ones(99_999)
    amounts = []
    monkeypatch.setattr(progress.Progress, "advance", lambda _, amount: amounts.append(amount))
    report = cw.rechunk(tmp_path / "a.h5", tmp_path / "b.h5")
    assert sum(amounts) == pytest.approx(report.nbytes)


@pytest.mark.slow
def test_the_demo_says_that_its_field_is_synthetic():
    text = run("demo").stdout
    assert all(word in text for word in ("synthetic", "verified", "Before", "After"))


@pytest.mark.parametrize("name", ["netcdf/ascat_winds_classic.nc", "nexus/chopper.nxs"])
def test_the_demo_runs_on_a_users_file(name):
    result = json.loads(run("demo", corpus_file(name), "--json").stdout)
    assert result["rechunk"]["verified"] and not result["synthetic"]


def test_a_100_tb_job_is_planned_from_a_schema(tmp_path):
    dims = {"time": 650_000, "level": 37, "lat": 721, "lon": 1440}
    schema = cw.Schema(
        dims=dims, variables={"t": (tuple(dims), "f4")}, chunks={"time": 1, "level": 1}
    )
    chunks = {"time": -1, "level": 1, "lat": 5, "lon": 5}
    report = cw.rechunk(
        schema, tmp_path / "a.zarr", chunks=chunks, memory="8GB", threads=4, dry_run=True
    )
    assert (round(report.nbytes / 1e12), report.passes, report.scratch_nbytes) == (
        100,
        2,
        report.nbytes,
    )
    assert report.tasks < 50_000 and report.memory_nbytes <= 8e9
