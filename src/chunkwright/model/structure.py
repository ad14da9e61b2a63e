"""Where two trees differ in their objects, or two arrays in their axes. No value is read."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Entry

Structure: TypeAlias = Mapping[str, ArraySpec | Entry]
"""By path, the spec of each array, and the entry of all else."""


class Mismatch(NamedTuple):
    """One way in which two trees differ in structure at `path`."""

    path: str
    aspect: Literal["kind", "link", "dims", "shape"]
    first: object
    """That aspect in the first tree. A kind is None where the tree has no such path."""
    second: object


def mismatches(
    first: Structure, second: Structure, free_axes: Mapping[str, int]
) -> Iterator[Mismatch]:
    """Compare two structures. An array may have any length along its axis in `free_axes`."""
    for path in {**first, **second}:
        x, y = first.get(path), second.get(path)
        kinds = [each and (each.kind if isinstance(each, Entry) else "array") for each in (x, y)]
        if kinds[0] != kinds[1]:
            yield Mismatch(path, "kind", *kinds)
        elif isinstance(x, ArraySpec) and isinstance(y, ArraySpec):
            yield from axis_mismatches(path, x, y, free_axis=free_axes.get(path))
        elif isinstance(x, Entry) and isinstance(y, Entry) and x.link != y.link:
            yield Mismatch(path, "link", x.link, y.link)


def axis_mismatches(
    path: str,
    x: ArraySpec,
    y: ArraySpec,
    *,
    free_axis: int | None = None,
    same_name: Callable[[int], bool] | None = None,
) -> Iterator[Mismatch]:
    """Compare two arrays' dimension names, and then their shapes.

    `same_name` is asked about each axis whose two names differ, and can let that pass.
    """
    renamed = (axis for axis, same in enumerate(map(operator.eq, x.dims, y.dims)) if not same)
    if len(x.dims) != len(y.dims) or not all(same_name and same_name(axis) for axis in renamed):
        yield Mismatch(path, "dims", x.dims, y.dims)
    lengths = [[n for axis, n in enumerate(each.shape) if axis != free_axis] for each in (x, y)]
    if lengths[0] != lengths[1] or x.null != y.null:
        yield Mismatch(path, "shape", *("null" if each.null else each.shape for each in (x, y)))
