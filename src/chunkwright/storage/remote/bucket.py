"""What lies under a URL, as a store: on S3, Google's storage, Azure or a web server."""

import functools
import itertools
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from chunkwright.errors import FileError, OptionError, PermissionDeniedError, UnsupportedError
from chunkwright.model.bytes import Range
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import (
    WORK,
    Excerpt,
    KeyStore,
    Parts,
    ReplacedError,
    checked,
    is_key,
    under,
)
from chunkwright.storage.locations import Url, child, url_of
from chunkwright.storage.ranges import REQUESTS_IN_FLIGHT
from chunkwright.storage.remote.downloads import Downloads, download, lacks_ranges, served_version
from chunkwright.storage.remote.relay import relayed
from chunkwright.system import errands

if TYPE_CHECKING:
    from chunkwright.storage.remote.requests import Connection, Kind

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_SHORT_IN_FLIGHT = 128
"""Requests for documents or index nodes are all waiting, so more of them go at once."""
_SHORT_NBYTES = 2**16
_BURST_IN_FLIGHT = 512
"""For more short ranges than this, as the scattered leaves of a large chunk index are."""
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

_bursting = threading.Lock()


class Bucket(KeyStore):
    """The key "" is the object at the URL itself.

    It pickles as its URL and storage options: each process makes its own connection.
    """

    remote = True
    location: Url

    def __init__(self, url: str) -> None:
        self.location = url = url_of(url).rstrip("/")
        self._downloads = Downloads()
        if url.is_web:
            return
        if (
            "://" not in url
            or not re.fullmatch(r"[\w.$-]+", url.host)
            or (url.path and not is_key(url.path))
        ):
            raise OptionError(
                f"{url!r} is no place in a bucket. Write {url.partition(':')[0]}://BUCKET/PATH, "
                "without '..'."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    @functools.cached_property
    def can_list(self) -> bool:  # type: ignore[override]
        return not self.location.is_web

    def is_object(self) -> bool:
        """Whether a file lies at the URL itself. Some tools mark a folder with an empty one."""
        version = self.version("") if self.location.path else None
        return bool(version and version[1])

    def within(self, folder: str) -> "Bucket":
        """The store whose top is `folder`."""
        return type(self)(child(self.location, checked(folder)))

    @relayed
    def get(self, key: str, limit: int) -> Buffer | None:
        found = self.get_tagged(key, limit)
        return found[0] if found else None

    @relayed
    def get_tagged(self, key: str, limit: int) -> tuple[Buffer, str] | None:
        """A value, and the tag that `swap` knows it by."""

        def fetch(client: Any) -> tuple[Buffer, str]:
            try:
                reply = client.get(self._path(key))
            except Exception as error:
                if not (self.location.is_web and lacks_ranges(error)):
                    raise
                copy, digest = download(child(self.location, key), limit)
                self._check_size(key, copy.nbytes, limit)
                return copy.read(0, copy.nbytes), digest
            meta = reply.meta
            self._check_size(key, meta["size"], limit)
            return memoryview(reply.bytes()), meta[self._tag_name]

        return self._read(key, fetch)

    @relayed
    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        return self._together(lambda key: self.get(key, limit), keys)

    @relayed
    def get_documents(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        return self._together(lambda key: self.get(key, limit), keys, _wide_pool())

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        return self.excerpts([(key, ranges)])[0]

    @relayed
    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        singles = [(key, wanted) for key, ranges in requests for wanted in ranges]
        short = all(nbytes <= _SHORT_NBYTES for _, (_, nbytes) in singles)
        with _pool_for(len(singles) if short else 0) as pool:
            replies = iter(self._together(lambda single: self._range(*single), singles, pool))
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

    def folders(self, folder: str) -> list[str]:
        return self.entries(folder)[0]

    def files(self, folder: str) -> dict[str, int]:
        return self.entries(folder)[1]

    @relayed
    def entries(self, folder: str) -> tuple[list[str], dict[str, int]]:
        """`folders` and `files`, from one listing."""
        path, start = self._folder_path(folder), len(under(self._prefix)) + len(under(folder))
        level = self._request("list", folder, lambda client: client.list_with_delimiter(path))
        folders = [each.rpartition("/")[2] for each in level["common_prefixes"]]
        sizes = ((each["path"][start:], each["size"]) for each in level["objects"])
        return folders, {name: nbytes for name, nbytes in sizes if name}

    @relayed
    def version(self, key: str) -> tuple[str, int] | None:
        """What differs once a value has been replaced, and its size. None if there is no value.

        It asks for a byte, not for headers alone: a signed URL allows only that kind of request.
        """

        def fetch(client: Any) -> Any:
            try:
                return self._served_range(client, self._path(key), (0, 1)).identity
            except Exception as error:
                if not (self.location.is_web and lacks_ranges(error)):
                    raise
                return served_version(child(self.location, key))

        return self._read(key, fetch)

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
                client.put(self._path(key), value, mode={self._tag_name: tag} if tag else "create")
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
            if self.location.scheme == "s3":
                paths = [self._path(key) for key in page]
                self._request("delete", page[0], operator.methodcaller("delete", paths), "long")
            else:
                self._together(self._delete_one, page)

    def clear(self, folder: str) -> None:
        self.delete(key for key, _ in self.sizes(folder))

    @relayed
    def copy_from(self, source: "Bucket", sizes: Iterable[tuple[str, int]]) -> None:
        """Take over keys from elsewhere in the same bucket; the server moves the bytes."""

        def copy(item: tuple[str, int]) -> None:
            key, nbytes = item
            origin = source._path(key)
            if nbytes > _LARGEST_COPY_NBYTES and self.location.scheme == "s3":
                self._copy_in_parts(origin, key, nbytes)
            else:
                self._request("write", key, lambda c: c.copy(origin, self._path(key)), "long")

        self._in_pages(copy, sizes)

    @relayed
    def check_readable(self, keys: Iterable[str]) -> None:
        """Raise if a value is archived or forbidden, which a listing does not show."""
        self._in_pages(lambda key: self._range(key, (0, 1)), keys)

    def _delete_one(self, key: str) -> None:
        """Google and Azure call an absent key an error, at which a batch would stop."""

        def send(client: Any) -> None:
            with suppress(FileNotFoundError):
                client.delete(self._path(key))

        self._request("delete", key, send)

    def _copy_in_parts(self, origin: str, key: str, nbytes: int) -> None:
        def ask(method: str, verb: str = "write", **arguments: Any) -> Any:
            send = operator.methodcaller(
                method, Bucket=self.location.host, Key=self._path(key), **arguments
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
                    CopySource={"Bucket": self.location.host, "Key": origin},
                    CopySourceRange=f"bytes={start}-{min(start + step, nbytes) - 1}",
                )
                parts.append({"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]})
            ask("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(FileError):  # Its parts would be paid for, though no listing shows them.
                ask("abort_multipart_upload", "abort", UploadId=upload)
            raise

    def _path(self, key: str) -> str:
        return under(self._prefix, checked(key)) if key else self._prefix

    def _folder_path(self, folder: str) -> str | None:
        return self._path(folder) if folder else self._prefix or None

    def _range(self, key: str, wanted: Range) -> Excerpt | None:
        def fetch(client: Any) -> Excerpt:
            try:
                if not self._downloads.needed:
                    return self._served_range(client, self._path(key), wanted)
            except Exception as error:
                if not (self.location.is_web and lacks_ranges(error)):
                    raise
            return self._downloads.excerpt(child(self.location, key), wanted)

        return self._read(key, fetch)

    def _served_range(self, client: Any, path: str, wanted: Range) -> Excerpt:
        offset, nbytes = wanted
        if offset < 0 and not self._connection.reads_suffixes:
            offset = max(client.head(path)["size"] + offset, 0)
        span = {"suffix": -offset} if offset < 0 else (offset, offset + nbytes)
        try:
            reply = client.get(path, options={"range": span})
        except Exception as error:
            # Servers answer in several ways for a range beyond the end, or in an empty value.
            if not re.search("InvalidRange|CONTENT_RANGE|status code: 416", str(error)):
                raise
            meta, part = client.head(path), memoryview(b"")
            if meta["size"] > max(offset, 0):
                raise
        else:
            meta, part = reply.meta, memoryview(reply.bytes())[:nbytes]
        return Excerpt([part], meta["size"], _version(meta))

    def _joined(self, key: str, replies: list[Excerpt | None]) -> Excerpt | None:
        if len({reply and reply.identity for reply in replies}) > 1:
            raise ReplacedError.of(child(self.location, key))
        parts = [reply.parts[0] for reply in replies if reply]
        return replies[0]._replace(parts=parts) if replies[0] else None

    def _together(
        self,
        call: Callable[[_Item], _Result],
        items: Sequence[_Item],
        pool: ThreadPoolExecutor | None = None,
    ) -> list[_Result]:
        if len(items) < 2:
            return [call(item) for item in items]
        errand = errands.Errand()
        futures: list[Future[_Result]] = []
        try:
            futures.extend((pool or self._pool).submit(errand.run, call, item) for item in items)
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            errand.call_off()
            errands.settle(futures)

    def _in_pages(self, call: Callable[[_Item], object], items: Iterable[_Item]) -> None:
        remaining = iter(items)
        while page := list(itertools.islice(remaining, _PAGE)):
            self._together(call, page)

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(REQUESTS_IN_FLIGHT, "chunkwright-requests")

    @functools.cached_property
    def _route(self) -> "tuple[Connection, str]":
        from chunkwright.storage.remote.services import connect

        return connect(self.location)

    @property
    def _connection(self) -> "Connection":
        return self._route[0]

    @property
    def _tag_name(self) -> str:
        """Google's conditions are on an object's generation, and not on its ETag."""
        return "version" if self.location.scheme == "gs" else "e_tag"

    @property
    def _prefix(self) -> str:
        return self._route[1]

    def _read(self, key: str, fetch: Callable[[Any], _Result]) -> _Result | None:
        def send(client: Any) -> _Result | None:
            try:
                return fetch(client)
            except FileNotFoundError as error:
                if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", str(error)):
                    raise
                return None

        return self._request("read", key, send)

    def _request(
        self, verb: str, key: str, send: Callable[[Any], _Result], kind: "Kind" = "brief"
    ) -> _Result:
        place = child(self.location, key)
        if self.location.is_web and verb != "read":
            raise UnsupportedError(
                f"cannot {verb} {place!r}: a web server is only asked for files by name. For "
                "object storage, use its s3://, gs:// or az:// URL."
            )
        return self._connection.request(verb, place, send, kind)


class FinishedBucket(Bucket):
    """A store that others may be reading, which therefore takes no change."""

    @functools.cached_property
    def can_list(self) -> bool:  # type: ignore[override]
        """A bucket may let its objects be read and not listed. It is then like a web server."""
        if self.location.is_web:
            return False
        try:
            next(self.sizes(WORK), None)
        except PermissionDeniedError:
            return False
        return True

    def put(self, key: str, parts: Parts | None) -> None:
        raise in_place(self.location)

    def delete(self, keys: Iterable[str]) -> None:
        raise in_place(self.location)


def in_place(location: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot update {location!r} in place: object storage cannot change several keys at once. "
        "Write a new store (mode 'w' or 'x'), or update a local copy. To add steps to a Zarr "
        "store, use `chunkwright update` (cw.update)."
    )


@functools.cache
def _wide_pool() -> ThreadPoolExecutor:
    """All buckets share it, as a process may have only a few hundred sockets."""
    return ThreadPoolExecutor(_SHORT_IN_FLIGHT, "chunkwright-short-requests")


@contextmanager
def _pool_for(short_count: int) -> Iterator[ThreadPoolExecutor | None]:
    """The threads for so many short requests, or None if a bucket's own are enough.

    A burst takes many sockets and their buffers, so there is one at a time, and it ends soon.
    """
    if short_count <= _BURST_IN_FLIGHT:
        yield _wide_pool() if short_count > REQUESTS_IN_FLIGHT else None
        return
    most_files = os.sysconf("SC_OPEN_MAX")
    width = _BURST_IN_FLIGHT if most_files < 0 else min(_BURST_IN_FLIGHT, most_files // 2)
    with _bursting, ThreadPoolExecutor(width, "chunkwright-burst") as pool:
        yield pool


def _version(meta: Any) -> tuple[str, int]:
    """What differs once an object has been replaced."""
    return str(meta["e_tag"] or meta["last_modified"]), meta["size"]
