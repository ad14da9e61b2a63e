"""From what a user indexes a dataset with, to row numbers and column names."""

import operator
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from chunkwright.errors import SelectionError, WrongTypeError
from chunkwright.model.types import Values


class RowTypeError(SelectionError, WrongTypeError):
    """An index of the wrong kind. NumPy raises IndexError, and torchwrench TypeError."""


def split_key(key: Any) -> tuple[Any, Any]:
    """The rows and the columns that `dataset[key]` asks for. None is all of them."""
    if isinstance(key, str) or _are_names(key):
        return None, key
    if not isinstance(key, tuple):
        return key, None
    if len(key) == 2:
        rows, columns = key
        everything = isinstance(columns, slice) and columns == slice(None)
        if columns is None or columns is ... or everything:
            return rows, None
        none = isinstance(columns, list | tuple) and not columns
        if isinstance(columns, str) or _are_names(columns) or none:
            return rows, columns
    raise RowTypeError(
        f"cannot index a dataset with {key!r:.60}. Give rows, columns, or (rows, columns); "
        "several rows go in a list, and columns go by name."
    )


def select_rows(index: Any, length: int, location: str) -> tuple[Values, bool]:
    """Row numbers from 0, and whether `index` is a single one."""
    if index is None or index is ...:
        return np.arange(length), False
    try:
        if isinstance(index, slice):
            return np.arange(*index.indices(length)), False
        rows = _as_array(index)
    except (TypeError, ValueError):
        raise _not_rows(index) from None
    if rows.dtype == bool and rows.ndim == 1:
        if len(rows) != length:
            raise SelectionError(
                f"a mask of length {len(rows)} does not fit {location!r}, which has {length} rows"
            )
        return np.flatnonzero(rows), False
    if rows.shape == (0,):
        return np.empty(0, np.int64), False
    huge = rows.dtype == object and all(type(row) is int for row in rows.flat)
    if rows.ndim > 1 or not (rows.dtype.kind in "iu" or huge):
        raise _not_rows(index)
    least, most = (int(rows.min()), int(rows.max())) if rows.ndim else (int(rows), int(rows))
    if least < -length or most >= length:
        raise SelectionError(
            f"there is no row {most if most >= length else least} in {location!r}, which has "
            f"{length} rows"
        )
    numbers = rows.astype(np.int64).reshape(-1)
    if least < 0:
        numbers[numbers < 0] += length
    return numbers, rows.ndim == 0


def row_numbers(indices: Any) -> Values | None:
    """`indices` as an array, if each of them is a plain row number."""
    try:
        rows = _as_array(indices)
    except (TypeError, ValueError):
        return None
    return rows if rows.ndim == 1 and rows.dtype.kind in "iu" else None


def _as_array(index: Any) -> Values:
    if hasattr(index, "detach"):
        index = index.detach().cpu()
    elif isinstance(index, Iterable) and not isinstance(index, list | np.ndarray | str | bytes):
        index = list(index)
    elif not isinstance(index, Iterable | int | np.generic):
        index = operator.index(index)
    return np.asarray(index)


def _are_names(key: Any) -> bool:
    listed = isinstance(key, list | tuple | Set) or (isinstance(key, np.ndarray) and key.ndim == 1)
    return listed and len(key) > 0 and all(isinstance(name, str) for name in key)


def _not_rows(index: Any) -> Exception:
    return RowTypeError(
        f"cannot choose rows by {index!r:.60}. Give an integer, a slice, or a list, array or "
        "tensor of integers or booleans with one axis."
    )
