"""Codecs that are chosen from the data, and the table of `plan --codecs`."""

import json
from contextlib import closing

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import COMMAND
from support.memory import peak_nbytes
from support.web import WebServer

import chunkwright as cw
from chunkwright.advice.sampling import sample_chunks
from chunkwright.cli.main import main
from chunkwright.engine.coder import ChunkCoder
from chunkwright.errors import OptionError
from chunkwright.formats.opening import open_tree

SHAPE, MAP = (24, 60, 120), (1, 60, 120)


def smooth(shape=SHAPE):
    return (280 + 0.2 * np.random.default_rng(0).normal(size=shape).cumsum(-1)).astype("f4")


def with_land():
    values = smooth()
    values[:, 20:45, 30:100] = -1e34
    return values


KINDS = {
    "smooth": smooth,
    "land": with_land,
    "packed": lambda: ((smooth() - 280) * 900).astype("i2"),
    "few values": lambda: smooth().round(1).astype("f8"),
    "counts": lambda: np.random.default_rng(0).poisson(3, SHAPE).astype(">u2"),
    "noise": lambda: np.random.default_rng(0).integers(256, size=SHAPE, dtype="u1"),
}


def write(path, values, chunks=MAP, **filters):
    with h5py.File(path, "w") as file:
        filters = filters or {"compression": 4, "shuffle": True}
        file.create_dataset("a", data=values, chunks=chunks, **filters)
        return file["a"].id.get_storage_size()


def chunk_nbytes(store):
    files = (store / "a").rglob("[0-9]*")
    return sum(each.stat().st_size for each in files if each.is_file())


def codecs(report):
    return {each.name: each.compression for each in report.arrays}


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "a.h5", smooth())
    return tmp_path / "a.h5"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shuffle", "zarr_format"), [(True, 3), (False, 2)])
def test_default_zarr_is_within_3_percent_of_its_gzip_source(tmp_path, kind, shuffle, zarr_format):
    values = KINDS[kind]()
    before = write(tmp_path / "a.h5", values, compression=4, shuffle=shuffle)
    cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", zarr_format=zarr_format)
    assert np.array_equal(zarr.open_array(tmp_path / "a.zarr/a", mode="r")[:], values)
    assert chunk_nbytes(tmp_path / "a.zarr") <= 1.03 * before


@pytest.mark.slow
@pytest.mark.parametrize("maps", [80, 160])
def test_large_chunks_are_within_3_percent_too(tmp_path, maps):
    values = smooth((maps, 60, 120)).round()
    before = write(tmp_path / "a.h5", values, values.shape)
    cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert chunk_nbytes(tmp_path / "a.zarr") <= 1.03 * before


def test_a_small_share_of_the_budget_still_shows_how_the_parts_of_a_chunk_differ(tmp_path):
    values = smooth((1, 512, 1024))
    write(tmp_path / "a.h5", values, values.shape)
    with closing(open_tree(str(tmp_path / "a.h5"))) as tree:
        sample = sample_chunks(tree.backing("/a"), values.shape, 200_000, 2**22)
    assert len(sample.pieces) >= 4 and sample.nbytes <= 200_000


@pytest.mark.parametrize(("zarr_format", "name"), [(2, ".zmetadata"), (3, "zarr.json")])
def test_consolidated_metadata_takes_no_room_for_indents(source, tmp_path, zarr_format, name):
    cw.rechunk(source, tmp_path / "a.zarr", zarr_format=zarr_format)
    assert b"  " not in (tmp_path / "a.zarr" / name).read_bytes()
    assert zarr.open_consolidated(tmp_path / "a.zarr")["a"].shape == SHAPE


def test_the_three_aims_order_the_sizes(tmp_path):
    write(tmp_path / "a.h5", with_land())
    sizes = []
    for name in "auto:small", "auto", "auto:fast":
        cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", compression=name, overwrite=True)
        sizes.append(chunk_nbytes(tmp_path / "a.zarr"))
    assert sizes[0] < sizes[1] < sizes[2]


