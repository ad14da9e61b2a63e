"""One column of a file, read by row: in the flat layout, as a plain array, or in a log.

Strings come in arrays of a fixed width, unless that would drop a trailing NUL or mostly hold
padding. Then they are Python's own objects.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.datasets.block import RowBlock, field_mask, objects, padded, split
from chunkwright.datasets.fields import rebuilt
from chunkwright.engine.rows import Rows, windows
from chunkwright.errors import CorruptError
from chunkwright.formats.pack_layout import ColumnSpec, FieldKind
from chunkwright.model.offsets import lie_within
from chunkwright.model.types import Shape, Values

_FEW_ROWS = 1024
"""For so few, a call costs more than a stretch of rows gains from being seen as one."""

_MOST_WIDTH = 4096
_FREE_CHARACTERS = 2**20
"""Padding up to this much in all is not worth avoiding."""

Batch: TypeAlias = Values | list[Any]
"""Rows of a column: stacked if its fields are all arrays of one shape, or else a list."""


def bytes_array(content: Values, starts: Values, lengths: Values) -> Values:
    """The strings that lie in `content`, an array of uint8."""
    width, total = int(lengths.max(initial=1)), int(lengths.sum())
    if _suits_fixed_width(len(lengths), width, total):
        table = windows(content.tobytes() + bytes(width), starts, width)
        table *= field_mask(lengths[:, None], (width,))
        fixed = table.view(f"S{width}")[:, 0]
        if np.strings.str_len(fixed).sum() == total:
            return fixed
    return objects(split(content.tobytes(), lengths, starts))


def text_array(encoded: Values, encoding: str, errors: str) -> Values:
    """Decode strings of a fixed width, or objects of which some may be text already."""
    if encoded.dtype.kind == "S" and encoding == "utf-8":
        codes = np.frombuffer(encoded.tobytes(), np.uint8)
        if codes.max(initial=0) < 128:
            return codes.astype(np.uint32).view(f"U{encoded.itemsize}").reshape(encoded.shape)
    texts = [
        each if isinstance(each, str) else each.decode(encoding, errors)
        for each in encoded.ravel().tolist()
    ]
    lengths = list(map(len, texts))
    width, total = max(lengths, default=0) or 1, sum(lengths)
    if _suits_fixed_width(len(texts), width, total):
        fixed = np.array(texts, f"U{width}")
        if np.strings.str_len(fixed).sum() == total:
            return fixed.reshape(encoded.shape)
    return objects(texts).reshape(encoded.shape)


def _suits_fixed_width(count: int, width: int, total: int) -> bool:
    return width <= _MOST_WIDTH and count * width <= max(4 * total, _FREE_CHARACTERS)


class Form(NamedTuple):
    """What all the fields of a column are like."""

    kind: FieldKind | None
    """None if it holds only None and `[]`, which fit any kind."""
    dtype: np.dtype[Any]
    """Of the raw values."""
    largest: Shape
    """The longest that a field is along each axis."""
    ragged: bool = False
    listed: bool = False
    """Its batches are lists."""
    source_dtype: np.dtype[Any] | None = None
    torch_dtype: str | None = None

    def blank(self, *, raw: bool) -> Any:
        """What padding is made of."""
        return "" if self.kind == "text" and not raw else b"" if self.holds_strings else 0

    @property
    def holds_strings(self) -> bool:
        return self.kind in ("text", "bytes")


class DatasetColumn(ABC):
    """One column of an open file."""

    form: Form
    in_runs = False
    """Each field is one run of numbers, or one string, so that `runs` can read it."""

    def runs(self, rows: Values) -> tuple[Values, Values]:
        """The fields end to end, with strings as uint8, and the length of each."""
        raise NotImplementedError

    def lengths(self, rows: Values) -> Values:
        """Each field's length along its first axis, or that of its one string."""
        if self.form.holds_strings and not self.form.largest:
            return np.array([len(each or "") for each in self.read(rows)], np.int64)
        return np.full(len(rows), (*self.form.largest, 1)[0], np.int64)

    def read(self, rows: Values) -> Batch:
        """The fields of some rows, each in its own shape."""
        return self.padded(rows, raw=False)

    @abstractmethod
    def padded(self, rows: Values, *, raw: bool) -> Values:
        """Every field in the shape `largest`. Raw text is not decoded."""


