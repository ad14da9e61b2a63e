"""An update that is killed, or loses power, at every write, sync and rename."""

import errno
import random
from functools import cache
from itertools import groupby

import h5py
import numpy as np
import pytest
import xarray as xr
from support.archives import archive_of, days, load, save
from support.crashes import Disk

import chunkwright as cw
from chunkwright.commit.journal import stand_in
from chunkwright.formats.opening import recover
from chunkwright.system import disk as system_disk
from chunkwright.system import locks

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")

OLD, NEW = (days(range(length)).drop_vars(["lat", "lon"]) for length in (3, 5))


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def length_in(archive, **options):
    """As stock xarray finds it, which must be all of the old or all of the new."""
    found = load(archive, **options)
    assert found.identical(OLD) or found.identical(NEW)
    return found.sizes["time"]


def moments_of(tmp_path, kind):
    (live := tmp_path / "live").mkdir()
    archive = archive_of(OLD, live, kind, chunks=(2, 2, 3))
    source = save(NEW.isel(time=slice(2, None)), tmp_path / "new.nc")
    with Disk(live) as disk:
        cw.update(archive, source)
        disk.mark("done")
    return archive.name, source, disk.moments


def links_in(archive):
    return [each for each in archive.glob("[!.]*/*") if each.is_symlink()]


def visible(archive):
    """All that a stock reader could go by, which many moments have in common."""
    files = [each for each in (archive, *archive.rglob("*")) if each.is_file()]
    return tuple((f, f.read_bytes()) for f in sorted(files) if ".chunkwright" not in f.parts)


@pytest.mark.parametrize("kind", ["unconsolidated zarr3", *slow("zarr3")])
def test_stock_xarray_opens_a_store_after_any_kill_and_a_rerun_finishes(tmp_path, kind):
    name, source, moments = moments_of(tmp_path, kind)
    archive, seen = tmp_path / "after" / name, []
    length_of = cache(lambda _: length_in(archive))
    with Disk():
        for count, moment in enumerate(moments):
            moment.after_kill(archive.parent)
            seen.append(length_of(visible(archive)))
            if not count % 5:
                cw.update(archive, source)
                assert length_of(visible(archive)) == 5
    assert seen == sorted(seen)
    assert set(seen) == {3, 5}


@pytest.mark.slow
def test_the_arrays_of_a_store_grow_at_once_also_in_a_recovery_that_is_killed(tmp_path):
    name, _, moments = moments_of(tmp_path, "zarr2")
    archive = tmp_path / "after" / name
    length_of = cache(lambda _: length_in(archive, consolidated=False))
    linked = []
    for moment in moments:
        moment.after_kill(archive.parent)
        length_of(visible(archive))
        linked += [moment] * bool(links_in(archive))
    for moment in linked[::5]:
        with Disk(moment.after_kill(archive.parent)) as disk:
            recover(str(archive))
        assert not links_in(archive)
        for again in disk.moments:
            again.after_kill(archive.parent)
            found = length_of(visible(archive))
        assert found == 5
    assert len(linked) > 3


def before_and_after_a_correction():
    """A chunk comes into being, one of text becomes all fill, a step is added, the root changes."""
    old = OLD.copy(deep=True).assign(note=("time", np.array(["a", "b", "c"], object)))
    old = old.assign_attrs(time_coverage_end="2020-01-03")
    old.tas[:2] = np.nan
    steps = days([1, 2, 3], shift=9).drop_vars(["lat", "lon"])
    steps = steps.assign(note=("time", np.array(["", "x", "y"], object)))
    steps = steps.assign_attrs(time_coverage_end="2020-01-04")
    return old, steps, xr.concat([old.isel(time=[0]), steps], "time").assign_attrs(steps.attrs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overlap"), [("zarr2", "last"), ("zarr3", "last"), ("unconsolidated zarr2", "first")]
)
def test_replaced_steps_and_the_roots_attributes_change_with_the_rest(tmp_path, kind, overlap):
    old, steps, new = before_and_after_a_correction()
    if overlap == "first":
        new = xr.concat([old, steps.isel(time=[2])], "time").assign_attrs(steps.attrs)
    (live := tmp_path / "live").mkdir()
    archive = archive_of(old, live, kind, chunks=(2, 2, 3), note={"chunks": (1,)})
    source = save(steps, tmp_path / "new.nc")
    with Disk(live) as disk:
        cw.update(archive, source, overlap=overlap)
    archive, seen, chance = tmp_path / "after" / archive.name, [], random.Random(0)

    @cache
    def is_new(_):
        found = load(archive, consolidated=False)
        assert found.identical(old) or found.identical(new)
        listed = load(archive)
        assert listed.identical(found)
        return found.identical(new)

    with Disk():
        for count, moment in enumerate(disk.moments):
            moment.after_kill(archive.parent)
            seen.append(is_new(visible(archive)))
            if not count % 7:
                cw.update(archive, source, overlap=overlap)
                assert is_new(visible(archive))
                assert not [each for each in archive.rglob("*") if each.is_symlink()]
                moment.after_power_cut(archive.parent, chance)
                recover(str(archive))
                is_new(visible(archive))
    assert [state for state, _ in groupby(seen)] == [False, True]


