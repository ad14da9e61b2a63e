"""The values of a log: the types of columns, and what users give as checked frames of those."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.errors import DataError, OptionError, WrongTypeError
from chunkwright.formats.log_layout import MASKS
from chunkwright.model.limits import MAX_RANK
from chunkwright.model.types import Shape, Values

DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype("O", metadata={"vlen": bytes})
NUMBERS = "biufc"
_REFERENCE_NBYTES = 16

_EXACT_INTEGERS = 2**53


@dataclass(frozen=True, slots=True)
class ColumnType:
    dtype: DType
    shape: Shape
    """Of one frame."""
    declared: bool = False
    """The user chose `dtype`, so it never widens, and floats may be rounded to it."""
    unseen: bool = False
    """Only None has come so far. The first value settles the shape, and the type if need be."""

    @property
    def frame_nbytes(self) -> int:
        itemsize = self.dtype.itemsize if self.dtype.kind in NUMBERS else _REFERENCE_NBYTES
        return int(np.prod(self.shape, dtype=np.int64)) * itemsize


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
    if dtype is None or dtype.kind not in NUMBERS + "UTS":
        raise OptionError(
            f"cannot declare the column {name!r} as {given!r:.60}. Give a type of number, such as "
            "'f4' or int, or one of bool, str and bytes."
        )
    return {"U": TEXT, "T": TEXT, "S": BYTES}.get(dtype.kind, dtype)


def type_name(dtype: DType) -> str:
    return {"T": "text", "O": "bytes"}.get(dtype.kind, dtype.name)


def has_nan(dtype: DType) -> bool:
    """Whether the type has NaN, which then stands for None. Other columns need a mask."""
    return dtype.kind in "fc"


def blank(dtype: DType) -> Any:
    """The value that is stored for None: as far from a likely one as the type allows."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"f": np.nan, "c": complex(np.nan, np.nan), "b": False, "O": b""}.get(dtype.kind, "")


def cast(values: Values, dtype: DType, *, rounding: bool = False) -> Values | None:
    """`values` in `dtype`, or None if any would change. `rounding` lets floats lose digits."""
    source = values.dtype
    if source == dtype:
        return values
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

    @property
    def length(self) -> int:
        either = self.values if self.missing is None else self.missing
        return 0 if either is None else len(either)


class StoredFrames(NamedTuple):
    """Some frames of one column, as they are to be stored."""

    values: Values
    missing: Values | None = None

    def part(self, span: slice) -> "StoredFrames":
        return StoredFrames(self.values[span], None if self.missing is None else self.missing[span])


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
    if not names:
        raise DataError("the frame is empty. Give it at least one value.")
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


def one_frame(frame: Any) -> FrameBatch:
    """A batch of the one frame that `append` was given."""
    return {name: _one(name, value) for name, value in flatten(frame).items()}


def many_frames(columns: Any) -> FrameBatch:
    """A batch of the columns that `extend` was given, which must be equally long."""
    batch = {name: _many(name, values) for name, values in flatten(columns).items()}
    first = next(iter(batch), "")
    for name, rows in batch.items():
        if rows.length != batch[first].length:
            raise DataError(
                f"the column {name!r} has {rows.length} frames, but {first!r} has "
                f"{batch[first].length}. Give every column the same number."
            )
    return batch


def filled(rows: ColumnFrames, values: Values | None, column: ColumnType) -> StoredFrames:
    """Merge `values`, those of `rows` in the column's type, with a blank for each None."""
    if rows.missing is None:
        assert values is not None
        return StoredFrames(values)
    whole = np.full((rows.length, *column.shape), blank(column.dtype), column.dtype)
    if values is not None:
        whole[~rows.missing] = values
    return StoredFrames(whole, None if has_nan(column.dtype) else rows.missing)


def as_array(name: str, value: Any) -> Values:
    """`value` as an array of native numbers, TEXT or BYTES, which may share its memory."""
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
    if array.dtype.kind not in NUMBERS:
        raise _wrong_kind(name, array.dtype)
    if isinstance(value, list | tuple) and has_nan(array.dtype):
        _check_integers(name, value, array)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _one(name: str, value: Any) -> ColumnFrames:
    if _is_none(value):
        return ColumnFrames(None, np.ones(1, bool))
    return ColumnFrames(_checked(name, value, frame_axes=0)[None])


def _many(name: str, values: Any) -> ColumnFrames:
    if not isinstance(values, list | tuple):
        values = np.asanyarray(values)
        if not values.ndim:
            raise DataError(
                f"the column {name!r} needs a value for each frame, not {values.tolist()!r:.60}. "
                "To add one frame, use append."
            )
        if values.dtype.kind != "O" and not np.ma.is_masked(values):
            return ColumnFrames(_checked(name, values, frame_axes=1))
    missing = np.fromiter(map(_is_none, values), bool, len(values))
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


def _is_none(value: Any) -> bool:
    """Whether a value is None, or an array of which all is None or masked."""
    if isinstance(value, np.ndarray) and value.size:
        if np.ma.isMaskedArray(value):
            return bool(np.ma.getmaskarray(value).all())
        return value.dtype.kind == "O" and all(item is None for item in value.flat)
    return value is None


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
    for item in items:
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            raise _wrong_kind(name, type(item).__name__)
    if np.asarray(items).dtype.kind == "O":
        raise DataError(
            f"the column {name!r} cannot hold an integer of more than 64 bits. Log it as text, "
            "or as a float."
        )
    return as_array(name, items).reshape(objects.shape)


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
        f"the column {name!r} cannot hold this {kind}. Give numbers, bools, text or bytes, "
        "alone or in an array of one kind."
    )
