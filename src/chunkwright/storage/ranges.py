"""Read the chunks of a map, with neighbours coalesced into one range."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from chunkwright.model.backing import Encoded
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.chunk_map import ChunkMap
from chunkwright.model.pieces import Pieces
from chunkwright.model.types import Buffer, Values
from chunkwright.model.units import KiB, MiB

# Reading through a gap this long is as quick as one more call, or one more request.
_LOCAL_GAP_NBYTES = 16 * KiB
_REMOTE_GAP_NBYTES = 256 * KiB

_SPARE_NBYTES = MiB
"""Gaps take memory too, so together they may be only this much larger than the chunks."""

REQUESTS_IN_FLIGHT = 32
_PIECE_NBYTES = MiB
"""A request this long is worth a connection of its own."""

_Run: TypeAlias = tuple[int, int, int, Range]
"""One read: the first of the sorted ranges that it covers and their end, its source, its range."""


def read_chunks(chunks: ChunkMap) -> Encoded:
    """Fetch all of a map's chunks in one batch. Neighbours are views of one buffer."""
    sources, owners, ranges, masks = chunks
    if not sources:
        return Encoded([None] * len(ranges))
    offsets = ranges[:, 0]
    rows = np.lexsort((offsets, owners))
    rows = rows[offsets[rows] >= 0]
    starts = offsets[rows]
    stops = starts + ranges[rows, 1]
    gap_nbytes = _REMOTE_GAP_NBYTES if sources[0].remote else _LOCAL_GAP_NBYTES
    runs = _coalesce(owners[rows], starts, stops, gap_nbytes)
    requests: list[tuple[ByteSource, list[Range]]] = [(source, []) for source in sources]
    for _, _, owner, span in runs:
        requests[owner][1].append(span)
    places = np.zeros((len(ranges), 3), np.int64)
    places[:, 1:] = ranges
    if len(runs) == 1:
        places[:, 1] -= starts[0]
    else:
        bases = np.array([(number, -base) for number, (*_, (base, _)) in enumerate(runs)], np.int64)
        places[rows, :2] += bases.reshape(-1, 2).repeat([b - a for a, b, _, _ in runs], axis=0)
    parts = sources[0].read_batch(requests)
    skipped = masks.tolist() if masks is not None and masks.any() else None
    if len(rows) == len(ranges):
        return Encoded(Pieces(parts, places), skipped)
    stored = dict(zip(rows.tolist(), Pieces(parts, places[rows]), strict=True))
    return Encoded([*map(stored.get, range(len(ranges)))], skipped)


def _coalesce(owners: Values, starts: Values, stops: Values, gap_nbytes: int) -> list[_Run]:
    """Join ranges that are sorted by source and then by start, across gaps up to `gap_nbytes`."""
    if not len(starts):
        return []
    apart = starts[1:] - stops[:-1] > gap_nbytes
    if owners[0] != owners[-1]:
        apart |= owners[1:] != owners[:-1]
    firsts = [0, *(apart.nonzero()[0] + 1).tolist()]
    bases = starts.take(firsts)
    sizes = (np.maximum.reduceat(stops, firsts) - bases).tolist()
    if (nbytes := sum(sizes)) > _SPARE_NBYTES:
        wanted_nbytes = int((stops - starts).sum())
        mean_nbytes = wanted_nbytes // len(starts)
        if nbytes > 2 * wanted_nbytes + _SPARE_NBYTES and mean_nbytes < gap_nbytes:
            return _coalesce(owners, starts, stops, mean_nbytes)
    spans = zip(bases.tolist(), sizes, strict=True)
    ends = [*firsts[1:], len(starts)]
    return list(zip(firsts, ends, owners.take(firsts).tolist(), spans, strict=True))


def read_together(source: ByteSource, ranges: Sequence[Range]) -> list[Buffer]:
    """Read ranges of a remote source, none of them empty, in one round of requests.

    Neighbours are coalesced. A long range goes in pieces, as several connections outrun one.
    """
    if not ranges:
        return []
    spans = np.array(ranges, np.int64)
    rows = np.argsort(spans[:, 0])
    starts = spans[rows, 0]
    runs = _coalesce(np.zeros_like(starts), starts, starts + spans[rows, 1], _LOCAL_GAP_NBYTES)
    pieces = [_pieces(*span) for *_, span in runs]
    replies = iter(source.read_batch([(source, list(itertools.chain(*pieces)))]))
    parts: list[Buffer] = [b""] * len(ranges)
    for (first, end, _, (base, _)), some in zip(runs, pieces, strict=True):
        cuts = list(itertools.islice(replies, len(some)))
        whole = memoryview(cuts[0] if len(cuts) == 1 else b"".join(cuts))
        for row in rows[first:end].tolist():
            parts[row] = whole[ranges[row][0] - base :][: ranges[row][1]]
    return parts


def _pieces(offset: int, nbytes: int) -> list[Range]:
    count = min(max(nbytes // _PIECE_NBYTES, 1), REQUESTS_IN_FLIGHT)
    edges = [offset + nbytes * number // count for number in range(count + 1)]
    return [(start, stop - start) for start, stop in itertools.pairwise(edges)]
