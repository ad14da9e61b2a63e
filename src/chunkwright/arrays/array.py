"""Arrays as users get them: read, assigned to, resized and taken by block."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from chunkwright.arrays.arguments import axis_of, lengths
from chunkwright.arrays.fields import names_fields
from chunkwright.arrays.stored import StoredArray, computed
from chunkwright.engine.workers import read_ahead
from chunkwright.errors import MissingObjectError, OptionError, SelectionError, WrongTypeError
from chunkwright.formats.editing import require_editor
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.selection import select
from chunkwright.model.types import Shape, Values

_AHEAD_NBYTES = 16 * 2**20
_SLAB_NBYTES = 4 * 2**20
_SCALES = "dimension scales", "Name the axes with dims=, and name an array after its dimension."


class Array(StoredArray):
    """An array in an open file.

    Indexing gives what NumPy would, as stored: nothing is scaled, masked or decoded as time.
    Assignment takes scalars, NumPy arrays, `chunkwright.sources`, and anything else with a shape,
    a dtype and slicing, which is copied a block at a time.
    """

    @property
    def blocks(self) -> "Blocks":
        """The chunks, by their places in the grid: `a.blocks[0, 1]` reads or writes one."""
        return Blocks(self)

    def __setitem__(self, key: Any, values: Any) -> None:
        from chunkwright.arrays.assignment import assign, assign_fields

        if names_fields(key):
            assign_fields(self, computed(key), values)
        else:
            assign(self, computed(key), values)

    def __repr__(self) -> str:
        if self._session.closed:
            return f"<chunkwright.Array {self._label} (closed)>"
        try:
            spec = self._spec
        except MissingObjectError:
            return f"<chunkwright.Array {self._label} (gone)>"
        return f"<chunkwright.Array {self._label}: {spec.shape} {spec.dtype}, chunks {spec.chunks}>"

    def iter_blocks(self) -> Iterator[tuple[tuple[slice, ...], Values]]:
        """Each chunk's region and values, in row-major order. Later chunks are decoded ahead."""
        grid, session = _grid(self), self._session
        cells = min(_AHEAD_NBYTES, session.memory // 8) // max(self.dtype.itemsize, 1)
        coarse = Grid(grid.shape, slab(grid.shape, cells, grid.chunks))

        def read(box: Box) -> Any:
            return self[(*box.slices, ...)]

        # A writer may change later blocks as it goes, and must then read its own writes.
        slabs = iter(()) if session.writable else read_ahead(read, coarse.pieces())
        for box in coarse.pieces():
            values, seen = (read(box) if session.writable else next(slabs)), session.changes
            for piece in grid.pieces(box):
                if session.changes == seen:
                    yield piece.slices, piece.of(values, box.start).copy()
                else:
                    yield piece.slices, read(piece)

    def merge(self, delta: "Array") -> None:
        """Take over just the chunks that `delta`, an array of the same shape and chunks, stores."""
        from chunkwright.arrays.assignment import merge

        if not isinstance(delta, Array):
            raise WrongTypeError(f"merge takes an array from chunkwright.open, not {delta!r:.60}")
        merge(self, delta)

    def resize(self, shape: int | Sequence[int], axis: int | str | None = None) -> None:
        """Change the shape, or with `axis` one length. Values stay put; new cells read as fill."""
        with self._session.writing() as tree:
            self._session.check_unclaimed(self._name)
            new = list(lengths(shape, "shape", self._label))
            if axis is not None and len(new) == 1:
                at = axis_of(axis, self.dims, self._label)
                new = [*self.shape[:at], *new, *self.shape[at + 1 :]]
            if len(new) != self.ndim:
                raise OptionError(
                    f"cannot resize {self._label} from {self.shape} to {shape}. Give a length "
                    "for every axis, or one length and its axis."
                )
            if tuple(new) != self.shape:
                self._session.arrays.resize(tree, self._name, tuple(new))

    def append(self, values: Any, axis: int | str = 0) -> None:
        """Grow along `axis`, and write `values` there. They may lack that axis, to add one step."""
        from chunkwright.arrays.assignment import append

        append(self, values, axis_of(axis, self.dims, self._label))

    def read_chunk(self, place: int | Sequence[int]) -> tuple[bytes, int] | None:
        """The stored bytes and the filter mask of `blocks[place]`. None if it was never written."""
        from chunkwright.arrays.stored_chunks import read_chunk

        return self._session.reading(read_chunk, self, place)

    def write_chunk(
        self, place: int | Sequence[int], payload: Any, filter_mask: int = 0, *, verify: bool = True
    ) -> None:
        """Store as `blocks[place]` a whole chunk that is already encoded as this array's are.

        Args:
            filter_mask: In HDF5, bit i says that filter i was skipped for this chunk.
            verify: Refuse bytes that do not decode to a chunk. Those of a filter that only
                libhdf5 can run are not checked.
        """
        from chunkwright.arrays.stored_chunks import write_chunk

        write_chunk(self, place, payload, filter_mask, verify=verify)

    @property
    def scales(self) -> tuple[tuple["Array", ...], ...]:
        """For each axis of an HDF5 array, the dimension scales that are attached to it."""
        session = self._session
        paths = session.reading(lambda: require_editor(session.tree, *_SCALES).scales(self._name))
        return tuple(tuple(Array(session, path) for path in axis) for axis in paths)

    def make_scale(self, name: str | None = None) -> None:
        """Make this HDF5 array a dimension scale. By default the scale has the array's name."""
        with self._session.writing() as tree:
            self._session.forget()
            name = self._name.rpartition("/")[2] if name is None else name
            require_editor(tree, *_SCALES).make_scale(self._name, name)

    def attach_scale(self, axis: int | str, scale: "Array | str") -> None:
        """Attach an array of this file, or the one at a path, to `axis`. It is made a scale."""
        with self._session.writing() as tree:
            require_editor(tree, *_SCALES).attach_scale(*self._attachment(axis, scale))

    def detach_scale(self, axis: int | str, scale: "Array | str") -> None:
        with self._session.writing() as tree:
            require_editor(tree, *_SCALES).detach_scale(*self._attachment(axis, scale))

    def _attachment(self, axis: int | str, scale: "Array | str") -> tuple[str, int, str]:
        path = self._path_of(scale, self._name.rpartition("/")[0])
        self._session.spec(path)  # It raises unless an array is there.
        number = axis_of(axis, self.dims, self._label)
        self._session.forget()  # Scales name axes.
        return self._name, number, path


class Blocks:
    """An array's chunks, indexed by integers or slices. Those at an edge are cut to the array."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> Shape:
        """How many blocks lie along each axis."""
        return _grid(self._array).counts

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[Values]:
        return (values for _, values in self._array.iter_blocks())

    def __getitem__(self, key: Any) -> Any:
        return self._array[(*self._region(key), ...)]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._array[self._region(key)] = values

    def _region(self, key: Any) -> tuple[slice, ...]:
        grid, label = _grid(self._array), f"the blocks of {self._array._label}"
        selection = select(key, grid.counts, label)
        backwards = any(span.step < 0 for span in selection.ranges.values())
        if (box := selection.box) is None or backwards:
            raise SelectionError(f"index {label} with integers, or slices without a step")
        return Box(grid.box(box.start).start, grid.box(box.stop).start).slices


def _grid(array: Array) -> Grid:
    """The grid of blocks. An array without chunks is cut into slabs, to fit in memory too."""
    spec = array._spec
    cells = _SLAB_NBYTES // max(spec.dtype.itemsize, 1)
    return Grid(spec.shape, spec.chunks or slab(spec.whole, cells))
