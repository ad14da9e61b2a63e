"""Read-only arrays that are put together from stored ones when they are indexed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.engine.access import open_access
from chunkwright.engine.workers import even_slices
from chunkwright.errors import DataError, ReadOnlyError
from chunkwright.formats.backing import RegionStore
from chunkwright.geometry.grid import Box
from chunkwright.geometry.layout import Layout
from chunkwright.geometry.types import Shape, Values

_ROWS_NBYTES = 16 * 2**20


class LazyArray(ABC):
    """Indexing is NumPy's, and reads only what it needs."""

    _label: str

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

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
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        for span in spans(0, len(self), self.nbytes // max(len(self), 1)):
            yield from map(unmasked, self[span])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        if copy is False:
            raise DataError(f"{self._label} is stored in a file, so reading it makes a copy")
        values = self[...]
        if np.ma.is_masked(values):  # Dropping the mask would pass blanks off as values.
            values = np.array(values.tolist(), object)
        return np.asarray(values, dtype)

    def __repr__(self) -> str:
        return f"<{self._label}: {self.shape} {self.dtype}>"

    def _select(
        self, key: Any, dtype: np.dtype[Any], chunks: Shape, read: Callable[[Box, Values], None]
    ) -> Any:
        """Index the values that `read` gives a box at a time."""
        layout = Layout(self.shape, dtype, chunks, np.zeros((), dtype))
        return open_access(_Boxes(self._label, layout, read)).read(key)


class _Boxes(RegionStore):
    whole_boxes = True

    def __init__(self, label: str, layout: Layout, read: Callable[[Box, Values], None]) -> None:
        self.label, self.layout, self._read = label, layout, read

    def read(self, box: Box, out: Values) -> None:
        self._read(box, out)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written")


def spans(start: int, stop: int, row_nbytes: int) -> Iterator[slice]:
    """Runs of rows that are few enough to hold in memory."""
    for span in even_slices(stop - start, max(_ROWS_NBYTES // max(row_nbytes, 1), 1)):
        yield slice(start + span.start, start + span.stop)


def unmasked(row: Any) -> Any:
    """One frame of a masked array as it was appended: None, or a plain value."""
    if not isinstance(row, np.ma.MaskedArray):
        return row
    return None if np.ma.is_masked(row) else row.data
