"""NumPy indexing on top of reads and writes of boxes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from chunkwright.engine.workers import Workers
from chunkwright.errors import ReadOnlyError
from chunkwright.formats.backing import Backing, ChunkStore
from chunkwright.geometry.grid import Box
from chunkwright.geometry.parts import Part, axis_order, parts
from chunkwright.geometry.selection import select
from chunkwright.geometry.types import Cell, Coord, Coords, Values
from chunkwright.planning.footprint import threads_for


class Access(ABC):
    """The values of one array. Any threads may read at once; a write needs it to itself."""

    def __init__(self, backing: Backing, workers: Workers) -> None:
        self.backing = backing
        self.label = backing.label
        self.layout = backing.layout
        self.grid = backing.layout.grid
        self.cores = workers.threads
        self._remote = isinstance(backing, ChunkStore) and backing.remote

    @property
    def workers(self) -> Workers:
        return Workers(threads_for(self.cores, self.layout.chunk_nbytes, remote=self._remote))

    @contextmanager
    def using(self, cores: int) -> Iterator[None]:
        """Work on fewer cores for a while, to need fewer buffers."""
        before, self.cores = self.cores, min(cores, self.cores)
        try:
            yield
        finally:
            self.cores = before

    def read(self, key: Any) -> Any:
        selection = select(key, self.layout.shape, self.label)
        result, gathered = selection.allocate(self.layout.dtype)
        if not result.size:
            return result
        if (box := selection.box) is not None:
            self._read_box(box, gathered)
            return result[()] if selection.scalar else result
        order = axis_order(selection)

        def take(part: Part, chunk: Values) -> None:
            gathered[part.outer] = chunk.transpose(order)[part.inner]

        self._visit(parts(selection, self.grid), take)
        return result

    def write(self, key: Any, values: Values) -> None:
        """`values` have the layout's dtype, and a shape that broadcasts to the selection."""
        selection = select(key, self.layout.shape, self.label)
        gathered = selection.gather(values, self.label)
        if not gathered.size:
            return
        if (box := selection.box) is not None:
            self.write_box(box.start, gathered)
            return
        order = axis_order(selection)
        for part in parts(selection, self.grid):

            def change(chunk: Values, part: Part = part) -> None:
                chunk.transpose(order)[part.inner] = gathered[part.outer]

            self._update(part.coord, change)

    def read_box(self, box: Box, out: Values | None = None) -> Values:
        """`box` lies inside the array. `out` has its shape, the layout's dtype and any strides."""
        out = np.empty(box.shape, self.layout.dtype) if out is None else out
        if out.nbytes:
            self._read_box(box, out)
        return out

    def write_box(self, start: Cell, values: Values, only: Coords | None = None) -> None:
        """`values` have the layout's dtype and any strides, and fit inside the array.

        `only` limits the write to some of the chunks that they touch.
        """
        raise ReadOnlyError(f"{self.label} cannot be written")

    def stored(self) -> Coords | None:
        """The chunks that hold values, or None if all do."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Hand the backing whatever writes are still held in memory."""

    @abstractmethod
    def _read_box(self, box: Box, out: Values) -> None: ...

    def _visit(self, wanted: Iterable[Part], take: Callable[[Part, Values], None]) -> None:
        """Call `take` with each part and the values of its chunk, from any thread."""
        for part in wanted:
            take(part, self.read_box(self.grid.box(part.coord)))

    def _update(self, coord: Coord, change: Callable[[Values], None]) -> None:
        box = self.grid.box(coord)
        chunk = self.read_box(box)
        change(chunk)
        self.write_box(box.start, chunk)
