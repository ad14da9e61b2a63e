"""New stores on S3, which has no rename. docs/zarr.md gives the layout of the marker.

Into an empty place, chunks go straight to their keys and the metadata follows. Over an old
store, the whole new one is first written aside, so that at all times one of the two is whole.
"""

import errno
import json
import os
import re
import socket
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from chunkwright.errors import BusyError, CorruptError, FileError, FormatError
from chunkwright.formats.zarr.documents import format_at
from chunkwright.formats.zarr.names import is_metadata, writing_order
from chunkwright.formats.zarr.transactions import Transaction, exists, not_zarr
from chunkwright.stores.keys import WORK
from chunkwright.stores.s3 import Bucket, FinishedBucket, in_place

VERSION = 1
_MARKER = f"{WORK}/upload.json"
_ASIDE = f"{WORK}/new"
_CHUNK_NAME = re.compile(r"(?:^|/)(?:c|(?:c\.)?[0-9]+(?:\.[0-9]+)*)$")

_OPEN_HERE: set[str] = set()
"""The tokens of this process's uploads that are under way."""


class Marker(NamedTuple):
    state: str
    """"direct" or "aside" while chunks are written; "replacing" once the store aside is whole."""
    token: str
    host: str
    pid: int


class BucketReading(Transaction):
    def __init__(self, url: str) -> None:
        bucket: Bucket = FinishedBucket(url)
        if format_at(bucket) is None and (marker := read_marker(bucket)):
            if marker.state != "replacing":
                raise FormatError(
                    f"{bucket.location!r} is unfinished: its writer is at work, or was stopped. "
                    "Wait for it, or run it again."
                )
            bucket = bucket.within(_ASIDE)
        super().__init__(bucket)


class Uploaded(Transaction):
    def check_writable(self) -> None:
        raise in_place(self.store.location)


class Upload(Transaction):
    new = True

    def __init__(self, bucket: Bucket, *, overwrite: bool, resumable: bool) -> None:
        self._bucket = bucket
        left = read_marker(bucket)
        if left is not None:
            _check_abandoned(bucket, left, take_over=overwrite or resumable)
            if left.state == "replacing":
                _replace(bucket)
                left = None
        replaces = format_at(bucket) is not None
        if replaces and not overwrite:
            raise exists(bucket.location)
        if not replaces and not all(_is_ours(key, left) for key, _ in bucket.sizes("")):
            raise not_zarr(bucket.location)
        state = "aside" if replaces else "direct"
        self._marker = Marker(state, os.urandom(8).hex(), socket.gethostname(), os.getpid())
        super().__init__(bucket.within(_ASIDE) if replaces else bucket)
        _write_marker(bucket, self._marker)
        _OPEN_HERE.add(self._marker.token)
        self._finalizer = weakref.finalize(self, _abandon, bucket, self._marker, keep=resumable)
        if not (resumable and left is not None and left.state == state):
            self.rollback()

    def check_writable(self) -> None:
        pass

    def commit(self, documents: Mapping[str, bytes], *, last: bool) -> Transaction:
        self._check_owner()
        for keys in _waves(documents):
            self.store.put_many([(key, [documents[key]]) for key in keys])
        # From here on the new store is whole, and no failure may take it away.
        self._finalizer.detach()
        _OPEN_HERE.discard(self._marker.token)
        if self._marker.state == "direct":
            _clear_work(self._bucket)
        else:
            _write_marker(self._bucket, self._marker._replace(state="replacing"))
            _replace(self._bucket)
        return Uploaded(FinishedBucket(self._bucket.location))

    def rollback(self) -> None:
        if self._finalizer.alive:
            self._check_owner()
            _discard(self._bucket, self._marker)

    def close(self) -> None:
        self._finalizer()

    def _check_owner(self) -> None:
        if read_marker(self._bucket) != self._marker:
            raise BusyError(
                errno.EAGAIN,
                f"cannot write {self._bucket.location!r}: another writer has taken it over. "
                "Run one job for each destination.",
            )


def recover_upload(bucket: Bucket) -> list[str]:
    marker = read_marker(bucket)
    if marker is not None:
        _check_abandoned(bucket, marker, take_over=marker.state == "replacing")
        if marker.state == "replacing":
            _replace(bucket)
            return ["finished replacing the old store with the new one"]
        if marker.state == "direct" and format_at(bucket) is None:
            _discard(bucket, marker)
    elif next(bucket.sizes(WORK), None) is None:
        return []
    _clear_work(bucket)
    return ["removed what an unfinished upload left"]


