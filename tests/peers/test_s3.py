"""Zarr on a real S3 server."""

import itertools
import multiprocessing
import os
import pickle
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import numpy as np
import pytest
import zarr
from support.command import run
from support.zarr_trees import add, opened, read, spec_for, write

import chunkwright as cw
from chunkwright.engine.routes import open_access
from chunkwright.errors import (
    BusyError,
    CorruptError,
    ExistsError,
    FileError,
    FormatError,
    MissingFileError,
    OptionError,
    PermissionDeniedError,
    UnsupportedError,
)
from chunkwright.formats.opening import open_bytes
from chunkwright.formats.zarr.opening import is_zarr, recover_zarr
from chunkwright.formats.zarr.tree import open_zarr
from chunkwright.storage.remote.bucket import Bucket

VALUES = np.arange(1, 49, dtype="f4").reshape(6, 8)


def stock(s3, mode="r", **options):
    store = zarr.storage.ObjectStore(s3.client(), read_only=mode == "r")
    return zarr.open_group(store, mode=mode, **options)


def upload(url, values, mode="x", chunks=(3, 8), **options):
    with opened(url, mode, **options) as tree:
        add(tree, "/a", values, chunks)


def values_at(url):
    with opened(url) as tree:
        return read(tree, "/a").tolist()


@contextmanager
def outage(after):
    """From the change numbered `after` on, nothing reaches the server: the writer is as if dead."""
    changes, request = itertools.count(), Bucket._request
    down = threading.Event()

    def failing(self, verb, key, *rest):
        if verb in ("write", "delete") and next(changes) >= after:
            down.set()
        if down.is_set():
            raise FileError("the network is down.")
        return request(self, verb, key, *rest)

    with pytest.MonkeyPatch.context() as patch, suppress(FileError):
        patch.setattr(Bucket, "_request", failing)
        yield down


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_python_reads_what_we_upload(s3, zarr_format):
    name, text = "caf\u00e9 [1] 100% #?+", np.array(["a", "\u03b2\u03b2", ""], "T")
    shards = (6, 4) if zarr_format == 3 else None
    with opened(s3.url, "x", zarr_format=zarr_format) as tree:
        tree.create_group("/g")
        add(tree, f"/g/{name}", VALUES, (2, 2), compression="zstd", shards=shards)
        add(tree, "/text", text, (2,))
        assert not is_zarr(s3.url)
    for consolidated in True, False:
        group = stock(s3, use_consolidated=consolidated)
        assert (group["g"][name][...] == VALUES).all()
        assert (group["text"][...] == text).all()
    assert not [key for key in s3.listing() if "chunkwright" in key]
    with opened(s3.url) as tree:
        assert [entry.path for entry in tree.walk()] == ["/", "/g", f"/g/{name}", "/text"]


@pytest.mark.parametrize("index", [None, "start", "end"])
def test_we_read_what_zarr_python_uploaded(s3, index):
    shards = index and {"shape": (4, 4), "index_location": index}
    options = {"shape": (6, 8), "dtype": "f4", "chunks": (2, 2), "shards": shards}
    array = stock(s3, "w").create_array("a", **options)
    array[1:4, 3:] = VALUES[1:4, 3:]
    with opened(s3.url) as tree:
        for library in False, True:
            assert (read(tree, "/a", library=library) == array[...]).all()
        assert len(tree.backing("/a").stored()) == 6
    with opened(f"{s3.url}/a/") as tree:
        assert open_access(tree.backing("/")).read((2, 5)) == VALUES[2, 5]


def test_an_hdf5_object_is_a_byte_source_whose_chunks_come_together(s3, proxy, tmp_path):
    values = np.arange(64_000, dtype="f4").reshape(64, 1000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(1, 1000))
    s3.client().put("a.h5", (tmp_path / "a.h5").read_bytes())
    with closing(open_bytes(Bucket(s3.url).source("a.h5"))) as tree:
        assert list(tree.inputs()) == [f"{s3.url}/a.h5"]
        assert (read(tree, "/a") == values).all()
        coords, requests = (backing := tree.backing("/a")).stored(), []
        proxy.fault = requests.append
        assert b"".join(backing.fetch(coords).payloads) == values.tobytes()
        assert len(requests) == 1
        s3.client().put("a.h5", (tmp_path / "a.h5").read_bytes()[:-1] + b"\1")
        with pytest.raises(FileError, match="was replaced"):
            backing.fetch(coords)


