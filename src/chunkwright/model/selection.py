"""A NumPy index, reduced to ranges and points, and cut into the parts that chunks hold.

The engine fills or drains a *gathered* array. It has a leading axis of points if the index has
any arrays, then one ascending axis for each axis of the array that is indexed by a range.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkwright.errors import DataError, SelectionError, WrongTypeError
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Coord, Shape, Values

Indices = np.ndarray[tuple[Any, ...], np.dtype[np.int64]]

Cut = tuple[int, slice, slice]
"""Along one axis: a chunk, the selected cells in it, and their places among all selected."""


@dataclass(slots=True)
class Selection:
    """The cells that an index picks, and the shape that NumPy gives them."""

    ranges: dict[int, range]
    """By axis. An integer is a range of one; a range may run backwards."""
    points: dict[int, Indices]
    """By axis: flat, not negative, and all of one length."""
    range_shape: Shape
    """What the ranges and any `None` give to the result."""
    point_shape: Shape | None
    """The shape to which the index arrays broadcast; None if there are none."""
    point_position: int
    """Where NumPy puts `point_shape` among the axes of `range_shape`."""
    scalar: bool

    @property
    def shape(self) -> Shape:
        at = self.point_position
        return (*self.range_shape[:at], *(self.point_shape or ()), *self.range_shape[at:])

    @property
    def gathered_shape(self) -> Shape:
        lengths = tuple(map(len, self.ranges.values()))
        return (len(next(iter(self.points.values()))), *lengths) if self.points else lengths

    @property
    def box(self) -> Box | None:
        """The selected cells, if they are exactly a box."""
        spans = self.ranges.values()
        if self.points or any(abs(span.step) != 1 and len(span) > 1 for span in spans):
            return None
        start = [span[0 if span.step > 0 else -1] if span else 0 for span in spans]
        return Box.at(start, [len(span) for span in spans])

    def allocate(self, dtype: np.dtype[Any]) -> tuple[Values, Values]:
        """A new result, and the same memory seen as the gathered array."""
        if self.point_shape is None:
            result = np.empty(self.range_shape, dtype)
            return result, self._ascending(result)
        points_first = np.empty((*self.point_shape, *self.range_shape), dtype)
        result = np.moveaxis(points_first, *self._point_axes())
        return result, self._ascending(points_first) if result.size else result

    def gather(self, values: Values, label: str) -> Values:
        """`values` broadcast to the selection, and seen as the gathered array."""
        shape, given = self.shape, values.shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values[0, ...]
        try:
            values = np.broadcast_to(values, shape)
        except ValueError:
            raise DataError(
                f"cannot write values of shape {given} to a selection of shape {shape} in "
                f"{label}. Reshape the values, or change the index."
            ) from None
        if self.point_shape is not None:
            values = np.moveaxis(values, *reversed(self._point_axes()))
        return self._ascending(values) if values.size else values

    def _point_axes(self) -> tuple[range, range]:
        rank = len(self.point_shape or ())
        return range(rank), range(self.point_position, self.point_position + rank)

    def _ascending(self, points_first: Values) -> Values:
        gathered = points_first.reshape(self.gathered_shape)
        steps = [1 if span.step > 0 else -1 for span in self.ranges.values()]
        if -1 in steps:
            gathered = np.flip(
                gathered, tuple(at - len(steps) for at, step in enumerate(steps) if step < 0)
            )
        return gathered


def select(key: Any, shape: Shape, label: str) -> Selection:
    """Resolve any NumPy index against `shape`. `label` names the array in an error."""
    terms = [_term(term, label) for term in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(term is Ellipsis for term in terms)
    spare = len(shape) - sum(map(_axes_taken, terms))
    if spare < 0 or ellipses > 1:
        cause = "more than one ellipsis" if ellipses > 1 else f"{len(shape) - spare} indices"
        raise SelectionError(f"cannot index {label}, of shape {shape}, with {cause}")
    if not ellipses:
        terms.append(Ellipsis)

    ranges: dict[int, range] = {}
    arrays: dict[int, Indices] = {}
    array_shapes: list[Shape] = []
    range_shape: list[int] = []
    advanced: list[tuple[int, int]] = []  # Place in the key, and place in the result.
    axis = 0
    for place, term in enumerate(terms):
        if term is None:
            range_shape.append(1)
        elif term is Ellipsis or isinstance(term, slice):
            for _ in range(spare if term is Ellipsis else 1):
                ranges[axis] = _range(term, shape[axis], label)
                range_shape.append(len(ranges[axis]))
                axis += 1
        else:
            advanced.append((place, len(range_shape)))
            if isinstance(term, int):
                _check_bounds(term, term, axis, shape, label)
                ranges[axis] = range(term % shape[axis], term % shape[axis] + 1)
            elif term.dtype == bool:
                arrays.update(enumerate(_mask_points(term, axis, shape, label), axis))
                array_shapes.append((int(np.count_nonzero(term)),))
            else:
                arrays[axis] = term
                array_shapes.append(term.shape)
            axis += _axes_taken(term)

    if not array_shapes:
        return Selection(ranges, {}, tuple(range_shape), None, 0, not (range_shape or ellipses))
    point_shape = _broadcast(array_shapes, label)
    points = {a: _points(indices, point_shape, a, shape, label) for a, indices in arrays.items()}
    adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    position = advanced[0][1] if adjacent else 0
    return Selection(ranges, points, tuple(range_shape), point_shape, position, False)


def _term(term: Any, label: str) -> Any:
    if term is None or term is Ellipsis or type(term) in (int, slice):
        return term
    if isinstance(term, np.integer):
        return int(term)
    try:
        array = np.asarray(term)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind in "iu":
        return array if array.ndim else int(array)
    if array.dtype == bool:
        return array
    if array.size == 0 and not isinstance(term, np.ndarray):
        return array.astype(np.int64)
    if hasattr(term, "__index__") and not isinstance(term, np.ndarray):
        return operator.index(term)
    raise SelectionError(
        f"cannot index {label} with {term!r:.60}. Use integers, slices, an ellipsis, None, "
        "or arrays of integers or booleans."
    )


def _axes_taken(term: Any) -> int:
    if term is None or term is Ellipsis:
        return 0
    return term.ndim if isinstance(term, np.ndarray) and term.dtype == bool else 1


def _range(term: Any, length: int, label: str) -> range:
    try:
        return range(length) if term is Ellipsis else range(*term.indices(length))
    except TypeError:
        raise WrongTypeError(f"cannot index {label} with {term}: use integers or None") from None
    except ValueError:
        raise DataError(f"cannot index {label} with {term}: the step cannot be zero") from None


def _check_bounds(low: int, high: int, axis: int, shape: Shape, label: str) -> None:
    if low < -shape[axis] or high >= shape[axis]:
        raise SelectionError(
            f"index {low if low < -shape[axis] else high} is out of bounds for axis {axis} "
            f"of {label}, which has length {shape[axis]}"
        )


def _mask_points(mask: Values, axis: int, shape: Shape, label: str) -> tuple[Indices, ...]:
    covered = shape[axis : axis + mask.ndim]
    if mask.shape != covered:
        raise SelectionError(
            f"a mask of shape {mask.shape} does not match {label}, which has shape {covered} "
            f"from axis {axis}"
        )
    return mask.nonzero() if mask.ndim else ()


def _broadcast(shapes: list[Shape], label: str) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise SelectionError(
            f"index arrays of shapes {', '.join(map(str, shapes))} do not broadcast together, "
            f"in an index of {label}. For every combination of them, use numpy.ix_."
        ) from None


def _points(indices: Values, point_shape: Shape, axis: int, shape: Shape, label: str) -> Indices:
    if not math.prod(point_shape):
        return np.empty(0, np.int64)
    low = int(indices.min())
    _check_bounds(low, int(indices.max()), axis, shape, label)
    indices = indices.astype(np.int64, copy=False)
    if low < 0:
        indices = indices % shape[axis]
    return np.broadcast_to(indices, point_shape).ravel()


class Part(NamedTuple):
    """The selected cells of one chunk.

    `gathered[outer]` is `chunk.transpose(axis_order(selection))[inner]`.
    """

    coord: Coord
    inner: tuple[Any, ...]
    outer: tuple[Any, ...]


def axis_order(selection: Selection) -> tuple[int, ...]:
    """The axes in gathered order: point axes first, where NumPy leaves the points."""
    return (*selection.points, *selection.ranges)


def parts(selection: Selection, grid: Grid) -> Iterator[Part]:
    """One part for each chunk that holds a selected cell. Repeated points keep their order."""
    places = np.argsort(axis_order(selection)).tolist()
    cuts = [list(cut(span, grid.chunks[axis])) for axis, span in selection.ranges.items()]
    for group in _point_groups(selection.points, grid):
        for chosen in itertools.product(*cuts):
            indices, inner, outer = zip(*chosen, strict=True) if chosen else ((), (), ())
            coord = group.coord + indices
            yield Part(tuple([coord[i] for i in places]), group.inner + inner, group.outer + outer)


def narrowed(part: Part, order: Shape, grid: Grid) -> tuple[Box, tuple[Any, ...]]:
    """The smallest box around a part's cells, and the `inner` that finds them in it."""
    start, stop = [0] * len(order), [0] * len(order)
    inner: list[Any] = []
    for axis, term in zip(order, part.inner, strict=True):
        if isinstance(term, slice):
            first, end = term.start, term.stop
            inner.append(slice(None, None, term.step))
        else:
            first, end = int(term.min()), int(term.max()) + 1
            inner.append(term - first)
        corner = part.coord[axis] * grid.chunks[axis]
        start[axis], stop[axis] = corner + first, corner + end
    return Box(tuple(start), tuple(stop)), tuple(inner)