def read_marker(bucket: Bucket) -> Marker | None:
    if (stored := bucket.get(_MARKER, 2**16)) is None:
        return None
    place = f"{bucket.location}/{_MARKER}"
    try:
        fields = json.loads(bytes(stored))
        if (version := fields.pop("version")) == VERSION:
            return Marker(**fields)
    except (ValueError, TypeError, LookupError, AttributeError):
        raise CorruptError(f"{place!r} is damaged. Delete it, and write the store again.") from None
    raise FormatError(
        f"{place!r} marks an unfinished upload in version {version!r:.20} of its layout, and this "
        f"release knows version {VERSION}. Upgrade Chunkwright."
    )


def _write_marker(bucket: Bucket, marker: Marker) -> None:
    bucket.put(_MARKER, [json.dumps({"version": VERSION, **marker._asdict()}).encode()])


def _check_abandoned(bucket: Bucket, marker: Marker, *, take_over: bool) -> None:
    if marker.host != socket.gethostname():
        alive = not take_over  # There is no telling from here.
    elif marker.pid == os.getpid():
        alive = marker.token in _OPEN_HERE
    else:
        alive = _is_running(marker.pid)
    if alive:
        raise BusyError(
            errno.EAGAIN,
            f"cannot write {bucket.location!r}: process {marker.pid} on {marker.host!r} began to "
            "write it, and may still be at work. Once it has ended, use --overwrite or --resume.",
        )


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except (OSError, OverflowError, TypeError):
        return False
    return True


def _is_work(key: str) -> bool:
    return key.startswith(f"{WORK}/")


def _is_ours(key: str, marker: Marker | None) -> bool:
    """Whether the upload that left `marker` can have written `key`."""
    if _is_work(key):
        return True
    direct = marker is not None and marker.state == "direct"
    return direct and (is_metadata(key) or _CHUNK_NAME.search(key) is not None)


def _waves(keys: Iterable[str]) -> list[list[str]]:
    """Groups of keys to write one after another, with the top's own metadata last."""
    return [list(wave) for _, wave in groupby(sorted(keys, key=writing_order), writing_order)]


def _delete_in_order(bucket: Bucket, keys: Iterable[str]) -> None:
    """Metadata first, so that an array never reads as fill for want of its chunks."""
    for wave in reversed(_waves(keys)):
        bucket.delete(wave)


def _discard(bucket: Bucket, marker: Marker) -> None:
    keys = (key for key, _ in bucket.sizes("" if marker.state == "direct" else WORK))
    _delete_in_order(bucket, (key for key in keys if key != _MARKER and _is_ours(key, marker)))


def _clear_work(bucket: Bucket) -> None:
    bucket.delete([_MARKER])
    bucket.clear(WORK)


def _replace(bucket: Bucket) -> None:
    """It only reads the store aside, so it can start again after any failure."""
    aside = bucket.within(_ASIDE)
    try:
        if format_at(aside) is None:
            raise CorruptError(
                f"the new store at {aside.location!r} is gone, so it cannot replace the old one. "
                f"Delete {_MARKER!r}, and write the store again."
            )
        sizes = {key: nbytes for key, nbytes in aside.sizes("") if not _is_work(key)}
        _delete_in_order(bucket, (key for key, _ in bucket.sizes("") if not _is_work(key)))
        for wave in _waves(sizes):
            bucket.copy_from(aside, [(key, sizes[key]) for key in wave])
    except FormatError:
        raise
    except FileError as error:
        raise FileError(
            f"{error} The new store is whole at {aside.location!r}; `chunkwright recover` on "
            f"{bucket.location!r} puts it in place."
        ) from None
    _clear_work(bucket)


def _abandon(bucket: Bucket, marker: Marker, *, keep: bool) -> None:
    _OPEN_HERE.discard(marker.token)
    # If the server cannot be reached, the marker stays, and the next run clears up.
    with suppress(FileError):
        if os.getpid() == marker.pid and not keep and read_marker(bucket) == marker:
            _discard(bucket, marker)
            _clear_work(bucket)
