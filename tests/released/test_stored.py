"""What a release stored opens whole, in every layout of docs/formats.md."""

import hashlib
import json

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal, assert_equal
from support import released
from support.released import NEW, OLD, RECHUNK, unpack

import chunkwright as cw

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def assert_frames(path, count):
    frames = [released.frame(step) for step in range(count)]
    with cw.read_log(path) as log:
        assert log.frames == count
        assert set(log) == set(frames[0]) - {"atoms"} | {"atoms/position"}
        for name in ("step", "energy", "count", "note", "small"):
            assert list(log[name]) == [frame[name] for frame in frames]
        assert np.isnan(log["never"][:]).all() and log["small"].dtype == "f4"
        assert_array_equal(log["atoms/position"], [each["atoms"]["position"] for each in frames])


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5", "two.zarr", "three.zarr"])
def test_a_log_reads_and_takes_more_frames(name, tmp_path):
    path = unpack("logs", tmp_path) / name
    assert_frames(path, 7)
    with cw.Log(path) as log:
        log.extend(map(released.frame, range(7, 10)))
    assert_frames(path, 10)


def test_a_killed_log_holds_the_frames_that_it_held_for_its_release(tmp_path):
    folders = sorted(unpack("killed_logs", tmp_path).iterdir())
    assert {folder.name[-1] for folder in folders} == {"7", "9"}
    for folder in folders:
        assert_frames(folder / "log.h5", int(folder.name[-1]))


def test_a_hoomd_log_reads(tmp_path):
    path = unpack("hoomd", tmp_path) / "hoomd.h5"
    with cw.read_log(path) as log, h5py.File(path) as file:
        assert log.frames == 5
        assert log["Simulation/timestep"][:].tolist() == [1, 2, 3, 4, 5]
        assert_array_equal(log["square"], file["hoomd-data/square"])


@pytest.mark.parametrize("name", ["flat", "zstd", "padded", "shuffled", "tuples"])
def test_a_pack_gives_its_items(name, tmp_path):
    expected = [released.item(row) for row in range(12)]
    with cw.Dataset(unpack("packs", tmp_path) / f"{name}.h5") as dataset:
        items = list(dataset)
        if name == "flat":
            assert (dataset.user_attrs, dataset.info["by"]) == ({"split": "train"}, 1)
    if name == "shuffled":
        items.sort(key=lambda item: item["label"])
    assert_equal(
        items, [tuple(each.values()) for each in expected] if name == "tuples" else expected
    )


def test_a_pack_gives_none_uneven_lists_and_bytes(tmp_path):
    with cw.Dataset(unpack("packs", tmp_path) / "awkward.h5", cast="as_builtin") as dataset:
        assert list(dataset) == [released.awkward_item(row) for row in range(5)]


def netcdf_contents(group):
    def attributes(owner):
        values = {name: np.asarray(owner.getncattr(name)) for name in owner.ncattrs()}
        return {name: (value.dtype, value) for name, value in values.items()}

    group.set_auto_maskandscale(False)
    return (
        attributes(group),
        [(name, len(each), each.isunlimited()) for name, each in group.dimensions.items()],
        [
            (name, v.dimensions, v.dtype, getattr(v.datatype, "enum_dict", {}), attributes(v), v[:])
            for name, v in group.variables.items()
        ],
        {name: netcdf_contents(each) for name, each in group.groups.items()},
    )


@pytest.mark.parametrize("name", ["two.zarr", "three.zarr"])
def test_conversion_notes_restore_the_netcdf_file(name, tmp_path):
    cw.rechunk(unpack("conversions", tmp_path) / name, tmp_path / "back.nc")
    with (
        netCDF4.Dataset(tmp_path / "back.nc") as back,
        netCDF4.Dataset(tmp_path / "source.nc") as a,
    ):
        assert_equal(netcdf_contents(back), netcdf_contents(a))


def assert_state(root, state):
    values, extra, cells = (OLD, "gone", [1, 2, 3]) if state == "old" else (NEW, "added", [4, 5])
    assert np.asarray(root.attrs["state"]).astype(str).item() == state
    assert {"gone", "added"} & set(root) == {extra}
    assert_array_equal(root["v"][...], values)
    assert_array_equal(root[extra][...], cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.h5", "a.nc", "two.zarr", "three.zarr"])
def test_a_killed_update_opens_as_the_commit_that_it_was_for_its_release(name, tmp_path):
    folders = sorted(unpack("commits", tmp_path).glob(f"{name}-*"))
    assert {folder.name[-3:] for folder in folders} == {"old", "new"}
    for folder in folders:
        path, state = folder / name, folder.name[-3:]
        with cw.open(path) as file:
            assert_state(file, state)
        cw.open(path, "r+", durable=False).close()
        if path.is_dir():
            assert_state(zarr.open_group(path, mode="r"), state)
        else:
            with h5py.File(path) as file:
                assert_state(file, state)
        assert not [*folder.glob("*.cw-journal"), *folder.rglob(".chunkwright")]


@pytest.mark.parametrize("format", [2, 3])
def test_a_killed_rechunk_is_resumed_from_its_finished_chunks(format, tmp_path):
    source, target = unpack("resumes", tmp_path) / "source.nc", tmp_path / f"out{format}.zarr"
    unfinished = tmp_path / f".{target.name}.cw-new"
    # A record names its source by path, size and time, so it is told where the source lies now.
    path, status = unfinished / ".chunkwright/notes/rechunk.json", source.stat()
    state = json.dumps([str(source.resolve()), status.st_size, status.st_mtime_ns])
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"source": hashlib.sha256(state.encode()).hexdigest()}))

    def chunk_files(store):
        files = (each for each in (store / "v").rglob("[0-9]*") if each.is_file())
        return {(each.stat().st_ino, each.stat().st_mtime_ns) for each in files}

    finished = chunk_files(unfinished)
    cw.rechunk(source, target, zarr_format=format, resume=True, **RECHUNK)
    assert len(finished) == 2 and finished < chunk_files(target)
    assert_state(zarr.open_group(target, mode="r"), "old")
