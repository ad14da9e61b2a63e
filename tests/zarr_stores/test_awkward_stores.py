"""Stores that a naive reader or writer gets wrong."""

import json
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from support.zarr_trees import add, files_in, opened, read, spec_for, stock_array, write

import chunkwright as cw
from chunkwright.errors import (
    ChunkwrightWarning,
    CorruptError,
    ExistsError,
    FormatError,
    UnsupportedError,
    WrongTypeError,
)
from chunkwright.formats.zarr.opening import is_zarr
from chunkwright.formats.zarr.tree import open_zarr
from chunkwright.model.backing import Encoded
from chunkwright.storage.folder import Folder

VALUES = np.arange(1, 49, dtype="i4").reshape(6, 8)


def edit(path, **fields):
    document = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({k: v for k, v in document.items() if v is not ...}))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_opens_a_new_store_without_a_warning_or_an_invented_mask(tmp_path, zarr_format):
    with opened(tmp_path, "w", zarr_format=zarr_format) as tree:
        add(tree, "/n", np.array([0, 0, 1, 2]), (2,), dims=("x",))
        add(tree, "/scalar", np.array(1.5), ())
        tree.set_attr("/n", "flags", np.array([1, 2], "u1"))
        assert tree.attrs("/n") == {"flags": [1, 2]}
    with xr.open_zarr(tmp_path, chunks=None) as dataset:
        assert (dataset.n.dims, dataset.n.values.tolist()) == (("x",), [0, 0, 1, 2])
        assert dataset.scalar.item() == 1.5


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("fill", [np.nan, None])
def test_a_chunk_of_zeros_is_stored_where_the_fill_is_not_zero(tmp_path, fill, library):
    values = np.array([0.0, 0, 1, 2])
    with opened(tmp_path, "w", zarr_format=2) as tree:
        tree.create_array("/", spec_for(values, (2,), fill_value=fill))
        write(tree, "/", values, library=library)
        assert (tree.spec("/").fill_value is None) == (fill is None)
    assert sorted(name for name in os.listdir(tmp_path) if name[0] != ".") == ["0", "1"]
    assert stock_array(tmp_path)[...].tolist() == values.tolist()


def test_a_chunk_that_is_to_read_as_fill_is_stored_under_a_null_fill(tmp_path):
    with opened(tmp_path, "w", zarr_format=2) as tree:
        for name, fill in ("null", None), ("zero", 0):
            add(tree, f"/{name}", np.ones(2, "u1"), (2,), fill_value=fill)
            tree.backing(f"/{name}").store(np.array([[0]]), Encoded([None]))
    assert (tmp_path / "null/0").read_bytes() == bytes(2)
    assert not (tmp_path / "zero/0").exists()


def test_threads_that_store_chunks_of_one_shard_lose_none(tmp_path):
    with opened(tmp_path, "w") as tree:
        add(tree, "/ones", np.ones(2), (2,))
        one = tree.backing("/ones").fetch(np.array([[0]]))
        tree.create_array("/a", spec_for(np.ones(128), (2,), shards=(128,)))
        backing = tree.backing("/a")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: backing.store(np.array([[at]]), one), range(64)))
    assert stock_array(tmp_path, "a")[...].sum() == 128


def test_a_small_read_of_a_shard_touches_the_index_once_and_its_own_chunks(tmp_path, monkeypatch):
    values = np.arange(2**20, dtype="i4")
    zarr.create_array(tmp_path, data=values, chunks=(2**13,), shards=(2**20,), compressors=None)
    asked, excerpt = [], Folder.excerpt

    def watched(self, key, ranges):
        asked.append([nbytes for _, nbytes in ranges])
        return excerpt(self, key, ranges)

    monkeypatch.setattr(Folder, "excerpt", watched)
    with opened(tmp_path) as tree:
        backing = tree.backing("/")
        assert bytes(backing.fetch_one((5,))[0]) == values[5 * 2**13 : 6 * 2**13].tobytes()
        backing.fetch(np.array([[1], [0], [100]]))
    assert asked[:2] == [[128 * 16 + 4], [2**15]]
    assert [sorted(sizes) for sizes in asked[2:]] == [[2**15, 2**16]]


def test_a_cached_index_is_not_used_on_a_shard_that_was_replaced(tmp_path):
    stock = zarr.create_array(
        tmp_path, shape=(8,), dtype="u1", chunks=(2,), shards=(8,), compressors=None
    )
    stock[4:] = 7
    with opened(tmp_path) as tree:
        backing = tree.backing("/")
        assert backing.fetch_one((0,))[0] is None
        stock[:2] = 9
        assert bytes(backing.fetch_one((2,))[0]) == b"\7\7"
        stock[2:4] = 5
        assert bytes(backing.fetch_one((1,))[0]) == b"\5\5"


