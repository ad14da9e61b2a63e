"""The values of a log: the types of columns, and what users give as checked frames of those."""

import datetime
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.errors import DataError, OptionError, WrongTypeError
from chunkwright.formats.log_layout import MASKS, TIME_UNITS
from chunkwright.model.compression import Compression, parse_compression
from chunkwright.model.frozen import frozen
from chunkwright.model.limits import MAX_RANK
from chunkwright.model.types import Buffer, Shape, Values

DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype("O", metadata={"vlen": bytes})
NUMBERS = "biufc"
TIMES = "mM"
FIXED = NUMBERS + TIMES
"""The kinds whose values all have one size."""

_REFERENCE_NBYTES = 16

_EXACT_INTEGERS = 2**53
_PANDAS_NONES = ("NAType", "NaTType")
"""Known by name, so as not to import pandas. Its NaT stands for times and durations alike."""
_TIME_TYPES = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64


@frozen
class ColumnType:
    dtype: DType
    shape: Shape
    """Of one frame or, if it is ragged, of one row of a frame."""
    declared: bool = False
    """The user chose `dtype`, so it never widens, and floats may be rounded to it."""
    unseen: bool = False
    """Only None has come so far. The first value settles the shape, and the type if need be."""
    optional: bool = False
    ragged: bool = False

    @property
    def regular(self) -> bool:
        """Whether it has one row for each frame."""
        return not (self.optional or self.ragged)

    @property
    def frame_nbytes(self) -> int:
        itemsize = self.dtype.itemsize if self.dtype.kind in FIXED else _REFERENCE_NBYTES
        return int(np.prod(self.shape, dtype=np.int64)) * itemsize


class CompressedFrame:
    """An array that a detector has compressed, for a log to store as it is.

    Args:
        data: The bytes of one chunk, as the format's filter or codec would have made them.
        compression: How they were made, such as "bitshuffle", "zstd" or "gzip+shuffle".
        verify: Decode them once, and refuse the frame if they are no such array.
    """

    def __init__(
        self,
        data: Buffer,
        shape: Sequence[int],
        dtype: Any,
        compression: str = "bitshuffle",
        *,
        verify: bool = True,
    ) -> None:
        try:
            self.data = data if isinstance(data, bytes) else memoryview(data).tobytes()
            self.outline: Values = np.broadcast_to(np.zeros((), dtype), shape)
            """An array of its shape and type that takes no memory."""
        except (TypeError, ValueError) as error:
            raise WrongTypeError(
                f"a compressed frame needs bytes, a shape and a type ({error})"
            ) from None
        self.shape, self.dtype, self.verify = self.outline.shape, self.outline.dtype, verify
        parsed = parse_compression(compression)
        plain = self.dtype.kind in NUMBERS and self.dtype.isnative
        if parsed is None or not (self.data and self.outline.size and plain):
            raise DataError(
                "a compressed frame holds some numbers in the machine's byte order, and names "
                "its compression. Log any other as an array."
            )
        # Bytes decode just as well under the wrong shuffle, so none is assumed.
        unsaid = parsed.shuffle is None and parsed.name not in ("blosc", "bitshuffle")
        self.compression: Compression = replace(parsed, shuffle="none") if unsaid else parsed

    def __repr__(self) -> str:
        return f"<CompressedFrame {self.shape} {self.dtype}: {len(self.data):,} bytes>"


def column_dtype(stored: DType) -> DType | None:
    """The type of a column whose array has the type `stored`; None if we write no such column."""
    if stored.kind in NUMBERS:
        return stored
    item = stored.metadata.get("vlen") if stored.metadata else None
    if stored.kind == "T" or item is str:
        return TEXT
    return BYTES if item is bytes else None


