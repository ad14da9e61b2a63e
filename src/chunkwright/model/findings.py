"""What a comparison or a check turns up, and the work that a format leaves to the engine."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from chunkwright.errors import CorruptError
from chunkwright.model.backing import Backing
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Cell, Coord, Values

Aspect: TypeAlias = Literal[
    "structure", "link", "shape", "type", "fill", "attribute", "values", "damage"
]

_SHOWN_CHARACTERS = 120


@frozen
class Difference:
    """One way in which two files differ, or one damaged part of a file."""

    path: str
    kind: Aspect
    message: str
    index: Cell | None = None
    """The first cell that differs, in row-major order, or the first cell of a damaged chunk."""
    chunk: Coord | None = None
    """The damaged chunk, counted in chunks."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class Note(NamedTuple):
    """Something that could not be looked at, and is no proof of a fault."""

    path: str
    message: str


class Readable(NamedTuple):
    """An array's values in a form that can be compared."""

    backing: Backing
    show: Callable[[Cell], str] | None = None
    """One value in words, where the backing gives only its bytes or a digest."""
    typed: Callable[[], Backing] | None = None
    """The values in their own type, in that same case."""


class ValuesToCompare(NamedTuple):
    """Two arrays of one shape whose values are yet to be compared."""

    path: str
    first: Readable
    second: Readable
    significant: Values | None = None
    """A mask for the bytes of one value, where some of its bits are only padding."""


class EqualValues(NamedTuple):
    """Two arrays so small that their values have been compared already."""

    nbytes: int


class ValuesToCheck(NamedTuple):
    """An array whose stored values are yet to be decoded."""

    path: str
    backing: Backing


Finding: TypeAlias = Difference | Note | ValuesToCompare | EqualValues | ValuesToCheck


def damage(path: str, error: CorruptError) -> Difference:
    """Report an error without its remedy, which is to run this very check."""
    return Difference(path, "damage", error.problem)


def contrast(path: str, kind: Aspect, subject: str, first: object, second: object) -> Difference:
    """The difference that `subject` has another value in each file."""
    return Difference(path, kind, f"{subject} is {both(first, second)}")


def both(first: object, second: object) -> str:
    """Two values in words, each with the file that has it."""
    return f"{_short(first)} in the first file and {_short(second)} in the second"


def only_in(path: str, kind: Aspect, subject: str, *, first: bool) -> Difference:
    """The difference that one file lacks `subject`."""
    return Difference(path, kind, f"{subject} is only in the {'first' if first else 'second'} file")


def _short(value: object) -> str:
    text = " ".join(str(value).splitlines())
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
