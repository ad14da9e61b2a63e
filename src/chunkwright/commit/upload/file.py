"""A new file in object storage: built on a local disk, and then uploaded as one object.

An object appears only once its upload is complete, so no reader ever sees a part of the file.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from chunkwright.commit.publish import changed_meanwhile, exists_already
from chunkwright.errors import ExistsError, PermissionDeniedError, UnsupportedError
from chunkwright.model.messages import file_errors
from chunkwright.model.units import MiB
from chunkwright.storage.locations import url_of
from chunkwright.storage.remote.bucket import Bucket
from chunkwright.storage.remote.relay import relayed
from chunkwright.storage.scratch import local_folder
from chunkwright.storage.stamps import Stamp, stamp
from chunkwright.system import process

_PART_NBYTES = 8 * MiB
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4

_UNSEEN = object()
"""Whatever lies where the keys may write and not look."""


class NewObject:
    """The local `path` of a file that is to lie at a URL.

    It replaces only what was there when it began, unchanged. Closing it, dropping it or leaving the
    interpreter removes the local file.
    """

    def __init__(self, location: str, *, overwrite: bool) -> None:
        self._object = _Object(location)
        if not self._object.can_list:
            raise UnsupportedError(
                f"cannot write {location!r}: a web server is only read. For object storage, use "
                "its s3://, gs:// or az:// URL."
            )
        self._uploaded: Stamp | None = None
        try:
            self._replaced = self._object.identity()
            is_folder = self._replaced is None and next(self._object.keys(""), None)
        except PermissionDeniedError as error:
            if not overwrite:
                raise PermissionDeniedError(
                    f"cannot tell whether {location!r} exists: {error} If these keys may write "
                    "but not list, use overwrite=True (--overwrite) or mode 'w'."
                ) from None
            self._replaced, is_folder = _UNSEEN, False
        if self._replaced is not None and not overwrite:
            raise exists_already(location)
        if is_folder:
            raise ExistsError(
                errno.EEXIST, f"cannot write {location!r}: it is a folder. Choose another name."
            )
        parent = local_folder()
        with file_errors(f"build {location!r} in {parent!r}"):
            folder = tempfile.mkdtemp(prefix="chunkwright-", dir=parent)
        self._finalizer = process.finalize(self, partial(shutil.rmtree, folder, ignore_errors=True))
        self.path = os.path.join(folder, url_of(location).name[-50:])

    def upload(self) -> None:
        """Put the file in place as it is now."""
        if (state := stamp(self.path)) != self._uploaded:
            self._object.upload(self.path, self._replaced)
            self._uploaded = state
            if self._replaced is not _UNSEEN:
                self._replaced = self._object.identity()

    def close(self) -> None:
        self._finalizer()


class _Object(Bucket):
    """The one object at a URL."""

    def identity(self) -> Hashable | None:
        found = self.source("")
        return None if found is None else found.identity

    @relayed
    def upload(self, path: str, replaced: Hashable | None) -> None:
        nbytes = os.path.getsize(path)
        if nbytes <= _PART_NBYTES:
            self._upload_whole(b"".join(_parts(path, _PART_NBYTES)), replaced)
            return
        part_nbytes = max(_PART_NBYTES, -(-nbytes // _MOST_PARTS))

        def checked_parts() -> Iterator[bytes]:
            yield from _parts(path, part_nbytes)
            # An upload in parts takes no condition, so we look just before it is completed.
            # obstore takes no request from the thread on which it is running this one.
            self._pool.submit(self._require, replaced).result()

        def send(client: Any) -> None:
            options = {"chunk_size": part_nbytes, "max_concurrency": _PARTS_AT_ONCE}
            client.put(self._path(""), checked_parts(), use_multipart=True, **options)

        self._request("write", "", send, "long")

    def _upload_whole(self, value: bytes, replaced: Hashable | None) -> None:
        if replaced is _UNSEEN:
            self.put("", [value])
            return
        # The tag is taken first, so that it is no newer than the object that passes the check.
        tag = None if replaced is None else self._tag()
        self._require(replaced)
        if not self.swap("", value, tag):
            # What is there may be ours, from an attempt whose answer was lost.
            found = self.source("")
            if not (found and found.nbytes == len(value) and found.read(0, len(value)) == value):
                raise changed_meanwhile(self.location, created=replaced is None)

    def _tag(self) -> str | None:
        return self._read("", lambda client: client.head(self._path(""))[self._tag_name])

    def _require(self, replaced: Hashable | None) -> None:
        if replaced is not _UNSEEN and self.identity() not in (None, replaced):
            raise changed_meanwhile(self.location, created=replaced is None)


def _parts(path: str, part_nbytes: int) -> Iterator[bytes]:
    with file_errors(f"read {path!r}"), open(path, "rb") as file:
        yield from iter(partial(file.read, part_nbytes), b"")