def declared_dtype(given: Any, name: str) -> DType:
    """The column type for one that the user names in `dtypes=`."""
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in TIMES:
        unit, count = np.datetime_data(dtype)
        dtype = np.dtype(f"{dtype.kind}8[ns]") if unit == "generic" else dtype
        dtype = dtype if unit in (*TIME_UNITS, "generic") and count == 1 else None
    if dtype is None or dtype.kind not in FIXED + "UTS":
        raise OptionError(
            f"cannot declare the column {name!r} as {given!r:.60}. Give a type of number, such as "
            "'f4' or int, one of bool, str and bytes, or a time in s, ms, us or ns: 'M8[ms]'."
        )
    return {"U": TEXT, "T": TEXT, "S": BYTES}.get(dtype.kind, dtype)


def type_name(dtype: DType) -> str:
    return {"T": "text", "O": "bytes"}.get(dtype.kind, dtype.name)


def has_nan(dtype: DType) -> bool:
    """Whether the type has NaN or NaT, which then stands for None. Others need a mask."""
    return dtype.kind in "fcmM"


def blank(dtype: DType) -> Any:
    """The value that is stored for None: as far from a likely one as the type allows."""
    if dtype.kind in TIMES:
        return np.array("NaT", dtype)[()]
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"f": np.nan, "c": complex(np.nan, np.nan), "b": False, "O": b""}.get(dtype.kind, "")


def cast(values: Values, dtype: DType, *, rounding: bool = False) -> Values | None:
    """`values` in `dtype`, or None if any would change. `rounding` lets floats lose digits."""
    source = values.dtype
    if source == dtype:
        return values
    if source.kind == dtype.kind and source.kind in TIMES:
        return _cast_times(values, dtype, rounding=rounding)
    if source.kind not in NUMBERS or dtype.kind not in NUMBERS:
        return None if values.size else np.empty(values.shape, dtype)
    if source.kind == "c" and dtype.kind != "c":
        return None if values.imag.any() else cast(values.real, dtype, rounding=rounding)
    if values.size and not has_nan(dtype) and not _in_range(values, dtype):
        return None
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if not has_nan(source):
        # NumPy would compare a long integer with a float as two floats.
        back = cast(result, source) if has_nan(dtype) else values
        same = back is not None and np.array_equal(back, values)
    elif rounding and has_nan(dtype):
        same = np.array_equal(np.isfinite(result), np.isfinite(values))
    else:
        same = np.array_equal(result, values, equal_nan=True)
    return result if same else None


def _cast_times(values: Values, dtype: DType, *, rounding: bool) -> Values | None:
    unit = np.datetime_data(values.dtype)[0]
    if unit == "generic" or (dtype.kind == "m" and unit in "YM"):  # These have no one length.
        return np.full(values.shape, blank(dtype)) if np.isnat(values).all() else None
    try:
        result = values.astype(dtype)
        if rounding and not np.can_cast(values.dtype, dtype):
            return result
        return result if np.array_equal(result.astype(values.dtype), values, True) else None
    except OverflowError:
        return None


def first_dtype(values: Values) -> DType:
    """The type of a column that starts with these. Times get the finest unit, and never widen."""
    return np.dtype(f"{values.dtype.kind}8[ns]") if values.dtype.kind in TIMES else values.dtype


def wider(dtype: DType, values: Values) -> list[DType]:
    """The types that hold `values` and may hold a column of `dtype`, the likeliest first."""
    if dtype.kind not in NUMBERS or values.dtype.kind not in NUMBERS:
        return []
    integers = [] if has_nan(dtype) or has_nan(values.dtype) else [np.dtype("i8"), np.dtype("u8")]
    common = np.promote_types(dtype, values.dtype)
    candidates = [*integers, common] if has_nan(common) else [common, *integers]
    return [each for each in candidates if each != dtype and cast(values, each) is not None]


def _in_range(values: Values, dtype: DType) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= values.min().item() and values.max().item() <= high)


class ColumnFrames(NamedTuple):
    """Some frames of one column, as they were given."""

    values: Values | None
    """Those that are not None."""
    missing: Values | None = None
    """For each frame, whether it is None, if any is."""
    lengths: Values | None = None
    """In a ragged column, how many rows of `values` each frame has that is not None."""
    compressed: CompressedFrame | None = None
    """The one frame, of which `values` is only the outline."""

    @property
    def length(self) -> int:
        counted = (self.missing, self.lengths, self.values)
        return next((len(each) for each in counted if each is not None), 0)


