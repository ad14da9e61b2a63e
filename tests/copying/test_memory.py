"""The promised memory is the measured peak, on data several times the budget."""

import sys

import netCDF4
import numpy as np
import pytest
from support.command import COMMAND
from support.memory import peak_nbytes

import chunkwright as cw


@pytest.mark.parametrize(
    ("target", "megabytes", "options"),
    [
        ("a.h5", 110, ["--chunks", "1200x10x10", "--verify"]),
        ("a.h5", 160, ["--chunks", "300x100x100", "--compression", "gzip:1", "--threads", "8"]),
        ("a.zarr", 130, ["--chunks", "100x10x10", "--shards", "1200x50x50"]),
    ],
)
@pytest.mark.slow
def test_the_command_stays_within_its_memory(large, tmp_path, target, megabytes, options):
    (source, noise), target = large, tmp_path / target
    peak = peak_nbytes(*COMMAND, "rechunk", source, target, "--memory", f"{megabytes}MB", *options)
    assert peak <= megabytes * 10**6
    with cw.open(target) as file:
        np.testing.assert_array_equal(file["a"][:, -1, 5], noise[-1, 5] + np.arange(1200))
        np.testing.assert_array_equal(file["a"][777, :60], noise[:60] + 777)


@pytest.mark.parametrize(
    "call",
    [
        "cw.rechunk(source, target, chunks=(1200, 10, 10), memory='80MB')",
        "f.create_array('a', cw.open(source)['a'], chunks=(1200, 10, 10))",
        "f.create_array('a', cw.sources.uniform((20_000, 6000), dtype='f4'), chunks=(500, 500))",
    ],
)
@pytest.mark.slow
def test_a_call_adds_no_more_than_its_memory(large, tmp_path, call):
    setup = (
        "import sys, chunkwright as cw; source, target = sys.argv[1:]; cw.rechunk, cw.sources\n"
        "with cw.open(target + '.h5', 'w', memory='80MB', durable=False) as f: "
    )
    arguments = large[0], tmp_path / "a"
    idle, busy = (
        peak_nbytes(sys.executable, "-c", setup + each, *arguments) for each in ("pass", call)
    )
    assert busy - idle <= 80 * 10**6


@pytest.mark.slow
def test_long_strings_are_copied_and_compared_within_the_memory(tmp_path):
    source, copy = tmp_path / "a.nc", tmp_path / "b.nc"
    with netCDF4.Dataset(source, "w") as file:
        file.createDimension("x", 4000)
        texts = np.array(["short"] * 2000 + ["long" * 12_000] * 2000, object)
        file.createVariable("text", str, "x")[:] = texts
    for words in ["rechunk", source, copy, "--chunks", "x=4000"], ["verify", source, copy]:
        assert peak_nbytes(*COMMAND, *words, "--memory", "100MB") <= 100 * 10**6


@pytest.mark.slow
def test_a_selection_stays_within_its_memory(large, tmp_path):
    (source, noise), target = large, tmp_path / "a.h5"
    options = ["--isel", "time=::-1,x=1::2", "--chunks", "1200x10x10", "--memory", "120MB"]
    assert peak_nbytes(*COMMAND, "rechunk", source, target, *options, "--verify") <= 120 * 10**6
    with cw.open(target) as file:
        np.testing.assert_array_equal(file["a"][::-1, 7, 2], noise[7, 5] + np.arange(1200))


def test_the_budget_counts_the_large_chunks_behind_a_small_selection(tmp_path):
    with cw.open(source := tmp_path / "a.h5", "w") as file:
        file.create_array("a", shape=(1000, 100, 100), dtype="f8", chunks=-1, compression="gzip")
    with pytest.raises(cw.errors.BudgetError, match="a source chunk of 80 MB"):
        cw.rechunk(source, tmp_path / "b.h5", isel="0=5", memory="60MB", dry_run=True)