def test_a_store_shows_replaced_steps_all_at_once(tmp_path):
    (live := tmp_path / "live").mkdir()
    old, new = OLD.where(OLD.time != OLD.time[0]), days(range(3), shift=9).drop_vars(["lat", "lon"])
    archive = archive_of(old[["tas"]], live, "zarr3", chunks=(1, 2, 3))
    with Disk(live) as disk:
        cw.update(archive, new[["tas"]], overlap="last")
    archive = tmp_path / "after" / archive.name
    values_of = cache(lambda _: load(archive).tas.values.tobytes())
    seen = [
        values_of(visible(each.after_kill(archive.parent) / archive.name)) for each in disk.moments
    ]
    assert [each for each, _ in groupby(seen)] == [each.tas.values.tobytes() for each in (old, new)]


@pytest.mark.parametrize("lacking", ["link", "symlink", "exchange"])
def test_an_update_needs_neither_links_nor_an_exchange_of_names(tmp_path, monkeypatch, lacking):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    archive = archive_of(OLD, tmp_path, "netcdf" if lacking == "exchange" else "zarr3")
    source = save(NEW, tmp_path / "new.nc")
    monkeypatch.setattr(system_disk, lacking, refuse)
    cw.update(archive, source)
    assert length_in(archive) == 5
    assert {*tmp_path.iterdir()} == {archive, source}


@pytest.mark.parametrize("kind", ["netcdf", *slow("fixed netcdf")])
def test_stock_xarray_opens_a_small_file_after_any_kill_and_a_rerun_finishes(tmp_path, kind):
    name, source, moments = moments_of(tmp_path, kind)
    archive, seen = tmp_path / "after" / name, []
    length_of = cache(lambda _: length_in(archive))
    with Disk():
        for count, moment in enumerate(moments):
            moment.after_kill(archive.parent)
            seen.append(length_of(visible(archive)))
            if not count % 5:
                cw.update(archive, source)
                assert length_of(visible(archive)) == 5
                assert not [*archive.parent.glob("*.cw-old")]
    assert seen == sorted(seen)
    assert set(seen) == {3, 5}


def test_a_file_keeps_its_readers_while_a_copy_stands_in(tmp_path, monkeypatch):
    archive, source = archive_of(OLD, tmp_path, "netcdf"), save(NEW, tmp_path / "new.nc")
    inode, write, seen = archive.stat().st_ino, system_disk.write_at_once, []

    def write_and_read(*arguments):
        done = write(*arguments)
        if archive.stat().st_ino != inode:
            seen.append(reader["count"][:].tolist())
        return done

    monkeypatch.setattr(system_disk, "write_at_once", write_and_read)
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)
    with cw.open(archive) as reader:
        cw.update(archive, source)
        assert reader["count"].shape == (5,)
    assert seen
    assert all(counts == [0, 1, 2, 3, 4] for counts in seen)
    assert archive.stat().st_ino == inode


@pytest.mark.parametrize("libver", ["earliest", "v108"])
def test_with_neither_a_copy_nor_one_step_a_file_is_refused_rather_than_misread(
    tmp_path, monkeypatch, libver
):
    monkeypatch.setattr(stand_in, "COPIED_NBYTES", 0)
    monkeypatch.setattr(system_disk, "reflink", lambda *_: False)
    monkeypatch.setattr(system_disk, "write_at_once", lambda *_: False)
    (live := tmp_path / "live").mkdir()
    for path, length in ((live / "a.h5", 3), (tmp_path / "new.h5", 5)):
        with h5py.File(path, "w", libver=(libver, "latest")) as file:
            file["ballast"] = np.zeros(2**14)
            for name in ("time", "count"):
                file.create_dataset(name, data=np.arange(length), maxshape=[None], chunks=(2,))
    with Disk(live) as disk:
        cw.update(live / "a.h5", tmp_path / "new.h5")
    archive, seen = tmp_path / "after" / "a.h5", []

    def stock_length():
        with h5py.File(archive) as file:
            assert (
                file["time"][:].tolist() == file["count"][:].tolist() == [*range(len(file["time"]))]
            )
            return len(file["time"])

    with Disk():
        for moment in disk.moments:
            moment.after_kill(archive.parent)
            try:
                seen.append(stock_length())
            except OSError:
                seen.append("refused")
                recover(str(archive))
                assert stock_length() == 5
    assert [state for state, _ in groupby(seen)] == [3, "refused", 5]

    # Without its journal, the file can still be opened again.
    disk.moments[seen.index("refused")].after_kill(archive.parent)
    (archive.parent / "a.h5.cw-journal").unlink()
    with pytest.raises(OSError, match="chunkwright recover"):
        cw.open(archive)
    recover(str(archive), force=True)
    assert stock_length() == 3


@pytest.mark.parametrize("kind", slow("netcdf", "zarr2"))
def test_recovery_after_a_power_cut_gives_the_old_or_the_new(tmp_path, kind):
    name, _, moments = moments_of(tmp_path, kind)
    archive, chance = tmp_path / "after" / name, random.Random(0)
    length_of = cache(lambda _: length_in(archive))
    with Disk():
        for moment in moments:
            moment.after_power_cut(archive.parent, chance)
            recover(str(archive))
            assert length_of(visible(archive)) in ({5} if moment.note else {3, 5})
