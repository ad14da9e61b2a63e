"""Read shapes, reads and ratios as people type them or pass them."""

import math
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.planning.lengths import Key, Lengths
from chunkwright.units import parse_size

_MINUS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_WHOLE = ("-1", "all", "full", "none", ":")
_LONGEST = 2**62
_NUMBER = r"[-+]?[0-9][0-9_]*"
_CROSS = r"\s*[x*\N{MULTIPLICATION SIGN}]\s*"
_BOX = re.compile(rf"{_NUMBER}(?:{_CROSS}{_NUMBER})+", re.IGNORECASE)
_LIST = re.compile(rf"{_NUMBER}(?:(?:\s*[,;]\s*|\s+){_NUMBER})*\s*,?")
# A colon or a slash may be part of a name, so it separates only if a length, or nothing, follows.
_ITEM = re.compile(r"(.*)=(.*)|(.*)[:/]\s*([-+]?[0-9][0-9_.e]*|)", re.DOTALL)
_SPACED = re.compile(r"([=/]\s*-?[0-9]+)\s+(?=[^\s,;=/]+\s*[=/])")
_THOUSANDS = re.compile(r"[=/:]\s*([0-9]{1,3},[0-9]{3})\s*(?:$|[,;])")


class Pattern(NamedTuple):
    """One kind of read or append, and how often it happens."""

    lengths: Lengths
    weight: float = 1.0


def parse_shape(value: Any, option: str) -> Lengths:
    """Chunks or shards: a mapping, a tuple, "time=-1,lat=10", "time/1460" or "100x10x10"."""
    if isinstance(value, str):
        text = _bare(value)
        if _BOX.fullmatch(text) or _LIST.fullmatch(text):
            return _positional(re.findall(_NUMBER, text), option)
        return _named(_items(text, option, alone=None), option)
    if isinstance(value, Mapping):
        return _named(value.items(), option)
    return _positional([value] if isinstance(value, numbers.Real) else value, option)


def parse_ratio(value: Any) -> Lengths:
    """Like a shape, but 2.0 is refused, as it is by the tools whose ratios these are."""
    if isinstance(value, str):
        return parse_shape(re.sub(r"^[-0-9\s:]+$", _commas, value), "ratio")
    for ratio in value.values() if isinstance(value, Mapping) else ():
        if not isinstance(ratio, numbers.Integral):
            raise OptionError(f"a ratio must be an integer, at least 1 or -1, not {ratio!r}.")
    return parse_shape(value, "ratio")


def parse_patterns(values: Any, option: str, *, alone: int) -> list[Pattern]:
    """One read or append, or several. A dimension named with no length has the length `alone`."""
    if values is None:
        return []
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        values = [values]
    return [_pattern(value, option, alone) for value in values]


def parse_weight(value: Any) -> float:
    return parse_number(value, "a weight", "3 or 0.5")


def parse_tolerance(value: Any) -> float:
    if isinstance(value, str) and value.strip().endswith("%"):
        return parse_tolerance(value.strip()[:-1].replace("%", "?")) / 100
    return parse_number(value, "tolerance", "0.2 or 20%")


