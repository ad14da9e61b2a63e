"""Copying text and sequences in bounded memory, though their size is not in their type.

A block is read in pieces, each weighed first where its format can tell. A block that turns out
too heavy is given up and moved as two halves.
"""

import math
from collections.abc import Iterator

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.errors import BudgetError
from chunkwright.model.backing import RegionBacking
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Values
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.footprint import DECODING_COPIES, ENCODING_COPIES, HELD_COPIES

_PIECE_NBYTES = MiB
_PIECE_CELLS = 2**15
_CELL_NBYTES = 96
"""The Python object around a value."""


class RaggedReader:
    """Reads values of variable length in parts that fit `room_nbytes`."""

    def __init__(self, source: Access, target: Access, room_nbytes: int) -> None:
        self._source, self._room_nbytes = source, room_nbytes
        self._chunk_unit, cell = target.layout.write_unit, (1,) * len(source.layout.shape)
        self._source_unit = cell if _splits_chunks(source) else source.layout.chunks
        self._target_unit = cell if _splits_chunks(target) else self._chunk_unit
        self._copies = HELD_COPIES + (0 if _splits_chunks(target) else ENCODING_COPIES)

    def parts(self, box: Box) -> Iterator[tuple[Box, Values]]:
        """The values of `box`, in parts that the target can take within the memory."""
        waiting = [box]
        while waiting:
            part = waiting.pop()
            halves = part.halves(self._chunk_unit) or part.halves(self._target_unit)
            values = np.empty(part.shape, self._source.layout.dtype)
            if not (needed := self._read(part, values)):
                yield part, values
            elif halves:
                waiting += reversed(halves)
            else:
                raise BudgetError(
                    f"cannot copy {self._source.label} within the memory allowed: its values from "
                    f"{list(part.start)} on are so long that one chunk of them needs at least "
                    f"{format_size(needed)}, and {format_size(self._room_nbytes)} are left. Raise "
                    "memory, or choose smaller chunks."
                )

    def _read(self, box: Box, out: Values) -> int:
        """Fill `out` and give 0, or stop and give the memory that it would take at least."""
        held = 0
        for piece, weight in self._pieces(box):
            exact = weight is not None and _splits_chunks(self._source)
            needed = held + (weight or 0) * (HELD_COPIES if exact else DECODING_COPIES)
            if exact:
                held += weight or 0
            if (needed := max(needed, held * self._copies)) > self._room_nbytes:
                return needed
            values = self._source.read_box(piece, piece.of(out, box.start))
            held += piece.size * _CELL_NBYTES // self._copies
            if not exact:
                held += _weight(values, math.inf if weight is None else weight)
            if held * self._copies > self._room_nbytes:
                return held * self._copies
        return 0

    def _pieces(self, box: Box) -> Iterator[tuple[Box, int | None]]:
        backing, chunks = self._source.backing, self._source.layout.chunks
        for batch in Grid(self._source.layout.shape, chunks).within(box, _PIECE_CELLS):
            waiting = [batch]
            while waiting:
                piece = waiting.pop()
                weight = backing.weigh(piece) if isinstance(backing, RegionBacking) else None
                if weight is None:
                    yield from ((each, None) for each in self._source.grid.within(piece, 256))
                elif weight > _PIECE_NBYTES and (
                    halves := piece.halves(chunks) or piece.halves(self._source_unit)
                ):
                    waiting += reversed(halves)
                else:
                    yield piece, weight


def _splits_chunks(access: Access) -> bool:
    return isinstance(access.backing, RegionBacking) and access.backing.splits_chunks


def _weight(values: Values, most: float) -> int:
    """The bytes that values point at, where `most` is known to be no less."""
    if values.dtype.names:
        return sum(_weight(values[name], most) for name in values.dtype.names)
    if values.dtype.kind == "T":
        return int(min(4 * int(np.strings.str_len(values).sum()), most))
    if values.dtype.kind != "O":
        return 0
    return sum(
        cell.nbytes if isinstance(cell, np.ndarray) else cell.__sizeof__() for cell in values.flat
    )
