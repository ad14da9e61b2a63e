"""A copy that writes each block while it reads the next."""

import itertools
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import chunkwright as cw
from chunkwright.engine import transfer
from chunkwright.engine.workers import Workers, write_behind
from chunkwright.planning import strategy
from chunkwright.system import errands

VALUES = np.arange(40 * 600, dtype="i4").reshape(40, 600)


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES, chunks=(1, 600), compression="gzip")
    return tmp_path / "a.h5"


@pytest.fixture
def overlaps(monkeypatch):
    """Blocks are made small, and each copy that overlaps them is listed."""
    monkeypatch.setattr(strategy, "_EASY_BLOCK_NBYTES", 4800)
    monkeypatch.setattr(strategy, "_EASY_THREAD_NBYTES", 0)
    monkeypatch.setattr(strategy, "_PIECE_SECONDS", 0)
    seen = []
    monkeypatch.setattr(transfer, "write_behind", lambda jobs: seen.append(1) or write_behind(jobs))
    return seen


def rechunk(source, target):
    cw.rechunk(source, target, chunks=(2, 100), compression="gzip", threads=2)


def stock(path):
    if path.suffix == ".zarr":
        return zarr.open_group(path)["a"][...]
    with h5py.File(path) as file:
        return file["a"][...]


@pytest.mark.parametrize("name", ["b.h5", "b.nc", "b.zarr"])
def test_the_values_arrive(source, tmp_path, overlaps, name):
    rechunk(source, tmp_path / name)
    assert overlaps and np.array_equal(stock(tmp_path / name), VALUES)


def test_a_damaged_source_leaves_nothing_behind(source, tmp_path, overlaps):
    with h5py.File(source, "r+") as file:
        file["a"].id.write_direct_chunk((30, 0), b"no deflate")
    with pytest.raises(cw.errors.CorruptError, match=r"chunk \(30, 0\)"):
        rechunk(source, tmp_path / "b.zarr")
    assert overlaps and list(tmp_path.iterdir()) == [source]


def test_a_caller_that_holds_the_lock_of_h5py_takes_turns(source, tmp_path, overlaps):
    with h5py.File(source) as file:
        file.visit(lambda name: rechunk(source, tmp_path / "b.h5"))
    assert not overlaps and np.array_equal(stock(tmp_path / "b.h5"), VALUES)


def test_an_xarray_object_is_never_read_during_a_write(tmp_path, overlaps):
    rechunk(xr.Dataset({"a": (("y", "x"), VALUES)}), tmp_path / "b.nc")
    assert not overlaps and np.array_equal(stock(tmp_path / "b.nc"), VALUES)


def test_each_job_runs_beside_the_making_of_the_next_and_of_no_other():
    meeting, finished = threading.Barrier(2, timeout=20), []

    def steps(number):
        yield meeting.wait()
        finished.append(number)

    def jobs():
        for number in range(4):
            yield steps(number)
            assert finished == [*range(number)]
            meeting.wait()

    write_behind(jobs())
    assert finished == [0, 1, 2, 3]


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failed_write_is_raised_and_no_later_one_starts(failing):
    started = []

    def steps(number):
        yield started.append(number)
        if number == failing:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        write_behind(map(steps, range(3)))
    assert started == [*range(failing + 1)]


def test_an_interrupted_read_stops_the_write_between_its_steps():
    def jobs():
        yield iter(int, 1)  # It has no end.
        raise KeyboardInterrupt

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        write_behind(jobs())
    assert set(threading.enumerate()) <= threads


def retrying(_):
    """As the requests of a batch do when their server is busy."""
    errands.Errand().run(errands.pause, 3600)


ENDLESS_WRITES = {
    "tasks": lambda workers: map(workers.each, [int], [itertools.count()]),
    "ordered tasks": lambda workers: map(max, [workers.map(int, itertools.count())]),
    "retries": lambda workers: map(workers.each, [retrying], [range(4)]),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("write", ENDLESS_WRITES)
def test_an_interrupted_read_stops_a_write_that_has_no_end(write, threads):
    began, writers = threading.Event(), []

    def steps():
        writers.append(threading.current_thread())
        began.set()
        yield from ENDLESS_WRITES[write](Workers(threads))

    def jobs():
        yield steps()
        began.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_behind(jobs())
    assert not writers[0].is_alive()


@pytest.mark.parametrize("behind", [False, True])
def test_no_task_outlives_a_second_interrupt(behind):
    began, finished = threading.Event(), []

    def task(_):
        if threading.current_thread() is threading.main_thread():
            began.wait()
            raise KeyboardInterrupt
        began.set()
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        finished.append(True)

    def jobs():
        yield map(task, [0])
        task(1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_behind(jobs()) if behind else Workers(2).each(task, range(2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert finished


def test_an_exit_hook_can_still_write():
    code = (
        "import atexit; from chunkwright.engine.workers import write_behind\n"
        "atexit.register(write_behind, [map(print, 'ab'), map(print, 'c')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"a", b"b", b"c"]
