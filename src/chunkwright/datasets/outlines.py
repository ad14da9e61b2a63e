"""The form of a cell that is no regular array: None, or lists that are uneven or hold None.

Such a cell's values are stored in the smallest array that holds them, each at its own index. Its
outline tells which of them count, depth first: `NONE`; or `ARRAY` and then a shape; or the length
of a list and then the outline of each member.
"""

from collections.abc import Iterator
from typing import Any

from chunkwright.geometry.types import Shape

NONE = -1
ARRAY = -2


def of_empty_lists(shape: Shape) -> list[int]:
    """The outline of lists such as `[[], []]`, which have a shape but no values."""
    return [shape[0], *of_empty_lists(shape[1:]) * shape[0]] if shape else []


def rebuilt(outline: list[int], values: Any) -> Any:
    """The cell itself. Raises ValueError if the outline does not fit `values`."""
    codes = iter(outline)
    try:
        cell = _member(codes, values, ())
    except (StopIteration, IndexError, TypeError, RecursionError):
        raise ValueError(outline) from None
    if next(codes, None) is not None:
        raise ValueError(outline)
    return cell


def _member(codes: Iterator[int], values: Any, index: tuple[int, ...]) -> Any:
    code = next(codes)
    if code >= 0:
        return [_member(codes, values, (*index, place)) for place in range(code)]
    if code == NONE:
        return None
    shape = tuple([next(codes) for _ in range(getattr(values, "ndim", 0) - len(index))])
    array = values[(*index, *map(slice, shape))]
    if code != ARRAY or getattr(array, "shape", ()) != shape:
        raise ValueError(code)
    return array
