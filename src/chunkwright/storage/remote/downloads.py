"""Whole copies of objects on a web server that does not serve ranges.

obstore refuses such replies, and those whose length is not given, so urllib fetches them.
"""

import hashlib
import math
import os
import re
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from chunkwright.model.bytes import Range
from chunkwright.model.messages import file_errors, warn
from chunkwright.model.units import MiB
from chunkwright.storage.file import LocalFile
from chunkwright.storage.keys import Excerpt, clipped
from chunkwright.storage.locations import Url, url_of
from chunkwright.storage.remote.settings import is_true, settings_of

_KEPT_COPIES = 16
_QUIET_NBYTES = 256 * MiB
_NO_RANGES = re.compile(
    r"RangeNotSupported|NotPartial|MissingContentLength|UnexpectedRange|NoContentRange"
    r"|non-partial response|Range request not supported|Content-Length Header missing"
)


def lacks_ranges(error: Exception) -> bool:
    """Whether obstore has refused a reply for not being the range that it asked for."""
    return _NO_RANGES.search(str(error)) is not None


class Downloads:
    """The latest copies, in temporary files that have no name."""

    def __init__(self) -> None:
        self.needed = False
        """The server has ignored a range, so there is no point in asking it for more."""
        self._copies: OrderedDict[str, tuple[LocalFile, str]] = OrderedDict()
        self._lock = threading.Lock()

    def excerpt(self, location: str, wanted: Range) -> Excerpt:
        with self._lock:
            self.needed = True
            if location not in self._copies:
                self._copies[location] = download(location)
                if len(self._copies) > _KEPT_COPIES:
                    self._copies.popitem(last=False)
            copy, tag = self._copies[location]
        return Excerpt([copy.read(*clipped(wanted, copy.nbytes))], copy.nbytes, (tag, copy.nbytes))


def download(location: str, limit: float = math.inf) -> tuple[LocalFile, str]:
    """A copy, which stops once it has passed `limit` bytes, and its tag or else a digest."""
    digest, nbytes = hashlib.sha256(), 0
    with _reply(location) as reply, tempfile.TemporaryFile() as file:
        while nbytes <= limit and (block := reply.read(MiB)):
            with file_errors(f"keep a copy of {location!r} in {tempfile.gettempdir()!r}"):
                file.write(block)
                file.flush()
            digest.update(block)
            if nbytes <= _QUIET_NBYTES < nbytes + len(block):
                warn(
                    f"the server of {location!r} does not serve ranges, so all of the file is "
                    "being downloaded. To read it more than once, keep a copy of your own."
                )
            nbytes += len(block)
        if reply.length and nbytes <= limit:
            raise OSError("the reply was cut short")
        return LocalFile(os.dup(file.fileno()), location), _tag(reply) or digest.hexdigest()


def served_version(location: str) -> tuple[str, int]:
    """An object's tag and size as far as the server tells them, or else "" and -1."""
    with _reply(location) as reply:
        return _tag(reply), int(reply.headers["Content-Length"] or -1)


def _tag(reply: Any) -> str:
    """As a reply with a range would have it. Some caches ignore ranges only now and then."""
    from email.utils import parsedate_to_datetime

    # A file that is made for each request has no size, and a new time with each.
    if not reply.headers["ETag"] and reply.headers["Content-Length"]:
        with suppress(ValueError):
            return str(parsedate_to_datetime(reply.headers["Last-Modified"]))
    return reply.headers["ETag"] or ""


@contextmanager
def _reply(location: str) -> Iterator[Any]:
    """Failures are worded as obstore's, which the retries understand."""
    from http.client import HTTPException
    from urllib.error import HTTPError, URLError

    try:
        with _get(url_of(location)) as reply:
            yield reply
    except HTTPError as error:
        with error:
            kind = FileNotFoundError if error.code == 404 else OSError
            raise kind(f"status code: {error.code} {error.reason}") from None
    except (HTTPException, URLError) as error:
        raise OSError(f"HTTP error: {error!r}") from None


def _get(url: Url) -> Any:
    import ssl
    import urllib.request

    client = settings_of(url).client
    address = f"{url}?{url.query}" if url.query else url
    request = urllib.request.Request(quote(address, safe="%/:?=&+,;@!$'()*[]~"))
    for name, value in client.get("default_headers", {}).items():
        request.add_unredirected_header(name, value)  # A login is for this server alone.
    trust = ssl.create_default_context()
    if certificate := client.get("root_certificate"):
        trust.load_verify_locations(cadata=os.fsdecode(certificate))
    if is_true(client.get("allow_invalid_certificates")):
        trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
    proxies = {url.scheme: client["proxy_url"]} if "proxy_url" in client else None
    handlers = urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=trust)
    return urllib.request.build_opener(*handlers).open(request, timeout=120)
