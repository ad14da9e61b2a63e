"""When frames become safe, and what is left when things go wrong."""

import errno
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import h5py
import numpy as np
import pytest
from support.commits import running
from support.crashes import Disk
from support.logs import assert_frames, frame, stock

import chunkwright as cw
from chunkwright import errors


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def full(operation):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def assert_carries_on(path, fewest, most=None):
    with cw.read_log(path) as found:
        count = found.frames
        assert_frames(found, count)
    assert fewest <= count <= (count if most is None else most)
    with cw.Log(path, durable=False) as log:
        log.append(frame(count))
    with cw.read_log(path) as found:
        assert_frames(found, count + 1)
    return count + 1


def test_commits_by_count(path):
    with cw.Log(path, commit_frames=3, commit_seconds=None, memory=12_000) as log:
        for number in range(10):
            log.append(frame(number))
            assert log.committed == cw.read_log(path).frames == (number + 1) // 3 * 3


def test_commits_by_time_when_appends_pause(path):
    with cw.Log(path, commit_seconds=0.05) as log:
        for count in (2, 4):
            log.extend(map(frame, (count - 2, count - 1)))
            until(lambda: log.committed == len(log))
            assert_frames(stock(path)[1], count)
    assert "chunkwright-log" not in [thread.name for thread in threading.enumerate()]


def test_a_slow_appender_does_not_depend_on_the_timer(path):
    with cw.Log(path, commit_seconds=0.02) as log:
        time.sleep(0.03)
        log.append(frame(0))
        assert log.committed == 1


def test_an_exception_keeps_the_frames_before_it(path):
    with suppress(ZeroDivisionError), cw.Log(path) as log:
        log.append(frame(0))
        raise ZeroDivisionError
    assert_frames(stock(path)[1], 1)


def test_a_dropped_log_commits(path):
    cw.Log(path).append(frame(0))
    gc.collect()
    assert_carries_on(path, 1, 1)


def test_the_end_of_the_interpreter_commits(tmp_path):
    script = (
        "import chunkwright as cw\n"
        "logs = [cw.Log(name, compression='gzip') for name in ('a.h5', 'a.zarr')]\n"
        "for log in logs: log.append({'v': 1}); log.commit(); log.extend({'v': [2] * 99_999})\n"
        "raise SystemExit(3)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (3, b"")
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "a.zarr"]
    assert [cw.read_log(each).frames for each in tmp_path.iterdir()] == [100_000] * 2


def test_a_forked_child_leaves_the_log_to_its_parent(path):
    def child(tell):
        with pytest.raises(errors.ClosedError, match="forked"):
            log.append(frame(9))
        log.close()
        tell(1)

    with cw.Log(path, commit_seconds=3600) as log:
        log.append(frame(0))
        with running(child) as process:
            assert process.hear() == 1
        assert cw.read_log(path).frames == 0
        log.append(frame(1))
    assert_frames(stock(path)[1], 2)


def test_threads_share_a_log(tmp_path):
    def work(first):
        log.extend({"a": n, "b": [n, n]} for n in range(first, 8000, 4))

    with cw.Log(tmp_path / "a.h5", commit_seconds=0.01, durable=False) as log:
        threads = [threading.Thread(target=work, args=[first]) for first in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    found = stock(tmp_path / "a.h5")[1]
    assert sorted(found["a"]) == list(range(8000))
    assert (found["a"] == found["b"].T).all()


@pytest.mark.parametrize("interrupt", [True, False], ids=["ctrl-c", "handler commits"])
def test_a_signal_never_splits_or_repeats_a_frame(tmp_path, interrupt):
    armed = []

    def handler(*_):
        if armed and armed.pop():
            if interrupt:
                raise KeyboardInterrupt
            log.commit()

    # Python 3.13.0 lets an exception at a loop's backward jump escape a `with` in that function.
    def append_until_signalled():
        armed.append(True)
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-3))
        while armed:
            log.append(frame(len(log)))

    chance, before = random.Random(0), signal.signal(signal.SIGALRM, handler)
    try:
        with cw.Log(tmp_path / "a.h5", durable=False, memory="50kB", commit_frames=40) as log:
            rounds = 0
            while (rounds := rounds + 1) <= 150 or len(log) <= 20:
                with suppress(KeyboardInterrupt):
                    append_until_signalled()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_frames(stock(tmp_path / "a.h5")[1], len(log))


