"""Which cells of two arrays differ. A NaN equals the same NaN, and -0.0 is not 0.0."""

from typing import Any

import numpy as np

from chunkwright.formats.convert.records import MAX_COLUMNS, columns, count_columns
from chunkwright.model.types import Values


def unequal(x: Values, y: Values, significant: Values | None = None) -> Values:
    """Mark the cells that differ. Byte order does not count, and types meet in the wider one."""
    if x.dtype.names is not None:
        return _records(x, y)
    if x.dtype.hasobject or y.dtype.hasobject or {x.dtype.kind, y.dtype.kind} == {"S", "U"}:
        return _objects(x, y)
    wider = max(y.dtype, x.dtype, key=lambda dtype: (dtype.itemsize, dtype.kind not in "bMm"))
    x, y = x.astype(wider, copy=False), y.astype(wider, copy=False)
    size = y.dtype.itemsize
    if y.dtype.char in "gG":
        # Extended floats are stored with padding, which holds whatever was in memory.
        return np.asarray((x != y) & ((x == x) | (y == y)))
    word = np.dtype(f"u{min(size & -size, 8) or 1}")
    ours, theirs = x[..., None].view(word), y[..., None].view(word)
    if significant is not None:
        return np.asarray(((ours ^ theirs) & significant.view(word)).any(axis=-1))
    differs: Values = ours != theirs
    return differs[..., 0] if word.itemsize == size else np.asarray(differs.any(axis=-1))


def _records(x: Values, y: Values) -> Values:
    differs = np.zeros(x.shape, bool)
    if x.dtype != y.dtype and count_columns(x.dtype) <= MAX_COLUMNS:
        # A conversion may have flattened one of them.
        for (_, ours), (_, theirs) in zip(columns(x), columns(y), strict=True):
            differs |= unequal(ours, theirs)
        return differs
    for name in x.dtype.names or ():
        field = unequal(x[name], y[name])
        differs |= field.any(axis=tuple(range(x.ndim, field.ndim)))
    return differs


def _objects(x: Values, y: Values) -> Values:
    pairs = zip(x.astype(object).flat, y.astype(object).flat, strict=True)
    return np.fromiter((_object_differs(*pair) for pair in pairs), bool, x.size).reshape(x.shape)


def _object_differs(x: Any, y: Any) -> bool:
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return x.shape != y.shape or bool(unequal(x, y).any())
    if isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        return True
    return bool(_as_bytes(x) != _as_bytes(y))


def _as_bytes(value: Any) -> Any:
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def show_value(value: Values) -> str:
    item = value[()]
    if isinstance(item, str | bytes):
        return repr(value.astype(object)[()])
    return (
        f"nan (0x{value.tobytes().hex()})"
        if value.dtype.kind == "f" and item != item
        else str(item)
    )
