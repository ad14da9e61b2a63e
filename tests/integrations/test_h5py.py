"""The stand-in for h5py, with h5py itself as the oracle."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import suppress

import h5py
import hdf5plugin
import numpy as np
import pytest

import chunkwright as cw
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.errors import UnsupportedError
from chunkwright.integrations import h5py as ours

X = np.arange(300 * 200, dtype="f4").reshape(300, 200)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a é.h5"


def stored(path, name="a"):
    with h5py.File(path) as file:
        return file[name][()]


def outcome(call, *arguments):
    try:
        result = call(*arguments)
    except Exception as error:
        return type(error)
    if result is None:
        return None
    return type(result), result.dtype, result.shape, result.tobytes()


def random_key(random, shape):
    def term(n):
        return [
            lambda: int(random.integers(-n - 1, n + 1)),
            lambda: np.int16(random.integers(0, n + 1)),
            lambda: slice(*random.integers(-n - 2, n + 2, 2).tolist()),
            lambda: slice(None, None, int(random.choice([1, 2, 3, -1]))),
            lambda: slice(None),
            lambda: slice(None),
            lambda: sorted({*random.integers(0, n + 1, 3).tolist()}),
            lambda: random.integers(-1, n, 2),
            lambda: random.random(n) < 0.6,
            lambda: ...,
        ][random.integers(10)]()

    return tuple(term(n) for n in shape[: random.integers(len(shape) + 1)])


def random_step(random, dataset):
    shape, key = dataset.shape, random_key(random, dataset.shape)
    dtype = str(random.choice(["i1", "u2", "f4", ">f8", "i8"]))
    wanted = ()
    with suppress(Exception):
        wanted = dataset[key].shape
    wanted = [wanted, wanted, wanted[1:], (1, *wanted), (), (2,)][random.integers(6)]
    values = np.asarray(random.normal(0, 1e5, wanted)).astype("i8").astype(dtype)
    size = (int(random.integers(1, 12)), *shape[1:])

    def read_direct(d):
        out = np.zeros(values.shape, dtype)
        d.read_direct(out, key)
        return out

    return [
        lambda d: d[key],
        lambda d: d[key],
        lambda d: d.astype(dtype)[key],
        lambda d: np.asarray(d, dtype),
        read_direct,
        lambda d: d.__setitem__(key, values),
        lambda d: d.__setitem__(key, values),
        lambda d: d.__setitem__(key, values.tolist()),
        lambda d: d.write_direct(values, None, key),
        lambda d: d.resize(size),
    ][random.integers(10)]


GROWS = {"maxshape": (None, 5, 4)}
LAYOUTS = {
    "contiguous": {"dtype": ">i2"},
    "plain": {"dtype": "f8", "chunks": (2, 2, 3), "fillvalue": 3, **GROWS},
    "gzip": {"dtype": "i2", "chunks": (3, 2, 4), "compression": 4, "shuffle": True, **GROWS},
    "one lzf chunk": {"dtype": "u1", "chunks": (8, 5, 4), "compression": "lzf", **GROWS},
    "one gzip chunk": {"dtype": "f4", "chunks": (8, 5, 4), "compression": "gzip", **GROWS},
    "blosc": {"dtype": "f4", "chunks": (4, 5, 4), **hdf5plugin.Blosc(), **GROWS},
    "scaleoffset": {"dtype": "i4", "chunks": (2, 5, 4), "scaleoffset": 0, **GROWS},
}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_reads_and_writes_give_h5pys_values_and_errors(path, layout, seed):
    random = np.random.default_rng(seed)
    with h5py.File.in_memory() as stock, ours.File(path, "w", durable=False) as file:
        pair = [f.create_dataset("a", (6, 5, 4), **LAYOUTS[layout]) for f in (stock, file)]
        for number in range(250):
            step = random_step(random, pair[0])
            assert outcome(step, pair[1]) == outcome(step, pair[0]), number
            if number % 60 == 0:
                file.flush()
        expected = pair[0][()]
    assert np.array_equal(stored(path), expected)
    with h5py.File(path) as stock, ours.File(path) as file:
        for number in range(60):
            step = random_step(random, stock["a"])
            assert outcome(step, file["a"]) == outcome(step, stock["a"]), number


@pytest.mark.parametrize(
    "options", [{"compression": "gzip"}, hdf5plugin.Zstd(), hdf5plugin.Bitshuffle()]
)
def test_whole_arrays_go_through_the_engine(path, options, monkeypatch):
    calls = []
    for name in ("write_box", "_read_box"):
        real = getattr(ChunkAccess, name)
        spy = lambda *a, name=name, real=real, **k: (calls.append(name), real(*a, **k))[1]  # noqa: E731
        monkeypatch.setattr(ChunkAccess, name, spy)
    with ours.File(path, "w") as file:
        file.create_dataset("g/a", dtype="f4", data=X.astype("f8"), chunks=(50, 50), **options)
    with ours.File(path) as file:
        assert np.array_equal(file["g/a"][:], X)
        file["g/a"].read_direct(out := np.empty_like(X))
    assert calls == ["write_box", "_read_box", "_read_box"]
    assert np.array_equal(out, X) and np.array_equal(stored(path, "g/a"), X)


SCRIPT = """
import atexit, os, signal, sys, numpy as np
from chunkwright.integrations import h5py
{before}
f = h5py.File(sys.argv[1], "w")
a = f.create_dataset("a", (4,), "i4", chunks=(2,), compression="gzip")
a[0] = 1
{after}
"""
INTERRUPTED = """
from chunkwright.engine.writer import BufferedChunks
patch = BufferedChunks.patch
BufferedChunks.patch = lambda *a: (os.kill(os.getpid(), signal.SIGINT), patch(*a))
a[1:] = 2
a[0] = 3
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("atexit.register(lambda: a.__setitem__(3, 4))", "del f", [1, 0, 0, 4]),
        ("", "with f:\n    a[1] = 2\n    f.create_group('a')", [1, 2, 0, 0]),
        ("", INTERRUPTED, [1, 2, 2, 2]),
        ("", "a.flush(); a[:] = 9; f['b'] = a[:]; os.kill(os.getpid(), 9)", [1, 0, 0, 0]),
        (
            "",
            "f.flush()\nif not os.fork(): sys.exit(int(a[0]) - 1)\na[2] = os.wait()[1] + 5",
            [1, 0, 5, 0],
        ),
    ],
    ids=["never closed", "exception", "ctrl-c", "killed", "forked"],
)
def test_a_script_keeps_its_values_however_it_ends(path, before, after, expected):
    command = [sys.executable, "-c", SCRIPT.format(before=before, after=after), path]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=default)
    assert "Warning" not in result.stderr and "ignored" not in result.stderr, result.stderr
    assert stored(path).tolist() == expected


