"""One spelling for units that are written in several ways. Nothing is ever converted."""

import re
from functools import lru_cache
from typing import Any

_SPELLINGS = {
    "degrees_north": "degrees?(_north|_?N)",
    "degrees_east": "degrees?(_east|_?E)",
    "K": "[Kk]elvins?|deg_?K|degrees?_K",
    "degC": "(degrees?_)?[Cc]elsius|deg_C|degrees?_C|\N{DEGREE SIGN}C",
    "m": "met(er|re)s?",
    "s": "sec|seconds?",
    "day": "d|days",
    "%": "percent",
}
_NAME = "[A-Za-z_%\N{DEGREE SIGN}]+"
_POWER = rf"({_NAME})(?:(?:\^|\*\*)?(-?[0-9]))?"
_PRODUCT = re.compile(rf"{_POWER}(?:(?: +|[.*]){_POWER})*(?: */ *{_POWER})*")
"""Readers differ on what follows a divisor, as in "kg/m2 s", so such units are left alone."""


def usual_spelling(units: Any) -> Any:
    """Write a product of powers as CF does, so "m/s" and "m s**-1" both become "m s-1"."""
    return _respelled(units) if isinstance(units, str) else units


@lru_cache(256)
def _respelled(units: str) -> str:
    if not _PRODUCT.fullmatch(units.strip()):
        return units
    words = []
    for number, factors in enumerate(units.split("/")):
        for name, digits in re.findall(_POWER, factors):
            usual = (each for each, others in _SPELLINGS.items() if re.fullmatch(others, name))
            power = int(digits or 1) * (-1 if number else 1)
            words.append(f"{next(usual, name)}{'' if power == 1 else power}")
    return " ".join(words)
