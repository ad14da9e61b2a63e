"""A folder of files, each to a copy of its own."""

import itertools
import shutil
import subprocess

import netCDF4
import numpy as np

from benchmarks.harness import OURS, Command, Race, cached, chunkwright, row, scratch, shrunk
from benchmarks.parts.arrays import CORPUS

_NCCOPY_LOOP = """
mkdir "$1" && cd "$0" && for name in *; do nccopy -d 5 "$name" "$1/$name" || exit; done
"""


def _corpus_folder(count):
    """The corpus's netCDF files in turn, less those that nccopy cannot compress."""

    def suits_nccopy(path):
        words = ["nccopy", "-d", "5", path, scratch("trial.nc")]
        return subprocess.run(words, capture_output=True).returncode == 0

    def write(folder):
        if not CORPUS.is_dir():
            raise SystemExit("Set CHUNKWRIGHT_CORPUS to the folder of public files.")
        folder.mkdir()
        files = itertools.cycle(filter(suits_nccopy, sorted(CORPUS.glob("netcdf/*.nc*"))))
        for number in range(shrunk(count)):
            path = next(files)
            shutil.copyfile(path, folder / f"{number:03}-{path.name}")

    return cached(f"corpus-{count}", write)


def _assert_compressed_copy(copy, source):
    for name, variable in source.variables.items():
        np.testing.assert_array_equal(copy[name][...], variable[...])
        if variable.size > 1:
            assert copy[name].filters()["complevel"] == 5
    for name, group in source.groups.items():
        _assert_compressed_copy(copy[name], group)


@row([200])
def folder(count):
    """Compress a folder of {} public netCDF files to gzip 5."""
    sources = _corpus_folder(count)

    def check(copies):
        for path in sources.iterdir():
            with netCDF4.Dataset(path) as source, netCDF4.Dataset(copies / path.name) as copy:
                source.set_auto_maskandscale(False)
                copy.set_auto_maskandscale(False)
                _assert_compressed_copy(copy, source)

    commands = {
        OURS: chunkwright("rechunk", sources, "--compression", "gzip:5", "--into"),
        "a loop of nccopy": Command("sh", "-c", _NCCOPY_LOOP, sources),
    }
    return Race(commands, check, "copies")
