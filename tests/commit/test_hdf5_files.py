"""Opening HDF5 files of every kind, and what stock HDF5 makes of our commits."""

import errno
import os
import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
from support.crashes import Disk

import chunkwright as cw
from chunkwright import errors
from chunkwright.formats.hdf5.file import superblock
from chunkwright.formats.hdf5.file.opening import create_file, open_file
from chunkwright.system import disk

KINDS = {
    "earliest": {},
    "1.8": {"libver": "v108"},
    "1.10": {"libver": "v110"},
    "user block": {"userblock_size": 1024},
    "1.10 with user block": {"libver": "v110", "userblock_size": 512},
    "paged": {"fs_strategy": "page", "fs_persist": True, "fs_page_size": 1024},
    "persistent free space": {"fs_strategy": "fsm", "fs_persist": True},
}


def noise(seed, count=600):
    return np.random.default_rng(seed).integers(0, 4 ** (1 + seed % 5), count)


def make(path, seed=0, **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("a", data=noise(seed), chunks=100, maxshape=(None,), compression="gzip")
    return str(path)


def values(path, **options):
    with h5py.File(path, **options) as file:
        return file["a"][:].tolist()


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_commits_and_rollbacks_leave_a_file_that_stands_alone(tmp_path, options):
    path = make(tmp_path / "a.h5", **options)
    block = b"kept" * (options.get("userblock_size", 0) // 4)
    with open_file(path, "r+") as file:
        file.write_user_block(block)
        for seed in range(1, 6):
            file.h5["a"][:] = noise(seed)
            file.h5[f"new{seed}"] = noise(seed, 3000)
            file.h5.pop(f"new{seed - 2}", None)
            file.commit()
            before = (tmp_path / "a.h5").read_bytes()
            assert values(path) == noise(seed).tolist()
            file.h5["a"][:] = 0
            file.h5["dropped"] = np.arange(5000)
            file.h5.flush()
            assert values(path) == noise(seed).tolist()
            file.rollback()
            assert (tmp_path / "a.h5").read_bytes() == before
        file.h5.attrs["last"] = "é"
    assert os.listdir(tmp_path) == ["a.h5"]
    assert (tmp_path / "a.h5").read_bytes().startswith(block)
    with h5py.File(path, "r+") as stock:
        stock["more"] = np.arange(9000)
        assert set(stock) == {"a", "new4", "new5", "more"}
        assert stock["new4"][:].tolist() == noise(4, 3000).tolist()
        assert (stock["a"][:].tolist(), stock.attrs["last"]) == (noise(5).tolist(), "é")


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
@pytest.mark.parametrize("appending", [False, True])
def test_h5dump_and_netcdf_read_a_file_between_commits_and_after(tmp_path, appending):
    path = str(tmp_path / "a.h5")

    def check(expected):
        dump = subprocess.run(["h5dump", path], capture_output=True, text=True, check=True)
        assert ", ".join(map(str, expected)) in dump.stdout
        with netCDF4.Dataset(path) as stock:
            assert stock["a"][:].tolist() == expected

    with create_file(path, overwrite=False, appending=appending) as file:
        file.h5.create_dataset("a", data=[1, 2, 3], maxshape=(None,), compression="gzip")
        file.commit()
        file.h5["a"][1] = 7
        file.h5.flush()
        check([1, 2, 3])
    check([1, 7, 3])


def test_a_commit_of_nothing_writes_nothing(tmp_path):
    path = make(tmp_path / "a.h5")
    before = os.stat(path).st_mtime_ns
    with open_file(path, "r+") as file:
        file.commit()
    assert os.stat(path).st_mtime_ns == before


def test_a_new_file_appears_at_its_first_commit(tmp_path):
    path = make(tmp_path / "a.h5")
    with create_file(path, overwrite=True) as file:
        file.h5["dropped"] = 1
        file.rollback()
        file.h5["a"] = [1]
        assert values(path) == noise(0).tolist()
        file.commit()
        file.h5["a"][0] = 2
        file.rollback()
        assert list(file.h5) == ["a"]
    assert values(path) == [1]


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (None, errors.MissingFileError, "No such file"),
        (lambda raw: b"", errors.FormatError, "empty"),
        (lambda raw: b"<html>" * 999, errors.FormatError, "is an HTML page"),
        (lambda raw: raw[:12], errors.CorruptError, "truncated.*12 bytes"),
        (lambda raw: raw[:1500], errors.CorruptError, "truncated: it has 1,500 bytes of"),
        (lambda raw: raw[:48] + bytes(len(raw)), errors.CorruptError, "damaged"),
    ],
)
def test_a_bad_file_gets_our_error_and_is_left_alone(tmp_path, mode, spoil, kind, words):
    make(tmp_path / "good", libver="v108")
    (folder := tmp_path / "bad").mkdir()
    raw = spoil and spoil((tmp_path / "good").read_bytes())
    if spoil:
        (folder / "a.h5").write_bytes(raw)
    with pytest.raises(kind, match=words):
        open_file(str(folder / "a.h5"), mode)
    assert [each.read_bytes() for each in folder.iterdir()] == ([raw] if spoil else [])


