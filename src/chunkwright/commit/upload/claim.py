"""The right to write under a prefix, held through conditional writes of one record.

docs/formats.md gives the record's layout. Its holder renews it, which shows other machines that the
holder lives. Whoever writes for the holder checks the record first, and stops once it is another's.
"""

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from chunkwright.errors import BusyError, CorruptError, FileError, FormatError
from chunkwright.storage.keys import WORK, Parts, under
from chunkwright.storage.locations import child
from chunkwright.storage.remote.bucket import Bucket
from chunkwright.system import process

if TYPE_CHECKING:
    from chunkwright.storage.remote.requests import Kind

_Result = TypeVar("_Result")

VERSION = 3
MARKER = f"{WORK}/upload.json"

_RENEWAL_SECONDS = 5.0
_LAPSE_SECONDS = 30.0
_CHECK_SECONDS = 1.0
"""A write is sent no later than this after the record was last seen to be its writer's."""
_SKEW_SECONDS = 3600
"""No two writers' clocks differ by this much: S3 refuses a client that is 15 minutes out."""

_HELD_HERE: set[str] = set()
"""The tokens of this process's claims."""


class UploadRecord(NamedTuple):
    state: str
    token: str
    host: str
    pid: int
    pid_space: str = ""
    renewed: float | None = None
    """Seconds since 1970, or 0 once the writer has given up. Version 1 was never renewed."""


class Claim:
    """Made only if nobody holds the prefix, or its holder is dead, whose state it then keeps."""

    def __init__(self, bucket: Bucket, *, insist: bool) -> None:
        """With `insist`, a holder of which nothing can be known counts as dead."""
        self._bucket, self._lock, self._ended = bucket, threading.RLock(), threading.Event()
        self.left, tag = _abandoned(bucket, insist=insist)
        state = self.left.state if self.left else "idle"
        pid, host = process.Owner().pid, socket.gethostname()
        self.marker = UploadRecord(
            state, os.urandom(8).hex(), host, pid, process.pid_space(), time.time()
        )
        _HELD_HERE.add(self.marker.token)
        try:
            bucket.swap(MARKER, _encoded(self.marker), tag)
            # Only the record tells who won: an answer can be lost, and a condition ignored.
            if (found := read_upload_record(bucket)) is None or found.token != self.marker.token:
                raise _busy(bucket, found)
            if self.left and self.left.pid != pid:
                time.sleep(_CHECK_SECONDS)  # A dead job's tasks may still run on a cluster.
        except BaseException:
            _HELD_HERE.discard(self.marker.token)
            raise
        threading.Thread(target=self._keep_alive, name="chunkwright-claim", daemon=True).start()

    def store(self, folder: str = "") -> Bucket:
        return ClaimedBucket(self._bucket.location, folder, self.marker.token)

    def enter(self, state: str) -> None:
        with self._lock:
            # If the answer is lost, the record may well say so, and we must act as if it did.
            self.marker = self.marker._replace(state=state)
            self._record(time.time())

    def release(self) -> None:
        """Remove the record, which must be the last of the work to go."""
        self._end()
        self.store().delete([MARKER])

    def give_up(self) -> None:
        """Leave the record, unless it is released, for the next writer to take at once."""
        self._end()
        with suppress(FileError):
            self._record(0)

    def _end(self) -> None:
        self._ended.set()
        with self._lock:
            _HELD_HERE.discard(self.marker.token)

    def _keep_alive(self) -> None:
        while not self._ended.wait(_RENEWAL_SECONDS):
            with self._lock, suppress(FileError):
                if not self._ended.is_set():
                    self._record(time.time())

    def _record(self, renewed: float) -> None:
        wanted = self.marker._replace(renewed=renewed)
        for _ in range(5):
            found, tag = _check_held(self._bucket, wanted.token)
            if found == wanted or self._bucket.swap(MARKER, _encoded(wanted), tag):
                return
        raise FileError(
            f"cannot write {self._bucket.location!r}: the server refuses conditional writes that "
            "it should accept. Check that no proxy changes its ETag headers."
        )


