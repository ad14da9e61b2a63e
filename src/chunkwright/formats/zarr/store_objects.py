"""One of zarr-python's stores, such as an Icechunk session's, as a key store."""

import asyncio
import itertools
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from zarr.abc.store import RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from chunkwright.commit.store import OpenStore, StoreFormat
from chunkwright.commit.store_object import StoreObjectTransaction
from chunkwright.errors import (
    FileError,
    OptionError,
    PermissionDeniedError,
    ReadOnlyError,
    UnsupportedError,
)
from chunkwright.formats.zarr.names import is_metadata
from chunkwright.model.bytes import Range
from chunkwright.model.tree import Mode
from chunkwright.model.types import Buffer
from chunkwright.storage.keys import Excerpt, KeyStore, Parts, checked, clipped, under
from chunkwright.storage.locations import StoreObject

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CALLS_AT_ONCE = 64
_NODE_KEY = re.compile(r"(?:^|/)(?:zarr\.json|c(?:/[0-9]+)*)$")


def open_store_object(
    location: StoreObject, mode: Mode, format: StoreFormat, *, resumable: bool
) -> OpenStore:
    """What the store holds, or in any mode but "r" a transaction on it."""
    keys = ObjectKeys(location)
    if mode == "r":
        return OpenStore(keys)
    if location.store.read_only:
        raise ReadOnlyError(
            f"cannot write {location!r}: the store is read-only. Give a writable one, such as that "
            "of Icechunk's writable_session."
        )
    if resumable:
        raise OptionError(
            f"cannot resume {location!r}: a store object keeps no record of unfinished work. Give "
            "its path or URL, or leave out resume."
        )
    present = format.is_in(keys)
    if present and mode != "x" and not (location.store.supports_deletes and keys.can_list):
        raise UnsupportedError(
            f"cannot change {location!r}: the store cannot delete or list. Write to a new one."
        )
    new = mode in ("w", "x") or (mode == "a" and not present)
    return StoreObjectTransaction(keys, format, new=new, overwrite=mode == "w")


class ObjectKeys(KeyStore):
    """Such a store tells no versions apart, so a value is known by its size alone.

    Icechunk's raises for any key that is not a node's document or a chunk of an array that it
    knows, so it is never asked for one.
    """

    remote = True

    def __init__(self, location: StoreObject) -> None:
        self.location, self._store, self._top = location, location.store, location.folder
        self.can_list = bool(self._store.supports_listing)
        self.nodes_only = not getattr(self._store, "supports_consolidated_metadata", True)

    def get(self, key: str, limit: int) -> Buffer | None:
        return self.get_many([key], limit)[0]

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        values = self._each("read", self._get, keys)
        for key, value in zip(keys, values, strict=True):
            self._check_size(key, 0 if value is None else len(value), limit)
        return values

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        return self.excerpts([(key, ranges)])[0]

    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        return self._each("read", lambda request: self._excerpt(*request), requests)

    def keys(self, folder: str) -> Iterator[str]:
        prefix = under(self._path(folder))
        listed = self._listing(self._store.list_prefix, prefix)
        return (key.removeprefix(under(self._top)) for key in listed if key.startswith(prefix))

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        keys = self.keys(folder)
        while page := list(itertools.islice(keys, 16 * _CALLS_AT_ONCE)):
            sizes = self._each("read", self._store.getsize, list(map(self._path, page)))
            yield from zip(page, map(int, sizes), strict=True)

    def folders(self, folder: str) -> list[str]:
        """A listing does not tell folders from values, so other files are among these."""
        return [name for name in self._names(folder) if not is_metadata(name)]

    def files(self, folder: str) -> dict[str, int]:
        async def size(name: str) -> int | None:
            key = under(folder, name)
            # Some stores say that a folder exists and has a size, but none has a value for it.
            return (
                None
                if await self._get(key, RangeByteRequest(0, 1)) is None
                else await self._size(key)
            )

        names = [name for name in self._names(folder) if is_metadata(name) or not self.nodes_only]
        found = zip(names, self._each("read", size, names), strict=True)
        return {name: nbytes for name, nbytes in found if nbytes is not None}

    def put(self, key: str, parts: Parts | None) -> None:
        self.put_many([(key, parts)])

    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        self._each("write", lambda item: self._put(*item), items)

    def _names(self, folder: str) -> list[str]:
        return sorted({*self._listing(self._store.list_dir, self._path(folder))} - {""})

    def _listing(self, method: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
        async def gather(prefix: str) -> list[str]:
            document = under(prefix.rstrip("/"), "zarr.json")
            if self.nodes_only and prefix and not await self._store.exists(document):
                return []
            return [name async for name in method(prefix)]

        return self._each("list", gather, [prefix])[0]

    async def _get(self, key: str, wanted: RangeByteRequest | None = None) -> Buffer | None:
        if not self._may_hold(key):
            return None
        value = await self._store.get(self._path(key), default_buffer_prototype(), wanted)
        return None if value is None else memoryview(value.as_numpy_array()).cast("B")

    async def _exists(self, key: str) -> bool:
        return self._may_hold(key) and await self._store.exists(self._path(key))

    async def _size(self, key: str) -> int | None:
        return int(await self._store.getsize(self._path(key))) if await self._exists(key) else None

    async def _excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        if (total := await self._size(key)) is None:
            return None

        async def part(offset: int, nbytes: int) -> Buffer:
            wanted = RangeByteRequest(offset, offset + nbytes)
            return (await self._get(key, wanted) if nbytes else None) or b""

        parts = await asyncio.gather(*(part(*clipped(each, total)) for each in ranges))
        return Excerpt(list(parts), total, total)

    async def _put(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            if not self.nodes_only or await self._exists(key):
                await self._store.delete(self._path(key))
        else:
            value = default_buffer_prototype().buffer.from_bytes(b"".join(parts))
            await self._store.set(self._path(key), value)

    def _may_hold(self, key: str) -> bool:
        return not self.nodes_only or _NODE_KEY.search(self._path(key)) is not None

    def _path(self, key: str) -> str:
        return under(self._top, checked(key)) if key else self._top

    def _each(
        self, verb: str, call: Callable[[_Item], Awaitable[_Result]], items: Sequence[_Item]
    ) -> list[_Result]:
        """Make calls together on zarr-python's own loop, to which a store may be bound."""
        results: list[Any] = [None] * len(items)
        queue, failures = iter(enumerate(items)), list[Exception]()

        async def work() -> None:
            try:
                for at, item in itertools.takewhile(lambda _: not failures, queue):
                    results[at] = await call(item)
            except Exception as error:
                failures.append(error)

        async def run() -> None:
            await self._store._ensure_open()
            # No write may still be under way when the caller hears of a failure.
            await asyncio.gather(*(work() for _ in range(min(len(items), _CALLS_AT_ONCE))))

        try:
            sync(run())
        except Exception as error:
            failures.append(error)
        finally:
            deque(queue, 0)  # After Ctrl-C, the loop's thread begins no more of them.
        if failures:
            error_type = type(failures[0]).__name__
            kind = PermissionDeniedError if error_type.startswith("Permission") else FileError
            # The store's own words may quote a URL with its signature, so they stay in the cause.
            raise kind(
                f"cannot {verb} {self.location!r}: the store raised {error_type}. See that "
                "exception, which is the cause of this one."
            ) from failures[0]
        return results