class FlatColumn(DatasetColumn):
    """A column of the flat layout, whose fields lie end to end."""

    def __init__(self, spec: ColumnSpec, arrays: Mapping[str, Rows], label: str) -> None:
        self.largest, ragged = spec.largest, bool(spec.varying)
        self.dtype = spec.dtype if spec.time_dtype is None else spec.time_dtype
        self.form = Form(
            None if spec.untyped else spec.kind,
            self.dtype,
            spec.largest,
            ragged,
            listed=ragged or bool(spec.outline_size),
            torch_dtype=spec.torch_dtype,
        )
        one_run = ragged and not spec.stores_shapes if spec.kind == "number" else not spec.largest
        self.in_runs = one_run and not spec.outline_size
        self._spec, self._arrays, self._label = spec, arrays, label
        self._tail_size = math.prod(spec.tail)
        self._ends = spec.ends

    def read(self, rows: Values) -> Batch:
        if not self._spec.outline_size:
            return self._regular(rows)
        starts, stops = self._spans("outline_offsets", rows)
        outlines = split(self._arrays["outlines"].runs(starts, stops).tolist(), stops - starts)
        fields = zip(outlines, self._regular(rows), strict=True)
        try:
            return [rebuilt(outline, field) if outline else field for outline, field in fields]
        except ValueError:
            raise damaged(self._label, "an outline does not fit its field") from None

    def _regular(self, rows: Values) -> Batch:
        if not self._spec.varying:
            return self.padded(rows, raw=False)
        starts, stops = self._spans("offsets", rows)
        counts = stops - starts
        if self._spec.kind == "number":
            values, places = self._arrays["values"].gather(starts, stops)
            values = values.astype(self.dtype, copy=False)
        else:
            values, places = self._strings(ranges(starts, counts), raw=False), None
        fields = split(values, counts, places)
        if values.ndim == len(self.largest) and not self._spec.stores_shapes:
            return fields
        shapes = self._shapes(rows, counts).tolist()
        return [field.reshape(shape) for field, shape in zip(fields, shapes, strict=True)]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        spec = self._spec
        if not spec.varying:
            if spec.kind == "number":
                return self._arrays["values"].take(rows).astype(self.dtype, copy=False)
            size = math.prod(self.largest)
            places = rows if size == 1 else ranges(rows * size, np.full(len(rows), size))
            return self._strings(places, raw=raw).reshape(len(rows), *self.largest)
        starts, stops = self._spans("offsets", rows)
        if spec.kind == "number":
            values = self._arrays["values"].runs(starts, stops).astype(self.dtype, copy=False)
        else:
            values = self._strings(ranges(starts, stops - starts), raw=raw)
        blank = self.form.blank(raw=raw)
        return padded(values.ravel(), self._shapes(rows, stops - starts), self.largest, blank)

    def runs(self, rows: Values) -> tuple[Values, Values]:
        numbers = self._spec.kind == "number"
        values = self._arrays["values" if numbers else "bytes"]
        role = "offsets" if numbers else "byte_offsets"
        if (found := values.cells(self._arrays[role], rows)) is not None:
            return found
        starts, stops = self._spans(role, rows)
        return values.runs(starts, stops), stops - starts

    def lengths(self, rows: Values) -> Values:
        if self._spec.kind == "number" or self.largest:
            return self.shapes(rows)[:, 0] if self.largest else super().lengths(rows)
        starts, stops = self._spans("byte_offsets", rows)
        return stops - starts

    def block(self, rows: Values) -> RowBlock:
        """Some rows as they were on their way into the pack."""
        shapes, outlines = self.shapes(rows), None
        places = self._spans("offsets", rows) if self._spec.varying else (rows, rows + 1)
        if self._spec.kind == "number":
            values = self._arrays["values"].runs(*places).ravel()
        else:
            firsts = places[0] * (1 if self._spec.varying else math.prod(self.largest))
            starts, stops = self._spans("byte_offsets", ranges(firsts, shapes.prod(axis=1)))
            content = self._arrays["bytes"].runs(starts, stops).tobytes()
            values = objects(split(content, stops - starts))
        if self._spec.outline_size:
            starts, stops = self._spans("outline_offsets", rows)
            codes = self._arrays["outlines"].runs(starts, stops)
            outlines = RowBlock((stops - starts)[:, None], codes)
        return RowBlock(shapes, values, outlines)

    def shapes(self, rows: Values) -> Values:
        if not self._spec.varying:
            return np.tile(np.array(self.largest, np.int64), (len(rows), 1))
        starts, stops = self._spans("offsets", rows)
        return self._shapes(rows, stops - starts)

    def _strings(self, places: Values, *, raw: bool) -> Values:
        starts, stops = self._spans("byte_offsets", places)
        content, firsts = self._arrays["bytes"].gather(starts, stops)
        encoded = bytes_array(content, firsts, stops - starts)
        return encoded if raw or self._spec.kind == "bytes" else decoded(encoded, self._label)

    def _spans(self, role: str, places: Values) -> tuple[Values, Values]:
        """Where some entries start and stop, by the array of offsets that has this role."""
        offsets, count = self._arrays[role], len(places)
        if count <= _FEW_ROWS:
            edges = offsets.take(np.concatenate((places, places + 1)))
            starts, stops = edges[:count], edges[count:]
        else:
            starts, stops = offsets.take(places), offsets.take(places + 1)
        if not lie_within(starts, stops, self._ends[role]):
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


