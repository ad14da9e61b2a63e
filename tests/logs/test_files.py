"""Modes, layouts and chunks, as stock libraries see them."""

import os
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.examples import example_output
from support.logs import assert_frames, columns, frame, stock

import chunkwright as cw
from chunkwright import errors


def write(path, start, stop, *arguments, **options):
    with cw.Log(path, *arguments, durable=False, **options) as log:
        assert len(log) == start
        log.extend(map(frame, range(start, stop)))


def test_modes(path):
    write(path, 0, 2, "x")
    write(path, 2, 5, "a")
    assert stock(path)[0] == {"chunkwright-log": 1, "frames": 5}
    assert_frames(stock(path)[1], 5)
    with pytest.raises(FileExistsError):
        cw.Log(path, "x")
    write(path, 0, 1, "w")
    assert_frames(stock(path)[1], 1)
    assert os.listdir(path.parent) == [path.name]


def test_the_rest_of_the_file_is_left_alone(path):
    with cw.open(path, "w") as file:
        file.create_array("inputs/x", data=[1, 2, 3])
        file.attrs["title"] = "mine"
    write(path, 0, 2, group="runs/first")
    assert cw.read_log(path).frames == 2
    write(path, 0, 3, "w", group="runs/second")
    write(path, 0, 1, "w", group="runs/first")
    assert_frames(stock(path, "runs/first")[1], 1)
    assert_frames(cw.read_log(path, group="runs/second"), 3)
    with pytest.raises(errors.OptionError, match="several"):
        cw.read_log(path)
    for group in ("runs", "inputs/x", "inputs/x/deeper", "runs/first/inner", "/"):
        with pytest.raises(errors.ExistsError):
            cw.Log(path, "w", group=group)
    with cw.open(path) as file:
        assert (file["inputs/x"][:].tolist(), file.attrs["title"]) == ([1, 2, 3], "mine")


def test_an_empty_file_is_a_new_one(tmp_path):
    (tmp_path / "a.h5").touch()
    write(tmp_path / "a.h5", 0, 2)
    assert_frames(stock(tmp_path / "a.h5")[1], 2)


def test_the_root_can_be_the_log(path):
    write(path, 0, 2, group="/")
    write(path, 0, 3, "w", group="/")
    assert_frames(cw.read_log(path), 3)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "r"},
        {"commit_seconds": -1},
        {"commit_seconds": float("nan")},
        {"commit_frames": 0},
        {"compression": "gizp"},
        {"reads": "rows"},
        {"group": ""},
        {"threads": 0},
        {"memory": "lots"},
        {"dtypes": {"a": "M8[D]"}},
        {"dtypes": "f4"},
    ],
    ids=str,
)
def test_bad_options_touch_no_file(tmp_path, options):
    with pytest.raises(cw.Error):
        cw.Log(tmp_path / "a.h5", **options)
    assert not os.listdir(tmp_path)


def test_netcdf_is_refused(tmp_path):
    with pytest.raises(errors.UnsupportedError, match="netCDF"):
        cw.Log(tmp_path / "a.nc")
    assert not os.listdir(tmp_path)


def test_one_writer_at_a_time_and_none_after_closing(path):
    with cw.Log(path) as log:
        log.append(frame(0))
        with pytest.raises(errors.BusyError):
            cw.Log(path)
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(log)
    log.close()
    assert len(log) == log.committed == 1
    for call in (lambda: log.append(frame(1)), log.commit, lambda: log.extend(columns(1, 2))):
        with pytest.raises(errors.ClosedError):
            call()


def test_a_newer_layout_is_refused(path):
    write(path, 0, 1)
    with cw.open(path, "r+") as file:
        file["log"].attrs["chunkwright-log"] = 3
    for opening in (cw.read_log, cw.Log):
        with pytest.raises(errors.FormatError, match=r"version 3.*Upgrade"):
            opening(path)


@pytest.mark.parametrize("name", ["copy.h5", "copy.zarr", "copy.nc"])
def test_a_log_is_still_one_after_rechunking(path, tmp_path, name):
    with cw.Log(path, compression="gzip", commit_frames=4) as log:
        log.extend(frame(n) | {"gaps": n if n % 2 else None} for n in range(10))
    cw.rechunk(path, tmp_path / name, chunks={0: 7}, compression="gzip:1")
    count = 10 if name == "copy.nc" else 30
    if name != "copy.nc":
        with cw.Log(tmp_path / name, commit_frames=3) as log:
            log.extend(frame(n) | {"gaps": n if n % 2 else None} for n in range(10, count))
        assert stock(tmp_path / name)[1]["step"].tolist() == list(range(30))
    found = dict(cw.read_log(tmp_path / name))
    assert list(found.pop("gaps")) == [n if n % 2 else None for n in range(count)]
    assert_frames(found, count)


