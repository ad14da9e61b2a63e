"""Where we could lose to the stock library: small reads and writes, many objects, public files."""

import cProfile
import csv
import gc
import os
import re
from functools import partial
from pathlib import Path
from timeit import timeit

import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numpy as np
import zarr

import chunkwright as cw
from benchmarks import contenders
from benchmarks.contenders import read_h5py, read_ours
from benchmarks.fields import field, hdf5_tiny, netcdf_maps, zarr_maps, zarr_tiny
from benchmarks.harness import (
    CORES,
    OURS,
    RUNS,
    Race,
    cached,
    equals,
    mean_time,
    row,
    shrunk,
    survey,
)
from benchmarks.limit import codec_limit

CORPUS = Path(os.environ.get("CHUNKWRIGHT_CORPUS", Path(__file__).parents[3] / "shared" / "corpus"))
LAYOUTS = {"maps": netcdf_maps, "tiny chunks": hdf5_tiny}
RELEASES_GIL = re.compile(r"built-in method (chunkwright\.(codecs|system)\.|posix\.pread)")
# By default, h5py caches no chunk that is larger than 8 MiB.
open_h5py = partial(h5py.File, rdcc_nbytes=256 * 2**20, rdcc_nslots=100_003)


@row(against=True)
def read_tiny():
    """Read all of winds, HDF5 in tiny chunks."""
    path = hdf5_tiny("winds")
    readers = {
        OURS: partial(read_ours, path),
        "hidefix": partial(contenders.read_hidefix, path),
        "h5py": partial(read_h5py, path),
    }
    return Race(readers, equals(field("winds")), limit=partial(codec_limit, path))


@row(against=True)
def zarr_read_tiny():
    """Read all of winds, Zarr in shards of tiny chunks."""
    path = zarr_tiny("winds")
    readers = {
        OURS: partial(read_ours, path),
        "zarrs": partial(contenders.read_zarrs, path),
        "TensorStore": partial(contenders.read_tensorstore, path),
    }
    return Race(readers, equals(field("winds")))


@row(slow=True)
def read_cold():
    """Read all of winds, netCDF-4 maps, from a cold page cache."""
    path = netcdf_maps("winds")

    def evict():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    readers = {
        OURS: partial(read_ours, path),
        "hidefix": partial(contenders.read_hidefix, path),
        "h5py": partial(read_h5py, path),
    }
    return Race(readers, equals(field("winds")), before=evict)


@survey([*LAYOUTS, "Zarr maps", "Zarr shards of tiny chunks"])
def read_serial(layout):
    """Read all of winds, {}: the work that more cores cannot share."""
    zarrs = {"Zarr maps": zarr_maps, "Zarr shards of tiny chunks": zarr_tiny}
    path = (LAYOUTS | zarrs)[layout]("winds")

    def read(threads):
        with cw.open(path, threads=threads) as file:
            return file["a"][...]

    def seconds(threads):
        return timeit(partial(read, threads), gc.enable, number=1)

    equals(field("winds"))(read(CORES))
    runs = [(gil_share(partial(read, 1)), seconds(1) / seconds(CORES)) for _ in range(RUNS)]
    held, gain = np.median(runs, axis=0)
    return {"Holds the GIL": f"{held:.1%}", f"Gain from {CORES} cores": f"{gain:.2f}x"}


def gil_share(work):
    """The share of its time for which `work`, on one thread, holds the GIL at most.

    All counts but our own C and the reads of files. So does the profiler's own time.
    """
    profile = cProfile.Profile()
    profile.runcall(work)
    calls = profile.getstats()
    free = sum(call.inlinetime for call in calls if RELEASES_GIL.search(str(call.code)))
    return 1 - free / sum(call.inlinetime for call in calls)


