"""The fast route to a Zarr array's chunks, which each have a key or else lie in shards."""

import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkwright.errors import CorruptError, FileError
from chunkwright.formats.zarr.codecs import IndexFormat, Table
from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.model.backing import ChunkBacking, Encoded
from chunkwright.model.bytes import ByteSource
from chunkwright.model.chunk_map import ChunkIndex, ChunkMap, chunk_numbers
from chunkwright.model.grid import Grid, group_rows
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords
from chunkwright.storage.keys import Excerpt, KeyStore, ReplacedError, StoredValue
from chunkwright.storage.ranges import read_chunks

_CACHE_NBYTES = 8 * 2**20
_CACHE_ENTRY_NBYTES = 512
_LISTING_BATCH = 64
_ATTEMPTS = 4
_BATCH_CHUNKS = 4096
_SMALL_NBYTES = 4096
"""Smaller payloads are joined, as each object would take a good part of their size again."""


class KeyedChunks(ChunkBacking):
    """Chunks that are each one value of a store. It pickles without a handle."""

    concurrent_stores = True

    def __init__(self, store: KeyStore, meta: ArrayMeta, pipeline: Pipeline) -> None:
        self.label, self.layout, self.pipeline = meta.label, meta.layout, pipeline
        self.remote = store.remote
        self._store, self._keys, self._null_fill = store, meta.keys, meta.null_fill
        self._limit = 2 * self.layout.chunk_nbytes + 2**20
        """No sane encoder makes more of a chunk."""

    @property
    def implies_fill(self) -> bool:
        return not self._null_fill

    def fetch(self, coords: Coords) -> Encoded:
        return Encoded(self._store.get_many(self._keys.each(coords), self._limit))

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        return self._store.get(self._keys.key(coord), self._limit), 0

    def store(self, coords: Coords, chunks: Encoded) -> None:
        values = [None if each is None else [each] for each in self._explicit(chunks.payloads)]
        self._store.put_many(list(zip(self._keys.each(coords), values, strict=True)))

    def stored(self) -> Coords:
        return self._keys.stored(self._store, self.layout.grid.counts)

    def stored_count(self) -> int:
        return len(self.stored()) if self._store.can_list else self.layout.grid.count

    def _explicit(self, payloads: Sequence[Buffer | None]) -> Sequence[Buffer | None]:
        """Put a chunk of fill for each None under a null fill, which readers take for anything."""
        if not self._null_fill or all(payload is not None for payload in payloads):
            return payloads
        values = np.full(self.layout.chunks, self.layout.fill).tobytes()
        (blank,), _ = self.pipeline.encode([values], fused=False)
        return [blank if payload is None else payload for payload in payloads]


class _Share(NamedTuple):
    """The part of a request that falls into one shard."""

    key: str
    coord: Coord
    rows: NDArray[np.intp]
    """Places in the request."""
    slots: NDArray[np.int64]
    """Places in the shard's index."""


class _Draft:
    """The new chunks of a shard, end to end."""

    def __init__(self, count: int) -> None:
        self.table: Table = np.full((count, 2), -1, np.int64)
        self.named = np.zeros(count, bool)
        self.parts: list[Buffer] = []
        self._nbytes = 0

    def add(self, slots: NDArray[np.int64], payloads: Sequence[Buffer | None]) -> None:
        self.named[slots] = True
        if not (parts := [payload for payload in payloads if payload is not None]):
            return
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        stops = np.cumsum(lengths) + self._nbytes
        present = slots[[payload is not None for payload in payloads]]
        self.table[present, 0], self.table[present, 1] = stops - lengths, lengths
        self.parts += [b"".join(parts)] if lengths.max() < _SMALL_NBYTES else parts
        self._nbytes = int(stops[-1])


