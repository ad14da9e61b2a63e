"""Rows at rest in a scratch file, until the last item has settled every shape and type.

A shuffle is a merge sort on random keys. Each run of rows is sorted as it is put away, and the
runs are read back one range of keys at a time. So it is uniform, reads each run from front to
back, and depends on the seed and the number of rows alone.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chunkwright.datasets.block import RowBlock, objects, split, widths
from chunkwright.formats.pack_layout import ColumnSpec
from chunkwright.model.types import Values
from chunkwright.storage.scratch import ScratchFile


@dataclass(slots=True)
class _Tape:
    """An array in the scratch file, read from its front."""

    file: ScratchFile
    offset: int
    dtype: np.dtype[Any]

    def peek(self, count: int) -> Values:
        values = np.empty(count, self.dtype)
        self.file.read_into(self.offset, values.view(np.uint8).data)
        return values

    def read(self, count: int) -> Values:
        values = self.peek(count)
        self.offset += values.nbytes
        return values


@dataclass(slots=True)
class _StoredBlock:
    """Where one column of one run lies in the scratch file."""

    rank: int
    shapes: _Tape
    values: _Tape
    widths: _Tape | None
    """The length of each string, if `values` are the bytes of strings."""
    outlines: "_StoredBlock | None"

    def read(self, count: int, spec: ColumnSpec) -> RowBlock:
        """The next fields, in the column's final type and rank."""
        return conformed(self._next(count), spec)

    def _next(self, count: int) -> RowBlock:
        stored = self.shapes.read(count * self.rank).reshape(count, self.rank)
        size = int(stored.prod(axis=1).sum())
        if self.widths is None:
            values = self.values.read(size)
        else:
            lengths = self.widths.read(size)
            values = objects(split(self.values.read(int(lengths.sum())).tobytes(), lengths))
        return RowBlock(stored, values, self.outlines._next(count) if self.outlines else None)


def conformed(block: RowBlock, spec: ColumnSpec) -> RowBlock:
    """Some fields of a column, in the type and rank that it came to have in the end."""
    (count, rank), values, outlines = block.shapes.shape, block.values, block.outlines
    shapes = np.full((count, len(spec.largest)), -1, np.int64)
    if rank > len(spec.largest):
        # All were None, and it was not yet known that they stand for scalars.
        values = np.zeros(count) if spec.kind == "number" else objects([b""] * count)
    else:
        shapes[:, :rank] = block.shapes
    if outlines is None and spec.outline_size:
        outlines = RowBlock(np.zeros((count, 1), np.int64), np.empty(0, np.int64))
    # `[]` takes the length that all other fields have along an axis, if they agree.
    agreed = [0 if axis in spec.varying else n for axis, n in enumerate(spec.largest)]
    return RowBlock(
        np.where(shapes < 0, np.array(agreed, np.int64), shapes),
        values.astype(spec.dtype if spec.kind == "number" else object, copy=False),
        outlines,
    )


@dataclass(slots=True)
class _SortedRun:
    """Rows that were put away together, in the order of their keys if they have any."""

    length: int
    blocks: dict[str, _StoredBlock]
    keys: _Tape | None = None
    next_key: int = 0
    keys_left: int = 0

    def keys_up_to(self, last: int) -> Values:
        """Take the keys that are at most `last` from the front of the run."""
        assert self.keys is not None
        ahead = 64
        while True:
            keys = self.keys.peek(min(ahead, self.keys_left))
            count = int(keys.searchsorted(np.uint64(last), "right"))
            if count < len(keys):
                self.next_key = int(keys[count])
            if count < len(keys) or count == self.keys_left:
                self.keys_left -= count
                return self.keys.read(count)
            ahead *= 8


class Spool:
    """Keeps runs of rows in a scratch file, and gives them back in order or shuffled."""

    def __init__(self, folder: str, seed: int | None) -> None:
        self._file = ScratchFile.create(folder, 0)
        self._random = None if seed is None else np.random.PCG64(seed)
        self._runs: list[_SortedRun] = []
        self._ahead: dict[str, list[tuple[int, _StoredBlock]]] = {}
        self._end = 0

    def close(self) -> None:
        self._file.close()

    def put(self, count: int, blocks: Iterable[tuple[str, RowBlock]]) -> None:
        """Put away `count` rows, given as a block for each column."""
        if self._random is None:
            self._runs.append(_SortedRun(count, {n: self._store(block) for n, block in blocks}))
            return
        keys = self._random.random_raw(count)
        order = np.argsort(keys, kind="stable")
        stored = {name: self._store(block.reordered(order)) for name, block in blocks}
        self._runs.append(
            _SortedRun(count, stored, self._write(keys[order]), int(keys.min()), count)
        )

    def put_late_column(self, name: str, blanks: Callable[[int], RowBlock]) -> None:
        """Give the rows that were put a new column, whose fields are all alike."""
        for run in self._runs:
            run.blocks[name] = self._store(blanks(run.length))

    def put_ahead(self, name: str, blocks: Iterable[RowBlock]) -> None:
        """Put away fields of one column that come before all runs, and are never shuffled."""
        self._ahead[name] = [(len(block.shapes), self._store(block)) for block in blocks]

    def column(self, spec: ColumnSpec) -> Iterator[RowBlock]:
        """A column's fields in their final order, about as many at a time as were put."""
        for count, block in self._ahead.pop(spec.name, ()):
            yield block.read(count, spec)
        blocks = [run.blocks.pop(spec.name) for run in self._runs]
        if self._random is None:
            for run, block in zip(self._runs, blocks, strict=True):
                yield block.read(run.length, spec)
            return
        for counts_tape, order_tape in self._merges:
            counts = counts_tape.peek(len(blocks))
            parts = (blocks[n].read(int(counts[n]), spec) for n in np.flatnonzero(counts).tolist())
            # With no name for a step's result, no more than two copies are in memory at once.
            yield RowBlock.joined([*parts]).reordered(order_tape.peek(int(counts.sum())))

    @cached_property
    def _merges(self) -> list[tuple[_Tape, _Tape]]:
        """For each range of keys, how many rows each run has in it, and their order."""
        merges, none = [], np.empty(0, np.uint64)
        for part in range(1, len(self._runs) + 1):
            last = part * 2**64 // len(self._runs) - 1
            keys = [
                run.keys_up_to(last) if run.keys_left and run.next_key <= last else none
                for run in self._runs
            ]
            if len(order := np.argsort(np.concatenate(keys), kind="stable")):
                merges.append((self._write(np.array(list(map(len, keys)))), self._write(order)))
        return merges

    def _store(self, block: RowBlock) -> _StoredBlock:
        values, lengths = block.values, None
        if values.dtype == object:
            lengths = self._write(widths(values))
            values = np.frombuffer(b"".join(values), np.uint8)
        rank = block.shapes.shape[1]
        outlines = self._store(block.outlines) if block.outlines else None
        return _StoredBlock(rank, self._write(block.shapes), self._write(values), lengths, outlines)

    def _write(self, values: Values) -> _Tape:
        tape = _Tape(self._file, self._end, values.dtype)
        self._file.write(self._end, values.ravel().view(np.uint8).data)
        self._end += values.nbytes
        return tape


def shuffled_order(seed: int, length: int) -> Values:
    """The order in which a spool with this seed gives back so many rows."""
    return np.argsort(np.random.PCG64(seed).random_raw(length), kind="stable")