def test_noise_gets_the_fastest_codec(tmp_path):
    write(tmp_path / "a.h5", KINDS["noise"]())
    report = cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", dry_run=True)
    assert codecs(report) == {"/a": "blosc:lz4:5"}


@pytest.mark.parametrize("name", ["auto", "auto:small", "auto:fast"])
@pytest.mark.parametrize("target", ["b.h5", "b.nc"])
def test_hdf5_gets_only_what_every_reader_has(tmp_path, name, target):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=smooth()[:4], chunks=MAP, **hdf5plugin.Zstd())
        file.create_dataset("tiny", data=np.arange(9), **hdf5plugin.LZ4())
        file["flat"], file["scalar"], file["text"] = smooth()[:4], 1, ["x", "y"]
        file.create_dataset("empty", (0, 3), "f4")
    cw.rechunk(tmp_path / "a.h5", tmp_path / target, compression=name, verify=True)
    with h5py.File(tmp_path / target) as file:
        assert {file[each].compression for each in ("a", "tiny", "flat")} == {"gzip"}
        assert file["a"].shuffle and np.array_equal(file["flat"], smooth()[:4])


def test_the_choice_is_the_same_whatever_the_means(source, tmp_path):
    plans = [
        cw.rechunk(source, tmp_path / "a.zarr", chunks=(-1, 8, 8), dry_run=True, **means)
        for means in ({}, {"threads": 1}, {"memory": "60MB"}, {"resume": True})
    ]
    run = cw.rechunk(source, tmp_path / "a.zarr", chunks=(-1, 8, 8), compression="auto")
    assert all(codecs(each) == codecs(run) for each in plans)
    with cw.open(tmp_path / "a.zarr") as file:
        assert file["a"].compression == codecs(run)["/a"] != "zstd:3"


def test_a_failed_copy_is_resumed_in_the_codec_that_it_chose(source, tmp_path, monkeypatch):
    target = tmp_path / "a.zarr"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("chunkwright.copying.execution.Execution.check", lambda *_: 1 / 0)
        cw.rechunk(source, target, resume=True)
    finished = (tmp_path / ".a.zarr.cw-new/a/c/0/0/0").stat().st_ino
    planned = cw.rechunk(source, target, resume=True, dry_run=True)
    assert codecs(cw.rechunk(source, target, resume=True)) == codecs(planned)
    assert (target / "a/c/0/0/0").stat().st_ino == finished
    assert np.array_equal(zarr.open_array(target / "a", mode="r")[:], smooth())


def test_stored_chunks_are_still_copied(source, tmp_path):
    def strategy(*places, **options):
        return cw.rechunk(*places, dry_run=True, **options).arrays[0].strategy

    zarr.create_group(tmp_path / "z.zarr").create_array("a", data=smooth(), chunks=MAP)
    write(tmp_path / "zstd.h5", smooth(), **hdf5plugin.Zstd())
    out = tmp_path / "out.zarr"
    assert strategy(tmp_path / "z.zarr", out) == "copy"
    assert strategy([tmp_path / "zstd.h5"], out) == "copy"
    assert strategy(source, tmp_path / "b.h5", compression="auto") == "copy"
    for name, other in ("z.zarr", "y.zarr"), ("zstd.h5", "y.h5"):
        cw.rechunk(tmp_path / name, tmp_path / other)
        assert strategy([tmp_path / name, tmp_path / other], out, concat=0) == "copy"
    assert strategy(tmp_path / "z.zarr", out, compression="auto") != "copy"


def test_checksums_stay_and_other_arrays_are_left_alone(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=smooth()[:4], chunks=MAP, fletcher32=True)
        file.create_dataset("b", data=smooth()[:4], chunks=MAP)

    def chosen(target, **options):
        return codecs(cw.rechunk(tmp_path / "a.h5", tmp_path / target, dry_run=True, **options))

    assert chosen("b.h5", compression="auto:fast", arrays="a") == {
        "/a": "gzip:1+checksum",
        "/b": None,
    }
    assert chosen("b.h5", compression="auto:fast+checksum")["/b"] == "gzip:1+checksum"
    assert chosen("b.zarr")["/a"] == chosen("b.zarr")["/b"] + "+checksum"


