"""The columns of a file as of one commit, in the flat layout or as plain arrays.

Strings come in arrays of a fixed width, unless that would drop a trailing NUL or mostly hold
padding. Then they are Python's own objects.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.datasets.block import field_mask, objects, padded, split
from chunkwright.datasets.fields import rebuilt
from chunkwright.engine.rows import Rows, open_rows, windows
from chunkwright.errors import CorruptError, Error, FormatError
from chunkwright.formats.pack_layout import (
    COLUMNS_ATTR,
    SHAPE_SUFFIX,
    ColumnSpec,
    check_version,
    shape_suffix,
)
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Shape, Values

_MOST_WIDTH = 4096
_FREE_CHARACTERS = 2**20
"""Padding up to this much in all is not worth avoiding."""

Batch: TypeAlias = Values | list[Any]
"""Rows of a column: stacked if its fields are all arrays of one shape, or else a list."""

_JSON_ATTRS = ("file_kwds", "info", "load_as_complex", "src_np_dtypes", "user_attrs")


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


class DatasetColumn(ABC):
    """One column of an open dataset."""

    largest: Shape
    """The longest that a field is along each axis."""
    dtype: np.dtype[Any]
    """Of the raw values."""
    source_dtype: np.dtype[Any] | None = None
    torch_dtype: str | None = None

    def read(self, rows: Values) -> Batch:
        """The fields of some rows, each in its own shape."""
        return self.padded(rows, raw=False)

    @abstractmethod
    def padded(self, rows: Values, *, raw: bool) -> Values:
        """Every field in the shape `largest`. Raw text is not decoded."""


class FlatColumn(DatasetColumn):
    """A column of the flat layout, whose fields lie end to end."""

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
            values, places = self._strings(_ranges(starts, counts), raw=False), None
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
        """Where some entries start and stop, by the array of offsets that has this role."""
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


class ShapeColumn(DatasetColumn):
    """The column that the padded layout would add beside a ragged one."""

    def __init__(self, column: FlatColumn, spec: ColumnSpec) -> None:
        self._column, self.largest, self.dtype = column, (len(spec.largest),), spec.shape_dtype

    def padded(self, rows: Values, *, raw: bool) -> Values:
        return self._column.shapes(rows).astype(self.dtype)


def check_shapes(shapes: Values, largest: Shape, label: str) -> None:
    if ((shapes < 0) | (shapes > largest)).any():
        raise damaged(label, f"the shape of a field does not fit within {largest}")


def damaged(label: str, cause: str) -> CorruptError:
    return CorruptError(
        f"{label} is damaged: {cause}", cause=cause, remedy="Restore the file, or pack it again."
    )


def _ranges(starts: Values, counts: Values) -> Values:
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
        shapes: Rows | None,
        source_dtype: np.dtype[Any] | None,
        encoding: str,
        paired: bool,
    ) -> None:
        """Wrap `array`. With `paired`, a last axis of two holds real and imaginary parts."""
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


@dataclass(frozen=True, slots=True)
class DatasetTable:
    """The columns and attributes of a file, as of one commit."""

    tree: Tree
    length: int
    columns: dict[str, DatasetColumn]
    added: list[str]
    """The columns that only give the shapes of others."""
    attrs: dict[str, Any]
    arrays: list[Rows]

    @property
    def has_tuples(self) -> bool:
        return str(self.attrs["item_type"]) == "tuple"


class TableSession(Session):
    """A session that keeps its table until another handle commits, or the process forks."""

    def __init__(self, options: OpenOptions) -> None:
        self._table: DatasetTable | None = None
        super().__init__(options)

    def table(self) -> DatasetTable:
        """The table. Its columns can be read only within the same call of `reading`."""
        tree, table = self.tree, self._table
        if table is None or table.tree is not tree:
            attrs = _root_attrs(tree)
            check_version(attrs, tree.location)
            read = _flat_table if COLUMNS_ATTR in attrs else _array_table
            table = self._table = read(self, attrs)
        return table

    def forget(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            # A map keeps the file locked, and some traceback may still hold the table.
            for array in table.arrays:
                array.close()
        super().forget()


def _open_arrays(session: Session, paths: list[str]) -> dict[str, Rows]:
    backings = [session.tree.backing(path) for path in paths]
    return dict(zip(paths, open_rows(backings, session.workers, session.memory), strict=True))


def _root_attrs(tree: Tree) -> dict[str, Any]:
    """The root's attributes, with torchwrench's defaults, and its JSON decoded."""
    attrs: dict[str, Any] = {name: {} for name in _JSON_ATTRS} | {"user_attrs": None}
    attrs |= {"item_type": "dict", "encoding": "utf-8", "shape_suffix": SHAPE_SUFFIX}
    stored = tree.attrs("/")
    for name in stored:
        try:
            value = stored[name]
            value = attrs[name] = value.decode() if isinstance(value, bytes) else value
            if name in _JSON_ATTRS and isinstance(value, str):
                attrs[name] = json.loads(value)
        except (Error, ValueError, RecursionError):
            # Any file may have an attribute of such a name that is no JSON, or one of odd type.
            if name in ("src_np_dtypes", "load_as_complex", COLUMNS_ATTR):
                raise damaged(repr(tree.location), f"its {name!r} cannot be read") from None
    added = np.ravel(attrs.get("added_columns", [])).tolist()
    attrs["added_columns"] = [name.decode() if isinstance(name, bytes) else name for name in added]
    return attrs


def _flat_table(session: Session, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a pack in the flat layout."""
    tree = session.tree
    try:
        length = int(attrs["length"])
        specs = [ColumnSpec.from_json(each) for each in json.loads(attrs[COLUMNS_ATTR])]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"its list of columns cannot be read ({error})"
        raise damaged(repr(tree.location), cause) from None
    paths = [spec.path_of(role) for spec in specs for role in spec.arrays(length)]
    for spec in specs:
        _check_arrays(tree, spec, length)
    arrays = _open_arrays(session, paths)
    columns: dict[str, DatasetColumn] = {}
    added: dict[str, DatasetColumn] = {}
    suffix = attrs["shape_suffix"] = shape_suffix([spec.name for spec in specs])
    for spec in specs:
        by_role = {role: arrays[spec.path_of(role)] for role in spec.arrays(length)}
        column = columns[spec.name] = FlatColumn(spec, by_role, _label(spec.name, tree))
        if spec.varying:
            added[spec.name + suffix] = ShapeColumn(column, spec)
    attrs["added_columns"] = list(added)
    return DatasetTable(tree, length, columns | added, list(added), attrs, list(arrays.values()))


