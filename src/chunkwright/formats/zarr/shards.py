"""The fast route to an array whose chunks lie in shards."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkwright.errors import CorruptError, FileError
from chunkwright.formats.zarr.chunks import KeyedChunks
from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.formats.zarr.shard_index import IndexFormat, Table
from chunkwright.model.backing import Encoded
from chunkwright.model.grid import Grid
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords
from chunkwright.storage.keys import Excerpt, KeyStore, Range

# A gap between two chunks is read with them while that is cheaper than one more request.
_LOCAL_GAP_NBYTES = 16 * 2**10
_REMOTE_GAP_NBYTES = 256 * 2**10
_CACHE_NBYTES = 8 * 2**20
_CACHE_ENTRY_NBYTES = 512
_LISTING_BATCH = 64
_ATTEMPTS = 4
_BATCH_CHUNKS = 4096
_SMALL_NBYTES = 4096
"""Smaller payloads are joined, as each object would take a good part of their size again."""


class _Index(NamedTuple):
    table: Table
    version: Hashable


class _Share(NamedTuple):
    """The part of a request that falls into one shard."""

    key: str
    coord: Coord
    rows: NDArray[np.intp]
    """Places in the request."""
    slots: NDArray[np.int64]
    """Places in the shard's index."""


class _Reads:
    """The fewest ranges that cover the stored chunks of a share."""

    def __init__(self, share: _Share, table: Table, gap_nbytes: int) -> None:
        entries = table[share.slots]
        order = np.argsort(entries[:, 0], kind="stable")[np.count_nonzero(entries[:, 0] < 0) :]
        self.rows = share.rows[order]
        starts = entries[order, 0]
        stops = starts + entries[order, 1]
        reach = np.maximum.accumulate(stops)
        gaps = starts[1:] - reach[:-1]
        # Gaps take memory too, so together they may not be much larger than the chunks.
        wasted_nbytes = gaps[gaps <= gap_nbytes].sum()
        if wasted_nbytes > (stops - starts).sum() + 4 * gap_nbytes:
            gap_nbytes = int((stops - starts).mean())
        begins = np.ones(len(order), bool)
        begins[1:] = gaps > gap_nbytes
        self._run = np.cumsum(begins) - 1
        firsts, lasts = starts[begins], reach[np.roll(begins, -1)]
        self.ranges: list[Range] = list(
            zip(firsts.tolist(), (lasts - firsts).tolist(), strict=True)
        )
        self._starts, self._stops = starts - firsts[self._run], stops - firsts[self._run]

    def deal(self, parts: list[Buffer], payloads: list[Buffer | None]) -> None:
        views = [memoryview(part) for part in parts]
        columns = self.rows, self._run, self._starts, self._stops
        for row, run, start, stop in zip(*(column.tolist() for column in columns), strict=True):
            payloads[row] = views[run][start:stop]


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
    """Indexes are cached, and each read checks that its shard is still the one indexed."""

    def __init__(
        self, store: KeyStore, meta: ArrayMeta, pipeline: Pipeline, index: IndexFormat
    ) -> None:
        super().__init__(store, meta, pipeline)
        self._format, self._shards = index, meta.units
        self._arguments = store, meta, pipeline, index
        self._cache: dict[str, _Index] = {}
        self._locks = [threading.Lock() for _ in range(16)]

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedChunks, self._arguments

    def fetch(self, coords: Coords) -> Encoded:
        payloads: list[Buffer | None] = [None] * len(coords)
        shares = self._shares(coords)
        for _ in range(_ATTEMPTS):
            if not (shares := self._read(shares, payloads)):
                return Encoded(payloads)
        raise FileError(
            f"shard {shares[0].key!r} of {self.label} keeps being replaced while it is read. "
            "Try again when its writer has finished."
        )

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        shard, slot = [], 0
        for position, count in zip(coord, self._format.counts, strict=True):
            shard.append(position // count)
            slot = slot * count + position % count
        key = self._keys.key(shard)
        if (index := self._indexes([key])[0]) is None:
            return None, 0
        offset, nbytes = index.table[slot].tolist()
        if nbytes > 0:
            excerpt = self._store.excerpt(key, [(offset, nbytes)])
            if excerpt is not None and excerpt.version == index.version:
                return excerpt.parts[0], 0
        return self.fetch(np.array([coord], np.int64)).payloads[0], 0

    def places(self, coords: Coords) -> Iterator[tuple[str, Range]]:
        """The key and the range of each chunk that is stored."""
        for share in self._shares(coords):
            if (index := self._indexes([share.key])[0]) is not None:
                entries = index.table[share.slots].tolist()
                yield from ((share.key, (at, nbytes)) for at, nbytes in entries if nbytes > 0)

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
        return sum(int(np.count_nonzero(present)) for _, present in self._presence())

    def _presence(self) -> Iterator[tuple[Coords, NDArray[np.bool_]]]:
        """For each stored shard, its first chunk and which of its chunks in the array exist."""
        shards = self._keys.stored(self._store, self._shards.counts)
        step = max(min(_LISTING_BATCH, _CACHE_NBYTES // 4 // self._format.nbytes), 1)
        for start in range(0, len(shards), step):
            batch = shards[start : start + step]
            for shard, index in zip(batch, self._indexes(self._named(batch)), strict=True):
                if index is not None:
                    present = index.table[:, 0].reshape(self._format.counts) >= 0
                    yield shard * self._format.counts, present[self._inside(shard.tolist())]

    def _inside(self, shard: Sequence[int]) -> tuple[slice, ...]:
        return tuple(map(slice, Grid(self._shards.box(shard).shape, self.layout.chunks).counts))

    def _shares(self, coords: Coords) -> list[_Share]:
        if not len(coords):
            return []
        shards, inner = np.divmod(coords, np.array(self._format.counts, np.int64))
        slots = np.zeros(len(coords), np.int64)
        for axis, count in enumerate(self._format.counts):
            slots = slots * count + inner[:, axis]
        groups = [np.arange(len(coords))]
        if (shards != shards[0]).any():
            order = np.lexsort(shards.T[::-1])
            groups = np.split(order, np.flatnonzero(np.diff(shards[order], axis=0).any(axis=1)) + 1)
        places = [tuple(shards[rows[0]].tolist()) for rows in groups]
        return [
            _Share(self._keys.key(place), place, rows, slots[rows])
            for place, rows in zip(places, groups, strict=True)
        ]

    def _read(self, shares: list[_Share], payloads: list[Buffer | None]) -> list[_Share]:
        """Fill in `payloads`, and return the shares whose index turned out to be stale."""
        gap_nbytes = _REMOTE_GAP_NBYTES if self.remote else _LOCAL_GAP_NBYTES
        indexes = self._indexes([share.key for share in shares])
        jobs = [
            (share, index, _Reads(share, index.table, gap_nbytes))
            for share, index in zip(shares, indexes, strict=True)
            if index is not None
        ]
        # Where only absent chunks are wanted, one byte shows whether they still are absent.
        requests = [(share.key, reads.ranges or [(0, 1)]) for share, _, reads in jobs]
        stale = []
        for (share, index, reads), got in zip(jobs, self._store.excerpts(requests), strict=True):
            if got is not None and got.version == index.version:
                reads.deal(got.parts, payloads)
            else:
                self._cache.pop(share.key, None)
                stale.append(share)
        return stale

    def _indexes(self, keys: Sequence[str]) -> list[_Index | None]:
        found = [self._cache.get(key) for key in keys]
        missing = [at for at, index in enumerate(found) if index is None]
        if missing:
            excerpts = self._store.excerpts([(keys[at], [self._format.range]) for at in missing])
            for at, excerpt in zip(missing, excerpts, strict=True):
                found[at] = None if excerpt is None else self._remember(keys[at], excerpt)
        return found

    def _remember(self, key: str, excerpt: Excerpt) -> _Index:
        try:
            index = _Index(self._format.decode(excerpt.parts[0], excerpt.nbytes), excerpt.version)
        except ValueError as error:
            raise CorruptError(
                f"shard {key!r} of {self.label} is damaged: {error}",
                cause=str(error),
                remedy="Restore it from a copy.",
            ) from None
        if len(self._cache) * (self._format.nbytes + _CACHE_ENTRY_NBYTES) > _CACHE_NBYTES:
            self._cache.clear()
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
