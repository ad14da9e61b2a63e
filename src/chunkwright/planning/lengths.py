"""A number for some dimensions: how chunks, shards, reads and ratios are all given."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from chunkwright.errors import OptionError
from chunkwright.messages import suggestion
from chunkwright.planning.subject import Subject

Key = str | int
"""A dimension's name or an axis number. Digits are a number unless they are a name."""

AXIS_NUMBER = re.compile(r"-?[0-9]{1,9}")


@dataclass(frozen=True, slots=True)
class Lengths:
    option: str
    """The argument that gave them, for errors."""
    items: tuple[tuple[Key, int], ...]
    rank: int | None = None
    """They were given as a shape, and concern only arrays of this rank."""

    def __str__(self) -> str:
        if self.rank is not None:
            return "x".join(str(length) for _, length in self.items)
        return ",".join(f"{key}={length}" for key, length in self.items)

    def on(self, subject: Subject) -> dict[int, int]:
        """The number for each axis of `subject` that is named."""
        if self.rank not in (None, len(subject.shape)):
            return {}
        found: dict[int, int] = {}
        for key, length in self.items:
            for axis in _axes(key, subject):
                if found.setdefault(axis, length) != length:
                    raise OptionError(
                        f"{self.option} gives axis {axis} of {subject.name!r} twice, "
                        f"as {found[axis]} and as {length}. Give it once."
                    )
        return found

    def unknown(self, subjects: Sequence[Subject]) -> list[Key]:
        return [key for key, _ in self.items if not any(_axes(key, each) for each in subjects)]

    def without(self, keys: Sequence[Key]) -> "Lengths":
        return replace(self, items=tuple(item for item in self.items if item[0] not in keys))

    def check(self, subjects: Sequence[Subject]) -> None:
        """Refuse a name or a rank that no array has, since it would silently do nothing."""
        ranks = sorted({len(each.shape) for each in subjects})
        if self.rank is not None and self.rank not in ranks:
            raise OptionError(
                f"{self.option}={self} is for arrays of rank {self.rank}, and there are none. "
                f"{_ranks(ranks)} Give one length for each axis, or name the dimensions."
            )
        for key in self.unknown(subjects):
            if isinstance(key, int) or AXIS_NUMBER.fullmatch(key):
                raise OptionError(
                    f"{self.option} names axis {key}, which no array has. "
                    f"{_ranks(ranks)} Axes are counted from 0; a shape is written like 24x50x50."
                )
            raise OptionError(
                f"{self.option} names the unknown dimension {key!r}. {_hint(key, subjects)}"
            )


def _axes(key: Key, subject: Subject) -> list[int]:
    if isinstance(key, str):
        if key in subject.dims or not AXIS_NUMBER.fullmatch(key):
            return [axis for axis, dim in enumerate(subject.dims) if dim == key]
        key = int(key)
    rank = len(subject.shape)
    return [key % rank] if -rank <= key < rank else []


def _ranks(ranks: Sequence[int]) -> str:
    return f"The arrays have rank {' or '.join(map(str, ranks))}."


def _hint(key: str, subjects: Sequence[Subject]) -> str:
    names = list(dict.fromkeys(_names(subjects)))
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


def _names(subjects: Sequence[Subject]) -> Iterator[str]:
    return (dim for each in subjects for dim in each.dims if dim is not None)
