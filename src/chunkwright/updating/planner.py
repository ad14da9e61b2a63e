"""Make the plan of an update. It reads every value that could be refused, and writes nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkwright.cf.calendars import date_text
from chunkwright.cf.coding import Coding
from chunkwright.cf.encoding import counted
from chunkwright.copying.plan import Resources
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import problem_of
from chunkwright.engine.workers import Workers
from chunkwright.errors import DataError
from chunkwright.model.amending import Amendment
from chunkwright.model.copying import Blueprint
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, split
from chunkwright.model.types import Shape, Values
from chunkwright.model.units import MiB, format_count
from chunkwright.planning.strategy import Strategy
from chunkwright.storage.locations import is_remote
from chunkwright.updating.matching import (
    PIECE_NBYTES,
    Contents,
    GrowingAxis,
    Match,
    check_rest,
    difference,
    match_steps,
    slabs_of,
)
from chunkwright.updating.placing import Placer, Positions
from chunkwright.updating.report import UpdatedArray
from chunkwright.updating.rounding import roundings_for, warn_of_rounded_steps
from chunkwright.updating.windows import Run, Window, along, runs_of
from chunkwright.views.concat.steps import replaced
from chunkwright.views.options import SourceOptions

_ARITHMETIC_NBYTES = 10 * MiB
_TASK_NBYTES = MiB
"""Less is written sooner than a task can be sent to a cluster."""

_COVERAGE_END = "time_coverage_end"


class Write(NamedTuple):
    """A window, and how its values get there."""

    window: Window
    strategy: Strategy
    held_nbytes: int
    on_cluster: bool


@frozen
class ArrayUpdate:
    """All that changes in one array."""

    axis: int
    old_shape: Shape
    shape: Shape
    writes: tuple[Write, ...]
    attrs: Mapping[str, Any]
    """The attributes that would otherwise no longer be true."""
    converted: bool
    max_error: float

    @property
    def nbytes(self) -> int:
        return sum(write.window.layout.nbytes for write in self.writes)

    def report(self, path: str) -> UpdatedArray:
        shapes = self.old_shape, self.shape
        return UpdatedArray(path, *shapes, self.nbytes, self.converted, self.max_error)


class Steps(NamedTuple):
    """What becomes of the new steps along one axis."""

    length: int
    added: int
    replaced: int
    skipped: int


@frozen
class UpdatePlan:
    """Every decision about an update. It holds nothing open."""

    arrays: Mapping[str, ArrayUpdate]
    attrs: Mapping[str, Any]
    """Those of the root that change."""
    steps: Steps
    """Along the axis that changes most, if groups have their own."""
    fixed: Mapping[str, int]
    """The arrays whose axis must be made unlimited first, with that axis."""
    local: Resources
    amendment: Amendment
    """The record of a rounding that the archive did not have before."""


@frozen
class Planner:
    """Settles where the new steps go, and which stretches of the archive are written for them."""

    tree: Tree
    """The archive as its format gives it."""
    archive: Contents
    new: Contents
    options: SourceOptions
    local: Resources
    cluster: Resources | None

    def plan(self, axes: list[GrowingAxis]) -> UpdatePlan:
        archive, growing = self.archive, {p: at for axis in axes for p, at in axis.arrays.items()}
        archive.rounders, amendment = roundings_for(
            archive.tree, archive.attrs, growing, self.options.accuracy
        )
        matched = [match_steps(self.archive, self.new, axis, self.options) for axis in axes]
        check_rest(self.archive, self.new, axes, self.options)
        arrays: dict[str, ArrayUpdate] = {}
        fixed: dict[str, int] = {}
        all_steps = []
        for axis, (count, matches) in zip(axes, matched, strict=True):
            steps, updates = self._plan_axis(axis, count, matches)
            arrays |= updates
            all_steps.append(steps)
            if any(not self._can_grow(path, update) for path, update in updates.items()):
                fixed |= axis.arrays
        warn_of_rounded_steps(archive, self.new, [path for path in arrays if arrays[path].writes])
        steps = max(all_steps, key=lambda each: (each.added, each.replaced))
        ours, theirs = self.archive.attrs["/"].get(_COVERAGE_END), self._coverage_end(axes[0])
        later = steps.added and isinstance(ours, str) and isinstance(theirs, str) and theirs > ours
        attrs = {_COVERAGE_END: theirs} if later else {}
        return UpdatePlan(arrays, attrs, steps, fixed, self.local, amendment)

    def _coverage_end(self, axis: GrowingAxis) -> Any:
        """When the new data end: as they say, or else at their last step."""
        names = {axis.dim, *(split(path)[1] for path in axis.arrays)}
        said = self.new.attrs["/"].get(_COVERAGE_END)
        if said is not None and not names & {*self.options.sel, *self.options.isel}:
            return said
        if axis.coordinate is None or _COVERAGE_END not in self.archive.attrs["/"]:
            return None
        coding = counted(self.new.coding(axis.coordinate))
        if not ((units := coding.time_units) and units.reference):
            return None
        new = open_access(self.new.tree.backing(axis.coordinate))
        stored = new.read_box(Box.whole(new.layout.shape)).ravel()
        counts, absent = coding.decode(stored)
        last = units.instants(np.sort(counts[~absent])[-1:])
        return date_text(last[0], units.calendar) if last else None

    def _can_grow(self, path: str, update: ArrayUpdate) -> bool:
        spec = self.tree.spec(path)
        limit = spec.maxshape[update.axis]
        return spec.chunks is not None and (limit is None or limit >= update.shape[update.axis])

    def _plan_axis(
        self, axis: GrowingAxis, count: int, matches: Mapping[str, Match]
    ) -> tuple[Steps, dict[str, ArrayUpdate]]:
        positions, names = self._place(axis, count, matches)
        fresh = positions >= axis.length
        length, changed = axis.length + int(fresh.sum()), np.zeros(count, bool)
        updates = {}
        for path, match in matches.items():
            differs = np.zeros(count, bool)
            if path != axis.coordinate and self.options.overlap != "first":
                there = np.where(fresh, -1, positions)
                differs, size = self._compare(match, axis.arrays[path], there)
                if differs.any() and self.options.overlap == "refuse":
                    raise self._conflict(path, names(int(differs.argmax())), differs, size)
            changed |= differs
            if runs := runs_of(np.where(fresh | differs, positions, -1)):
                updates[path] = self._plan_array(match, axis.arrays[path], length, runs)
        added, replaced = length - axis.length, int(changed.sum())
        return Steps(length, added, replaced, count - added - replaced), updates

    def _place(
        self, axis: GrowingAxis, count: int, matches: Mapping[str, Match]
    ) -> tuple[Positions, Any]:
        """Each new step's position in the archive, and a function that names a step."""
        if self.options.overlap == "keep":
            return axis.length + np.arange(count), str
        if (path := axis.coordinate) is None:
            raise DataError(
                f"cannot update {self.archive.location!r}: {axis.dim!r} has no coordinate to tell "
                "which steps it has already. Give as dim (--dim) an array that labels the steps, "
                "or add every step unchecked with --overlap keep."
            )
        old, new = (open_access(side.tree.backing(path)) for side in (self.archive, self.new))
        stored: Values = np.empty(count, old.layout.dtype)
        for box, values, _ in matches[path].pieces(new, Box.whole((count,))):
            box.of(stored)[...] = values
        placer = Placer(old, matches[path].encoder.target, self.new.location)
        slack = matches[path].encoder.uncertainty(new.read_box(Box.whole(new.layout.shape)).ravel())
        positions = placer.place(stored, slack, self.options.overlap)
        return positions, lambda at: placer.name(stored[at:][:1])

    def _compare(self, match: Match, axis: int, positions: Positions) -> tuple[Values, float]:
        """Which of the steps at `positions` differ from the archive's, and by how much at most."""
        differs, most = np.zeros(len(positions), bool), 0.0
        if not (runs := runs_of(positions)):
            return differs, most
        shape, workers = self.archive.specs[match.path].shape, Workers(self.local.threads)
        old = open_access(self.archive.tree.backing(match.path), workers)
        new = open_access(self.new.tree.backing(match.path), workers)
        others = tuple(at for at in range(len(shape)) if at != axis)
        for window in self._windows(match, axis, shape[axis], runs):
            write = self._write(window, compares=True)
            blocks = Grid(window.layout.shape, write.strategy.block).pieces()
            for block in map(window.in_array, blocks):
                for run in window.runs:
                    box = block & along(block, axis, run.start, run.stop)
                    if not box.size:
                        continue
                    first = box.start[axis] + run.source - run.start
                    own = along(box, axis, first, first + box.shape[axis])
                    with old.using(write.strategy.threads):
                        ours = old.read_box(box)
                    for piece, values, _ in match.unrounded.pieces(new, own):
                        for part in slabs_of(piece.shape):
                            place = part.moved_by(piece.start)
                            pair = place.of(ours, own.start), part.of(values)
                            unequal, size = difference(*pair, match)
                            differs[place.slices[axis]] |= unequal.any(axis=others)
                            most = max(most, size)
                    del ours
        return differs, most

    def _conflict(self, path: str, step: str, differs: Values, size: float) -> DataError:
        amount = f", by up to {size:.3g}" if np.isfinite(size) else ""
        return DataError(
            f"cannot update {self.archive.location!r}: it has {path!r} at {step} already, and "
            f"{self.new.location!r} differs in {format_count(int(differs.sum()), 'step')} from "
            f"there{amount}. To replace them, use --overlap last; to keep the archive's, "
            "--overlap first. If they are other steps with the same label, give as --dim a "
            "coordinate that tells them apart, or add them all with --overlap keep."
        )

    def _plan_array(self, match: Match, axis: int, length: int, runs: list[Run]) -> ArrayUpdate:
        spec, attrs = self.archive.specs[match.path], self.archive.attrs[match.path]
        writes = tuple(map(self._write, self._windows(match, axis, length, runs)))
        error, changed = 0.0, {}
        known = np.ravel(attrs.get("actual_range", ()))
        ranged = len(known) == 2 and known.dtype.kind in "iuf" and spec.dtype.kind in "iuf"
        if ranged or not match.changes_nothing:
            coding = counted(match.encoder.target)
            if known.dtype.kind in "iu":  # A range of integers is that of the packed values.
                coding = replace(coding, scale=None, offset=None)
            error, ends = self._rehearse(match, axis, spec, runs, coding)
            if ranged and ends:
                ends = [*ends, *known.tolist()]
                holds = known.dtype.kind == "f" or known.dtype == coding.held
                dtype = known.dtype if holds else None
                wider = np.array([min(ends), max(ends)], dtype)
                changed = {} if sorted(known) == list(wider) else {"actual_range": wider}
        if error and match.encoder.narrows and match.rounder is None:
            warn(
                f"{match.path!r} in {self.new.location!r} is rounded to the archive's "
                f"{spec.dtype.name}, by up to {error:.2g}"
            )
        if not axis and "NROWS" in attrs:  # PyTables counts the rows of its tables.
            changed["NROWS"] = np.array(length)[()]
        shape, converted = replaced(spec.shape, axis, length), not match.changes_nothing
        return ArrayUpdate(axis, spec.shape, shape, writes, changed, converted, error)

    def _rehearse(
        self, match: Match, axis: int, spec: ArraySpec, runs: Sequence[Run], coding: Coding
    ) -> tuple[float, list[Any]]:
        """Convert all new values. Give the most that one is rounded, and the least and greatest."""
        new = open_access(self.new.tree.backing(match.path), Workers(self.local.threads))
        most, ends = 0.0, []
        for run in runs:
            box = along(Box.whole(spec.shape), axis, run.source, run.source + run.stop - run.start)
            for piece, stored, error in match.pieces(new, box):
                most = max(most, error)
                for part in slabs_of(piece.shape) if spec.dtype.kind in "iuf" else ():
                    values, absent = coding.decode(part.of(stored))
                    if len(values := values[~absent]):
                        ends += [values.min().item(), values.max().item()]
                        ends = [min(ends), max(ends)]
        return most, ends

    def _windows(self, match: Match, axis: int, length: int, runs: list[Run]) -> list[Window]:
        """Gather runs by the chunks or shards that they touch."""
        path = match.path
        old, new = (side.tree.backing(path).layout for side in (self.archive, self.new))
        unit, groups = old.write_unit[axis], list[tuple[int, int, list[Run]]]()
        for run in runs:
            start = run.start
            if run.stop > old.shape[axis]:
                # In netCDF an array may end before its dimension does, and the rest is written out.
                start = min(start, self.tree.own_shape(path)[axis])
            start, stop, members = start // unit * unit, -(-run.stop // unit) * unit, [run]
            while groups and groups[-1][1] >= start:
                before = groups.pop()
                start, members = min(start, before[0]), before[2] + members
            groups.append((start, min(stop, length), members))
        layout = replace(old, chunks=match.in_archive_order(new.chunks), shards=None, order=None)
        return [
            Window(
                match,
                axis,
                start,
                tuple(members),
                old.shape,
                replace(layout, shape=replaced(old.shape, axis, stop - start)),
            )
            for start, stop, members in groups
        ]

    def _write(self, window: Window, *, compares: bool = False) -> Write:
        path, layout = window.match.path, window.layout
        old, new = (Blueprint.of(side.tree.backing(path)) for side in (self.archive, self.new))
        large = layout.nbytes >= _TASK_NBYTES and not layout.dtype.hasobject
        # Workers send back encoded chunks, since only this process can stage them.
        encodes = old.pipeline is not None and old.layout.shards is None
        cluster = self.cluster if large and encodes and not compares else None
        resources, steps = cluster or self.local, layout.shape[window.axis]
        problem = problem_of(
            window.match.encoder.label,
            new._replace(layout=layout),
            old._replace(layout=replace(old.layout, shape=layout.shape)),
            layout.grid.count,
            sparse=False,
            spillable=bool(resources.scratch) and not compares and 2 * window.new_steps > steps,
        )
        # Only the new steps are decoded again when blocks cut across the new data's chunks.
        source = replace(problem.source, rate=problem.source.rate * steps / window.new_steps)
        problem = replace(
            problem,
            source=source,
            indexed=False,
            workers=resources.workers,
            returned=bool(cluster),
            remote_scratch=is_remote(resources.scratch or ""),
        )
        piece_nbytes = max(PIECE_NBYTES, new.layout.chunk_nbytes)
        held = resources.held_nbytes + min(2 * piece_nbytes, 2 * new.layout.nbytes)
        held += min(_ARITHMETIC_NBYTES, 80 * math.prod(layout.shape))
        strategy = replace(resources, held_nbytes=held).strategy(problem)
        return Write(window, strategy, held, cluster is not None)
