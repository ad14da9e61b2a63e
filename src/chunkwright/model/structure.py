"""Where two arrays differ in their axes. No value is read."""

import operator
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from chunkwright.model.spec import ArraySpec


class Mismatch(NamedTuple):
    """One way in which two arrays at `path` differ in their axes."""

    path: str
    aspect: Literal["dims", "shape"]
    first: object
    second: object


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
