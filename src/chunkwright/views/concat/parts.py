"""The trees that are joined: what is remembered of each, and the few that are open at a time."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from chunkwright.cf.coding import Coding
from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError
from chunkwright.model.backing import Backing, ChunkBacking, Encoded
from chunkwright.model.grid import Grid, slab
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB
from chunkwright.system import process
from chunkwright.views.view import release

_MOST_IDLE = 16
"""An open HDF5 file holds a descriptor or two and about a megabyte of caches."""


class ChunkFormat(NamedTuple):
    """What a stored chunk's bytes mean. Arrays with equal formats can swap their chunks."""

    dtype: np.dtype[Any]
    chunks: Shape
    order: Shape | None
    pipeline: Pipeline

    @classmethod
    def of(cls, backing: Backing) -> Self | None:
        if not isinstance(backing, ChunkBacking):
            return None
        return cls(
            backing.layout.dtype, backing.layout.chunks, backing.layout.order, backing.pipeline
        )


class Piece(NamedTuple):
    """One part's share of a joined array."""

    part: Tree
    shape: Shape
    """As the part stores it."""
    length: int
    """How far it reaches along the joined axis."""
    coding: Coding
    step: bool = False
    """The part holds one step, and its array lacks the joined axis."""
    format: ChunkFormat | None = None
    fill: bytes = b""
    stored_count: int = 0
    remote: bool = False
    values: Values | None = None
    chunks: Encoded | None = None
    """All values, and all chunks in row-major order, where they are small enough to be kept."""
    shift: int = 0
    """What to add to offsets, for the values that earlier parts put before theirs."""
    absent: bool = False
    """The part lacks the array, which is as good as zeros."""


@dataclass(slots=True)
class _Loan:
    users: int = 0
    latest: tuple[str, Access] | None = None
    """Arrays are copied one after another, so only the last is worth its chunk index."""


class PartPool:
    """Lends the parts' arrays to any thread, and releases parts that have been idle for longest.

    Those that are `pinned` are never released. A pickle or a fork starts with nothing lent.
    """

    def __init__(self, pinned: Collection[Tree]) -> None:
        self._pinned = pinned
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return PartPool, (self._pinned,)

    def clear(self) -> None:
        self._lock, self._owner = threading.Lock(), process.Owner()
        self._loans: OrderedDict[Tree, _Loan] = OrderedDict()

    @contextmanager
    def borrow(self, path: str, piece: Piece) -> Iterator[Access]:
        if not self._owner.is_current:
            self.clear()
        with self._lock:
            loan = self._loans.setdefault(piece.part, _Loan())
            self._loans.move_to_end(piece.part)
            if loan.latest is None or loan.latest[0] != path:
                loan.latest = path, open_access(_as_surveyed(path, piece))
            access = loan.latest[1]
            loan.users += 1
        try:
            yield access
        finally:
            with self._lock:
                loan.users -= 1
                idle = [part for part, each in self._loans.items() if not each.users]
                for part in idle[:-_MOST_IDLE]:
                    del self._loans[part]
                    if part not in self._pinned:
                        release(part)


def _as_surveyed(path: str, piece: Piece) -> Backing:
    # To learn if a variable needs padding, netCDF would open all the others.
    backing = piece.part.own_backing(path)
    if backing.layout.shape != piece.shape or backing.layout.dtype.hasobject:
        backing = piece.part.backing(path)
    recoded = piece.format is not None and ChunkFormat.of(backing) != piece.format
    if recoded or backing.layout.shape != piece.shape:
        raise DataError(
            f"{backing.label} has another shape or encoding than when the join began. Join the "
            "files once nothing is writing to them."
        )
    return backing


def slabs(access: Access) -> Iterator[Values]:
    """An array's values in row-major order, a bounded part at a time."""
    shape = access.layout.shape
    step = slab(shape, 4 * MiB // max(access.layout.dtype.itemsize, 8))
    return (access.read_box(box) for box in Grid(shape, step).pieces())