class ClaimedBucket(Bucket):
    """A folder under a claimed prefix. In any process, it changes only while the claim holds."""

    def __init__(self, url: str, folder: str, token: str) -> None:
        super().__init__(child(url, folder))
        self._claimed, self._folder, self._token = Bucket(url), folder, token
        self._trusted_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._claimed.location, self._folder, self._token)

    def within(self, folder: str) -> Bucket:
        return ClaimedBucket(self._claimed.location, under(self._folder, folder), self._token)

    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        self._check()
        super().put_many(items)

    def delete(self, keys: Iterable[str]) -> None:
        if keys := list(keys):
            self._check()
            super().delete(keys)

    def _check(self) -> None:
        asked = time.monotonic()
        _check_held(self._claimed, self._token)
        self._trusted_until = asked + _CHECK_SECONDS

    def _request(
        self, verb: str, key: str, send: Callable[[Any], _Result], kind: "Kind" = "brief"
    ) -> _Result:
        def checked_send(client: Any) -> _Result:
            # The record's own deletion may be repeated, when there is no record left to check.
            changes = verb in ("write", "delete") and (self._folder or key != MARKER)
            if changes and time.monotonic() > self._trusted_until:
                self._check()
            return send(client)

        return super()._request(verb, key, checked_send, kind)


def read_upload_record(bucket: Bucket) -> UploadRecord | None:
    return _read(bucket)[0]


def _read(bucket: Bucket) -> tuple[UploadRecord | None, str | None]:
    if (stored := bucket.get_tagged(MARKER, 2**16)) is None:
        return None, None
    place = f"{bucket.location}/{MARKER}"
    try:
        fields = json.loads(bytes(stored[0]))
        if (version := fields.pop("version")) in (1, 2, VERSION):
            marker = UploadRecord(**fields)
            return marker._replace(renewed=marker.renewed and float(marker.renewed)), stored[1]
    except (ValueError, TypeError, LookupError, AttributeError):
        raise CorruptError(f"{place!r} is damaged. Delete it, and write the store again.") from None
    raise FormatError(
        f"{place!r} marks an unfinished upload in version {version!r:.20} of its layout, and this "
        f"release knows versions 1 to {VERSION}. Upgrade Chunkwright."
    )


def _encoded(marker: UploadRecord) -> bytes:
    return json.dumps({"version": VERSION, **marker._asdict()}).encode()


def _check_held(bucket: Bucket, token: str) -> tuple[UploadRecord, str | None]:
    marker, tag = _read(bucket)
    if marker is None or marker.token != token:
        raise BusyError(
            errno.EAGAIN,
            f"cannot write {bucket.location!r}: another writer has taken it over. "
            "Run one job for each destination.",
        )
    return marker, tag


def _abandoned(bucket: Bucket, *, insist: bool) -> tuple[UploadRecord | None, str | None]:
    """What a dead writer left, if anything, and its tag. It raises if the writer lives."""
    marker, tag = _read(bucket)
    if marker is None:
        return None, None
    alive = _is_alive(marker, insist=insist)
    deadline = time.monotonic() + _LAPSE_SECONDS
    while alive is None and time.monotonic() < deadline:
        time.sleep(_RENEWAL_SECONDS / 5)
        if read_upload_record(bucket) != marker:
            alive = True
    if alive:
        raise _busy(bucket, marker)
    return marker, tag


def _is_alive(marker: UploadRecord, *, insist: bool) -> bool | None:
    """None if only watching the record can tell."""
    if marker.token in _HELD_HERE:
        return True
    here = marker.host == socket.gethostname()
    running = marker.pid != process.Owner().pid and process.is_running(marker.pid)
    if marker.renewed is None:
        return running if here else not (insist or marker.state == "replacing")
    age = time.time() - marker.renewed
    if age > _SKEW_SECONDS:
        return False
    if not here or marker.pid_space != process.pid_space():
        return None
    # The number of a process that has long been silent may have gone to another.
    return None if running and age > _LAPSE_SECONDS else running


def _busy(bucket: Bucket, marker: UploadRecord | None) -> BusyError:
    who = f"process {marker.pid} on {marker.host!r}" if marker else "another job"
    return BusyError(
        errno.EAGAIN,
        f"cannot write {bucket.location!r}: {who} began to write it, and may still be at work. "
        "Once it has ended, update again, or rechunk with --overwrite or --resume.",
    )
