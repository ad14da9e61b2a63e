"""Arrays whose every value is a function of its place, so that any part can be made alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkwright.arrays.arguments import lengths
from chunkwright.arrays.indexable import Indexable
from chunkwright.errors import DataError, OptionError
from chunkwright.model.grid import Grid, row_major_strides, slab
from chunkwright.model.selection import select
from chunkwright.model.types import Shape, Values

Formula = Callable[[Values], Any]
"""From places in row-major order, as a flat int64 array, to the values there."""

_STEP_CELLS = 2**15
"""A formula's temporaries stay in a core's cache."""

# The constants of SplitMix64 (Steele, Lea and Flood), whose output depends only on a counter.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


class Generated(Indexable):
    """A lazy array. Pass it as `data=`, assign it, or index it as you would a NumPy array."""

    _label = "a source"

    def __init__(self, shape: Shape, dtype: np.dtype[Any], formula: Formula) -> None:
        if math.prod(shape) >= 2**63:
            raise OptionError(f"shape={shape} has more cells than can be counted. Make it smaller.")
        self._shape, self._dtype, self._formula = shape, dtype, formula

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def reshape(self, *shape: int | Sequence[int]) -> "Generated":
        """The same values in row-major order. One length may be -1."""
        new = list(lengths(shape[0] if len(shape) == 1 else shape, "shape", self._label, least=-1))
        size = self.size
        if new.count(-1) == 1 and (rest := -math.prod(new)):
            new[new.index(-1)] = size // rest
        if -1 in new or math.prod(new) != size:
            raise DataError(f"cannot give {size:,} values the shape {shape}")
        return Generated(tuple(new), self._dtype, self._formula)

    def __getitem__(self, key: Any) -> Any:
        selection = select(key, self._shape, self._label)
        result, gathered = selection.allocate(self._dtype)
        if result.size:
            strides = row_major_strides(self._shape)
            points = [sum(cells * strides[axis] for axis, cells in selection.points.items())]
            spans = [
                (span[:: 1 if span.step > 0 else -1], strides[axis])
                for axis, span in selection.ranges.items()
            ]
            steps = [np.arange(span.start, span.stop, span.step) * stride for span, stride in spans]
            self._fill(gathered, [*(points if selection.points else ()), *steps])
        return result[()] if selection.scalar else result

    def _fill(self, out: Values, steps: list[Any]) -> None:
        """Apply the formula to each cell, whose place is the sum of one step from each axis."""
        for box in Grid(out.shape, slab(out.shape, _STEP_CELLS)).pieces():
            places = np.zeros((), np.int64)
            for along, part in zip(steps, box.slices, strict=True):
                places = np.add.outer(places, along[part])
            box.of(out)[...] = self._formula(places.ravel()).reshape(box.shape)

    def __repr__(self) -> str:
        return f"<chunkwright source: {self._shape} {self._dtype}>"


def constant(value: Values, places: Values) -> Values:
    return np.broadcast_to(value, places.shape)


def ramp(ends: Values, places: Values) -> Any:
    """Values of `arange`, which steps by the difference of its first two, in their own type."""
    work = ends.astype("f4") if ends.dtype == "f2" else ends
    values = work[:1] + places.astype(work.dtype) * np.diff(work)
    return np.where(places == 1, work[1], values) if ends.dtype.kind == "f" else values


def spaced(start: float, stop: float, count: int, endpoint: bool, places: Values) -> Any:
    gaps = count - endpoint
    values = places * ((stop - start) / max(gaps, 1)) + start
    return np.where(places == gaps, stop, values) if endpoint and gaps else values


def floored(formula: Formula, places: Values) -> Any:
    return np.floor(formula(places))


def uniform(keys: Values, low: float, high: float, dtype: np.dtype[Any], places: Values) -> Any:
    values = (_unit(keys[:2], places) * (high - low) + low).astype(dtype)
    # Rounding can reach `high`, which is left out.
    return np.minimum(values, np.nextafter(dtype.type(high), dtype.type(-np.inf)))


def normal(keys: Values, mean: float, std: float, places: Values) -> Any:
    """The Box-Muller transform of two independent uniform values."""
    radius = np.sqrt(-2 * np.log(1 - _unit(keys[:2], places)))
    return mean + std * radius * np.cos(2 * np.pi * _unit(keys[2:], places))


def _unit(keys: Values, places: Values) -> Any:
    """Uniform in [0, 1). The second key keeps two seeds from giving one sequence, shifted."""
    bits = places.view(np.uint64) * _GOLDEN
    bits += keys[0]
    for shift, multiplier in _ROUNDS:
        bits ^= bits >> shift
        bits *= multiplier
        bits ^= keys[1]
    bits ^= bits >> 31
    return (bits >> 11).view(np.int64) * 2.0**-53
