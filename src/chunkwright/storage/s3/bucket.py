"""A prefix in an S3 bucket as a store."""

import functools
import itertools
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from chunkwright.errors import FileError, MissingDependencyError, OptionError, UnsupportedError
from chunkwright.model.bytes import Range
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import Excerpt, KeyStore, Parts, ReplacedError, checked, is_key, under
from chunkwright.storage.s3.relay import relayed

if TYPE_CHECKING:
    from chunkwright.storage.s3.requests import Connection, Kind

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_REQUESTS_IN_FLIGHT = 16
_PAGE = 1000
_PART_NBYTES = 16 * 2**20
_LARGEST_COPY_NBYTES = 5 * 2**30
_COPIED_PART_NBYTES = 2**30
_BRIEF_WRITE_NBYTES = 2**18
_ENCRYPTION = {
    "AWS_SERVER_SIDE_ENCRYPTION": "ServerSideEncryption",
    "AWS_SSE_KMS_KEY_ID": "SSEKMSKeyId",
}
"""Variables that obstore obeys by itself, and botocore's arguments for them."""

_called_off: ContextVar[threading.Event] = ContextVar("called_off")
"""Set once the batch of a thread's request has failed or been interrupted."""


def is_s3(location: str) -> bool:
    return location[:5].lower() == "s3://"