def test_a_refused_writer_cuts_nothing_off_a_file_that_is_still_growing(tmp_path, monkeypatch):
    path = tmp_path / "a.h5"
    make(path)
    whole, read_from = path.read_bytes(), superblock.read_from
    path.write_bytes(whole[:1000])

    def as_the_download_ends(*arguments):
        path.write_bytes(whole)
        return read_from(*arguments)

    monkeypatch.setattr(superblock, "read_from", as_the_download_ends)
    with pytest.raises(errors.CorruptError):
        open_file(str(path), "r+")
    assert path.read_bytes() == whole


def test_writers_keep_each_other_out_and_let_readers_in(tmp_path):
    path = make(tmp_path / "a.h5")
    os.link(path, tmp_path / "hard")
    os.symlink(path, tmp_path / "soft")
    with open_file(path, "r+"):
        for name in ("a.h5", "hard", "soft"):
            with pytest.raises(errors.BusyError, match="another writer"):
                open_file(str(tmp_path / name), "r+")
        with pytest.raises(errors.BusyError):
            create_file(path, overwrite=True)
        with pytest.raises(BlockingIOError):
            h5py.File(path, "r+")
        assert values(path) == noise(0).tolist()
    with h5py.File(path, "r+"):
        for mode in ("r", "r+"):
            with pytest.raises(errors.BusyError, match="locked"):
                open_file(path, mode)
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "hard", "soft"]


def test_no_reader_gets_the_old_cache_of_another_handle_in_the_process(tmp_path):
    path = make(tmp_path / "a.h5")
    with h5py.File(path) as stock, open_file(path, "r+", durable=False) as writer:
        stock["a"][:]
        readers = []
        for seed in range(1, 5):
            writer.h5["a"][:] = noise(seed)
            writer.commit()
            assert all(reader.stale() for reader in readers)
            readers.append(open_file(path))
            assert readers[-1].h5["a"][:].tolist() == noise(seed).tolist()
        for reader in readers:
            reader.refresh()
            assert reader.h5["a"][:].tolist() == noise(4).tolist()
            assert not reader.stale()
            reader.close()


def test_no_reader_gets_the_old_cache_that_a_virtual_dataset_holds(tmp_path):
    path = make(tmp_path / "a.h5")
    with h5py.File(tmp_path / "top.h5", "w") as top:
        layout = h5py.VirtualLayout((600,), "i8")
        layout[:] = h5py.VirtualSource("a.h5", "/a", (600,))
        top.create_virtual_dataset("virtual", layout)
    with open_file(str(tmp_path / "top.h5")) as top:
        virtual = top.h5["virtual"]
        assert virtual[:].tolist() == noise(0).tolist()
        with open_file(path, "r+") as writer:
            writer.h5["a"][:] = noise(3)
        with open_file(path) as reader:
            assert reader.h5["a"][:].tolist() == noise(3).tolist()


