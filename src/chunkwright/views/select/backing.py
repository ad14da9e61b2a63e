"""The values of an array at some positions: as stored chunks where those align, or else decoded."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from chunkwright.engine.coder import ChunkCoder
from chunkwright.engine.routes import open_access
from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import (
    Backing,
    ChunkBacking,
    Encoded,
    FlatBacking,
    RegionBacking,
    chunk_edges,
)
from chunkwright.model.grid import Box, Grid, distinct
from chunkwright.model.pipeline import allocate
from chunkwright.model.types import Buffer, Coord, Coords, Shape, Values
from chunkwright.model.units import MiB

Positions: TypeAlias = range | Values

_PIECE_NBYTES = 4 * MiB
"""What is not a box passes through a buffer, of this size if chunks allow."""

_FEW_RUNS = 4
_T = TypeVar("_T")


class Cut(NamedTuple):
    """What is taken of one axis."""

    positions: Positions
    dropped: bool = False
    """There is one position, and the axis goes."""

    @classmethod
    def of(cls, positions: Positions, dropped: bool = False) -> "Cut":
        """A cut whose positions are a range if they can be."""
        if not isinstance(positions, range):
            runs = list(itertools.islice(_runs(positions), 2))
            positions = runs[0] if len(runs) == 1 else positions
        if len(positions) == 1:
            positions = range(int(positions[0]), int(positions[0]) + 1)
        return cls(positions, dropped)

    def is_whole(self, length: int) -> bool:
        positions = self.positions
        return not self.dropped and isinstance(positions, range) and positions == range(length)


def kept(items: Sequence[_T], cuts: Sequence[Cut]) -> tuple[_T, ...]:
    """The items of the axes that remain."""
    return tuple(item for item, cut in zip(items, cuts, strict=True) if not cut.dropped)


def sliced(source: Backing, cuts: Sequence[Cut], *, library: bool) -> Backing:
    """Give stored chunks if each chunk of the selection is one of the source, or else regions."""
    regions, layout = SlicedRegions(source, cuts), source.layout
    if library or not isinstance(source, ChunkBacking) or not regions.layout.shape:
        return regions
    if layout.order is not None and any(cut.dropped for cut in cuts):
        return regions
    aligned = all(map(_is_aligned, cuts, layout.chunks, layout.shape))
    return SlicedChunks(source, cuts, regions) if aligned else regions


def _is_aligned(cut: Cut, chunk: int, length: int) -> bool:
    """Whether it is made of whole chunks, but for a last that is cut short after some others."""
    positions = cut.positions
    if chunk == 1 or cut.is_whole(length):
        return True
    if cut.dropped or (len(positions) < chunk and positions[-1] != length - 1):
        return False
    if isinstance(positions, range):
        return positions.step == 1 and not positions.start % chunk
    firsts = positions[::chunk]
    expected = (firsts[:, None] + np.arange(chunk)).ravel()[: len(positions)]
    return not (firsts % chunk).any() and np.array_equal(positions, expected)


class SlicedRegions(RegionBacking):
    """Decoded values, from just the chunks that hold them."""

    whole_boxes = True

    def __init__(self, source: Backing, cuts: Sequence[Cut]) -> None:
        self._source, self._cuts, old = source, cuts, source.layout
        self._lengths = tuple(len(cut.positions) for cut in cuts)
        self._chunks = tuple(map(_chunk_length, cuts, old.chunks))
        """Both have the dropped axes too."""
        self.label = source.label
        shape, chunks = kept(self._lengths, cuts), kept(self._chunks, cuts)
        self.layout = replace(old, shape=shape, chunks=chunks, shards=None, order=None)
        self.buffer_nbytes = old.chunk_nbytes
        if isinstance(source, RegionBacking):
            self.splits_chunks = source.splits_chunks
            self.buffer_nbytes = max(self.buffer_nbytes, source.buffer_nbytes)
        if not isinstance(source, FlatBacking):
            self.remote = source.remote
            self.offsets = kept([*map(_offset, cuts, old.chunks)], cuts)

    def read(self, box: Box, out: Values) -> None:
        access = open_access(self._source)
        box = self._undropped(box)
        out = np.expand_dims(out, [axis for axis, cut in enumerate(self._cuts) if cut.dropped])
        most_cells = _PIECE_NBYTES // max(out.itemsize, 1)
        for part in self._regular_parts(box):
            if (own := self._source_box(part)).size == part.size and self._rises(part):
                access.read_box(own, part.of(out, box.start))
                continue
            for piece in Grid(self._lengths, self._chunks).within(part, most_cells):
                key = tuple(_index(positions) for positions in self._positions(piece))
                piece.of(out, box.start)[...] = access.read(key)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"a selection of {self.label} cannot be written.")

    def edges(self, axis: int) -> Values:
        own = kept(range(len(self._cuts)), self._cuts)[axis]
        positions, edges = self._cuts[own].positions, chunk_edges(self._source, own)
        if isinstance(positions, range) and positions.step > 0:
            firsts = -((positions.start - edges) // positions.step)
            return np.unique(firsts.clip(0, len(positions)))
        owners = edges.searchsorted(positions, "right")
        return np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(positions))

    def weigh(self, box: Box) -> int | None:
        if not isinstance(self._source, RegionBacking):
            return None
        return self._source.weigh(self._source_box(self._undropped(box)))

    def allow_missing_sources(self) -> None:
        if isinstance(self._source, RegionBacking):
            self._source.allow_missing_sources()

    def stored(self) -> Coords | None:
        return self.stored_in(self._chunks)

    def stored_in(self, chunks: Shape) -> Coords | None:
        """The chunks of that shape that hold a cell of some stored chunk, or None if all do."""
        source = self._source
        if isinstance(source, FlatBacking) or source.stored_count() == source.layout.grid.count:
            return None
        if (coords := source.stored()) is None:
            return None
        for axis, cut in enumerate(self._cuts):
            coords = _reached(coords, axis, cut.positions, source.layout.chunks[axis], chunks[axis])
        return distinct(coords[:, [not cut.dropped for cut in self._cuts]])

    def _undropped(self, box: Box) -> Box:
        ends = zip(box.start, box.stop, strict=True)
        start, stop = zip(
            *((0, 1) if cut.dropped else next(ends) for cut in self._cuts), strict=True
        )
        return Box(start, stop)

    def _positions(self, box: Box) -> list[Positions]:
        return [
            Cut.of(c.positions[s]).positions for c, s in zip(self._cuts, box.slices, strict=True)
        ]

    def _rises(self, box: Box) -> bool:
        return all(isinstance(each, range) and each.step == 1 for each in self._positions(box))

    def _source_box(self, box: Box) -> Box:
        """The smallest box of the source that holds these cells."""
        ends = [(p[0], p[-1]) if isinstance(p, range) else p for p in self._positions(box)]
        return Box(tuple(int(min(e)) for e in ends), tuple(int(max(e)) + 1 for e in ends))

    def _regular_parts(self, box: Box) -> Iterator[Box]:
        """Cut a box where its positions are no range. One axis may keep many such places."""
        borders = [
            list(itertools.accumulate(map(len, _runs(positions)), initial=start))
            for positions, start in zip(self._positions(box), box.start, strict=True)
        ]
        if len(most := max(borders, key=len)) > _FEW_RUNS + 1:
            del most[1:-1]
        for ends in itertools.product(*map(itertools.pairwise, borders)):
            yield Box(*zip(*ends, strict=True))


class SlicedChunks(ChunkBacking):
    """Stored chunks, handed on undecoded with their masks.

    One that the selection cuts short is encoded anew: its padding would hold values that were
    left out, and show them once the copy grew.
    """

    def __init__(self, source: ChunkBacking, cuts: Sequence[Cut], regions: SlicedRegions) -> None:
        self._source, self._cuts, self._regions, old = source, cuts, regions, source.layout
        self.label, self.pipeline, self.remote = source.label, source.pipeline, source.remote
        self.layout = replace(regions.layout, chunks=kept(old.chunks, cuts), order=old.order)
        self._cut_short = [
            len(positions) // chunk if len(positions) % chunk and positions[-1] != n - 1 else -1
            for (positions, _), chunk, n in kept(
                [*zip(cuts, old.chunks, old.shape, strict=True)], cuts
            )
        ]
        """For each axis, the coord of the chunk that is cut short, or -1."""

    def label_of(self, coord: Coord) -> str:
        return self._source.label_of(tuple(self._in_source(np.array([coord]))[0].tolist()))

    def expect(self, coords: Coords) -> None:
        self._source.expect(self._in_source(coords))

    def fetch_order(self, coords: Coords) -> Values | None:
        return self._source.fetch_order(self._in_source(coords)) if self.remote else None

    def fetch(self, coords: Coords) -> Encoded:
        found = self._source.fetch(self._in_source(coords))
        if not (short := np.flatnonzero((coords == self._cut_short).any(axis=1))).size:
            return found
        payloads, masks = list(found.payloads), list(found.masks or [0] * len(coords))
        for row in short.tolist():
            if payloads[row] is not None:
                payloads[row], masks[row] = self._encode(self.layout.grid.box(coords[row]))
        return Encoded(payloads, masks if any(masks) else None)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        raise ReadOnlyError(f"a selection of {self.label} cannot be written.")

    def stored(self) -> Coords:
        coords = self._regions.stored_in(self._source.layout.chunks)
        return self.layout.grid.touched(Box.whole(self.layout.shape)) if coords is None else coords

    def _in_source(self, coords: Coords) -> Coords:
        own, columns = iter(coords.T), []
        for (positions, dropped), chunk in zip(self._cuts, self._source.layout.chunks, strict=True):
            firsts = np.zeros(len(coords), np.int64) if dropped else next(own) * chunk
            if isinstance(positions, range):
                columns.append((positions.start + firsts * positions.step) // chunk)
            else:
                columns.append(positions[firsts] // chunk)
        return np.stack(columns, axis=1)

    def _encode(self, box: Box) -> tuple[Buffer, int]:
        coder = ChunkCoder(self)
        values = coder.to_array(None)
        self._regions.read(box, box.of(values, box.start))
        chunk = coder.from_array(values, allocate(coder.nbytes))
        (payload,), masks = self.pipeline.encode([chunk], fused=coder.fused)
        return payload, masks[0] if masks else 0


def _chunk_length(cut: Cut, chunk: int) -> int:
    """How many of the selected positions one chunk of the source holds."""
    step = abs(cut.positions.step) if isinstance(cut.positions, range) else 1
    return 1 if cut.dropped else -(-chunk // step)


def _offset(cut: Cut, chunk: int) -> int:
    """How many more positions the first chunk would hold, if the selection began at its edge."""
    step = cut.positions.step if isinstance(cut.positions, range) else 1
    inside = int(cut.positions[0]) % chunk if len(cut.positions) else 0
    return (inside if step > 0 else chunk - 1 - inside) // abs(step)


def _runs(positions: Positions) -> Iterator[range]:
    """Cut positions into ranges, each as long as it can be."""
    if isinstance(positions, range):
        yield positions
        return
    steps, start = np.diff(positions), 0
    changes = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))
    while start < len(positions):
        step = int(steps[start]) if start < len(steps) else 0
        last = int(changes[np.searchsorted(changes, start, "right")]) if step else start
        yield range(int(positions[start]), int(positions[last]) + (step or 1), step or 1)
        start = last + 1


def _index(positions: Positions) -> Any:
    if not isinstance(positions, range):
        return positions
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


def _reached(coords: Coords, axis: int, positions: Positions, old: int, new: int) -> Coords:
    """Replace each coord along one axis by those of the new chunks that take cells from it."""
    along, targets = coords[:, axis], None
    if isinstance(positions, range):
        step, count = abs(positions.step), len(positions)
        least = min(positions[0], positions[-1]) if count else 0
        low, high = (np.clip(-((least - at * old) // step), 0, count) for at in (along, along + 1))
        if positions.step < 0:
            low, high = count - high, count - low
        first = low // new
        counts = np.where(low < high, (high - 1) // new - first + 1, 0)
    else:
        pairs = distinct(np.stack([positions // old, np.arange(len(positions)) // new], axis=1))
        first, targets = np.searchsorted(pairs[:, 0], along), pairs[:, 1]
        counts = np.searchsorted(pairs[:, 0], along, "right") - first
    coords = np.repeat(coords, counts, axis=0)
    places = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(len(coords))
    coords[:, axis] = places if targets is None else targets[places]
    return distinct(coords)
