"""Every job takes the same sources: patterns, paths into files, and our own handles."""

import json
import os
import pickle
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import chunkwright as cw
from chunkwright.cli.main import main
from chunkwright.engine import writer
from chunkwright.errors import MissingFileError, OptionError, ReadOnlyError
from chunkwright.views import view

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

PART = {"concat": "time", "sel": "time=2..4,x=20..30"}
FLAGS = "--concat time --sel time=2..4,x=20..30"
WHOLE = xr.Dataset(
    {"v": (("time", "x"), np.arange(24.0).reshape(6, 4))},
    {"time": np.arange(6), "x": [10, 20, 30, 40]},
)
SELECTED = WHOLE.sel(time=slice(2, 4), x=slice(20, 30))


def save(dataset, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.to_netcdf(path, encoding={"v": {"chunksizes": (1, 4)}})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def archive():
    for number, path in enumerate(["in/a.nc", "in/b/v1/b.nc", "in/c [1]/c.nc"]):
        save(WHOLE.isel(time=slice(2 * number, 2 * number + 2)), path)
    return "in/**/*.nc"


@pytest.mark.parametrize("source", ["in/**/*.nc", "in/**.nc", "in/**", "in", "in/", "~/in/**/*"])
def test_files_at_any_depth_count_once(archive, source, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.symlink("v1", "in/b/latest")
    Path("in/._a.nc").write_text("what macOS leaves")
    with cw.combine(source, concat="time") as cube:
        np.testing.assert_array_equal(cube["v"][...], WHOLE.v)


def test_a_wide_pattern_takes_a_store_whole(archive):
    os.remove("in/a.nc")
    WHOLE.isel(time=slice(2)).to_zarr("in/a.zarr")
    with cw.combine("in/**", concat="time") as cube:
        np.testing.assert_array_equal(cube["v"][...], WHOLE.v)


@pytest.mark.parametrize(
    ("source", "message"),
    [("in/*.h5", "no file matches"), ("in/{a,b}*.nc", "braces"), ("in/*.h5/v", "no file matches")],
)
def test_a_pattern_must_match(archive, source, message):
    with pytest.raises(MissingFileError, match=message):
        cw.combine(source, concat="time")


def test_a_path_goes_on_into_each_file_and_through_its_links():
    for number in range(2):
        with h5py.File(f"frames{number}.h5", "w") as file:
            file["frames"] = np.full((2, 3), number)
        with h5py.File(f"scan{number}.h5", "w") as file:
            file["entry/image"] = h5py.ExternalLink(f"frames{number}.h5", "/frames")
            file["other"] = number
    cw.rechunk("scan*.h5/entry", "out.h5", concat=0, follow_links=True, verify=True)
    with cw.open("scan1.h5") as file:
        cw.rechunk(file["entry"], "one.h5", follow_links=True)
    for number in range(2):
        os.remove(f"frames{number}.h5")
    with h5py.File("out.h5") as joined, h5py.File("one.h5") as one:
        assert list(joined) == ["image"]
        assert joined["image"][:, 0].tolist() == [0, 0, 1, 1]
        assert one["image"][:, 0].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["in.nc", "in.zarr"])
def test_handles_are_sources(name):
    tree = xr.DataTree.from_dict({"g": WHOLE.assign(w=WHOLE.v)})
    tree.to_netcdf(name) if name == "in.nc" else tree.to_zarr(name)
    with cw.open(name) as file:
        cw.rechunk(file, "file.nc")
        cw.rechunk(file["g"], "group.nc", drop="w")
        cw.rechunk(file["g/v"], "array.nc", sel=PART["sel"])
        assert cw.verify(file["g/v"], "group.nc")
        assert cw.plan(file["g/v"], sel=PART["sel"], reads=[{"time": -1}]).chunks["time"] == 3
        assert file["g/v"][0, 1] == 1
    xr.testing.assert_equal(xr.load_dataset("file.nc", group="g"), tree["g"].to_dataset())
    xr.testing.assert_equal(xr.load_dataset("group.nc"), WHOLE)
    xr.testing.assert_equal(xr.load_dataset("array.nc"), SELECTED)
    with pytest.raises(cw.Error, match="closed"):
        cw.rechunk(file, "late.nc")


def test_a_handle_with_changes_must_commit_first():
    with cw.open("in.h5", "w") as file:
        file.create_array("a", np.arange(3))
        with pytest.raises(cw.Error, match="ommit"):
            cw.rechunk(file, "out.h5")
        file.commit()
        cw.rechunk(file["a"], "out.h5")
    with h5py.File("out.h5") as copy:
        assert copy["a"][:].tolist() == [0, 1, 2]


def test_a_combined_file_reads_pickles_and_copies_but_takes_no_write(archive):
    with cw.combine(archive, concat="time") as cube:
        assert (cube["v"].dims, cube["v"].shape) == (("time", "x"), (6, 4))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(cube["v"]))[:, 1], WHOLE.v[:, 1])
        cw.rechunk(cube, "out.nc", sel=PART["sel"], verify=True)
        assert cw.plan(cube, reads=[{"time": -1}]).chunks["time"] == 6
        with pytest.raises(ReadOnlyError):
            cube["v"][0] = 1
        with pytest.raises(OptionError, match="would lose it"):
            cw.rechunk(cube, "in/b/v1/b.nc", overwrite=True)
    xr.testing.assert_equal(xr.load_dataset("out.nc"), SELECTED)