class Bucket(KeyStore):
    """It pickles as its URL alone: each process connects with its own settings and keys."""

    remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._bucket, _, self._prefix = url[5:].rstrip("/").partition("/")
        escapes = self._prefix and not is_key(self._prefix)
        if escapes or not re.fullmatch(r"[\w.-]+", self._bucket):
            raise OptionError(f"{url!r} is no place on S3. Write s3://BUCKET/PATH, without '..'.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    def within(self, folder: str) -> "Bucket":
        """The store whose top is `folder`."""
        return type(self)(f"{self.location}/{checked(folder)}")

    @relayed
    def get(self, key: str, limit: int) -> Buffer | None:
        found = self.get_tagged(key, limit)
        return found[0] if found else None

    @relayed
    def get_tagged(self, key: str, limit: int) -> tuple[Buffer, str] | None:
        """A value, and the tag that `swap` knows it by."""

        def fetch(client: Any) -> tuple[Buffer, str]:
            reply = client.get(self._path(key))
            meta = reply.meta
            self._check_size(key, meta["size"], limit)
            return memoryview(reply.bytes()), meta["e_tag"]

        return self._read(key, fetch)

    @relayed
    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        return self._together(lambda key: self.get(key, limit), keys)

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        return self.excerpts([(key, ranges)])[0]

    @relayed
    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        singles = [(key, wanted) for key, ranges in requests for wanted in ranges]
        replies = iter(self._together(lambda single: self._range(*single), singles))
        return [self._joined(key, [next(replies) for _ in ranges]) for key, ranges in requests]

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        return ((key, nbytes) for key, nbytes, _ in self.states(folder))

    @relayed
    def states(self, folder: str) -> Iterator[tuple[str, int, str]]:
        top, path = len(under(self._prefix)), self._folder_path(folder)
        pages, last = None, None

        def next_page(client: Any) -> Any:
            nonlocal pages
            # A listing that has failed is taken up again after its last key.
            listing, pages = pages or client.list(path, offset=last, chunk_size=_PAGE), None
            page, pages = next(listing, None), listing
            return page

        while page := self._request("list", folder, next_page):
            last = page[-1]["path"]
            for entry in page:
                # Some tools mark a folder with an empty object of the folder's own name.
                if (key := entry["path"][top:]) not in ("", folder):
                    yield key, entry["size"], str(entry["e_tag"] or entry["last_modified"])

    @relayed
    def folders(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._level(folder)["common_prefixes"]]

    @relayed
    def files(self, folder: str) -> dict[str, int]:
        found = self._level(folder)["objects"]
        start = len(under(self._prefix)) + len(under(folder))
        return {name: entry["size"] for entry in found if (name := entry["path"][start:])}

    @relayed
    def put(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            self.delete([key])
            return
        value = b"".join(parts)
        options = {"use_multipart": len(value) > 4 * _PART_NBYTES, "chunk_size": _PART_NBYTES}
        kind: Kind = "brief" if len(value) <= _BRIEF_WRITE_NBYTES else "long"
        self._request("write", key, lambda c: c.put(self._path(key), value, **options), kind)

    @relayed
    def swap(self, key: str, value: bytes, tag: str | None) -> bool:
        """Write only over the value that has `tag`, or with None only where there is none.

        False can also mean that an earlier attempt succeeded, and its answer was lost.
        """

        def send(client: Any) -> bool:
            from obstore.exceptions import AlreadyExistsError, PreconditionError

            try:
                client.put(self._path(key), value, mode={"e_tag": tag} if tag else "create")
            except (AlreadyExistsError, PreconditionError):
                return False
            except Exception as error:
                if not re.search("NotImplemented|status code: 501", f"{error!r}"):
                    raise
                client.put(self._path(key), value)  # An older server, which has no conditions.
            return True

        return self._request("write", key, send)

    @relayed
    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        self.delete(key for key, parts in items if parts is None)
        self._together(lambda item: self.put(*item), [i for i in items if i[1] is not None])

    @relayed
    def delete(self, keys: Iterable[str]) -> None:
        remaining = iter(keys)
        while page := list(itertools.islice(remaining, _PAGE)):
            paths = [self._path(key) for key in page]
            self._request("delete", page[0], operator.methodcaller("delete", paths), "long")

    def clear(self, folder: str) -> None:
        self.delete(key for key, _ in self.sizes(folder))

    @relayed
    def copy_from(self, source: "Bucket", sizes: Iterable[tuple[str, int]]) -> None:
        """Take over keys from elsewhere in the same bucket; the server moves the bytes."""

        def copy(item: tuple[str, int]) -> None:
            key, nbytes = item
            origin = source._path(key)
            if nbytes > _LARGEST_COPY_NBYTES:
                self._copy_in_parts(origin, key, nbytes)
            else:
                self._request("write", key, lambda c: c.copy(origin, self._path(key)), "long")

        self._in_pages(copy, sizes)

    @relayed
    def check_readable(self, keys: Iterable[str]) -> None:
        """Raise if a value is archived or forbidden, which a listing does not show."""
        self._in_pages(lambda key: self._range(key, (0, 1)), keys)

    def _copy_in_parts(self, origin: str, key: str, nbytes: int) -> None:
        def ask(method: str, verb: str = "write", **arguments: Any) -> Any:
            send = operator.methodcaller(
                method, Bucket=self._bucket, Key=self._path(key), **arguments
            )
            return self._request(verb, key, send, "botocore")

        encryption = {
            ours: os.environ[name] for name, ours in _ENCRYPTION.items() if os.environ.get(name)
        }
        upload = ask("create_multipart_upload", **encryption)["UploadId"]
        step, parts = min(_COPIED_PART_NBYTES, _LARGEST_COPY_NBYTES), []
        try:
            for number, start in enumerate(range(0, nbytes, step), 1):
                reply = ask(
                    "upload_part_copy",
                    UploadId=upload,
                    PartNumber=number,
                    CopySource={"Bucket": self._bucket, "Key": origin},
                    CopySourceRange=f"bytes={start}-{min(start + step, nbytes) - 1}",
                )
                parts.append({"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]})
            ask("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(FileError):  # Its parts would be paid for, though no listing shows them.
                ask("abort_multipart_upload", "abort", UploadId=upload)
            raise

    def _level(self, folder: str) -> Any:
        path = self._folder_path(folder)
        return self._request("list", folder, lambda client: client.list_with_delimiter(path))

    def _path(self, key: str) -> str:
        return under(self._prefix, checked(key))

    def _folder_path(self, folder: str) -> str | None:
        return self._path(folder) if folder else self._prefix or None

    def _range(self, key: str, wanted: Range) -> Excerpt | None:
        offset, nbytes = wanted
        span = {"suffix": -offset} if offset < 0 else (offset, offset + nbytes)

        def fetch(client: Any) -> Excerpt:
            try:
                reply = client.get(self._path(key), options={"range": span})
            except Exception as error:
                # Servers answer in several ways for a range beyond the end, or in an empty value.
                if not re.search("InvalidRange|CONTENT_RANGE", str(error)):
                    raise
                meta, part = client.head(self._path(key)), memoryview(b"")
                if meta["size"] > max(offset, 0):
                    raise
            else:
                meta, part = reply.meta, memoryview(reply.bytes())[:nbytes]
            return Excerpt([part], meta["size"], (meta["e_tag"], meta["size"]))

        return self._read(key, fetch)

    def _joined(self, key: str, replies: list[Excerpt | None]) -> Excerpt | None:
        if len({reply and reply.identity for reply in replies}) > 1:
            raise ReplacedError.of(under(self.location, key))
        parts = [reply.parts[0] for reply in replies if reply]
        return replies[0]._replace(parts=parts) if replies[0] else None

    def _together(self, call: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        if len(items) < 2:
            return [call(item) for item in items]
        called_off = threading.Event()

        def work(item: _Item) -> _Result:
            _called_off.set(called_off)
            return call(item)

        futures = [self._pool.submit(work, item) for item in items]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            called_off.set()
            # No write may still be under way when the caller starts to clean up.
            wait([future for future in futures if not future.cancel()])

    def _in_pages(self, call: Callable[[_Item], object], items: Iterable[_Item]) -> None:
        remaining = iter(items)
        while page := list(itertools.islice(remaining, _PAGE)):
            self._together(call, page)

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, "chunkwright-s3")

    @functools.cached_property
    def _connection(self) -> "Connection":
        try:
            from chunkwright.storage.s3.requests import connection_to
        except ImportError:
            raise MissingDependencyError(
                "s3:// needs obstore and botocore. Install them with: pip install 'chunkwright[s3]'"
            ) from None
        return connection_to(self._bucket)

    def _read(self, key: str, fetch: Callable[[Any], _Result]) -> _Result | None:
        def send(client: Any) -> _Result | None:
            try:
                return fetch(client)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None

        return self._request("read", key, send)

    def _request(
        self, verb: str, key: str, send: Callable[[Any], _Result], kind: "Kind" = "brief"
    ) -> _Result:
        place = f"{self.location}/{key}".rstrip("/")
        return self._connection.request(verb, place, send, kind, _pause)


class FinishedBucket(Bucket):
    """A store that others may be reading, which therefore takes no change."""

    def put(self, key: str, parts: Parts | None) -> None:
        raise in_place(self.location)

    def delete(self, keys: Iterable[str]) -> None:
        raise in_place(self.location)


def in_place(location: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot update {location!r} in place: object storage cannot change several keys at once. "
        "Write a new store (mode 'w' or 'x'), or update a local copy."
    )


def _pause(seconds: float) -> None:
    if _called_off.get(threading.Event()).wait(seconds):
        raise CancelledError