class StoredFrames(NamedTuple):
    """Some frames of one column, as they are to be stored."""

    values: Values
    missing: Values | None = None
    frames: Values | None = None
    """In an optional column, which frames have a value, counting from the first of these."""
    lengths: Values | None = None
    """In a ragged column, how many rows each value has."""
    encoded: bytes | None = None
    """The one frame as it is to be stored, in place of `values`."""

    def part(self, span: slice) -> "StoredFrames":
        start, stop = span.start, span.stop
        frames = lengths = None
        if self.frames is not None:
            start, stop = self.frames.searchsorted([start, stop])
            frames = self.frames[start:stop] - span.start
        if self.lengths is not None:
            lengths = self.lengths[start:stop]
            start = self.lengths[:start].sum()
            stop = start + lengths.sum()
        missing = None if self.missing is None else self.missing[span]
        return StoredFrames(self.values[start:stop], missing, frames, lengths, self.encoded)


FrameBatch: TypeAlias = dict[str, ColumnFrames]


def flatten(nested: Any, prefix: str = "", flat: dict[str, Any] | None = None) -> dict[str, Any]:
    """The leaves of a nested mapping, by names such as "atoms/position"."""
    if not isinstance(nested, Mapping):
        raise WrongTypeError(f"a mapping from column names is needed, not {nested!r:.60}")
    flat = {} if flat is None else flat
    for key, value in nested.items():
        if not isinstance(key, str):
            raise WrongTypeError(f"{key!r:.60} cannot name a column. Give text.")
        if isinstance(value, Mapping):
            flatten(value, f"{prefix}{key}/", flat)
        elif prefix + key in flat:
            raise DataError(f"the column {prefix + key!r} is given twice. Keep one.")
        else:
            flat[prefix + key] = value
    return flat


def check_names(names: Collection[str]) -> None:
    """Refuse names that cannot be the paths of arrays in one group."""
    for name in names:
        parts = name.split("/")
        if {"", ".", ".."} & set(parts) or not _is_storable(name) or parts[0] == MASKS:
            raise DataError(
                f"{name!r} cannot name a column: no part may be empty, '.' or '..', or hold NUL "
                f"or a lone surrogate, and {MASKS!r} is reserved. Choose another name."
            )
        for depth in range(1, len(parts)):
            if (parent := "/".join(parts[:depth])) in names:
                raise DataError(f"{parent!r} cannot be a column and hold {name!r}. Rename one.")


def one_frame(frame: Any, is_ragged: Callable[[str], bool]) -> FrameBatch:
    """A batch of the one frame that `append` was given."""
    return {
        name: _ragged(name, [value]) if is_ragged(name) else _one(name, value)
        for name, value in flatten(frame).items()
    }


def many_frames(columns: Any, is_ragged: Callable[[str], bool]) -> FrameBatch:
    """A batch of the columns that `extend` was given, which must be equally long."""
    batch = {
        name: _ragged(name, values) if is_ragged(name) else _many(name, values)
        for name, values in flatten(columns).items()
    }
    if not batch:
        raise DataError("extend was given no columns. Give it at least one.")
    first = next(iter(batch))
    for name, rows in batch.items():
        if rows.length != batch[first].length:
            raise DataError(
                f"the column {name!r} has {rows.length} frames, but {first!r} has "
                f"{batch[first].length}. Give every column the same number."
            )
    return batch


def filled(rows: ColumnFrames, values: Values | None, column: ColumnType) -> StoredFrames:
    """Merge `values`, those of `rows` in the column's type, with a blank for each None."""
    encoded = rows.compressed.data if rows.compressed else None
    if not column.regular:
        present = np.ones(rows.length, bool) if rows.missing is None else ~rows.missing
        lengths = np.zeros(0, np.int64) if rows.lengths is None else rows.lengths
        return StoredFrames(
            np.empty((0, *column.shape), column.dtype) if values is None else values,
            frames=np.flatnonzero(present) if column.optional else None,
            lengths=lengths if column.ragged else None,
            encoded=encoded,
        )
    if rows.missing is None:
        assert values is not None
        return StoredFrames(values, encoded=encoded)
    whole = np.full((rows.length, *column.shape), blank(column.dtype), column.dtype)
    if values is not None:
        whole[~rows.missing] = values
    return StoredFrames(whole, None if has_nan(column.dtype) else rows.missing)


