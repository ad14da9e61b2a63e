"""Arrays as users get them: read, assigned to, resized and taken by block."""

from collections.abc import Iterator, Sequence
from typing import Any

from chunkwright.arrays.arguments import axis_of, lengths
from chunkwright.arrays.blocks import Blocks, iter_blocks
from chunkwright.arrays.stored import StoredArray, computed
from chunkwright.errors import MissingObjectError, OptionError, WrongTypeError
from chunkwright.model.types import Values


class Array(StoredArray):
    """An array in an open file.

    Indexing gives what NumPy would, as stored: nothing is scaled, masked or decoded as time.
    Assignment takes scalars, NumPy arrays, `chunkwright.sources`, and anything else with a shape,
    a dtype and slicing, which is copied a block at a time.
    """

    @property
    def blocks(self) -> Blocks:
        """The chunks, by their places in the grid: `a.blocks[0, 1]` reads or writes one."""
        return Blocks(self)

    def __setitem__(self, key: Any, values: Any) -> None:
        from chunkwright.arrays.assignment import assign

        if isinstance(key, str | list) and self._names_fields(key):
            from chunkwright.arrays.values import with_fields

            with self._session.pending.steps():
                assign(self, ..., with_fields(self[...], key, values, self._label))
        else:
            assign(self, computed(key), values)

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
        from chunkwright.arrays.bulk import merge

        if not isinstance(delta, Array):
            raise WrongTypeError(f"merge takes an array from chunkwright.open, not {delta!r:.60}")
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
