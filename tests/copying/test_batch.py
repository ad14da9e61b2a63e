"""`rechunk --into`: each source to a copy of its own."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from support.command import COMMAND, run
from support.dying_copy import copy_or_die

import chunkwright as cw
from chunkwright.copying import rechunk
from chunkwright.copying.batch import run as batch
from chunkwright.copying.batch.mirror import mirrored
from chunkwright.errors import ChunkwrightWarning, FormatError, MissingFileError, OptionError
from chunkwright.views.options import SourceOptions

NAMES = ["1990/jan é.nc", "1990/feb.nc", "1991/deep/jan.nc", "top.nc"]


def write(path, first, steps=12, side=5):
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w") as file:
        for name, length in {"time": steps, "y": side, "x": side}.items():
            file.createDimension(name, length)
        t2m = file.createVariable("t2m", "f4", ("time", "y", "x"), chunksizes=(1, side, side))
        t2m[:] = values(first, steps, side)


def values(first, steps=12, side=5):
    return first + np.arange(steps * side * side, dtype="f4").reshape(steps, side, side)


def stored(path):
    with netCDF4.Dataset(path) as file:
        return file["t2m"][:], file["t2m"].filters()["complevel"]


def files(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def states(folder):
    return {name: (folder / name).stat().st_ctime_ns for name in files(folder) if name[0] != "."}


def assert_copied(folder, level, names=NAMES):
    for name in names:
        found, found_level = stored(folder / name)
        np.testing.assert_array_equal(found, values(NAMES.index(name)))
        assert found_level == level


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(NAMES):
        write(tmp_path / "tree" / name, number)
    return Path("tree")


@pytest.fixture
def here(monkeypatch):
    """Copy in this process, as a batch does where memory is short. It spares starting workers."""
    monkeypatch.setattr(batch, "_WORKER_NBYTES", 2**62)


@pytest.fixture
def interrupt(here, monkeypatch):
    """Have the next batch end by Ctrl-C, just after so many copies have appeared."""

    def after(count):
        def copy(*arguments, **keywords):
            nonlocal count
            report, count = real(*arguments, **keywords), count - 1
            if not count:
                raise KeyboardInterrupt
            return report

        monkeypatch.setattr(rechunk, "copy_one", copy)
        return pytest.raises(KeyboardInterrupt)

    real = rechunk.copy_one
    return after


def test_the_command_mirrors_a_tree_and_goes_on_past_bad_files(tree):
    (tree / "1990/page.nc").write_text("<html>Please log in</html>")
    (tree / "bad").mkdir()
    (tree / "bad/cut.nc").write_bytes((tree / "top.nc").read_bytes()[:3000])
    words = ["tree/**/*.nc", "--into", "out/new/", "--compression", "gzip:5", "--threads", 2]
    result = run("rechunk", *words, "--verify", expect=1)
    assert_copied(Path("out/new"), 5)
    assert files(Path("out/new")) == sorted(NAMES) and not Path("out/new/bad").exists()
    assert "Wrote 4 of 6 files" in result.stdout
    assert result.stdout.endswith("2 failed:\n  tree/1990/page.nc\n  tree/bad/cut.nc\n")
    assert "HTML page" in result.stderr and "error: tree/bad/cut.nc: " in result.stderr

    write(tree / "1990/page.nc", 0)
    shutil.rmtree(tree / "bad")
    report = json.loads(run("rechunk", *words, "--resume", "--json").stdout)
    assert (report["written"], report["skipped"], report["failed"]) == (1, 4, 0)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tree", NAMES),
        ("./tree/", NAMES),
        ("tree/**/*", NAMES),
        ("tree/*/deep/*.nc", ["1991/deep/jan.nc"]),
        ("t*/top.nc", ["tree/top.nc"]),
        ("tree/1990/feb.nc", ["feb.nc"]),
        (["tree/1990/feb.nc", Path("tree/1991/deep/jan.nc")], ["1990/feb.nc", "1991/deep/jan.nc"]),
        (["tree/1990/f*.nc", "tree/1990/../1990/feb.nc"], ["feb.nc"]),
    ],
)
def test_copies_lie_as_their_sources_do_below_the_root(tree, here, source, expected):
    report = cw.rechunk(source, into="out", dry_run=True)
    assert sorted(each.target for each in report.files) == sorted(f"out/{n}" for n in expected)
    assert {each.status for each in report.files} == {"planned"} and not os.path.exists("out")


def test_urls_are_mirrored_under_their_plain_names_and_never_outside():
    def targets(*names):
        urls = [f"http://127.0.0.1:1/data/{name}" for name in names]
        return [pair.target for pair in mirrored(urls, "out", None, options, overwrite=False)]

    options = SourceOptions()
    assert targets("a/jan%201.nc", "b/feb.nc?token=1") == ["out/a/jan 1.nc", "out/b/feb.nc"]
    with pytest.raises(OptionError, match="would not lie in the folder"):
        targets("a.nc", "../b.nc")


def test_a_folder_gives_its_stores_whole_and_leaves_out_other_files(tree, here):
    (tree / "notes.txt").write_text("Downloaded in May.")
    (tree / "._top.nc").write_bytes(b"\0\5\x16\7")
    cw.rechunk(tree / "top.nc", tree / "cube.zarr")
    (tree / "cube.zarr").rename(tree / "cube")
    assert len(cw.rechunk(tree, into="out").written) == 5
    np.testing.assert_array_equal(zarr.open_array("out/cube.zarr/t2m")[:], values(3))
    (tree / "notes.txt").unlink()
    assert len(cw.rechunk("tree/**/*", into="out2", dry_run=True).files) == 5


def test_a_suffix_chooses_the_format(tree, here):
    assert cw.rechunk("tree/1990/*.nc", into="out", suffix="zarr", zarr_format=2, chunks=(12, 1, 5))
    array = zarr.open_array("out/feb.zarr/t2m")
    assert (array.metadata.zarr_format, array.chunks) == (2, (12, 1, 5))
    np.testing.assert_array_equal(array[:], values(1))


def test_copies_within_the_tree_are_not_copied_again(tree, here):
    for _ in range(2):
        cw.rechunk("tree/**/*.nc", into="tree/small", compression="gzip:2", resume=True)
    assert files(tree / "small") == sorted(NAMES)


def test_a_folder_of_sources_is_not_taken_for_one_of_copies(tree, here):
    write(tree / "1990/top.nc", 50)
    before = states(tree)
    with pytest.raises(OptionError, match=r"'tree/1990/top\.nc' may be an original too"):
        cw.rechunk(tree, into="tree/1990", overwrite=True)
    assert states(tree) == before
    with pytest.warns(ChunkwrightWarning, match="No file in that folder is copied"):
        cw.rechunk(tree, into="tree/1991")


def test_work_in_place_is_done_once_however_often_it_is_resumed(tree, interrupt):
    options = {"into": tree, "overwrite": True, "isel": {"time": slice(0, None, 2)}}
    (tree / "alias.nc").symlink_to("top.nc")
    with interrupt(2):
        cw.rechunk(tree, **options)
    report = cw.rechunk(tree, resume=True, **options)
    assert (len(report.skipped), len(report.written)) == (2, 2)
    shutil.move(tree, "moved")
    assert len(cw.rechunk("moved", resume=True, **options | {"into": "moved"}).skipped) == 4
    for number, name in enumerate(NAMES):
        np.testing.assert_array_equal(stored(Path("moved", name))[0], values(number)[::2])
    assert Path("moved/alias.nc").is_symlink()


def test_a_resumed_replacement_takes_no_old_copy_for_a_new_one(tree, interrupt):
    cw.rechunk(tree, into="out", compression="gzip:1")
    with interrupt(1):
        cw.rechunk(tree, into="out", compression="gzip:5", overwrite=True)
    report = cw.rechunk(tree, into="out", compression="gzip:5", overwrite=True, resume=True)
    assert (len(report.skipped), len(report.written)) == (1, 3)
    assert_copied(Path("out"), 5)
    assert files(Path("out")) == sorted(NAMES)


def test_resuming_with_other_options_is_not_taken_for_done(tree, interrupt):
    with interrupt(2):
        cw.rechunk(tree, into="out", compression="gzip:1")
    with pytest.warns(ChunkwrightWarning, match="2 of 4 files failed.* made with other options"):
        assert not cw.rechunk(tree, into="out", compression="gzip:5", resume=True)
    report = cw.rechunk(tree, into="out", compression="gzip:5", resume=True, overwrite=True)
    assert len(report.written) == 2
    assert_copied(Path("out"), 5)


def test_a_copy_is_replaced_only_when_asked_and_resumed_only_while_current(tree, here):
    cw.rechunk(tree, into="out")
    before = states(Path("out"))
    with pytest.warns(ChunkwrightWarning, match="4 of 4 files failed.* exists. To skip what"):
        cw.rechunk(tree, into="out")
    time.sleep(0.02)
    write(tree / "top.nc", 100)
    with pytest.warns(ChunkwrightWarning, match="1 of 4 files failed.* older than its source"):
        cw.rechunk(tree, into="out", resume=True)
    assert states(Path("out")) == before
    (written,) = cw.rechunk(tree, into="out", resume=True, overwrite=True).written
    np.testing.assert_array_equal(stored(written.target)[0], values(100))


def test_without_a_record_other_options_and_unfinished_files_are_still_told(tree, here):
    cw.rechunk(tree, into="out", compression="gzip:1")
    again = {"into": "out", "compression": "gzip:5", "resume": True}
    with pytest.warns(ChunkwrightWarning, match="4 of 4 files failed.* not the copy that these"):
        cw.rechunk(tree, **again)
    assert len(cw.rechunk(tree, overwrite=True, **again).written) == 4
    time.sleep(0.02)
    os.truncate("out/top.nc", 3000)
    (written,) = cw.rechunk(tree, overwrite=True, **again).written
    assert written.target == "out/top.nc"
    assert_copied(Path("out"), 5)


def test_a_selection_is_made_in_each_file_and_fails_only_where_it_is_empty(tree, here):
    for number, name in enumerate(NAMES):
        with netCDF4.Dataset(tree / name, "a") as file:
            file.createVariable("x", "f8", ("x",))[:] = np.arange(5) + 100 * (number == 3)
            file.createVariable("other", "i2", ("y",))
    with pytest.warns(ChunkwrightWarning, match=r"1 of 4 files failed.*top\.nc.*100"):
        cw.rechunk(tree, into="out", variables=["t2m"], sel={"x": slice(1, 2)})
    assert files(Path("out")) == sorted(NAMES[:3])
    with netCDF4.Dataset(Path("out", NAMES[2])) as file:
        assert set(file.variables) == {"t2m", "x"}
        np.testing.assert_array_equal(file["t2m"][:], values(2)[..., 1:3])


def test_a_record_may_be_cut_short_but_not_newer(tree, interrupt):
    with interrupt(2):
        cw.rechunk(tree, into="out")
    record = Path("out/.chunkwright-batch")
    text = record.read_text()
    record.write_text(text.replace('"version": 1', '"version": 2'))
    with pytest.raises(FormatError, match="Upgrade"):
        cw.rechunk(tree, into="out", resume=True)
    record.write_text(text[:-9])
    assert len(cw.rechunk(tree, into="out", resume=True).skipped) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"into": "tree"}, "To work in place, add overwrite"),
        ({"into": "tree/top.nc"}, "it is a file"),
        ({"into": "out", "concat": "time"}, "each source by itself"),
        ({"into": "out", "target": "a.nc"}, "either a target, or into"),
        ({"target": "a.nc", "suffix": ".nc"}, "either a target, or into"),
        ({"into": "out", "compression": "gzap"}, "gzap"),
        ({"into": "out", "size": "large"}, "large"),
        ({"into": "out", "suffix": ".tif"}, "TIFF"),
    ],
)
def test_misuse_is_refused_before_any_file_is_copied(tree, options, message):
    before = states(Path())
    with pytest.raises(OptionError, match=message):
        cw.rechunk("tree/**/*.nc", **options)
    assert states(Path()) == before and not os.path.exists("out")


def test_no_copy_replaces_another_source_or_copy(tree):
    shutil.copy(tree / "top.nc", tree / "top.h5")
    with pytest.raises(OptionError, match=r"would both be copied to 'out/top.zarr'"):
        cw.rechunk(tree, into="out", suffix=".zarr")
    write(tree / "tree/top.nc", 7)
    with pytest.raises(OptionError, match=r"would replace 'tree/top.nc', which is a source too"):
        cw.rechunk("tree/**/*.nc", into=".", overwrite=True)
    os.mkdir("empty")
    with pytest.raises(MissingFileError, match="found no HDF5, netCDF or Zarr file"):
        cw.rechunk("empty", into="out")


def test_a_file_that_kills_its_worker_stops_no_other(tree, monkeypatch):
    write(tree / "fatal.nc", 0, steps=100)
    monkeypatch.setattr(rechunk, "copy_one", copy_or_die)
    with pytest.warns(ChunkwrightWarning, match="fatal.nc: .* ended by signal 9"):
        report = cw.rechunk(tree, into="out", compression="gzip:3", threads=2)
    assert report.processes == 2 and len(report.written) == 4
    assert_copied(Path("out"), 3)
    assert files(Path("out")) == sorted(NAMES)


def test_warnings_name_their_file(tmp_path, here):
    with h5py.File(tmp_path / "scalar.h5", "w") as file:
        file["a"] = 1
    with pytest.warns(ChunkwrightWarning, match="scalar.h5: no chunks change"):
        assert cw.rechunk(tmp_path / "scalar.h5", into=tmp_path / "out", reads=[{0: -1}])


@pytest.mark.parametrize("name", ["a.tif", "a.GRIB2", "a.csv", "a.npy", "a.nc.gz", "a.nc3", "a.h4"])
def test_a_suffix_of_another_format_is_refused(tree, name):
    with pytest.raises(OptionError, match=r"which Chunkwright does not write.* 'a\.nc'"):
        cw.rechunk(tree / "top.nc", name)
    assert not os.path.exists(name)


def test_a_suffix_that_the_source_has_too_or_that_names_nothing_is_taken(tree):
    shutil.copy(tree / "top.nc", "weights.pt")
    for source, target in ("weights.pt", "copy.pt"), (tree / "top.nc", "run.001"):
        cw.rechunk(source, target)
        np.testing.assert_array_equal(stored(target)[0], values(3))


def workers_of(pid):
    """As Linux lists them. A child that is yet to start its program counts its parent's memory."""
    with suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            if "serve()" in Path(f"/proc/{child}/cmdline").read_text():
                yield int(child)


