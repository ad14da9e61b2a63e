"""A prefix in an S3 bucket as a store."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from chunkwright.errors import (
    FileError,
    MissingDependencyError,
    MissingFileError,
    OptionError,
    PermissionDeniedError,
    UnsupportedError,
)
from chunkwright.geometry.types import Buffer
from chunkwright.stores.keys import Excerpt, KeyStore, Parts, Range, checked, is_key, under
from chunkwright.stores.s3_relay import relayed
from chunkwright.stores.s3_settings import connection_settings, max_attempts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_REQUESTS_IN_FLIGHT = 16
_PAGE = 1000
_PART_NBYTES = 16 * 2**20
_LARGEST_COPY_NBYTES = 5 * 2**30


def is_s3(location: str) -> bool:
    return location[:5].lower() == "s3://"


class _Connection(NamedTuple):
    client: Any
    pool: ThreadPoolExecutor


class Bucket(KeyStore):
    """It pickles as its URL alone: each process connects with its own settings and keys."""

    remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._bucket, _, self._prefix = url[5:].rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket) or (
            self._prefix and not is_key(self._prefix)
        ):
            raise OptionError(f"{url!r} is no place on S3. Write s3://BUCKET/PATH, without '..'.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    def within(self, folder: str) -> "Bucket":
        """The store whose top is `folder`."""
        return type(self)(f"{self.location}/{checked(folder)}")

    @relayed
    def get(self, key: str, limit: int) -> Buffer | None:
        with self._request("read", key, absent_ok=True) as client:
            reply = client.get(self._path(key))
            self._check_size(key, reply.meta["size"], limit)
            return memoryview(reply.bytes())
        return None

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
        top = len(under(self._prefix))
        with self._request("list", folder) as client:
            for page in client.list(self._folder_path(folder), chunk_size=_PAGE):
                for entry in page:
                    # Some tools mark a folder with an empty object of the folder's own name.
                    if (key := entry["path"][top:]) not in ("", folder):
                        yield key, entry["size"], str(entry["e_tag"] or entry["last_modified"])

    @relayed
    def folders(self, folder: str) -> list[str]:
        with self._request("list", folder) as client:
            found = client.list_with_delimiter(self._folder_path(folder))["common_prefixes"]
        return [path.rpartition("/")[2] for path in found]

    @relayed
    def files(self, folder: str) -> dict[str, int]:
        with self._request("list", folder) as client:
            found = client.list_with_delimiter(self._folder_path(folder))["objects"]
        start = len(under(self._prefix)) + len(under(folder))
        return {name: entry["size"] for entry in found if (name := entry["path"][start:])}

    @relayed
    def put(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            self.delete([key])
            return
        value = b"".join(parts)
        with self._request("write", key) as client:
            multipart = len(value) > 4 * _PART_NBYTES
            client.put(self._path(key), value, use_multipart=multipart, chunk_size=_PART_NBYTES)

    @relayed
    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        self.delete(key for key, parts in items if parts is None)
        self._together(lambda item: self.put(*item), [i for i in items if i[1] is not None])

    @relayed
    def delete(self, keys: Iterable[str]) -> None:
        remaining = iter(keys)
        while page := list(itertools.islice(remaining, _PAGE)):
            with self._request("delete", page[0]) as client:
                client.delete([self._path(key) for key in page])

    def clear(self, folder: str) -> None:
        self.delete(key for key, _ in self.sizes(folder))

    @relayed
    def copy_from(self, source: "Bucket", sizes: Iterable[tuple[str, int]]) -> None:
        """Take over keys from elsewhere in the same bucket; the server moves the bytes."""

        def copy(item: tuple[str, int]) -> None:
            key, nbytes = item
            with self._request("write", key) as client:
                if nbytes <= _LARGEST_COPY_NBYTES:
                    client.copy(source._path(key), self._path(key))
                else:
                    stream = client.get(source._path(key)).stream()
                    client.put(self._path(key), stream, chunk_size=_PART_NBYTES)

        remaining = iter(sizes)
        while page := list(itertools.islice(remaining, _PAGE)):
            self._together(copy, page)

    def _path(self, key: str) -> str:
        return under(self._prefix, checked(key))

    def _folder_path(self, folder: str) -> str | None:
        return self._path(folder) if folder else self._prefix or None

    def _range(self, key: str, wanted: Range) -> Excerpt | None:
        offset, nbytes = wanted
        span = {"suffix": -offset} if offset < 0 else (offset, offset + nbytes)
        with self._request("read", key, absent_ok=True) as client:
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
        return None

    def _joined(self, key: str, replies: list[Excerpt | None]) -> Excerpt | None:
        if len({reply and reply.version for reply in replies}) > 1:
            raise FileError(
                f"{key!r} in {self.location!r} was replaced while it was being read. "
                "Try again when its writer has finished."
            )
        parts = [reply.parts[0] for reply in replies if reply]
        return replies[0]._replace(parts=parts) if replies[0] else None

    def _together(self, call: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        if len(items) < 2:
            return [call(item) for item in items]
        futures = [self._connection.pool.submit(call, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            # No write may still be under way when the caller starts to clean up.
            wait([future for future in futures if not future.cancel()])

    @functools.cached_property
    def _connection(self) -> _Connection:
        pool = ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, "chunkwright-s3")
        return _Connection(_connect(self._bucket), pool)

    @contextlib.contextmanager
    def _request(self, verb: str, key: str, *, absent_ok: bool = False) -> Iterator[Any]:
        """Lend the client, and put its errors into our words."""
        client = self._connection.client
        from obstore.exceptions import BaseError

        try:
            yield client
        except FileError:
            raise
        except (BaseError, OSError) as error:
            absent = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)
            if not (absent and absent_ok):
                place = f"{self.location}/{key}".rstrip("/")
                raise _failure(error, f"cannot {verb} {place!r}") from None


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


def _connect(bucket: str) -> Any:
    try:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store
    except ImportError:
        raise MissingDependencyError(
            "s3:// needs obstore. Install it with: pip install 'chunkwright[s3]'"
        ) from None
    settings = connection_settings()
    plain_http = settings.get("endpoint", "").lower().startswith("http://")
    options: Any = {"allow_http": plain_http, "connect_timeout": "10s", "timeout": "10m"}
    retries: Any = {"max_retries": max_attempts() - 1, "retry_timeout": timedelta(minutes=3)}
    try:
        return S3Store(bucket, client_options=options, retry_config=retries, **settings)
    except BaseError as error:
        raise OptionError(f"the AWS settings are not valid: {_summary(error)}.") from None


def _failure(error: Exception, action: str) -> FileError:
    text = str(error)
    if "NoSuchBucket" in text:
        return MissingFileError(f"{action}: there is no such bucket. Check its name.")
    if re.search(r"40[13] (Unauthorized|Forbidden)|AccessDenied", text):
        return PermissionDeniedError(
            f"{action}: {_summary(error)}. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
            "AWS_PROFILE; for a public bucket, set AWS_NO_SIGN_REQUEST=true."
        )
    return FileError(
        f"{action}: {_summary(error)}. Check the network, keys, AWS_ENDPOINT_URL and AWS_REGION."
    )


def _summary(error: Exception) -> str:
    """The server's own sentence if it sent one, without obstore's debugging dump."""
    text = str(error)
    said = re.search(r"<Message>(.*?)</Message>", text)
    return (said[1] if said else text.partition("\n")[0]).rstrip(". ")
