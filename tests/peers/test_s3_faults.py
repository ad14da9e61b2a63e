"""Amazon's documented faults, made by a proxy before a real server."""

import itertools
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.buckets import VALUES, stock_values, upload

import chunkwright as cw
from chunkwright.errors import FileError, PermissionDeniedError
from chunkwright.storage.remote import bucket as buckets
from chunkwright.storage.remote import requests
from chunkwright.system import errands


@pytest.fixture
def clock(monkeypatch):
    """Each pause between attempts passes at once, and counts as a minute."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(requests, "time", clock)
    monkeypatch.setattr(errands, "pause", lambda _: setattr(clock, "seconds", clock.seconds + 60))
    return clock


@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (400, "RequestTimeout")])
def test_a_job_outlasts_minutes_of_refusals(s3, proxy, clock, status, code):
    proxy.fault = lambda r: r.writes_chunk and clock.seconds < 300 and r.refuse(status, code)
    upload(s3.url)
    assert clock.seconds >= 300
    assert stock_values(s3) == VALUES.tolist()


def test_a_server_that_stays_busy_ends_the_job(s3, proxy, clock):
    proxy.fault = lambda r: r.writes_chunk and r.refuse(400, "RequestTimeout")
    with pytest.raises(FileError, match="stayed busy"):
        upload(s3.url)
    assert s3.listing() == []


@pytest.mark.parametrize("fault", ["timeout", "lost answer"])
def test_every_kind_of_request_can_be_repeated(s3, proxy, clock, fault):
    seen = set()

    def fail_once(request):
        if (this := (request.command, request.path, request.body)) in seen:
            return False
        seen.add(this)
        if fault == "lost answer":
            request.forward()
        return request.refuse(400, "RequestTimeout")

    proxy.fault = fail_once
    upload(s3.url)
    seen.clear()
    upload(s3.url, -VALUES)
    assert stock_values(s3) == (-VALUES).tolist()
    assert len(s3.listing()) == 4


def test_a_listing_goes_on_from_where_it_failed(s3, proxy, clock):
    keys = [f"{number:04}" for number in range(1005)]
    buckets.Bucket(s3.url).put_many([(key, []) for key in keys])
    proxy.fault = lambda r: "continuation-token" in r.path and r.refuse(400, "RequestTimeout")
    assert [key for key, _ in buckets.Bucket(s3.url).sizes("")] == keys
    assert clock.seconds
    buckets.Bucket(s3.url).clear("")
    assert s3.listing() == []


def test_a_silent_server_is_asked_again(s3, proxy, monkeypatch):
    monkeypatch.setattr(requests, "_SILENCE_SECONDS", 1)
    count = itertools.count()
    proxy.fault = lambda r: r.writes_chunk and next(count) == 0 and not time.sleep(1.5)
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


def test_a_wrong_endpoint_is_not_waited_for(s3, clock, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(FileError, match="AWS_ENDPOINT_URL"):
            upload(s3.url)
    assert clock.seconds == 0


def test_a_key_too_large_for_one_copy_is_copied_in_parts(s3, proxy, monkeypatch):
    monkeypatch.setattr(buckets, "_LARGEST_COPY_NBYTES", 5 * 2**20)
    values, ranges = np.arange(1_500_000), []
    upload(s3.url)

    def note_copies(request):
        if request.writes_chunk and "x-amz-copy-source" in request.headers:
            ranges.append(request.headers["x-amz-copy-source-range"])

    proxy.fault = note_copies
    upload(s3.url, values, chunks=values.shape, compression="none")
    assert len(ranges) == 3 and all(ranges)
    assert stock_values(s3) == values.tolist()


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_the_buckets_own_region_is_found(s3, proxy, status, code):
    def redirect(request):
        right = "/eu-north-1/" in request.headers.get("Authorization", "")
        return not right and request.refuse(status, code, {"x-amz-bucket-region": "eu-north-1"})

    proxy.fault = redirect
    upload(s3.url)
    assert stock_values(s3) == VALUES.tolist()


@pytest.mark.parametrize("protected", [b"", b"/a/"])
def test_a_missing_right_to_delete_is_found_while_the_old_store_is_whole(s3, proxy, protected):
    def forbid(request):
        deletes = "delete" in request.path and protected in request.body
        aside = protected and b".chunkwright" in request.body
        return deletes and not aside and request.refuse(403, "AccessDenied")

    upload(s3.url)
    before, proxy.fault = s3.listing(), forbid
    with pytest.raises(PermissionDeniedError, match="s3:DeleteObject"):
        upload(s3.url, -VALUES)
    assert s3.listing() == before
    assert stock_values(s3) == VALUES.tolist()


@pytest.mark.parametrize("archived", ["/a/c/1", "/new/a/c/1"])
def test_an_archived_object_is_named_while_the_old_store_is_whole(s3, proxy, archived):
    def freeze(request):
        read = request.path if request.command == "GET" else request.headers["x-amz-copy-source"]
        return (read or "").endswith(archived) and request.refuse(403, "InvalidObjectState")

    upload(s3.url)
    before, proxy.fault = s3.listing(), freeze
    with pytest.raises(FileError, match=r"archived.*Restore"):
        cw.rechunk(s3.url, s3.url, chunks=(2,), overwrite=True)
    assert s3.listing() == before
    assert stock_values(s3) == VALUES.tolist()
