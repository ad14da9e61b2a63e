"""Attribute values to and from strict JSON, which has no types, no NaN and no infinity."""

import math
from typing import Any

import numpy as np

from chunkwright.formats.netcdf.model import decode_text


class NotJson(Exception):
    """JSON has nothing like the value: a reference, a record, a complex number."""


def to_json(value: Any) -> Any:
    """A float32 becomes the double that equals it, so that unpacking gives the same numbers."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufSUTO":
            raise NotJson
        value = value.tolist()
    match value:
        case None | bool() | int():
            return value
        case str():
            return str(value)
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


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_finite, value))
    values = np.asarray(value)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def type_to_note(value: Any) -> str | None:
    """The type of a numeric value, unless its JSON would be read as that type anyway."""
    if not is_finite(value) and isinstance(value, float):
        return "f8"
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iuf":
        return None
    name = value.dtype.str[1:]
    return None if name in ("i8", "f8") and value.size and is_finite(value) else name


def with_type(value: Any, dtype: str | np.dtype[Any]) -> Any:
    """A JSON value in a numeric type, or as it is if that type would not hold it exactly."""
    try:
        with np.errstate(all="ignore"):
            typed = np.array(value, object).astype(dtype)
        return typed[()] if to_json(typed) == to_json(value) else value
    except (ValueError, TypeError, OverflowError, NotJson):
        return value