def resident_nbytes(pid):
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [130, 200, 300])
def test_all_processes_together_keep_within_the_memory(tmp_path, megabytes):
    for number in range(3):
        write(tmp_path / f"tree/{number}.nc", number, steps=400, side=250)
    words = [tmp_path / "tree", "--into", tmp_path / "out", "--chunks", "400x10x10"]
    words += ["--memory", f"{megabytes}MB", "--threads", "2"]
    peak, seen = 0, set()
    with subprocess.Popen([*COMMAND, "rechunk", *words], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            family = [command.pid, *workers_of(command.pid)]
            peak = max(peak, sum(map(resident_nbytes, family)))
            seen.update(family)
            time.sleep(0.01)
    assert command.returncode == 0 and 0.5e6 * megabytes < peak <= 1e6 * megabytes
    assert len(seen) == {130: 1, 200: 2, 300: 3}[megabytes]
    np.testing.assert_array_equal(stored(tmp_path / "out/2.nc")[0], values(2, 400, 250))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_batch_leaves_no_worker_and_can_be_resumed(tmp_path, number):
    write(tmp_path / "tree/0.nc", 0, steps=300)
    for copy in range(1, 24):
        shutil.copy(tmp_path / "tree/0.nc", tmp_path / f"tree/{copy}.nc")
    out = tmp_path / "out"
    words = ["rechunk", tmp_path / "tree", "--into", out, "--compression", "gzip", "--threads", "2"]
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen([*COMMAND, *words], **options) as command:
        while len(list(out.glob("[0-9]*.nc"))) < 3:
            assert command.poll() is None
            time.sleep(0.002)
        # A terminal sends Ctrl-C to the workers too.
        (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
        # The workers hold this pipe too, so it ends only with the last of them.
        told = command.communicate(timeout=20)[1]
    assert "Traceback" not in told and ("of 24 files are done" in told or number == signal.SIGKILL)
    assert command.returncode == (-number if number == signal.SIGKILL else 130)
    done = states(out)
    assert files(out) == sorted([".chunkwright-batch", *done]) and len(done) < 24
    assert f"Skipped {len(done)}," in run(*words, "--resume").stdout
    assert files(out) == files(tmp_path / "tree") and done.items() <= states(out).items()