def _check_arrays(tree: Tree, spec: ColumnSpec, length: int) -> None:
    for role, (shape, dtype) in spec.arrays(length).items():
        path = spec.path_of(role)
        if tree.kind(path) != "array":
            raise damaged(_label(spec.name, tree), f"{path!r} is missing")
        found = tree.spec(path)
        # A conversion to netCDF stores bool as int8, and float16 as float32.
        retyped = role == "values" and tree.format == "netcdf4" and np.can_cast(dtype, found.dtype)
        if found.shape != shape or not (retyped or np.can_cast(found.dtype, dtype, "equiv")):
            cause = f"{path!r} is {found.shape} {found.dtype}, and should be {shape} {dtype}"
            raise damaged(_label(spec.name, tree), cause)


def _array_table(session: Session, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a padded pack, or of any file whose root arrays share a length."""
    tree = session.tree
    names = tree.children("/") if tree.kind("/") == "group" else []
    specs = {n: tree.spec(join("/", n)) for n in names if tree.kind(join("/", n)) == "array"}
    lengths = {name: spec.shape[0] for name, spec in specs.items() if spec.shape and not spec.null}
    length = _common_length(lengths, attrs, tree.location)
    opened = _open_arrays(session, [join("/", name) for name in lengths])
    arrays = dict(zip(lengths, opened.values(), strict=True))
    try:
        sources = {name: np.dtype(str(text)) for name, text in attrs["src_np_dtypes"].items()}
        paired = {name for name, flag in attrs["load_as_complex"].items() if flag}
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(repr(tree.location), f"its column types cannot be read ({error})") from None
    attrs["src_np_dtypes"] = sources
    columns: dict[str, DatasetColumn] = {
        name: ArrayColumn(
            arrays[name],
            _label(name, tree),
            shapes=arrays.get(f"{name}{attrs['shape_suffix']}"),
            source_dtype=sources.get(name),
            encoding=_encoding(attrs["encoding"], tree.location) if sources else "utf-8",
            paired=name in paired and arrays[name].tail[-1:] == (2,),
        )
        for name in _in_source_order(list(arrays), sources, attrs["item_type"])
    }
    added = [name for name in attrs["added_columns"] if name in columns]
    return DatasetTable(tree, length, columns, added, attrs, list(arrays.values()))


def _common_length(lengths: Mapping[str, int], attrs: Mapping[str, Any], location: str) -> int:
    stated = attrs.get("length")
    packed = isinstance(stated, int | np.integer) and (attrs["src_np_dtypes"] or not lengths)
    if not lengths and not packed:
        raise FormatError(
            f"{location!r} is no dataset: it has no arrays at its root. Write one with "
            "chunkwright.pack, or read this file with chunkwright.open."
        )
    if len(set(lengths.values())) > 1:
        shortest, longest = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise FormatError(
            f"{location!r} is no dataset: {shortest!r} has {lengths[shortest]} rows and "
            f"{longest!r} has {lengths[longest]}. Read it with chunkwright.open."
        )
    if not packed:
        return next(iter(lengths.values()))
    length = int(attrs["length"])
    if length < 0 or any(length > rows for rows in lengths.values()):
        raise damaged(repr(location), f"its columns do not have the {length} rows that it states")
    return length


def _in_source_order(names: list[str], sources: Mapping[str, Any], item_type: Any) -> list[str]:
    """The names in the order in which they were packed. HDF5 may list them alphabetically."""
    if str(item_type) == "tuple":
        return sorted(names, key=lambda name: (0, int(name)) if name.isdecimal() else (1, 0))
    places = {name: place for place, name in enumerate(sources)}
    return sorted(names, key=lambda name: places.get(name, len(places)))


def _encoding(name: Any, location: str) -> str:
    try:
        "a".encode(str(name))
    except (LookupError, ValueError):
        raise damaged(repr(location), f"it names the unknown encoding {name!r:.40}") from None
    return str(name)


def _label(name: str, tree: Tree) -> str:
    return f"column {name!r} of {tree.location!r}"
