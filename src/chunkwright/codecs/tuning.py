"""Choose, from a sample, the fastest recipe for deflate that is about as tight as zlib.

Sizes are measured and times are modelled, so the same sample always gives the same choice.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
from chunkwright.model.pipeline import Sample, Spread
from chunkwright.model.types import Buffer, Values

_TOLERANCE = 1.018
_ROUNDED_TOLERANCE = 0.995
"""Whoever gave up bits for size wants no less from the codec, and ISA-L can often beat zlib."""

_STANDARD_ERRORS, _LEAST_DOUBT = 1.5, 0.002
"""So much of a tolerance is left for what the sample did not show."""

_NOISE = 0.995
_NEAR_NOISE = 0.98
"""Of a plane that keeps this share of its size, a stored copy is much faster to write and read."""

_EXCERPT_NBYTES = 640_000
_FRAMING_NBYTES = 6
_MOST_PLANES = 16
_PROBED_CHUNKS = 12
_TASK_NBYTES = 128 * 2**10
_CALL_SECONDS = 12e-6
_STORING_RATE = 5e9
_SHORT_PLANE_NBYTES = 8 * 2**10
"""In a shorter plane, codes of its own may cost more time and room than they save."""

_SHORT_BLOCK_TOKENS = 3 * 2**10
_SHORT_BLOCK_COST, _SHORT_BLOCK_GAIN = 1.4, 0.004
"""They follow values that drift. They take so much longer, and must save so much of a plane."""

_CUTS = tuple(eighths / 8 for eighths in range(1, 8))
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


def tune(sample: Sample, level: int) -> Tuning | None:
    """None if nothing fits."""
    # At its highest levels zlib can take ten times as long.
    most_nbytes = _EXCERPT_NBYTES if level < 7 else _EXCERPT_NBYTES // 4
    chunks = _excerpts(sample.chunks, sample.planes, most_nbytes)
    if not chunks or not level:
        return None
    planes = sample.planes if sample.planes <= _MOST_PLANES else 1
    excerpted = sample.excerpted or len(chunks[0]) < min(map(len, sample.chunks))
    trials = _Trials(chunks, planes, sample.spread, excerpted=excerpted)
    stock = trials.zlib_sizes(level)
    recipes = sorted(trials.recipes(level), key=trials.seconds)
    if trials.is_rounded():
        quick = [each for each in recipes if each.segments[-1].encoder.window_bits]
        if tuning := trials.first_within(quick, stock, _ROUNDED_TOLERANCE):
            return tuning
    return trials.first_within(recipes, stock, _TOLERANCE)


class _Trials:
    """Recipes for chunks of one size. They share trials of single planes, which rule most out.

    A seam costs an excerpt far more than it would the whole chunk. So for excerpts, zlib gets each
    plane by itself, and a cut within a plane is taken to be free.
    """

    def __init__(
        self, chunks: Sequence[memoryview], planes: int, spread: Spread, *, excerpted: bool
    ) -> None:
        self._spread, self._excerpted = spread, excerpted
        self._chunks, self._nbytes = chunks, len(chunks[0])
        self._plane_nbytes = self._nbytes // planes
        self._planes = list(zip(*(pieces(c, self._plane_nbytes) for c in chunks), strict=True))
        self._measured: dict[tuple[int, Segment], Values] = {}
        self._near_noise = [self._noisy_share(plane, _NEAR_NOISE) for plane in range(planes)]

    def zlib_sizes(self, level: int) -> Values:
        """The size to stay near, for each chunk."""
        parts = (
            [part for plane in self._planes for part in plane] if self._excerpted else self._chunks
        )
        sizes = self._measure(lambda some: [zlib.compress(part, level) for part in some], parts)
        totals: Values = np.reshape(sizes, (-1, len(self._chunks))).sum(axis=0)
        return totals

    def recipes(self, level: int) -> Iterator[Recipe]:
        """Each of the first planes goes to ISA-L, and all the rest to one encoder."""
        count = len(self._planes)
        own = tuple(map(self._best_segment, range(count)))
        tails = [Deflater(each) for each in LEVEL_RATES["gzip"] if each <= level + 2]
        if self._plane_nbytes < _SHORT_PLANE_NBYTES:
            tails += ISAL_RUNS, ISAL
        for quick in dict.fromkeys((own, tuple(map(self._tightened, range(count), own)))):
            yield Recipe(count, quick)
            for plane, segment in enumerate(quick):
                heads = [quick[:plane]]
                if self._plane_nbytes >= STRETCH_NBYTES:
                    heads += [(*quick[:plane], segment._replace(stop=plane + cut)) for cut in _CUTS]
                for head, tail in itertools.product(heads, tails):
                    yield Recipe(count, (*head, Segment(count, tail)))

    def seconds(self, recipe: Recipe) -> float:
        def rate(segment: Segment) -> float:
            if segment.noise_share:
                return _STORING_RATE
            level, window_bits, block_tokens = segment.encoder
            if not window_bits:
                return encode_rate("gzip", level)
            return ISAL_RATE / (_SHORT_BLOCK_COST if block_tokens == _SHORT_BLOCK_TOKENS else 1)

        work = sum(share / rate(segment) for _, share, segment in _shares(recipe))
        return self._plane_nbytes * work + _CALL_SECONDS * len(recipe.segments)

    def first_within(self, recipes: Sequence[Recipe], stock: Values, most: float) -> Tuning | None:
        """The first recipe that fits. Room that is left goes to storing planes of near noise."""
        for recipe in recipes:
            if len(recipe.segments) > 1 and _cautious_ratio(self._likely(recipe), stock) > most:
                continue
            for each in dict.fromkeys((self._lenient(recipe), recipe)):
                sizes = self._measure(partial(each.encode, framing="zlib"), self._chunks)
                ours = np.array(sizes, float)
                if self._excerpted and any(segment.stop % 1 for segment in each.segments):
                    ours = self._likely(each)
                if _cautious_ratio(ours, stock) <= most:
                    least, greatest = (
                        (pick(sizes) + _FRAMING_NBYTES) / self._nbytes for pick in (min, max)
                    )
                    return Tuning(each, self._nbytes / self.seconds(each), (least, greatest))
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
            quick = ISAL_RUNS, ISAL, ISAL_NEAR
            encoder = min(quick, key=lambda each: self._sizes(plane, Segment(1, each)).sum())
        noisy = self._near_noise[plane] and self._noisy_share(plane, _NOISE)
        return Segment(plane + 1, encoder, _NOISE if noisy else 0)

    def _tightened(self, plane: int, segment: Segment) -> Segment:
        """A plane's segment in short blocks, if those pay."""
        if self._near_noise[plane] > 0.5 or self._plane_nbytes < _SHORT_PLANE_NBYTES:
            return segment
        short = segment._replace(encoder=segment.encoder._replace(block_tokens=_SHORT_BLOCK_TOKENS))
        saved = (self._sizes(plane, segment) - self._sizes(plane, short)).mean()
        return short if saved > _SHORT_BLOCK_GAIN * self._plane_nbytes else segment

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

    def _likely(self, recipe: Recipe) -> Values:
        """The size of each chunk, from trials of single planes."""
        parts = [share * self._sizes(at, segment) for at, share, segment in _shares(recipe)]
        totals: Values = np.sum(parts, axis=0)
        return totals

    def _sizes(self, plane: int, segment: Segment) -> Values:
        """What a segment would make of the whole of a plane, in each chunk."""
        alone = Segment(1, segment.encoder, segment.noise_share or _NOISE)
        if (plane, alone) not in self._measured:
            encode = partial(Recipe(1, (alone,)).encode, framing="zlib")
            self._measured[plane, alone] = np.array(self._measure(encode, self._planes[plane]))
        return self._measured[plane, alone]

    def _measure(
        self, encode: Callable[[Sequence[Buffer]], Sequence[Buffer]], parts: Sequence[Buffer]
    ) -> list[int]:
        """The size of each part's zlib stream, less its framing."""
        step = -(-_TASK_NBYTES // len(parts[0]))
        tasks = self._spread(encode, (parts[at : at + step] for at in range(0, len(parts), step)))
        return [len(stream) - _FRAMING_NBYTES for streams in tasks for stream in streams]


def _cautious_ratio(ours: Values, stock: Values) -> float:
    """Our size over zlib's, raised by more if the sampled chunks disagree about it."""
    ratio = ours.sum() / stock.sum()
    standard_error = np.sqrt(np.square(ours - ratio * stock).sum()) / stock.sum()
    return float(ratio + max(_STANDARD_ERRORS * standard_error, _LEAST_DOUBT))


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
