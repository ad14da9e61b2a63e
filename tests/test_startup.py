"""A job imports only what it needs, and no modules import each other in a circle."""

import graphlib
import subprocess
import sys

import grimp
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
SPARED = {
    *("chunkwright.planning.costs", "decimal", "hashlib", "json", "numpy.typing", "pathlib"),
    "tempfile",
}
"""A plain rechunk does without these. Each takes a millisecond or more."""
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
        ("rechunk a.h5 b.h5 --chunks 2x1", SPARED),
        ("rechunk a.h5 b.zarr --read 0", {"chunkwright.storage.remote", "zipfile"}),
    ],
)
def test_nothing_heavy_is_imported(tmp_path, words, also):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=[[1, 2], [3, 4]], compression="gzip")
    command = [sys.executable, "-c", REPORT, *words.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "chunkwright.cli.main" in result.stderr
    assert set(result.stderr.split()) & (HEAVY | also) == set()


def test_no_modules_import_each_other_in_a_circle():
    """Lazy imports count too. import-linter's contract would judge whole packages instead."""
    graph = grimp.build_graph("chunkwright", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It names any circle.
    assert order.index("chunkwright.errors") < order.index("chunkwright.copying.rechunk")
