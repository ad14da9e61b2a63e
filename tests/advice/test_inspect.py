"""What `inspect` tells, and that the commands it prints mend what it flags."""

import json
import os
import random
import subprocess
import sys

import h5py
import numpy as np
import pytest
import zarr
from support.command import run
from support.corpus import corpus_files

import chunkwright as cw
from chunkwright.advice.inspection import flags, inspect, mended_chunks
from chunkwright.model.spec import ArraySpec
from chunkwright.planning.variable import Variable


def arrays(path):
    return {each["path"]: each for each in inspect(path).to_dict()["arrays"]}


def kinds(array):
    return [flag["kind"] for flag in array["flags"]]


def paste(command, folder):
    """Run a printed command in a shell, and return what it made."""
    before = set(folder.iterdir())
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(
        ["bash", "-c", command], check=True, cwd=folder, env={**os.environ, "PATH": path}
    )
    (made,) = set(folder.iterdir()) - before
    return made


def test_the_facts_are_those_that_h5py_gives(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        values = np.arange(60_000, dtype="i4").reshape(200, 300)
        a = file.create_dataset("g/a", data=values, chunks=(100, 100), compression=5, shuffle=True)
        a.dims[0].label = "row"
        stored = a.id.get_storage_size()
        file["same"], file["soft"] = a, h5py.SoftLink("/nowhere")
        file["away"], file["text"] = h5py.ExternalLink("b.h5", "/x"), ["a", "bc"]
        file["null"], file["type"] = h5py.Empty("f4"), np.dtype("f8")
    result = json.loads(run("inspect", path, "--json").stdout)
    found = {each["path"]: each for each in result["arrays"]}
    expected = {
        "shape": [200, 300],
        "dims": ["row", None],
        "dtype": "int32",
        "chunks": [100, 100],
        "filters": ["shuffle", "gzip:5"],
        "stored_nbytes": stored,
        "route": "fast",
        "flags": [],
    }
    assert {key: found["/g/a"][key] for key in expected} == expected
    assert found["/text"]["route"] == "library" and found["/text"]["reason"]
    assert found["/null"]["shape"] is None
    assert (result["groups"], result["types"]) == (["/", "/g"], ["/type"])
    text = run("inspect", path).stdout
    for words in ("row 200 x 300", "-> b.h5:/x", "-> /nowhere", "= /g/a", "shuffle, gzip:5"):
        assert words in text


@pytest.mark.parametrize(
    ("name", "shape", "chunks", "expected"),
    [
        ("it's $(tiny)", (200, 200), (4, 4), ["tiny"]),
        ("-past\x1b[0m\n", (10, 10), (400, 400), ["overhang"]),
        ("cache é", (1000, 1000), (1000, 500), ["cache"]),
        ("huge", (5000, 5000), (5000, 5000), ["huge", "cache"]),
    ],
)
def test_the_printed_command_mends_the_flag(tmp_path, name, shape, chunks, expected):
    path = tmp_path / "my [raw] data.H5"
    with h5py.File(path, "w") as file:
        a = file.create_dataset(name, shape, "f4", chunks=chunks, maxshape=(None, None))
        if "huge" not in expected:
            a[:5, :5] = 7
    (array,) = arrays(path).values()
    assert kinds(array) == expected
    command = array["flags"][0]["command"]
    assert command in str(inspect(path)) and command.isprintable()
    made = paste(command, tmp_path)
    assert kinds(arrays(made)[f"/{name}"]) == []


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_short_log_is_not_flagged(tmp_path, name, compression):
    with cw.Log(tmp_path / name, group="run/log", compression=compression, durable=False) as log:
        for step in range(20):
            log.append({"step": step, "name": "x", "atoms": {"position": np.ones((100, 3))}})
    found = arrays(tmp_path / name)
    assert found["/run/log/step"]["chunks"][0] > 1000
    assert not any(map(kinds, found.values()))


def test_room_to_grow_is_no_overhang_unless_it_makes_chunks_large(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, length in {"modest": 1024, "large": 2**16}.items():
            file.create_dataset(name, (3, 10), "f8", chunks=(length, 10), maxshape=(None, 10))
    found = arrays(tmp_path / "a.h5")
    assert (kinds(found["/modest"]), kinds(found["/large"])) == ([], ["overhang", "cache"])


def test_one_command_mends_several_arrays(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, chunks in {"a": (2, 2), "b": (700, 700), "sound": (100, 700)}.items():
            file.create_dataset(name, (700, 700), "f4", chunks=chunks)
    mended = arrays(paste(inspect(tmp_path / "a.h5").to_dict()["command"], tmp_path))
    assert not any(map(kinds, mended.values()))
    assert mended["/sound"]["chunks"] == [100, 700]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_array_of_many_small_files_is_mended_in_its_own_format(tmp_path, zarr_format):
    path = tmp_path / "store"
    zarr.create_array(
        path, shape=(4000, 4000), chunks=(100, 100), dtype="f4", zarr_format=zarr_format
    )
    (array,) = arrays(path).values()
    assert kinds(array) == ["tiny"]
    made = paste(array["flags"][0]["command"], tmp_path)
    assert zarr.open_array(made, mode="r").metadata.zarr_format == zarr_format
    assert kinds(arrays(made)["/"]) == []


@pytest.mark.parametrize("format", ["hdf5", "netcdf4", "zarr3"])
def test_mended_chunks_are_never_flagged(format):
    rng = random.Random(0)
    for _ in range(1500):
        rank = rng.randint(1, 5)
        shape, chunks = (tuple(int(10 ** rng.uniform(0, 4)) for _ in range(rank)) for _ in "sc")
        before = Variable("/a", ArraySpec.of(shape, np.dtype("f4"), chunks))
        mended = Variable("/a", ArraySpec.of(shape, np.dtype("f4"), mended_chunks(before, format)))
        assert not list(flags(mended, format)), before


@pytest.mark.parametrize("path", corpus_files("hdf5", "netcdf", "nexus", "zarr"))
def test_every_public_file_can_be_inspected(path):
    inspection = inspect(path)
    assert not inspection.damaged
    listed = json.loads(json.dumps(inspection.to_dict(), allow_nan=False))["arrays"]
    assert len(str(inspection).splitlines()) > len(listed)


def test_zarr_axes_are_not_called_unlimited(tmp_path):
    with cw.open(tmp_path / "a.zarr", "w") as file:
        file.create_array("a", shape=(3, 4), dtype="f4", dims=("y", "x"))
    assert "y 3 x x 4 " in str(inspect(tmp_path / "a.zarr"))