def as_array(name: str, value: Any) -> Values:
    """`value` as an array of native numbers, times, TEXT or BYTES, which may share its memory."""
    if np.ma.is_masked(value):
        raise _partly_missing(name)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"the value for the column {name!r} is no regular array ({error}). Give a scalar, or "
            "an array whose rows have one length."
        ) from None
    if array.dtype.kind in "OSUT":
        return _from_objects(name, np.asarray(value, object))
    if array.dtype.kind not in FIXED:
        raise _wrong_kind(name, array.dtype)
    if array.dtype.kind in "fc" and (isinstance(value, list | tuple) or _is_nullable(value)):
        _check_integers(name, value, array)
    elif isinstance(value, list | tuple) and array.dtype.kind in TIMES and array.size:
        # NumPy gives a list the finest of its units, even where that overflows.
        return _joined(name, [as_array(name, item)[None] for item in value])
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _one(name: str, value: Any) -> ColumnFrames:
    if is_none(value):
        return ColumnFrames(None, np.ones(1, bool))
    if isinstance(value, CompressedFrame):
        return ColumnFrames(value.outline[None], compressed=value)
    return ColumnFrames(_checked(name, value, frame_axes=0)[None])


def _ragged(name: str, values: Any) -> ColumnFrames:
    if not np.iterable(values):
        return _many(name, values)  # It says what is wrong.
    values = list(values)
    missing = np.fromiter(map(is_none, values), bool, len(values))
    cells = [_checked(name, value, frame_axes=0) for value in values if not is_none(value)]
    if not all(cell.ndim for cell in cells):
        raise DataError(
            f"the column {name!r} is ragged, so each value needs a first axis. Give an array."
        )
    # An empty list has no type and no shape of its own.
    shaped = [cell for cell in cells if len(cell)] or [cell for cell in cells if cell.ndim > 1]
    lengths = np.array([*map(len, cells)], np.int64)
    joined = _joined(name, shaped) if shaped else None
    return ColumnFrames(joined, missing if missing.any() else None, lengths)


def _joined(name: str, parts: list[Values]) -> Values:
    """The parts end to end, in a type that holds them all exactly."""
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise DataError(
            f"the values for the column {name!r} have rows of the shapes {sorted(shapes)}. Only "
            "their first length may change."
        )
    try:
        dtype = parts[0].dtype if len(parts) == 1 else np.result_type(*{p.dtype for p in parts})
        fitted = [each for part in parts if (each := cast(part, dtype)) is not None]
    except TypeError:
        fitted = []
    if len(fitted) < len(parts):
        raise DataError(
            f"no one type holds all the values for the column {name!r} exactly. Give arrays of "
            "the type that you want."
        )
    return fitted[0] if len(fitted) == 1 else np.concatenate(fitted).astype(dtype, copy=False)


def _is_nullable(values: Any) -> bool:
    """Whether they are pandas' integers with NA among them, which NumPy would round to floats."""
    integers = getattr(getattr(values, "dtype", None), "kind", None) in ("i", "u")
    return integers and hasattr(values, "isna") and bool(values.isna().any())


def _many(name: str, values: Any) -> ColumnFrames:
    values = list(values) if _is_nullable(values) else values
    if not isinstance(values, list | tuple):
        values = np.asanyarray(values)
        if not values.ndim:
            raise DataError(
                f"the column {name!r} needs a value for each frame, not {values.tolist()!r:.60}. "
                "To add one frame, use append."
            )
        if values.dtype.kind != "O" and not np.ma.is_masked(values):
            return ColumnFrames(_checked(name, values, frame_axes=1))
    if any(isinstance(value, CompressedFrame) for value in values):
        raise WrongTypeError(
            f"compressed frames for the column {name!r} go in one by one. Use append, or give "
            "extend a list of frames."
        )
    missing = np.fromiter(map(is_none, values), bool, len(values))
    present = [value for value, absent in zip(values, missing, strict=True) if not absent]
    if any(map(np.ma.is_masked, present)):
        raise _partly_missing(name)
    array = _checked(name, present, frame_axes=1) if present else None
    return ColumnFrames(array, missing if missing.any() else None)


