"""What a commit costs, and what it is worth when the writer is killed."""

import itertools
import os
import random
import shutil
import signal
import time
import warnings
from collections import Counter
from functools import partial

import h5py
import numpy as np
import zarr

import chunkwright as cw
from benchmarks.fields import field, holds
from benchmarks.harness import OURS, Race, Timed, cached, remove, row, scratch, shrunk, survey


@row(["gzip", "uncompressed"], against=True)
def overwrite(codec):
    """Overwrite 100 MB of winds in {} chunks of 1 MB, and commit."""
    values = field("winds")
    old, new = values[: len(values) // 2], values[len(values) // 2 :]
    chunks = (24, *values.shape[1:])

    def create(path):
        filters = {"compression": "gzip", "shuffle": True} if codec == "gzip" else {}
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=old, chunks=chunks, **filters)

    def ours(path, durable=True):
        with cw.open(path, "r+", durable=durable) as file:
            file["a"][...] = new

    def stock(path, sync=False):
        with h5py.File(path, "r+") as file:
            file["a"][...] = new
            file.flush()
            if sync:
                os.fsync(file.id.get_vfd_handle())

    writers = {
        OURS: ours,
        "h5py": stock,
        "h5py, synced": partial(stock, sync=True),
        "our `durable=False`": partial(ours, durable=False),
    }
    if codec == "gzip":
        del writers["h5py, synced"]  # Its sync is lost in the time that it takes to encode.
    reset = partial(shutil.copyfile, cached(f"commit-{codec}.h5", create))
    return Race(writers, holds(new, chunks), "commit.h5", compare_sizes=False, before=reset)


@row(["HDF5", "Zarr"], against=True)
def small_commit(kind):
    """Change one map of winds and commit, in an open {} file."""
    old = field("winds")[:40].copy()
    layout = {"data": old, "chunks": (1, *old.shape[1:])}

    def create(path):
        if kind == "Zarr":
            zarr.create_group(path).create_array("a", **layout)
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("a", compression="gzip", shuffle=True, **layout)

    def write(array, end):
        began = time.perf_counter()
        for step, values in enumerate(old):
            array[step] = -values
            end()
        return Timed((time.perf_counter() - began) / len(old))

    def ours(path):
        with cw.open(path, "r+") as file:
            return write(file["a"], file.commit)

    def synced(path):
        with h5py.File(path, "r+") as file:
            sync = partial(os.fsync, file.id.get_vfd_handle())
            return write(file["a"], lambda: (file.flush(), sync()))

    def zarr_python(path):
        return write(*_write_zarr(path))

    peer = {"zarr-python": zarr_python} if kind == "Zarr" else {"h5py, synced": synced}
    output, check = "a.zarr" if kind == "Zarr" else "a.h5", holds(-old, layout["chunks"])
    return Race({OURS: ours, **peer}, check, output, compare_sizes=False, before=create)


def _version(number):
    """Every cell tells its version, and the chunks change in size from one to the next."""
    noise = np.random.default_rng(number).integers(0, 4 ** (1 + number % 5), (16, 2048), "i4")
    return number * 1024 + noise


def _write_ours(path):
    file = cw.open(path, "r+")
    return file["a"], file.commit


def _write_h5py(path):
    file = h5py.File(path, "r+")
    return file["a"], file.flush


def _write_zarr(path):
    return zarr.open_group(path, mode="r+")["a"], lambda: None


def _read(path):
    if path.is_dir():
        return zarr.open_group(path, mode="r")["a"][...]
    with h5py.File(path) as file:
        return file["a"][...]


def _read_recovered(path):
    cw.open(path).close()
    return _read(path)


def _kill_once(path, write, chance):
    """Overwrite in a child until it is killed, and return the last version acknowledged."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            array, end = write(path)
            for number in itertools.count(1):
                array[...] = _version(number)
                end()
                os.write(writer, b"%d\n" % number)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as lines:
        lines.readline()
        began = time.perf_counter()
        second = lines.readline()
        # Anywhere in the next two rounds, however long this writer's rounds are.
        time.sleep(chance.uniform(0, 2 * (time.perf_counter() - began)))
        os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        return int([second, *lines][-1])


def _outcome(path, read, acknowledged):
    try:
        values = read(path)
    except Exception:
        return "unreadable"
    number = int(values[0, 0]) // 1024
    if number < 0 or not np.array_equal(values, _version(number)):
        return "mixed"
    return "whole" if number >= acknowledged else "lost"


def _create(path):
    options = {"data": _version(0), "chunks": (2, 2048)}
    if path.suffix == ".zarr":
        group = zarr.create_group(path)
        group.create_array("a", compressors=zarr.codecs.GzipCodec(level=4), **options)
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("a", compression="gzip", **options)


WRITERS = {
    "Chunkwright, HDF5": ("kill.h5", _write_ours, _read_recovered),
    "Chunkwright, Zarr": ("kill.zarr", _write_ours, _read_recovered),
    "h5py with flush": ("kill.h5", _write_h5py, _read),
    "zarr-python": ("kill.zarr", _write_zarr, _read),
}


@survey(WRITERS, slow=True)
def kills(writer):
    """200 random kills while overwriting a gzip array: {}."""
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    name, write, read = WRITERS[writer]
    chance, counts = random.Random(0), Counter()
    for _ in range(shrunk(200)):
        _create(path := remove(scratch(name)))
        counts[_outcome(path, read, _kill_once(path, write, chance))] += 1
    return {each.title(): str(counts[each]) for each in ("whole", "lost", "mixed", "unreadable")}
