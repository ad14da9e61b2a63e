"""Ragged cells that lie end to end along a first axis, as in packs and logs.

Cell `i` is `values[offsets[i]:offsets[i + 1]]`, so there is one more offset than there are cells.
"""

from typing import Any

from chunkwright.model.types import Values


def split(joined: Any, lengths: Values, starts: Values | None = None) -> list[Any]:
    """Cut bytes or an array into pieces. Without `starts`, each follows the one before."""
    stops = lengths.cumsum() if starts is None else starts + lengths
    spans = zip((stops - lengths).tolist(), stops.tolist(), strict=True)
    return [joined[start:stop] for start, stop in spans]


def lie_within(starts: Values, stops: Values, length: int) -> bool:
    """Whether stored offsets make sense for values of that length."""
    return not ((starts < 0) | (starts > stops) | (stops > length)).any()
