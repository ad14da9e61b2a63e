"""Files that hold one step each, and give its place in a scalar coordinate.

Their arrays lack the joined dimension, and gain it with a length of one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from chunkwright.formats.convert.specs import is_valueless
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import join, split

Attrs = Mapping[str, Mapping[str, Any]]
"""The attributes of a file's objects, by path."""

BOUNDS_ATTRS = ("bounds", "climatology")
_AUXILIARY_ATTRS = (*BOUNDS_ATTRS, "coordinates", "grid_mapping", "quantization")
_T = TypeVar("_T")


def is_step(specs: Mapping[str, ArraySpec], dim: str | int) -> bool:
    """Whether a file has `dim` only as a scalar."""
    if any(dim in spec.dims for spec in specs.values()):
        return False
    return any(split(path)[1] == dim and not spec.shape for path, spec in specs.items())


def is_index(path: str, spec: ArraySpec) -> bool:
    """Whether it is the coordinate of its own dimension."""
    return spec.dims == (split(path)[1],)


def coordinate_paths(specs: Mapping[str, ArraySpec], attrs: Attrs) -> set[str]:
    """The arrays that only describe others: coordinates, bounds and grid mappings."""
    named = named_by(attrs, _AUXILIARY_ATTRS)
    return {path for path, spec in specs.items() if path in named or is_index(path, spec)}


def stacked_paths(specs: Mapping[str, ArraySpec], attrs: Attrs, dim: str) -> list[str]:
    """The data, the coordinate of `dim`, and their bounds."""
    coordinates = coordinate_paths(specs, attrs)
    stacked = {path for path in specs if split(path)[1] == dim or path not in coordinates}
    stacked |= {path for path, owner in named_by(attrs, BOUNDS_ATTRS).items() if owner in stacked}
    return [path for path, spec in specs.items() if path in stacked and not is_valueless(spec)]


def named_by(attrs: Attrs, names: tuple[str, ...]) -> dict[str, str]:
    """The paths that attributes of these names point to, each with that of an object that does."""
    return {
        join(split(path)[0], word.rstrip(":")): path
        for path, each in attrs.items()
        for name in names
        if isinstance(words := each.get(name), str)
        for word in words.split()
    }


def with_axis(spec: ArraySpec, axis: int, dim: str | None) -> ArraySpec:
    """The spec of a step's array once it has gained the dimension."""
    return replace(
        spec,
        shape=inserted(spec.shape, axis, 1),
        chunks=inserted(spec.chunks, axis, 1) if spec.chunks else None,
        shards=inserted(spec.shards, axis, 1) if spec.shards else None,
        dims=inserted(spec.dims, axis, dim),
        maxshape=inserted(spec.maxshape, axis, 1),
        encoding=None,
    )


def replaced(items: tuple[_T, ...], axis: int, item: _T) -> tuple[_T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def removed(items: tuple[_T, ...], axis: int) -> tuple[_T, ...]:
    return (*items[:axis], *items[axis + 1 :])


def inserted(items: tuple[_T, ...], axis: int, item: _T) -> tuple[_T, ...]:
    return (*items[:axis], item, *items[axis:])
