"""A sample of an array's values, cut as the chunks of its copy will be.

Where it is taken depends only on the array's layout and on the arguments, never on time, threads
or free memory. So the same input always gives the same sample.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.coder import only_fill
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.engine.writer import GOLDEN_RATIO
from chunkwright.model.backing import Backing, ChunkBacking
from chunkwright.model.copying import Blueprint
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid, overlapped, slab
from chunkwright.model.pipeline import allocate
from chunkwright.model.types import Coords, Shape, Values
from chunkwright.model.units import KiB, MiB

_PIECE_NBYTES = 256 * KiB
"""Compressors look no further back than about this, so it can stand for a larger chunk."""

_TILE_NBYTES = 48 * KiB
"""A piece is put together from several places, as land and sea may lie far apart."""

_BLOCK_NBYTES = 2 * MiB
_BLOCK_CHUNKS = 512
_FEWEST_BLOCKS = 4
_MOST_BLOCKS = 64
_MOST_REQUESTS = 8
_MOST_TILES = 1024


@frozen
class ChunkSample:
    """Stand-ins for some chunks of a copy. Those that hold only fill are left out."""

    pieces: Sequence[Values]
    """Each is flat, in row-major order: a chunk, or a stretch of a large one."""
    represented_nbytes: int
    """About how many bytes of the array are like the pieces, and not only fill."""
    stored_nbytes: Sequence[float] | None = None
    """Each piece's share of the bytes that its source chunks take, if that is known."""
    as_stored: bool = False
    """Each piece is a whole chunk of the source, so that its share is exact."""

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def scaled(self, nbytes: float) -> int:
        """What the whole array would take, if the pieces take `nbytes`."""
        return round(nbytes * self.represented_nbytes / max(self.nbytes, 1))


class _Taken(NamedTuple):
    """What one block of the source gave."""

    pieces: list[Values]
    share: float
    """How much of the block is like them."""
    stored_nbytes: Sequence[float] = ()


def read_unit_nbytes(backing: Backing) -> int:
    """The least that any read of an array decodes."""
    return max(backing.layout.chunk_nbytes, Blueprint.of(backing).buffer_nbytes)


