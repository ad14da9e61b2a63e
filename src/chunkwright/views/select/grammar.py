"""Read `sel` and `isel`, as text from the command line or as the mappings that xarray takes."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from chunkwright.errors import OptionError

_EXAMPLES = {"sel": "time=1991..1992,lat=40..60", "isel": "level=0:10:2"}


def parse_sel(given: Any) -> dict[str, Any]:
    """By coordinate: a label, a list of labels, or a slice of two. Only it can tell their type."""
    return {str(name): wanted for name, wanted in _parse(given, "sel", _labels).items()}


def parse_isel(given: Any) -> dict[str | int, Any]:
    """By dimension or axis number: an integer, a list of integers, or a slice."""
    return {
        int(name) if str(name).removeprefix("-").isdecimal() else name: wanted
        for name, wanted in _parse(given, "isel", _positions).items()
    }


def _parse(given: Any, option: str, read: Callable[[Any], Any]) -> dict[Any, Any]:
    parsed = {}
    for name, value in given.items() if isinstance(given, Mapping) else _pairs(given, option):
        if name in parsed:
            raise OptionError(f"{option} names {name!r} twice. Give it one range, or one list.")
        try:
            parsed[name] = read(value)
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"{option} of {name!r} is not understood: {value!r:.60} {error}. Write it as in "
                f"{_EXAMPLES[option]}."
            ) from None
    return parsed


def _pairs(given: Any, option: str) -> list[tuple[str, Any]]:
    """Split "a=1,2,b=3". A word with no name goes on with the list before it."""
    texts = list(given) if isinstance(given, list | tuple) else [given]
    pairs: list[tuple[str, list[str]]] = []
    for text in texts:
        words = text.replace("\N{MINUS SIGN}", "-").split(",") if isinstance(text, str) else [""]
        if "=" not in words[0]:
            raise OptionError(
                f"{option}={text!r:.60} names no dimension. Write it as in {_EXAMPLES[option]}."
            )
        for word in filter(str.strip, words):
            name, named, value = word.partition("=")
            if named:
                pairs.append((name.strip(), [value.strip()]))
            else:
                pairs[-1][1].append(word.strip())
    return [(name, values if len(values) > 1 else values[0]) for name, values in pairs]


def _labels(value: Any) -> Any:
    if isinstance(value, str) and ".." in value:
        if "..." in value or value.count("..") > 1:
            raise ValueError("has more dots than the two between the ends of a range")
        return slice(*(end.strip() or None for end in value.split("..")))
    if isinstance(value, slice):
        _slice(slice(value.step, None, value.step))
        return value
    if isinstance(value, tuple):
        raise ValueError("could be a range or two labels, so give a slice or a list")
    if (items := _items(value)) is None:
        if value is None or (isinstance(value, str) and not value):
            raise ValueError("is no label")
        return np.asarray(value)[()] if hasattr(value, "ndim") else value
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise ValueError("is a mask, so give np.flatnonzero(mask) to isel")
    if any(isinstance(item, slice) or (isinstance(item, str) and ".." in item) for item in items):
        raise ValueError("is a list with a range in it (decimals take a point, not a comma)")
    return items


def _positions(value: Any) -> Any:
    if isinstance(value, str) and value.count(":") in (1, 2):
        value = slice(*(end.strip() or None for end in value.split(":")))
    if isinstance(value, slice):
        return _slice(value)
    if (items := _items(value)) is None:
        return _integer(value)
    return [_integer(item) for item in items]


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return None
    if hasattr(value, "ndim") and not (value := np.asarray(value)).ndim:
        return None
    if not (items := list(value)):
        raise ValueError("is empty")
    return items


def _slice(value: slice) -> slice:
    ends = [None if end is None else _integer(end) for end in (value.start, value.stop, value.step)]
    if ends[2] == 0:
        raise ValueError("has a step of zero")
    return slice(*ends)


def _integer(value: Any) -> int:
    try:
        if not isinstance(value, bool | np.bool_):
            return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        pass
    raise ValueError("is not made of whole numbers")
