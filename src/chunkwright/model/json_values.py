"""Attribute values to and from strict JSON, which has no types, no NaN and no infinity."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkwright.model.dtypes import decode_text, encode_text, is_text


class NotJson(Exception):
    """JSON has nothing like the value: a reference, a record, a complex number."""


def to_json(value: Any) -> Any:
    """A float32 becomes the double that equals it, so that unpacking gives the same numbers."""
    if is_null(value):
        if value.dtype.kind not in "biuf" and not is_text(value.dtype):
            raise NotJson
        return "" if is_text(value.dtype) else []
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufSUTO":
            raise NotJson
        value = value.tolist()
    match value:
        case None | bool() | int():
            return value
        case str():
            return str(value if (raw := raw_text(value)) is None else decode_text(raw))
        case bytes():
            return str(decode_text(value))
        case float() if math.isfinite(value):
            return value
        case float():
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        case list() | tuple():
            return [to_json(each) for each in value]
        case dict():
            return {key: to_json(each) for key, each in value.items()}
    raise NotJson


def is_null(value: Any) -> bool:
    """Whether it is h5py's `Empty`: an attribute that has a type but no shape."""
    return getattr(value, "shape", ()) is None


def raw_text(text: str) -> bytes | None:
    """The bytes behind text that was read from what is not UTF-8, or None for all other text."""
    if text.isascii():
        return None
    try:
        raw = encode_text(text)
    except UnicodeEncodeError:
        return None
    return None if raw.decode(errors="ignore") == text else raw


def bytes_to_note(value: Any) -> Any:
    """Text or lists of it with each byte as one character, or None if `to_json` loses nothing."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "SO":
        return None
    cells = np.array(value, object) if isinstance(value, np.ndarray | str | bytes) else value
    texts = cells.ravel().tolist() if isinstance(cells, np.ndarray) else cells
    if not isinstance(texts, list) or not all(isinstance(each, str | bytes) for each in texts):
        return None
    if not any(
        raw_text(each) if isinstance(each, str) else to_json(each).encode() != each
        for each in texts
    ):
        return None
    noted = [(raw_text(t) or t.encode() if isinstance(t, str) else t) for t in texts]
    spelled = np.array([each.decode("latin-1") for each in noted], object)
    return spelled.reshape(np.shape(cells)).tolist()


def with_bytes(value: Any, noted: Any) -> Any:
    """The bytes that were noted for a JSON value, unless it has changed since."""
    try:
        raw = _each(noted, lambda text: text.encode("latin-1"))
    except (AttributeError, UnicodeEncodeError):
        return value
    return raw if to_json(raw) == value else value


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [_each(item, change) for item in value] if isinstance(value, list) else change(value)


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_finite, value))
    values = np.asarray(value)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def type_to_note(value: Any) -> str | None:
    """The type of a value, unless its JSON would be read as that type anyway."""
    if is_null(value) or (isinstance(value, np.ndarray) and not value.size):
        return "O" if value.dtype.hasobject else str(value.dtype.str[1:])
    if isinstance(value, np.ndarray | np.bytes_) and value.dtype.kind == "S":
        return f"S{max(value.dtype.itemsize, 1)}"
    if not is_finite(value) and isinstance(value, float):
        return "f8"
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iuf":
        return None
    name = value.dtype.str[1:]
    return None if name in ("i8", "f8") and value.size and is_finite(value) else name


def with_type(value: Any, dtype: str | np.dtype[Any]) -> Any:
    """A JSON value in a NumPy type, or as it is if that type would not hold it exactly."""
    try:
        cells = value
        if np.dtype(dtype).kind == "S":
            cells = _each(value, lambda text: text.encode() if isinstance(text, str) else text)
        with np.errstate(all="ignore"):
            typed = np.array(cells, object).astype(dtype)
        return typed[()] if to_json(typed) == to_json(value) else value
    except (ValueError, TypeError, OverflowError, NotJson):
        return value