def test_a_file_is_committed_when_its_last_object_is_dropped(path):
    dataset = ours.File(path, "w").create_dataset("a", (4,), "i4", chunks=(2,))
    assert path.exists()
    dataset[1] = 7
    dataset.attrs["n"] = 1
    del dataset
    assert stored(path).tolist() == [0, 7, 0, 0]
    assert os.listdir(path.parent) == [path.name]


def test_openings_in_one_process_share_a_file_that_is_written(path):
    with ours.File(path, "w") as first:
        a = first.create_dataset("a", (4,), "i4", chunks=(2,))
        a[0] = 1
        with ours.File(path, "a") as second:
            b = second["a"]
            b[1] = b[0] + 1
        assert a and not b and a[1] == 2
        with pytest.raises(OSError, match="open already"):
            ours.File(path, "w")
        with pytest.raises(ValueError, match="closed"):
            b[0] = 5
    assert stored(path).tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize(
    "options", [{}, {"fs_strategy": "page", "fs_persist": True, "libver": "latest"}]
)
def test_objects_outlast_moves_and_flushes(path, options):
    with ours.File(path, "w", **options) as file:
        a, b = (file.create_dataset(n, (4,), "i4", chunks=(2,)) for n in ("old", None))
        a[0], b[0] = 1, 2
        file.move("old", "g/a")
        file["old"], file["b"] = [0], b
        file.flush()
        a[1], b[1] = 3, 4
        assert (a.name, a.parent, a.file, a) == ("/g/a", file["g"], file, file[a.ref])
    assert [stored(path, name).tolist() for name in ("g/a", "b")] == [[1, 3, 0, 0], [2, 4, 0, 0]]


@pytest.mark.parametrize("moved", ["file", "folder"])
def test_a_file_that_is_renamed_while_open_keeps_everything(tmp_path, moved):
    old, new = tmp_path / "d/a.h5", tmp_path / ("d/b.h5" if moved == "file" else "e/a.h5")
    old.parent.mkdir()
    with ours.File(old, "w") as file:
        file["a"] = X
        os.rename(*((old, new) if moved == "file" else (old.parent, new.parent)))
        with ours.File(new) as again:
            assert again["a"][1, 1] == X[1, 1]
        file["b"] = 2
    assert np.array_equal(stored(new), X) and stored(new, "b") == 2 and not old.exists()


