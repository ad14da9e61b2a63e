"""Turn what the user gives into checked frames for each column."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.errors import DataError, WrongTypeError
from chunkwright.formats.log_layout import MASKS
from chunkwright.logs.types import BYTES, NUMBERS, TEXT, DType, blank, has_nan
from chunkwright.model.limits import MAX_RANK
from chunkwright.model.types import Values

_EXACT_INTEGERS = 2**53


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


def filled(
    rows: ColumnFrames, values: Values | None, dtype: DType, shape: tuple[int, ...]
) -> StoredFrames:
    """Merge `values`, which are those of `rows` in `dtype`, with a blank for each None."""
    if rows.missing is None:
        assert values is not None
        return StoredFrames(values)
    whole = np.full((rows.length, *shape), blank(dtype), dtype)
    if values is not None:
        whole[~rows.missing] = values
    return StoredFrames(whole, None if has_nan(dtype) else rows.missing)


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
    return ColumnFrames(_within_rank(name, as_array(name, value), frame_axes=0)[None])


def _many(name: str, values: Any) -> ColumnFrames:
    if not isinstance(values, list | tuple):
        values = np.asanyarray(values)
        if not values.ndim:
            raise DataError(
                f"the column {name!r} needs a value for each frame, not {values.tolist()!r:.60}. "
                "To add one frame, use append."
            )
        if values.dtype.kind != "O" and not np.ma.is_masked(values):
            return ColumnFrames(_within_rank(name, as_array(name, values), frame_axes=1))
    missing = np.fromiter(map(_is_none, values), bool, len(values))
    present = [value for value, absent in zip(values, missing, strict=True) if not absent]
    if any(map(np.ma.is_masked, present)):
        raise _partly_missing(name)
    array = _within_rank(name, as_array(name, present), frame_axes=1) if present else None
    return ColumnFrames(array, missing if missing.any() else None)


def _within_rank(name: str, values: Values, *, frame_axes: int) -> Values:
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
