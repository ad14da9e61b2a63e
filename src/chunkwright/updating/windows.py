"""The stretch of an array that an update writes, as a source and a target of the same shape.

A window ends on the borders of the archive's chunks or shards. So the engine copies it as it would
a whole array, and encodes each chunk once.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.errors import BusyError, ReadOnlyError
from chunkwright.model.backing import Backing, ChunkBacking, Encoded, Layout, RegionBacking
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box
from chunkwright.model.tree import Tree
from chunkwright.model.types import Coords, Shape, Values
from chunkwright.updating.matching import Match
from chunkwright.updating.placing import Positions
from chunkwright.views.concat.steps import replaced


class Run(NamedTuple):
    """Steps that lie together in the new data and in the archive."""

    source: int
    start: int
    stop: int


def runs_of(positions: Positions) -> list[Run]:
    """The runs of the steps that have a position, in the archive's order."""
    steps = np.flatnonzero(positions >= 0)
    steps = steps[np.argsort(positions[steps])]
    breaks = np.flatnonzero((np.diff(steps) != 1) | (np.diff(positions[steps]) != 1)) + 1
    groups = [group for group in np.split(steps, breaks) if len(group)]
    return [Run(int(g[0]), int(positions[g[0]]), int(positions[g[-1]]) + 1) for g in groups]


def along(box: Box, axis: int, start: int, stop: int) -> Box:
    """`box` with another range on one axis."""
    return Box(replaced(box.start, axis, start), replaced(box.stop, axis, stop))


@frozen
class Window:
    """Some steps of one array as they are to be: those of `runs` new, and the others as before."""

    match: Match
    axis: int
    start: int
    runs: tuple[Run, ...]
    old_shape: Shape
    layout: Layout
    """It has the window's shape, the archive's type, and the chunks of the new data."""

    @property
    def new_steps(self) -> int:
        return sum(run.stop - run.start for run in self.runs)

    def values(self, archive: Tree, threads: int, source: Tree) -> Backing:
        """The window's values. `archive` reads the last commit."""
        return _Merged(self, archive, source, Workers(threads))

    def target(self, backing: Backing) -> Backing:
        """The window's place in the grown array."""
        if isinstance(backing, ChunkBacking):
            return _ChunkWindow(self, backing)
        assert isinstance(backing, RegionBacking)
        return _RegionWindow(self, backing)

    def in_array(self, box: Box) -> Box:
        return box.moved_by(replaced((0,) * len(box.start), self.axis, self.start))


class _Merged(RegionBacking):
    whole_boxes, in_file = True, False

    def __init__(self, window: Window, archive: Tree, source: Tree, workers: Workers) -> None:
        self._window, self._archive, self._workers = window, archive, workers
        self._new = open_access(source.backing(window.match.path), workers)
        self.label, self.layout = self._new.label, window.layout

    def read(self, box: Box, out: Values) -> None:
        window, axis = self._window, self._window.axis
        box = window.in_array(box)
        first, last = box.start[axis], box.stop[axis]
        runs = [run for run in window.runs if run.start < last and first < run.stop]
        if sum(min(run.stop, last) - max(run.start, first) for run in runs) < last - first:
            kept = box & Box.whole(window.old_shape)
            self._old.read_box(kept, kept.of(out, box.start))
        for run in runs:
            shift = run.source - run.start
            own = along(box, axis, max(run.start, first) + shift, min(run.stop, last) + shift)
            corner = replaced(box.start, axis, first + shift)
            for part, values, _ in window.match.pieces(self._new, own):
                part.of(out, corner)[...] = values

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")

    @cached_property
    def _old(self) -> Access:
        access = open_access(self._archive.backing(self._window.match.path), self._workers)
        if access.layout.shape != self._window.old_shape:
            raise BusyError(f"{access.label} was resized during the update. Run it again.")
        return access


class _ChunkWindow(ChunkBacking):
    def __init__(self, window: Window, inner: ChunkBacking) -> None:
        self._inner, self.label, self.pipeline = inner, inner.label, inner.pipeline
        self.layout = replace(inner.layout, shape=window.layout.shape)
        self.remote, self.takes_masks = inner.remote, inner.takes_masks
        self.concurrent_stores = inner.concurrent_stores
        corner = window.in_array(Box.whole(self.layout.shape)).start
        self._first = np.array(corner, np.int64) // self.layout.chunks

    def fetch(self, coords: Coords) -> Encoded:
        return self._inner.fetch(coords + self._first)

    def store(self, coords: Coords, chunks: Encoded) -> None:
        self._inner.store(coords + self._first, chunks)

    def store_batches(self, batches: Iterable[tuple[Coords, Encoded]]) -> None:
        self._inner.store_batches((coords + self._first, chunks) for coords, chunks in batches)

    def stored(self) -> Coords:
        coords = self._inner.stored() - self._first
        return coords[((coords >= 0) & (coords < self.layout.grid.counts)).all(axis=1)]


class _RegionWindow(RegionBacking):
    def __init__(self, window: Window, inner: RegionBacking) -> None:
        self._window, self._inner, self.label = window, inner, inner.label
        self.layout = replace(inner.layout, shape=window.layout.shape)

    def read(self, box: Box, out: Values) -> None:
        self._inner.read(self._window.in_array(box), out)

    def write(self, box: Box, values: Values) -> None:
        self._inner.write(self._window.in_array(box), values)
