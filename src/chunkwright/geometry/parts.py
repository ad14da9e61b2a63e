"""A selection, cut into the parts that single chunks hold."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from chunkwright.geometry.grid import Box, Grid
from chunkwright.geometry.selection import Indices, Selection
from chunkwright.geometry.types import Coord, Shape

Cut = tuple[int, slice, slice]
"""Along one axis: a chunk, the selected cells in it, and their places among all selected."""


class Part(NamedTuple):
    """`gathered[outer]` is `chunk.transpose(axis_order(selection))[inner]`."""

    coord: Coord
    inner: tuple[Any, ...]
    outer: tuple[Any, ...]


def axis_order(selection: Selection) -> tuple[int, ...]:
    """Point axes first, which is where NumPy then leaves the points."""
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
