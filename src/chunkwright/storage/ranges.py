"""Read the chunks of a map, with neighbours coalesced into one range."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from chunkwright.model.backing import Encoded
from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.chunk_map import ChunkMap
from chunkwright.model.types import Buffer, Values
from chunkwright.model.units import KiB, MiB

# Reading through a gap this long is as quick as one more call, or one more request.
_LOCAL_GAP_NBYTES = 16 * KiB
_REMOTE_GAP_NBYTES = 256 * KiB

_SPARE_NBYTES = MiB
"""Gaps take memory too, so together they may be only this much larger than the chunks."""

REQUESTS_IN_FLIGHT = 16
_PIECE_NBYTES = 2 * MiB
"""A request this long is worth a connection of its own."""
_WAVE_NBYTES = REQUESTS_IN_FLIGHT * _PIECE_NBYTES

_Request: TypeAlias = tuple[int, int, Range]
"""The first of the sorted ranges that a request covers, their end, and its own range."""

_Run: TypeAlias = tuple[int, int, int, Range]
"""One read: the first of the sorted ranges that it covers and their end, its source, its range."""


def read_chunks(chunks: ChunkMap) -> Encoded:
    """Fetch all of a map's chunks in one batch. Neighbours are views of one buffer."""
    sources, owners, ranges, masks = chunks
    payloads: list[Buffer | None] = [None] * len(ranges)
    if not sources:
        return Encoded(payloads)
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
    places = zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True)
    for (a, b, _, (base, _)), part in zip(runs, sources[0].read_batch(requests), strict=True):
        view = memoryview(part)
        for row, start, stop in itertools.islice(places, b - a):
            payloads[row] = view[start - base : stop - base]
    return Encoded(payloads, masks.tolist() if masks is not None and masks.any() else None)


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
    """Read ranges of a remote source, none of them empty, in as few rounds of requests as pay.

    Too many for one round are merged across their smallest gaps. A long one goes in pieces, as
    several connections are quicker than one.
    """
    if not ranges:
        return []
    if len(ranges) == 1 and ranges[0][1] < 2 * _PIECE_NBYTES:
        return [source.read(*ranges[0])]
    order = sorted(range(len(ranges)), key=ranges.__getitem__)
    parts: list[Buffer] = [b""] * len(ranges)
    for wave in _waves(_requests([ranges[place] for place in order])):
        pieces = [_pieces(*span) for _, _, span in wave]
        replies = iter(source.read_batch([(source, list(itertools.chain(*pieces)))]))
        for (first, end, (base, nbytes)), some in zip(wave, pieces, strict=True):
            cuts = list(itertools.islice(replies, len(some)))
            whole = memoryview(cuts[0] if len(cuts) == 1 else b"".join(cuts))
            places = order[first:end]
            # A view would keep the gaps in memory too.
            is_sparse = 2 * sum(ranges[place][1] for place in places) < nbytes
            for place in places:
                part = whole[ranges[place][0] - base :][: ranges[place][1]]
                parts[place] = bytes(part) if is_sparse else part
    return parts


def _requests(ranges: Sequence[Range]) -> list[_Request]:
    """Group sorted ranges."""
    gaps = sorted(b - a - nbytes for (a, nbytes), (b, _) in itertools.pairwise(ranges))
    needed = gaps[-REQUESTS_IN_FLIGHT] if len(gaps) >= REQUESTS_IN_FLIGHT else 0
    gap_nbytes = min(max(needed, _LOCAL_GAP_NBYTES), _REMOTE_GAP_NBYTES)
    requests: list[_Request] = []
    for place, (offset, nbytes) in enumerate(ranges):
        if requests:
            first, _, (base, so_far) = requests[-1]
            if offset - base - so_far <= gap_nbytes and offset + nbytes - base <= _PIECE_NBYTES:
                requests[-1] = first, place + 1, (base, max(so_far, offset + nbytes - base))
                continue
        requests.append((place, place + 1, (offset, nbytes)))
    return requests


def _waves(requests: Sequence[_Request]) -> Iterator[list[_Request]]:
    """Requests that are sent together. The gaps that they read through take memory meanwhile."""
    wave: list[_Request] = []
    nbytes = 0
    for request in requests:
        if wave and nbytes + request[2][1] > _WAVE_NBYTES:
            yield wave
            wave, nbytes = [], 0
        wave.append(request)
        nbytes += request[2][1]
    yield wave


def _pieces(offset: int, nbytes: int) -> list[Range]:
    count = min(max(nbytes // _PIECE_NBYTES, 1), REQUESTS_IN_FLIGHT)
    edges = [offset + nbytes * number // count for number in range(count + 1)]
    return [(start, stop - start) for start, stop in itertools.pairwise(edges)]
