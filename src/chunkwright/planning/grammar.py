"""The one grammar of chunks, shards, reads and ratios, as people type them or pass them."""

import math
import numbers
import operator
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import suggestion
from chunkwright.model.units import parse_size
from chunkwright.planning.variable import Variable

Key = str | int
"""A dimension's name or an axis number. Digits are a number unless they are a name."""

AXIS_NUMBER = re.compile(r"-?[0-9]{1,9}")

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


@frozen
class Lengths:
    """Numbers by dimension or by axis, as an option gave them."""

    option: str
    """The argument that gave them, for errors."""
    items: tuple[tuple[Key, int], ...]
    rank: int | None = None
    """They were given as a shape, and concern only arrays of this rank."""

    def __str__(self) -> str:
        if self.rank is not None:
            return "x".join(str(length) for _, length in self.items)
        return ",".join(f"{key}={length}" for key, length in self.items)

    def on(self, variable: Variable) -> dict[int, int]:
        """The number for each axis of `variable` that is named."""
        if self.rank not in (None, len(variable.spec.shape)):
            return {}
        found: dict[int, int] = {}
        for key, length in self.items:
            for axis in _axes(key, variable):
                if found.setdefault(axis, length) != length:
                    raise OptionError(
                        f"{self.option} gives axis {axis} of {variable.name!r} twice, "
                        f"as {found[axis]} and as {length}. Give it once."
                    )
        return found

    def unknown(self, variables: Sequence[Variable]) -> list[Key]:
        """The names and axis numbers that none of `variables` has."""
        return [key for key, _ in self.items if not any(_axes(key, each) for each in variables)]

    def without(self, keys: Sequence[Key]) -> "Lengths":
        return replace(self, items=tuple(item for item in self.items if item[0] not in keys))

    def check(self, variables: Sequence[Variable]) -> None:
        """Refuse a name or a rank that no array has, since it would silently do nothing."""
        ranks = sorted({len(each.spec.shape) for each in variables})
        present = f"The arrays have rank {' or '.join(map(str, ranks))}."
        if self.rank is not None and self.rank not in ranks:
            raise OptionError(
                f"{self.option}={self} is for arrays of rank {self.rank}, and there are none. "
                f"{present} Give one length for each axis, or name the dimensions."
            )
        for key in self.unknown(variables):
            if isinstance(key, int) or AXIS_NUMBER.fullmatch(key):
                raise OptionError(
                    f"{self.option} names axis {key}, which no array has. "
                    f"{present} Axes are counted from 0; a shape is written like 24x50x50."
                )
            raise OptionError(
                f"{self.option} names the unknown dimension {key!r}. {_hint(key, variables)}"
            )


def _axes(key: Key, variable: Variable) -> list[int]:
    if isinstance(key, str):
        if key in variable.spec.dims or not AXIS_NUMBER.fullmatch(key):
            return [axis for axis, dim in enumerate(variable.spec.dims) if dim == key]
        key = int(key)
    rank = len(variable.spec.shape)
    return [key % rank] if -rank <= key < rank else []


def _hint(key: str, variables: Sequence[Variable]) -> str:
    names = list(dict.fromkeys(d for each in variables for d in each.spec.dims if d is not None))
    if not names:
        return "The arrays have no dimension names: use axis numbers, counted from 0."
    folded = key.casefold()
    if len(words := key.split()) > 1 and set(words) <= set(names):
        return f"Did you mean {','.join(words)!r}?"
    # "lat" for "latitude", or the reverse, is the commonest slip, and too unlike for difflib.
    near = [name for name in names if folded and name.casefold().startswith(folded)]
    near += [name for name in names if len(name) > 2 and folded.startswith(name.casefold())]
    near += [name for name in names if folded in name.casefold().split("_")]
    return f"Did you mean {near[0]!r}?" if near else suggestion(key, names, "dimensions")


class Pattern(NamedTuple):
    """One kind of read or append, and how often it happens."""

    lengths: Lengths
    weight: float = 1.0


def is_auto(chunks: Any) -> bool:
    """Whether `chunks` leaves the shape to us: it is "auto" or, as in h5py, True."""
    return chunks is True or (isinstance(chunks, str) and chunks.strip().lower() == "auto")


def parse_shape(value: Any, option: str, *, rank: int = 1) -> Lengths:
    """Chunks or shards: a mapping, a tuple, "time=-1,lat=10", "time/1460" or "100x10x10".

    One bare number is the length of each of `rank` axes.
    """
    if isinstance(value, str):
        text = _bare(value)
        if _BOX.fullmatch(text) or _LIST.fullmatch(text):
            bare = re.fullmatch(_NUMBER, value.translate(_MINUS).strip())
            return _positional(re.findall(_NUMBER, text) * (rank if bare else 1), option)
        return _named(_items(text, option, alone=None), option)
    if isinstance(value, Mapping):
        return _named(value.items(), option)
    return _positional([value] * rank if isinstance(value, numbers.Real) else value, option)


def parse_ratio(value: Any) -> Lengths:
    """Read a ratio like a shape, but refuse 2.0, as the tools do whose ratios these are."""
    if isinstance(value, str):
        value = value.replace(":", ",") if re.fullmatch(r"[-0-9\s:]+", value) else value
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
    """Read how often a read or an append happens."""
    return parse_number(value, "a weight", "3 or 0.5")


def parse_tolerance(value: Any) -> float:
    """Read a share, given as 0.2 or as "20%"."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return parse_tolerance(value.strip()[:-1].replace("%", "?")) / 100
    return parse_number(value, "tolerance", "0.2 or 20%")


def parse_number(value: Any, what: str, example: str) -> float:
    """Read a number that is not negative. `what` and `example` go into an error."""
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
    if hasattr(number, "__index__") and not isinstance(number, bool):
        with suppress(TypeError):  # Every array has the method, but only an integer answers it.
            number = operator.index(number)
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
    """Whether it is like "24,50,50": too large for axis numbers, or with one twice."""
    numbers = re.findall(_NUMBER, text) if _LIST.fullmatch(text) else []
    large = any(len(number.lstrip("+-")) > 1 for number in numbers)
    return len(numbers) > 1 and (large or len(set(numbers)) < len(numbers))


def _bare(text: str) -> str:
    """Strip the brackets that come along when a tuple or a dict is pasted."""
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
    listed = isinstance(values, Iterable) and getattr(values, "ndim", 1) == 1
    if isinstance(values, bytes | set | frozenset) or not listed:
        raise WrongTypeError(
            f"{option} must be a mapping such as {{'time': -1}}, a tuple or text, not {values!r}."
        )
    lengths = [parse_length(n, f"{option} for axis {axis}") for axis, n in enumerate(values)]
    return Lengths(option, tuple(enumerate(lengths)), rank=len(lengths))
