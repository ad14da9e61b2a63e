"""A crash at every write, sync and rename, with and without the loss of what was not synced."""

import errno
import itertools
import os
import random
import shutil
from contextlib import suppress

import pytest
from support.commits import change, create, leftovers, number_in, stock_number_in
from support.crashes import Disk, Killed, die

import chunkwright as cw
from chunkwright.formats.opening import recover
from chunkwright.system import disk

formats = pytest.mark.parametrize("kind", ["hdf5", "zarr3"])


@pytest.fixture
def live(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live"


def moments_of(path, numbers, **options):
    """Each notes the commits that a crash there may leave."""
    with Disk(path.parent) as fake:
        last = 0
        fake.mark([last])
        with cw.open(path, "r+", **options) as file:
            for number in numbers:
                change(file, number)
                fake.mark([last, number])
                file.commit()
                fake.mark([last := number])
    return fake.moments


def read_only(path, monkeypatch):
    """As a user who may not write sees it, which must change nothing."""

    def refuse(*arguments, **options):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    with monkeypatch.context() as patch:
        for name in ("create", "write", "rename", "remove", "truncate"):
            patch.setattr(disk, name, refuse)
        return number_in(path)


@pytest.mark.parametrize(
    ("kind", "durable"),
    [("hdf5", True), ("netcdf4", False), ("zarr3", True), ("zarr2", False)],
)
def test_a_kill_anywhere_leaves_the_old_commit_or_the_new(live, monkeypatch, kind, durable):
    path = create(live, kind)
    moments, seen = moments_of(path, [2], durable=durable), []
    with Disk():
        for count, moment in enumerate(moments):
            after = moment.after_kill(live.with_name("after")) / path.name
            seen.append(read_only(after, monkeypatch))
            assert seen[-1] in moment.note
            if count % 3:
                assert number_in(after, "r" if count % 3 == 1 else "r+") == seen[-1]
            else:
                recover(str(after))
                assert stock_number_in(after) == seen[-1]
                assert not leftovers(after)
    assert seen == sorted(seen)
    assert set(seen) == {0, 2}


@formats
def test_a_power_cut_anywhere_loses_no_acknowledged_commit(live, kind):
    path, chance = create(live, kind), random.Random(5)
    moments = moments_of(path, [2, 3])
    with Disk():
        for moment in moments * 2:
            after = moment.after_power_cut(live.with_name("after"), chance) / path.name
            assert number_in(after) in moment.note


@formats
def test_a_crash_anywhere_in_a_recovery_is_recovered_from(tmp_path, live, kind):
    original, chance = create(live, kind), random.Random(6)
    with (
        Disk() as fake,
        cw.open(shutil.copytree(live, tmp_path / "dry") / original.name, "r+") as f,
    ):
        change(f, 2)
        start = fake.count
        f.commit()
        length = fake.count - start
    outcomes = set()
    for share in (0.1, 0.8):
        path = shutil.copytree(live, tmp_path / f"at {share}") / original.name
        # One disk serves both, so that what the dead writer never synced can still be lost.
        with Disk(path.parent) as fake:
            file = cw.open(path, "r+")
            change(file, 2)
            with fake.failing(int(share * length), die), pytest.raises(Killed), file:
                file.commit()
            first = len(fake.moments)
            recover(str(path))
            fake.mark("recovered")
        outcomes.add(outcome := stock_number_in(path))
        with Disk():
            for moment in fake.moments[first:]:
                assert number_in(moment.after_kill(tmp_path / "after") / path.name) == outcome
                for _ in range(2):
                    after = moment.after_power_cut(tmp_path / "after", chance) / path.name
                    assert number_in(after) in ([outcome] if moment.note else [0, outcome])
    assert outcomes == {0, 2}


@formats
def test_a_new_file_is_absent_or_whole_after_any_crash(live, kind):
    chance = random.Random(7)
    with Disk(live) as fake:
        path = create(live, kind)
        fake.mark("acknowledged")
    with Disk():
        for moment in fake.moments * 3:
            after = moment.after_power_cut(live.with_name("after"), chance) / path.name
            if moment.note or after.exists():
                assert number_in(after) == 0


@formats
def test_replacing_a_crashed_file_never_meets_its_journal(tmp_path, live, kind):
    path, chance = create(live, kind), random.Random(8)
    moments = moments_of(path, [2])
    applying = [each for each in moments if each.note == [0, 2]]
    crashed = applying[len(applying) * 4 // 5].after_kill(tmp_path / "crashed")
    with Disk(crashed) as fake:
        create(crashed, kind, 4)
    assert stock_number_in(crashed / path.name) == 4
    assert not leftovers(crashed / path.name)
    with Disk():
        for moment in fake.moments:
            assert number_in(moment.after_power_cut(tmp_path / "after", chance) / path.name) in (
                2,
                4,
            )


@formats
@pytest.mark.parametrize("once", [True, False], ids=["passing", "lasting"])
def test_a_disk_that_fills_anywhere_gives_our_error_and_a_whole_commit(tmp_path, live, kind, once):
    def full(operation):
        if once or operation not in ("remove", "truncate"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    original = create(live, kind)
    for count in itertools.count():
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        path, allowed = shutil.copytree(live, tmp_path / "copy") / original.name, [0, 2]
        with Disk() as fake, fake.failing(count, full, once=once) as struck:
            try:
                with cw.open(path, "r+") as file:
                    change(file, 2)
                allowed = [2]
            except cw.Error as error:
                assert "No space left" in str(error)
                assert path.name in str(error)
                if "next open" not in str(error):
                    allowed = [0]
        with Disk():
            assert number_in(path) in allowed
        if not struck:
            break
    assert count > 15


@formats
def test_a_handle_goes_on_after_a_full_disk_and_a_rollback(live, kind):
    def full(operation):
        if operation == "write":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = create(live, kind)
    with Disk() as fake, cw.open(path, "r+") as file:
        array = file["flat"]
        with fake.failing(0, full), pytest.raises(cw.Error, match="No space left"):
            change(file, 1)
            file.commit()
        with suppress(cw.Error):
            file.commit()  # Whether or not it objects, it must not store a part.
        assert number_in(path) == 0
        file.rollback()
        assert array[0] == 0
        change(file, 2)
    assert stock_number_in(path) == 2
