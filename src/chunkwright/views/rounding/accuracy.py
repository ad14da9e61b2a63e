"""The errors that a user allows, as `max_error` and `keepbits` spell them."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from chunkwright.cf.quantization import Rounding
from chunkwright.errors import OptionError
from chunkwright.model.frozen import frozen
from chunkwright.model.tree import join
from chunkwright.model.types import Values

_FOR_ALL = ("", "*", "default")
_NUMBER = r"\+?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_DECIMAL_COMMA = re.compile(r"(?:^|[=:,; ])\d+,\d+(?:[eE]-?\d+)? *%? *(?:[,;]|$)")
_ENTRY = re.compile(r"(?:(?P<name>.*?)\s*[=:]\s*)?(?P<value>[^=:]*)", re.S)
_EXAMPLES = {
    "max_error": "Give a number in the variable's own units, such as 0.01, or a share, such as "
    "1%; or one for each variable, such as t2m=0.01,tp=1%.",
    "keepbits": "Give a whole number from 1, such as 12; or one for each variable, such as "
    "t2m=12,tp=7.",
}


class Limit(NamedTuple):
    """The error that is allowed in each value."""

    kind: Literal["absolute", "share", "bits"]
    amount: float

    @property
    def share(self) -> float:
        return {"absolute": 0, "share": self.amount}.get(self.kind, 2 ** -(self.amount + 1))

    def rounding(self, dtype: np.dtype[Any]) -> Rounding | None:
        """The coarsest rounding within the limit, or None if it would leave that type as it is."""
        # The greatest power of two that is no more than the amount is 2 ** (exponent - 1).
        exponent, kind = math.frexp(self.amount)[1], np.finfo(dtype)
        if not self.amount:
            return None
        if self.kind == "absolute":
            step = 2.0 ** min(exponent, kind.maxexp - 2 - kind.nmant)
            return Rounding(step=step) if step > float(kind.smallest_subnormal) else None
        keepbits = int(self.amount) if self.kind == "bits" else max(-exponent, 1)
        return Rounding(keepbits=keepbits) if keepbits < kind.nmant else None

    def bound(self, values: Values) -> Values | float:
        """The most by which each of these doubles may change."""
        return self.amount if self.kind == "absolute" else np.abs(values) * self.share

    @property
    def option(self) -> str:
        """The words of the command line that ask for it."""
        return f"--keepbits {self.amount:g}" if self.kind == "bits" else f"--max-error {self}"

    def __str__(self) -> str:
        if self.kind == "bits":
            return f"{self.amount:g} bits"
        return f"{self.amount * 100:g}%" if self.kind == "share" else f"{self.amount:g}"


@frozen
class Accuracy:
    """The limits of a job."""

    limits: tuple[tuple[str, Limit], ...]
    """Each with the path of an array, or of a group for the arrays in it. The longest counts."""
    within: tuple[str, ...] = ("/",)
    """The arrays and groups that the job may change at all."""
    lenient: bool = False
    """A name may be absent, as the limits are for many files."""

    @classmethod
    def parse(cls, max_error: Any, keepbits: Any) -> Self | None:
        """From numbers, text or mappings by name. None if neither is given."""
        limits: dict[str, Limit] = {}
        for option, given in ("max_error", max_error), ("keepbits", keepbits):
            for name, value in () if given is None else _entries(given, option):
                path, limit = "/" if name in _FOR_ALL else join("/", name), _limit(value, option)
                if limits.setdefault(path, limit) != limit:
                    raise OptionError(
                        f"there are two limits for {'all variables' if path == '/' else repr(name)}"
                        f": {limits[path]} and {limit}. Give one, or name the variables of each."
                    )
        return cls(tuple(sorted(limits.items()))) if limits else None


def _entries(given: Any, option: str) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        if not all(isinstance(name, str) for name in given):
            raise _refusal(option, given, "its keys are not names")
        yield from ((name.strip(), value) for name, value in given.items())
    elif isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
        for each in given:
            yield from _entries(each, option)
    elif isinstance(given, str):
        yield from _spelled(given, option)
    else:
        yield "", given


def _spelled(given: str, option: str) -> Iterator[tuple[str, str]]:
    """The entries of "0.1,t2m=0.01,u,v=1%". As in NCO, names may share the value of the last."""
    text = given.translate({0xFEFF: None, 0x200B: None, 0xFF0C: ",", 0xFF1D: "="}).strip()
    text = text.strip("'\"\u2018\u2019\u201c\u201d")
    if option == "max_error" and _DECIMAL_COMMA.search(text):
        raise _refusal(option, given, "write a decimal point, as commas part the variables")
    # After a value, a space parts two entries as well.
    text = re.sub(rf"([=:]\s*{_NUMBER}(?:\s*%)?)\s+(?=[^\s=:,;]+\s*[=:])", r"\1,", text)
    waiting: list[str] = []
    words = [word for each in re.split("[,;\n]", text) if (word := each.strip())]
    for word in words:
        if not (entry := _ENTRY.fullmatch(word)):
            raise _refusal(option, given, f"{word!r} is no name with a value")
        if entry["name"] is not None:
            yield from ((name, entry["value"]) for name in (*waiting, entry["name"]))
            waiting = []
        elif waiting or word is words[-1] or re.fullmatch(rf"{_NUMBER}\s*%?", word):
            if re.match(r"[^\W\d]", word) and word is not words[-1]:
                waiting.append(word)
            else:
                yield "", word
        else:
            waiting.append(word)
    if waiting or not words:
        raise _refusal(option, given, f"{waiting[0]!r} has no value" if waiting else "it is empty")


def _limit(value: Any, option: str) -> Limit:
    if value is None:
        return Limit("absolute", 0)
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise _refusal(option, value, "it is no number")
    text = unicodedata.normalize("NFKC", value) if isinstance(value, str) else repr(float(value))
    text = text.replace("\u2212", "-").strip().removeprefix("\u00b1").removeprefix("+/-").strip()
    unit = "(?:bits?)?" if option == "keepbits" else "%?"
    if not (found := re.fullmatch(rf"({_NUMBER})\s*({unit})", text)):
        cause = "it is negative" if re.match(r"-[\d.]", text) else "it is no plain number"
        raise _refusal(option, value, cause)
    amount = Fraction(found[1]) if isinstance(value, str) else Fraction(float(value))
    if option == "keepbits":
        if amount.denominator != 1 or amount < 1:
            raise _refusal(option, value, "it is no count of bits")
        return Limit("bits", min(int(amount), 64))
    if found[2] and not amount < 100:
        raise _refusal(option, value, "a share must be less than 100%")
    amount = min(amount / 100 if found[2] else amount, Fraction(np.finfo("f8").max))
    nearest = float(amount)
    if nearest > amount and math.frexp(nearest)[0] == 0.5:
        nearest = math.nextafter(nearest, 0)  # Or it would allow a step that the text does not.
    return Limit("share" if found[2] else "absolute", nearest)


def _refusal(option: str, given: Any, cause: str) -> OptionError:
    flag = option.replace("_", "-")
    return OptionError(f"{option} (--{flag}) cannot be {given!r:.60}: {cause}. {_EXAMPLES[option]}")
