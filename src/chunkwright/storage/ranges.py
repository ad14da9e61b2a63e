"""Read the chunks of a map, with neighbours coalesced into one range."""

import itertools

import numpy as np

from chunkwright.model.backing import Encoded
from chunkwright.model.bytes import Range
from chunkwright.model.chunk_map import ChunkMap
from chunkwright.model.types import Buffer, Values
from chunkwright.model.units import KiB, MiB

# Reading through a gap this long is as quick as one more call, or one more request.
LOCAL_GAP_NBYTES = 16 * KiB
_REMOTE_GAP_NBYTES = 256 * KiB

_SPARE_NBYTES = MiB
"""Gaps take memory too, so together they may be only this much larger than the chunks."""


def read_chunks(chunks: ChunkMap) -> Encoded:
    """Fetch all of a map's chunks in one batch. Neighbours are views of one buffer."""
    sources, owners, (offsets, lengths) = chunks.sources, chunks.source_numbers, chunks.ranges.T
    payloads: list[Buffer | None] = [None] * len(offsets)
    if not sources:
        return Encoded(payloads)
    rows = np.lexsort((offsets, owners))
    rows = rows[offsets[rows] >= 0]
    owners, starts = owners[rows], offsets[rows]
    stops = starts + lengths[rows]
    gap_nbytes = _REMOTE_GAP_NBYTES if sources[0].remote else LOCAL_GAP_NBYTES
    begins = _run_begins(owners, starts, stops, gap_nbytes)
    firsts, runs = begins.nonzero()[0], begins.cumsum() - 1
    bases = starts[firsts]
    sizes = np.maximum.reduceat(stops, firsts) - bases
    ranges: list[Range] = list(zip(bases.tolist(), sizes.tolist(), strict=True))
    bounds = itertools.pairwise(owners[firsts].searchsorted(np.arange(len(sources) + 1)).tolist())
    requests = [(source, ranges[a:b]) for source, (a, b) in zip(sources, bounds, strict=True)]
    views = list(map(memoryview, sources[0].read_batch(requests)))
    columns = rows, runs, starts - bases[runs], stops - bases[runs]
    for row, run, start, stop in zip(*[column.tolist() for column in columns], strict=True):
        payloads[row] = views[run][start:stop]
    masks = chunks.masks
    return Encoded(payloads, masks.tolist() if masks is not None and masks.any() else None)


def _run_begins(owners: Values, starts: Values, stops: Values, gap_nbytes: int) -> Values:
    """Whether each range begins a new read. They are sorted by source, and then by start."""
    gaps = starts[1:] - stops[:-1]
    joins = (gaps <= gap_nbytes) & (owners[1:] == owners[:-1])
    if (wasted_nbytes := gaps[joins & (gaps > 0)].sum()) > _SPARE_NBYTES:
        lengths = stops - starts
        if wasted_nbytes > lengths.sum() + _SPARE_NBYTES:
            joins &= gaps <= lengths.mean()
    begins = np.ones(len(starts), bool)
    begins[1:] = ~joins
    return begins