def test_the_command_rechunks_to_within_and_from_s3(s3, tmp_path):
    with opened(tmp_path / "a.zarr", "x") as tree:
        add(tree, "/a", VALUES, (1, 8), dims=("y", "x"), compression="zstd")
    run("rechunk", tmp_path / "a.zarr", s3.url, "--chunks", "y=3,x=2", "--shards", "y=6,x=4")
    assert stock(s3)["a"].shards == (6, 4)
    assert "--overwrite" in run("rechunk", tmp_path / "a.zarr", s3.url, expect=1).stderr
    run("rechunk", s3.url, s3.url, "--zarr-format", "2", "--overwrite", "--verify")
    assert (stock(s3, zarr_format=2)["a"][...] == VALUES).all()
    run("rechunk", s3.url, tmp_path / "a.nc")
    run("verify", s3.url, tmp_path / "a.nc")


@pytest.mark.parametrize("nbytes", [0, 10])
def test_a_truncated_shard_is_named(s3, nbytes):
    stock(s3, "w").create_array("a", data=VALUES, chunks=(2, 2), shards=(6, 8))
    s3.client().put("a/c/0/0", bytes(nbytes))
    with pytest.raises(CorruptError, match="shard 'a/c/0/0'"):
        values_at(s3.url)


def test_a_failed_job_removes_what_it_wrote(s3):
    with pytest.raises(KeyboardInterrupt), opened(s3.url, "x") as tree:
        add(tree, "/a", VALUES, (3, 8))
        assert "a/c/0/0" in s3.listing()
        raise KeyboardInterrupt
    assert s3.listing() == []


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_upload_cut_short_anywhere_is_absent_or_whole_and_can_be_run_again(s3, zarr_format):
    for step in itertools.count():
        url = f"{s3.url}/{step}"
        with outage(step) as down:
            upload(url, VALUES, zarr_format=zarr_format)
        if not down.is_set():
            break
        if is_zarr(url):
            assert values_at(url) == VALUES.tolist()
            continue
        with pytest.raises((FormatError, MissingFileError), match=r"unfinished|no Zarr store"):
            values_at(url)
        with opened(url, "x") as tree:
            tree.create_array("/a", spec_for(VALUES, (3, 8)))
        assert s3.listing(step) == ["a/zarr.json", "zarr.json"]
    assert step > 5


def test_an_overwrite_cut_short_anywhere_loses_neither_store(s3):
    outcomes = []
    for step in itertools.count():
        url = f"{s3.url}/{step}"
        upload(url, VALUES, chunks=(2, 8))
        with outage(step) as down:
            upload(url, -VALUES, "w")
        seen = values_at(url)
        outcomes.append([VALUES.tolist(), (-VALUES).tolist()].index(seen))
        recover_zarr(url)
        assert values_at(url) in (seen, (-VALUES).tolist())
        assert len(s3.listing(step)) == (5 if values_at(url) == VALUES.tolist() else 4)
        if not down.is_set():
            break
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 4


def test_a_store_can_replace_its_own_source(s3):
    upload(s3.url, VALUES)
    with opened(s3.url, "w") as tree:
        add(tree, "/a", np.array(values_at(s3.url)) + 1, (6, 2))
    assert (stock(s3)["a"][...] == VALUES + 1).all()


def test_a_resumable_upload_keeps_its_chunks(s3):
    with pytest.raises(KeyboardInterrupt), opened(s3.url, "x", resumable=True) as tree:
        tree.create_array("/a", spec_for(VALUES, (3, 8)))
        write(tree, "/a", VALUES[:3])
        raise KeyboardInterrupt
    with opened(s3.url, "x", resumable=True) as tree:
        tree.create_array("/a", spec_for(VALUES, (3, 8)))
        write(tree, "/a", VALUES[3:], (3, 0))
    assert (stock(s3)["a"][...] == VALUES).all()


