"""What other systems and other processes rely on."""

import errno
import os
import pickle
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest

import chunkwright as cw
from chunkwright import errors
from chunkwright.commit.journal import overlay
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


def fail_early_syncs(monkeypatch, number):
    """As where a lost write is told only to the first sync. Gives the descriptors that failed."""
    failed, writer, fdatasync = [], threading.get_ident(), os.fdatasync

    def sync(descriptor):
        if threading.get_ident() == writer:
            return fdatasync(descriptor)
        failed.append(descriptor)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fdatasync", sync)
    monkeypatch.setattr(overlay, "_WRITEBACK_NBYTES", 4096)
    return failed


@pytest.mark.parametrize("mode", ["w", "r+"])
def test_a_write_that_an_early_sync_finds_lost_fails_the_commit(monkeypatch, tmp_path, mode):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["old"] = [1, 2]
    fail_early_syncs(monkeypatch, errno.EIO)
    with pytest.raises(errors.FileError) as caught, cw.open(tmp_path / "a.h5", mode) as file:
        file.create_array("new", data=np.arange(100_000), chunks=(1000,), compression=None)
    assert caught.value.errno == errno.EIO
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(file) == ["old"]


def test_an_early_sync_that_is_refused_does_no_harm(monkeypatch, tmp_path):
    failed = fail_early_syncs(monkeypatch, errno.EBADF)
    disk.EarlySync().start(-1)
    with cw.open(tmp_path / "a.h5", "w") as file:
        file.create_array("new", data=np.arange(100_000), chunks=(1000,), compression=None)
    with h5py.File(tmp_path / "a.h5") as file:
        assert failed
        assert np.array_equal(file["new"], np.arange(100_000))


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
