"""What to take from sources, and how to put them together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field, fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, get_args

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import suggestion
from chunkwright.storage.locations import StorageOptions

if TYPE_CHECKING:
    from chunkwright.views.rounding.accuracy import Accuracy

LIMITS = ("max_error", "keepbits")
"""The keywords that make an `accuracy`."""

Overlap: TypeAlias = Literal["refuse", "first", "last", "keep"]
Varying: TypeAlias = Literal["refuse", "first", "repeat"]


@frozen
class SourceOptions:
    """The options that every job takes with its sources. All but the last are its keywords."""

    variables: tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    sel: Mapping[str, Any] = field(default_factory=dict)
    isel: Mapping[str | int, Any] = field(default_factory=dict)
    concat: str | int | None = None
    stack: str | None = None
    labels: str | None = None
    overlap: Overlap = "refuse"
    varying: Varying = "refuse"
    coord_tolerance: float = 0.0
    follow_links: bool = False
    storage_options: StorageOptions | None = field(default=None, repr=False)
    accuracy: "Accuracy | None" = None

    def __post_init__(self) -> None:
        for name, choices in (("overlap", get_args(Overlap)), ("varying", get_args(Varying))):
            if (value := getattr(self, name)) not in choices:
                raise OptionError(
                    f"{name}={value!r} is not understood. Choose one of {', '.join(choices)}."
                )
        tolerance: object = self.coord_tolerance
        if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
            raise OptionError(f"coord_tolerance={tolerance!r} must be a number, 0 or more.")
        if self.variables is not None and not self.variables:
            raise OptionError("variables (--vars) is empty. Name some, or leave it out for all.")
        if self.labels is not None and self.stack is None:
            raise OptionError("labels are for a new dimension. Name it with stack (--stack).")

    @classmethod
    def take(cls, *keywords: dict[str, Any]) -> Self:
        """Remove the source options from a job's keywords, and parse them. None is the default."""
        names = [*(each.name for each in fields(cls)), *LIMITS]
        taken = [(name, each.pop(name)) for each in keywords for name in names if name in each]
        given = {name: value for name, value in taken if value is not None}
        for name in given.keys() & {"variables", "drop"}:
            given[name] = _names(given[name], name)
        if given.keys() & {"sel", "isel"}:
            from chunkwright.views.select.grammar import parse_isel, parse_sel

            given["sel"] = parse_sel(given.get("sel", {}))
            given["isel"] = parse_isel(given.get("isel", {}))
        if given.keys() & {*LIMITS}:
            from chunkwright.views.rounding.accuracy import Accuracy

            given["accuracy"] = Accuracy.parse(*(given.pop(name, None) for name in LIMITS))
        return cls(**given)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any], job: str) -> Self:
        """Parse the keywords that a job does not know itself, which must all be source options."""
        options = cls.take(others := dict(keywords))
        for name in others:
            known = [*(each.name for each in fields(cls)[:-1]), *LIMITS]
            hint = suggestion(name, known, "options of sources")
            raise WrongTypeError(f"{job} has no option {name!r}. {hint}")
        return options

    @property
    def as_is(self) -> Self:
        """The same, for a file that is to be opened with nothing selected, combined or rounded."""
        whole = replace(self.exact, variables=None, drop=(), sel={}, isel={})
        return replace(whole, concat=None, stack=None, labels=None)

    @property
    def exact(self) -> Self:
        """The same, with nothing rounded."""
        return replace(self, accuracy=None)

    @property
    def selects(self) -> bool:
        return self.variables is not None or bool(self.drop or self.sel or self.isel)

    @property
    def joins(self) -> bool:
        return self.concat is not None or self.stack is not None


def _names(given: Any, option: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise OptionError(f"{option}={given!r:.60} is not understood. Give a list of names.")
    return names