def _places(layout):
    """The file of winds in a layout, 200 cells at random, and the chunk that holds each."""
    path = LAYOUTS[layout]("winds")
    with h5py.File(path) as file:
        shape, chunks = file["a"].shape, file["a"].chunks
    cells = [tuple(cell) for cell in np.random.default_rng(0).integers(0, shape, (200, 3)).tolist()]
    boxes = [
        tuple(slice(i // c * c, i // c * c + c) for i, c in zip(cell, chunks, strict=True))
        for cell in cells
    ]
    return path, cells, boxes


def _small_reads(path, keys):
    """A race for the mean time of a read from a file that is open."""

    def read(open_file):
        with open_file(path) as file:
            array = file["a"]
            array[keys[0]]
            return mean_time(array.__getitem__, keys)

    readers = {OURS: partial(read, cw.open), "h5py": partial(read, h5py.File)}
    return Race(readers, equals(field("winds")[keys[-1]].copy()))


@row(LAYOUTS, against=True)
def one_value(layout):
    """Read one value, {}."""
    path, cells, _ = _places(layout)
    return _small_reads(path, cells)


@row(LAYOUTS, against=True)
def cached_value(layout):
    """Read one value again, {}."""
    path, cells, _ = _places(layout)
    return _small_reads(path, cells[:1] * 2000)


@row(LAYOUTS, against=True)
def one_chunk(layout):
    """Read one chunk, {}."""
    path, _, boxes = _places(layout)
    return _small_reads(path, boxes)


@row(LAYOUTS, against=True)
def open_and_read(layout):
    """Open and read one chunk, {}."""
    path, _, boxes = _places(layout)
    readers = {
        OURS: partial(mean_time, partial(read_ours, path), boxes),
        "h5py": partial(mean_time, partial(read_h5py, path), boxes),
    }
    return Race(readers, equals(field("winds")[boxes[-1]].copy()))


@row(["all", "every second map", "200 maps", "200 rows", "200 series"])
def read_plain(pattern):
    """Open 133 MB in uncompressed chunks of 33 MB, and read {}."""
    shape = (64, shrunk(720), 720)
    values = np.random.default_rng(0).random(shape, "f4")

    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, chunks=(16, *shape[1:]))

    path = cached("uncompressed.h5", write)
    cells = np.random.default_rng(1).integers(0, shape, (200, 3)).tolist()
    keys = {
        "all": [...],
        "every second map": [np.s_[::2]],
        "200 maps": [t for t, _, _ in cells],
        "200 rows": [(t, y) for t, y, _ in cells],
        "200 series": [np.s_[:, y, x] for _, y, x in cells],
    }[pattern]

    def read(open_file):
        with open_file(path) as file:
            array = file["a"]
            for key in keys:
                result = array[key]
        return result

    readers = {
        OURS: partial(read, cw.open),
        "h5py": partial(read, h5py.File),
        "h5py with a large cache": partial(read, open_h5py),
    }
    return Race(readers, equals(values[keys[-1]]))


@row(against=True)
def small_writes():
    """Open an uncompressed file, write 2,000 rows of 144 values at random, and close it."""
    old = field("winds")[:100].copy()
    places = np.random.default_rng(0).integers(0, old.shape[:2], (2000, 2)).tolist()
    new = old.copy()
    for step, lat in places:
        new[step, lat] = -old[step, lat]

    def create(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=old, chunks=(4, *old.shape[1:]))

    def write(open_file, path):
        with open_file(path, "r+") as file:
            array = file["a"]
            for step, lat in places:
                array[step, lat] = new[step, lat]

    def check(path):
        assert np.array_equal(read_h5py(path), new)

    writers = {OURS: partial(write, cw.open), "h5py": partial(write, h5py.File)}
    return Race(writers, check, "rows.h5", compare_sizes=False, before=create)


def _read_everything(path):
    """A race to open a file and read every array."""

    def ours():
        with cw.open(path) as file:
            return {array.name: array[...] for array in file.arrays()}

    def stock():
        if path.is_dir():
            group = zarr.open_group(path, mode="r")
            return {name: group[name[1:]][...] for name in names}
        if not h5py.is_hdf5(path):
            with netCDF4.Dataset(path) as file:
                file.set_auto_maskandscale(False)
                return {name: file[name][...] for name in names}
        with h5py.File(path) as file:
            file.visit([].append)  # It too must find out what there is.
            return {name: file[name][...] for name in names}

    def check(arrays):
        for name, values in expected.items():
            if values.dtype.kind in "iuf":
                np.testing.assert_array_equal(arrays[name], values)

    with cw.open(path) as file:
        names = [array.name for array in file.arrays()]
    expected = stock()
    return Race({OURS: ours, "the stock library": stock}, check)


def _public_files():
    if not CORPUS.is_dir():
        return ["a public file"]
    with open(CORPUS / "MANIFEST.tsv", newline="") as manifest:
        lines = csv.DictReader(manifest, delimiter="\t")
        return [line["file"] for line in lines if "BENCH" in line["exercises"]]


@row(_public_files(), slow=True)
def public_files(name):
    """Read every array of {}."""
    if not CORPUS.is_dir():
        raise SystemExit("Set CHUNKWRIGHT_CORPUS to the folder of public files.")
    return _read_everything(CORPUS / name)


def small_arrays(count):
    """A file of that many arrays of 100 values, 100 to a group."""

    def write(path):
        with h5py.File(path, "w") as file:
            for number in range(shrunk(count)):
                values = np.arange(100.0) + number
                file.create_dataset(f"g{number // 100}/a{number}", data=values).attrs["units"] = "K"

    return cached(f"small-{count}.h5", write)


@row([1000], against=True)
def read_arrays(count):
    """Read {:,} small arrays."""
    return _read_everything(small_arrays(count))


def small_chunks(count):
    """A file of that many chunks of 256 bytes, and its values."""
    values = np.random.default_rng(0).integers(0, 100, (max(shrunk(count // 100), 10), 6400), "i4")

    def write(path):
        with h5py.File(path, "w") as file:
            array = file.create_dataset("a", values.shape, "i4", chunks=(1, 64), compression="gzip")
            for start in range(0, len(values), 10):
                array[start : start + 10] = values[start : start + 10]

    return cached(f"chunks-{count}.h5", write), values


@row([100_000, 1_000_000], slow=True)
def read_chunks(count):
    """Read {:,} chunks of 256 bytes."""
    path, values = small_chunks(count)

    def in_strips():
        """One call for the whole array would take libhdf5 gigabytes of memory."""
        with h5py.File(path) as file:
            array = file["a"]
            return np.concatenate([array[at : at + 10] for at in range(0, len(array), 10)])

    return Race({OURS: partial(read_ours, path), "h5py": in_strips}, equals(values))
