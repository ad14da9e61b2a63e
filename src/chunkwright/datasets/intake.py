"""One column as items arrive: its latest fields, and what is known of all so far."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkwright.datasets.block import RowBlock, objects
from chunkwright.datasets.fields import (
    ABSENT,
    EXACT_INTEGERS,
    FieldValue,
    outline_of_empty_lists,
    read_field,
)
from chunkwright.errors import DataError, WrongTypeError
from chunkwright.formats.pack_layout import ColumnSpec, FieldKind, is_time
from chunkwright.model.types import Shape, Values

_SCALAR_NBYTES = 32
_FIELD_NBYTES = 200
_STRING_NBYTES = 64
_CODE_NBYTES = 16
"""What Python spends on a number, a field and a string besides their content, and on a code."""

_UNKNOWN = -1
"""The length of an axis that `[]` says nothing about."""

_NOUNS = {"number": "numbers", "text": "text", "bytes": "bytes"}


class _Numbers(NamedTuple):
    """Fields of one type that follow one another."""

    dtype: np.dtype[Any]
    content: bytearray
    rows: "array[int]"
    stops: "array[int]"
    """Where the field of each of `rows` ends in `content`."""


class ColumnBuilder:
    """Takes one column's fields row by row, and works out the type and shape of them all."""

    def __init__(self, name: str, *, padded: bool) -> None:
        self.name = name
        self._padded = padded
        self._kind: FieldKind | None = None
        self._rank: int | None = None
        self._rank_row = self._kind_row = 0
        self._first_blank: int | None = None
        self._first_empty: FieldValue | None = None
        self._numbers = _Promotion(self.error)
        self._source_types: set[str | None] = set()
        self._extremes: list[Values] = []
        """The least and the most that a field measures along each axis, once the rank is known."""
        self._size = self._text_nbytes = self._most_nbytes = self._most_characters = 0
        self._count = self._outline_size = 0
        self._has_none = False
        self._outlines: dict[int, list[int]] = {}
        self._shapes: list[Shape] = []
        self._strings: list[bytes] = []
        self._numeric: list[_Numbers] = []

    @property
    def has_values(self) -> bool:
        return self._kind is not None

    def go_on_from(self, spec: ColumnSpec, length: int, *, only_none: bool) -> None:
        """Begin as if it had taken the `length` rows of a stored column."""
        self._count, self._outline_size = length, spec.outline_size
        if spec.untyped:
            self._has_none, self._first_blank = only_none, None if only_none else 0
            return
        self._kind, self._rank, self._size = spec.kind, len(spec.largest), spec.size
        least = [0 if axis in spec.varying else n for axis, n in enumerate(spec.largest)]
        self._extremes = [np.array(least, np.int64), np.array(spec.largest, np.int64)]
        self._text_nbytes, self._most_characters = spec.text_nbytes, spec.most_characters
        if spec.kind == "number":
            self._source_types = {spec.source_type}
            self._numbers.go_on_from(spec.dtype)
        else:
            self._most_nbytes = spec.dtype.itemsize

    def add(self, row: int, value: Any) -> int:
        """Copy a field, since a source may reuse its buffers. Gives the memory that it takes."""
        try:
            field = read_field(value)
        except (DataError, WrongTypeError) as error:
            raise self.error(row, str(error), type(error)) from None
        if field.kind is None and self._may_lack_axes(field):
            field = FieldValue(None, (0,), [], outline=outline_of_empty_lists(field.shape))
        if field.outline is None:
            return self._add_field(row, field)
        if self._padded:
            cause = "it is None" if field is ABSENT else "its lists differ in length or hold None"
            raise self.error(row, f"{cause}, which padding would hide. Use ragged='flat'.")
        self._outlines[len(self._shapes)] = field.outline
        if field is not ABSENT:
            return self._add_field(row, field) + _FIELD_NBYTES + _CODE_NBYTES * len(field.outline)
        self._has_none = True
        self._shapes.append((_UNKNOWN,))
        return _FIELD_NBYTES

    def _may_lack_axes(self, field: FieldValue) -> bool:
        """Whether empty lists leave their rank open: `[[]]` may hold no numbers, or no pairs."""
        rank = len(field.shape)
        return rank > 1 and not self._padded and (self._rank is None or rank < self._rank)

    def _add_field(self, row: int, field: FieldValue) -> int:
        kind, shape, values, source_type, _ = field
        if len(shape) != self._rank or kind is None:
            self._check_rank(row, field)
        self._shapes.append(shape if kind is not None or shape != (0,) else (_UNKNOWN,))
        if 0 in shape:
            if self._first_empty is None and kind is not None:
                self._first_empty = field
            return _FIELD_NBYTES
        if self._kind is None:
            self._kind, self._kind_row = kind, row
        elif kind != self._kind:
            raise self.error(
                row,
                f"it holds {_NOUNS[kind or '']}, but row {self._kind_row} held "
                f"{_NOUNS[self._kind]}. Convert one of them with pre_transform=.",
            )
        if kind != "number":
            return _FIELD_NBYTES + self._add_strings(row, values)
        if source_type not in self._source_types:
            self._add_source_type(row, source_type)
        nbytes = _FIELD_NBYTES if shape else _SCALAR_NBYTES
        if not self._numeric or self._numeric[-1].dtype != values.dtype:
            nbytes += 2 * _FIELD_NBYTES
            self._numeric.append(_Numbers(values.dtype, bytearray(), array("q"), array("q")))
        _, content, rows, stops = self._numeric[-1]
        content += values.tobytes()
        rows.append(row)
        stops.append(len(content))
        return nbytes + int(values.nbytes)

    def _add_source_type(self, row: int, source_type: str | None) -> None:
        for earlier in self._source_types:
            if is_time(source_type) or is_time(earlier):
                raise self.error(
                    row,
                    f"it holds {source_type or 'numbers'}, but row {self._kind_row} held "
                    f"{earlier or 'numbers'}. Give all the same type, or store them as int64.",
                )
        if self._padded and is_time(source_type):
            raise self.error(row, "it holds times. Store them as int64, or use ragged='flat'.")
        self._source_types.add(source_type)

    def drain(self) -> RowBlock:
        """The fields since the last call, in the type and rank that the column has so far."""
        rank = 1 if self._rank is None else self._rank
        blank = (0, *[_UNKNOWN] * (rank - 1))[:rank]
        shapes = np.array([blank if s == (_UNKNOWN,) else s for s in self._shapes], np.int64)
        if self._rank is not None:
            known = np.vstack([shapes[(shapes != _UNKNOWN).all(axis=1)], *self._extremes])
            self._extremes = [known.min(axis=0), known.max(axis=0)]
        values = self._drain_numbers() if self._numeric else objects(self._strings)
        if rank == 0 and self._outlines:
            values = self._with_blanks(values)
        self._count, self._size = self._count + len(shapes), self._size + len(values)
        outlines = self._drain_outlines() if self._outlines else None
        self._shapes, self._strings, self._numeric, self._outlines = [], [], [], {}
        return RowBlock(shapes, values, outlines)

    def spec(self) -> ColumnSpec:
        """The column as a whole, once the last fields are drained."""
        kind, dtype = self._kind, self._numbers.dtype
        if kind is None and (empty := self._first_empty) is not None:
            kind, dtype = empty.kind, getattr(empty.values, "dtype", None)
        if kind in ("text", "bytes"):
            dtype = np.dtype(f"S{max(self._most_nbytes, 1)}")
        least, most = [each.tolist() for each in self._extremes] or ([0], [0])
        if least and (self._first_blank is not None or self._has_none):
            least[0] = 0
        source_type = next(iter(self._source_types)) if len(self._source_types) == 1 else None
        return ColumnSpec(
            self.name,
            kind or "number",
            np.dtype(float) if dtype is None else dtype,
            largest=tuple(most),
            varying=tuple(axis for axis in range(len(most)) if least[axis] != most[axis]),
            size=self._size if most else self._count,
            text_nbytes=self._text_nbytes,
            most_characters=self._most_characters,
            outline_size=self._outline_size,
        ).from_source_type(source_type)

    def _with_blanks(self, scalars: Values) -> Values:
        """A scalar for each field, also for those that are None."""
        count, dtype = len(self._shapes), self._numbers.dtype
        values = np.full(count, b"", object) if dtype is None else np.zeros(count, dtype)
        values[np.delete(np.arange(count), list(self._outlines))] = scalars
        return values

    def _drain_outlines(self) -> RowBlock:
        lengths = np.zeros((len(self._shapes), 1), np.int64)
        lengths[list(self._outlines), 0] = list(map(len, self._outlines.values()))
        codes = np.fromiter(itertools.chain.from_iterable(self._outlines.values()), np.int64)
        self._outline_size += len(codes)
        return RowBlock(lengths, codes)

    def _add_strings(self, row: int, strings: list[Any]) -> int:
        if self._kind == "text":
            self._most_characters = max(self._most_characters, *map(len, strings))
            errors = "strict" if self._padded else "surrogatepass"
            try:
                strings = [text.encode("utf-8", errors) for text in strings]
            except UnicodeEncodeError:
                raise self.error(row, "it is not valid Unicode. Use ragged='flat'.") from None
        if self._padded and any(string.endswith(b"\0") for string in strings):
            raise self.error(
                row, "it ends in a NUL, which would be taken for padding. Use ragged='flat'."
            )
        lengths = list(map(len, strings))
        self._most_nbytes = max(self._most_nbytes, *lengths)
        self._text_nbytes += sum(lengths)
        self._strings += strings
        return sum(lengths) + _STRING_NBYTES * len(strings)

    def _drain_numbers(self) -> Values:
        parts = []
        for dtype, content, rows, stops in self._numeric:
            values = np.frombuffer(content, dtype)
            self._numbers.include(values, rows, np.array(stops) // dtype.itemsize)
            parts.append(values)
        if len(parts) == 1 and parts[0].dtype == self._numbers.dtype:
            return parts[0]
        return np.concatenate(parts, dtype=self._numbers.dtype, casting="unsafe")

    def _check_rank(self, row: int, field: FieldValue) -> None:
        rank = len(field.shape)
        if field.kind is None and rank == 1:
            self._first_blank = row if self._first_blank is None else self._first_blank
        elif self._rank is None:
            self._rank, self._rank_row = rank, row
        elif rank != self._rank:
            raise self._changed_rank(row, rank, self._rank_row, self._rank)
        if self._rank == 0 and self._first_blank is not None:
            earlier = (self._first_blank, 1) if rank == 0 else (self._rank_row, 0)
            raise self._changed_rank(row, rank, *earlier)

    def _changed_rank(self, row: int, rank: int, other_row: int, other_rank: int) -> Exception:
        return self.error(
            row,
            f"its rank is {rank}, but it was {other_rank} in row {other_row}. Give all fields of "
            "a column the same number of axes.",
        )

    def error(self, row: int, cause: str, kind: type[Exception] = DataError) -> Exception:
        return kind(f"cannot pack row {row}, column {self.name!r}: {cause}")


class _Promotion:
    """The narrowest type that holds every number so far exactly.

    NumPy's own promotion is exact, except that it makes floats of 64-bit integers.
    """

    def __init__(self, error: Callable[[int, str], Exception]) -> None:
        self.dtype: np.dtype[Any] | None = None
        self._error = error
        self._firsts: dict[str, tuple[int, Any]] = {}
        """The first row and value that is negative, huge (past int64), inexact or a float."""

    def go_on_from(self, dtype: np.dtype[Any]) -> None:
        """Begin with stored numbers. Whoever widens those must check that none changes."""
        self.dtype = dtype
        if dtype.kind in "fc" or dtype == np.uint64:
            self._firsts["huge" if dtype.kind == "u" else "float"] = 0, dtype.name

    def include(self, values: Values, rows: Sequence[int], stops: Values) -> None:
        """`values` are those of `rows`, each of which ends at its place in `stops`."""
        for trait, place in _traits(values).items():
            row = rows[int(stops.searchsorted(place, "right"))]
            self._firsts.setdefault(trait, (row, values[place].item()))
        dtype = np.promote_types(values.dtype if self.dtype is None else self.dtype, values.dtype)
        if dtype.kind in "fc" and "float" not in self._firsts:
            self._refuse_both("negative", "huge")
            dtype = np.dtype(np.uint64 if "huge" in self._firsts else np.int64)
        self._refuse_both("float", "inexact")
        self.dtype = dtype

    def _refuse_both(self, one: str, other: str) -> None:
        if one in self._firsts and other in self._firsts:
            (earlier, kept), (row, value) = sorted((self._firsts[one], self._firsts[other]))
            raise self._error(
                row,
                f"no type holds both its {value} and the {kept} of row {earlier} without loss. "
                "Cast the column to one type with pre_transform=.",
            )


def _traits(values: Values) -> dict[str, int]:
    """Where each trait that bears on promotion first shows."""
    if values.dtype.kind in "fc":
        return {"float": 0}
    least, most = int(values.min()), int(values.max())
    traits = {}
    if least < 0:
        traits["negative"] = int((values < 0).argmax())
    if most >= 2**63:
        traits["huge"] = int((values >= 2**63).argmax())
    if max(most, -least) > EXACT_INTEGERS:
        floats = values.astype(float)
        beyond = floats >= float(np.iinfo(values.dtype).max)
        inexact = beyond | (np.where(beyond, 0, floats).astype(values.dtype) != values)
        if inexact.any():
            traits["inexact"] = int(inexact.argmax())
    return traits
