"""An update of a file too large to copy, killed at each step and read by stock libraries."""

import errno
import random
import shutil
from contextlib import suppress
from functools import cache
from itertools import groupby

import h5py
import numpy as np
import pytest
import xarray as xr
from support.archives import load, save
from support.crashes import Disk

import chunkwright as cw
from chunkwright.commit.journal import stand_in
from chunkwright.formats.opening import recover
from chunkwright.system import disk as system_disk

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    """No file is small enough to copy, and one step takes less than a few chunks."""
    monkeypatch.setattr(stand_in, "COPIED_NBYTES", 0)
    monkeypatch.setattr(system_disk, "reflink", lambda *_: False)
    monkeypatch.setattr(system_disk, "AT_ONCE_NBYTES", 16 << 10)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def noise(steps, seed=0):
    steps = np.array(steps)
    values = np.stack([np.random.default_rng([seed, at]).random((48, 64), "f4") for at in steps])
    names = np.array([f"step {at} of run {seed}" for at in steps], object)
    variables = {"a": (("time", "y", "x"), values), "name": ("time", names)}
    return xr.Dataset(variables, {"time": steps}, {"time_coverage_end": f"step {steps[-1]}"})


CASES = {
    "maps": ({"chunksizes": (1, 48, 64), "zlib": True}, [6, 7], 0),
    "series": ({"chunksizes": (4, 16, 16), "zlib": True}, [6, 7, 8], 0),
    "plain series": ({"chunksizes": (4, 16, 16)}, [6], 0),
    "corrected": ({"chunksizes": (2, 16, 32), "zlib": True}, [1, 2, 5, 6], 1),
    "corrected in place": ({"chunksizes": (1, 48, 64)}, [0, 1, 4], 1),
}


class Update:
    """An archive of six steps, and every state of its folder while it is updated."""

    def __init__(self, folder, case):
        encoding, steps, seed = CASES[case]
        self.old, given = noise(range(6)), noise(steps, seed)
        self.new = xr.concat([self.old.drop_sel(time=steps, errors="ignore"), given], "time")
        self.new = self.new.sortby("time").assign_attrs(given.attrs if steps[-1] > 5 else {})
        (live := folder / "live").mkdir()
        save(self.old, live / "a.nc", unlimited_dims=["time"], encoding={"a": encoding})
        self.source, self.archive = save(given, folder / "new.nc"), folder / "after" / "a.nc"
        with Disk(live) as disk:
            self.run(live / "a.nc")
            disk.mark("done")
        self.moments, self._state_of = disk.moments, cache(self._read)

    def run(self, archive=None):
        cw.update(archive or self.archive, self.source, overlap="last")

    def state(self):
        return self._state_of(self.archive.read_bytes())

    def _read(self, _):
        found = load(self.archive)
        assert found.identical(self.old) or found.identical(self.new)
        return "new" if found.identical(self.new) else "old"


@pytest.mark.parametrize("case", ["corrected", *slow(*sorted({*CASES} - {"corrected"}))])
def test_stock_xarray_finds_the_old_or_the_new_after_any_kill(tmp_path, case):
    update, seen = Update(tmp_path, case), []
    for moment in update.moments:
        moment.after_kill(update.archive.parent)
        seen.append(update.state())
    assert [state for state, _ in groupby(seen)] == ["old", "new"]


@pytest.mark.parametrize("case", slow("maps", "series", "corrected in place"))
def test_so_it_does_after_a_kill_in_the_recovery_and_a_rerun_finishes(tmp_path, case):
    update = Update(tmp_path, case)
    for moment in update.moments[::3]:
        with Disk(moment.after_kill(update.archive.parent)) as disk:
            recover(str(update.archive))
        for again in disk.moments:
            again.after_kill(update.archive.parent)
            update.state()
        with Disk():
            update.run()
        assert update.state() == "new"
        assert [*update.archive.parent.iterdir()] == [update.archive]


@pytest.mark.parametrize("case", slow("maps", "corrected"))
def test_recovery_after_a_power_cut_gives_the_old_or_the_new(tmp_path, case):
    update, chance = Update(tmp_path, case), random.Random(0)
    with Disk():
        for moment in update.moments * 3:
            moment.after_power_cut(update.archive.parent, chance)
            recover(str(update.archive))
            assert update.state() in ({"new"} if moment.note else {"old", "new"})