def parse_number(value: Any, what: str, example: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= 1e15:
        comma = isinstance(value, str) and "," in value
        hint = " Write a decimal point, not a comma." if comma else ""
        raise OptionError(
            f"{what} must be a number that is not negative, such as {example}, not {value!r}.{hint}"
        )
    return number


def parse_sizes(value: Any) -> tuple[int, int]:
    """The ends of a range, from a pair or "64KiB..4MiB". One size is both ends."""
    ends = re.split(r"\.\.|\sto\s|(?<=[0-9bB\s])-", value) if isinstance(value, str) else value
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        return parse_size(value), parse_size(value)
    low, high = parse_size(ends[0]), parse_size(ends[1])
    if isinstance(value, str) and low < 1000 <= high and re.fullmatch(r"[0-9.\s]+", ends[0]):
        raise OptionError(f"size={value!r} is ambiguous: give a unit for each end of the range.")
    if low > high:
        raise OptionError(f"size={value!r} runs backwards: give the smaller size first.")
    return low, high


def parse_length(value: Any, what: str) -> int:
    """A whole number of at least 1, or -1. None is -1, as it is to xarray and dask."""
    whole = value is None or (isinstance(value, slice) and value == slice(None))
    number = _from_text(value) if isinstance(value, str) else -1 if whole else value
    if isinstance(number, numbers.Real) and not isinstance(number, bool):
        length: Any = number
        if length == -1 or (1 <= length <= _LONGEST and length == int(length)):
            return int(length)
    raise OptionError(
        f"{what} must be a whole number of at least 1, or -1 for the whole length, not {value!r}."
    )


def _from_text(value: str) -> float:
    text = unicodedata.normalize("NFKC", value).strip().lower()
    if text in _WHOLE:
        return -1
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return math.nan


def _commas(match: re.Match[str]) -> str:
    return match[0].replace(":", ",")


def _pattern(value: Any, option: str, alone: int) -> Pattern:
    if isinstance(value, str):
        text, at, weight = value.rpartition("@") if "@" in value else (value, "", "")
        text = _bare(text)
        if _BOX.fullmatch(text) or _lists_lengths(text):
            lengths = parse_shape(text, option)
        else:
            lengths = _named(_items(text, option, alone=alone), option)
        return Pattern(lengths, parse_weight(weight) if at else 1.0)
    if isinstance(value, numbers.Integral):
        return Pattern(_named([(value, alone)], option))
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return Pattern(_named([(name, alone) for name in value], option))
    return Pattern(parse_shape(value, option))


def _lists_lengths(text: str) -> bool:
    """Such as "24,50,50", which cannot be axis numbers: no array has so many, or one twice."""
    numbers = re.findall(_NUMBER, text) if _LIST.fullmatch(text) else []
    large = any(len(number.lstrip("+-")) > 1 for number in numbers)
    return len(numbers) > 1 and (large or len(set(numbers)) < len(numbers))


def _bare(text: str) -> str:
    """Without the brackets that come along when a tuple or a dict is pasted."""
    text = text.translate(_MINUS).strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]", "{}") else text


def _items(text: str, option: str, *, alone: int | None) -> list[tuple[str, str | int]]:
    if grouped := _THOUSANDS.search(text):
        raise OptionError(
            f"{option}={text!r} is ambiguous: a comma separates dimensions, "
            f"so write {grouped[1].replace(',', '')} for {grouped[1]}."
        )
    items: list[tuple[str, str | int]] = []
    for item in filter(None, map(str.strip, re.split("[,;]", _SPACED.sub(r"\1,", text)))):
        if match := _ITEM.fullmatch(item):
            # To nccopy, "time/" is the whole of time.
            items.append((match[1], match[2]) if "=" in item else (match[3], match[4] or -1))
        elif alone is not None:
            items.append((item, alone))
        else:
            raise OptionError(
                f"{option}={text!r} gives no number for {item!r}. "
                "Write it like time=-1,lat=10 or like 100x10x10."
            )
    if not items:
        raise OptionError(f"{option} is empty. Name a dimension, or give an axis number.")
    return [(name.strip().strip("'\""), length) for name, length in items]


def _named(items: Iterable[tuple[Any, Any]], option: str) -> Lengths:
    lengths: dict[Key, int] = {}
    for name, length in items:
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            raise WrongTypeError(f"{option}: {name!r} is neither a name nor an axis number.")
        key = name if isinstance(name, str) else int(name)
        if key in lengths:
            raise OptionError(f"{option} names {key!r} twice. Give it once.")
        lengths[key] = parse_length(length, f"{option} for {key!r}")
    return Lengths(option, tuple(lengths.items()))


def _positional(values: Any, option: str) -> Lengths:
    if isinstance(values, bytes | set | frozenset) or not isinstance(values, Iterable):
        raise WrongTypeError(
            f"{option} must be a mapping such as {{'time': -1}}, a tuple or text, not {values!r}."
        )
    lengths = [parse_length(n, f"{option} for axis {axis}") for axis, n in enumerate(values)]
    return Lengths(option, tuple(enumerate(lengths)), rank=len(lengths))
