"""The values of one joined array: as stored chunks where those align, or else decoded."""

import bisect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from chunkwright.cf.coding import Coding, spell
from chunkwright.cf.recoding import Recoding, reconcile
from chunkwright.engine.access import Access
from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, ReadOnlyError
from chunkwright.model.backing import Backing, ChunkBacking, Encoded, Layout, RegionBacking
from chunkwright.model.grid import Box, Grid, group_rows, row_major_strides, slab
from chunkwright.model.pipeline import Pipeline, allocate
from chunkwright.model.tree import Tree
from chunkwright.model.types import Buffer, Coord, Coords, Shape, Values
from chunkwright.model.units import MiB
from chunkwright.system import process
from chunkwright.views.concat.places import Places
from chunkwright.views.concat.steps import inserted, removed, replaced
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
        layout = backing.layout
        return cls(layout.dtype, layout.chunks, layout.order, backing.pipeline)


class Piece(NamedTuple):
    """One part's share of a joined array."""

    part: Tree
    shape: Shape
    """As the part stores it."""
    length: int
    """How far it reaches along the joined axis."""
    coding: Coding
    step: bool = False
    """The part's array lacks the joined axis, and holds for each of the `length` steps."""
    start: int = 0
    """How many of the part's steps come before it."""
    ranges: Mapping[str, Any] | None = None
    """The attributes that give a least or a greatest value."""
    chunk_nbytes: int = 0
    format: ChunkFormat | None = None
    fill: bytes = b""
    stored_count: int = 0
    remote: bool = False
    splits_chunks: bool = False
    values: Values | None = None
    chunks: Encoded | None = None
    """All values, and all chunks in row-major order, where they are small enough to be kept."""
    places: Places | None = None
    shift: int = 0
    """What to add to offsets, for the values that earlier parts put before theirs."""
    absent: bool = False
    """The part lacks the array, which is as good as zeros."""

    def cut(self, start: int, length: int) -> "Piece":
        return self._replace(start=self.start + start, length=length)

    def own(self, box: Box, axis: int) -> Box:
        """Where a box that counts from the piece's first step lies in the part's array."""
        if self.step:
            return Box(removed(box.start, axis), removed(box.stop, axis))
        return box.moved_by(replaced((0,) * len(box.start), axis, self.start))


@dataclass(slots=True)
class _Loan:
    users: int = 0
    latest: tuple[str, Access] | None = None
    """Arrays are copied one after another, so only the last is worth its chunk index."""
    opening: threading.Lock = field(default_factory=threading.Lock)


class PartPool:
    """Lends the parts' arrays to any thread, and releases parts that have been idle for longest.

    Those that are `pinned` are never released. A pickle or a fork starts with nothing lent.
    """

    def __init__(self, pinned: Collection[Tree]) -> None:
        self._pinned = pinned
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return PartPool, (self._pinned,)

    def pin(self, parts: Collection[Tree]) -> None:
        self._pinned = parts

    def clear(self) -> None:
        self._lock, self._owner = threading.Lock(), process.Owner()
        self._loans: OrderedDict[Tree, _Loan] = OrderedDict()

    @contextmanager
    def borrow(self, path: str, piece: Piece) -> Iterator[Access]:
        """Open a piece's array, and keep its part open until the block ends."""
        if not self._owner.is_current:
            self.clear()
        with self._lock:
            loan = self._loans.setdefault(piece.part, _Loan())
            self._loans.move_to_end(piece.part)
            loan.users += 1
        try:
            # Opening a remote part is all waiting, which other parts need not share.
            with loan.opening if piece.remote else self._lock:
                if loan.latest is None or loan.latest[0] != path:
                    loan.latest = path, open_access(_as_surveyed(path, piece))
                access = loan.latest[1]
            yield access
        finally:
            with self._lock:
                loan.users -= 1
                idle = [part for part, each in self._loans.items() if not each.users]
                for part in idle[:-_MOST_IDLE]:
                    del self._loans[part]
                    if part not in self._pinned:
                        release(part)

    def read(self, path: str, piece: Piece, box: Box) -> Values:
        """The stored values in a box of the part's array."""
        if piece.values is not None:
            return box.of(piece.values)
        with self.borrow(path, piece) as access:
            return access.read_box(box)


