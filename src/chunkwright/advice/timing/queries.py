"""Time reads and appends of an open array."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.model.backing import Layout
from chunkwright.model.grid import Box
from chunkwright.model.types import Shape, Values

_MOST_READS = 40
_MOST_APPENDS = 16


class Readable(Protocol):
    """An array in any library."""

    @property
    def layout(self) -> Layout: ...

    def read(self, key: Any, /) -> object: ...


def time_reads(
    cases: Sequence[tuple[Readable, Shape]], *, rounds: int, round_seconds: float
) -> list[float]:
    """The mean time to read a box of each shape at a random place, in the median round.

    The cases take turns, so that a busy moment of the machine does not fall on one alone.
    """
    random = np.random.default_rng(0)
    for access, extents in cases:
        access.read(Box.whole(extents).slices)
    times = [
        [
            _mean_seconds(access.read, _keys(access, box, random), round_seconds)
            for access, box in cases
        ]
        for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _keys(access: Readable, extents: Shape, random: np.random.Generator) -> Iterator[object]:
    room = np.subtract(access.layout.shape, extents) + 1
    starts = random.integers(room, size=(_MOST_READS, len(room))).tolist()
    return (Box.at(start, extents).slices for start in starts)


def time_appends(access: Access, axis: int, extents: Shape, values: Values) -> float:
    """The mean time to store one more slab of `values`, and whatever shares its chunks."""

    def append(box: Box) -> None:
        access.write_box(box.start, values[box.slices])
        access.flush()

    firsts = range(0, values.shape[axis] - extents[axis] + 1, extents[axis])[:_MOST_APPENDS]
    boxes = (Box.at([at * (each == axis) for each in range(values.ndim)], extents) for at in firsts)
    return _mean_seconds(append, boxes, 0.2)


def _mean_seconds(call: Callable[[Any], object], arguments: Iterable[Any], most: float) -> float:
    """The mean time of `call`, over as many `arguments` as take about `most` seconds."""
    times = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - began)
        if sum(times) > most:
            break
    return statistics.fmean(times)
