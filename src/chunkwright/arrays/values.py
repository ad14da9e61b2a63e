"""What callers give as values, sorted into the kinds that need different handling."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chunkwright.arrays.arguments import checked_dtype
from chunkwright.errors import DataError, WrongTypeError
from chunkwright.model.backing import Layout, is_wrapped
from chunkwright.model.types import Values, is_sliceable

_SURROGATE = re.compile("[\ud800-\udfff]")
_UNFIT = (TypeError, ValueError, OverflowError, RuntimeError, Warning)
"""How a cast fails. A warning is among them if the caller has made warnings into errors."""


def described(data: Any, dtype: Any, label: str) -> Any:
    """`data` as something with a shape and a dtype."""
    in_memory = isinstance(data, np.ndarray)
    if is_sliceable(data) and not (in_memory and _member_dtype(dtype) is not None):
        return data
    check_is_values(data, label)
    wanted = None if dtype is None else checked_dtype(dtype, label)
    try:
        values = _as_cells(data, wanted)
    except _UNFIT as error:
        raise DataError(f"cannot make an array of the values for {label}: {error}") from None
    if wanted is None and values.dtype == object:
        _check_text(values, label)
    # The longest of Python's strings says nothing about those to come.
    free_text = wanted is None and values.dtype.kind == "U"
    return values.astype(np.dtypes.StringDType()) if free_text else values


def check_is_values(values: Any, label: str) -> None:
    if isinstance(values, Iterator):
        raise WrongTypeError(
            f"cannot tell the shape of {values!r:.60}, for {label}. Wrap it in "
            "chunkwright.sources.stream(pieces, shape, dtype)."
        )
    # NumPy would take a group for the list of its names.
    if isinstance(values, Mapping):
        raise WrongTypeError(
            f"cannot store {values!r:.60} as {label}: it holds names, not values. Store each of "
            "its arrays on its own."
        )


def sliced_dtype(data: Any) -> Any:
    """The type that slicing gives. netCDF4 unpacks scaled integers, whatever its dtype says."""
    if hasattr(type(data), "set_auto_scale") and data.size:
        return np.asarray(data[(slice(0, 1),) * data.ndim]).dtype
    return data.dtype


def cast(values: Any, layout: Layout, label: str) -> Values:
    """`values` in the array's type, converted as NumPy's own assignment converts them."""
    try:
        if is_wrapped(layout.dtype):
            base, inner = layout.shown_dtype.base, layout.shown_dtype.shape
            values = np.asarray(values, base)
            cells = np.empty(values.shape[: max(values.ndim - len(inner), 0)], layout.dtype)
            layout.shown(cells)[...] = values
        else:
            cells = _as_cells(values, layout.dtype)
        if layout.dtype.hasobject:
            cells = _storable(cells, layout.dtype, label)
    except DataError:
        raise
    except _UNFIT as error:
        raise DataError(
            f"cannot write those values to {label}, of type {layout.shown_dtype}: {error}"
        ) from None
    return cells


def _vlen(dtype: Any) -> Any:
    """h5py's mark of variable length: str, bytes, or the type of a sequence's members."""
    return (getattr(dtype, "metadata", None) or {}).get("vlen")


def _member_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The type of the members, if each cell is a sequence of its own length."""
    member = _vlen(dtype)
    return None if member is None or member is str or member is bytes else np.dtype(member)


def _as_cells(values: Any, dtype: np.dtype[Any] | None) -> Values:
    """Make an array. For cells of variable length, each innermost sequence is one, as in h5py."""
    if _member_dtype(dtype) is None or (isinstance(values, np.ndarray) and values.dtype == object):
        return np.asarray(values, dtype)
    if isinstance(values, list | tuple) and any(_is_sequence(each) for each in values):
        return np.stack([_as_cells(each, dtype) for each in values])
    rows = values if isinstance(values, list | tuple) else np.asarray(values)
    cells = np.empty(rows.shape[:-1] if isinstance(rows, np.ndarray) else (), dtype)
    for index in np.ndindex(cells.shape):
        cells[index] = rows[index] if index else rows  # type: ignore[call-overload]
    return cells


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or bool(getattr(value, "ndim", 0))


def _storable(cells: Values, dtype: np.dtype[Any], label: str) -> Values:
    """Check each Python object now. libhdf5 would find out only when some of them are written."""
    if dtype.names:
        cells = cells.copy()
        for name in dtype.names:
            cells[name] = _storable(cells[name], dtype[name].base, label)
    elif (member := _member_dtype(dtype)) is not None:
        given, cells = cells, np.empty(cells.shape, dtype)
        for index, value in np.ndenumerate(given):
            if value is None or isinstance(value, str | bytes):
                raise TypeError(f"a cell takes a sequence of {member}, not {value!r:.60}")
            sequence = np.ascontiguousarray(value, member)
            if sequence.ndim > 1:
                raise ValueError(f"a cell has one axis, not the shape {sequence.shape}")
            cells[index] = _storable(sequence, member, label)
    elif _vlen(dtype) is not None:
        _check_text(cells, label)
    return cells


def with_fields(records: Values, names: Any, values: Any, label: str) -> Values:
    try:
        ragged = isinstance(names, str) and _member_dtype(records.dtype[names]) is not None
        records[names] = _as_cells(values, records.dtype[names]) if ragged else values
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"cannot write those values to {names!r} of {label}: {error}") from None
    return records


def typed(value: Any, dtype: Any, label: str) -> Any:
    """`value` in the type asked for. It raises rather than change a whole number, or cut text."""
    wanted = checked_dtype(dtype, label)
    try:
        if wanted.subdtype is not None:
            raise TypeError(f"give an array of {wanted.base} instead")
        if wanted.kind in "SU":
            given = np.asarray(value)
            if wanted.kind == "S" and given.dtype.kind == "U":
                given = np.char.encode(given, "utf-8")
            values = np.asarray(given, wanted if wanted.itemsize else wanted.kind)
            if given.dtype.kind == wanted.kind and np.any(values != given):
                raise ValueError("the text is too long")
            return values.view(wanted) if wanted.itemsize else values
        with np.errstate(over="raise", invalid="raise"):
            values = _as_cells(value, wanted)
        if wanted.kind in "biu" and np.any(values != np.asarray(value)):
            raise ValueError("that would change its value")
        return _storable(values, wanted, label) if wanted.hasobject else values.view(wanted)
    except DataError:
        raise
    except (*_UNFIT, FloatingPointError) as error:
        raise DataError(f"cannot store {value!r:.60} as {wanted} in {label}: {error}") from None


def _check_text(values: Values, label: str) -> None:
    for value in values.flat:
        nul: Any = "\0" if isinstance(value, str) else b"\0"
        if not isinstance(value, str | bytes) or nul in value:
            raise DataError(f"{label} takes only text without NUL, and not {value!r:.60}.")
        if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
            raise DataError(f"{label} cannot take {value!r:.60}: UTF-8 has no lone surrogates.")