@pytest.mark.parametrize("kept", [False, True])
def test_a_name_is_free_once_its_open_file_has_gone(path, kept):
    first = ours.File(path, "w")
    first["a"] = 1
    os.rename(path, path.parent / "old.h5") if kept else os.remove(path)
    with ours.File(path, "w") as second:
        second["a"] = 2
    first.close()
    assert stored(path) == 2 and (not kept or stored(path.parent / "old.h5") == 1)


@pytest.mark.parametrize("options", [{"scaleoffset": 1}, hdf5plugin.Zfp(accuracy=0.1)])
def test_a_lossy_filter_rounds_once_however_many_rows_fill_a_chunk(tmp_path, options):
    values = np.random.default_rng(0).normal(0, 5, (32, 32))
    for module, name in (h5py, "theirs.h5"), (ours, "ours.h5"):
        with module.File(tmp_path / name, "w") as file:
            array = file.create_dataset("a", values.shape, "f8", chunks=(16, 16), **options)
            for row in range(32):
                if row == 16:
                    del array
                    array = file["a"]
                array[row] = values[row]
            if module is ours:
                file.copy("a", "b")
    for name in "ab":
        assert np.array_equal(stored(tmp_path / "ours.h5", name), stored(tmp_path / "theirs.h5"))


@pytest.mark.parametrize("rows", [64, 4096])
@pytest.mark.parametrize("module", ["chunkwright", "stand-in"])
def test_a_dataset_is_copied_after_libhdf5_has_cached_its_chunks(tmp_path, module, rows):
    values = np.random.default_rng(0).normal(0, 5, (rows, 64))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(32, 64), scaleoffset=1)
    opened = cw.open if module == "chunkwright" else ours.File
    with opened(tmp_path / "a.h5") as source, opened(tmp_path / "b.h5", "w") as target:
        array, again = source["a"], source["a"]
        read = array[:1], array[40:41]
        target.copy(array, "a")
        assert np.array_equal(again[40:41], read[1])
        cw.rechunk(tmp_path / "a.h5", tmp_path / "c.h5")
    for name in "b.h5", "c.h5":
        assert np.array_equal(stored(tmp_path / name), stored(tmp_path / "a.h5"))


@pytest.mark.parametrize("options", [{"driver": "stdio"}, {"driver": "core", "block_size": 4096}])
def test_drivers_of_one_ordinary_file_are_taken(path, options):
    with ours.File(path, "w", **options) as file:
        file.create_dataset("a", data=X, chunks=(7, 7))
    with ours.File(path, **options) as file:
        picked = file["a"][:, [1, 9]]
        assert file.driver == options["driver"] and picked.flags.c_contiguous
    assert np.array_equal(picked, stored(path)[:, [1, 9]])


def test_a_reader_follows_another_handles_commits(path):
    with ours.File(path, "w") as file:
        file.create_dataset("g/a", data=[1], maxshape=(None,))
    with ours.File(path) as file, cw.open(path, "r+") as writer:
        a = file["g"]["a"]
        assert a[:].tolist() == [1]
        writer["g/a"].append([2, 3])
        writer.commit()
        a.refresh()
        assert (a.shape, a[:].tolist()) == ((3,), [1, 2, 3])


def test_identifiers_and_the_engine_see_each_others_writes(path):
    with ours.File(path, "w") as file:
        a = file.create_dataset("a", (6,), "i4", chunks=(2,), compression="gzip")
        a[0] = 1
        identifier = a.id
        a[1] = 2
        assert zlib.decompress(identifier.read_direct_chunk((0,))[1]) == np.int32([1, 2]).tobytes()
        assert a[2] == 0
        identifier.write_direct_chunk((2,), zlib.compress(np.int32([3, 4])))
        assert ours.Dataset(identifier)[2] == a[2] == 3
        file.flush()
        identifier.write_direct_chunk((4,), zlib.compress(np.int32([5, 6])))
    assert stored(path).tolist() == [1, 2, 3, 4, 5, 6]


def test_files_keep_their_options_and_are_plain_hdf5(tmp_path):
    options = {"userblock_size": 512, "track_order": True, "libver": "v110", "rdcc_nbytes": 9}
    with ours.File(tmp_path / "a.nc", "w", alignment_interval=256, **options) as file:
        file["z"], file["a"] = X[:3, :3], 1
        assert (file.mode, file.libver[0], file.userblock_size) == ("r+", "v110", 512)
    with h5py.File(tmp_path / "a.nc") as file:
        assert (list(file), list(file.attrs), file.userblock_size) == (["z", "a"], [], 512)
        assert file["z"].id.get_offset() % 256 == file["a"].id.get_offset() % 256 == 0
    with pytest.raises(OSError, match=r"those options.*userblock"):
        ours.File(tmp_path / "b.h5", "w", alignment_interval=4096, **options)