def merged(unit: Shape, selection: Selection, most_cells: int) -> Shape:
    """`unit`, multiplied along the axes where the selection skips no unit.

    The selected cells of a block have at most `most_cells` around them, if those of a unit do.
    """
    block, extents = list(unit), list(unit)
    for axis, span in selection.ranges.items():
        extents[axis] = min(abs(span[-1] - span[0]) + 1, unit[axis])
    for axis, span in reversed(selection.ranges.items()):
        if abs(span.step) <= unit[axis]:
            room = most_cells // (math.prod(extents) // extents[axis])
            block[axis] *= max(room // unit[axis], 1)
            extents[axis] = min(abs(span[-1] - span[0]) + 1, block[axis])
    return tuple(block)


def cut(span: range, chunk: int) -> Iterator[Cut]:
    """Split a range of cells at the borders of chunks of length `chunk`, in ascending order."""
    span = span if span.step > 0 else span[::-1]
    done = 0
    while done < len(span):
        index, first = divmod(span[done], chunk)
        count = min(-(-(chunk - first) // span.step), len(span) - done)
        last = first + (count - 1) * span.step
        yield index, slice(first, last + 1, span.step), slice(done, done + count)
        done += count


def _point_groups(points: dict[int, Indices], grid: Grid) -> Iterator[Part]:
    if not points:
        yield Part((), (), ())
        return
    owners = [indices // grid.chunks[axis] for axis, indices in points.items()]
    counts = [grid.counts[axis] for axis in points]
    total = math.prod(counts)
    if total < 2**63:
        # One narrow key lets NumPy use its radix sort.
        owners = [np.ravel_multi_index(owners, counts).astype(np.min_scalar_type(total))]
    order = np.lexsort(owners[::-1])
    changes = np.logical_or.reduce([np.diff(owner[order]) != 0 for owner in owners])
    starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
    coords = [(cells[order[starts]] // grid.chunks[a]).tolist() for a, cells in points.items()]
    inner = [cells[order] % grid.chunks[axis] for axis, cells in points.items()]
    bounds = itertools.pairwise([*starts.tolist(), len(order)])
    for coord, (a, b) in zip(zip(*coords, strict=True), bounds, strict=True):
        yield Part(coord, tuple([cells[a:b] for cells in inner]), (order[a:b],))
