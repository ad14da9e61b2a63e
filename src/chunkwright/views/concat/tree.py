"""The joined tree: the first file's structure, with the joined arrays as long as all files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chunkwright.cf.coding import MISSING_ATTRS, PACKING_ATTRS, TIME_ATTRS, Coding
from chunkwright.cf.fills import default_fill
from chunkwright.cf.ranges import check_stay_masked, check_undisputed
from chunkwright.cf.recoding import Recoding, reconcile
from chunkwright.errors import OptionError
from chunkwright.formats.convert.cf_tree import CfTree
from chunkwright.formats.convert.losses import Losses
from chunkwright.formats.hdf5.attributes import Hdf5Attributes
from chunkwright.model.backing import Backing, Layout, cell_dtype
from chunkwright.model.grid import slab
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Kind, Tree, split
from chunkwright.model.types import Values
from chunkwright.storage.locations import absolute
from chunkwright.storage.stamps import Stamps
from chunkwright.system import process
from chunkwright.views.concat.backing import JoinedBacking, Piece, with_length
from chunkwright.views.concat.pool import FilePool, open_member
from chunkwright.views.concat.sorting import check_apart, check_numbering, ordering
from chunkwright.views.concat.steps import inserted, with_axis
from chunkwright.views.concat.survey import Member, Survey, slabs, survey_files
from chunkwright.views.concat.tables import Amendments

_RECONCILED_ATTRS = {*MISSING_ATTRS, *PACKING_ATTRS, *TIME_ATTRS, "actual_range"}
_PYTABLES_ROWS = "NROWS"
_DIFFERING = (
    "these attributes differ between the files; ranges were widened, others are the first's"
)
_RECODED = "the files differ in type, packing or missing values, so these hold plain values of {}"


def open_joined(
    locations: Sequence[str], dim: str | int, inputs: Stamps | None = None
) -> "JoinedTree":
    """Look at every file, and refuse now if they cannot be joined without loss."""
    if not locations:
        raise OptionError("there are no files to join.")
    # A worker on a cluster may have another working directory.
    places = [absolute(location) for location in locations]
    inputs = Stamps() if inputs is None else inputs
    inputs.add(places)
    return JoinedTree(survey_files(places, dim, inputs), inputs)


def _blank(member: Member, path: str, like: Piece) -> Piece:
    """What stands for an optional array in a file that lacks it."""
    lengths = (table.optional.get(path, 0) for table in member.tables.values())
    return like._replace(location=member.location, length=max(lengths), absent=True)


class JoinedTree(CfTree):
    """Its format is that of the first file. A pickle of it holds paths, and nothing open."""

    def __init__(self, survey: Survey, inputs: Stamps) -> None:
        order = ordering([member.extent for member in survey.members])
        members = [survey.members[index] for index in order]
        self.locations = [member.location for member in members]
        """The files, in the order in which they are joined."""
        self.location = f"{self.locations[0]} and {len(members) - 1} more"
        self._dim, self._axes, self._ranges = survey.dim, survey.axes, survey.ranges
        self._pieces = {
            path: [member.pieces[index] for member in members]
            for index, path in enumerate(survey.axes)
        }
        self._inputs = inputs
        self._pool = FilePool()
        self._opened: tuple[process.Owner, Tree] | None = None
        self._optional = survey.optional
        self._axes = self._axes | self._add_optional(members)
        try:
            self._amendments = self._amend(members)
            self._recodings = {path: self._reconcile(path) for path in self._axes}
            for pair in survey.bounds.items():
                self._share_unit(pair)
            for path, recoding in self._recodings.items():
                codings = [piece.coding for piece in self._pieces[path]]
                for check in (check_stay_masked, check_undisputed):
                    check(path, codings, recoding, partial(self._slabs, path))
            if survey.coordinate is not None:
                check_apart([member.extent for member in members], survey.coordinate)
            if not any(member.extent for member in members):
                check_numbering(self.locations)
            self.format = self._first.format
            self._report(survey.differing_attrs)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        # Kept values would swell every message to a cluster, and a worker can read them itself.
        pieces = {
            path: [piece._replace(values=None) for piece in each]
            for path, each in self._pieces.items()
        }
        return vars(self) | {"_opened": None, "_pieces": pieces, "_inputs": Stamps()}

    def kind(self, path: str) -> Kind | None:
        if path in self._optional:
            return "array" if path in self._axes else "group"
        return self._first.kind(path)

    def children(self, path: str) -> list[str]:
        names = self._first.children(path) if self._first.kind(path) else []
        added = [name for group, name in map(split, self._optional) if group == path]
        return list(dict.fromkeys(names + added))

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        """Links are never followed: what lies behind them was not compared between the files."""
        if self._first.kind(path):
            yield from self._first.walk(path)
        for each in self._optional:
            if f"{each}/".startswith(f"{path.rstrip('/')}/") and not self._first.kind(each):
                yield Entry(each, "array" if each in self._axes else "group")

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        dimensions = dict(self._first.dimensions(path)) if self._first.kind(path) else {}
        users = [each for each in self._axes if each.startswith(path.rstrip("/") + "/")]
        if not isinstance(dim := self._dim, str) or not users:
            return dimensions
        length = self._length(min(users, key=lambda each: each.count("/")))
        if dim in dimensions:
            dimensions[dim] = dimensions[dim]._replace(length=length)
        elif path == "/" and dimensions and self._pieces[users[0]][0].step:
            dimensions = {dim: Dimension(length, unlimited=False)} | dimensions
        return dimensions

    def attrs(self, path: str) -> Mapping[str, Any]:
        optional = self._optional.get(path)
        stored = optional.attrs if optional else self._first.attrs(path)
        attrs = stored.for_copy() if isinstance(stored, Hdf5Attributes) else dict(stored)
        for name, value in self._amendments.get(path, {}).items():
            if value is None:
                attrs.pop(name, None)
            else:
                attrs[name] = np.int64(value) if isinstance(value, int) else value
        if path in self._axes:
            recoding = self._recodings[path]
            attrs = attrs if recoding is None else recoding.attrs(attrs)
            self._ranges.widen(path, attrs, recoding)
        return attrs

    def spec(self, path: str) -> ArraySpec:
        optional = self._optional.get(path)
        spec = (optional and optional.spec) or self._first.spec(path)
        if path not in self._axes:
            return spec
        axis = self._axes[path]
        if self._pieces[path][0].step:
            spec = with_axis(spec, axis, str(self._dim))
        shape = with_length(spec.shape, axis, self._length(path))
        maxshape = list(spec.maxshape)
        maxshape[axis] = None if maxshape[axis] is None else shape[axis]
        spec = replace(spec, shape=shape, maxshape=tuple(maxshape))
        if (recoding := self._recodings[path]) is None:
            return spec
        fill = default_fill(recoding.dtype)[()] if recoding.fill is None else recoding.fill
        return replace(spec, dtype=recoding.dtype, fill_value=fill, encoding=None)

    def describe(self, path: str) -> Description:
        """That of the first file, with its stored size scaled to the whole."""
        if (optional := self._optional.get(path)) and optional.description:
            return optional.description
        description = self._first.describe(path)
        if path not in self._axes:
            return description
        nbytes = description.stored_nbytes * self._length(path)
        return description._replace(stored_nbytes=nbytes // max(self._pieces[path][0].length, 1))

    def backing(self, path: str, *, library: bool = False) -> Backing:
        if path in self._optional:
            spec = self.spec(path)
            chunks = spec.chunks or slab(spec.shape, 2**16)
            layout = Layout(spec.shape, spec.dtype, chunks, np.zeros((), spec.dtype))
            return JoinedBacking(
                path, layout, 0, self._pieces[path], self._recodings[path], self._pool
            )
        first = self._first.backing(path, library=library)
        if path not in self._axes:
            return first
        spec, axis, pieces = self.spec(path), self._axes[path], self._pieces[path]
        recoding = self._recodings[path]
        chunks = inserted(first.layout.chunks, axis, 1) if pieces[0].step else first.layout.chunks
        # No chunk of any file is longer than that file, whatever its metadata say.
        length = max(min(chunks[axis], max(piece.length for piece in pieces)), 1)
        fill = first.layout.fill if recoding is None else np.array(spec.fill_value)
        chunks = with_length(chunks, axis, length)
        dtype = cell_dtype(spec.dtype)
        layout = Layout(spec.shape, dtype, chunks, fill.astype(dtype))
        return JoinedBacking(path, layout, axis, pieces, recoding, self._pool)

    def inputs(self) -> Iterator[str]:
        return iter(self._inputs)

    def stale(self) -> bool:
        return self._inputs.changed() is not None

    def close(self, *, commit: bool = False) -> None:
        self._pool.close()
        opened, self._opened = self._opened, None
        if opened is not None and opened[0].is_current:
            opened[1].close()

    @property
    def _first(self) -> Tree:
        if self._opened is None or not self._opened[0].is_current:
            self._opened = process.Owner(), open_member(self.locations[0])
        return self._opened[1]

    def _length(self, path: str) -> int:
        return sum(piece.length for piece in self._pieces[path])

    def _add_optional(self, members: Sequence[Member]) -> dict[str, int]:
        """Give pieces to the arrays that some files lack, and return their axes."""
        known = {path: piece for member in members for path, piece in member.optional.items()}
        for path, like in known.items():
            self._pieces[path] = [
                member.optional.get(path) or _blank(member, path, like) for member in members
            ]
        return dict.fromkeys(known, 0)

    def _amend(self, members: Sequence[Member]) -> Amendments:
        amendments: Amendments = {}
        for group, table in members[0].tables.items():
            amendments |= table.amend([member.tables[group] for member in members], self._pieces)
        for path, axis in self._axes.items():
            if (
                not axis
                and path not in self._optional
                and _PYTABLES_ROWS in self._first.attrs(path)
            ):
                amendments.setdefault(path, {})[_PYTABLES_ROWS] = self._length(path)
        return amendments

    def _slabs(self, path: str) -> Iterator[tuple[str, Coding, Values]]:
        for piece in self._pieces[path]:
            if piece.values is not None:
                yield piece.location, piece.coding, piece.values
            elif not piece.absent:
                with self._pool.borrow(piece.location) as file:
                    for each in slabs(file.tree, path):
                        yield piece.location, piece.coding, each

    def _reconcile(self, path: str, unit_ns: int | None = None) -> Recoding | None:
        codings: dict[Coding, str] = {}
        for piece in self._pieces[path]:
            codings.setdefault(piece.coding, piece.location)
        return reconcile(path, codings, partial(self._slabs, path), unit_ns=unit_ns)

    def _share_unit(self, paths: tuple[str, str]) -> None:
        """If a time or its bounds need a finer unit, the other must follow."""
        while all(path in self._axes for path in paths):
            first, second = (self._unit_ns(path) for path in paths)
            retimed = any(each and each.clock for each in map(self._recodings.get, paths))
            if not (retimed and first and second) or first == second:
                return
            coarser = paths[second > first]
            self._recodings[coarser] = self._reconcile(coarser, min(first, second))

    def _unit_ns(self, path: str) -> int | None:
        recoding = self._recodings[path]
        clock = (recoding and recoding.clock) or self._pieces[path][0].coding.clock
        return clock.unit_ns if clock else None

    def _report(self, differing_attrs: Mapping[str, set[str]]) -> None:
        losses = Losses()
        for path, recoding in self._recodings.items():
            if recoding is not None and recoding.clock is None:
                losses.add(_RECODED.format(recoding.dtype), path)
        for path, names in differing_attrs.items():
            is_array = self.kind(path) == "array"
            names = names - self._amendments.get(path, {}).keys()
            for name in sorted(names - _RECONCILED_ATTRS if is_array else names):
                losses.add(_DIFFERING, path, name)
        losses.report()
