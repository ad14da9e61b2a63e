"""What an array in an open file is, and how it is read. All ways to write one build on this."""

from typing import Any

import numpy as np

from chunkwright.arrays.fields import names_fields, split_fields
from chunkwright.arrays.indexable import Indexable
from chunkwright.arrays.node import Node
from chunkwright.model.spec import ArraySpec
from chunkwright.model.types import Shape


class StoredArray(Indexable, Node):
    """The properties of an `Array`, and its reads."""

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

    def __getitem__(self, key: Any) -> Any:
        if names_fields(key):
            names, rest = split_fields(key, self.dtype, self._label)
            return self[rest][names]
        session = self._session
        return session.reading(self._read, computed(key) if session.writable else key)

    def _read(self, key: Any) -> Any:
        session = self._session
        access = session.access(self._name)
        values = access.layout.shown(access.read(key))
        if session.tree.native_order and not values.dtype.isnative:
            return values.byteswap(inplace=values.ndim > 0).view(values.dtype.newbyteorder())
        return values

    @property
    def _spec(self) -> ArraySpec:
        return self._session.reading(self._session.spec, self._name)


def computed(key: Any) -> Any:
    """Compute any Dask index now, before the lock is taken: its threads may read this file."""
    if type(key) is tuple:
        return tuple(map(computed, key))
    return np.asarray(key) if hasattr(key, "compute") else key