def test_what_is_there_is_not_touched_unasked(s3):
    s3.client().put("papers/thesis.tex", b"three years")
    upload(f"{s3.url}/a.zarr", VALUES)
    before = s3.listing()
    for place, mode, error, message in [
        ("papers", "w", ExistsError, "other than a Zarr store"),
        ("a.zarr", "x", ExistsError, "--overwrite"),
        ("a.zarr", "r+", UnsupportedError, "in place"),
        ("a.zarr", "a", UnsupportedError, "in place"),
        ("a", "r", MissingFileError, "no Zarr store"),
        ("a.zarr/../papers", "w", OptionError, "no place in a bucket"),
    ]:
        with pytest.raises(error, match=message):
            open_zarr(f"{s3.url}/{place}", mode)
    assert s3.listing() == before


def test_a_second_writer_is_refused_and_so_is_a_change_after_the_commit(s3):
    with opened(s3.url, "x") as tree:
        with pytest.raises(BusyError, match="may still be at work"):
            open_zarr(s3.url, "w")
        add(tree, "/a", VALUES, (3, 8))
        tree.transaction.commit()
        with pytest.raises(UnsupportedError, match="in place"):
            write(tree, "/a", -VALUES)
    assert values_at(s3.url) == VALUES.tolist()


def test_a_backing_works_after_fork_and_pickles_without_the_keys(s3):
    upload(s3.url, VALUES)
    with opened(s3.url) as tree:
        assert (read(tree, "/a") == VALUES).all()

        def work():
            upload(f"{s3.url}/copy", read(tree, "/a"))
            with pytest.raises(MissingFileError, match="no such bucket"):
                values_at("s3://absent/a.zarr")

        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(10)
        child.kill()
        assert child.exitcode == 0
        assert values_at(f"{s3.url}/copy") == VALUES.tolist()
        pickled = pickle.dumps(tree.backing("/a"))
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickled
    assert (open_access(pickle.loads(pickled)).read(...) == VALUES).all()


def test_keys_come_from_a_profile(s3, tmp_path, monkeypatch):
    upload(s3.url, VALUES)
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    (tmp_path / "keys").write_text("[lab]\n" + "".join(f"{n} = {os.environ[n]}\n" for n in names))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in names:
        monkeypatch.delenv(name)
    assert values_at(s3.url) == VALUES.tolist()
    monkeypatch.setenv("AWS_PROFILE", "lob")
    with pytest.raises(OptionError, match="Did you mean 'lab'"):
        values_at(s3.url)


def test_a_missing_bucket_and_a_wrong_key_are_told_apart(s3, monkeypatch):
    with pytest.raises(MissingFileError, match="no such bucket"):
        values_at("s3://absent/a.zarr")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(PermissionDeniedError, match="AWS_SECRET_ACCESS_KEY"):
        values_at(s3.url)


def test_retries_are_bounded(s3, monkeypatch):
    asked = []

    class Overloaded(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
        try:
            with pytest.raises(FileError, match=r"cannot read .*503"):
                values_at(s3.url)
        finally:
            server.shutdown()
    assert len(asked) == 3


def test_files_that_are_no_part_of_zarr_go_up_and_come_back(s3, tmp_path):
    with opened(tmp_path / "a.zarr", "x") as tree:
        add(tree, "/a", VALUES, (1, 8))
    (tmp_path / "a.zarr/README").write_text("hello")
    run("rechunk", tmp_path / "a.zarr", s3.url)
    run("rechunk", s3.url, tmp_path / "b.zarr")
    assert (tmp_path / "b.zarr/README").read_text() == "hello"


def test_an_absent_file_is_not_taken_for_a_store(s3):
    assert "no file at" in run("inspect", f"{s3.url}/a.nc", expect=1).stderr


def test_names_are_keys_as_they_are_spelled(s3, tmp_path):
    names = ["é ü", "50%", "a%20b", "#1", "a[0]", "x*y?", "a+b", "{~}"]
    with cw.open(tmp_path / "a.zarr", "w") as file:
        for number, name in enumerate(names):
            file[f"{name}/{name}"] = VALUES + number
    cw.rechunk(tmp_path / "a.zarr", s3.url, chunks=(2, 2))
    assert cw.verify(tmp_path / "a.zarr", s3.url)
    for number, name in enumerate(names):
        assert (stock(s3)[f"{name}/{name}"][...] == VALUES + number).all()
