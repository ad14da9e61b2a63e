"""A killed rechunk to Zarr goes on from its finished work."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import zarr
from support.command import run
from support.strategies import numbered

import chunkwright as cw
from chunkwright.copying import resume

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

KILLED_PART_WAY = """
import itertools, os, sys
import chunkwright as cw
from chunkwright.engine import writer

count, put = itertools.count(), writer.ChunkWriter._put
writer.ChunkWriter._put = lambda *given: put(*given) if next(count) < 5 else os.kill(os.getpid(), 9)
writer.batch_count = lambda nbytes: 1
cw.rechunk(*sys.argv[1:3], chunks=(200, 10, 10), shards=sys.argv[3], threads=1, arrays="t2m")
"""
OPTIONS = {"chunks": (200, 10, 10), "arrays": "t2m"}


def kill_part_way(source, target, shards="none"):
    """The files of the chunks that were finished."""
    process = subprocess.run([sys.executable, "-c", KILLED_PART_WAY, source, target, shards])
    assert process.returncode == -signal.SIGKILL and not target.exists()
    finished = [path for path in target.parent.glob(".*/t2m/c/**/*") if path.is_file()]
    assert finished
    return finished


def assert_complete(target):
    np.testing.assert_array_equal(
        zarr.open_group(target)["t2m"][...], numbered((200, 40, 60), "f4")
    )
    assert sorted(each.name for each in target.parent.iterdir()) == ["maps.nc", "out.zarr"]
    assert not list(target.rglob(".*"))


@pytest.mark.parametrize("shards", ["none", "200x20x10"])
def test_finished_chunks_are_not_written_again(maps, tmp_path, shards):
    target = tmp_path / "out.zarr"
    finished = {
        (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in kill_part_way(maps, target, shards)
    }
    run(
        "rechunk",
        maps,
        target,
        "--chunks",
        "200x10x10",
        "--shards",
        shards,
        "--array",
        "t2m",
        "--resume",
    )
    assert finished < {(path.stat().st_ino, path.stat().st_mtime_ns) for path in target.rglob("*")}
    assert_complete(target)


def test_other_options_or_a_changed_source_are_refused_and_the_work_is_kept(maps, tmp_path):
    target = tmp_path / "out.zarr"
    finished = kill_part_way(maps, target)
    for options in ({"chunks": (200, 20, 10)}, {"compression": "gzip"}, {"zarr_format": 2}):
        with pytest.raises(cw.Error, match="the options have changed"):
            cw.rechunk(maps, target, resume=True, **OPTIONS | options)
    os.utime(maps, ns=(0, 0))
    with pytest.raises(cw.Error, match="the source has changed"):
        cw.rechunk(maps, target, resume=True, **OPTIONS)
    assert all(path.exists() for path in finished)
    cw.rechunk(maps, target, chunks=(100, 20, 20))
    assert_complete(target)


def test_after_a_restart_of_the_machine_torn_chunks_are_written_again(maps, tmp_path, monkeypatch):
    os.truncate(kill_part_way(maps, tmp_path / "out.zarr")[0], 0)
    monkeypatch.setattr(resume, "boot_id", lambda: "a later one")
    cw.rechunk(maps, tmp_path / "out.zarr", resume=True, **OPTIONS)
    assert_complete(tmp_path / "out.zarr")


def test_chunks_without_a_record_are_not_trusted(maps, tmp_path):
    kill_part_way(maps, tmp_path / "out.zarr")[0].write_bytes(b"from some other job")
    next(tmp_path.rglob("rechunk.json")).unlink()
    cw.rechunk(maps, tmp_path / "out.zarr", resume=True, **OPTIONS)
    assert_complete(tmp_path / "out.zarr")


def test_a_record_of_a_later_version_is_refused(maps, tmp_path):
    kill_part_way(maps, tmp_path / "out.zarr")
    next(tmp_path.rglob("rechunk.json")).write_text('{"version": 3}')
    with pytest.raises(cw.Error, match="version 3"):
        cw.rechunk(maps, tmp_path / "out.zarr", resume=True, **OPTIONS)
