"""Where we could lose to the stock library: real files, many objects, a cold cache, start-up."""

import csv
import os
import sys
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numpy as np
import zarr

import chunkwright as cw
from benchmarks import harness
from benchmarks.field import netcdf_maps
from benchmarks.harness import CHUNKWRIGHT, Command, cached, duration, output, race, report
from benchmarks.hdf5 import ours, with_h5py

CORPUS = Path(os.environ.get("CHUNKWRIGHT_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))


def _read_ours(path):
    with cw.open(path) as file:
        return {array.name: array[...] for array in file.arrays()}


def _read_stock(path, names):
    if path.is_dir():
        group = zarr.open_group(path, mode="r")
        return {name: group[name[1:]][...] for name in names}
    if not h5py.is_hdf5(path):
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            return {name: file[name][...] for name in names}
    with h5py.File(path) as file:
        found = []
        file.visit(found.append)  # It too must find out what there is.
        return {name: file[name][...] for name in names}


def _read_everything(work, path):
    values = _read_ours(path)
    for name, theirs in _read_stock(path, values).items():
        if theirs.dtype.kind in "iuf":
            np.testing.assert_array_equal(values[name], theirs)
    names = list(values)
    report(
        work,
        race({"chunkwright": lambda: _read_ours(path), "stock": lambda: _read_stock(path, names)}),
    )


def public_files():
    if not CORPUS.is_dir():
        print("Public files: skipped. Set CHUNKWRIGHT_CORPUS to their folder.")
        return
    with open(CORPUS / "MANIFEST.tsv", newline="") as manifest:
        rows = [
            row for row in csv.DictReader(manifest, delimiter="\t") if "BENCH" in row["exercises"]
        ]
    for row in rows:
        _read_everything(f"Read every array of {row['file']}", CORPUS / row["file"])


def _repack(work, source, ours_options, repack_options):
    paths = {name: output(f"repacked-{name}.h5") for name in ("chunkwright", "h5repack")}
    commands = {
        "chunkwright": Command(
            *CHUNKWRIGHT, "rechunk", *ours_options, source, paths["chunkwright"]
        ),
        "h5repack": Command("h5repack", *repack_options, source, paths["h5repack"]),
    }
    times = race(commands, before=lambda name: harness.remove(paths[name]))
    Command("h5diff", *paths.values())()
    peaks = ", ".join(f"{name} {each.peak_nbytes / 1e6:.0f} MB" for name, each in commands.items())
    report(work, times, note=f"peaks: {peaks}")


def _small_arrays(count):
    def write(path):
        with h5py.File(path, "w") as file:
            for number in range(count):
                array = file.create_dataset(
                    f"g{number // 100}/a{number}", data=np.arange(100.0) + number
                )
                array.attrs["units"] = "K"

    return cached(f"small-{count}.h5", write)


def many_arrays():
    for count in (1000, 10_000):
        _read_everything(f"Read {count:,} small arrays", _small_arrays(count))
        _repack(f"Copy {count:,} small arrays", _small_arrays(count), [], [])


def _small_chunks(count):
    def write(path):
        values = np.random.default_rng(0).integers(0, 100, (count // 100, 6400), "i4")
        with h5py.File(path, "w") as file:
            array = file.create_dataset("a", values.shape, "i4", chunks=(1, 64), compression="gzip")
            for row in range(0, len(values), 10):
                array[row : row + 10] = values[row : row + 10]

    return cached(f"chunks-{count}.h5", write)


def many_chunks():
    def in_strips(path):
        """One call for the whole array would take libhdf5 gigabytes of memory."""
        with h5py.File(path) as file:
            array = file["a"]
            return np.concatenate([array[row : row + 10] for row in range(0, len(array), 10)])

    for count in (10**5, 10**6):
        path = _small_chunks(count)
        assert np.array_equal(ours(path, name="a"), in_strips(path))
        times = race(
            {
                "chunkwright": lambda path=path: ours(path, name="a"),
                "h5py": lambda path=path: in_strips(path),
            }
        )
        report(f"Read {count:,} chunks of 256 bytes", times)
        _repack(
            f"Rechunk {count:,} chunks", path, ["--chunks", "10x6400"], ["-l", "a:CHUNK=10x6400"]
        )


def uncompressed_chunks():
    shape = (64, 720, 720)

    def write(path):
        values = np.random.default_rng(0).random(shape, "f4")
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, chunks=(16, 720, 720))

    cells = np.random.default_rng(1).integers(0, shape, (200, 3)).tolist()
    patterns = {
        "all": [...],
        "every second map": [np.s_[::2]],
        "200 maps": [t for t, _, _ in cells],
        "200 rows": [(t, y) for t, y, _ in cells],
        "200 series": [np.s_[:, y, x] for _, y, x in cells],
    }
    path = cached("uncompressed.h5", write)
    for name, keys in patterns.items():

        def read(open_file, keys=keys):
            with open_file(path) as file:
                array = file["a"]
                for key in keys:
                    values = array[key]
            return values

        assert np.array_equal(read(cw.open), read(h5py.File))
        times = race({"chunkwright": lambda: read(cw.open), "h5py": lambda: read(h5py.File)})
        report(f"Read {name}, uncompressed chunks of 33 MB", times)


def cold_cache():
    path = netcdf_maps()

    def evict(name):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    times = race({"chunkwright": lambda: ours(path), "h5py": lambda: with_h5py(path)}, before=evict)
    report("Read all, netCDF-4 maps, cold page cache", times)


def start_up():
    small = cached(
        "one.h5", lambda path: h5py.File(path, "w").create_dataset("a", data=[1]).file.close()
    )
    commands = {
        "python -c pass": Command(sys.executable, "-c", "pass"),
        "python -c 'import h5py'": Command(sys.executable, "-c", "import h5py"),
        "chunkwright --help (goal 150 ms)": Command(*CHUNKWRIGHT, "--help"),
        "chunkwright inspect (goal 500 ms)": Command(*CHUNKWRIGHT, "inspect", small),
    }
    for name, seconds in race(commands).items():
        print(f"{name}: {duration(seconds)}")


ROWS = [public_files, many_arrays, many_chunks, uncompressed_chunks, cold_cache, start_up]

if __name__ == "__main__":
    harness.main(ROWS)