class ShapeColumn(DatasetColumn):
    """The column that the padded layout would add beside a ragged one."""

    def __init__(self, column: FlatColumn, spec: ColumnSpec) -> None:
        self._column, self.form = column, Form("number", spec.shape_dtype, (len(spec.largest),))

    def padded(self, rows: Values, *, raw: bool) -> Values:
        return self._column.shapes(rows).astype(self.form.dtype)


def decoded(encoded: Values, label: str) -> Values:
    """The text of a flat pack."""
    try:
        return text_array(encoded, "utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise damaged(label, "its text is not UTF-8") from None


def check_shapes(shapes: Values, largest: Shape, label: str) -> None:
    if ((shapes < 0) | (shapes > largest)).any():
        raise damaged(label, f"the shape of a field does not fit within {largest}")


def damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(
        f"{label} is damaged: {cause}", cause=cause, remedy="Restore the file, or pack it again."
    )


def ranges(starts: Values, counts: Values) -> Values:
    """Each `range(start, start + count)`, one after another."""
    places: Values = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return places + np.arange(len(places))


class ArrayColumn(DatasetColumn):
    """A column that is one array with a row for each item, perhaps padded."""

    def __init__(
        self,
        array: Rows,
        label: str,
        *,
        shapes: Rows | None = None,
        source_dtype: np.dtype[Any] | None = None,
        encoding: str = "utf-8",
        paired: bool = False,
    ) -> None:
        """Wrap `array`. With `paired`, a last axis of two holds real and imaginary parts."""
        self._array, self.label, self._encoding, self._paired = array, label, encoding, paired
        stored = array.layout.shown_dtype
        self.dtype, self.largest = stored.base, (*array.tail, *stored.shape)
        if paired:
            self.dtype, self.largest = np.result_type(stored, np.complex64), self.largest[:-1]
        self._untyped = self.dtype == np.dtype("V1") and 0 in self.largest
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
        strings = self.dtype.kind in "SUT" or (self.dtype == object and not self._holds_arrays)
        text = self._is_text or self.dtype.kind in "UT"
        ragged = self._shapes is not None
        self.form = Form(
            None if self._untyped else "text" if text else "bytes" if strings else "number",
            self.dtype,
            self.largest,
            ragged,
            listed=ragged or (self.dtype == object and not self.largest),
            source_dtype=None if self._untyped else source_dtype,
        )

    def lengths(self, rows: Values) -> Values:
        if self._shapes is not None:
            return self._shapes.take(rows)[:, 0].astype(np.int64)
        if self._holds_arrays and not self.largest:
            return np.array(list(map(len, self.read(rows))), np.int64)
        return super().lengths(rows)

    def read(self, rows: Values) -> Batch:
        values = self.padded(rows, raw=False)
        if self._shapes is None:
            return values.tolist() if self.form.listed else values
        shapes = self._shapes.take(rows)[:, : len(self.largest)]
        check_shapes(shapes, self.largest, self.label)
        if len(self.largest) == 1:
            return [values[at, :length] for at, length in enumerate(shapes[:, 0].tolist())]
        return [
            field[tuple(map(slice, shape))]
            for field, shape in zip(values, shapes.tolist(), strict=True)
        ]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        values: Values = self._array.layout.shown(self._array.take(rows))
        if self._paired:
            pairs = np.ascontiguousarray(values, np.finfo(self.dtype).dtype)
            values = pairs.view(self.dtype)[..., 0]
        if self._holds_arrays:
            # The cache holds these same objects.
            values = objects([field.copy() for field in values.flat]).reshape(values.shape)
        if raw:
            return values
        if self._untyped:
            return np.empty(values.shape)
        if self._is_text:
            return text_array(values, self._encoding, "surrogateescape")
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


class LogColumn(DatasetColumn):
    """A column of a frame log. A frame that lacks it, or masks it, has None."""

    def __init__(
        self, values: ArrayColumn, arrays: Mapping[str, Rows], time: np.dtype[Any] | None
    ) -> None:
        """`arrays` has "values", and any of the log's "mask", "frames" and "offsets"."""
        self._values, self._length, self._mask = values, arrays["values"].length, arrays.get("mask")
        self._frames, self._offsets = (_whole(arrays.get(role)) for role in ("frames", "offsets"))
        self._time, form = time, values.form
        self._count = self._length if self._offsets is None else len(self._offsets) - 1
        if self._offsets is not None:
            lengths = np.diff(self._offsets)
            if not lie_within(self._offsets[:-1], self._offsets[1:], self._length):
                raise damaged(values.label, "its offsets point outside its values")
            form = form._replace(largest=(int(lengths.max(initial=0)), *form.largest), ragged=True)
        self.form = form._replace(
            dtype=form.dtype if time is None else time, listed=form.listed or len(arrays) > 1
        )

    def read(self, rows: Values) -> Batch:
        places, present = self._places(rows)
        if self._offsets is None:
            values = self._stored(places, raw=False)
            if not self.form.listed and present.all():
                return values
            fields = iter(values)
        else:
            starts, counts = self._offsets[places], self.lengths(rows)[present]
            fields = iter(split(self._stored(ranges(starts, counts), raw=False), counts))
        return [next(fields) if has else None for has in present.tolist()]

    def padded(self, rows: Values, *, raw: bool) -> Values:
        places, present = self._places(rows)
        shapes = np.tile(self.form.largest or 1, (len(rows), 1))
        shapes[:, 0] *= present
        if self._offsets is not None:
            shapes[:, 0] = self.lengths(rows)
            places = ranges(self._offsets[places], shapes[present, 0])
        values = self._stored(places, raw=raw).ravel()
        out = padded(values, shapes, self.form.largest or (1,), self.form.blank(raw=raw))
        return out.reshape(len(rows), *self.form.largest)

    def lengths(self, rows: Values) -> Values:
        if self._offsets is None:
            return super().lengths(rows)
        places, present = self._places(rows)
        lengths = np.zeros(len(rows), np.int64)
        lengths[present] = self._offsets[places + 1] - self._offsets[places]
        return lengths

    def _places(self, rows: Values) -> tuple[Values, Values]:
        """The number of the value of each frame that has one, and which frames those are."""
        places = rows if self._frames is None else self._frames.searchsorted(rows)
        present = places < self._count
        if self._frames is not None:
            present &= places < len(self._frames)
            present[present] = self._frames[places[present]] == rows[present]
        if self._mask is not None:
            marked = present & (places < self._mask.length)
            present[marked] = self._mask.take(places[marked]) == 0
        return places[present], present

    def _stored(self, places: Values, *, raw: bool) -> Values:
        values = self._values.padded(places, raw=raw)
        return values if self._time is None else values.astype(self._time)


def _whole(array: Rows | None) -> Values | None:
    return None if array is None else array.take(np.arange(array.length)).astype(np.int64)
