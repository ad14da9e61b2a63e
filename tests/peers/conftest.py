"""A real S3 server on loopback, for any test that asks for `s3`."""

import itertools
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "tests"
_INSTALLED = Path(__file__).resolve().parents[2] / ".peers" / "s3" / "bin"
_prefixes = itertools.count()


class S3Place(NamedTuple):
    url: str
    """An empty prefix: s3://BUCKET/PREFIX."""
    endpoint: str

    def client(self, folder=""):
        """obstore's own store for a folder under the prefix, which zarr-python can wrap."""
        from obstore.store import S3Store

        return S3Store.from_url(
            f"{self.url}/{folder}".rstrip("/"),
            endpoint=self.endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
        )

    def listing(self, folder=""):
        return sorted(entry["path"] for page in self.client(folder).list() for entry in page)


class _Relayed(BaseHTTPRequestHandler):
    """A request on its way to the server. If `fault` returns true, it has answered instead."""

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):
            if not self.server.fault(self):
                self.reply(*self.forward())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    @property
    def writes_chunk(self):
        return self.command == "PUT" and "/c/" in self.path

    def forward(self):
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            reply = connection.getresponse()
            return reply.status, reply.read(), dict(reply.headers)

    def reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if name not in ("Transfer-Encoding", "Connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def refuse(self, status, code, headers=()):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return self.reply(status, body.encode(), headers)


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _await_bucket(server, endpoint, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), opener.open(f"{endpoint}/minio/health/cluster", timeout=2):
            return
        time.sleep(0.1)
    pytest.fail(f"the S3 server did not start:\n{log.read_text()}")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    program = shutil.which("minio", path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("there is no minio server; `make test-peers` installs one")
    home, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{_free_port()}"
    (home / "data" / BUCKET).mkdir(parents=True)
    settings = {
        "HOME": str(home),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [program, "server", "--quiet", "--address", address, home / "data"]
    with (
        open(home / "log", "w") as log,
        subprocess.Popen(command, env=settings, stdout=log, stderr=log) as server,
    ):
        try:
            _await_bucket(server, f"http://{address}", home / "log")
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """Every AWS service is this server, here and in child processes."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return S3Place(f"s3://{BUCKET}/{next(_prefixes)}", s3_endpoint)


@pytest.fixture
def proxy(s3, monkeypatch):
    """It stands before the server. Set its `fault` to a function of the request."""
    with _Proxy(("127.0.0.1", 0), _Relayed) as server:
        server.upstream, server.fault = s3.endpoint.removeprefix("http://"), lambda request: False
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