def test_chunks_follow_the_reads_and_large_compressed_frames_have_their_own(tmp_path):
    def chunks(**options):
        write(tmp_path / "a.h5", 0, 1, "w", **options)
        with h5py.File(tmp_path / "a.h5") as file:
            return file["log/atoms/position"].chunks

    assert 1 < chunks()[0] < chunks(reads="columns")[0]
    ours = chunks(reads="columns", reader="chunkwright")[0]
    assert ours < chunks(reads="columns")[0] <= 2 * ours
    assert chunks(compression="gzip") == (1, 100, 3)


def test_a_stored_chunk_never_moves_and_the_file_does_not_bloat(tmp_path):
    path, places = tmp_path / "a.h5", {}
    with cw.Log(path, compression="gzip", commit_seconds=None, durable=False) as log:
        for count in [100] * 50 + [20_000, 1, 1]:
            log.extend({"n": np.arange(len(log), len(log) + count)})
            log.commit()
            with h5py.File(path) as file:
                assert np.array_equal(file["log/n"], np.arange(len(log)))
                file["log/n"].id.chunk_iter(
                    lambda c: places.setdefault(c[0], set()).add(c) and None
                )
    assert {len(each) for each in places.values()} == {1}
    assert path.stat().st_size < 0.6 * 8 * len(log)


@pytest.mark.parametrize("compression", ["gzip", "zstd", "shuffle", "lzf+checksum", "blosc"])
def test_a_compressed_tail_can_be_carried_on(tmp_path, compression):
    import hdf5plugin  # noqa: F401

    for start in range(0, 12, 4):
        write(tmp_path / "a.h5", start, start + 2, compression=compression)
        write(tmp_path / "a.h5", start + 2, start + 4, commit_frames=1)
        assert_frames(stock(tmp_path / "a.h5")[1], start + 4)


def test_large_compressed_frames_pass_through_a_tuned_encoder(path):
    pictures = np.random.default_rng(0).poisson(3, (3, 1500, 1500)).astype("u2")
    with cw.Log(path, compression="gzip:1", durable=False) as log:
        log.extend({"image": each} for each in pictures)
    assert np.array_equal(stock(path)[1]["image"], pictures)


STEPS = st.sampled_from(["commit", "reopen"]) | st.tuples(st.booleans(), st.integers(0, 70))


@settings(max_examples=25)
@given(
    st.lists(STEPS, max_size=8),
    st.sampled_from(["a.h5", "a.h5", "a.zarr"]),
    st.sampled_from([None, "gzip"]),
    st.sampled_from([1, 20_000, 10**6]),
)
def test_any_mix_of_calls_stores_the_same_frames(
    tmp_path_factory, steps, name, compression, memory
):
    path = tmp_path_factory.mktemp("mix") / name
    options = {"compression": compression, "memory": memory, "durable": False}
    log, rows = cw.Log(path, **options), np.empty((0, 120))
    for step in steps:
        if step == "commit":
            log.commit()
        elif step == "reopen":
            log.close()
            log = cw.Log(path, **options)
        else:
            new = np.arange(rows.size, rows.size + 120 * step[1]).reshape(-1, 120)
            log.extend({"v": new} if step[0] else ({"v": row} for row in new))
            rows = np.concatenate([rows, new])
    log.close()
    assert np.array_equal(stock(path)[1].get("v", rows[:0]), rows)


@pytest.mark.parametrize("value", [np.zeros(500), "text" * 1000], ids=["array", "text"])
def test_memory_is_bounded_however_long_the_transaction(tmp_path, value):
    with cw.Log(tmp_path / "a.h5", commit_seconds=None, memory="400kB", durable=False) as log:
        log.append({"v": value})
        tracemalloc.start()
        try:
            log.extend({"v": value} for _ in range(2000))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert log.committed == 0
    assert peak < 2_000_000


def test_the_example_carries_on(tmp_path):
    for count in (5000, 10_000):
        assert example_output("log_frames.py", tmp_path).startswith(f"{count} frames")
