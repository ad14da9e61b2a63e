"""Find where a regular coordinate skips some steps, as it does when a file was not downloaded."""

import numpy as np

from chunkwright.engine.routes import open_access
from chunkwright.model.backing import Backing
from chunkwright.model.grid import Box
from chunkwright.model.messages import listing, warn
from chunkwright.model.types import Values
from chunkwright.views.concat.backing import JoinedArray, slab_boxes
from chunkwright.views.concat.sorting import key_text, keys_of

_REGULAR = 1.15
"""A step may be this many times the shortest, as 31 days are of 28."""

_GAP = 1.5
_SHOWN = 3


def report_gaps(array: JoinedArray, backing: Backing, *, in_order: bool) -> None:
    """Warn of the gaps in a joined coordinate, and of dates that should be `in_order` but are not.

    A long one is judged a slab at a time.
    """
    access, coding, recoding = open_access(backing), array.pieces[0].coding, array.recoding
    units = (recoding and recoding.time_units) or coding.time_units
    shown: list[str] = []
    count = 0
    for box in slab_boxes(backing.layout.shape, backing.layout.dtype):
        values = access.read_box(Box((max(box.start[0] - 1, 0),), box.stop))
        values = values if recoding else coding.decode(values)[0]
        if in_order and units and units.reference and (turns := _find_turns(values)).size:
            before, after = (key_text(key, units) for key in keys_of(values[turns[0] :][:2], units))
            warn(
                f"{array.path!r} goes from {before} to {after} within one file. To sort the steps "
                "and take each once, use overlap (--overlap first, --overlap last)."
            )
            in_order = False
        gaps = find_gaps(values)
        count += len(gaps)
        for at in gaps[: _SHOWN - len(shown)]:
            before, after = (key_text(key, units) for key in keys_of(values[at : at + 2], units))
            shown.append(f"between {before} and {after}")
    if count:
        more = f" and {count - len(shown):,} more" if count > len(shown) else ""
        gaps_text = "a gap" if count == 1 else "gaps"
        warn(f"{array.path!r} is regular but for {gaps_text} {listing(shown)}{more}.")


def _find_turns(values: Values) -> Values:
    """The positions after which the values stand still or turn back."""
    ordered = values[:-1] > values[1:] if values[0] > values[-1] else values[:-1] < values[1:]
    return np.flatnonzero(~ordered)


def find_gaps(values: Values) -> Values:
    """The positions that a gap follows. There are none unless most steps are alike."""
    steps = np.diff(values.astype("f8") if values.dtype.kind in "iuf" else values).astype("f8")
    steps = -steps if steps.sum() < 0 else steps
    if not (steps := np.where(steps == 0, np.nan, steps)).size or not (steps > 0).any():
        return np.empty(0, int)
    shortest = np.nanmin(steps)
    regular, wide = steps <= _REGULAR * shortest, steps >= _GAP * shortest
    odd = shortest < 0 or (~regular & ~wide & ~np.isnan(steps)).any()
    return np.flatnonzero(wide & (not odd and regular.sum() > wide.sum()))
