"""Arrays whose every value is a function of its place, so that any part can be made alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkwright.arrays.indexable import Indexable
from chunkwright.arrays.shapes import lengths
from chunkwright.errors import DataError, OptionError
from chunkwright.geometry.grid import Grid, row_major_strides, slab
from chunkwright.geometry.selection import select
from chunkwright.geometry.types import Shape, Values

Formula = Callable[[Values], Any]
"""From places in row-major order, as a flat int64 array, to the values there."""

_STEP_CELLS = 2**15
"""A formula's temporaries stay in a core's cache."""


class Generated(Indexable):
    """A lazy array. Pass it as `data=`, assign it, or index it as you would a NumPy array."""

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

    @property
    def _label(self) -> str:
        return "a source"

    def reshape(self, *shape: int | Sequence[int]) -> "Generated":
        """The same values in row-major order. One length may be -1."""
        new = list(lengths(shape[0] if len(shape) == 1 else shape, "shape", "a source", least=-1))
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
        """A cell's place is the sum of one step from each axis."""
        for box in Grid(out.shape, slab(out.shape, _STEP_CELLS)).pieces():
            places = np.zeros((), np.int64)
            for along, part in zip(steps, box.slices, strict=True):
                places = np.add.outer(places, along[part])
            box.of(out)[...] = self._formula(places.ravel()).reshape(box.shape)

    def __repr__(self) -> str:
        return f"<chunkwright source: {self._shape} {self._dtype}>"