def _as_surveyed(path: str, piece: Piece) -> Backing:
    """Open a piece's values, and refuse them if they are no longer as the survey found them."""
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
    return map(access.read_box, slab_boxes(access.layout.shape, access.layout.dtype))


def comparable(stored: Values) -> bytes:
    """Bytes that are equal for equal values of one type."""
    if stored.dtype.hasobject:
        return repr([spell(each) for each in stored.flat]).encode(errors="backslashreplace")
    if stored.dtype.names:  # The padding between fields may hold anything.
        return b"".join(comparable(stored[name]) for name in stored.dtype.names)
    return stored.tobytes()


def slab_boxes(shape: Shape, dtype: np.dtype[Any]) -> Iterator[Box]:
    return Grid(shape, slab(shape, 4 * MiB // max(dtype.itemsize, 8))).pieces()


@dataclass(slots=True)
class JoinedArray:
    """The pieces of one array in order, and the coding that they are given in."""

    path: str
    axis: int
    pieces: list[Piece]
    pool: PartPool
    recoding: Recoding | None = None

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.pieces)

    def slabs(self) -> Iterator[tuple[str, Coding, Values]]:
        """All stored values, a few at a time, with the location and the coding of their part."""
        for piece in {piece.part: piece for piece in self.pieces}.values():
            if piece.values is not None:
                yield piece.part.location, piece.coding, piece.values
            elif not piece.absent:
                with self.pool.borrow(self.path, piece) as access:
                    yield from ((piece.part.location, piece.coding, each) for each in slabs(access))

    def reconcile(self, unit_ns: int | None = None) -> None:
        """Choose a coding that holds every piece, with times in `unit_ns` or a finer unit."""
        codings = [(piece.coding, piece.part.location) for piece in self.pieces]
        self.recoding = reconcile(self.path, codings, self.slabs, unit_ns=unit_ns)

    def backing(self, layout: Layout, *, library: bool) -> Backing:
        """Give stored chunks if they align, or else regions. `layout` has the first's chunks."""
        # No chunk of any part is longer than that part, whatever its metadata say.
        longest = max(1, *(piece.length for piece in self.pieces))
        chunks = replaced(layout.chunks, self.axis, min(layout.chunks[self.axis], longest))
        regions = JoinedRegions(self, replace(layout, chunks=chunks))
        format = None if library else self._aligned_format()
        if format is None or format.dtype != layout.dtype:
            return regions
        return JoinedChunks(self, regions, format)

    def _aligned_format(self) -> ChunkFormat | None:
        """The format of all chunks, if each stored one is a chunk of the whole just as it is."""
        pieces = [piece for piece in self.pieces if piece.length]
        formats = set()
        for piece in pieces:
            if (format := piece.format) is None or piece.shift:
                return None
            if piece.step:
                if format.order is not None or piece.length > 1:
                    return None
                format = format._replace(chunks=inserted(format.chunks, self.axis, 1))
            else:
                # The rest of a last chunk must be padding, and not steps that were left out.
                stop, chunk = piece.start + piece.length, format.chunks[self.axis]
                at_end = piece is pieces[-1] and stop == piece.shape[self.axis]
                if piece.start % chunk or (stop % chunk and not at_end):
                    return None
            formats.add(format)
        return formats.pop() if len(formats) == 1 and self.recoding is None else None


class JoinedRegions(RegionBacking):
    """Decoded values, read from whichever parts a box reaches."""

    concurrent_reads = True

    def __init__(self, array: JoinedArray, layout: Layout) -> None:
        self.label = f"{array.path!r} in {len(array.pieces)} joined files"
        self.layout, self._array = layout, array
        self.pieces = [piece for piece in array.pieces if piece.length]
        self.splits_chunks = all(piece.splits_chunks for piece in self.pieces)
        self.remote = any(piece.remote for piece in self.pieces)
        self.buffer_nbytes = max((piece.chunk_nbytes for piece in self.pieces), default=0)
        self.starts = [0, *itertools.accumulate(piece.length for piece in self.pieces)]

    def edges(self, axis: int) -> Values:
        if axis != self._array.axis:
            return super().edges(axis)
        edges = list(self.starts)
        for piece, first in zip(self.pieces, self.starts, strict=False):
            if not piece.step:
                chunk = (piece.format or self.layout).chunks[axis]
                edges += range(first + -piece.start % chunk, first + piece.length, chunk)
        return np.unique(edges)

    def weigh(self, box: Box) -> int | None:
        total = 0
        for piece, inside, own in self._reached(box):
            if piece.values is None and not piece.absent:
                with self._array.pool.borrow(self._array.path, piece) as access:
                    backing = access.backing
                    weight = backing.weigh(own) if isinstance(backing, RegionBacking) else None
                if weight is None:
                    return None
                total += weight * (inside.size // max(own.size, 1))
        return total

    def read(self, box: Box, out: Values) -> None:
        for piece, inside, own in self._reached(box):
            room = out[inside.relative_to(box.start).slices]
            if piece.step:
                steps = np.moveaxis(room, self._array.axis, 0)
                self._read_piece(piece, own, steps[0, ...])
                steps[1:] = steps[:1]
            else:
                self._read_piece(piece, own, room)
            if piece.shift:
                room += piece.shift

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")

    def _reached(self, box: Box) -> Iterator[tuple[Piece, Box, Box]]:
        """Each piece in `box`, with its share as a box of the whole and as one of its own."""
        axis = self._array.axis
        first = bisect.bisect_right(self.starts, box.start[axis]) - 1
        for index in range(first, bisect.bisect_left(self.starts, box.stop[axis])):
            piece = self.pieces[index]
            corner = replaced((0,) * len(box.start), axis, self.starts[index])
            inside = box & Box.at(corner, replaced(self.layout.shape, axis, piece.length))
            yield piece, inside, piece.own(inside.relative_to(corner), axis)

    def _read_piece(self, piece: Piece, box: Box, out: Values) -> None:
        array = self._array
        if piece.absent:
            out[...] = 0
            return
        if piece.values is not None:
            stored = box.of(piece.values)
        else:
            with array.pool.borrow(array.path, piece) as access:
                if array.recoding is None and access.layout.dtype == out.dtype:
                    access.read_box(box, out)
                    return
                stored = access.read_box(box)
        out[...] = stored if array.recoding is None else array.recoding.apply(piece.coding, stored)


class JoinedChunks(ChunkBacking):
    """The stored chunks of aligned parts, handed on undecoded with their masks.

    A part with another fill than the whole has its unstored chunks and its edge chunks encoded
    anew. The first would read as the wrong fill, and the padding of the second would show as
    values once the copy grew.
    """

    def __init__(self, array: JoinedArray, regions: JoinedRegions, format: ChunkFormat) -> None:
        self.label, self.pipeline = regions.label, format.pipeline
        self.layout = replace(regions.layout, chunks=format.chunks, order=format.order)
        self.remote = regions.remote
        self._array, self._regions, self._pieces = array, regions, regions.pieces
        self._firsts = np.array(regions.starts[:-1]) // format.chunks[array.axis]
        """For each piece, the coord of its first chunk along the joined axis."""

    def label_of(self, coord: Coord) -> str:
        index = np.searchsorted(self._firsts, coord[self._array.axis], "right") - 1
        return f"{self.label}, from {self._pieces[index].part.location!r}"

    def fetch(self, coords: Coords) -> Encoded:
        axis = self._array.axis
        owners = np.searchsorted(self._firsts, coords[:, axis], "right") - 1
        payloads: list[Buffer | None] = [None] * len(coords)
        masks = [0] * len(coords)
        for rows in group_rows(owners[:, None]):
            piece, own = self._pieces[owners[rows[0]]], coords[rows]
            own[:, axis] += self._span(piece).start - self._firsts[owners[rows[0]]]
            found = self._fetch(piece, np.delete(own, axis, 1) if piece.step else own)
            other_fill = self._has_other_fill(piece)
            if len(rows) == len(coords) and not other_fill:
                return found
            own_masks = found.masks or [0] * len(rows)
            for row, payload, mask in zip(rows.tolist(), found.payloads, own_masks, strict=True):
                if other_fill:
                    box = self.layout.grid.box(coords[row])
                    if payload is None or box.shape != self.layout.chunks:
                        payload, mask = self._encode(box)
                payloads[row], masks[row] = payload, mask
        return Encoded(payloads, masks if any(masks) else None)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")

    def stored(self) -> Coords:
        found = [np.empty((0, len(self.layout.shape)), np.int64)]
        for piece, first in zip(self._pieces, self._firsts, strict=True):
            if self._count(piece):
                found.append(self._stored(piece))
                found[-1][:, self._array.axis] += first
        return np.concatenate(found)

    def stored_count(self) -> int:
        return sum(
            self._count(piece)
            if piece.step or piece.length == piece.shape[self._array.axis]
            else len(self._stored(piece))
            for piece in self._pieces
        )

    def _stored(self, piece: Piece) -> Coords:
        """The piece's stored chunks, counted from its first."""
        axis, span = self._array.axis, self._span(piece)
        if self._count(piece) == (grid := _grid(piece)).count:
            own = grid.touched(Box.whole(piece.shape))
        else:
            with self._array.pool.borrow(self._array.path, piece) as access:
                own = cast("ChunkBacking", access.backing).stored()
        own = np.insert(own, axis, span.start, 1) if piece.step else own
        own = own[(span.start <= own[:, axis]) & (own[:, axis] < span.stop)]
        own[:, axis] -= span.start
        return own

    def _span(self, piece: Piece) -> range:
        """The coords of a piece's chunks along the joined axis, in its part."""
        chunk = self.layout.chunks[self._array.axis]
        return range(piece.start // chunk, -(-(piece.start + piece.length) // chunk))

    def _count(self, piece: Piece) -> int:
        """How many chunks the part's whole array hands on."""
        return _grid(piece).count if self._has_other_fill(piece) else piece.stored_count

    def _has_other_fill(self, piece: Piece) -> bool:
        return piece.fill != self.layout.fill.tobytes()

    def _fetch(self, piece: Piece, coords: Coords) -> Encoded:
        if (kept := piece.chunks) is not None:
            rows = (coords @ np.array(row_major_strides(_grid(piece).counts), np.int64)).tolist()
            masks = kept.masks and [kept.masks[row] for row in rows]
            return Encoded([kept.payloads[row] for row in rows], masks)
        if piece.places is not None and (found := piece.places.fetch(coords)) is not None:
            return found
        with self._array.pool.borrow(self._array.path, piece) as access:
            backing = cast("ChunkBacking", access.backing)
            backing.expect(coords)
            return backing.fetch(coords)

    def _encode(self, box: Box) -> tuple[Buffer, int]:
        """The payload and the mask of the chunk at `box`, padded with the fill of the whole."""
        coder = ChunkCoder(self)
        values = coder.to_array(None)
        self._regions.read(box, box.of(values, box.start))
        chunk = coder.from_array(values, allocate(coder.nbytes))
        (payload,), masks = self.pipeline.encode([chunk], fused=coder.fused)
        return payload, masks[0] if masks else 0


def _grid(piece: Piece) -> Grid:
    assert piece.format is not None
    return Grid(piece.shape, piece.format.chunks)