def test_a_reader_notices_a_writer_that_came_and_went(tmp_path):
    path = make(tmp_path / "a.h5")
    with open_file(path) as reader:
        for seed in range(1, 30):
            with open_file(path, "r+", durable=False) as writer:
                writer.h5["a"][:] = noise(seed)
            assert reader.stale()
            reader.refresh()
            assert reader.h5["a"][:].tolist() == noise(seed).tolist()


def test_a_reader_stays_with_its_file_when_another_takes_the_name(tmp_path):
    path = make(tmp_path / "a.h5")
    with open_file(path) as reader, create_file(path, overwrite=True) as writer:
        writer.h5["a"] = [1]
        writer.commit()
        reader.refresh()
        assert reader.h5["a"][:].tolist() == noise(0).tolist()


def test_a_writable_handle_never_takes_its_own_file_for_another(tmp_path):
    make(tmp_path / "other.h5", seed=1)
    path = make(tmp_path / "a.h5")
    with open_file(path, "r+") as file:
        file.h5["link"] = h5py.ExternalLink("other.h5", "/a")
        layout = h5py.VirtualLayout((600,), "i8")
        layout[:] = h5py.VirtualSource("other.h5", "/a", (600,))
        file.h5.create_virtual_dataset("virtual", layout)
        file.commit()
        for name in ("link", "virtual"):
            with pytest.raises(errors.UnsupportedError, match="another file"), file.guard():
                file.h5[name][:]
            assert file.native_reader()[name][:].tolist() == noise(1).tolist()
    assert values(path) == noise(0).tolist()


@pytest.mark.parametrize("libver", ["v108", "v110"])
def test_stock_readers_refuse_a_half_applied_commit(tmp_path, libver):
    (folder := tmp_path / "live").mkdir()
    path = make(folder / "a.h5", libver=libver)
    with Disk(folder) as fake, open_file(path, "r+") as file:
        file.h5["a"][:] = noise(3)
    found = set()
    for moment in fake.moments:
        try:
            found.add(tuple(values(moment.after_kill(tmp_path / "after") / "a.h5")))
        except OSError as error:
            assert "already open for write" in str(error)
            found.add("refused")
    assert found == {tuple(noise(0)), tuple(noise(3)), "refused"}


@pytest.mark.parametrize("libver", ["earliest", "v110"])
def test_stock_readers_see_right_values_at_every_write_of_an_append(tmp_path, libver):
    (folder := tmp_path / "live").mkdir()
    path, names = str(folder / "log.h5"), {"plain": {}, "packed": {"compression": "gzip"}}
    with h5py.File(path, "w", libver=libver) as log:
        for name, options in names.items():
            chunks = (1,) if options else (3,)
            log.create_dataset(name, (0,), "i4", maxshape=(None,), chunks=chunks, **options)
    with Disk(folder) as fake, open_file(path, "r+", durable=False, appending=True) as file:
        start = 0
        for stop in (1, 2, 7, 63, 66, 130, 250, 320):
            for name in names:
                file.h5[name].resize((stop,))
                file.h5[name][start:] = np.arange(start, stop) + 1
            file.commit()
            fake.mark(start := stop)
    seen = set()
    for moment in fake.moments:
        after = moment.after_kill(tmp_path / "after") / "log.h5"
        raw = after.read_bytes()
        if (key := raw[: _recorded_end(raw)]) not in seen:
            seen.add(key)
            with h5py.File(after, swmr=libver == "v110", libver="latest") as stock:
                for name in names:
                    assert len(column := stock[name][:]) >= (moment.note or 0)
                    assert column.tolist() == list(range(1, len(column) + 1))
    assert len(seen) > 40


def _recorded_end(raw):
    return int.from_bytes(raw[28:36] if raw[8] else raw[40:48], "little")


def test_closing_after_a_rollback_needs_no_free_space(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with cw.open(tmp_path / "f.h5", "w") as file:
        file["a"] = [1]
    with cw.open(tmp_path / "f.h5", "r+") as file:
        file["a"][0] = 2
        file.rollback()
        monkeypatch.setattr(disk, "write", full)
    with h5py.File(tmp_path / "f.h5") as stock:
        assert stock["a"][0] == 1
