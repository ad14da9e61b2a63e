"""What a planner knows about one array, whether it lies in a file or only in a schema."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.model.types import Shape

_HANDLE_NBYTES = 16
"""What a chunk holds for a value of variable length, and so the least that it costs."""


@dataclass(frozen=True, slots=True)
class Subject:
    path: str
    shape: Shape
    dtype: np.dtype[Any]
    dims: tuple[str | None, ...]
    maxshape: tuple[int | None, ...]
    chunks: Shape | None = None
    shards: Shape | None = None
    codec: str = "gzip"
    """The name of its compressor, or "none"."""
    stored: bool = False
    """It lies in a file, so having no chunks means that it is contiguous."""
    coordinate: bool = False
    """It labels other arrays, and so does not count towards the size of a chunk."""
    index: bool = False
    """It is the coordinate of its one dimension. Readers load it whole, so it is one chunk."""

    @property
    def name(self) -> str:
        """The path as people write it, without the leading slash."""
        return self.path.lstrip("/") or "/"

    @property
    def keys(self) -> tuple[str | int, ...]:
        """What each axis is called: its name, or else its number."""
        return tuple(axis if dim is None else dim for axis, dim in enumerate(self.dims))

    @property
    def itemsize(self) -> int:
        return max(self.dtype.itemsize, _HANDLE_NBYTES if self.dtype.hasobject else 1)

    @property
    def nbytes(self) -> int:
        return self.nbytes_of(self.shape)

    @property
    def whole(self) -> Shape:
        """The one chunk that holds it all."""
        return tuple(max(length, 1) for length in self.shape)

    @property
    def unlimited(self) -> frozenset[int]:
        return frozenset(axis for axis, limit in enumerate(self.maxshape) if limit is None)

    def nbytes_of(self, chunks: Shape) -> int:
        return math.prod(chunks) * self.itemsize

    def fit(self, chunks: Shape) -> Shape:
        """`chunks`, with -1 spelled out, and no longer than the array can ever become."""
        return tuple(
            max(length if chunk == -1 else chunk if limit is None else min(chunk, limit), 1)
            for chunk, length, limit in zip(chunks, self.shape, self.maxshape, strict=True)
        )
