"""The attribute `history`, where CF keeps the steps that made a file, and our line in it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

COMBINED = "chunkwright: combined "
"""How the line of a join starts."""


def history_lines(attrs: Mapping[str, Any]) -> list[str] | None:
    """The lines of the history, or None if it is not text."""
    items = np.ravel(np.array(attrs.get("history", ""), object)).tolist()
    items = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in items]
    if not all(isinstance(each, str) for each in items):
        return None
    return [line for each in map(str.rstrip, items) if each for line in each.split("\n")]


def same_but_for_joins(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two histories differ at most in our lines, which count the sources of a join."""
    ours, theirs = (
        lines and [line for line in lines if not line.startswith(COMBINED)]
        for lines in map(history_lines, (first, second))
    )
    return ours is not None and ours == theirs
