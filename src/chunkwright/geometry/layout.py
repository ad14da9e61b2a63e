"""What the engine needs to know about an array to move its values."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkwright.geometry.grid import Grid
from chunkwright.geometry.types import Shape, Values


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    """The unit of reading. For an array that has no chunks, a convenient slab."""
    fill: Values = field(compare=False)
    """What an unwritten cell reads as: an array of no dimensions, in `dtype`."""
    shards: Shape | None = None
    """The unit of writing, a multiple of `chunks`, where it is larger than a chunk."""
    order: tuple[int, ...] | None = None
    """A stored chunk holds `chunk.transpose(order)` in row-major order. None is no transpose."""

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, self.chunks)

    @property
    def write_unit(self) -> Shape:
        return self.shards or self.chunks

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        """The dtype that users see."""
        return self.dtype["cell"] if is_wrapped(self.dtype) else self.dtype

    def shown(self, values: Any) -> Any:
        return values["cell"] if is_wrapped(self.dtype) else values


def cell_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy would spread an array type over new axes, so the engine carries it as one field."""
    return np.dtype([("cell", dtype)], metadata={"wrapped": True}) if dtype.subdtype else dtype


def is_wrapped(dtype: np.dtype[Any]) -> bool:
    return dtype.metadata is not None and "wrapped" in dtype.metadata
