import errno
import gc
import os
import random
import stat

import pytest
from support.crashes import Disk, Killed, die

from chunkwright import errors
from chunkwright.commit.publish import NewFile, NewFolder
from chunkwright.system import disk, locks

both = pytest.mark.parametrize("kind", [NewFile, NewFolder])


def fill(aside, content):
    if isinstance(aside, NewFile):
        disk.write(aside.descriptor, 0, content)
    else:
        disk.make_folder(f"{aside.path}/sub")
        disk.write_file(f"{aside.path}/sub/key", content)


def publish(kind, path, content, **options):
    with kind(str(path), **{"overwrite": True, **options}) as aside:
        fill(aside, content)
        aside.publish()


def content(path):
    if not path.exists():
        return None
    return (path / "sub/key" if path.is_dir() else path).read_bytes()


@pytest.fixture(params=["renameat2", "portable"])
def system(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(disk, "_libc", lambda name: None)


@both
@pytest.mark.parametrize("name", ["out", "é [1] *.h5", "é" * 127], ids=["plain", "odd", "long"])
def test_an_output_appears_whole_and_alone(tmp_path, kind, name, system):
    for old, new in [(None, b"first"), (b"first", b"second")]:
        with kind(str(tmp_path / name), overwrite=True) as aside:
            fill(aside, new)
            assert content(tmp_path / name) == old
            aside.publish()
        assert content(tmp_path / name) == new
        assert os.listdir(tmp_path) == [name]


@both
def test_a_name_that_is_taken_meanwhile_is_not_replaced(tmp_path, kind, system):
    def intrude(operation):
        if operation == "rename_new":
            (tmp_path / "out").write_bytes(b"theirs")

    with Disk() as fake, fake.failing(0, intrude), pytest.raises(errors.ExistsError):
        publish(kind, tmp_path / "out", b"ours", overwrite=False)
    assert content(tmp_path / "out") == b"theirs"
    assert os.listdir(tmp_path) == ["out"]
    with pytest.raises(errors.ExistsError, match="--overwrite"):
        kind(str(tmp_path / "out"), overwrite=False)


@both
def test_permissions_follow_the_umask_or_what_is_replaced(tmp_path, kind):
    umask = os.umask(0o027)
    try:
        publish(kind, tmp_path / "out", b"")
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == (0o640 if kind is NewFile else 0o750)
    (tmp_path / "out").chmod(0o704)
    publish(kind, tmp_path / "out", b"")
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o704


@both
def test_a_link_is_written_through(tmp_path, kind):
    (tmp_path / "link").symlink_to("real")
    for new in (b"through a dangling link", b"again"):
        publish(kind, tmp_path / "link", new)
        assert (tmp_path / "link").is_symlink()
        assert content(tmp_path / "real") == new


@both
def test_an_interrupted_or_dropped_output_leaves_nothing(tmp_path, kind):
    with pytest.raises(KeyboardInterrupt), kind(str(tmp_path / "out"), overwrite=False) as aside:
        fill(aside, b"half")
        raise KeyboardInterrupt
    kind(str(tmp_path / "dropped"), overwrite=False)
    gc.collect()
    assert os.listdir(tmp_path) == []


@both
def test_what_killed_runs_leave_does_not_pile_up(tmp_path, kind):
    for _ in range(3):
        with Disk() as fake, fake.failing(3, die) as struck, pytest.raises(Killed):
            publish(kind, tmp_path / "out", b"lost")
        assert struck and 1 <= len(os.listdir(tmp_path)) <= 2
    publish(kind, tmp_path / "out", b"whole", overwrite=False)
    assert os.listdir(tmp_path) == ["out"]


@both
def test_a_second_writer_of_a_new_output_is_refused(tmp_path, kind):
    with kind(str(tmp_path / "out"), overwrite=True) as first:
        fill(first, b"first")
        with pytest.raises(errors.BusyError, match="another writer"):
            kind(str(tmp_path / "out"), overwrite=True)
        first.publish()
        with pytest.raises(errors.BusyError):
            kind(str(tmp_path / "out"), overwrite=True)
    assert content(tmp_path / "out") == b"first"


def test_a_folder_is_not_pulled_from_under_its_writer(tmp_path):
    publish(NewFolder, tmp_path / "out", b"old")
    lock = locks.claim_folder(str(tmp_path / "out"), "out")
    with pytest.raises(errors.BusyError):
        publish(NewFolder, tmp_path / "out", b"new")
    lock.release()


@both
def test_only_its_own_kind_is_replaced(tmp_path, kind):
    os.mkfifo(tmp_path / "pipe")
    publish(NewFolder if kind is NewFile else NewFile, tmp_path / "other", b"kept")
    for name in ("pipe", "other"):
        with pytest.raises(errors.ExistsError, match="it is not a"):
            publish(kind, tmp_path / name, b"new")
    with pytest.raises(errors.MissingFileError, match="there is no folder"):
        publish(kind, tmp_path / "absent/out", b"new")


@both
@pytest.mark.parametrize("old", [None, b"old" * 500])
def test_a_crash_anywhere_leaves_the_old_output_or_the_new(tmp_path, kind, old):
    (folder := tmp_path / "live").mkdir()
    if old:
        publish(kind, folder / "out", old)
    new, chance = b"new" * 700, random.Random(1)
    with Disk(folder) as fake:
        fake.mark([old, new])
        publish(kind, folder / "out", new)
        fake.mark([new])
    for moment in fake.moments:
        assert content(moment.after_kill(tmp_path / "after") / "out") in moment.note
        for _ in range(10):
            assert (
                content(moment.after_power_cut(tmp_path / "after", chance) / "out") in moment.note
            )


@both
def test_a_failed_sync_publishes_nothing(tmp_path, kind):
    def fail(name):
        if name.startswith("sync"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with Disk() as fake, fake.failing(0, fail), pytest.raises(errors.FileError, match="out"):
        publish(kind, tmp_path / "out", b"new")
    assert os.listdir(tmp_path) == []
