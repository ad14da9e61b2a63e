"""A real S3 server on loopback, for any test that asks for `s3`."""

import itertools
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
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