def test_records_stay_out_of_shards_where_zarr_python_could_not_read_them(tmp_path):
    records = np.ones(4, [("a", "i2"), ("b", "f4")])
    with opened(tmp_path, "w") as tree, pytest.warns(ChunkwrightWarning, match="no shards"):
        add(tree, "/", records, (2,), shards=(4,))
    assert (stock_array(tmp_path)[...] == records).all()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_may_have_a_percent_sign_in_its_name(tmp_path, zarr_format):
    values, group = (
        np.arange(12).reshape(3, 4),
        zarr.create_group(tmp_path, zarr_format=zarr_format),
    )
    group.create_array("99%d%", data=values, chunks=(2, 2))
    with cw.open(tmp_path) as file:
        np.testing.assert_array_equal(file["99%d%"][...], values)


def test_nested_chunks_are_found_without_a_label(tmp_path):
    nested = {"name": "v2", "separator": "/"}
    zarr.create_array(
        tmp_path, data=VALUES, chunks=(4, 4), zarr_format=2, chunk_key_encoding=nested
    )
    edit(tmp_path / ".zarray", dimension_separator=...)
    with opened(tmp_path) as tree:
        assert (read(tree, "/") == VALUES).all()
        assert (read(tree, "/", library=True) == VALUES).all()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("top", ["", "inner.zarr/"])
def test_a_zipped_store_is_read(tmp_path, method, top):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("g/plain", data=VALUES, chunks=(4, 4))
    group.create_array("sharded", data=VALUES, chunks=(2, 2), shards=(4, 4))
    with zipfile.ZipFile(tmp_path / "a.ZIP", "w", method) as archive:
        for name, content in files_in(tmp_path / "a.zarr").items():
            archive.writestr(top + name + "/" * (content is None), content or b"")
        archive.writestr("../outside/zarr.json", (tmp_path / "a.zarr" / "zarr.json").read_bytes())
    assert is_zarr(str(tmp_path / "a.ZIP"))
    with opened(tmp_path / "a.ZIP") as tree:
        assert [entry.path for entry in tree.walk()] == ["/", "/g", "/g/plain", "/sharded"]
        for path in "/g/plain", "/sharded":
            assert (read(tree, path) == VALUES).all()
        copy = pickle.loads(pickle.dumps(tree.backing("/sharded")))
        assert len(copy.stored()) == 12
    with pytest.raises(UnsupportedError, match="can only be read"):
        open_zarr(str(tmp_path / "a.ZIP"), "r+")


def test_an_unknown_codec_takes_the_library_route_and_is_kept(tmp_path):
    filters = [numcodecs.Delta("i4")]
    zarr.create_array(tmp_path / "a", data=VALUES, zarr_format=2, filters=filters, order="F")
    with opened(tmp_path / "a") as tree, opened(tmp_path / "b", "x", zarr_format=2) as target:
        assert tree.describe("/")[3:5] == ("library", "the codec 'delta' is left to zarr-python")
        target.create_array("/", replace(tree.spec("/"), chunks=(5, 5)))
        write(target, "/", read(tree, "/"))
    copy = stock_array(tmp_path / "b")
    assert (copy.filters, copy.order, copy.chunks) == (tuple(filters), "F", (5, 5))
    assert (copy[...] == VALUES).all()


@pytest.mark.parametrize(
    "codec", [numcodecs.FixedScaleOffset(0, 10, "f4", "i2"), numcodecs.Delta("f4")]
)
def test_a_codec_that_would_change_values_in_new_chunks_is_not_kept(tmp_path, codec):
    options = {"dtype": "f4", "fill_value": np.nan, "zarr_format": 2, "filters": [codec]}
    stock = zarr.create_array(tmp_path / "a", shape=(6,), chunks=(2,), **options)
    stock[4:] = 1.5
    with opened(tmp_path / "a") as tree, opened(tmp_path / "b", "x", zarr_format=2) as target:
        with pytest.warns(ChunkwrightWarning, match="could change values"):
            target.create_array("/", replace(tree.spec("/"), chunks=(6,)))
        write(target, "/", read(tree, "/"))
    np.testing.assert_array_equal(stock_array(tmp_path / "b")[...], stock[...])


