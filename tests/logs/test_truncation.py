"""Cutting a log back to a checkpoint, whatever strikes meanwhile."""

import itertools
import random
import time

import h5py
import numpy as np
import pytest
from support.commits import running
from support.crashes import Disk
from support.logs import KINDS, followed, plain, stock, stock_frames, uneven

import chunkwright as cw
from chunkwright import errors
from chunkwright.integrations.bluesky import LogStream


def test_masks_are_cut_too(path):
    with cw.Log(path, compression="gzip", durable=False) as log:
        log.extend({"n": [1, None, 3, None]})
        with pytest.raises(errors.OptionError, match="has only 4"):
            log.truncate(5)
        with pytest.raises(errors.OptionError):
            log.truncate(-1)
        log.truncate(3)
        assert len(log) == log.committed == cw.read_log(path).frames == 3
        log.append({"n": 4})
    assert list(cw.read_log(path)["n"]) == [1, None, 3, 4]
    assert stock(path)[0]["chunkwright-log"] == 1


def test_followers_notice_even_if_the_log_has_grown_back(path):
    with cw.Log(path, durable=False) as log:
        log.extend({"n": range(6)})
        log.commit()
        cuts, stale = [], cw.read_log(path)
        strict, rewinding = (
            cw.read_log(path).follow(timeout=0, on_truncate=each) for each in (None, cuts.append)
        )
        for follower in (strict, rewinding):
            assert [each["n"] for each in itertools.islice(follower, 6)] == list(range(6))
        for kept in (4, 2, 5):
            log.truncate(kept)
            log.extend({"n": np.arange(kept, 7) + 10 * kept})
    with pytest.raises(errors.DataError, match="truncated to 2 frames"):
        next(strict)
    assert ([each["n"] for each in rewinding], cuts) == ([22, 23, 24, 55, 56], [2])
    with pytest.raises(errors.DataError, match="refresh"):
        stale["n"][:]
    assert (stale.refresh(), stale["n"][-1]) == (7, 56)


def test_a_follower_goes_on_if_it_lost_nothing(path):
    with cw.Log(path, durable=False) as log:
        log.extend({"n": range(3)})
        log.commit()
        follower = cw.read_log(path).follow(timeout=0)
        assert len([*itertools.islice(follower, 3)]) == 3
        log.extend({"n": range(3, 6)})
        log.truncate(4)
    assert list(follower) == [{"n": 3}]


def test_frames_that_a_stream_announced_stay(tmp_path):
    with cw.Log(tmp_path / "a.h5", commit_frames=1) as log:
        log.extend({"n": range(5)})
        LogStream(log).documents(3)
        with pytest.raises(errors.DataError, match="announced 3"):
            log.truncate(2)
        log.truncate(3)


@pytest.mark.parametrize("tried", [6, pytest.param(80, marks=pytest.mark.slow)])
def test_a_crash_at_any_step_leaves_one_whole_commit(path, tmp_path_factory, tried):
    """An append, a column that comes late, a truncation, and other frames in the same place."""
    first = plain(map(uneven, range(8)))
    states = [first[:6], first[:7], first, first[:2], [*first[:2], *plain([uneven(2, 1)])]]
    with cw.Log(path, compression="gzip", **KINDS) as log:
        log.extend(map(uneven, range(6)))
    with Disk(path.parent) as disk, cw.Log(path, commit_frames=1, **KINDS) as log:
        for state, frame in enumerate([uneven(6), uneven(7), None, uneven(2, 1)]):
            disk.mark(state)
            log.append(frame) if frame else log.truncate(2)
        disk.mark(4)
    chance, wreck = random.Random(0), tmp_path_factory.mktemp("wreck")
    assert len(disk.moments) > 40
    for moment in chance.sample(disk.moments, min(tried, len(disk.moments))):
        for crash in (moment.after_kill, lambda f, m=moment: m.after_power_cut(f, chance)):
            state = moment.note or 0
            with Disk():
                assert followed(crash(wreck) / path.name) in states[state : state + 2]


def test_a_kill_leaves_frames_of_one_history(path):
    def write(tell):
        log = cw.Log(path, commit_frames=2, compression="gzip", durable=False, **KINDS)
        for run in itertools.count():
            log.extend(uneven(len(log), run) for _ in range(6))
            log.truncate(len(log) - 3)
            tell(log.committed)

    chance, count = random.Random(0), 0
    for _ in range(4):
        with running(write) as writer:
            count = writer.hear()
            time.sleep(chance.uniform(0, 0.05))
            count = max(writer.kill()[1], default=count)
        frames = followed(path)
        assert len(frames) >= count
        assert frames == plain(uneven(n, each["step"] // 1000) for n, each in enumerate(frames))
    cw.Log(path).close()
    assert stock_frames(path) == frames


def test_a_stock_swmr_reader_gets_right_values_at_every_step_of_an_append(tmp_path_factory):
    folder, wreck = tmp_path_factory.mktemp("log"), tmp_path_factory.mktemp("wreck")
    with cw.Log(folder / "a.h5", commit_frames=4, chunks={"both": 4}, **KINDS) as log:
        log.extend(uneven(n, n >= 9) for n in range(14))
        log.truncate(9)
        with Disk(folder) as disk:
            log.extend(map(uneven, range(9, 17)))
    counts = set()
    for moment in disk.moments:
        with h5py.File(moment.after_kill(wreck) / "a.h5", swmr=True, libver="latest") as file:
            values, numbers, offsets = (
                file[f"log/{prefix}both"][:] for prefix in ("", "_frames/", "_offsets/")
            )
        spans = itertools.pairwise(offsets[offsets <= len(values)])
        found = {n: values[a:b].tolist() for n, (a, b) in zip(numbers, spans, strict=False)}
        assert found == {n: uneven(n)["both"].tolist() for n in range(1, 2 * len(found), 2)}
        counts.add(len(found))
    assert (min(counts), max(counts)) == (4, 8)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_followers_notice_a_log_that_is_started_afresh(path, length):
    def start(first, length):
        with cw.Log(path, "w", durable=False) as log:
            log.extend({"step": np.arange(first, first + length), f"from{first}": [0] * length})

    start(0, 3)
    with cw.read_log(path) as found:
        kept = []
        follower = found.follow(timeout=0, on_truncate=kept.append)
        assert [next(follower)["step"] for _ in range(3)] == [0, 1, 2]
        for first in (100, 200):
            start(first, length)
            assert [next(follower) for _ in range(length)] == [
                {"step": first + n, f"from{first}": 0} for n in range(length)
            ]
        assert kept == [0, 0]
