"""Real kills, signals, forks and exits. None may crash the interpreter or tear a commit."""

import gc
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from support.commits import FORMATS, change, create, leftovers, number_in, running, stock_number_in

import chunkwright as cw
from chunkwright.system import disk

formats = pytest.mark.parametrize("kind", ["hdf5", "zarr3"])


def commit_for_ever(path, tell, *, first, durable=True):
    with cw.open(path, "r+", durable=durable) as file:
        for number in itertools.count(first):
            change(file, number)
            file.commit()
            tell(number)


@formats
def test_sigkill_loses_no_acknowledged_commit(tmp_path, kind):
    path, chance, last = create(tmp_path, kind), random.Random(1), 0
    for trial in range(10):
        options = {"first": last + 1, "durable": bool(trial % 2)}
        with running(lambda tell, options=options: commit_for_ever(path, tell, **options)) as child:
            first = child.hear()
            time.sleep(chance.uniform(0, 0.03))
            status, later = child.kill()
        acknowledged, last = max([first, *later]), number_in(path)
        assert status == -signal.SIGKILL
        assert last in (acknowledged, acknowledged + 1)
        assert stock_number_in(path) == last


@formats
def test_a_second_writer_is_refused_until_the_first_is_dead(tmp_path, kind):
    path = create(tmp_path, kind)

    def hold(tell):
        with cw.open(path, "r+") as file:
            change(file, 1)
            if not (grandchild := os.fork()):
                tell(os.getpid())
                time.sleep(20)
                os._exit(0)
            os.waitpid(grandchild, 0)

    with running(hold) as child:
        grandchild = child.hear()
        try:
            for mode in ("r+", "a", "w"):
                with pytest.raises(BlockingIOError, match="another writer"):
                    cw.open(path, mode)
            assert number_in(path) == 0
            os.kill(child.pid, signal.SIGKILL)
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            assert number_in(path, "r+") == 0  # The child that outlives it holds no lock.
        finally:
            os.kill(grandchild, signal.SIGKILL)


@pytest.mark.slow
@formats
def test_ctrl_c_at_any_moment_leaves_a_whole_commit_and_a_usable_handle(tmp_path, kind):
    path = create(tmp_path, kind)

    def interrupt_often(tell):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance, number = random.Random(2), 0
        with cw.open(path, "r+", durable=False) as file:
            for _ in range(40):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 0.03))
                    deadline = time.monotonic() + 0.3  # Python drops what a finalizer raises.
                    while time.monotonic() < deadline:
                        change(file, number + 1)
                        file.commit()
                        number += 1
                except KeyboardInterrupt:
                    file.rollback()
                found = number_in(path)
                assert found in (number, number + 1)
                number = found
            tell(number)

    with running(interrupt_often) as child:
        status, told = child.wait()
    assert (status, told) == (0, [stock_number_in(path)])
    assert not leftovers(path)


def test_ctrl_c_as_a_zarr_transaction_begins_leaves_nothing(tmp_path, monkeypatch):
    path, make_folder = create(tmp_path, "zarr3"), disk.make_folder

    def interrupted(folder):
        make_folder(folder)
        signal.raise_signal(signal.SIGINT)

    def begin(tell):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), cw.open(path, "r+", threads=1) as file:
            change(file, 1)

    monkeypatch.setattr(disk, "make_folder", interrupted)
    with running(begin) as child:
        assert child.wait() == (0, [])
    assert not leftovers(path)
    assert stock_number_in(path) == 0


@formats
@pytest.mark.parametrize("mode", ["r+", "w"])
def test_a_real_limit_on_space_gives_our_error(tmp_path, kind, mode):
    path = create(tmp_path, kind)

    def overflow(tell):
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        values = np.random.default_rng(0).random(400_000)
        with pytest.raises(cw.Error, match="File too large"), cw.open(path, mode) as file:
            file.attrs["number"] = 9
            file.create_array("large", data=values, chunks=(40_000,))

    with running(overflow) as child:
        assert child.wait()[0] == 0
    assert stock_number_in(path) == 0
    assert not leftovers(path)


@formats
@pytest.mark.parametrize("mode", ["r+", "w"])
def test_a_forked_child_cannot_touch_the_transaction(tmp_path, kind, mode):
    path = create(tmp_path, kind)
    with cw.open(path, mode) as file:
        file.create_array("more", data=np.arange(5000))

        def meddle(tell):
            for attempt in (file.commit, file.rollback, lambda: file.create_group("g")):
                with pytest.raises(cw.Error):
                    attempt()
            file.close()
            gc.collect()

        with running(meddle) as child:
            assert child.wait()[0] == 0
        assert number_in(path) == 0
    with cw.open(path) as file:
        assert file["more"][...].tolist() == list(range(5000))


EXITING = """
import os, sys, threading, time
import numpy as np
import chunkwright as cw

def start(path, mode):
    file = cw.open(path, mode)
    file.attrs["number"] = 9
    return file, file.create_array("more", data=np.arange(99_999), chunks=(999,))

def scribble(array):
    try:
        while True:
            array[:5000] = 1
    except Exception:
        pass

paths = sys.argv[1:]
handles = [start(path, mode) for path, mode in zip(paths, ["r+", "w"] * 4)]
handles.append(handles)
reader = cw.open(paths[0])["flat"]

file, array = start(paths[0] + "-forked.h5", "w")
file.commit()
array[:] = 7
if not os.fork():
    sys.exit()
assert os.wait()[1] == 0
file.close()

for _, array in handles[:2]:
    threading.Thread(target=scribble, args=[array], daemon=True).start()
time.sleep(0.05)
"""


def test_leaving_the_interpreter_with_open_handles_forgets_their_changes(tmp_path):
    paths = [create(tmp_path, kind) for kind in FORMATS]
    command = [sys.executable, "-X", "faulthandler", "-c", EXITING, *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.count("never committed") == len(paths)
    for path in paths:
        assert not leftovers(path)
        assert stock_number_in(path) == 0
    with cw.open(f"{paths[0]}-forked.h5") as file:
        assert (file["more"][...] == 7).all()


@formats
@pytest.mark.slow
def test_a_transaction_may_be_far_larger_than_its_memory(tmp_path, kind):
    path, row = tmp_path / FORMATS[kind], np.arange(2**15, dtype="f8")
    options = {"durable": False, "memory": "8MB", "threads": 1}
    with cw.open(path, "w", **options) as file:
        shape = (256, row.size)
        array = file.create_array("a", shape=shape, dtype="f8", chunks=(1, -1), compression=None)
        array[...] = row
        file.commit()
        tracemalloc.start()
        try:
            for index in range(len(array)):
                array[index] = row + index
            file.commit()
            peak_nbytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak_nbytes < 8e6 < array.nbytes / 8
    with cw.open(path) as file:
        assert file["a"][:, 5].tolist() == list(range(5, 261))
