"""Time reads and appends through the engine, with no decoded chunk kept between them."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.geometry.grid import Box
from chunkwright.geometry.types import Shape, Values
from chunkwright.planning.workload import Query

_MOST_READS = 40
_MOST_APPENDS = 16


def time_reads(
    cases: Sequence[tuple[Access, Shape]], *, rounds: int, round_seconds: float
) -> list[float]:
    """The mean time to read a box of each shape at a random place, in the median round.

    The cases take turns, so that a busy moment of the machine does not fall on one alone.
    """
    random = np.random.default_rng(0)
    for access, extents in cases:
        access.read(Box.whole(extents).slices)
    times = [[_mean_read(*case, random, round_seconds) for case in cases] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def time_appends(access: Access, query: Query, values: Values) -> float:
    """The mean time to store one more slab of `values`, and whatever shares its chunks."""
    axis = query.append_axis
    assert axis is not None
    step, times = query.extents[axis], []
    for first in range(0, values.shape[axis] - step + 1, step)[:_MOST_APPENDS]:
        box = Box.at([first * (each == axis) for each in range(values.ndim)], query.extents)
        began = time.perf_counter()
        access.write_box(box.start, values[box.slices])
        access.flush()
        times.append(time.perf_counter() - began)
        if sum(times) > 0.2:
            break
    return statistics.fmean(times)


def _mean_read(
    access: Access, extents: Shape, random: np.random.Generator, seconds: float
) -> float:
    room = np.subtract(access.layout.shape, extents) + 1
    starts = random.integers(room, size=(_MOST_READS, len(room))).tolist()
    times: list[float] = []
    for start in starts:
        key = Box.at(start, extents).slices
        began = time.perf_counter()
        access.read(key)
        times.append(time.perf_counter() - began)
        if sum(times) > seconds:
            break
    return statistics.fmean(times)
