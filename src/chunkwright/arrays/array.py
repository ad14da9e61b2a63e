"""Arrays: NumPy indexing on stored values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from chunkwright.arrays.blocks import Blocks, iter_blocks, merge
from chunkwright.arrays.creation import axis_of, lengths
from chunkwright.arrays.indexable import Indexable
from chunkwright.arrays.node import Node
from chunkwright.errors import MissingObjectError, OptionError, WrongTypeError
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Shape, Values


class Array(Indexable, Node):
    """Indexing gives what NumPy would, as stored: nothing is scaled, masked or decoded as time.

    Assignment takes scalars, NumPy arrays, `chunkwright.sources`, and anything else with a shape,
    a dtype and slicing, which is copied a block at a time.
    """

    _label = Node._label

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def chunks(self) -> Shape | None:
        """None if the values are not stored in chunks."""
        return self._spec.chunks

    @property
    def shards(self) -> Shape | None:
        return self._spec.shards

    @property
    def dims(self) -> tuple[str | None, ...]:
        """A name for each axis, or None where it has none."""
        return self._spec.dims

    @property
    def maxshape(self) -> tuple[int | None, ...]:
        return self._spec.maxshape

    @property
    def fill_value(self) -> Any:
        """What unwritten cells read as. CF's `_FillValue` is an attribute like any other."""
        return self._spec.fill_value

    @property
    def compression(self) -> str | None:
        """Text such as "gzip:4", as `create_array` takes it."""
        compression = self._spec.compression
        return None if compression is None else str(compression)

    @property
    def blocks(self) -> Blocks:
        """The chunks, by their places in the grid: `a.blocks[0, 1]` reads or writes one."""
        return Blocks(self)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str | list) and self._names_fields(key):
            return self[...][key]
        session = self._session
        return session.reading(self._read, _computed(key) if session.writable else key)

    def _read(self, key: Any) -> Any:
        session = self._session
        access = session.access(self._name)
        values = access.layout.shown(access.read(key))
        if session.tree.native_order and not values.dtype.isnative:
            return values.byteswap(inplace=values.ndim > 0).view(values.dtype.newbyteorder())
        return values

    def __setitem__(self, key: Any, values: Any) -> None:
        from chunkwright.arrays.assignment import assign

        if isinstance(key, str | list) and self._names_fields(key):
            from chunkwright.arrays.values import with_fields

            with self._session.pending.steps():
                assign(self, ..., with_fields(self[...], key, values, self._label))
        else:
            assign(self, _computed(key), values)

    def __bool__(self) -> bool:
        return not self._session.closed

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
        return iter_blocks(self)

    def merge(self, delta: "Array") -> None:
        """Take over just the chunks that `delta`, an array of the same shape and chunks, stores."""
        from chunkwright.arrays.meaning import warn_of_other_meaning

        if not isinstance(delta, Array):
            raise WrongTypeError(f"merge takes an array from chunkwright.open, not {delta!r:.60}")
        warn_of_other_meaning(self, delta)
        merge(self, delta)

    def resize(self, shape: int | Sequence[int], axis: int | str | None = None) -> None:
        """Change the shape, or with `axis` one length. Values stay put; new cells read as fill."""
        with self._session.writing() as tree:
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
                self._session.resize(tree, self._name, tuple(new))

    def append(self, values: Any, axis: int | str = 0) -> None:
        """Grow along `axis`, and write `values` there. They may lack that axis, to add one step."""
        from chunkwright.arrays.assignment import append

        append(self, values, axis_of(axis, self.dims, self._label))

    def _names_fields(self, key: str | list[Any]) -> bool:
        names = [key] if isinstance(key, str) else key
        return bool(names) and all(
            isinstance(name, str) and name in (self.dtype.names or ()) for name in names
        )

    @property
    def _spec(self) -> ArraySpec:
        return self._session.reading(self._session.spec, self._name)


def _computed(key: Any) -> Any:
    """A Dask index may read this file on other threads, so it cannot wait for the lock."""
    if type(key) is tuple:
        return tuple(map(_computed, key))
    return np.asarray(key) if hasattr(key, "compute") else key
