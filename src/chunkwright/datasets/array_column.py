"""A column that is one array: torchwrench's layout, and that of any other file."""

from typing import Any

import numpy as np

from chunkwright.datasets.block import objects
from chunkwright.datasets.columns import Batch, Column, check_shapes
from chunkwright.datasets.strings import text_array
from chunkwright.engine.rows import Rows
from chunkwright.geometry.types import Values


class ArrayColumn(Column):
    def __init__(
        self,
        array: Rows,
        label: str,
        *,
        shapes: Rows | None,
        source_dtype: np.dtype[Any] | None,
        encoding: str,
        paired: bool,
    ) -> None:
        """`paired` says that a last axis of two holds real and imaginary parts."""
        self._array, self._label, self._encoding, self._paired = array, label, encoding, paired
        stored = array.layout.shown_dtype
        self.dtype, self.largest = stored.base, (*array.tail, *stored.shape)
        if paired:
            self.dtype, self.largest = np.result_type(stored, np.complex64), self.largest[:-1]
        self._untyped = self.dtype == np.dtype("V1") and 0 in self.largest
        self.source_dtype = None if self._untyped else source_dtype
        notes = dict(self.dtype.metadata or {})
        self._is_text = self.dtype.kind in "SO" and (
            (source_dtype is not None and source_dtype.kind == "U")
            or notes.get("vlen") is str
            or notes.get("h5py_encoding") == "utf-8"
        )
        self._holds_arrays = self.dtype == object and notes.get("vlen") not in (str, bytes, None)
        fits = shapes is not None and shapes.layout.dtype.kind in "iu" and bool(self.largest)
        ranks = ((len(self.largest),), (len(self.largest) + paired,))
        self._shapes = shapes if fits and shapes is not None and shapes.tail in ranks else None

    def read(self, rows: Values) -> Batch:
        values = self.padded(rows, raw=False)
        if self._shapes is None:
            variable = self.dtype == object and not self.largest
            return values.tolist() if variable else values
        shapes = self._shapes.take(rows)[:, : len(self.largest)]
        check_shapes(shapes, self.largest, self._label)
        if len(self.largest) == 1:
            return [values[at, :length] for at, length in enumerate(shapes[:, 0].tolist())]
        return [
            cell[tuple(map(slice, shape))]
            for cell, shape in zip(values, shapes.tolist(), strict=True)
        ]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        values: Values = self._array.layout.shown(self._array.take(rows))
        if self._paired:
            pairs = np.ascontiguousarray(values, np.finfo(self.dtype).dtype)
            values = pairs.view(self.dtype)[..., 0]
        if self._holds_arrays:
            # The cache holds these same objects.
            values = objects([cell.copy() for cell in values.flat]).reshape(values.shape)
        if raw:
            return values
        if self._untyped:
            return np.empty(values.shape)
        if self._is_text:
            return text_array(values, self._encoding, "surrogateescape")
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
