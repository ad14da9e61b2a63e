"""Round floats so that their last bits are zeros, which compress. Any thread may call these."""

from typing import NamedTuple

import numpy as np

from chunkwright.model.types import Values

try:
    from chunkwright.codecs import _round
except ImportError:
    BUILT = False
else:
    BUILT = True


class Rule(NamedTuple):
    """How to round the values of one type."""

    shift: float
    """Adding this power of two and taking it away rounds to its spacing. 0 leaves that out."""
    dropped: int
    """How many of the mantissa's bits go."""
    least: float
    greatest: float
    """Both are finite values of the type. What lies outside stays, and what lies inside stops."""
    marks: Values
    """Values that stay as they are, and that no other becomes."""


def round_in_place(values: Values, rule: Rule) -> float:
    """Round a flat, contiguous array of native floats. Return the most by which one changed."""
    if BUILT and values.itemsize in (4, 8):
        return _round.round_cells(values, values.itemsize, *rule)
    return round_with_numpy(values, rule)


def round_with_numpy(values: Values, rule: Rule) -> float:
    """The twin of the C loop. It gives the same bits."""
    shift, dropped = values.dtype.type(rule.shift), rule.dropped
    with np.errstate(all="ignore"):
        sizes = np.abs(values)
        sizes = np.where(sizes < shift, sizes + shift - shift, sizes)
        if dropped:
            words = sizes.view(f"u{values.itemsize}")
            words = words + ((1 << dropped - 1) - 1) + (words >> dropped & 1) >> dropped << dropped
            # A subnormal has fewer bits than its mantissa, and would lose too great a share.
            normal = sizes >= np.finfo(values.dtype).smallest_normal
            sizes = np.where(normal, words.view(values.dtype), sizes)
        # All that becomes zero becomes the same zero: two signs would not compress.
        rounded = np.where(sizes > 0, np.copysign(sizes, values), 0)
        rounded[rounded < rule.least] = rule.least
        rounded[rounded > rule.greatest] = rule.greatest
        changes = (values >= rule.least) & (values <= rule.greatest) & (values != 0)
        for mark in rule.marks:
            changes &= (values != mark) & (rounded != mark)
        largest = np.abs(rounded - values).max(initial=0, where=changes)
    np.copyto(values, rounded, where=changes)
    return float(largest)
