"""What a column offers to a reader, and the columns of our own layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from chunkwright.datasets.block import padded, split
from chunkwright.datasets.layout import ColumnSpec
from chunkwright.datasets.outlines import rebuilt
from chunkwright.datasets.strings import bytes_array, text_array
from chunkwright.engine.rows import Rows
from chunkwright.errors import CorruptError
from chunkwright.geometry.types import Shape, Values

Batch: TypeAlias = Values | list[Any]
"""Rows of a column: stacked if its cells are all arrays of one shape, or else a list."""


class Column(ABC):
    largest: Shape
    """The longest that a cell is along each axis."""
    dtype: np.dtype[Any]
    """Of the raw values."""
    source_dtype: np.dtype[Any] | None = None
    torch_dtype: str | None = None

    @abstractmethod
    def read(self, rows: Values) -> Batch: ...

    @abstractmethod
    def padded(self, rows: Values, *, raw: bool) -> Values:
        """Every cell in the shape `largest`. Raw text is not decoded."""


class FlatColumn(Column):
    def __init__(self, spec: ColumnSpec, arrays: Mapping[str, Rows], label: str) -> None:
        self.largest, self.dtype, self.torch_dtype = spec.largest, spec.dtype, spec.torch_dtype
        self._spec, self._arrays, self._label = spec, arrays, label
        self._tail_size = math.prod(spec.tail)
        self._ends = {
            "offsets": spec.size // max(self._tail_size, 1),
            "byte_offsets": spec.text_nbytes,
            "outline_offsets": spec.outline_size,
        }

    def read(self, rows: Values) -> Batch:
        if not self._spec.outline_size:
            return self._regular(rows)
        starts, stops = self._spans("outline_offsets", rows)
        outlines = split(self._arrays["outlines"].runs(starts, stops).tolist(), stops - starts)
        cells = zip(outlines, self._regular(rows), strict=True)
        try:
            return [rebuilt(outline, cell) if outline else cell for outline, cell in cells]
        except ValueError:
            raise damaged(self._label, "an outline does not fit its cell") from None

    def _regular(self, rows: Values) -> Batch:
        if not self._spec.varying:
            return self.padded(rows, raw=False)
        starts, stops = self._spans("offsets", rows)
        counts = stops - starts
        if self._spec.kind == "number":
            values, places = self._arrays["values"].gather(starts, stops)
            values = values.astype(self.dtype, copy=False)
        else:
            values, places = self._strings(_ranges(starts, counts), raw=False), None
        cells = split(values, counts, places)
        if values.ndim == len(self.largest) and not self._spec.stores_shapes:
            return cells
        shapes = self._shapes(rows, counts).tolist()
        return [cell.reshape(shape) for cell, shape in zip(cells, shapes, strict=True)]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        spec = self._spec
        if not spec.varying:
            if spec.kind == "number":
                return self._arrays["values"].take(rows).astype(self.dtype, copy=False)
            size = math.prod(self.largest)
            places = rows if size == 1 else _ranges(rows * size, np.full(len(rows), size))
            return self._strings(places, raw=raw).reshape(len(rows), *self.largest)
        starts, stops = self._spans("offsets", rows)
        if spec.kind == "number":
            values = self._arrays["values"].runs(starts, stops).astype(self.dtype, copy=False)
        else:
            values = self._strings(_ranges(starts, stops - starts), raw=raw)
        blank = {"number": 0, "bytes": b"", "text": b"" if raw else ""}[spec.kind]
        return padded(values.ravel(), self._shapes(rows, stops - starts), self.largest, blank)

    def shapes(self, rows: Values) -> Values:
        starts, stops = self._spans("offsets", rows)
        return self._shapes(rows, stops - starts)

    def _strings(self, places: Values, *, raw: bool) -> Values:
        starts, stops = self._spans("byte_offsets", places)
        content, firsts = self._arrays["bytes"].gather(starts, stops)
        encoded = bytes_array(content, firsts, stops - starts)
        if raw or self._spec.kind == "bytes":
            return encoded
        try:
            return text_array(encoded, "utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise damaged(self._label, "its text is not UTF-8") from None

    def _spans(self, role: str, places: Values) -> tuple[Values, Values]:
        offsets = self._arrays[role]
        starts, stops = offsets.take(places), offsets.take(places + 1)
        if ((starts < 0) | (starts > stops) | (stops > self._ends[role])).any():
            raise damaged(self._label, f"its {role} point outside its values")
        return starts, stops

    def _shapes(self, rows: Values, counts: Values) -> Values:
        sizes = counts * self._tail_size
        if self._spec.stores_shapes:
            shapes = self._arrays["shapes"].take(rows)
        else:
            shapes = np.tile(self.largest, (len(rows), 1))
            shapes[:, 0] = sizes // math.prod(self.largest[1:])
        check_shapes(shapes, self.largest, self._label)
        if (shapes.prod(axis=1) != sizes).any():
            raise damaged(self._label, "its shapes and offsets disagree")
        return shapes


class ShapeColumn(Column):
    """The column that the padded layout would add beside a ragged one."""

    def __init__(self, column: FlatColumn) -> None:
        self._column = column
        self.largest = (len(column.largest),)
        self.dtype = np.dtype(np.int32 if max(column.largest) < 2**31 else np.int64)

    def read(self, rows: Values) -> Values:
        return self._column.shapes(rows).astype(self.dtype)

    def padded(self, rows: Values, *, raw: bool) -> Values:
        return self.read(rows)


def check_shapes(shapes: Values, largest: Shape, label: str) -> None:
    if ((shapes < 0) | (shapes > largest)).any():
        raise damaged(label, f"the shape of a cell does not fit within {largest}")


def damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(f"{label} is damaged: {cause}. Restore the file, or pack it again.")


def _ranges(starts: Values, counts: Values) -> Values:
    """Each `range(start, start + count)`, one after another."""
    places: Values = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return places + np.arange(len(places))
