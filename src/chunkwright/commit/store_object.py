"""Transactions on a store that its caller has opened, and whose own guarantees are unknown.

Changes to what it holds wait in a temporary file until the commit, so a rollback loses nothing. An
empty store has nothing to lose, and is written directly. The commit itself is one step only if the
store makes it so, as an Icechunk session does.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from chunkwright.commit.publish import changed_meanwhile, exists_already
from chunkwright.commit.store import StoreFormat, StoreTransaction
from chunkwright.errors import FileError
from chunkwright.model.bytes import Range
from chunkwright.model.types import Buffer
from chunkwright.model.units import MiB
from chunkwright.storage.keys import WORK, Excerpt, KeyStore, Parts, ancestors, clipped, under
from chunkwright.storage.scratch import ScratchFile, local_folder
from chunkwright.system import process

_BATCH_NBYTES = 16 * MiB


class StoreObjectTransaction(StoreTransaction):
    """Changes to a store object. It takes no lock, as the store has none to offer."""

    closed = False
    store: "_Overlay"

    def __init__(
        self,
        base: KeyStore,
        format: StoreFormat,
        *,
        new: bool,
        overwrite: bool,
    ) -> None:
        self.location, self._base, self._format = base.location, base, format
        self.new, self._owner = new, process.Owner()
        self._replaces = new and format.is_in(base)
        if self._replaces and not overwrite:
            raise exists_already(self.location)
        if new and not self._replaces and base.can_list and next(base.keys(""), None):
            raise format.foreign(self.location)
        self.store = _Overlay(base, format)
        self._begin()

    def declare(self, documents: Mapping[str, bytes]) -> None:
        if self.store.direct:
            for key, value in documents.items():
                self.store.put(key, [value])

    def _begin(self) -> None:
        # The overlay stays the same object, as open arrays and the catalog hold on to it.
        self.store.begin(direct=self.new and not self._replaces)
        if self.new:
            self.store.clear("")

    def _commit(self, *, last: bool) -> None:
        store, base, format = self.store, self._base, self._format
        if store.direct and not base.nodes_only and format.is_in(base):
            raise changed_meanwhile(self.location, created=True)
        try:
            _delete(base, format, store.hidden())
            waves = _waves(format, self.metadata)
            if base.nodes_only:
                self._write_metadata(reversed(waves))
            store.write_held()
            if not base.nodes_only:
                self._write_metadata(waves)
        except BaseException:
            self._release()  # What it has changed already cannot be rolled back.
            raise
        store.close()
        self.new = False
        self._begin()

    def _write_metadata(self, waves: Iterable[list[str]]) -> None:
        for keys in waves:
            self.store.written.update(keys)
            self._base.put_many([(key, [self.metadata[key]]) for key in keys])

    def _rollback(self) -> None:
        self._discard()
        self._begin()

    def _release(self) -> None:
        if not self.closed and self._owner.is_current:
            self.closed = True
            with suppress(FileError):  # The failure that brought us here is the one to tell.
                self._discard()

    def _discard(self) -> None:
        self.store.close()
        if self.store.direct:
            _delete(self._base, self._format, self.store.written)


def _waves(format: StoreFormat, keys: Iterable[str]) -> list[list[str]]:
    order = format.writing_order
    return [list(wave) for _, wave in itertools.groupby(sorted(keys, key=order), order)]


def _delete(store: KeyStore, format: StoreFormat, keys: Iterable[str]) -> None:
    """Delete metadata first, so that an array never reads as fill for want of its chunks."""
    for wave in reversed(_waves(format, keys)):
        store.put_many([(key, None) for key in wave])


class _Overlay(KeyStore):
    """A store with a transaction's changes laid over it. If `direct`, they go straight into it."""

    remote = True

    def __init__(self, base: KeyStore, format: StoreFormat) -> None:
        self.location, self.nodes_only = base.location, base.nodes_only
        self._base, self._format = base, format
        self._lock, self._folder = threading.Lock(), local_folder()

    def begin(self, *, direct: bool) -> None:
        """Start a transaction, with no changes."""
        self.direct, self.can_list = direct, self._base.can_list or direct
        self.written: set[str] = set()
        """The keys that the transaction has put into the store itself."""
        self._held: dict[str, Range | None] = {}
        """Where each waiting value lies in the file. None is a deletion."""
        self._cleared: set[str] = set()
        self._end = 0

    def get(self, key: str, limit: int) -> Buffer | None:
        return self.get_many([key], limit)[0]

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        shown = list(filter(self._shows, keys))
        found = dict(zip(shown, self._base.get_many(shown, limit), strict=True))
        return [
            self._file.read(*place) if (place := self._held.get(key)) else found.get(key)
            for key in keys
        ]

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        if (place := self._held.get(key)) is None:
            return self._base.excerpt(key, ranges) if self._shows(key) else None
        start, nbytes = place
        inside = (clipped(each, nbytes) for each in ranges)
        return Excerpt([self._file.read(start + at, n) for at, n in inside], nbytes, place)

    def keys(self, folder: str) -> Iterator[str]:
        held = (key for key, place in list(self._held.items()) if place)
        stored = list(self.written) if self.direct else filter(self._shows, self._base.keys(folder))
        return (key for key in itertools.chain(held, stored) if key.startswith(under(folder)))

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        for key, place in list(self._held.items()):
            if place and key.startswith(under(folder)):
                yield key, place[1]
        if not self.direct or any(key.startswith(under(folder)) for key in list(self.written)):
            yield from (each for each in self._base.sizes(folder) if self._shows(each[0]))

    def folders(self, folder: str) -> list[str]:
        """New groups and arrays are the catalog's to know."""
        return [] if "" in self._cleared else self._base.folders(folder)

    def files(self, folder: str) -> dict[str, int]:
        found = {} if "" in self._cleared else self._base.files(folder)
        return {name: n for name, n in found.items() if self._shows(under(folder, name))}

    def put(self, key: str, parts: Parts | None) -> None:
        self.put_many([(key, parts)])

    def put_many(self, items: Sequence[tuple[str, Parts | None]]) -> None:
        passed = []
        for key, parts in items:
            if not self.direct or key.startswith(f"{WORK}/"):
                self._hold(key, parts)
            elif parts is not None or key in self.written:
                passed.append((key, parts))
        self.written.update(key for key, _ in passed)
        self._base.put_many(passed)
        self.written.difference_update(key for key, parts in passed if parts is None)

    def clear(self, folder: str) -> None:
        if folder and not self.direct and self._cleared.isdisjoint([folder, *ancestors(folder)]):
            self._format.check_deletable(self._base, folder)
        self._held = {k: v for k, v in self._held.items() if not k.startswith(under(folder))}
        if self.direct:
            _delete(self, self._format, self.keys(folder))
        self._cleared.add(folder)

    def hidden(self) -> set[str]:
        """The keys of the store that the transaction has deleted."""
        cleared = () if self.direct else map(self._base.keys, self._cleared)
        deleted = (key for key, place in self._held.items() if place is None and not self.direct)
        return set(itertools.chain(deleted, *cleared))

    def write_held(self) -> None:
        batch: list[tuple[str, Parts | None]] = []
        nbytes = 0
        for key, place in self._held.items():
            if place and not key.startswith(f"{WORK}/"):
                batch.append((key, [self._file.read(*place)]))
                if (nbytes := nbytes + place[1]) > _BATCH_NBYTES:
                    self._base.put_many(batch)
                    batch, nbytes = [], 0
        self._base.put_many(batch)

    def close(self) -> None:
        if file := self.__dict__.pop("_file", None):
            file.close()

    def _shows(self, key: str) -> bool:
        """Whether the store's own value for a key is the one that counts."""
        if self.direct:
            return key in self.written
        return key not in self._held and self._cleared.isdisjoint(ancestors(key))

    def _hold(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            self._held[key] = None
            return
        value = b"".join(parts)
        with self._lock:
            file, start, self._end = self._file, self._end, self._end + len(value)
        file.write(start, memoryview(value))
        self._held[key] = start, len(value)

    @cached_property
    def _file(self) -> ScratchFile:
        return ScratchFile.create(self._folder, 0)