def test_the_values_of_a_sparse_array_are_found(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("a", (10**6, 60, 120), "u1", chunks=MAP, compression=4)
        array[777:781] = KINDS["noise"]()[:4]
    report = cw.rechunk(tmp_path / "a.h5", tmp_path / "a.zarr", dry_run=True)
    assert codecs(report) == {"/a": "blosc:lz4:5"}


@pytest.mark.parametrize("text", ["AUTO:Fast", " auto fast ", "auto-fast", "auto_fast"])
def test_spellings(source, tmp_path, text):
    report = cw.rechunk(source, tmp_path / "b.h5", compression=text, dry_run=True)
    assert codecs(report) == {"/a": "gzip:1"}


def test_refusals_name_the_way_out(source, tmp_path):
    with pytest.raises(OptionError, match="'auto:small' or 'auto:fast'"):
        cw.rechunk(source, tmp_path / "b.h5", compression="auto:smallest")
    with cw.open(tmp_path / "c.h5", "w") as file, pytest.raises(OptionError, match="only rechunk"):
        file.create_array("a", smooth(), compression="auto")
    with pytest.raises(OptionError, match="no values"):
        cw.plan(cw.Schema({"x": 10**6}, {"a": (("x",), "f4")}), codecs=True)


@settings(max_examples=25)
@given(st.data())
def test_a_sample_is_made_of_the_arrays_own_values(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 30), min_size=1, max_size=3).map(tuple))
    old, new = (tuple(data.draw(st.integers(1, n)) for n in shape) for _ in range(2))
    new = data.draw(st.sampled_from([old, new]))
    dtype = data.draw(st.sampled_from(["<i4", ">i4", "f8"]))
    values = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
    path = tmp_path_factory.mktemp("sample") / "a.h5"
    write(path, values, old)
    tree = open_tree(str(path))
    sample = sample_chunks(
        tree.backing("/a"), new, *data.draw(st.tuples(*[st.integers(8, 9999)] * 2))
    )
    tree.close()
    cells = np.concatenate(sample.pieces)
    cells = cells[cells != 0] if sample.as_stored else cells
    assert {piece.dtype for piece in sample.pieces} == {values.dtype}
    assert 0 < len(np.unique(cells)) == len(cells) and np.isin(cells, values).all()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """100 MB of maps, all alike."""
    path = tmp_path_factory.mktemp("large") / "a.h5"
    values = smooth((1, 128, 256))
    write(path, values, values.shape)
    with h5py.File(path, "r+") as file:
        payload = file["a"].id.read_direct_chunk((0, 0, 0))[1]
        del file["a"]
        layout = {"chunks": values.shape, "compression": 4, "shuffle": True}
        array = file.create_dataset("a", (768, 128, 256), "f4", **layout)
        for step in range(768):
            array.id.write_direct_chunk((step, 0, 0), payload)
    return path


@pytest.mark.parametrize("chunks", [None, (-1, 8, 8)])
def test_a_large_array_is_barely_read(large, tmp_path, monkeypatch, chunks):
    decoded, decode = [], ChunkCoder.decode

    def counting(coder, coords, *rest):
        decoded.append(len(coords))
        return decode(coder, coords, *rest)

    monkeypatch.setattr(ChunkCoder, "decode", counting)
    cw.rechunk(large, tmp_path / "a.zarr", chunks=chunks, dry_run=True)
    assert 4 <= sum(decoded) <= 768 // 16


