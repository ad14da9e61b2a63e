"""A log's own File, several logs in one file, and frames that come compressed."""

import errno
import pickle
import threading
import zlib
from contextlib import suppress

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.commits import running
from support.crashes import Disk
from support.logs import followed, stock

import chunkwright as cw
from chunkwright import errors


def test_changes_to_the_file_share_the_commits_of_the_log(path):
    with cw.open(path, "w") as file:
        file.create_array("entry/data/axis", [1, 2]).attrs["units"] = "mm"
        file["entry/data"].attrs["NX_class"] = "NXdata"
    with cw.Log(path, group="entry/data", commit_seconds=None) as log:
        log.append({"x": 1})
        log.file["entry/data/x"].attrs["units"] = "eV"
        log.file["entry/title"] = [7]
        assert cw.read_log(path).frames == 0
        assert "entry/title" not in cw.open(path)
        with log.file:
            pass
        assert cw.open(path)["entry/title"][0] == 7
        assert pickle.loads(pickle.dumps(log.file))["entry/data/x"][:] == [1]
        log.extend({"x": [2.5, 3]})
        log.commit()
        assert log.file["entry/data/x"][:].tolist() == [1, 2.5, 3]
        log.file["entry/copy"] = log.file["entry/data/x"]
        log.file.attrs["last"] = 1
    assert log.file.closed
    found = cw.read_log(path)
    assert (dict(found["x"].attrs), dict(found.attrs)) == ({"units": "eV"}, {"NX_class": "NXdata"})
    assert stock(path, "entry")[1]["copy"].tolist() == [1, 2.5, 3]
    assert cw.open(path).attrs["last"] == 1


def test_the_file_cannot_harm_the_log(path):
    with cw.Log(path, durable=False, commit_frames=1) as log:
        log.append({"a": {"x": 1}})
        file, column = log.file, log.file["log/a/x"]
        for harm in (
            lambda: column.resize(5),
            lambda: column.append([1]),
            lambda: column.__setitem__(0, 9),
            lambda: file.__delitem__("log/a"),
            lambda: file.move("log", "other"),
            lambda: file["log"].attrs.update(frames=0),
            lambda: column.attrs.pop("chunkwright-column"),
            file.rollback,
        ):
            with pytest.raises(errors.UnsupportedError):
                harm()
            log.append({"a": {"x": 1}})
    assert followed(path) == [{"a/x": 1}] * 9


def test_a_half_made_change_costs_no_frame(path, monkeypatch):
    with cw.Log(path, durable=False, commit_seconds=None) as log:
        log.append({"n": 0})
        array = log.file.create_array("x", [1, 2])
        log.commit()
        log.append({"n": 1})
        log.file.attrs["undone"] = 1
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("chunkwright.arrays.open_arrays.OpenArrays.resize", lambda *_: 1 / 0)
            array.resize(3)
        with pytest.warns(errors.ChunkwrightWarning, match="No frame is lost"):
            log.commit()
        log.append({"n": 2})
    assert (stock(path)[1]["n"].tolist(), dict(cw.open(path).attrs)) == ([0, 1, 2], {})


def test_widening_keeps_links_and_scales(tmp_path):
    with cw.Log(path := tmp_path / "a.h5") as log:
        file = log.file
        file.create_group("early")
        file.link("early/log", "log")
        file.create_group("log/a")
        log.append({"theta": 0, "counts": 0})
        for name in ("early/theta", "log/a/theta"):
            file.link(name, "log/theta")
        file.link("misplaced", "/log/theta", soft=True)
        file.move("misplaced", "soft")
        with pytest.raises(errors.UnsupportedError):
            del file["early/log/theta"]
        file["log/counts"].attach_scale(0, "/log/theta")
        log.append({"theta": 0.5, "counts": 1.5})
    with cw.Log(path) as log:
        log.append({"theta": 1, "counts": 2})
    assert sorted(cw.read_log(path, group="log")) == ["counts", "theta"]
    with h5py.File(path) as file:
        for name in ("early/theta", "log/a/theta", "soft", "early/log/theta"):
            assert file[name] == file["log/theta"] == file["log/counts"].dims[0][0]
        assert file["soft"][:].tolist() == [0, 0.5, 1]


def test_logs_in_one_file_commit_together_and_close_apart(path):
    fast, slow = (cw.Log(path, group=name, commit_seconds=None) for name in ("fast", "slow"))
    fast.append({"a": 1})
    slow.append({"b": 1})
    slow.commit()
    assert (fast.committed, followed(path, group="fast")) == (1, [{"a": 1}])
    fast.append({"a": 2})
    for options, error in (
        ({"group": "fast"}, errors.BusyError),
        ({"group": "new", "mode": "x"}, errors.ExistsError),
        ({"group": "fast/inner"}, errors.ExistsError),
        ({"group": "/"}, errors.ExistsError),
    ):
        with pytest.raises(error):
            cw.Log(path, **options)
    slow.close()
    with cw.Log(path, "w", group="slow") as again:
        again.append({"c": 1})
    fast.append({"a": 3})
    fast.close()
    assert stock(path, "fast")[1]["a"].tolist() == [1, 2, 3]
    assert followed(path, group="slow") == [{"c": 1}]


