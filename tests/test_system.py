"""What other systems and other processes rely on."""

import errno
import os
import pickle
import queue
import subprocess
import sys

import h5py
import numpy as np
import pytest

import chunkwright as cw
from chunkwright import errors
from chunkwright.system import disk


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_file_is_written_replaced_and_read_without_the_calls_of_linux(
    monkeypatch, tmp_path, name
):
    monkeypatch.setattr(disk, "_libc", lambda name: None)
    monkeypatch.setattr(disk, "preadv", disk._read_and_copy)
    values = np.arange(70_000.0)
    for mode, scale in ("x", 1), ("w", 2):
        with cw.open(tmp_path / name, mode) as file:
            file.create_array("x", data=values * scale, chunks=(1000,))
    with cw.open(tmp_path / name, "r+") as file:
        file["x"][:10] = values[:10] = 0
    with cw.open(tmp_path / name) as file:
        assert np.array_equal(file["x"][...], values * 2)
    assert os.listdir(tmp_path) == [name]


def test_an_early_sync_has_a_descriptor_of_its_own_and_raises_nothing(monkeypatch, tmp_path):
    seen = queue.Queue()

    def fail(descriptor):
        seen.put((os.fstat(descriptor).st_ino, os.lseek(descriptor, 0, os.SEEK_CUR)))
        raise OSError(errno.EIO, "the drive has failed")

    monkeypatch.setattr(os, "fdatasync", fail)
    early = disk.EarlySync()
    early.start(-1)
    with open(tmp_path / "a", "wb", buffering=0) as file:
        file.write(b"abc")
        early.start(file.fileno())
    assert seen.get(timeout=30) == ((tmp_path / "a").stat().st_ino, 0)


def test_an_error_keeps_its_fields_on_the_way_from_a_worker(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (100,), "f8", chunks=(100,), compression="gzip")
        array.id.write_direct_chunk((0,), b"no deflate stream")
    with cw.open(tmp_path / "a.h5") as file, pytest.raises(errors.CorruptError) as caught:
        file["x"][...]
    sent, got = caught.value, pickle.loads(pickle.dumps(caught.value))
    assert (str(got), got.problem, got.cause) == (str(sent), sent.problem, sent.cause)
    assert got.cause in got.problem != str(got)

    denied = errors.PermissionDeniedError("refused", permission="s3:PutObject")
    assert pickle.loads(pickle.dumps(denied)).permission == "s3:PutObject"


def test_an_interrupt_in_a_finalizer_still_stops_a_command():
    program = """
import signal, time
from chunkwright.cli import main, recover

class Struck:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def run(arguments):
    Struck()
    time.sleep(30)
    return 0

recover.run = run
raise SystemExit(main.main(["recover", "a.h5"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 130 and result.stderr.startswith("chunkwright: interrupted.")
