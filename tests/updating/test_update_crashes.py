"""An update that is killed, or loses power, at every write, sync and rename."""

import random
from functools import cache

import pytest
from support.archives import archive_of, days, load, save
from support.crashes import Disk

import chunkwright as cw
from chunkwright.formats.opening import recover

pytestmark = pytest.mark.filterwarnings("ignore::chunkwright.errors.ChunkwrightWarning")

OLD, NEW = (days(range(length)).drop_vars(["lat", "lon"]) for length in (3, 5))


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def length_in(archive):
    """As stock xarray finds it, which must be all of the old or all of the new."""
    found = load(archive)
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


def visible(archive):
    """All that a stock reader could go by, which many moments have in common."""
    files = [each for each in (archive, *archive.rglob("*")) if each.is_file()]
    return tuple((f, f.read_bytes()) for f in sorted(files) if ".chunkwright" not in f.parts)


@pytest.mark.parametrize("kind", ["zarr3", *slow("unconsolidated zarr2", "unconsolidated zarr3")])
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


@pytest.mark.parametrize("kind", ["netcdf", *slow("fixed netcdf")])
def test_a_killed_netcdf_update_never_shows_a_mixture(tmp_path, kind):
    """While the journal is being applied, the file is marked, so that stock readers refuse it."""
    name, source, moments = moments_of(tmp_path, kind)
    archive, seen = tmp_path / "after" / name, []
    length_of = cache(lambda _: length_in(archive))
    with Disk():
        for count, moment in enumerate(moments):
            moment.after_kill(archive.parent)
            if archive.read_bytes()[8:12:3] == b"\3\1":
                with pytest.raises(OSError, match="HDF error"):
                    load(archive)
                recover(str(archive))
                assert length_of(visible(archive)) == 5
            seen.append(length_of(visible(archive)))
            if not count % 5:
                cw.update(archive, source)
                assert length_of(visible(archive)) == 5
    assert seen == sorted(seen)
    assert set(seen) == {3, 5}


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
