"""The values of one joined array, read from whichever files a box reaches."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from chunkwright.cf.coding import Coding
from chunkwright.cf.recoding import Recoding
from chunkwright.errors import DataError, ReadOnlyError
from chunkwright.model.backing import Layout, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.types import Shape, Values
from chunkwright.views.concat.pool import FilePool


class Piece(NamedTuple):
    location: str
    length: int
    coding: Coding
    values: Values | None
    """All that the file stores of the array, where that is little."""
    step: bool
    """The file holds one step, and its array lacks the joined axis."""
    shift: int = 0
    """What to add to offsets, for the values that earlier files put before theirs."""
    surplus: int = 0
    """How many steps the file stores beyond `length`."""
    absent: bool = False
    """The file lacks the array, which is as good as zeros."""


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


class JoinedBacking(RegionBacking):
    concurrent_reads = True

    def __init__(
        self,
        path: str,
        layout: Layout,
        axis: int,
        pieces: Sequence[Piece],
        recoding: Recoding | None,
        pool: FilePool,
    ) -> None:
        self.label = f"{path!r} in {len(pieces)} joined files"
        self.layout = layout
        self._path, self._axis, self._recoding, self._pool = path, axis, recoding, pool
        self._pieces = [piece for piece in pieces if piece.length]
        self._starts = [0, *itertools.accumulate(piece.length for piece in self._pieces)]

    def read(self, box: Box, out: Values) -> None:
        axis = self._axis
        first = bisect.bisect_right(self._starts, box.start[axis]) - 1
        for index in range(first, bisect.bisect_left(self._starts, box.stop[axis])):
            piece = self._pieces[index]
            corner = with_length((0,) * len(box.start), axis, self._starts[index])
            whole = Box.at(corner, with_length(self.layout.shape, axis, piece.length))
            part = box & whole
            shape = with_length(whole.shape, axis, piece.length + piece.surplus)
            room = out[part.relative_to(box.start).slices]
            self._read_piece(piece, shape, part.relative_to(corner), room)
            if piece.shift:
                room += piece.shift

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")

    def _read_piece(self, piece: Piece, shape: Shape, box: Box, out: Values) -> None:
        if piece.absent:
            out[...] = 0
            return
        if piece.values is not None:
            out[...] = self._recoded(piece, piece.values[box.slices])
            return
        if piece.step:
            axis = self._axis
            box = Box(_without(box.start, axis), _without(box.stop, axis))
            shape, out = _without(shape, axis), out.squeeze(axis)
        with self._pool.borrow(piece.location) as file:
            access = file.access(self._path, shape)
            if access.layout.shape != shape:
                raise DataError(
                    f"{access.label} had the shape {shape} when the join began, and now has "
                    f"{access.layout.shape}. Join the files once nothing is writing to them."
                )
            if self._recoding is None and access.layout.dtype == out.dtype:
                access.read_box(box, out)
            else:
                out[...] = self._recoded(piece, access.read_box(box))

    def _recoded(self, piece: Piece, stored: Values) -> Values:
        return stored if self._recoding is None else self._recoding.apply(piece.coding, stored)