@pytest.mark.parametrize("codec", ["pickle", "not-installed"])
def test_an_unreadable_array_stops_nothing_else_and_can_be_carried_over(tmp_path, codec):
    group = zarr.create_group(tmp_path / "a", zarr_format=2)
    for name in "good", "odd":
        group.create_array(name, data=VALUES, chunks=(3, 8), attributes={"n": 1})
    edit(tmp_path / "a/odd/.zarray", compressor={"id": codec})
    with opened(tmp_path / "a") as tree, opened(tmp_path / "b", "x", zarr_format=2) as target:
        assert [tree.describe(path).route for path in ("/good", "/odd")] == ["fast", "unreadable"]
        with pytest.raises(UnsupportedError, match=r"cannot read '/odd'"):
            tree.backing("/odd")
        target.carry("/odd", tree)
    for name, content in files_in(tmp_path / "a/odd").items():
        parse = json.loads if name[0] == "." else bytes
        assert parse((tmp_path / "b/odd" / name).read_bytes()) == parse(content)


@pytest.mark.parametrize(
    "name",
    [
        "..",
        "../x",
        "g/../../x",
        "a\\..\\b",
        "zarr.json",
        ".zattrs",
        ".chunkwright",
        "a\0",
        "n" * 256,
    ],
)
def test_no_name_leads_outside_the_store_or_onto_its_metadata(tmp_path, name):
    zarr.create_array(tmp_path / "x", data=VALUES)
    with opened(tmp_path / "a.zarr", "x") as tree:
        tree.transaction.commit()
        before = files_in(tmp_path)
        assert tree.kind(f"/{name}") is None
        with pytest.raises(UnsupportedError, match="cannot hold the name"):
            add(tree, f"/{name}", VALUES, (6, 8))
    assert files_in(tmp_path) == before


def test_names_that_the_file_system_would_merge_are_refused(tmp_path):
    zarr.create_group(tmp_path / "a.zarr")
    if not (tmp_path / "A.ZARR").exists():
        (tmp_path / "A.ZARR").symlink_to("a.zarr")  # As a file system that ignores case has it.
    with opened(tmp_path / "a.zarr", "r+") as tree:
        tree.create_group("/U")
        with pytest.raises(UnsupportedError, match="same name as 'U'"):
            tree.create_group("/u")


def test_links_are_read_through_but_never_written_through(tmp_path):
    zarr.create_group(tmp_path / "a.zarr")
    zarr.create_array(tmp_path / "outside", data=VALUES)
    (tmp_path / "a.zarr" / "linked").symlink_to(tmp_path / "outside")
    (tmp_path / "a.zarr" / "loop").symlink_to(".")
    before = files_in(tmp_path / "outside")
    with opened(tmp_path / "a.zarr", "r+") as tree:
        assert [entry.path for entry in tree.walk()] == ["/", "/linked"]
        assert (read(tree, "/linked") == VALUES).all()
        with pytest.raises(UnsupportedError, match="outside the store"):
            write(tree, "/linked", -VALUES)
        tree.delete("/linked")
    assert not (tmp_path / "a.zarr" / "linked").exists()
    assert files_in(tmp_path / "outside") == before


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("nowhere", path)])
def test_a_chunk_that_is_not_a_file_is_an_error_and_not_fill(tmp_path, make):
    zarr.create_array(tmp_path, shape=(2,), dtype="u1", zarr_format=2)
    make(tmp_path / "0")
    with opened(tmp_path) as tree, pytest.raises(FormatError, match=r"regular file|missing file"):
        read(tree, "/")


def test_an_array_is_not_created_over_stray_files(tmp_path):
    zarr.create_group(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "0").write_text("mine")
    with opened(tmp_path, "r+") as tree, pytest.raises(ExistsError):
        add(tree, "/notes", VALUES, (6, 8))


def test_what_json_cannot_hold_is_refused_when_it_is_set(tmp_path):
    with opened(tmp_path, "w") as tree, pytest.raises(WrongTypeError, match="attribute 'z'"):
        tree.set_attr("/", "z", 1j)


def test_a_truncated_shard_is_named(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(2, 2), shards=(6, 8))
    os.truncate(tmp_path / "c/0/0", 300)
    with opened(tmp_path) as tree, pytest.raises(CorruptError, match="shard 'c/0/0'"):
        read(tree, "/")


@pytest.mark.parametrize("mode", ["r", "w"])
def test_a_url_of_another_kind_is_not_taken_for_a_folder(mode):
    with pytest.raises(cw.errors.UnsupportedError, match="s3://"):
        cw.open("ftp://127.0.0.1/a.zarr", mode)
