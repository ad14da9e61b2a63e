"""Writes that a kill cannot split, against real kills and against writing them one by one."""

import errno
import os
import random
import subprocess
import sys
import time
from contextlib import closing

import h5py
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.commit.journal import stand_in
from chunkwright.commit.journal.one_step import apply_at_once
from chunkwright.commit.journal.record import Extent
from chunkwright.errors import FileError
from chunkwright.formats.opening import open_tree
from chunkwright.system import disk

WRITER = """
import itertools, os, sys
from chunkwright.system import disk

descriptor = os.open(sys.argv[1], os.O_RDWR)
nbytes = disk.AT_ONCE_NBYTES // disk.AT_ONCE_PIECES
places = range(3500, 3500 + 8192 * disk.AT_ONCE_PIECES, 8192)
turns = [[(at, bytes([value]) * nbytes) for at in places] for value in (1, 2)]
for _ in sys.stdin:
    if child := os.fork():
        os.waitpid(child, 0)
        print("ended", flush=True)
        continue
    assert disk.write_at_once(descriptor, turns[1])
    print(os.getpid(), flush=True)
    for pieces in itertools.islice(itertools.cycle(turns), 10_000):
        assert disk.write_at_once(descriptor, pieces)
    os._exit(0)
"""


@pytest.mark.slow
def test_a_real_kill_leaves_all_of_the_largest_step_or_none(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(8192 * disk.AT_ONCE_PIECES))
    pipes, chance, seen = (
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
        random.Random(0),
        set(),
    )
    with subprocess.Popen([sys.executable, "-c", WRITER, path], text=True, **pipes) as writer:
        for _ in range(200):
            print(file=writer.stdin, flush=True)
            child = int(writer.stdout.readline())
            time.sleep(chance.random() / 100)
            os.kill(child, 9)
            assert writer.stdout.readline() == "ended\n"
            counts = np.bincount(np.fromfile(path, np.uint8), minlength=3)[1:].tolist()
            assert sorted(counts) == [0, disk.AT_ONCE_NBYTES]
            seen.add(tuple(counts))
    assert len(seen) == 2


@pytest.mark.parametrize("most_pieces", [3, 6, 1024])
def test_one_step_gives_what_the_writes_would_in_turn(tmp_path, monkeypatch, most_pieces):
    monkeypatch.setattr(disk, "AT_ONCE_PIECES", most_pieces)
    for seed in range(20):
        chance = np.random.default_rng(seed)
        old = chance.integers(0, 256, 20_000, np.uint8)
        staged = old + (chance.random(len(old)) < chance.choice([0, 0.002, 0.02, 1]))
        edges = np.sort(chance.choice(np.arange(50, len(old)), 2 * (seed % 9), False)).tolist()
        writes = [Extent(a, b - a, a) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        extents, expected = [Extent(0, 50, 100), *writes, Extent(0, 50, 0)], old.copy()
        for offset, nbytes, source in extents:
            expected[offset : offset + nbytes] = staged[source : source + nbytes]
        old.tofile(tmp_path / "data")
        staged.tofile(tmp_path / "journal")
        with open(tmp_path / "journal") as journal, open(tmp_path / "data", "r+") as data:
            assert apply_at_once(journal.fileno(), data.fileno(), extents)
        assert (tmp_path / "data").read_bytes() == expected.tobytes()


@pytest.mark.parametrize("done", range(1, 6))
def test_a_step_that_stops_after_any_piece_is_finished_by_recovery(tmp_path, monkeypatch, done):
    def stop_short(descriptor, pieces):
        for offset, data in pieces[:done]:
            disk.write(descriptor, offset, data)
        raise OSError(errno.EIO, "the disk failed")

    new = np.zeros(2000)
    new[::20] = 1
    with h5py.File(path := tmp_path / "file.h5", "w") as file:
        file["a"] = np.zeros(2000)
    with monkeypatch.context() as patched, closing(open_tree(str(path), "r+")) as tree:
        patched.setattr(disk, "write_at_once", stop_short)
        patched.setattr(stand_in, "_take_the_name", lambda *_: None)
        tree.transaction.hide_partial_commits(overwrites=True)
        with tree.file.guard():
            tree.node("/a")[:] = new
        with pytest.raises(FileError, match="the next open finishes"):
            tree.transaction.commit()
    cw.open(path, "r+").close()
    with h5py.File(path) as file:
        assert np.array_equal(file["a"], new)


def test_a_file_that_cannot_be_mapped_is_left_to_plain_writes(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with disk.opened(path, os.O_WRONLY) as descriptor:
        assert not disk.write_at_once(descriptor, [(0, b"new")])
    assert path.read_bytes() == b"old"
