"""Servers that change a file, ignore ranges, redirect, cut replies, throttle or refuse."""

import itertools
import os
import shutil
import signal
import ssl
import subprocess

import h5py
import numpy as np
import pytest
import zarr
from support.web import WebServer

import chunkwright as cw
from chunkwright.errors import BusyError, FileError, PermissionDeniedError


def read(url, key=..., **options):
    with cw.open(url, storage_options=options) as file:
        return file["a"][key]


def without(*names, ranges=True):
    def fault(request):
        status, body, headers = request.usual(ranges=ranges)
        return request.reply(status, body, headers | dict.fromkeys(names))

    return fault


def replace_maps(folder):
    """With a file of the same size and layout, which is a minute younger."""
    shutil.copy(folder / "maps.nc", new := folder / "new.nc")
    with h5py.File(new, "r+") as file:
        file["a"][39] = 0
    os.utime(new, (later := new.stat().st_mtime + 60, later))
    new.replace(folder / "maps.nc")


@pytest.mark.parametrize("hidden", [(), ("ETag",)])
def test_a_file_that_is_replaced_is_never_mixed(web, maps, tmp_path, hidden):
    web.fault = without(*hidden)
    with cw.open(web.url("maps.nc")) as file:
        assert np.array_equal(file["a"][20], maps[20])
        replace_maps(tmp_path)
        with pytest.raises(FileError, match="was replaced while"):
            file["a"][39]
    assert not read(web.url("maps.nc"), 39).any()


@pytest.mark.slow
def test_a_copy_of_a_file_that_is_replaced_at_any_moment_is_whole_or_absent(web, maps, tmp_path):
    shutil.copy(tmp_path / "maps.nc", tmp_path / "first.nc")
    cw.rechunk(web.url("maps.nc"), tmp_path / "trial.nc")
    for moment in range(1, len(web.requests)):
        shutil.copy(tmp_path / "first.nc", tmp_path / "maps.nc")
        numbers = itertools.count()
        web.fault = lambda _: next(numbers) == moment and replace_maps(tmp_path)  # noqa: B023
        with pytest.raises(BusyError, match="was changed"):
            cw.rechunk(web.url("maps.nc"), tmp_path / "copy.nc")
        assert not (tmp_path / "copy.nc").exists()


@pytest.mark.parametrize("hidden", [(), ("Content-Length", "ETag")])
def test_a_server_that_ignores_ranges_sends_the_file_once(web, maps, tmp_path, hidden):
    web.fault = without(*hidden, ranges=False)
    with cw.open(web.url("maps.nc")) as file:
        assert all(np.array_equal(file["a"][step], maps[step]) for step in range(40))
    assert len(web.requests) == 2
    cw.rechunk(web.url("maps.nc"), tmp_path / "copy.nc")
    assert cw.verify(tmp_path / "maps.nc", tmp_path / "copy.nc")
    zarr.create_array(tmp_path / "b.zarr", data=maps[:2], chunks=(1, 8, 128), shards=(1, 64, 128))
    with cw.open(web.url("b.zarr")) as file:
        assert np.array_equal(file["/"][:, 9], maps[:2, 9])


def test_a_server_that_sends_another_range_is_not_believed(web, maps):
    def fault(request):
        if request.headers["Range"] and not request.headers["Range"].startswith("bytes=0-"):
            request.headers.replace_header("Range", "bytes=0-99999")

    web.fault = fault
    assert np.array_equal(read(web.url("maps.nc")), maps)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_redirect_is_followed_without_the_login(web, maps, tmp_path, ranges):
    logins = []
    with WebServer(tmp_path) as other:
        serve = without(ranges=ranges)
        other.fault = lambda r: logins.append(r.headers["Authorization"]) or serve(r)
        web.fault = lambda r: r.reply(307, b"", {"Location": other.url("maps.nc") + "?sig=1"})
        values = read(web.url("latest"), headers={"Authorization": "Bearer dummy"})
    assert np.array_equal(values, maps)
    assert set(logins) == {None}


def test_a_loop_of_redirects_is_named(web, clock):
    web.fault = lambda request: request.reply(302, b"", {"Location": request.path})
    with pytest.raises(FileError, match="redirects"):
        read(web.url("maps.nc"))


