"""The one encoder of values as JSON, and the notes that bring back what JSON loses."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chunkwright.errors import WrongTypeError
from chunkwright.model.dtypes import decode_text, encode_text, is_fixed_utf8, is_text
from chunkwright.model.types import Values


class NotJson(Exception):
    """JSON has nothing like the value: a reference, a record, a complex number."""


def to_json(value: Any, *, strict: bool = True) -> Any:
    """`value` in the types of JSON.

    Strict is for copies of attributes, which notes must be able to restore: NaN and the
    infinities become words, text reads as netCDF4 shows it, and dates and records are refused.
    Otherwise, as in zarr-python, NaN stays a number; dates become text, and records lists.

    A float32 becomes the double that equals it, so that unpacking gives the same numbers.
    """
    match value:
        case np.ndarray() | np.generic():
            return _array_to_json(np.asanyarray(value), strict)
        case None | bool() | int():
            return value
        case float() if math.isfinite(value) or not strict:
            return value
        case float():
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        case str() if strict:
            return str(value if (raw := raw_text(value)) is None else decode_text(raw))
        case str():
            return value
        case bytes():
            return str(decode_text(value)) if strict else value.decode()
        case list() | tuple():
            return [to_json(each, strict=strict) for each in value]
        case Mapping():
            return {key: to_json(each, strict=strict) for key, each in value.items()}
    if strict and is_null(value) and (value.dtype.kind in "biuf" or is_text(value.dtype)):
        return "" if is_text(value.dtype) else []
    if not strict and hasattr(value, "tolist"):
        return to_json(value.tolist(), strict=False)
    raise NotJson(f"JSON has no {type(value).__name__}")


def _array_to_json(values: Values, strict: bool) -> Any:
    kind = values.dtype.kind
    # Python has no number for a long double, so `tolist` would give it back as it is.
    if values.dtype.type in (np.longdouble, np.clongdouble) or (strict and kind in "cmMV"):
        raise NotJson(f"JSON has no {values.dtype.name}")
    items = (values.astype(str) if kind in "mM" else values).tolist()
    return items if kind in "biuf" and is_finite(values) else to_json(items, strict=strict)


def json_text(value: Any, label: str) -> str:
    """A user's `value` as JSON text. `label` names it in an error."""
    try:
        return json.dumps(to_json(value, strict=False))
    except (NotJson, TypeError, ValueError, RecursionError) as error:
        raise WrongTypeError(
            f"cannot store {label}: it is kept as JSON, and {error}. "
            "Convert it to numbers, text, lists or dictionaries."
        ) from None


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
    """Whether no NaN and no infinity lies anywhere in `value`."""
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_finite, value))
    values = np.asarray(value)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def type_to_note(value: Any) -> str | None:
    """The type of a value, unless its JSON would be read as that type anyway.

    "U5" stands for 5 bytes that are marked as UTF-8.
    """
    if is_fixed_utf8(value):
        return f"U{max(value.dtype.itemsize, 1)}"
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