@pytest.mark.parametrize("chunks", [None, (-1, 8, 8)])
def test_a_sample_at_a_url_takes_few_requests(large, tmp_path, chunks):
    def cost(compression):
        server.reset()
        options = {"compression": compression, "chunks": chunks, "dry_run": True}
        cw.rechunk(server.url("a.h5"), tmp_path / "a.zarr", **options)
        return np.array([len(server.requests), server.sent_nbytes])

    with WebServer(large.parent) as server:
        requests, nbytes = cost("auto") - cost("zstd")
    assert 0 < requests <= 8 and nbytes <= large.stat().st_size / 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "auto:small"])
def test_sampling_keeps_to_the_memory(large, tmp_path, name):
    words = "--compression", name, "--chunks=-1x8x8", "--memory", "120MB", "--dry-run"
    assert peak_nbytes(*COMMAND, "rechunk", large, tmp_path / "a.zarr", *words) <= 120e6


@pytest.mark.parametrize("format", ["zarr3", "netcdf4"])
def test_the_table_foretells_the_copies(tmp_path, format):
    source, values = tmp_path / "a.h5", with_land()[:8]
    write(source, values)
    target = tmp_path / ("b.zarr" if format == "zarr3" else "b.h5")
    table = cw.plan(source, format=format, codecs=True).codecs["a"]
    picked = {name: each for each in table.trials for name in each.chosen_by}
    assert sorted(picked) == ["auto", "auto:fast", "auto:small"]
    for name, trial in picked.items():
        report = cw.rechunk(source, target, compression=name, overwrite=True)
        assert trial.stock and codecs(report) == {"/a": trial.compression}
        stored_nbytes = chunk_nbytes(target) if target.is_dir() else target.stat().st_size - 4000
        assert trial.stored_nbytes == pytest.approx(stored_nbytes, rel=0.03)
    assert cw.plan(source, format=format, compression="auto:fast").compression == {
        "a": picked["auto:fast"].compression
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:stock netCDF4 cannot read")
def test_the_readers_in_the_table_can_read(tmp_path):
    source, values = tmp_path / "a.h5", smooth()[:2]
    write(source, values)
    for trial in cw.plan(source, format="zarr3", codecs=True).codecs["a"].trials:
        cw.rechunk(source, tmp_path / "b.zarr", compression=trial.compression, overwrite=True)
        assert np.array_equal(zarr.open_array(tmp_path / "b.zarr/a", mode="r")[:], values)
    for trial in cw.plan(source, codecs=True).codecs["a"].trials:
        if "netCDF4" in trial.readers:
            cw.rechunk(source, tmp_path / "b.nc", compression=trial.compression, overwrite=True)
            with netCDF4.Dataset(tmp_path / "b.nc") as file:
                assert np.array_equal(file["a"][:], values)


def test_the_table_as_text_and_json(tmp_path, capsys):
    write(source := tmp_path / "a.h5", smooth()[:2])
    assert main(["plan", str(source), "--codecs"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.split()[:1] == ["lzf"] and line.endswith("  h5py") for line in lines)
    assert main(["plan", str(source), "--codecs", "--json"]) == 0
    trials = json.loads(capsys.readouterr().out)["codecs"]["a"]["trials"]
    assert trials[0]["compression"] == "none" and trials[0]["stored_nbytes"] == 2 * 60 * 120 * 4
    assert all(each["write_rate"] > 0 < each["read_rate"] for each in trials)


@pytest.mark.slow
@pytest.mark.parametrize("reads", [None, [{0: -1}, {1: -1, 2: -1}]])
def test_the_plot_shows_the_codecs(source, tmp_path, reads):
    cw.plan(source, reads=reads, codecs=True, plot=tmp_path / "a.svg")
    picture = (tmp_path / "a.svg").read_text()
    assert "bitshuffle:lz4" in picture and ("candidate shapes" in picture) == bool(reads)


def test_the_table_of_another_librarys_array():
    values = smooth()[:2]
    dataset = xr.Dataset({"a": (("t", "y", "x"), values)})
    for source, name in (values, "array"), (dataset, "a"):
        trials = cw.plan(source, format="zarr3", codecs=True).codecs[name].trials
        assert trials[0].stored_nbytes == values.nbytes > 1.5 * trials[-1].stored_nbytes
