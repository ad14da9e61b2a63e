"""A web server on loopback that serves ranges of files, counts what it sends, and can misbehave.

with WebServer(folder, latency=0.03) as server:
    cw.open(server.url("maps.nc"))
    print(len(server.requests), server.sent_nbytes)
"""

import os
import re
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

_BURST_NBYTES = 2**18


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.name, _, self.query = self.path.lstrip("/").partition("?")
        self.name = unquote(self.name)
        self.server.note(self)
        time.sleep(self.server.latency)
        if not self.server.fault(self):
            self.reply(*self.usual())

    do_GET = do_HEAD = do_PUT = answer

    def usual(self, *, ranges=True):
        """The status, body and headers that a good server would send."""
        path = self.server.root / self.name
        if ".." in Path(self.name).parts or not path.is_file():
            return 404, b"", {}
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            nbytes = status.st_size
            headers = {
                "ETag": f'"{status.st_ino}-{status.st_mtime_ns}"',
                "Last-Modified": formatdate(status.st_mtime, usegmt=True),
            }
            asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
            if not (asked and ranges):
                return 200, file.read(), headers
            if asked[1]:
                start, last = int(asked[1]), min(int(asked[2] or nbytes), nbytes - 1)
            else:
                start, last = max(nbytes - int(asked[2]), 0), nbytes - 1
            if start > last:
                return 416, b"", {"Content-Range": f"bytes */{nbytes}"}
            headers["Content-Range"] = f"bytes {start}-{last}/{nbytes}"
            return 206, os.pread(file.fileno(), last + 1 - start, start), headers

    def reply(self, status, body=b"", headers=()):
        """A Content-Length that is None, or is not the true one, also ends the connection."""
        headers = {"Content-Length": len(body), **dict(headers)}
        self.close_connection |= headers["Content-Length"] != len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) if self.command == "GET" else 0, _BURST_NBYTES):
            burst = memoryview(body)[start : start + _BURST_NBYTES]
            if self.server.rate:
                time.sleep(len(burst) / self.server.rate)
            self.server.sent.append(len(burst))
            self.wfile.write(burst)
        return True


class WebServer(ThreadingHTTPServer):
    """Each request waits `latency` seconds, and each connection carries `rate` bytes a second.

    Set `fault` to a function of a Request. If it returns true, it has answered.
    """

    request_queue_size = 512

    def __init__(self, root, latency=0, rate=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.root, self.latency, self.rate = Path(root), latency, rate
        self.fault = lambda request: False
        self.reset()

    def reset(self):
        self.requests, self.sent, self._arrivals = [], [], []

    def note(self, request):
        self.requests.append((request.name, request.headers.get("Range")))
        self._arrivals.append(time.monotonic())

    @property
    def sent_nbytes(self):
        return sum(self.sent)

    @property
    def rounds(self):
        """The longest chain of requests in which each could have waited for the one before."""
        count, free_at = 0, 0
        for arrival in sorted(self._arrivals):
            if arrival >= free_at:
                count, free_at = count + 1, arrival + self.latency
        return count

    def url(self, name=""):
        return f"http://127.0.0.1:{self.server_port}/{quote(str(name))}"

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