@pytest.mark.slow
@pytest.mark.parametrize("once", [True, False])
def test_a_disk_that_fails_at_any_step_loses_nothing(tmp_path, once):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    update, after, struck = Update(tmp_path, "corrected"), 0, True
    while struck:
        update.moments[0].after_kill(update.archive.parent)
        with Disk() as disk:
            with disk.failing(after, fail, once=once) as struck, suppress(cw.Error):
                update.run()
            update.state()
            update.run()
        assert update.state() == "new"
        after += 1
    assert after > 20


LATEST = {"libver": "latest"}
FILES = {
    "B-tree 1": ({}, (None, 512)),
    "B-tree 2": (LATEST, (None, None)),
    "extensible array": (LATEST, (None, 512)),
    "fixed array": (LATEST, (300, 512)),
    "paged fixed array": (LATEST, (3000, 512)),
    "user block": ({"userblock_size": 1024}, (None, 512)),
    "pages": (LATEST | {"fs_strategy": "page", "fs_persist": True}, (None, 512)),
    "kept free space": (LATEST | {"fs_strategy": "fsm", "fs_persist": True}, (None, 512)),
}


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("kind", slow(*FILES))
def test_every_kind_of_index_is_pointed_to_the_copies_and_back(tmp_path, kind, compression):
    options, maxshape = FILES[kind]
    chance, steps = np.random.default_rng(0), np.array([0, 1, *range(100, 201, 5), 201, 202])
    old, given = chance.random((201, 512), "f4"), chance.random((len(steps), 512), "f4")
    given[::2, :300] = 0  # So that some chunks shrink.
    new = np.resize(old, (203, 512))
    new[steps] = given
    (live := tmp_path / "live").mkdir()
    with h5py.File(live / "a.h5", "w", **options) as file:
        file.create_dataset("time", data=np.arange(201), maxshape=[None], chunks=(64,))
        layout = {"maxshape": maxshape, "chunks": (2, 256), "compression": compression}
        file.create_dataset("a", data=old, **layout)
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["time"], file["a"] = steps, given
    with Disk(live) as disk:
        cw.update(live / "a.h5", tmp_path / "new.h5", overlap="last")
    archive, seen = tmp_path / "after" / "a.h5", []
    for moment in disk.moments:
        moment.after_kill(archive.parent)
        with h5py.File(archive) as file:
            seen.append(len(file["time"]))
            assert np.array_equal(file["a"], old if seen[-1] == 201 else new)
    assert [length for length, _ in groupby(seen)] == [201, 203]

    # With the copies in place, it is a file like any other, also to a stock writer.
    first, _ = (each for each in disk.moments if each.operation == "write_at_once")
    recover(str(first.after_kill(archive.parent) / "a.h5"))
    with h5py.File(shutil.copy(archive, tmp_path / "copy.h5"), "r+") as file:
        file["more"], file["a"][100] = old, 7
    with h5py.File(tmp_path / "copy.h5") as file:
        assert np.array_equal(file["a"], np.where(np.arange(201)[:, None] == 100, 7, old))
        assert np.array_equal(file["more"], old)


@pytest.mark.parametrize("options", [{"fs_strategy": "page"}, {"userblock_size": 512}])
def test_new_chunks_may_fill_the_gaps_that_a_file_remembers(tmp_path, options):
    values = np.random.default_rng(0).random((6, 4096), "f4")
    (live := tmp_path / "live").mkdir()
    with h5py.File(live / "a.h5", "w", fs_persist=True, **{"fs_strategy": "fsm"} | options) as file:
        file["gone"] = values
        file.create_dataset("time", data=np.arange(3), maxshape=[None], chunks=(1,))
        file.create_dataset("a", data=values[:3], maxshape=(None, 4096), chunks=(1, 4096))
        del file["gone"]
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["time"], file["a"] = np.arange(3, 6), values[3:]
    nbytes = (live / "a.h5").stat().st_size
    with Disk(live) as disk:
        cw.update(live / "a.h5", tmp_path / "new.h5")
    assert (live / "a.h5").stat().st_size < nbytes + values[3:].nbytes
    for moment in disk.moments:
        with h5py.File(moment.after_kill(tmp_path / "after") / "a.h5") as file:
            assert np.array_equal(file["a"], values[: len(file["time"])])
            length = len(file["time"])
    assert length == 6
