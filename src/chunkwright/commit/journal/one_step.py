"""Apply the part of a commit that stock readers can see in one step, which a kill cannot split.

That part lies between two writes of the anchor: a guard that readers refuse, and the new one.
So where the step is split after all, or cannot be taken, they still misread nothing.
"""

from collections.abc import Sequence

import numpy as np

from chunkwright.commit.journal.record import SECTOR_NBYTES, Extent
from chunkwright.system import disk

_COMPARED_NBYTES = 8 << 20
"""An index node is written whole for one new entry, so a longer commit may yet change little."""
_NEAR_NBYTES = 64


def surely_fits(extents: Sequence[Extent]) -> bool:
    """Whether one step takes these, with room to spare for the anchor."""
    nbytes = sum(each.nbytes for each in extents)
    return len(extents) + 2 <= disk.AT_ONCE_PIECES and 2 * nbytes <= disk.AT_ONCE_NBYTES


def split_at_guard(extents: Sequence[Extent]) -> tuple[Sequence[Extent], Sequence[Extent]]:
    """The writes that come before the guard, and the rest. With no guard, all come before."""
    guards = (at for at, each in enumerate(extents[:-1]) if each[:2] == extents[-1][:2])
    at = next(guards, len(extents))
    return extents[:at], extents[at:]


def apply_at_once(journal: int, data: int, guarded: Sequence[Extent]) -> bool:
    """Write a guard, what it guards, and the anchor. False if that is yet to be done."""
    if not guarded or sum(each.nbytes for each in guarded) > _COMPARED_NBYTES:
        return False
    guard, *writes, anchor = (
        (offset, disk.pread(journal, nbytes, source)) for offset, nbytes, source in guarded
    )
    writes.sort()
    spans = _spans(data, writes, disk.AT_ONCE_PIECES - 2)
    if len(guard[1]) + len(anchor[1]) + sum(b - a for a, b in spans) > disk.AT_ONCE_NBYTES:
        return False
    pieces, first = [], 0
    for start, stop in spans:
        piece = bytearray(disk.pread(data, stop - start, start))
        while first < len(writes) and writes[first][0] < stop:
            offset, new = writes[first]
            low, high = max(offset, start), min(offset + len(new), stop)
            if low < high:
                piece[low - start : high - start] = new[low - offset : high - offset]
            if offset + len(new) > stop:
                break
            first += 1
        pieces.append((start, bytes(piece)))
    return disk.write_at_once(data, [guard, *pieces, anchor])


def _spans(data: int, writes: Sequence[tuple[int, bytes]], most: int) -> list[tuple[int, int]]:
    """At most so many ranges, as short in all as can be, that hold each byte that changes."""
    starts, stops = [], []
    for offset, new in writes:
        old = np.frombuffer(disk.pread(data, len(new), offset), np.uint8)
        changed = np.flatnonzero(old != np.frombuffer(new, np.uint8))
        # A step that stopped between two changes in one sector could not be recovered.
        parted = np.diff((offset + changed) // SECTOR_NBYTES) > 0
        breaks = np.flatnonzero(parted & (np.diff(changed) > _NEAR_NBYTES))
        if len(changed):
            starts += (offset + changed[[0, *(breaks + 1)]]).tolist()
            stops += (offset + changed[[*breaks, -1]] + 1).tolist()
    widest = sorted(range(1, len(starts)), key=lambda at: stops[at - 1] - starts[at])[: most - 1]
    firsts = [0, *sorted(widest)] if starts else []
    ends = [*firsts[1:], len(starts)]
    return [(starts[a], stops[b - 1]) for a, b in zip(firsts, ends, strict=False)]
