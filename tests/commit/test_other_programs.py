"""What other programs do beside a writer, or after its death, ends in right data or a refusal."""

import errno
import faulthandler
import fcntl
import os
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from support.commits import change, create, leftovers, number_in, running, stock_number_in
from support.crashes import Disk, Killed, die

import chunkwright as cw
from chunkwright import errors
from chunkwright.commit.journal import record
from chunkwright.formats.opening import recover
from chunkwright.system import disk, open_files

formats = pytest.mark.parametrize("kind", ["hdf5", "zarr3"])


@pytest.fixture(autouse=True)
def fake():
    with Disk() as fake:
        yield fake


@pytest.fixture
def live(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live"


def bytes_in(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def copy(source, target):
    """As `cp -r` does, with new times."""
    if source.is_dir():
        return shutil.copytree(source, target, copy_function=shutil.copy)
    return shutil.copy(source, target)


def at_operation(fake, wanted, action):
    """Run `action` once, before the first operation of that name."""
    waiting = [action]
    return fake.failing(0, lambda name: name == wanted and waiting and waiting.pop()())


@formats
@pytest.mark.parametrize("what", ["renamed", "folder renamed", "deleted"])
@pytest.mark.parametrize("when", ["before the changes", "before the commit", "in the commit"])
def test_a_writer_that_lost_its_name_spares_the_stranger(tmp_path, live, fake, kind, what, when):
    path, stranger = create(live, kind), create(tmp_path, kind, 4)
    gone = tmp_path / "gone" / path.name

    def replace():
        if what == "folder renamed":
            live.rename(gone.parent)
            live.mkdir()
        elif what == "renamed":
            gone.parent.mkdir()
            path.rename(gone)
        else:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        stranger.rename(path)

    with pytest.raises(cw.Error, match="renamed, replaced or deleted"), cw.open(path, "r+") as file:
        if when == "before the changes":
            replace()
        change(file, 2)
        if when == "before the commit":
            replace()
        with at_operation(fake, "sync_folder", replace):
            file.commit()
    assert number_in(path) == stock_number_in(path) == 4
    if what != "deleted":
        assert number_in(gone) in ([0, 2] if when == "in the commit" else [0])


@pytest.mark.parametrize("name", ["log.h5", "log.zarr"])
def test_a_log_acknowledges_no_frame_after_it_was_moved(live, name):
    log = cw.Log(live / name, commit_seconds=None)
    log.append({"x": 1.0})
    log.commit()
    moved = (live / name).rename(live / f"old-{name}")
    log.append({"x": 2.0})
    with pytest.raises(cw.Error, match="renamed"):
        log.close()
    assert log.committed == 1
    with cw.read_log(moved) as frames:
        assert frames["x"][:].tolist() == [1.0]


@pytest.mark.parametrize("appended", [False, True])
def test_a_file_copied_over_a_writers_own_is_left_as_it_came(tmp_path, live, appended):
    path, other = create(live, "hdf5"), create(tmp_path, "hdf5")
    with h5py.File(other, "r+") as stock:
        stock["flat"][0] = 5
    assert other.stat().st_size == path.stat().st_size
    values = np.random.default_rng(0).random(100_000)
    with pytest.raises(cw.Error, match="another program"), cw.open(path, "r+") as file:
        if appended:
            file.create_array("first", data=values)
        shutil.copy2(other, path)
        file.create_array("second", data=values)
    assert path.read_bytes() == other.read_bytes()


@pytest.mark.parametrize("kind", ["zarr2", "zarr3"])
def test_a_writer_puts_no_chunk_in_an_array_that_replaced_its_own(live, kind):
    path = create(live, kind)
    with pytest.raises(cw.Error, match="replaced"), cw.open(path, "r+") as file:
        file["flat"][...] = 7
        zarr.create_array(
            path / "flat", data=np.arange(3.0), overwrite=True, zarr_format=int(kind[-1])
        )
    assert zarr.open_array(path / "flat")[...].tolist() == [0, 1, 2]


def test_an_unfinished_store_does_not_go_on_in_anothers(tmp_path, live):
    first = cw.open(live / "a.zarr", "w")
    live.rename(tmp_path / "gone")
    live.mkdir()
    with cw.open(live / "a.zarr", "w") as second:
        array = second.create_array("a", data=[1, 2, 3])
        with pytest.raises(cw.Error, match="moved or removed"), first:
            first.create_array("a", data=[7, 8, 9])
        assert array[...].tolist() == [1, 2, 3]
    assert zarr.open_array(live / "a.zarr" / "a")[...].tolist() == [1, 2, 3]


def is_recorded(path):
    if path.is_dir():
        return (path / ".chunkwright" / "commit.json").exists()
    header = Path(f"{path}.cw-journal").read_bytes()[: record.HEADER_NBYTES]
    return bool(record.parse_header(header, "").table_nbytes)


def die_once_recorded(fake, path, job):
    with (
        fake.failing(0, lambda name: is_recorded(path) and die(name)),
        pytest.raises(Killed),
        cw.open(path, "r+") as file,
    ):
        job(file)


def overwrite(file):
    file["flat"][...] = 1


@pytest.mark.parametrize("how", ["moved over", "copied over", "changed in place"])
def test_a_journal_is_not_applied_to_a_file_that_differs_elsewhere(tmp_path, live, fake, how):
    path = live / "a.h5"
    with h5py.File(path, "w") as stock:
        stock["other"], stock["flat"] = np.zeros(50_000), np.zeros(100)
    similar = copy(path, tmp_path / "similar.h5")
    die_once_recorded(fake, path, overwrite)
    with h5py.File(path if how == "changed in place" else similar, "r+") as stock:
        stock["other"][25_000] = 3
    if how != "changed in place":
        (os.rename if how == "moved over" else shutil.copy)(similar, path)
    before = bytes_in(live)
    for attempt in (cw.open, lambda path: cw.open(path, "r+"), recover):
        with pytest.raises(errors.CorruptError, match="changed or replaced"):
            attempt(str(path))
    assert bytes_in(live) == before


@pytest.mark.parametrize("kind", ["zarr2", "zarr3"])
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("job", [overwrite, lambda file: file.__delitem__("flat")])
def test_a_record_is_not_applied_to_an_array_changed_since(
    tmp_path, live, fake, monkeypatch, kind, copied, job
):
    path = create(live, kind)
    die_once_recorded(fake, path, job)
    if copied:
        path = copy(path, tmp_path / "copy.zarr")
    zarr.open_array(path / "flat", mode="r+")[3] = 9
    before = bytes_in(path)
    for file_system in ("ext4", "nfs4"):
        monkeypatch.setattr(open_files, "_file_system", lambda path, name=file_system: name)
        with pytest.raises(errors.CorruptError, match="another program has written"):
            cw.open(path)
    assert bytes_in(path) == before


@formats
def test_a_copy_with_its_unfinished_commit_recovers(tmp_path, live, fake, kind):
    path = create(live, kind)
    die_once_recorded(fake, path, lambda file: change(file, 2))
    path = copy(live, tmp_path / "copy") / path.name
    assert number_in(path) == stock_number_in(path) == 2
    assert not leftovers(path)


def break_locks(how):
    """For a forked child, as on another client of a cluster."""

    def missing(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if how == "missing":
        fcntl.flock = fcntl.fcntl = missing
        return
    # They work among this process's own descriptors, and meet nobody else's.
    owners = {}

    def flock(descriptor, kind):
        inode = os.fstat(descriptor).st_ino
        if kind & fcntl.LOCK_EX and owners.setdefault(inode, descriptor) != descriptor:
            raise BlockingIOError
        if kind == fcntl.LOCK_UN and owners.get(inode) == descriptor:
            del owners[inode]

    fcntl.flock = flock


@formats
@pytest.mark.parametrize("how", ["missing", "private"])
def test_a_reader_that_sees_no_lock_leaves_a_live_writer_alone(live, kind, how):
    path = create(live, kind)

    def read(tell):
        break_locks(how)
        tell(number_in(path))

    with cw.open(path, "r+") as file:
        change(file, 2)
        before = bytes_in(live)
        with running(read) as child:
            assert child.wait() == (0, [0])
        assert bytes_in(live) == before
    assert stock_number_in(path) == 2


@formats
def test_on_a_shared_file_system_only_the_command_recovers(live, fake, monkeypatch, kind):
    path = create(live, kind)
    die_once_recorded(fake, path, lambda file: change(file, 2))
    monkeypatch.setattr(open_files, "_file_system", lambda path: "lustre")
    before = bytes_in(live)
    assert number_in(path) == 2
    assert bytes_in(live) == before
    assert recover(str(path))[0].startswith("finished")
    assert stock_number_in(path) == 2


@formats
@pytest.mark.parametrize("mode", ["r+", "w"])
def test_a_writer_that_was_taken_for_dead_acknowledges_nothing(live, kind, mode):
    path, values = create(live, kind), np.random.default_rng(0).random(100_000)

    def meddle(tell):
        break_locks("missing")
        recover(str(path))

    with pytest.raises(cw.Error, match="another program"), cw.open(path, mode) as file:
        file.create_array("first", data=values)
        if mode == "r+":
            del file["flat"]  # Unlike a few values, this does not wait in memory.
        with running(meddle) as child:
            assert child.wait()[0] == 0
        file.create_array("second", data=values)
    assert stock_number_in(path) == 0


@formats
def test_a_second_writer_that_no_lock_stopped_keeps_its_commit(live, kind):
    path = create(live, kind)

    def intrude(tell):
        break_locks("missing")
        with cw.open(path, "r+") as file:
            change(file, 4)

    with pytest.raises(cw.Error, match="another program"), cw.open(path, "r+") as file:
        change(file, 2)
        with running(intrude) as child:
            assert child.wait()[0] == 0
    assert stock_number_in(path) == 4


@pytest.mark.parametrize("kind", ["zarr2", "zarr3"])
@pytest.mark.parametrize("late", [False, True], ids=["before", "between deletion and commit"])
@pytest.mark.parametrize("stray", ["g/notes.txt", "g/raw/1", "g/a/README"])
def test_deleting_a_group_wipes_no_file_that_is_not_zarr(live, kind, late, stray):
    path = create(live, kind)
    with cw.open(path, "r+") as file:
        file.create_group("g").create_array("a", data=np.arange(6), chunks=(2,))
    (path / stray).parent.mkdir(exist_ok=True)
    with pytest.raises(cw.Error, match=f"{stray}.*no part of Zarr"), cw.open(path, "r+") as file:
        if not late:
            (path / stray).write_text("mine")
        del file["g"]
        (path / stray).write_text("mine")
    with cw.open(path, "r+") as file:
        file["g/a"].resize((1,))
    assert (path / stray).read_text() == "mine"
    (path / stray).unlink()
    with cw.open(path, "r+") as file:
        file["g"].create_array("uncommitted", data=np.arange(6))
        del file["g"]
    assert not (path / "g").exists()


def test_a_handler_set_from_c_runs_during_a_write_and_after_it(live):
    def write(tell):
        heard, real = [], disk.write
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("Python's"))
        with open(live / "dump", "w") as dump:
            faulthandler.register(signal.SIGUSR1, file=dump, all_threads=False)
            disk.write = lambda *arguments: (signal.raise_signal(signal.SIGUSR1), real(*arguments))
            create(live, "hdf5")
            during = (live / "dump").stat().st_size
            signal.raise_signal(signal.SIGUSR1)
        assert 0 < during < (live / "dump").stat().st_size
        assert not heard

    with running(write) as child:
        assert child.wait()[0] == 0