def test_an_empty_temporary_file_stays_the_same_file():
    with tempfile.NamedTemporaryFile() as handle:
        with ours.File(handle.name, "w") as file:
            file["a"] = X
        assert np.array_equal(stored(handle), X)


def test_files_in_memory(tmp_path):
    with ours.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("a", data=X, compression="gzip")
    assert np.array_equal(stored(buffer), X)
    core = ours.File(tmp_path / "none", "w", driver="core", backing_store=False)
    with core, ours.File(buffer) as file, ours.File.in_memory(buffer.getvalue()) as image:
        file.copy("a", core)
        assert np.array_equal(core["a"], X) and np.array_equal(image["a"], X)
    assert not os.listdir(tmp_path)


def test_scales_virtual_datasets_and_external_links(path):
    with ours.File(other := path.parent / "other.h5", "w") as file:
        source = ours.VirtualSource(file.create_dataset("g/b", data=[1, 2]))
    with ours.File(path, "w") as file:
        with file.build_virtual_dataset("a", (3,), "i8", fillvalue=-1) as layout:
            layout[:2] = source
        file["x"] = [0, 10, 20]
        file["x"].make_scale("metres")
        file["a"].dims[0].attach_scale(file["x"])
        file["a"].dims[0].label = "x"
        assert file["a"].dims[0]["metres"] == file["x"]
        file["far"] = ours.ExternalLink("other.h5", "/g")
        assert file["far/b"][1] == 2 and os.path.samefile(file["far"].file.filename, other)
        for change in (
            lambda: file["far/b"].__setitem__(0, 5),
            lambda: file["far"].attrs.create("n", 1),
            lambda: file.create_group("far/new"),
            lambda: file.__delitem__("far/b"),
            lambda: file["a"][0],
        ):
            with pytest.raises(UnsupportedError, match="another file"):
                change()
    with ours.File(path) as file, h5py.File(path) as stock:
        assert file["a"][:].tolist() == stock["a"][:].tolist() == [1, 2, -1]
        assert (stock["a"].dims[0].label, stock["a"].dims[0].keys()) == ("x", ["metres"])


def test_a_link_to_a_file_that_is_being_written_shows_its_changes(path):
    with ours.File(path.parent / "data.h5", "w") as data, ours.File(path, "w") as file:
        data["g/a"] = [1, 2]
        file["links/far"] = ours.ExternalLink("data.h5", "/g")
        file["circle"] = ours.ExternalLink(path.name, "/circle")
        assert file["links/far/a"][0] == 1
        data.flush()
        data["g/a"][0] = 5
        file["links/far/a"][1] = 6
        file.copy("links/far/a", "a")
        assert file.get("circle") is file.get("links/far/absent") is None
        with pytest.raises(UnsupportedError, match="expand_external"):
            file.copy("links", "copy", expand_external=True)
        assert "copy" not in file
    assert stored(path).tolist() == stored(path.parent / "data.h5", "g/a").tolist() == [5, 6]


def test_what_is_not_supported_says_so(path):
    with ours.File(path, "w") as file, open(path, "rb") as stream, h5py.File.in_memory() as stock:
        for call in (
            lambda: ours.File(path, "w", driver="family"),
            lambda: ours.File(stream, "r+"),
            lambda: ours.File(stock.id),
            lambda: setattr(file, "swmr_mode", True),
            lambda: file.get("a", elink_mode="r+"),
        ):
            with pytest.raises(UnsupportedError, match="does not support"):
                call()


def test_loops_and_h5pys_own_calls_do_not_stop_the_threads(path):
    values = np.random.default_rng(0).integers(0, 99, (8, 2**17))
    with ours.File(path, "w", threads=2, durable=False) as file, h5py.File.in_memory() as stock:
        a = file.create_dataset("a", data=values, chunks=(1, 2**17), compression=1)
        seen = []

        def read():
            seen.extend(each[:] for each in file.values())
            file.visititems(lambda _, each: seen.append(each[:]))
            seen.append(stock.create_dataset("a", data=a)[:])
            seen.append(file.create_dataset("b", data=[a])[0])
            with cw.open(path.parent / "b.h5", "w", threads=2) as native:
                b = native.create_array("b", values, chunks=a.chunks, compression="gzip:1")
                seen.append(stock.create_dataset("b", data=b)[:])

        (thread := threading.Thread(target=read, daemon=True)).start()
        thread.join(60)
        assert len(seen) == 5 and all(np.array_equal(each, values) for each in seen)
