"""Windows in blocks of neighbours, so that a shuffle by blocks decodes few chunks twice.

Windows that overlap, or that straddle chunks, share tiles with the next block, which decodes them
again. Larger blocks share less, and smaller ones mix better. So blocks grow just until they share
little enough.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from chunkwright.datasets.epoch_order import MAJOR_SHARE, checksum
from chunkwright.model.types import Values

MOST_DECODES = 1.5
_AIMED_DECODES = 1.3
"""It leaves room for the blocks that two workers or ranks divide between them."""


class Slide(NamedTuple):
    """How windows move along one dimension."""

    size: int
    stride: int
    steps: int


class TiledArray(NamedTuple):
    """What it takes to decode one variable."""

    cell_nbytes: int
    """The bytes at one place along the dimensions in `edges`."""
    edges: Mapping[int, Values]
    """Where its tiles start and end, by the number of the slide."""


class WindowBlocks:
    """A `Grouping` of windows into boxes. It keeps nothing for each window."""

    def __init__(self, cuts: Sequence[Values]) -> None:
        """`cuts` has, for each slide, the step at which each block starts, and the last ends."""
        self._cuts = cuts
        self._sizes = [np.diff(each) for each in cuts]
        self.bounds = np.append(0, reduce(np.multiply.outer, self._sizes).cumsum())

    @property
    def checksum(self) -> int:
        return checksum(np.concatenate(self._cuts))

    def rows_at(self, slots: Values) -> Values:
        blocks = self.bounds.searchsorted(slots, "right") - 1
        coords = np.unravel_index(blocks, [len(each) for each in self._sizes])
        within, rows, scale = slots - self.bounds[blocks], np.zeros_like(slots), 1
        for cuts, sizes, at in list(zip(self._cuts, self._sizes, coords, strict=True))[::-1]:
            within, step = np.divmod(within, sizes[at])
            rows += (cuts[at] + step) * scale
            scale *= int(cuts[-1])
        return rows


class Blocking(NamedTuple):
    """Blocks, and what they cost."""

    cuts: list[Values]
    decodes: float
    """The bytes that all blocks decode, over those of the tiles in use."""
    block_nbytes: int
    """The most that one block decodes."""
    used_nbytes: int


def choose_blocks(
    slides: Sequence[Slide], arrays: Sequence[TiledArray], capacity_nbytes: float
) -> Blocking:
    """The smallest blocks that decode little twice, or else the best that fit the capacity."""
    covered = [
        {number: _Coverage(slides[number], edges) for number, edges in array.edges.items()}
        for array in arrays
    ]
    used = [
        array.cell_nbytes * math.prod(each.total for each in along.values())
        for array, along in zip(arrays, covered, strict=True)
    ]
    major = [each for each, n in zip(covered, used, strict=True) if n >= MAJOR_SHARE * max(used)]
    finest = [
        min((each[n].firsts for each in major if n in each), key=len, default=np.zeros(1, int))
        for n in range(len(slides))
    ]

    def blocking(merged: Sequence[int]) -> Blocking:
        cuts = [np.append(finest[n][::by], slides[n].steps) for n, by in enumerate(merged)]
        total = largest = 0
        for array, along in zip(arrays, covered, strict=True):
            lengths = [
                along[n].lengths(each) if n in along else np.ones(len(each) - 1, int)
                for n, each in enumerate(cuts)
            ]
            total += array.cell_nbytes * math.prod(int(each.sum()) for each in lengths)
            largest += array.cell_nbytes * math.prod(int(each.max()) for each in lengths)
        return Blocking(cuts, total / sum(used), largest, sum(used))

    merged = [1] * len(slides)
    best = blocking(merged)
    while best.decodes > _AIMED_DECODES:
        grown = [
            [*merged[:n], by + max(by // 4, 1), *merged[n + 1 :]]
            for n, by in enumerate(merged)
            if by < len(finest[n])
        ]
        trials = [(blocking(each), each) for each in grown]
        if not (trials := [each for each in trials if each[0].block_nbytes <= capacity_nbytes]):
            break
        gains = [
            math.log(best.decodes / trial.decodes) / math.log(math.prod(by) / math.prod(merged))
            for trial, by in trials
        ]
        best, merged = trials[gains.index(max(gains))]
    return best


class _Coverage:
    """Which tiles the windows meet along one dimension of one array."""

    def __init__(self, slide: Slide, edges: Values) -> None:
        self._slide, self._edges = slide, edges
        size, stride, steps = slide
        earliest = np.maximum((edges[:-1] - size) // stride + 1, 0)
        met = (earliest < steps) & (earliest * stride < edges[1:])
        self._before = np.append(0, np.cumsum(np.diff(edges) * met))
        self.total = int(self._before[-1])
        firsts = np.unique(-(-edges // stride))
        self.firsts = firsts[firsts < steps]
        """Each step that is the first to start in its tile."""

    def lengths(self, cuts: Values) -> Values:
        """How many cells lie in the tiles that each block meets."""
        size, stride, _ = self._slide
        low = self._edges.searchsorted(cuts[:-1] * stride, "right") - 1
        high = self._edges.searchsorted((cuts[1:] - 1) * stride + size)
        lengths: Values = self._before[high] - self._before[low]
        return lengths
