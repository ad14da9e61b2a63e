"""A job imports only what it needs."""

import subprocess
import sys

import h5py
import pytest

HEAVY = {
    "zarr",
    "xarray",
    "dask",
    "torch",
    "matplotlib",
    "hdf5plugin",
    "tqdm",
    "numcodecs",
    "obstore",
}
REPORT = """
import sys
from chunkwright.cli.main import main
try:
    assert main(sys.argv[1:]) == 0
except SystemExit as stop:
    assert not stop.code
print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("words", "also"),
    [
        ("--help", {"numpy"}),
        ("rechunk --help", {"numpy"}),
        ("inspect a.h5", set()),
        ("rechunk a.h5 b.h5 --read 0", set()),
        ("rechunk a.h5 b.zarr --read 0", set()),
    ],
)
def test_nothing_heavy_is_imported(tmp_path, words, also):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=[[1, 2], [3, 4]], compression="gzip")
    command = [sys.executable, "-c", REPORT, *words.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "chunkwright.cli.main" in result.stderr
    assert set(result.stderr.split()) & (HEAVY | also) == set()
