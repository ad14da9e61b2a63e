"""The dimensions and variables of a dataset, without its values."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkwright.errors import OptionError, WrongTypeError
from chunkwright.model.messages import suggestion
from chunkwright.model.types import Shape


class Declaration(NamedTuple):
    """A variable as a `Schema` is given it."""

    dims: tuple[str, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True, init=False)
class Schema:
    """A dataset that need not exist yet, to plan for.

        Schema(dims={"time": 8760, "lat": 721}, variables={"t2m": (("time", "lat"), "f4")})

    `coords` has the form of `variables`; coordinates do not count towards a chunk's size.
    `unlimited` names the dimensions that grow. `chunks` gives the present chunk length of each
    dimension, for a plan to compare with; a dimension that it leaves out is whole.
    """

    dims: dict[str, int]
    variables: dict[str, Declaration]
    coords: dict[str, Declaration]
    unlimited: frozenset[str]
    chunks: dict[str, int] | None

    def __init__(
        self,
        dims: Mapping[str, int],
        variables: Mapping[str, Any],
        *,
        coords: Mapping[str, Any] | None = None,
        unlimited: Collection[str] = (),
        chunks: Mapping[str, int] | None = None,
    ) -> None:
        lengths = {name: _length(name, n, 0) for name, n in _items(dims, "dims")}
        object.__setattr__(self, "dims", lengths)
        for field, given in (("variables", variables), ("coords", coords or {})):
            checked = {name: self._variable(name, value) for name, value in _items(given, field)}
            object.__setattr__(self, field, checked)
        object.__setattr__(self, "unlimited", frozenset(self._known(unlimited, "unlimited")))
        if chunks is not None:
            self._known(dict(_items(chunks, "chunks")), "chunks")
            chunks = {
                name: max(lengths[name], 1) if n == -1 else _length(name, n, 1)
                for name, n in chunks.items()
            }
        object.__setattr__(self, "chunks", chunks)

    def shape(self, name: str) -> Shape:
        """The shape of a variable or a coordinate."""
        variable = self.variables[name] if name in self.variables else self.coords[name]
        return tuple(self.dims[dim] for dim in variable.dims)

    def _variable(self, name: str, value: Any) -> Declaration:
        try:
            dims, dtype = (value["dims"], value["dtype"]) if isinstance(value, Mapping) else value
            dims, dtype = (dims,) if isinstance(dims, str) else tuple(dims), np.dtype(dtype)
        except (TypeError, ValueError, KeyError) as error:
            raise WrongTypeError(
                f"variable {name!r} must be its dimensions and a dtype, "
                f"such as (('time', 'lat'), 'f4'), not {value!r}."
            ) from error
        return Declaration(self._known(dims, f"variable {name!r}"), dtype)

    def _known(self, names: Iterable[str], owner: str) -> tuple[str, ...]:
        names = (names,) if isinstance(names, str) else tuple(names)
        for name in names:
            if name not in self.dims:
                hint = suggestion(name, self.dims, "dimensions")
                raise OptionError(f"{owner} names {name!r}, which is not in dims. {hint}")
        return names


def _items(mapping: Mapping[str, Any], argument: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise WrongTypeError(f"{argument} must be a mapping by name, not {mapping!r}.")
    return mapping.items()


def _length(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise OptionError(
            f"dimension {name!r} needs a whole number of at least {least}, not {value!r}."
        )
    return int(value)