def test_a_read_opens_only_the_files_that_it_needs(monkeypatch):
    for number in range(4):
        with h5py.File(f"{number}.h5", "w") as file:
            file["v"] = np.full((1, 300_000), number, "i4")
    with cw.combine("*.h5", concat=0) as cube:
        opened, open_tree = [], view.open_tree
        monkeypatch.setattr(view, "open_tree", lambda at: opened.append(at) or open_tree(at))
        assert cube["v"][2, 5] == 2
    assert {Path(each).name for each in opened} - {"0.h5"} == {"2.h5"}


def test_a_combined_file_shows_what_a_source_became():
    for number in range(3):
        with h5py.File(f"{number}.h5", "w") as file:
            file["v"] = np.full((1, 300_000), number, "i4")
    with cw.combine("*.h5", concat=0) as cube:
        with h5py.File("new", "w") as file:
            file["v"] = np.full((2, 300_000), 7, "i4")
        os.replace("new", "1.h5")
        assert cube["v"][:, 0].tolist() == [0, 7, 7, 2]


def test_the_commands_agree_on_what_sources_make(archive, capsys):
    def output(command, status=0):
        assert main([*shlex.split(command), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    sources = f"'{archive}' {FLAGS}"
    for command in "inspect", "plan --read time", "rechunk --dry-run":
        found = json.dumps(output(f"{command} {sources} {'out.zarr' * ('dry' in command)}"))
        assert '"shape": [3, 2]' in found
    assert os.listdir() == ["in"]
    output(f"rechunk {sources} out.zarr")
    output(f"verify {sources} out.zarr")
    output(f"verify {sources.replace('20..30', '30..40')} out.zarr", 1)
    xr.testing.assert_equal(xr.load_dataset("out.zarr", engine="zarr"), SELECTED)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("in.nc/a", {"isel": "time=:3"}), ("in.nc/a", {"isel": "time=3:"})),
        (("in.nc/a", {}), ("in.nc/b", {})),
        (("in.nc", {}), ("in.nc", {"isel": "time=::-1"})),
    ],
)
def test_only_the_same_selection_resumes(first, second, monkeypatch):
    xr.DataTree.from_dict({"a": WHOLE, "b": WHOLE + 1}).to_netcdf("in.nc")
    options = {"chunks": {"time": 1}, "shards": "none", "resume": True}

    def put_and_fail(*given):
        put(*given)
        raise OSError("the disk is full")

    put = writer.ChunkWriter._put
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(writer.ChunkWriter, "_put", put_and_fail)
        cw.rechunk(first[0], "out.zarr", **first[1], **options)
    with pytest.raises(cw.Error, match="the options have changed"):
        cw.rechunk(second[0], "out.zarr", **second[1], **options)
    cw.rechunk(first[0], "out.zarr", **first[1], **options)
    assert cw.verify(first[0], "out.zarr", **first[1])


def test_xarray_decodes_a_combined_file_and_leaves_it_open():
    whole = WHOLE.where(WHOLE.v != 7).assign_coords(time=xr.date_range("2000", periods=6))
    for number in range(2):
        packing = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
        whole.isel(time=slice(3 * number, 3 * number + 3)).to_zarr(f"{number}", encoding=packing)
    with cw.combine(["0", "1"], concat="time") as cube:
        with xr.open_dataset(cube, engine="chunkwright", chunks={}) as lazy:
            xr.testing.assert_equal(pickle.loads(pickle.dumps(lazy)), whole)
        xr.testing.assert_equal(xr.open_datatree(cube, engine="chunkwright").to_dataset(), whole)


def test_the_command_that_inspect_suggests_takes_the_same_selection(capsys):
    whole = xr.Dataset({"v": (("time", "x"), np.ones((80, 4)))}, {"time": np.arange(80)})
    for number in range(2):
        save(whole.isel(time=slice(40 * number, 40 * number + 40)), f"my data/{number}.nc")
    assert main(["inspect", "my data/*.nc", "--concat", "time", "--sel", "time=5..70"]) == 0
    command = capsys.readouterr().out.partition("chunkwright rechunk")[2].splitlines()[0]
    assert main(["rechunk", *shlex.split(command)]) == 0
    xr.testing.assert_equal(xr.load_dataset("cube-rechunked.nc"), whole.sel(time=slice(5, 70)))


def test_an_array_of_numbers_is_no_source_but_one_of_paths_is(tmp_path):
    with pytest.raises(cw.errors.WrongTypeError, match=r"ndarray is no source.*DataArray"):
        cw.Windows(WHOLE.v.values, {0: 2})
    WHOLE.to_netcdf(path := tmp_path / "whole.nc")
    for source in WHOLE.v, np.array([str(path)]):
        assert np.array_equal(cw.Windows(source, {"time": 2})[1]["v"], WHOLE.v[2:4])


def test_a_folder_of_stores_needs_no_join_to_stand_for_them(tmp_path):
    WHOLE.isel(time=slice(3)).to_zarr(tmp_path / "cube.zarr")
    WHOLE.isel(time=slice(3, None)).to_zarr(tmp_path / "today/late.zarr")
    assert cw.update(tmp_path / "cube.zarr", tmp_path / "today").added == 3
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "cube.zarr"), WHOLE)
