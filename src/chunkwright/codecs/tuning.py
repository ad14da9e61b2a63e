"""Choose, from a sample, the fastest recipe for deflate that is about as tight as zlib.

Sizes are measured and times are modelled, so the same sample always gives the same choice.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chunkwright.codecs.buffers import STRETCH_NBYTES, pieces
from chunkwright.codecs.speeds import ISAL_RATE, LEVEL_RATES, encode_rate
from chunkwright.codecs.splicing import (
    ISAL,
    ISAL_NEAR,
    ISAL_RUNS,
    Deflater,
    Recipe,
    Segment,
    is_noise,
)
from chunkwright.model.types import Buffer

# The aim is 2% over all the data. The rest is left for what the sample did not show.
_TOLERANCE = 1.016
_ROUNDED_TOLERANCE = 0.99
"""Whoever gave up bits for size wants no less from the codec, and ISA-L can often beat zlib."""

_NOISE = 0.995
_NEAR_NOISE = 0.98
"""Of a plane that keeps this share of its size, a stored copy is much faster to write and read."""

_EXCERPT_NBYTES = 640_000
_FRAMING_NBYTES = 6
_MOST_PLANES = 16
_PROBED_CHUNKS = 12
_CALL_SECONDS = 12e-6
_STORING_RATE = 5e9
_SHORT_PLANE_NBYTES = 8 * 2**10
"""In a shorter plane, codes of its own may cost more time and room than they save."""

_CUTS = (0.25, 0.5, 0.75)
"""ISA-L may take so much of a long plane, and leave the rest to the slower libdeflate."""


class Tuning(NamedTuple):
    recipe: Recipe
    rate: float
    """Rough bytes a second."""
    ratios: tuple[float, float]
    """The least and the most that a sampled chunk kept of its size."""

    def vouches_for(self, ratio: float) -> bool:
        """Whether a chunk is like the sampled ones, or else too small to matter beside them."""
        least, most = self.ratios
        return least / 1.3 <= ratio <= most * 1.3 or ratio < least / 20


def tune(sample: Sequence[Buffer], level: int, planes: int) -> Tuning | None:
    """None if nothing fits. `planes` is the item size of the shuffle that came before, or 1."""
    # At its highest levels zlib can take ten times as long.
    chunks = _excerpts(sample, planes, _EXCERPT_NBYTES if level < 7 else _EXCERPT_NBYTES // 4)
    if not chunks or not level:
        return None
    trials = _Trials(chunks, planes if planes <= _MOST_PLANES else 1)
    zlib_nbytes = trials.zlib_size(level)
    recipes = sorted(trials.recipes(level), key=trials.seconds)
    if trials.is_rounded():
        quick = [each for each in recipes if each.segments[-1].encoder.window_bits]
        if tuning := trials.first_within(quick, _ROUNDED_TOLERANCE * zlib_nbytes):
            return tuning
    return trials.first_within(recipes, _TOLERANCE * zlib_nbytes)


class _Trials:
    """Recipes for chunks of one size. They share trials of single planes, which rule most out."""

    def __init__(self, chunks: Sequence[memoryview], planes: int) -> None:
        self._chunks, self._nbytes = chunks, len(chunks[0])
        self._plane_nbytes = self._nbytes // planes
        self._planes = list(zip(*(pieces(c, self._plane_nbytes) for c in chunks), strict=True))
        self._sizes: dict[tuple[int, Deflater], int] = {}
        self._near_noise = [self._noisy_share(plane, _NEAR_NOISE) for plane in range(planes)]

    def zlib_size(self, level: int) -> int:
        """Long planes are taken apart, as they may stand for far longer ones.

        Codes that span two planes cost zlib a share of an excerpt, but next to none of its chunk.
        """
        parts = self._chunks
        if self._plane_nbytes >= STRETCH_NBYTES:
            parts = [part for plane in self._planes for part in plane]
        return sum(len(zlib.compress(part, level, -zlib.MAX_WBITS)) for part in parts)

    def recipes(self, level: int) -> Iterator[Recipe]:
        """Each of the first planes goes to ISA-L, and all the rest to one encoder."""
        count = len(self._planes)
        own = tuple(map(self._best_segment, range(count)))
        tails = [Deflater(each) for each in LEVEL_RATES["gzip"] if each <= level + 2]
        if self._plane_nbytes < _SHORT_PLANE_NBYTES:
            tails += ISAL_RUNS, ISAL
        yield Recipe(count, own)
        for plane, segment in enumerate(own):
            heads = [own[:plane]]
            if self._plane_nbytes >= STRETCH_NBYTES:
                heads += [(*own[:plane], segment._replace(stop=plane + cut)) for cut in _CUTS]
            yield from (Recipe(count, (*h, Segment(count, tail))) for h in heads for tail in tails)

    def seconds(self, recipe: Recipe) -> float:
        def rate(segment: Segment) -> float:
            if segment.noise_share:
                return _STORING_RATE
            level, window_bits = segment.encoder
            return ISAL_RATE if window_bits else encode_rate("gzip", level)

        work = sum(share / rate(segment) for _, share, segment in _shares(recipe))
        return self._plane_nbytes * work + _CALL_SECONDS * len(recipe.segments)

    def first_within(self, recipes: Sequence[Recipe], allowed: float) -> Tuning | None:
        """The first recipe that fits. Room that is left goes to storing planes of near noise."""
        for recipe in recipes:
            if len(recipe.segments) > 1 and self._likely_size(recipe) > allowed:
                continue
            for each in dict.fromkeys((self._lenient(recipe), recipe)):
                sizes = list(map(len, each.encode(self._chunks, "zlib")))
                if sum(sizes) - _FRAMING_NBYTES * len(sizes) <= allowed:
                    ratios = min(sizes) / self._nbytes, max(sizes) / self._nbytes
                    return Tuning(each, self._nbytes / self.seconds(each), ratios)
        return None

    def is_rounded(self) -> bool:
        """Whether the lowest plane is all but constant, beside one that holds leading digits."""

        def changes(plane: int) -> int:
            planes = (np.frombuffer(each, np.uint8) for each in self._planes[plane])
            return sum(int(np.count_nonzero(each[1:] != each[:-1])) for each in planes)

        return len(self._planes) >= 4 and 4 * changes(0) < changes(-2)

    def _best_segment(self, plane: int) -> Segment:
        if self._near_noise[plane] == 1:
            encoder = ISAL
        else:
            encoder = min((ISAL_RUNS, ISAL, ISAL_NEAR), key=lambda each: self._size(plane, each))
        noisy = self._near_noise[plane] and self._noisy_share(plane, _NOISE)
        return Segment(plane + 1, encoder, _NOISE if noisy else 0)

    def _lenient(self, recipe: Recipe) -> Recipe:
        """It probes each plane that has a segment to itself and is near noise in most chunks."""
        lenient = (
            segment._replace(noise_share=_NEAR_NOISE)
            if segment.stop == plane + 1 and self._near_noise[plane] > 0.5
            else segment
            for plane, segment in enumerate(recipe.segments)
        )
        return Recipe(recipe.planes, tuple(lenient))

    def _noisy_share(self, plane: int, share: float) -> float:
        some = self._planes[plane][:: -(-len(self._chunks) // _PROBED_CHUNKS)]
        return sum(is_noise(each, share) for each in some) / len(some)

    def _likely_size(self, recipe: Recipe) -> float:
        return sum(
            share * self._size(at, segment.encoder) for at, share, segment in _shares(recipe)
        )

    def _size(self, plane: int, encoder: Deflater) -> int:
        if (plane, encoder) not in self._sizes:
            alone = Recipe(1, (Segment(1, encoder, _NOISE),))
            sizes = (
                len(each) - _FRAMING_NBYTES for each in alone.encode(self._planes[plane], "zlib")
            )
            self._sizes[plane, encoder] = sum(sizes)
        return self._sizes[plane, encoder]


def _shares(recipe: Recipe) -> Iterator[tuple[int, float, Segment]]:
    """Each plane, with each share of it that a segment takes."""
    start = 0.0
    for segment in recipe.segments:
        while start < segment.stop:
            stop = min(int(start) + 1, segment.stop)
            yield int(start), stop - start, segment
            start = stop


def _excerpts(sample: Sequence[Buffer], planes: int, most_nbytes: int) -> list[memoryview]:
    """Chunks of one size, few and small enough to try quickly.

    A large chunk stands in as several small ones, each a stretch of items from every plane.
    """
    items = min(map(len, sample), default=0) // planes
    if not items:
        return []
    width = min(items, max(most_nbytes // planes, 1))
    stretches = [(chunk, at) for chunk in sample for at in range(0, items - width + 1, width)]
    count = min(len(stretches), max(4 * most_nbytes // (width * planes), min(len(sample), 8)))
    excerpts = []
    for index in range(count):
        chunk, at = stretches[(2 * index + 1) * len(stretches) // (2 * count)]
        grid = np.frombuffer(chunk, np.uint8, items * planes).reshape(planes, items)
        excerpts.append(grid[:, at : at + width].ravel().data)
    return excerpts
