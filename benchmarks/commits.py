"""What a commit costs, and what it is worth when the writer is killed."""

import itertools
import os
import random
import shutil
import signal
import time
import warnings
from collections import Counter

import h5py
import numpy as np
import zarr

import chunkwright as cw
from benchmarks import harness
from benchmarks.field import field
from benchmarks.harness import output, race, remove, report

CHUNKS = (4, 180, 360)  # 1 MiB
STEPS = 400
KILLS = int(os.environ.get("BENCH_KILLS", "200"))


def overwrite_gzip():
    _overwrite("gzip", {"compression": "gzip", "shuffle": True}, goals={"h5py, flush": 2})


def overwrite_plain():
    _overwrite("uncompressed", {})


def _overwrite(label, options, goals=None):
    old, new = field()[:STEPS], field()[STEPS : 2 * STEPS]
    original, path = output("commit-original.h5"), output("commit.h5")
    with h5py.File(original, "w") as file:
        file.create_dataset("a", data=old, chunks=CHUNKS, **options)

    def reset(name):
        shutil.copyfile(original, path)
        with open(path) as file:
            os.fsync(file.fileno())

    def ours(durable=True):
        with cw.open(path, "r+", durable=durable) as file:
            file["a"][...] = new

    def stock(sync=False):
        with h5py.File(path, "r+") as file:
            file["a"][...] = new
            file.flush()
            if sync:
                os.fsync(file.id.get_vfd_handle())

    contenders = {
        "chunkwright": ours,
        "h5py, flush": stock,
        "h5py, flush and fsync": lambda: stock(sync=True),
        "chunkwright, durable=False": lambda: ours(durable=False),
    }
    for name, contender in contenders.items():
        reset(name)
        contender()
        with h5py.File(path) as file:
            assert np.array_equal(file["a"], new), name
    work = f"Overwrite {new.nbytes / 1e6:.0f} MB in 1 MiB {label} chunks and commit"
    report(work, race(contenders, before=reset), goals=goals)
    remove(original), remove(path)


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


def kills():
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    rows = {
        "chunkwright, HDF5": ("kill.h5", _write_ours, _read_recovered),
        "h5py, flush": ("kill.h5", _write_h5py, _read),
        "chunkwright, Zarr": ("kill.zarr", _write_ours, _read_recovered),
        "zarr-python": ("kill.zarr", _write_zarr, _read),
    }
    columns = ("whole", "lost", "mixed", "unreadable")
    print(f"{KILLS} random kills while overwriting a gzip array, read back by h5py or zarr-python")
    print(f"    {'':<28}" + "".join(f"{name:>12}" for name in columns))
    for label, (name, write, read) in rows.items():
        chance, counts = random.Random(0), Counter()
        for _ in range(KILLS):
            _create(path := output(name))
            counts[_outcome(path, read, _kill_once(path, write, chance))] += 1
        remove(path)
        print(f"    {label:<28}" + "".join(f"{counts[name]:>12}" for name in columns), flush=True)


ROWS = [overwrite_gzip, overwrite_plain, kills]

if __name__ == "__main__":
    harness.main(ROWS)
