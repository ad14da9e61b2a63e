"""Sizes, counts and times, as people type and read them."""

import math
import numbers
import operator
import re
import unicodedata
from typing import Any

from chunkwright.errors import OptionError, WrongTypeError

KiB = 2**10
MiB = 2**20

_PREFIXES = [
    ("k", "kilo", "kibi"),
    ("m", "mega", "mebi"),
    ("g", "giga", "gibi"),
    ("t", "tera", "tebi"),
    ("p", "peta", "pebi"),
]
_FACTORS = {"": 1} | {
    spelling: base**power
    for power, (letter, decimal, binary) in enumerate(_PREFIXES, start=1)
    for spelling, base in ((letter, 1000), (decimal, 1000), (f"{letter}i", 1024), (binary, 1024))
}
_SIZE = re.compile(
    r"\+?(?P<number>(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*(?P<prefix>[a-z]*?)(?:bytes?|b)?",
    re.ASCII,
)
# One comma before three digits could be a decimal comma too, so it takes two to be sure.
_GROUPED = re.compile(r"\d{1,3}(?:(?:[ _']\d{3})+|(?:,\d{3}){2,}|,\d{3}(?=\.\d))(?![\d,])")
_LARGEST = 2**63 - 1


def parse_size(value: int | float | str, *, option: str = "size") -> int:
    """Bytes from a number or from text such as "100MB", "1.5 GiB" or "1e6".

    MB is 10**6 and MiB is 2**20, in any case. `option` names the argument in an error.
    """
    if isinstance(value, str):
        nbytes: float = _from_text(value, option)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        nbytes = value
    else:
        raise WrongTypeError(
            f"{option} must be a number of bytes or text such as '100MB', not {value!r}."
        )
    if not 1 <= nbytes <= _LARGEST:
        raise OptionError(f"{option}={value!r} is out of range: give a size from 1 byte to 9 EB.")
    return int(nbytes)


def _from_text(value: str, option: str) -> int:
    from decimal import Decimal

    text = unicodedata.normalize("NFKC", value).strip().lower()
    if grouped := _GROUPED.match(text):
        text = re.sub(r"\D", "", grouped[0]) + text[grouped.end() :]
    if re.match(r"\d+,\d+(?![\d,])", text):
        point, joined = value.replace(",", ".", 1), value.replace(",", "", 1)
        thousands = f" or {joined!r}" if re.match(r"\d+,\d{3}(?!\d)", text) else ""
        raise OptionError(
            f"{option}={value!r} is ambiguous: the comma could be a decimal point or could "
            f"separate thousands. Write {point!r}{thousands}."
        )
    match = _SIZE.fullmatch(text)
    if match is None:
        raise OptionError(
            f"{option}={value!r} is not a size. Give a positive number of bytes, "
            "or one with a unit, such as '100MB' or '1.5GiB'."
        )
    if match["prefix"] not in _FACTORS:
        raise OptionError(
            f"{option}={value!r} has an unknown unit. Use B, kB, MB, GB or TB (powers of 1000), "
            "or KiB, MiB, GiB or TiB (powers of 1024)."
        )
    nbytes: Decimal = Decimal(match["number"]) * _FACTORS[match["prefix"]]
    return int(min(nbytes, Decimal(_LARGEST + 1)))


def whole_number(option: str, value: Any, least: int = 0) -> int:
    """`value` as an int of at least `least`. `option` names it in an error."""
    if not hasattr(value, "__index__") or value < least:
        raise OptionError(
            f"{option}={value!r:.60} makes no sense. Give a whole number from {least}."
        )
    return operator.index(value)


def format_count(count: int, noun: str) -> str:
    """A count with its noun, such as "1 array" or "1,200 arrays"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(nbytes: float) -> str:
    """A size in three figures and a decimal unit, such as "1.05 MB"."""
    return _scaled(nbytes, [(f"{p}B", 1000) for p in ("", "k", "M", "G", "T", "P")], "EB")


def format_seconds(seconds: float) -> str:
    """A time in three figures and a fitting unit, such as "12.5 ms" or "1.5 h"."""
    if seconds == 0 or not math.isfinite(seconds):
        return f"{seconds:g} s"
    return _scaled(seconds * 1e6, [("us", 1000), ("ms", 1000), ("s", 60), ("min", 60)], "h")


def _scaled(amount: float, steps: list[tuple[str, int]], last: str) -> str:
    for unit, step in steps:
        if abs(float(f"{amount:.3g}")) < step:
            return f"{amount:.3g} {unit}"
        amount /= step
    return f"{amount:.3g} {last}" if abs(amount) < 999 else f"{amount:,.0f} {last}"
