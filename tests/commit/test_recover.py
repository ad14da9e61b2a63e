import json
import os
import time

import h5py
import numpy as np
import pytest
from support import command
from support.commits import change, create, leftovers, running, stock_number_in

import chunkwright as cw
from chunkwright import errors
from chunkwright.formats.opening import recover
from chunkwright.system import open_files


def wait_to_be_killed(tell):
    tell(0)
    time.sleep(60)


@pytest.mark.parametrize("kind", ["hdf5", "zarr3"])
def test_the_command_says_what_it_did_and_refuses_a_live_writer(tmp_path, kind):
    path = create(tmp_path, kind)

    def write(tell):
        file = cw.open(path, "r+")
        change(file, 1)
        wait_to_be_killed(tell)

    with running(write) as child:
        child.hear()
        with pytest.raises(errors.BusyError, match="another writer"):
            recover(str(path), force=True)
    report = json.loads(command.run("recover", path, "--json").stdout)
    assert report["file"] == str(path)
    assert report["actions"][0].startswith(("dropped the transaction", "removed"))
    assert not leftovers(path)
    assert stock_number_in(path) == 0
    assert recover(str(path)) == []


@pytest.mark.parametrize("name", ["new.h5", "new.zarr"])
def test_an_unfinished_new_output_is_removed(tmp_path, name):
    def write(tell):
        file = cw.open(tmp_path / name, "w")
        file.create_array("a", data=np.arange(1000))
        wait_to_be_killed(tell)

    with running(write) as child:
        child.hear()
    assert "unfinished new" in recover(str(tmp_path / name))[0]
    assert os.listdir(tmp_path) == []


def test_what_does_not_open_is_not_called_whole(tmp_path):
    (tmp_path / "text").write_text("not an array file")
    (tmp_path / "folder").mkdir()
    for name in ("text", "folder", "absent"):
        with pytest.raises(cw.Error, match=name):
            recover(str(tmp_path / name))
    assert sorted(os.listdir(tmp_path)) == ["folder", "text"]
    assert "needs no recovery" in command.run("recover", create(tmp_path, "hdf5")).stdout


def stock_writer(path, *, swmr=True, **options):
    def write(tell):
        file = h5py.File(path, "w", libver="v110", **options)
        frames = file.create_dataset(
            "frames", (0, 500), "i8", maxshape=(None, 500), chunks=(1, 500)
        )
        if swmr:
            file.swmr_mode = True
        for number in range(20):
            frames.resize(number + 1, axis=0)
            frames[number] = number
            # Flushing only the dataset leaves the file's recorded end behind.
            (frames if swmr else file).flush()
        wait_to_be_killed(tell)

    return write


def frames_in(path, opener):
    with opener(path) as file:
        return file["frames"][:, 499].tolist()


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=["plain", "user block"])
def test_a_killed_swmr_writers_flag_is_mended_and_no_frame_is_lost(tmp_path, options):
    path = tmp_path / "a b.h5"
    with running(stock_writer(path, **options)) as child:
        child.hear()
        before = path.read_bytes()
        assert frames_in(path, cw.open) == list(range(20))
        with pytest.raises(errors.BusyError, match=f"still be alive: process {child.pid}"):
            recover(str(path), force=True)
    assert frames_in(path, cw.open) == list(range(20))
    with pytest.raises(cw.Error, match=r"SWMR writer.*chunkwright recover '.*a b\.h5'"):
        cw.open(path, "r+")
    assert path.read_bytes() == before
    done = recover(str(path), force=open_files.find_writers(str(path)).present is None)
    assert "SWMR" in done[0]
    assert "cutting nothing" in done[1]
    with h5py.File(path, "r+") as file:
        file["more"] = np.arange(50_000)
    assert frames_in(path, h5py.File) == list(range(20))
    assert os.listdir(tmp_path) == [path.name]


def test_where_the_writer_may_be_on_another_machine_it_takes_force(tmp_path, monkeypatch):
    path = tmp_path / "a.h5"
    with running(stock_writer(path, swmr=False)) as child:
        child.hear()
    with pytest.raises(cw.Error, match="chunkwright recover"):
        cw.open(path)
    monkeypatch.setattr(open_files, "_file_system", lambda path: "nfs4")
    with pytest.raises(errors.BusyError, match=r"nfs4.*--force"):
        recover(str(path))
    assert "chunkwright verify" in recover(str(path), force=True)[-1]
    assert frames_in(path, h5py.File) == list(range(20))


def test_a_writer_that_cannot_be_seen_in_proc_is_still_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "_processes_writing", lambda status: ([], False))
    with open(tmp_path / "a.h5", "wb"):
        assert open_files.find_writers(str(tmp_path / "a.h5")).present is not False
