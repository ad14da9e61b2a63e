"""The joined tree: the first file's structure, with the joined arrays as long as all files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.errors import OptionError
from chunkwright.formats.backing import Backing
from chunkwright.formats.convert.losses import Losses
from chunkwright.formats.convert.view import CfTree
from chunkwright.formats.detect import absolute
from chunkwright.formats.netcdf.model import default_fill
from chunkwright.formats.tree import ArraySpec, Description, Dimension, Entry, Kind, Tree
from chunkwright.geometry.layout import Layout, cell_dtype
from chunkwright.geometry.types import Values
from chunkwright.rechunking.join.coding import MISSING_ATTRS, PACKING_ATTRS, TIME_ATTRS, Coding
from chunkwright.rechunking.join.order import check_apart, check_numbering, ordering
from chunkwright.rechunking.join.pool import FilePool, open_member
from chunkwright.rechunking.join.recoding import Recoding, reconcile
from chunkwright.rechunking.join.steps import inserted, with_axis
from chunkwright.rechunking.join.store import JoinedStore, with_length
from chunkwright.rechunking.join.survey import Survey, slabs, survey_files
from chunkwright.stores.stamps import Stamps

_RECONCILED_ATTRS = {*MISSING_ATTRS, *PACKING_ATTRS, *TIME_ATTRS, "actual_range"}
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
        self._opened: tuple[int, Tree] | None = None
        try:
            self._recodings = {path: self._reconcile(path) for path in self._axes}
            for pair in survey.bounds.items():
                self._share_unit(pair)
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
        return self._first.kind(path)

    def children(self, path: str) -> list[str]:
        return self._first.children(path)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        """Links are never followed: what lies behind them was not compared between the files."""
        return self._first.walk(path)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        dimensions = dict(self._first.dimensions(path))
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
        attrs = dict(self._first.attrs(path))
        if path in self._axes:
            recoding = self._recodings[path]
            attrs = attrs if recoding is None else recoding.attrs(attrs)
            self._ranges.widen(path, attrs, recoding)
        return attrs

    def spec(self, path: str) -> ArraySpec:
        spec = self._first.spec(path)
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
        description = self._first.describe(path)
        if path not in self._axes:
            return description
        nbytes = description.stored_nbytes * self._length(path)
        return description._replace(stored_nbytes=nbytes // max(self._pieces[path][0].length, 1))

    def backing(self, path: str, *, library: bool = False) -> Backing:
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
        return JoinedStore(path, layout, axis, pieces, recoding, self._pool)

    def inputs(self) -> Iterator[str]:
        return iter(self._inputs)

    def stale(self) -> bool:
        return self._inputs.changed() is not None

    def close(self, *, commit: bool = False) -> None:
        self._pool.close()
        opened, self._opened = self._opened, None
        if opened is not None and opened[0] == os.getpid():
            opened[1].close()

    @property
    def _first(self) -> Tree:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), open_member(self.locations[0])
        return self._opened[1]

    def _length(self, path: str) -> int:
        return sum(piece.length for piece in self._pieces[path])

    def _reconcile(self, path: str, unit_ns: int | None = None) -> Recoding | None:
        def read_all() -> Iterator[tuple[str, Coding, Values]]:
            for location, _, coding, kept, _ in self._pieces[path]:
                if kept is not None:
                    yield location, coding, kept
                    continue
                with self._pool.borrow(location) as file:
                    yield from ((location, coding, each) for each in slabs(file.tree, path))

        codings: dict[Coding, str] = {}
        for piece in self._pieces[path]:
            codings.setdefault(piece.coding, piece.location)
        return reconcile(path, codings, read_all, unit_ns=unit_ns)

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
            for name in sorted(names - _RECONCILED_ATTRS if is_array else names):
                losses.add(_DIFFERING, path, name)
        losses.report()