def _checked(name: str, given: Any, *, frame_axes: int) -> Values:
    values = as_array(name, given)
    if (rank := values.ndim - frame_axes) >= MAX_RANK:
        raise DataError(
            f"a value for the column {name!r} has {rank} axes, and a log takes {MAX_RANK - 1}. "
            "Reshape it to fewer."
        )
    return values


def is_none(value: Any) -> bool:
    """Whether a value is None, or an array of which all is None or masked."""
    if isinstance(value, np.ndarray) and value.size:
        if np.ma.isMaskedArray(value):
            return bool(np.ma.getmaskarray(value).all())
        return value.dtype.kind == "O" and all(item is None for item in value.flat)
    return value is None or type(value).__name__ in _PANDAS_NONES


def _from_objects(name: str, objects: Values) -> Values:
    """An array of Python objects as one of text, bytes or numbers."""
    items = objects.ravel().tolist()
    for kind, dtype in ((str, TEXT), (bytes, BYTES)):
        if all(isinstance(item, kind) for item in items):
            if not all(map(_is_storable, items)):
                raise DataError(
                    f"the column {name!r} cannot hold NUL or a lone surrogate. Log such a value "
                    "as an array of uint8."
                )
            return np.array([*map(_plain, items)], dtype).reshape(objects.shape)
    if any(item is None for item in items):
        raise _partly_missing(name)
    if all(isinstance(item, _TIME_TYPES) for item in items):
        spans = any(isinstance(item, datetime.timedelta | np.timedelta64) for item in items)
        gap = blank(np.dtype("m8[s]" if spans else "M8[s]"))
        times = [np.array([gap if is_none(item) else _as_time(item)]) for item in items]
        return _joined(name, times).reshape(objects.shape)
    for item in items:
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            raise _wrong_kind(name, type(item).__name__)
    if np.asarray(items).dtype.kind == "O":
        raise DataError(
            f"the column {name!r} cannot hold an integer of more than 64 bits. Log it as text, "
            "or as a float."
        )
    return as_array(name, items).reshape(objects.shape)


def _as_time(item: Any) -> Any:
    """NumPy's form of a time. One that has a zone becomes UTC."""
    if hasattr(item, "to_numpy"):  # Those of pandas have nanoseconds.
        return item.to_numpy()
    if isinstance(item, datetime.datetime) and item.utcoffset() is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    return np.datetime64(item) if isinstance(item, datetime.date) else item


def _plain(item: str | bytes) -> str | bytes:
    """The string without its subclass, which may print as something else."""
    return str.__str__(item) if isinstance(item, str) else bytes(item)


def _check_integers(name: str, given: Any, array: Values) -> None:
    """Refuse a list whose integers NumPy has rounded to give it one type."""
    if (large := abs(array.real) >= np.float64(_EXACT_INTEGERS)).any():
        for item in np.asarray(given, object)[large]:
            if isinstance(item, int | np.integer) and int(float(item)) != int(item):
                raise DataError(
                    f"no one type holds {item} and the other values for the column {name!r} "
                    "exactly. Give an array of the type that you want."
                )


def _is_storable(text: str | bytes) -> bool:
    try:
        return b"\0" not in (text.encode() if isinstance(text, str) else text)
    except UnicodeEncodeError:
        return False


def _partly_missing(name: str) -> DataError:
    return DataError(
        f"only part of a value for the column {name!r} is None or masked. Give None for the "
        "whole value, or NaN for the part."
    )


def _wrong_kind(name: str, kind: object) -> WrongTypeError:
    return WrongTypeError(
        f"the column {name!r} cannot hold this {kind}. Give numbers, bools, times, text or bytes, "
        "alone or in an array of one kind."
    )