@pytest.mark.parametrize("after", [0, 3, 9, 14])
def test_a_full_disk_stops_the_log_and_says_what_is_safe(path, after):
    with Disk() as disk, cw.Log(path, commit_seconds=None) as log:
        log.extend(map(frame, range(3)))
        log.commit()
        log.extend(map(frame, range(3, 6)))
        with disk.failing(after, full), pytest.raises(OSError, match="first 3 of 6") as caught:
            log.commit()
        assert caught.value.errno == errno.ENOSPC
        with pytest.raises(errors.ClosedError, match="No space"):
            log.append(frame(6))
    assert assert_carries_on(path, 3) in (4, 7)


@pytest.mark.parametrize("call", [cw.Log.close, cw.Log.commit, lambda log: log.append(frame(2))])
def test_a_failure_in_the_background_comes_with_the_next_call(tmp_path, monkeypatch, call):
    clock = [0.0]  # So that no commit is due too early, on however slow a machine.
    monkeypatch.setattr("chunkwright.logs.log.monotonic", lambda: clock[0])
    with Disk() as disk, cw.Log(tmp_path / "a.h5", commit_seconds=0.05) as log:
        log.append(frame(0))
        log.commit()
        log.append(frame(1))
        with disk.failing(0, full):
            clock[0] += 1
            until(lambda: log.closed)
            with pytest.raises(OSError, match="No space"):
                call(log)
    assert_carries_on(tmp_path / "a.h5", 1, 1)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_kill_loses_no_acknowledged_frame(path, compression):
    def write(tell):
        log = cw.Log(path, compression=compression, commit_frames=3, memory=12_000, durable=False)
        while True:
            log.append(frame(len(log)))
            tell(log.committed)

    chance, count = random.Random(0), 0
    for _ in range(5):
        with running(write) as writer:
            while writer.hear() <= count:
                pass
            time.sleep(chance.uniform(0, 0.02))
            acknowledged = max(writer.kill()[1], default=0)
        count = assert_carries_on(path, max(acknowledged, count + 1))


def test_a_crash_at_any_step_leaves_one_whole_commit(path, tmp_path_factory):
    """The second commit is a pure append, and the third widens a column and starts a mask."""
    rows = [(0, 0), (1, 1), (2.5, None)]
    with cw.Log(path, compression="gzip") as log:
        log.append({"a": 0, "b": 0})
    with Disk(path.parent) as disk, cw.Log(path, commit_frames=1) as log:
        for a, b in rows[1:]:
            disk.mark(len(log))
            log.append({"a": a, "b": b})
        disk.mark(3)
    chance, wreck = random.Random(0), tmp_path_factory.mktemp("wreck")
    assert len(disk.moments) > 20
    for moment in disk.moments:
        for crash in (moment.after_kill, lambda f, m=moment: m.after_power_cut(f, chance)):
            with Disk(), cw.read_log(crash(wreck) / path.name) as found:
                assert found.frames >= (moment.note or 1)
                assert list(zip(found["a"], found["b"], strict=True)) == rows[: found.frames]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_stock_h5py_reads_right_values_at_every_step_of_a_commit(tmp_path_factory, compression):
    folder, wreck = tmp_path_factory.mktemp("log"), tmp_path_factory.mktemp("wreck")
    with cw.Log(folder / "a.h5", compression=compression, commit_frames=15) as log:
        log.extend(map(frame, range(15)))
        with Disk(folder) as disk:
            log.extend(map(frame, range(15, 45)))
    assert len(disk.moments) > 20
    for moment in disk.moments:
        found = stock(moment.after_kill(wreck) / "a.h5")[1]
        shortest = min(map(len, found.values()))
        assert shortest >= 15
        assert_frames({name: values[:shortest] for name, values in found.items()}, shortest)


def test_readers_in_another_process_see_no_wrong_row(tmp_path):
    path = tmp_path / "a.h5"

    def write(tell):
        log = cw.Log(path, compression="gzip", commit_frames=2, durable=False)
        log.extend(map(frame, range(2)))
        tell(2)
        log.extend(map(frame, range(2, 10**6)))

    with running(write) as writer:
        writer.hear()
        ours, lengths = cw.read_log(path), set()
        while len(lengths) < 30:
            last = ours.refresh() - 1
            assert ours["step"][-1] == ours["atoms/position"][-1].min() == last
            with h5py.File(path, swmr=True, libver="latest") as file:
                for name in ("step", "atoms/position", "atoms/box"):
                    dataset = file["log"][name]
                    assert np.all(dataset[-1] == len(dataset) - 1)
            lengths.add(last)
