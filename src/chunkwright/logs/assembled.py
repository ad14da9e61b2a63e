"""NumPy's indexing for values that are put together from stored ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from chunkwright.engine.routes import open_access
from chunkwright.errors import ReadOnlyError
from chunkwright.model.backing import Layout, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.types import Shape, Values


class Assembled(RegionBacking):
    """A read-only array whose values `read` gives a box at a time."""

    whole_boxes = True

    def __init__(
        self,
        label: str,
        shape: Shape,
        dtype: np.dtype[Any],
        chunks: Shape,
        read: Callable[[Box, Values], None],
    ) -> None:
        self.label, self._read = label, read
        self.layout = Layout(shape, dtype, chunks, np.zeros((), dtype))

    def __getitem__(self, key: Any) -> Any:
        return open_access(self).read(key)

    def read(self, box: Box, out: Values) -> None:
        self._read(box, out)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written")