def cut(request, ranges=True):
    status, body, headers = request.usual(ranges=ranges)
    return request.reply(status, body[: len(body) // 2], headers | {"Content-Length": len(body)})


FAULTS = {
    "short": cut,
    "whole and short": lambda request: cut(request, ranges=False),
    "429": lambda request: request.reply(429),
    "503": lambda request: request.reply(503),
}


@pytest.mark.parametrize("name", ["short", "429", "503"])
@pytest.mark.slow
def test_a_passing_fault_is_outlasted(web, maps, clock, name):
    numbers = itertools.count()
    web.fault = lambda request: next(numbers) in (0, 2, 3) and FAULTS[name](request)
    assert np.array_equal(read(web.url("maps.nc")), maps)


@pytest.mark.parametrize(
    ("name", "words"), [("short", "short"), ("whole and short", "short"), ("429", "stayed busy")]
)
def test_a_lasting_fault_is_named(web, maps, clock, name, words):
    web.fault = FAULTS[name]
    with pytest.raises(FileError, match=words):
        read(web.url("maps.nc"), retry_config={"max_retries": 0})


def write_groups(path):
    """Each group's metadata lies past the values before it, and so takes a request."""
    with h5py.File(path, "w") as file:
        for number in range(4):
            file[f"group{number}/a"] = np.full(50_000, number)
            file[f"group{number}"].attrs["title"] = f"number {number}"


@pytest.mark.parametrize("job", ["copy.h5", "copy.zarr", "verify"])
@pytest.mark.slow
def test_a_refusal_at_any_moment_is_not_taken_for_damage(web, tmp_path, job):
    def run():
        if job == "verify":
            assert cw.verify(web.url("a.h5"), tmp_path / "a.h5")
        else:
            cw.rechunk(web.url("a.h5"), tmp_path / job, overwrite=True)

    write_groups(tmp_path / "a.h5")
    run()
    for moment in range(2, len(web.requests) - 1):
        numbers = itertools.count()
        web.fault = lambda r: next(numbers) == moment and r.reply(403)  # noqa: B023
        with pytest.raises(PermissionDeniedError):
            run()


def test_a_login_that_expires_during_a_copy_is_named(web, maps, tmp_path):
    web.fault = lambda request: len(web.requests) > 2 and request.reply(403)
    with pytest.raises(PermissionDeniedError, match="expired"):
        cw.rechunk(web.url("maps.nc"), tmp_path / "copy.nc")


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_busy_server(web, tmp_path, clock):
    write_groups(tmp_path / "a.h5")
    with cw.open(web.url("a.h5")) as file:
        web.fault = lambda request: os.kill(os.getpid(), signal.SIGINT) or request.reply(429)
        with pytest.raises(KeyboardInterrupt):
            file["group3/a"]
    assert clock.seconds == 0


def test_a_handle_outlives_a_failed_request_for_metadata(web, tmp_path):
    write_groups(tmp_path / "a.h5")
    with cw.open(web.url("a.h5")) as file:
        web.fault = lambda request: request.reply(403)
        with pytest.raises(PermissionDeniedError):
            file["group3/a"][5]
        web.fault = lambda request: False
        assert file["group3/a"][5] == 3


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_never_fill(web, maps, tmp_path, status):
    zarr.create_array(tmp_path / "b.zarr", data=maps[:2], chunks=(1, 64, 128))
    with cw.open(web.url("maps.nc")) as file, cw.open(web.url("b.zarr")) as store:
        arrays = file["a"], store["/"]
        web.fault = lambda request: request.reply(status)
        for array in arrays:
            with pytest.raises(PermissionDeniedError, match=str(status)):
                array[-1]
    with pytest.raises(PermissionDeniedError, match=r"maps\.nc"):
        read(web.url("maps.nc"))


@pytest.mark.parametrize("answer", [(403, b""), (200, b"<html>Index of /cube</html>")])
def test_a_store_opens_whatever_is_said_of_its_folder(web, tmp_path, answer):
    zarr.create_array(tmp_path / "cube", data=np.arange(3))
    web.fault = lambda request: request.name == "cube" and request.reply(*answer)
    with cw.open(web.url("cube")) as file:
        assert file["/"][...].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_https_checks_the_certificate(maps, tmp_path, clock):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    words += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    command = [*words.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = WebServer(tmp_path)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url("maps.nc").replace("http:", "https:")
        with pytest.raises(FileError, match="certificate is not trusted"):
            read(url, retry_config={"max_retries": 0})
        assert np.array_equal(read(url, root_certificate=certificate.read_bytes()), maps)