class ShardedChunks(KeyedChunks):
    """Chunks in shards. Indexes are cached; a read checks that its shard is the one indexed."""

    def __init__(
        self, store: KeyStore, meta: ArrayMeta, pipeline: Pipeline, index: IndexFormat
    ) -> None:
        super().__init__(store, meta, pipeline)
        self._format, self._shards = index, meta.units
        self._arguments = store, meta, pipeline, index
        self._cache: dict[str, ChunkIndex] = {}
        self._locks = [threading.Lock() for _ in range(16)]

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedChunks, self._arguments

    def fetch(self, coords: Coords) -> Encoded:
        with suppress(ReplacedError):
            return read_chunks(self.chunk_map(coords))
        # Shard by shard, so that a busy writer cannot spoil every attempt at a large batch.
        payloads: dict[int, Buffer | None] = {}
        for share in self._shares(coords):
            fetched = self._fetch_afresh(share.key, coords[share.rows])
            payloads.update(zip(share.rows.tolist(), fetched.payloads, strict=True))
        return Encoded([payloads[row] for row in range(len(coords))])

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        counts = self._format.counts
        key = self._keys.key(list(map(operator.floordiv, coord, counts)))
        if (index := self._cache.get(key) or self._indexes([key])[0]) is None:
            return None, 0
        offset, nbytes = index.range_of(list(map(operator.mod, coord, counts)))
        try:
            if nbytes > 0:
                return index.source.read(offset, nbytes), 0
        except ReplacedError:
            self._cache.pop(key, None)
        return self.fetch(np.array([coord], np.int64)).payloads[0], 0

    def chunk_map(self, coords: Coords) -> ChunkMap:
        """Where chunks lie. Only the indexes of their own shards are read."""
        shares = self._shares(coords)
        sources: list[ByteSource] = []
        numbers, ranges = np.zeros(len(coords), np.intp), np.full((len(coords), 2), -1)
        for share, index in zip(shares, self._indexes([s.key for s in shares]), strict=True):
            if index is not None:
                numbers[share.rows], ranges[share.rows] = len(sources), index.ranges[share.slots]
                sources.append(index.source)
        return ChunkMap(sources, numbers, ranges)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        for share in self._shares(coords):
            payloads = [chunks.payloads[row] for row in share.rows.tolist()]
            self.store_batches([(coords[share.rows], Encoded(payloads))])

    def store_batches(self, batches: Iterable[tuple[Coords, Encoded]]) -> None:
        draft, share = _Draft(self._format.count), None
        for coords, chunks in batches:
            (share,) = self._shares(coords)
            draft.add(share.slots, chunks.payloads)
        if share is None:
            return
        # Two threads that update one shard would otherwise lose each other's chunks.
        with self._locks[hash(share.coord) % len(self._locks)]:
            self._keep_others(share, draft)
            self._store.put(share.key, self._format.assemble(draft.parts, draft.table))
            self._cache.pop(share.key, None)

    def stored(self) -> Coords:
        found = [np.argwhere(present) + corner for corner, present in self._presence()]
        return np.concatenate([np.empty((0, len(self.layout.shape)), np.int64), *found])

    def stored_count(self) -> int:
        if not self._store.can_list:
            return self.layout.grid.count  # Counting would ask for every shard that might exist.
        return sum(int(np.count_nonzero(present)) for _, present in self._presence())

    def _presence(self) -> Iterator[tuple[Coords, NDArray[np.bool_]]]:
        """For each stored shard, its first chunk and which of its chunks in the array exist."""
        shards = self._keys.stored(self._store, self._shards.counts)
        step = max(min(_LISTING_BATCH, _CACHE_NBYTES // 4 // self._format.nbytes), 1)
        for start in range(0, len(shards), step):
            batch = shards[start : start + step]
            for shard, index in zip(batch, self._indexes(self._keys.each(batch)), strict=True):
                if index is not None:
                    present = index.ranges[:, 0].reshape(self._format.counts) >= 0
                    yield shard * self._format.counts, present[self._inside(shard.tolist())]

    def _inside(self, shard: Sequence[int]) -> tuple[slice, ...]:
        return tuple(map(slice, Grid(self._shards.box(shard).shape, self.layout.chunks).counts))

    def _shares(self, coords: Coords) -> list[_Share]:
        if not len(coords):
            return []
        shards, inner = np.divmod(coords, np.array(self._format.counts, np.int64))
        slots = chunk_numbers(inner, self._format.counts)
        groups = group_rows(shards) if (shards != shards[0]).any() else [np.arange(len(coords))]
        places = [tuple(shards[rows[0]].tolist()) for rows in groups]
        return [
            _Share(self._keys.key(place), place, rows, slots[rows])
            for place, rows in zip(places, groups, strict=True)
        ]

    def _fetch_afresh(self, key: str, coords: Coords) -> Encoded:
        """Fetch chunks of one shard, with its index read anew."""
        for _ in range(_ATTEMPTS):
            self._cache.pop(key, None)
            with suppress(ReplacedError):
                return read_chunks(self.chunk_map(coords))
        raise FileError(
            f"shard {key!r} of {self.label} keeps being replaced while it is read. Try again when "
            "its writer has finished."
        )

    def _indexes(self, keys: Sequence[str]) -> list[ChunkIndex | None]:
        found = [self._cache.get(key) for key in keys]
        missing = [at for at, index in enumerate(found) if index is None]
        if missing:
            excerpts = self._store.excerpts([(keys[at], [self._format.range]) for at in missing])
            for at, excerpt in zip(missing, excerpts, strict=True):
                found[at] = None if excerpt is None else self._remember(keys[at], excerpt)
        return found

    def _remember(self, key: str, excerpt: Excerpt) -> ChunkIndex:
        try:
            table = self._format.decode(excerpt.parts[0], excerpt.nbytes)
        except ValueError as error:
            raise CorruptError(
                f"shard {key!r} of {self.label} is damaged: {error}",
                cause=str(error),
                remedy="Restore it from a copy.",
            ) from None
        if len(self._cache) * (self._format.nbytes + _CACHE_ENTRY_NBYTES) > _CACHE_NBYTES:
            self._cache.clear()
        index = ChunkIndex(StoredValue(self._store, key, excerpt), self._format.counts, table)
        self._cache[key] = index
        return index

    def _keep_others(self, share: _Share, draft: _Draft) -> None:
        """Add the stored chunks of a shard that the draft does not replace."""
        counts, inside = self._format.counts, self._inside(share.coord)
        kept = np.zeros(counts, bool)
        kept[inside] = ~draft.named.reshape(counts)[inside]
        self._cache.pop(share.key, None)
        if not kept.any() or self._indexes([share.key])[0] is None:
            return
        slots, corner = np.flatnonzero(kept), np.array(share.coord, np.int64) * counts
        for start in range(0, len(slots), _BATCH_CHUNKS):
            some = slots[start : start + _BATCH_CHUNKS]
            coords = np.stack(np.unravel_index(some, counts), axis=1) + corner
            draft.add(some, self.fetch(coords).payloads)