def test_threads_each_keep_a_log_in_one_file(tmp_path):
    def work(group):
        for start in range(0, 300, 100):
            with cw.Log(tmp_path / "a.h5", group=group, commit_seconds=0.01, durable=False) as log:
                log.extend({"n": n} for n in range(start, start + 100))
                log.file[f"{group}{start}"] = [start]

    threads = [threading.Thread(target=work, args=[group]) for group in "abc"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for group in "abc":
        assert stock(tmp_path / "a.h5", group)[1]["n"].tolist() == list(range(300))


def test_a_failure_stops_every_log_in_the_file(path):
    def full(operation):
        raise OSError(errno.ENOSPC, "No space")

    with Disk() as disk:
        logs = [cw.Log(path, group=name, commit_seconds=None) for name in "ab"]
        for log in logs:
            log.append({"n": 0})
        with disk.failing(0, full), pytest.raises(OSError, match=r"'/a'.*'/b'"):
            logs[0].commit()
    assert [log.closed for log in logs] == [True, True]
    cw.Log(path, group="b").close()


def test_a_forked_child_reads_the_file_and_cannot_write_it(path):
    def child(tell):
        with pytest.raises(errors.ReadOnlyError):
            log.file.attrs["child"] = 1
        tell(int(log.file["log/n"][0]))

    with cw.Log(path, commit_frames=1) as log:
        log.append({"n": 5})
        with running(child) as process:
            assert process.hear() == 5
        log.append({"n": 6})
    assert followed(path) == [{"n": 5}, {"n": 6}]


IMAGE = np.arange(64 * 48, dtype="u2").reshape(64, 48)


def test_a_detectors_bitshuffled_frames_go_in_as_they_are(tmp_path):
    with h5py.File(tmp_path / "eiger.h5", "w") as file:
        made = file.create_dataset("x", data=IMAGE, chunks=IMAGE.shape, **hdf5plugin.Bitshuffle())
        data = made.id.read_direct_chunk((0, 0))[1]
    good = cw.CompressedFrame(data, IMAGE.shape, "u2")
    with cw.Log(path := tmp_path / "a.h5") as log:
        for value in (good, IMAGE + 1, None, good):
            for bad in (
                cw.CompressedFrame(data[:-9], IMAGE.shape, "u2"),
                cw.CompressedFrame(data, (64, 50), "u2"),
                cw.CompressedFrame(data, IMAGE.shape, "u2", "zstd"),
            ):
                with pytest.raises(errors.DataError, match="'image'"):
                    log.append({"n": -1, "image": bad})
            log.append({"n": len(log), "image": value})
    with h5py.File(path) as file:
        image = file["log/image"]
        assert [image.id.read_direct_chunk((n, 0, 0)) for n in (0, 3)] == [(0, data)] * 2
        assert np.array_equal(image[[0, 1, 3]], [IMAGE, IMAGE + 1, IMAGE])
        assert file["log/n"][:].tolist() == [0, 1, 2, 3]
        assert file["log/_none/image"][:].tolist() == [False, False, True, False]


def test_unshuffled_bytes_never_go_into_a_shuffled_column(tmp_path):
    frame = cw.CompressedFrame(zlib.compress(IMAGE), IMAGE.shape, "u2", "gzip")
    with cw.Log(path := tmp_path / "a.h5", compression="gzip") as log:
        log.append({"own": frame, "shuffled": IMAGE})
        with pytest.raises(errors.DataError, match="'shuffled'"):
            log.append({"own": frame, "shuffled": frame})
    assert np.array_equal(stock(path)[1]["own"], [IMAGE])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_compressed_frames_in_zarr(tmp_path, zarr_format):
    import numcodecs

    frame = cw.CompressedFrame(numcodecs.Zstd().encode(IMAGE), IMAGE.shape, "u2", "zstd")
    with cw.Log(path := tmp_path / "a.zarr", zarr_format=zarr_format) as log:
        log.extend([{"image": frame}, {"image": IMAGE}, {"image": frame}])
    assert np.array_equal(stock(path)[1]["image"], [IMAGE] * 3)


def test_a_log_does_not_join_a_store_that_has_lost_its_name(tmp_path):
    name, moved = tmp_path / "run.zarr", tmp_path / "old.zarr"
    first = cw.Log(name, commit_seconds=None)
    first.append({"x": 1.0})
    first.commit()
    name.rename(moved)
    with cw.Log(name) as second:
        second.append({"x": 2.0})
    with suppress(cw.Error):
        first.close()
    for path, values in (name, [2.0]), (moved, [1.0]):
        with cw.read_log(path) as log:
            assert log["x"][:].tolist() == values


def test_a_log_does_not_join_a_file_that_has_lost_its_name(tmp_path):
    first = cw.Log(tmp_path / "run.h5", commit_seconds=None)
    first.append({"x": 1.0})
    first.commit()
    (tmp_path / "run.h5").rename(tmp_path / "old.h5")
    with pytest.raises(cw.errors.BusyError, match="another writer"):
        cw.Log(tmp_path / "run.h5", group="other")
    with suppress(cw.Error):
        first.close()
    with h5py.File(tmp_path / "old.h5") as file:
        assert list(file) == ["log"] and file["log/x"][:].tolist() == [1.0]
