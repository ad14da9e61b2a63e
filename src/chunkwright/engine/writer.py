"""Whole chunks on their way out: gathered and encoded on all cores, then stored in order."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.workers import Workers, even_slices, staging
from chunkwright.formats.backing import Encoded
from chunkwright.geometry.coords import group_rows
from chunkwright.geometry.types import Buffer, Cell, Coords, Values
from chunkwright.planning.footprint import batch_count, worth_sharing

_TUNE_NBYTES = 32 * 2**20
"""A smaller write would spend more on choosing an encoder than it could save."""

_FILE_SECONDS = 50e-6
_RETUNE_NBYTES = 2**30
_SAMPLE_NBYTES = 2 * 2**20

Produce = Callable[[Coords], Encoded]


class ChunkWriter:
    def __init__(self, coder: ChunkCoder, workers: Workers) -> None:
        self.coder = coder
        self.workers = workers
        self._store = coder.store
        self._pipeline = coder.store.pipeline
        self._tuned_for_nbytes = 0

    def write(self, coords: Coords, start: Cell, values: Values) -> None:
        """Cut the chunks at `coords` from `values`, whose corner is the cell `start`."""
        chunks = np.array(self.coder.layout.chunks, np.int64)

        def cut(batch: Coords, room: memoryview) -> None:
            self.coder.gather(values, batch * chunks - start, room)

        self.encode(coords, cut)

    def encode(self, coords: Coords, cut: Callable[[Coords, memoryview], None]) -> None:
        """`cut` lays the chunks of a batch end to end, in kernel form. Any thread may call it."""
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
            self._pipeline = self._store.pipeline.tuned(sample, fused=self.coder.fused)
            self._tuned_for_nbytes = _RETUNE_NBYTES
            del sample
        self._tuned_for_nbytes -= len(coords) * nbytes
        self._emit(coords, lambda batch: self._encoded(stage(batch)))

    def copy(self, coords: Coords, source: ChunkCoder) -> None:
        def fetch(batch: Coords) -> Encoded:
            encoded = source.store.fetch(batch)
            if not any(encoded.masks or ()) or self._store.takes_masks:
                return encoded
            chunks = source.decode(batch, encoded)
            fresh = iter(self._encoded([chunk for chunk in chunks if chunk is not None]).payloads)
            return Encoded([None if chunk is None else next(fresh) for chunk in chunks])

        self._emit(coords, fetch)

    def _encoded(self, chunks: Sequence[Buffer]) -> Encoded:
        return Encoded(*self._pipeline.encode(chunks, fused=self.coder.fused))

    def _emit(self, coords: Coords, produce: Produce) -> None:
        workers, nbytes = self.workers, self.coder.nbytes
        seconds = (
            nbytes / self._pipeline.encode_rate + _FILE_SECONDS * self._store.concurrent_stores
        )
        if not self._store.remote and not worth_sharing(len(coords), seconds, nbytes):
            workers = Workers(1)
        most = min(batch_count(nbytes), max(-(-len(coords) // (2 * workers.threads - 1)), 1))
        if self.coder.layout.shards is None:
            units = [coords[batch] for batch in even_slices(len(coords), most)]
        else:
            units = self._by_shard(coords)

        def batches(unit: Coords) -> list[Coords]:
            return [unit[batch] for batch in even_slices(len(unit), most)]

        if self._store.concurrent_stores and len(units) >= 2 * workers.threads:
            workers.each(
                lambda unit: self._store.store(unit, _joined(list(map(produce, batches(unit))))),
                units,
            )
            return
        everything = itertools.chain.from_iterable(map(batches, units))
        with closing(workers.map(produce, everything)) as produced:
            for unit in units:
                pieces = list(itertools.islice(produced, len(batches(unit))))
                self._store.store(unit, _joined(pieces))

    def _by_shard(self, coords: Coords) -> list[Coords]:
        layout = self.coder.layout
        per_shard = np.array(layout.write_unit, np.int64) // np.array(layout.chunks, np.int64)
        return [coords[rows] for rows in group_rows(coords // per_shard)]


def _joined(pieces: list[Encoded]) -> Encoded:
    if len(pieces) == 1:
        return pieces[0]
    payloads = [payload for piece in pieces for payload in piece.payloads]
    masks = [mask for piece in pieces for mask in piece.masks or [0] * len(piece.payloads)]
    return Encoded(payloads, masks if any(masks) else None)