def sample_chunks(
    backing: Backing, chunks: Shape, nbytes: int, read_nbytes: int, *, whole: bool = False
) -> ChunkSample:
    """Take about `nbytes` from all over an array of fixed-size values, cut for `chunks`.

    It decodes about `read_nbytes` of the source, and at least one chunk. With `whole`, chunks
    that the copy keeps are not cut, however few of them fit.
    """
    layout, remote = backing.layout, Blueprint.of(backing).remote
    unit_nbytes = read_unit_nbytes(backing)
    piece_nbytes = min(_PIECE_NBYTES, nbytes)
    if chunks == layout.chunks:
        # Such a copy must match its source closely, and one piece would hide how its parts differ.
        piece_nbytes = min(piece_nbytes, max(nbytes // _FEWEST_BLOCKS, _TILE_NBYTES))
    cells = max(piece_nbytes // layout.dtype.itemsize, 1)
    # A whole chunk is worth more than its size, since the source tells what it takes there.
    as_stored = (
        isinstance(backing, ChunkBacking)
        and chunks == layout.chunks
        and (whole or unit_nbytes <= max(nbytes // _FEWEST_BLOCKS, min(_PIECE_NBYTES, 2 * nbytes)))
    )
    piece = chunks if as_stored else slab(tuple(map(min, chunks, layout.shape)), cells)
    most_units = min(read_nbytes // _FEWEST_BLOCKS, _BLOCK_NBYTES) // unit_nbytes
    most_units = min(most_units, _BLOCK_CHUNKS)
    spans = Grid(_affordable(piece, layout.chunks, max(most_units, 1)), layout.chunks)
    tile = piece if as_stored else slab(spans.shape, max(_TILE_NBYTES // layout.dtype.itemsize, 1))
    blocks = Grid(layout.shape, tuple(map(math.prod, zip(spans.counts, spans.chunks, strict=True))))
    count = min(
        read_nbytes // (spans.count * unit_nbytes),
        nbytes // (math.prod(piece) * layout.dtype.itemsize),
        _MOST_REQUESTS if remote else _MOST_BLOCKS,
    )
    count = max(count, 1)
    access = open_access(backing, Workers(1))

    def take(coords: Coords) -> list[_Taken]:
        tiles = nbytes // (len(coords) * math.prod(tile) * layout.dtype.itemsize)
        tiles = max(min(tiles, _MOST_TILES // len(coords)), 1)
        found: list[_Taken] = [_Taken([], 0)] * len(coords)

        def read(at: int) -> None:
            box = blocks.box(coords[at].tolist())
            # At an edge, a whole chunk has its padding.
            values, stored_nbytes = _read(access, Box.at(box.start, chunks) if as_stored else box)
            cut = _tiles(values, tile, tiles, turn=at)
            # A copy leaves out a chunk of fill, but not the fill in a chunk that has values.
            if chunks == layout.chunks:
                kept = [] if only_fill(values, layout.fill) else cut
            else:
                kept = [each for each in cut if not only_fill(each, layout.fill)]
            pieces, share = _joined(kept, math.prod(piece) // math.prod(tile)), len(kept) / len(cut)
            shares = [stored_nbytes * each.size / (values.size * share) for each in pieces]
            found[at] = _Taken(pieces, share, shares)

        together = remote and isinstance(backing, ChunkBacking) and unit_nbytes <= _BLOCK_NBYTES
        if isinstance(backing, ChunkBacking):
            boxes = map(blocks.box, coords.tolist())
            backing.expect(np.concatenate([layout.grid.touched(box) for box in boxes]))
        # What is in flight at once stays within a few blocks.
        at_once = 2 * _BLOCK_NBYTES // (spans.count * unit_nbytes) if together else 1
        Workers(max(min(at_once, len(coords)), 1)).each(read, range(len(coords)))
        return found

    taken, occupied = take(_spread_coords(blocks.counts, count)), 1.0
    # To list what is stored can be slow, so it waits for a sign that the array is sparse.
    if 2 * sum(bool(each.pieces) for each in taken) < len(taken):
        stored = access.stored()
        if stored is not None and 0 < len(stored) < layout.grid.count:
            held = overlapped(stored, layout.grid, blocks.chunks)
            taken, occupied = take(held[_spread(len(held), count)]), len(held) / blocks.count
    whole_nbytes = layout.grid.count * layout.chunk_nbytes if as_stored else layout.nbytes
    stored_nbytes = [share for each in taken for share in each.stored_nbytes]
    return ChunkSample(
        [piece for each in taken for piece in each.pieces],
        round(whole_nbytes * occupied * sum(each.share for each in taken) / len(taken)),
        stored_nbytes if isinstance(backing, ChunkBacking) else None,
        as_stored,
    )


def _affordable(piece: Shape, source_chunks: Shape, most: int) -> Shape:
    """Shorten the leading axes of `piece` until it spans at most `most` chunks of the source."""
    tile = list(piece)
    for axis, step in enumerate(source_chunks):
        counts = Grid(tuple(tile), source_chunks).counts
        others = math.prod(counts) // counts[axis]
        tile[axis] = min(tile[axis], max(most // others, 1) * step)
    return tuple(tile)


def _spread(length: int, count: int, turn: int = 0) -> list[int]:
    """One index from each of `count` equal stretches, at offsets that fall in with no period.

    Another `turn` gives other offsets.
    """
    count = min(count, length)
    edges = [length * number // count for number in range(count + 1)]
    return [
        edges[at] + int((0.5 + (at + turn) * GOLDEN_RATIO) % 1 * (edges[at + 1] - edges[at]))
        for at in range(count)
    ]


def _spread_coords(counts: Shape, count: int, turn: int = 0) -> Coords:
    steps = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
    rows = [
        [index // step % length for step, length in zip(steps, counts, strict=True)]
        for index in _spread(math.prod(counts), count, turn)
    ]
    return np.array(rows, np.int64)


def _read(access: Access, box: Box) -> tuple[Values, int]:
    """The values of a box of whole chunks, and the bytes that those take, or 0 if none can tell."""
    # Zeros, since a library leaves the padding of records as it finds it.
    values = np.zeros(box.shape, access.layout.dtype)
    if not isinstance(access, ChunkAccess):
        return access.read_box(box, values), 0
    coder, coords = access.coder, access.grid.touched(box)
    coder.check_size()
    encoded = access.backing.fetch(coords)
    chunks = coder.decode(coords, encoded, allocate(len(coords) * coder.nbytes))
    coder.scatter_or_fill(chunks, coords * access.layout.chunks - box.start, values)
    return values, sum(len(payload) for payload in encoded.payloads if payload is not None)


def _tiles(values: Values, tile: Shape, count: int, *, turn: int) -> list[Values]:
    """Cut `count` tiles from all over a block. They are whole if the block is large enough."""
    counts = tuple(max(length // step, 1) for length, step in zip(values.shape, tile, strict=True))
    grid = Grid(values.shape, tile)
    return [grid.box(coord).of(values) for coord in _spread_coords(counts, count, turn).tolist()]


def _joined(tiles: Sequence[Values], count: int) -> list[Values]:
    """Lay each `count` tiles end to end as one piece.

    A chunk that is long in time would take the whole source to fill. Short stretches of its
    neighbours stand in for the rest of it.
    """
    # As bytes, or NumPy would change their order and padding.
    flat = [each.view(f"V{each.itemsize}").ravel() for each in tiles]
    runs = (flat[at : at + count] for at in range(0, len(flat), count))
    return [np.concatenate(run).view(tiles[0].dtype) for run in runs]
