"""What a column offers to a reader, and the columns of our own layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from chunkwright.datasets.block import objects, padded, split
from chunkwright.datasets.layout import ColumnSpec
from chunkwright.engine.rows import Rows
from chunkwright.errors import CorruptError
from chunkwright.geometry.types import Shape, Values

Batch: TypeAlias = Values | list[Any]
"""Rows of a column: stacked if its cells all have one shape, or else a list."""

_FIXED_WIDTH = 4096
_FIXED_CHARACTERS = 2**20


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

    def read(self, rows: Values) -> Batch:
        values, counts = self._values(rows, raw=False)
        if counts is None:
            return values
        cells = split(values, counts)
        if values.ndim == len(self.largest):
            return cells
        shapes = self._shapes(rows, counts).tolist()
        return [cell.reshape(shape) for cell, shape in zip(cells, shapes, strict=True)]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        values, counts = self._values(rows, raw=raw)
        if counts is None:
            return values
        blank = {"number": 0, "bytes": b"", "text": b"" if raw else ""}[self._spec.kind]
        return padded(values.ravel(), self._shapes(rows, counts), self.largest, blank)

    def shapes(self, rows: Values) -> Values:
        starts, stops = self._spans("offsets", rows)
        return self._shapes(rows, stops - starts)

    def _values(self, rows: Values, *, raw: bool) -> tuple[Values, Values | None]:
        """Stacked cells; or ragged ones end to end, and how much of the first axis each takes."""
        spec = self._spec
        if not spec.varying:
            if spec.kind == "number":
                return self._arrays["values"].take(rows).astype(spec.dtype, copy=False), None
            size = math.prod(spec.largest)
            places = rows if size == 1 else _ranges(rows * size, np.full(len(rows), size))
            return self._strings(places, raw).reshape(len(rows), *spec.largest), None
        starts, stops = self._spans("offsets", rows)
        if spec.kind == "number":
            values = self._arrays["values"].runs(starts, stops).astype(spec.dtype, copy=False)
        else:
            values = self._strings(_ranges(starts, stops - starts), raw)
        return values, stops - starts

    def _strings(self, places: Values, raw: bool) -> Values:
        starts, stops = self._spans("byte_offsets", places)
        joined, lengths = self._arrays["bytes"].runs(starts, stops).tobytes(), stops - starts
        if raw or self._spec.kind == "bytes":
            return string_array(split(joined, lengths), "S")
        if joined.isascii():
            return string_array(split(joined.decode(), lengths), "U")
        try:
            texts = [each.decode("utf-8", "surrogatepass") for each in split(joined, lengths)]
        except UnicodeDecodeError:
            raise damaged(self._label, "its text is not UTF-8") from None
        return string_array(texts, "U")

    def _spans(self, role: str, places: Values) -> tuple[Values, Values]:
        offsets = self._arrays[role]
        starts, stops = offsets.take(places), offsets.take(places + 1)
        if role == "byte_offsets":
            end = self._spec.text_nbytes
        else:
            end = self._spec.size // max(math.prod(self._spec.tail), 1)
        if ((starts < 0) | (starts > stops) | (stops > end)).any():
            raise damaged(self._label, f"its {role} point outside its values")
        return starts, stops

    def _shapes(self, rows: Values, counts: Values) -> Values:
        sizes = counts * math.prod(self._spec.tail)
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


def string_array(strings: Sequence[Any], kind: str) -> Values:
    """Of fixed width, unless that would drop a trailing NUL or mostly hold padding."""
    lengths = list(map(len, strings))
    longest, total = max(lengths, default=0), sum(lengths)
    if longest <= _FIXED_WIDTH and longest * len(strings) <= max(4 * total, _FIXED_CHARACTERS):
        fixed = np.array(strings, f"{kind}{max(longest, 1)}")
        if np.strings.str_len(fixed).sum() == total:
            return fixed
    return objects(strings)


def check_shapes(shapes: Values, largest: Shape, label: str) -> None:
    if ((shapes < 0) | (shapes > largest)).any():
        raise damaged(label, f"the shape of a cell does not fit within {largest}")


def damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(f"{label} is damaged: {cause}. Restore the file, or pack it again.")


def _ranges(starts: Values, counts: Values) -> Values:
    """Each `range(start, start + count)`, one after another."""
    places: Values = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return places + np.arange(len(places))
