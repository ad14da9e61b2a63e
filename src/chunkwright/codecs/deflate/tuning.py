"""Choose, from a sample, the fastest way to deflate that is about as tight as zlib.

Sizes are measured and times are modelled, so the same sample always gives the same choice.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from chunkwright.codecs.buffers import pieces
from chunkwright.codecs.deflate.splicing import Encoder, Recipe, is_noise, last_piece, open_piece
from chunkwright.codecs.speeds import ISAL_RATE, ISAL_RUNS_RATE, LEVEL_RATES
from chunkwright.model.types import Buffer

# The aim is 2% over all the data. The rest is left for what the sample did not show.
_TOLERANCE = 1.016
_EXCERPT_NBYTES = 640_000
_MOST_PLANES = 16
_CALL_SECONDS = 12e-6
_RATES: dict[Encoder, float] = {"isal": ISAL_RATE, "isal runs": ISAL_RUNS_RATE}
_RATES.update(LEVEL_RATES["gzip"].items())


@dataclass(frozen=True, slots=True)
class Tuning:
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
    planes = planes if planes <= _MOST_PLANES else 1
    allowed = _TOLERANCE * sum(len(zlib.compress(chunk, level)) for chunk in chunks)
    nbytes = len(chunks[0])
    cut = [list(pieces(chunk, nbytes // planes)) for chunk in chunks]
    noisy = tuple(any(is_noise(each[plane]) for each in cut) for plane in range(planes - 1))

    @cache
    def head_size(plane: int, window_bits: int) -> int:
        return sum(len(open_piece(each[plane], window_bits)) for each in cut)

    @cache
    def tail_size(plane: int, encoder: Encoder) -> int:
        return sum(len(last_piece(each[plane], encoder)) for each in cut)

    def promising(recipe: Recipe) -> bool:
        """Recipes share the trials of single planes, which rule most of them out."""
        head = sum(head_size(plane, recipe.window_bits) for plane in range(len(recipe.head)))
        tail = sum(tail_size(plane, recipe.tail) for plane in range(len(recipe.head), planes))
        return head + tail <= allowed

    def window_bits(head: int) -> int:
        return min((15, 9), key=lambda bits: sum(head_size(plane, bits) for plane in range(head)))

    recipes = [
        Recipe(tail, planes, noisy[:head], window_bits(head))
        for tail in _RATES
        if isinstance(tail, str) or tail <= level + 2
        for head in range(planes)
    ]
    for recipe in sorted(recipes, key=lambda recipe: _seconds(recipe, nbytes)):
        if recipe.head and not promising(recipe):
            continue
        sizes = [len(recipe.encode(chunk, "zlib")) for chunk in chunks]
        if sum(sizes) <= allowed:
            ratios = min(sizes) / nbytes, max(sizes) / nbytes
            return Tuning(recipe, nbytes / _seconds(recipe, nbytes), ratios)
    return None


def _seconds(recipe: Recipe, nbytes: int) -> float:
    plane_nbytes = nbytes / recipe.planes
    head = sum(0.2 if noisy else 1 for noisy in recipe.head) / _RATES["isal"]
    tail = (recipe.planes - len(recipe.head)) / _RATES[recipe.tail]
    return plane_nbytes * (head + tail) + _CALL_SECONDS * (len(recipe.head) + 1)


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
