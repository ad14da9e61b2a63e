"""Sets of chunk positions, as arrays with one position to a row."""

import numpy as np

from chunkwright.geometry.grid import Grid
from chunkwright.geometry.types import Coords, Shape, Values


def group_rows(keys: Coords) -> list[Values]:
    """The row numbers of each distinct row of `keys`, the groups in row-major order."""
    if not keys.size:
        return [np.arange(len(keys))] if len(keys) else []
    order = np.lexsort(keys.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)


def distinct(coords: Coords) -> Coords:
    """Each row once, in row-major order."""
    if not coords.size:
        return coords[:1]
    coords = coords[np.lexsort(coords.T[::-1])]
    return coords[np.concatenate([[True], np.diff(coords, axis=0).any(axis=1)])]


def overlapped(coords: Coords, grid: Grid, chunks: Shape) -> Coords:
    """The chunks of shape `chunks` that share a cell with those of `grid` at `coords`."""
    for axis, (length, old, new) in enumerate(zip(grid.shape, grid.chunks, chunks, strict=True)):
        first = coords[:, axis] * old // new
        counts = (np.minimum((coords[:, axis] + 1) * old, length) - 1) // new - first + 1
        coords = np.repeat(coords, counts, axis=0)
        coords[:, axis] = np.repeat(first - np.cumsum(counts) + counts, counts)
        coords[:, axis] += np.arange(len(coords))
        coords = distinct(coords)
    return coords


def without(coords: Coords, others: Coords) -> Coords:
    """The rows of `coords` that `others` lacks. Neither repeats a row."""
    if not coords.size or not len(others):
        return coords[: 0 if len(others) else None]
    both = np.concatenate([others, coords])
    order = np.lexsort(both.T[::-1])
    first = np.concatenate([[True], np.diff(both[order], axis=0).any(axis=1)])
    found: Coords = both[order[first & (order >= len(others))]]
    return found
