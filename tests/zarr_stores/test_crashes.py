"""However a commit or a recovery is cut short, the old commit or the new one remains."""

import errno
import itertools
import os
import shutil
from contextlib import closing
from random import Random

import numpy as np
import pytest
import zarr
from support.folder_crashes import Drive, before_each_step
from support.zarr_trees import add, files_in, opened, read, write

from chunkwright.errors import CorruptError, FileError, FormatError
from chunkwright.formats.zarr.opening import recover_zarr
from chunkwright.system import locks

VALUES = np.arange(1, 9, dtype="i2").reshape(4, 2)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Power cuts are simulated, so the real drive need not be waited for."""
    for name in "fsync", "fdatasync":
        monkeypatch.setattr(os, name, lambda descriptor: None, raising=False)


def populate(tree):
    add(tree, "/kept", VALUES, (2, 2))
    add(tree, "/reborn", VALUES[0], (1,))
    tree.create_group("/gone")


def change(tree):
    write(tree, "/kept", -VALUES[:1])
    tree.resize("/kept", (1, 2))
    tree.set_attr("/kept", "units", "K")
    tree.delete("/gone")
    tree.delete("/reborn")
    add(tree, "/reborn", VALUES[:2], (1, 2))


def contents(location):
    if not location.exists():
        return None
    with opened(location) as tree:
        return {
            path: (dict(tree.attrs(path)), read(tree, path).tolist() if kind == "array" else None)
            for path, kind, _ in tree.walk()
        }


def contents_without_recovery(location):
    lock = locks.claim_folder(str(location), "store")
    try:
        return contents(location)
    finally:
        lock.release()


def stock_contents(location):
    group = zarr.open_group(location, mode="r", use_consolidated=True)
    return {"/": (dict(group.attrs), None)} | {
        f"/{path}": (dict(node.attrs), node[...].tolist() if hasattr(node, "shape") else None)
        for path, node in group.members(max_depth=None)
    }


@pytest.fixture(params=[2, 3])
def store(request, tmp_path):
    (tmp_path / "drive").mkdir()
    location = tmp_path / "drive" / "a.zarr"
    with opened(location, "x", zarr_format=request.param, durable=False) as tree:
        populate(tree)
    return location


@pytest.fixture
def commits(store, tmp_path):
    """The contents before and after `change`."""
    model = shutil.copytree(store, tmp_path / "model.zarr")
    with opened(model, "r+", durable=False) as tree:
        change(tree)
    return stock_contents(store), stock_contents(model)


def wrecks(store, job, *, cuts=2):
    """The store after a kill, and after power cuts, at each step; and whether the job had ended."""
    numbers, random, found = itertools.count(), Random(1), []
    with closing(Drive(store.parent)) as drive:

        def fail(name=None, arguments=(), ended=False):
            drive.observe(name, arguments)
            for cut in range(1 + cuts * (4 if ended else 1)):
                target = store.parent.with_name(f"{store.parent.name}-{next(numbers)}")
                drive.after_power_cut(target, random) if cut else drive.after_kill(target)
                found.append((target / store.name, ended))

        with before_each_step(fail):
            job()
        fail(ended=True)
    return found


def update(store, mode="r+", job=change, **options):
    with opened(store, mode, **options) as tree:
        job(tree)


def killed_after_recording(store, renames=1):
    """A copy of the store from when a commit was recorded and `renames` more were done."""
    copy = store.parent.with_name("killed") / store.name
    countdown = itertools.count(renames, -1)

    def watch(name, _):
        recorded = (store / ".chunkwright" / "commit.json").exists()
        if name == "rename" and recorded and next(countdown) == 0:
            shutil.copytree(store, copy)

    with before_each_step(watch):
        update(store, durable=False)
    return copy


def test_a_commit_cut_short_anywhere_leaves_one_whole_commit(store, commits):
    outcomes = []
    for wreck, acknowledged in wrecks(store, lambda: update(store)):
        seen = contents_without_recovery(wreck)
        assert seen in commits[acknowledged:]
        assert contents(wreck) == seen
        assert not (wreck / ".chunkwright").exists()
        assert files_in(wreck) == files_in(store) or seen == commits[0]
        outcomes.append(commits.index(seen))
    assert min(outcomes.count(0), outcomes.count(1)) > 20


def test_a_commit_that_is_not_durable_survives_any_kill(store, commits):
    for wreck, acknowledged in wrecks(store, lambda: update(store, durable=False), cuts=0):
        assert contents(wreck) in commits[acknowledged:]


def test_a_recovery_cut_short_anywhere_still_ends_in_the_recorded_commit(store, commits):
    killed = killed_after_recording(store)
    for wreck, _ in wrecks(killed, lambda: recover_zarr(str(killed))):
        assert contents(wreck) == commits[1]
    assert stock_contents(killed) == commits[1]


def test_replacing_a_store_leaves_the_old_one_or_the_new_one(store):
    def job(tree):
        add(tree, "/other", VALUES, (4, 2))

    old = contents(store)
    found = wrecks(store, lambda: update(store, "w", job))
    new = stock_contents(store)
    assert old != new
    for wreck, acknowledged in found:
        assert contents(wreck) in [old, new][acknowledged:]


def test_a_full_disk_at_any_step_gives_an_error_and_one_whole_commit(store, commits, tmp_path):
    for failing in itertools.count():
        copy = shutil.copytree(store, tmp_path / f"{failing}.zarr")
        countdown = itertools.count(failing, -1)

        def fill_up(*_, countdown=countdown):
            if next(countdown) == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_step(fill_up):
                update(copy)
        except FileError as error:
            assert "No space left" in str(error)
            assert contents(copy) == commits["is recorded" in str(error)]
        else:
            break
    assert failing > 20
    assert contents(copy) == commits[1]


def test_recovery_says_what_it_did(store):
    killed = killed_after_recording(store)
    (said,) = recover_zarr(str(killed))
    assert said.startswith("finished a recorded commit")
    assert recover_zarr(str(killed)) == []


def test_recovery_does_not_overwrite_what_another_program_wrote_since(store):
    killed = killed_after_recording(store, renames=0)
    zarr.open_array(killed, path="kept", mode="r+")[0] = 77
    with pytest.raises(CorruptError, match="another program has written"):
        recover_zarr(str(killed))
    with pytest.raises(CorruptError, match="another program has written"):
        contents(killed)
    assert zarr.open_array(killed, path="kept", mode="r")[0, 0] == 77


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 4', "Upgrade Chunkwright"),
        ('"gone"', '"../bystander"', "record is damaged"),
        ('"put"', "", "record is damaged"),
    ],
)
def test_a_record_that_we_cannot_trust_is_refused(store, old, new, message):
    killed = killed_after_recording(store, renames=0)
    (killed.parent / "bystander").touch()
    record = killed / ".chunkwright" / "commit.json"
    record.write_text(record.read_text().replace(old, new))
    before = files_in(killed.parent)
    for mode in "r", "r+":
        with pytest.raises(FormatError, match=message), opened(killed, mode):
            pass
    assert files_in(killed.parent) == before


def test_a_reader_that_may_not_write_sees_the_recorded_commit(store, commits):
    killed = killed_after_recording(store, renames=4)
    before = files_in(killed)

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with before_each_step(refuse):
        assert contents(killed) == commits[1]
    assert files_in(killed) == before
