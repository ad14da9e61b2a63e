"""One writer for each place on S3, which destroys only what is its to replace."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.buckets import VALUES, stock_values, upload

import chunkwright as cw
from chunkwright.commit.upload import claim
from chunkwright.errors import BusyError, ExistsError, FileError
from chunkwright.formats.zarr.opening import recover_zarr

RECORD = ".chunkwright/upload.json"


@pytest.fixture(autouse=True)
def brief_claims(monkeypatch):
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 0.3)
    monkeypatch.setattr(claim, "_CHECK_SECONDS", 0.05)


def leave_record(s3, **fields):
    record = {"version": 1, "state": "direct", "token": "0", "host": "elsewhere", "pid": 1}
    s3.client().put(RECORD, json.dumps(record | fields).encode())


@pytest.mark.parametrize("place", ["empty", "store", "unfinished"])
def test_of_two_writers_that_begin_at_once_one_is_refused(s3, proxy, place):
    if place == "store":
        upload(s3.url)
    elif place == "unfinished":
        leave_record(s3)
    meeting, arrived, first_is_in = threading.Barrier(2), [], threading.Event()

    def hold_claims(request):
        if request.command == "PUT" and len(arrived) < 2:
            arrived.append(request)
            if meeting.wait(20):
                first_is_in.wait(20)

    proxy.fault = hold_claims
    with ThreadPoolExecutor() as pool:
        openings = [pool.submit(cw.open, s3.url, "w") for _ in range(2)]
        for opening in openings:
            opening.add_done_callback(lambda _: first_is_in.set())
    winner, loser = sorted(openings, key=lambda opening: opening.exception() is not None)
    assert isinstance(loser.exception(), BusyError)
    with winner.result() as file:
        file.create_array("a", data=-VALUES, chunks=(4,))
    assert stock_values(s3) == (-VALUES).tolist()
    assert len(s3.listing()) == 4


def test_a_writer_that_was_taken_over_neither_writes_nor_cleans_up(s3):
    with pytest.raises(BusyError, match="taken it over"), cw.open(s3.url, "x") as slow:
        array = slow.create_array("a", data=VALUES, chunks=(4,))
        leave_record(s3)
        upload(s3.url, -VALUES)
        array[...] = VALUES
    assert stock_values(s3) == (-VALUES).tolist()


def test_a_live_writer_on_another_machine_is_not_taken_over(s3, monkeypatch):
    monkeypatch.setattr(claim, "_RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 30)
    with cw.open(s3.url, "x") as file:
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        monkeypatch.setattr(claim, "_HELD_HERE", set())
        with pytest.raises(BusyError, match="may still be at work"):
            upload(s3.url, -VALUES)
        file["a"] = VALUES
    assert stock_values(s3) == VALUES.tolist()


def test_a_claim_that_is_not_renewed_lapses(s3):
    leave_record(s3, version=2, pid_space="", renewed=2e10)
    s3.client().put("a/c/7", b"left over")
    upload(s3.url, mode="x")
    assert len(s3.listing()) == 4


def test_an_upload_with_a_version_1_record_is_resumed(s3, proxy, tmp_path):
    upload(tmp_path / "a.zarr")
    proxy.fault = lambda r: r.command == "PUT" and "zarr.json" in r.path and r.refuse(400, "No")
    with pytest.raises(FileError):
        cw.rechunk(tmp_path / "a.zarr", s3.url, chunks=(2,), resume=True)
    s3.client().delete([key for key in s3.listing() if "receipts" in key])
    s3.client().put("a/zarr.json", b"{}")
    leave_record(s3)
    with pytest.raises(BusyError):
        cw.rechunk(tmp_path / "a.zarr", s3.url, chunks=(2,))
    proxy.fault = lambda request: request.writes_chunk and request.refuse(400, "WrittenTwice")
    cw.rechunk(tmp_path / "a.zarr", s3.url, chunks=(2,), resume=True)
    assert stock_values(s3) == VALUES.tolist()
    assert len(s3.listing()) == 6


def test_a_replacement_with_a_version_1_record_is_finished(s3):
    upload(s3.url)
    upload(f"{s3.url}/.chunkwright/new", -VALUES)
    leave_record(s3, state="replacing")
    assert recover_zarr(s3.url)
    assert stock_values(s3) == (-VALUES).tolist()
    assert len(s3.listing()) == 4


def test_a_server_without_conditional_writes_still_serves(s3, proxy):
    def refuse_conditions(request):
        conditional = "If-Match" in request.headers or "If-None-Match" in request.headers
        return conditional and request.refuse(501, "NotImplemented")

    proxy.fault = refuse_conditions
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


def test_a_file_named_like_metadata_does_not_make_a_store(s3):
    for key in "zarr.json", "thesis.tex", "drafts/2024":
        s3.client().put(key, b"{}")
    with pytest.raises(ExistsError, match="Zarr"):
        upload(s3.url)
    assert len(s3.listing()) == 3


def test_replacing_a_store_spares_a_file_that_appeared_meanwhile(s3):
    upload(s3.url, chunks=(1,))
    with cw.open(s3.url, "w") as file:
        file.create_array("a", data=VALUES, chunks=(4,))
        s3.client().put("a/notes.txt", b"mine")
    assert s3.listing() == ["a/c/0", "a/c/1", "a/notes.txt", "a/zarr.json", "zarr.json"]


@pytest.mark.parametrize("key", ["a/c/0", "late/zarr.json"])
def test_a_store_that_was_changed_meanwhile_is_not_replaced(s3, key):
    upload(s3.url)
    before = s3.listing()
    with pytest.raises(BusyError, match="changed it meanwhile"), cw.open(s3.url, "w") as file:
        file.create_array("b", data=VALUES)
        s3.client().put(key, b"theirs")
    assert s3.listing() == sorted({*before, key})


def test_a_failed_job_spares_a_store_that_appeared_below_it(s3):
    with pytest.raises(KeyboardInterrupt), cw.open(s3.url, "x") as file:
        file["a"] = VALUES
        upload(f"{s3.url}/inner")
        raise KeyboardInterrupt
    assert len(s3.listing()) == len(s3.listing("inner")) == 4


def test_a_failed_job_removes_the_other_files_that_it_carried(s3, proxy, tmp_path):
    upload(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/README").write_text("hello")
    last = f"{s3.url.removeprefix('s3:/')}/zarr.json"
    proxy.fault = lambda r: (r.command, r.path) == ("PUT", last) and r.refuse(400, "No")
    with pytest.raises(FileError):
        cw.rechunk(tmp_path / "a.zarr", s3.url)
    assert s3.listing() == []
