"""Values by key: all that a Zarr store asks of a folder, a zip archive or a bucket."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

from chunkwright.errors import FileError, FormatError, OptionError, ReadOnlyError
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.types import Buffer
from chunkwright.storage.locations import absolute, child

WORK = ".chunkwright"
"""The folder inside a store that holds unfinished work. It is gone once that work ends."""

Parts: TypeAlias = Sequence[Buffer]
"""One value, in pieces that lie end to end."""

_ESCAPE = re.compile(r"(?:^|/)\.{0,2}(?:/|$)|\0")
_PROBE = ((0, 1),)
"""Enough of a value to learn its size and identity."""


class ReplacedError(FileError):
    """A value is no longer the one that was first read."""

    @classmethod
    def of(cls, location: str) -> Self:
        return cls(
            f"{location!r} was replaced while it was being read. Try again when its writer has "
            "finished."
        )


class Excerpt(NamedTuple):
    """Ranges of one version of a value. A range that leaves the value comes back short."""

    parts: list[Buffer]
    nbytes: int
    """The size of the whole value."""
    identity: Hashable
    """It differs once the value has been replaced."""


class KeyStore(ABC):
    """Values by key, for any thread. Keys and folders are relative paths; "" is the top."""

    location: str
    remote: bool = False
    can_list: bool = True
    """A web server cannot: its keys must be known."""
    nodes_only: bool = False
    """Like Icechunk, it parses metadata, and takes a chunk only for an array that it knows of."""

    @property
    def ignores_case(self) -> bool:
        """Whether keys that differ only in case name the same value, as on most Macs."""
        return False

    @abstractmethod
    def get(self, key: str, limit: int) -> Buffer | None:
        """A whole value, or None if there is none. One of over `limit` bytes is refused."""

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        return [self.get(key, limit) for key in keys]

    def get_documents(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        """As `get_many`, for values so small that far more of them may be in flight."""
        return self.get_many(keys, limit)

    @abstractmethod
    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        """Ranges of a value, or None if there is none. A negative offset counts from its end."""

    def excerpts(self, requests: Sequence[tuple[str, Sequence[Range]]]) -> list[Excerpt | None]:
        return [self.excerpt(key, ranges) for key, ranges in requests]

    def source(self, key: str) -> "StoredValue | None":
        """A value as it is now, or None if there is none."""
        return self.sources([key])[0]

    def sources(self, keys: Sequence[str]) -> "list[StoredValue | None]":
        found = zip(keys, self.excerpts([(key, _PROBE) for key in keys]), strict=True)
        return [excerpt and StoredValue(self, key, excerpt) for key, excerpt in found]

    def holder(self, key: str) -> str:
        """The absolute name of the file or object in which a value lies."""
        return absolute(child(self.location, key))

    @abstractmethod
    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        """Every key at any depth in `folder`, with the size of its value, in no set order."""

    def keys(self, folder: str) -> Iterator[str]:
        """As `sizes`, for stores in which a size costs a request of its own."""
        return (key for key, _ in self.sizes(folder))

    def states(self, folder: str) -> Iterator[tuple[str, int, str]]:
        """As `sizes`, with text that differs once a value has been replaced."""
        for key, nbytes in self.sizes(folder):
            found = self.source(key)
            yield key, nbytes, str(found and found.identity)

    @abstractmethod
    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly in `folder`."""

    @abstractmethod
    def files(self, folder: str) -> dict[str, int]:
        """The names of the values directly in `folder`, with their sizes."""

    def is_nested(self, folder: str) -> bool:
        """Whether the numbered keys in `folder` lie in numbered folders. Any one of them tells."""
        names = (key.removeprefix(under(folder)) for key in self.keys(folder))
        numbered = (name for name in names if re.fullmatch(r"[0-9]+([./][0-9]+)+", name))
        return "/" in next(numbered, "")

    def put(self, key: str, parts: Parts | None) -> None:
        """Replace a value all at once, or with None delete it."""
        raise self._read_only()

    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        for key, parts in items:
            self.put(key, parts)

    def clear(self, folder: str) -> None:
        """Delete every key in `folder`."""
        raise self._read_only()

    def close(self) -> None:  # noqa: B027
        """Let go of any handle."""

    def _read_only(self) -> ReadOnlyError:
        return ReadOnlyError(f"{self.location!r} is open for reading. Open it with mode 'r+'.")

    def _check_size(self, key: str, nbytes: int, limit: int) -> None:
        if nbytes > limit:
            raise FormatError(
                f"{key!r} in {self.location!r} has {nbytes:,} bytes, but at most {limit:,} can "
                "belong there. The store may be damaged; copy or download it again."
            )


class StoredValue(ByteSource):
    """A file in a folder, a zip member or an object, as it was when `seen` was read.

    Once it has been replaced, every read raises ReplacedError, so two versions are never mixed.
    """

    def __init__(self, store: KeyStore, key: str, seen: Excerpt) -> None:
        self.location, self.remote = child(store.location, key), store.remote
        self.store, self.key = store, key
        self._nbytes, self._identity = seen.nbytes, seen.identity

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def identity(self) -> Hashable:
        return self._identity

    def inputs(self) -> list[str]:
        return [self.store.holder(self.key)]

    def read(self, offset: int, nbytes: int) -> Buffer:
        ranges = [(offset, nbytes)]
        return self._parts(ranges, self.store.excerpt(self.key, ranges))[0] if nbytes else b""

    @classmethod
    def read_batch(cls, requests: Sequence[tuple[Self, Sequence[Range]]]) -> list[Buffer]:
        """Ask each store once. A value of which no range is wanted is still checked."""
        parts: list[Buffer] = []
        for store, group in itertools.groupby(requests, lambda request: request[0].store):
            some = list(group)
            excerpts = store.excerpts([(value.key, ranges or _PROBE) for value, ranges in some])
            for (value, ranges), excerpt in zip(some, excerpts, strict=True):
                parts += value._parts(ranges, excerpt)
        return parts

    def _parts(self, ranges: Sequence[Range], excerpt: Excerpt | None) -> list[Buffer]:
        if excerpt is None or excerpt.identity != self._identity:
            raise ReplacedError.of(self.location)
        for (offset, nbytes), part in zip(ranges, excerpt.parts, strict=False):
            if len(part) != nbytes:
                raise self._truncated(offset + nbytes)
        return excerpt.parts if ranges else []


def is_key(key: str) -> bool:
    """Whether `key` names something inside a store."""
    return _ESCAPE.search(key) is None


def checked(key: str) -> str:
    if not is_key(key):
        raise OptionError(f"{key!r} would lead outside the store. Use a name without '..'.")
    return key


def under(folder: str, name: str = "") -> str:
    """The key of `name` in `folder`. With no name, what all keys in `folder` start with."""
    return f"{folder}/{name}" if folder else name


def clipped(wanted: Range, total_nbytes: int) -> Range:
    """The part of a range that lies inside a value, counted from its start."""
    offset, nbytes = wanted
    offset = max(total_nbytes + offset, 0) if offset < 0 else min(offset, total_nbytes)
    return offset, min(nbytes, total_nbytes - offset)


def ancestors(key: str) -> Iterator[str]:
    """The folders that hold `key`, from the nearest to the top."""
    while key:
        key = key.rpartition("/")[0]
        yield key
