"""Whole chunks on their way out: gathered and encoded on all cores, then stored in order."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import numpy as np

from chunkwright.engine.coder import ChunkCoder, FillChunks
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.model.backing import Encoded
from chunkwright.model.grid import group_rows
from chunkwright.model.types import Buffer, Cell, Coords, Values
from chunkwright.planning.footprint import batch_count, worth_sharing

_TUNE_NBYTES = 32 * 2**20
"""A smaller write would spend more on choosing an encoder than it could save."""

_FILE_SECONDS = 50e-6
_RETUNE_NBYTES = 2**30
_SAMPLE_NBYTES = 2 * 2**20

Produce = Callable[[Coords], Encoded]


class ChunkWriter:
    """Encodes and stores whole chunks of one array."""

    def __init__(self, coder: ChunkCoder, workers: Workers) -> None:
        self.coder = coder
        self.workers = workers
        self.blanks: FillChunks | None = None
        """Set while the array stores nothing that would show through a chunk that is left out."""
        self._backing = coder.backing
        self._pipeline = coder.backing.pipeline
        self._tuned_for_nbytes = 0

    def write(self, coords: Coords, start: Cell, values: Values) -> None:
        """Cut the chunks at `coords` from `values`, whose corner is the cell `start`."""
        chunks = np.array(self.coder.layout.chunks, np.int64)

        def cut(batch: Coords, room: memoryview) -> None:
            self.coder.gather(values, batch * chunks - start, room)

        self.encode(coords, cut)

    def encode(self, coords: Coords, cut: Callable[[Coords, memoryview], None]) -> None:
        """Encode and store chunks, which `cut` lays end to end in kernel form, on any thread."""
        if not len(coords):
            return
        self.coder.check_size()
        nbytes = self.coder.nbytes

        def stage(batch: Coords) -> list[memoryview]:
            room = staging(len(batch) * nbytes)
            cut(batch, room)
            return [room[at : at + nbytes] for at in range(0, len(room), nbytes)]

        if self._tuned_for_nbytes <= 0 and len(coords) * nbytes >= _TUNE_NBYTES:
            count = min(max(_SAMPLE_NBYTES // nbytes, 1), len(coords), 64)
            spread = ((np.arange(count) + 0.5) * len(coords) / count).astype(int)
            sample = stage(coords[spread])
            self._pipeline = self._backing.pipeline.tuned(sample, fused=self.coder.fused)
            self._tuned_for_nbytes = _RETUNE_NBYTES
            del sample
        self._tuned_for_nbytes -= len(coords) * nbytes
        self._emit(coords, lambda batch: self._encoded(stage(batch)))

    def copy(self, coords: Coords, source: ChunkCoder) -> None:
        """Store another array's chunks, decoding only those whose masks cannot be recorded."""
        blanks = self.blanks and FillChunks(source)

        def fetch(batch: Coords) -> Encoded:
            encoded = source.backing.fetch(batch)
            if not any(encoded.masks or ()) or self._backing.takes_masks:
                return blanks.dropped(batch, encoded) if blanks else encoded
            return self._encoded(source.decode(batch, encoded))

        self._emit(coords, fetch)

    def _encoded(self, chunks: Sequence[Buffer | None]) -> Encoded:
        blanks = self.blanks
        wanted = {
            place: chunk
            for place, chunk in enumerate(chunks)
            if chunk is not None and not (blanks and blanks.is_blank(chunk))
        }
        if not wanted:
            return Encoded([None] * len(chunks))
        payloads, masks = self._pipeline.encode([*wanted.values()], fused=self.coder.fused)
        if len(wanted) == len(chunks):
            return Encoded(payloads, masks)
        made = dict(zip(wanted, payloads, strict=True))
        skipped = dict(zip(wanted, masks or (), strict=False))
        places = range(len(chunks))
        return Encoded([*map(made.get, places)], masks and [skipped.get(at, 0) for at in places])

    def _emit(self, coords: Coords, produce: Produce) -> None:
        """Produce batches on the workers, and store each write unit in one call."""
        workers, nbytes = self.workers, self.coder.nbytes
        seconds = (
            nbytes / self._pipeline.encode_rate + _FILE_SECONDS * self._backing.concurrent_stores
        )
        if not self._backing.remote and not worth_sharing(len(coords), seconds, nbytes):
            workers = Workers(1)
        most = min(batch_count(nbytes), max(-(-len(coords) // (2 * workers.threads - 1)), 1))
        if self.coder.layout.shards is None:
            units = [coords[batch] for batch in even_slices(len(coords), most)]
        else:
            units = self._by_shard(coords)

        def batches(unit: Coords) -> list[Coords]:
            return [unit[batch] for batch in even_slices(len(unit), most)]

        if self._backing.concurrent_stores and len(units) >= 2 * workers.threads:
            workers.each(lambda unit: self._put(batches(unit), map(produce, batches(unit))), units)
            return
        everything = itertools.chain.from_iterable(map(batches, units))
        with closing(workers.map(produce, everything)) as produced:
            for some in map(batches, units):
                self._put(some, itertools.islice(produced, len(some)))

    def _put(self, batches: list[Coords], produced: Iterable[Encoded]) -> None:
        pairs: Iterable[tuple[Coords, Encoded]] = zip(batches, produced, strict=True)
        self._backing.store_batches(filter(None, map(_present, pairs)) if self.blanks else pairs)

    def _by_shard(self, coords: Coords) -> list[Coords]:
        layout = self.coder.layout
        per_shard = np.array(layout.write_unit, np.int64) // np.array(layout.chunks, np.int64)
        if not len(coords) or (coords.min(0) // per_shard != coords.max(0) // per_shard).any():
            return [coords[rows] for rows in group_rows(coords // per_shard)]
        return [coords]


def _present(batch: tuple[Coords, Encoded]) -> tuple[Coords, Encoded] | None:
    """Only the chunks that have a payload. A backing would take None as an order to delete."""
    coords, (payloads, masks) = batch
    rows = [row for row, payload in enumerate(payloads) if payload is not None]
    if len(rows) == len(payloads):
        return batch
    kept = Encoded([payloads[row] for row in rows], masks and [masks[row] for row in rows])
    return (coords[rows], kept) if rows else None
