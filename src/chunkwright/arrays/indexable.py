"""What follows from a shape, a dtype and NumPy's indexing, for every array that is read lazily."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.errors import DataError, WrongTypeError
from chunkwright.model.grid import slab
from chunkwright.model.types import Shape, Values

ROWS_NBYTES = 16 * 2**20
"""A loop over rows reads this much at a time."""


class Indexable(ABC):
    """A lazy array. Comparing it with anything but values is left to the next base class."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @property
    @abstractmethod
    def _label(self) -> str:
        """What errors call it."""

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise WrongTypeError(
                f"{self._label} is a scalar, and has no length. Read it with [()]."
            )
        return shape[0]

    def __iter__(self) -> Iterator[Any]:
        length, rows = len(self), ROWS_NBYTES // max(self.nbytes // max(len(self), 1), 1)
        chunks = getattr(self, "chunks", None) or (1,)
        (step,) = slab((length,), rows, (min(chunks[0], max(rows, 1)),))
        return (row for first in range(0, length, step) for row in self[first : first + step])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        if copy is False:
            raise DataError(f"{self._label} is not in memory, so reading it makes a copy")
        return np.asarray(self._whole(), dtype)

    def __eq__(self, other: object) -> Any:
        """With values, it compares cell by cell, or `a[a != 0] = 1` would overwrite them all."""
        return self._whole() == other if _is_values(other) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self._whole() != other if _is_values(other) else super().__ne__(other)

    def __lt__(self, other: Any) -> Any:
        return self._whole() < other

    def __le__(self, other: Any) -> Any:
        return self._whole() <= other

    def __gt__(self, other: Any) -> Any:
        return self._whole() > other

    def __ge__(self, other: Any) -> Any:
        return self._whole() >= other

    def __contains__(self, value: object) -> bool:
        return value in self._whole()

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        return f"<{self._label}: {self.shape} {self.dtype}>"

    def _whole(self) -> Any:
        return self[...]


def _is_values(other: object) -> bool:
    return isinstance(other, np.ndarray | list | tuple) or bool(np.isscalar(other))
