"""Take some positions of a tree's dimensions, by label or by number."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from chunkwright.cf.coding import read_coding
from chunkwright.cf.lookup import Coordinate, Found, read_coordinate
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, OptionError, ReadOnlyError
from chunkwright.formats import log_layout
from chunkwright.formats.convert.links import destination
from chunkwright.formats.pack_layout import VERSION_ATTR
from chunkwright.model.backing import Backing, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.messages import listing, suggestion, warn
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Tree, join, split
from chunkwright.model.types import Values
from chunkwright.views.select.backing import Cut, kept, sliced
from chunkwright.views.select.companions import (
    ancestors,
    is_within,
    nearest_array,
    nexus_axes,
    words_of,
)
from chunkwright.views.view import View

_COUNTING = ("sample_dimension", "instance_dimension", "compress")
"""CF attributes of an array whose values count or number the positions of other dimensions."""

_POINTERS = ("indptr", "event_index")
_LIMITS = ("valid_min", "valid_max", "valid_range")
_MOST_HOPS = 16

_Axis: TypeAlias = tuple[str, int]
"""An array's path, and the number of one of its axes."""


class _Links:
    """The links of a tree: where those within it lead, and which lead to other files."""

    def __init__(self, tree: Tree, entries: Iterable[Entry]) -> None:
        links = {path: destination(tree, path, link) for path, _, link in entries if link}
        self._targets = {path: link.target for path, link in links.items() if not link.file}
        self.external = sorted(links.keys() - self._targets.keys())

    def resolve(self, path: str, hops: int = _MOST_HOPS) -> str:
        """The first name of the object that `path` reaches through links within the tree."""
        if path == "/" or not self._targets or not hops:
            return path
        group, name = split(path)
        path = join(self.resolve(group, hops), name)
        return self.resolve(self._targets[path], hops - 1) if path in self._targets else path


class Cuts:
    """Works out what is taken of each axis of each array."""

    def __init__(self, tree: Tree, *, follow_links: bool) -> None:
        self.tree = tree
        self.entries = list(tree.walk(follow_links=follow_links))
        self.specs = {e.path: tree.spec(e.path) for e in self.entries if e.kind == "array"}
        self.links = _Links(tree, self.entries)
        self.axes: dict[str, dict[int, Cut]] = {}
        self.shifts: dict[str, Values] = {}
        """What to add to longitudes and their bounds, along their first axis."""
        self.scalars: dict[str, list[str]] = {}
        """For each array, the coordinates that lose their dimension along with it."""

    def coordinates(self, name: str) -> list[str]:
        """The arrays of that name, in any group, or at that path."""
        return [path for path in self.specs if name in (split(path)[1], path, path[1:])]

    def coordinate(self, path: str) -> Coordinate:
        tree, spec = self.tree, self.specs[path]
        label = f"{path[1:]!r} in {tree.location!r}"
        if len(spec.shape) > 1 + (spec.dtype == "S1"):
            raise OptionError(
                f"cannot select by {label}, which has {len(spec.shape)} dimensions. Select by "
                f"position along {listing(map(repr, spec.dims))}, with isel (--isel)."
            )
        stored = np.atleast_1d(open_access(tree.backing(path)).read_box(Box.whole(spec.shape)))
        attrs = tree.attrs(path)
        coding = read_coding(spec.dtype, attrs, spec.fill_value)
        name = split(path)[1]
        return read_coordinate(stored, coding, attrs, name, label, axis=spec.dims == (name,))

    def select(self, labels: Mapping[str, Any]) -> None:
        """Cut by labels. Coordinates of one dimension, as of stations, must all match."""
        chosen: dict[frozenset[_Axis], dict[str, Found]] = {}
        for name, wanted in labels.items():
            if not (paths := self.coordinates(name)):
                raise self._no_coordinate(name)
            for path in paths:
                found = self.coordinate(path).find(wanted)
                if self.specs[path].shape:
                    chosen.setdefault(frozenset(self._labelled_by(path)), {})[path] = found
        for together in chosen.values():
            path, found = self._common(together)
            self.cut_along(path, Cut.of(found.positions, found.single))
            if found.shifts is not None:
                self._shift(path, found.shifts)
        for name in labels:
            if lacking := [p for p, axis in self._users(name) if axis not in self.axes.get(p, ())]:
                raise OptionError(
                    f"cannot select by {name!r} in {self.tree.location!r}: {lacking[0]!r} has that "
                    "dimension, but no coordinate for it. Leave it out with drop (--drop)."
                )

    def _common(self, together: Mapping[str, Found]) -> tuple[str, Found]:
        """The positions that all coordinates chose, and the coordinate whose order they keep."""
        path = max(together, key=lambda each: together[each].shifts is not None)
        positions, _, shifts = together[path]
        inside = np.all([np.isin(positions, each.positions) for each in together.values()], axis=0)
        if not inside.any():
            extents = (f"{each[1:]!r} {self.coordinate(each).extent}" for each in together)
            raise OptionError(
                f"the selection is empty: no position in {self.tree.location!r} matches all of "
                f"its coordinates at once. {', and '.join(extents)}."
            )
        single = any(each.single for each in together.values())
        return path, Found(positions[inside], single, None if shifts is None else shifts[inside])

    def cut_along(self, coordinate: str, cut: Cut) -> None:
        """Cut the arrays that a coordinate labels."""
        for path, axis in self._labelled_by(coordinate):
            self._cut(path, axis, cut, split(coordinate)[1])

    def _labelled_by(self, coordinate: str) -> list[_Axis]:
        spec, name = self.specs[coordinate], split(coordinate)[1]
        if (dim := spec.dims[0]) is None and not self._users(name):
            tied = self._with_ties([(coordinate, 0)])
            return tied if len(tied) > 1 else self._frames(coordinate)
        return [(coordinate, 0)] + [
            (path, axis)
            for path, axis in self._users(dim or name)
            if path != coordinate
            and self.specs[path].shape[axis] == spec.shape[0]
            and nearest_array(self.tree, path, name) in (coordinate, None)
        ]

    def index(self, dim: str | int, wanted: Any) -> None:
        """Cut by position."""
        users = self._users(dim) if isinstance(dim, str) else self._axis_users(dim)
        if not users:
            dims = dict.fromkeys(d for spec in self.specs.values() for d in spec.dims if d)
            hint = suggestion(dim, dims, "dimensions") if dims else "Give the number of an axis."
            raise OptionError(
                f"no array in {self.tree.location!r} has the dimension {dim!r}. {hint}"
            )
        for path, axis in users:
            length = self.specs[path].shape[axis]
            asked = np.array([] if isinstance(wanted, slice) else wanted, object, ndmin=1)
            if isinstance(wanted, slice) and (positions := range(length)[wanted]):
                self._cut(path, axis, Cut.of(positions), dim)
            elif asked.size and -length <= asked.min() and asked.max() < length:
                cut = Cut.of(asked.astype(np.int64) % length, isinstance(wanted, int))
                self._cut(path, axis, cut, dim)
            else:
                extent = f"runs from 0 to {length - 1}" if length else "has no positions"
                fault = "is empty" if isinstance(wanted, slice) else "is out of range"
                raise OptionError(
                    f"the selection {_index_text(wanted)} {fault}: the dimension {dim!r} in "
                    f"{self.tree.location!r} {extent}."
                )

    def _users(self, dim: str) -> list[_Axis]:
        specs = self.specs.items()
        return [(path, axis) for path, s in specs for axis, d in enumerate(s.dims) if d == dim]

    def _axis_users(self, number: int) -> list[_Axis]:
        """An axis of the largest array, and all that share its name, or else its length there."""
        specs = self.specs.values()
        main = max(specs, key=lambda s: (len(s.shape), math.prod(s.shape)), default=None)
        if main is None or not -len(main.shape) <= number < len(main.shape):
            raise OptionError(f"no array in {self.tree.location!r} has an axis {number}.")
        axis = number % len(main.shape)
        if (name := main.dims[axis]) is not None:
            return self._users(name)
        labelling = {tie[0][0] for tie in self._ties}
        alike = [
            (path, axis)
            for path, spec in self.specs.items()
            if spec.shape[axis : axis + 1] == main.shape[axis : axis + 1]
            and (spec is main or path not in labelling)
        ]
        names = filter(None, (self.specs[path].dims[axis] for path, _ in alike))
        return self._with_ties([*alike, *(user for name in names for user in self._users(name))])

    @cached_property
    def _ties(self) -> list[list[_Axis]]:
        """Each NeXus axis, followed by the axes that it labels."""
        groups = [entry.path for entry in self.entries if entry.kind == "group"]
        ties = [
            [(self.links.resolve(path), axis) for path, axis in tie]
            for group in groups
            for tie in nexus_axes(self.tree, group, self.tree.attrs(group))
        ]
        return [tie for tie in ties if all(path in self.specs for path, _ in tie)]

    def _with_ties(self, axes: Iterable[_Axis]) -> list[_Axis]:
        found = dict.fromkeys(axes)
        while tie := next((t for t in self._ties if {*t} & {*found} and {*t} - {*found}), None):
            if len({self.specs[path].shape[axis] for path, axis in tie}) > 1:
                raise DataError(
                    f"cannot select along {tie[0][0]!r} in {self.tree.location!r}: it holds the "
                    "edges of bins, or has another length than its data. Leave it out with drop "
                    "(--drop), and select by position."
                )
            found |= dict.fromkeys(tie)
        return list(found)

    def _frames(self, coordinate: str) -> list[_Axis]:
        """The frames of a log, which any of its columns can label."""
        for group in ancestors(coordinate):
            if log_layout.is_log(self.tree, group):
                length = self.specs[coordinate].shape
                specs = self.specs.items()
                return [(p, 0) for p, s in specs if is_within(p, group) and s.shape[:1] == length]
        raise OptionError(
            f"cannot select by {coordinate!r} in {self.tree.location!r}: its axis has no name, so "
            "nothing tells which arrays share it. Select by position, as in --isel 0=100:200."
        )

    def _cut(self, path: str, axis: int, cut: Cut, name: str | int) -> None:
        if self.axes.setdefault(path, {}).setdefault(axis, cut) is not cut:
            raise OptionError(f"the dimension of {name!r} is selected twice. Give one selection.")
        dim = self.specs[path].dims[axis]
        index = nearest_array(self.tree, path, dim) if cut.dropped and dim else None
        if dim and index and index != path and self.tree.spec(index).dims == (dim,):
            self.scalars.setdefault(path, []).append(dim)

    def _shift(self, path: str, shifts: Values) -> None:
        bounds = words_of(self.tree.attrs(path), "bounds")
        paths = [path, *filter(None, (nearest_array(self.tree, path, name) for name in bounds))]
        for each in paths:
            spec = self.specs[each]
            plain = not read_coding(spec.dtype, self.tree.attrs(each), None).packed
            if not plain or spec.dtype.kind == "u" or spec.dtype.itemsize < 2:
                warn(f"{each!r} cannot hold shifted longitudes, so they jump at the seam.")
                return
        self.shifts |= dict.fromkeys(paths, shifts)

    def _no_coordinate(self, name: str) -> OptionError:
        where = self.tree.location
        if "/" in self.specs:
            return OptionError(
                f"{where!r} is one array, without coordinates. Give the store that holds it, and "
                "name the array in variables (--vars)."
            )
        if self._users(name):
            return OptionError(
                f"the dimension {name!r} in {where!r} has no coordinate. Select by position, with "
                "isel (--isel)."
            )
        known = [split(path)[1] for path, spec in self.specs.items() if len(spec.shape) == 1]
        hint = suggestion(name, dict.fromkeys(known), "coordinates")
        return OptionError(f"there is no coordinate {name!r} in {where!r}. {hint}")


class SlicedView(View):
    """A tree with shorter arrays. With `fit`, no chunk is longer than its array has become."""

    def __init__(self, cuts: Cuts, *, fit: bool = True) -> None:
        super().__init__(cuts.tree)
        self._fit, self._shifts, self._scalars = fit, cuts.shifts, cuts.scalars
        self._cuts = {
            path: [axes.get(axis, Cut(range(n))) for axis, n in enumerate(cuts.specs[path].shape)]
            for path, axes in cuts.axes.items()
        }
        self._changed = {
            path
            for path, each in self._cuts.items()
            if not all(map(Cut.is_whole, each, cuts.specs[path].shape))
        }
        self._resolved = cuts.links.resolve
        self._amendments: dict[str, dict[str, Any]] = {}
        if self._changed:
            self._check_conventions(cuts)
            if outside := cuts.links.external:
                warn(
                    "nothing was selected from what these links lead to, in other files. To take "
                    f"that in, use follow_links=True (--follow-links): {listing(outside)}"
                )

    def _check_conventions(self, cuts: Cuts) -> None:
        """Amend the row counts of logs and tables. Refuse what would point at the wrong rows."""
        tree = self.sources[0]
        cut_dims = {dim for path in self._changed for dim in self._cut_dims(path, cuts.specs[path])}
        for path, kind, _ in cuts.entries:
            attrs = tree.attrs(path) if kind in ("group", "array") else {}
            below = [each for each in self._changed if kind == "group" and is_within(each, path)]
            counted = {split(word)[1] for name in _COUNTING for word in words_of(attrs, name)}
            if counted & cut_dims or ("sample_dimension" in attrs and path in self._changed):
                raise self._refusal(path, "counts or numbers the positions of a dimension")
            if below and (VERSION_ATTR in attrs or "pandas_type" in attrs):
                raise self._refusal(path, "is a pack or a table that keeps count of its rows")
            if split(path)[1] in _POINTERS and any(
                split(each)[0] == split(path)[0] for each in self._changed
            ):
                raise self._refusal(path, "holds positions in its neighbours")
            if "NROWS" in attrs and path in self._changed:
                self._amendments[path] = {"NROWS": np.int64(len(self._cuts[path][0].positions))}
            if kind == "group" and any(
                cut.dropped
                for tie in nexus_axes(tree, path, attrs)
                for each, _ in tie
                for cut in self._cuts.get(self._resolved(each), ())
            ):
                raise DataError(
                    f"cannot take away an axis of {path!r} in {self.location!r}, whose "
                    "attributes number them. Give a range of one, as in 3:4 or 1.5..1.5."
                )
            if below and log_layout.is_log(tree, path):
                self._amend_log(path)

    def _amend_log(self, group: str) -> None:
        tree = self.sources[0]
        frames = log_layout.frame_count(tree, group)
        names = log_layout.column_names(tree, group)
        columns = [join(group, name) for name in names]
        for name in names:
            if log_layout.column_layout(tree, group, name).indexes:
                raise self._refusal(join(group, name), "is an optional or ragged column of a log")
        if any(tree.spec(path).shape[0] != frames for path in columns):
            raise DataError(
                f"cannot select from the log {group!r} in {self.location!r}: its columns are "
                "uneven. Open it once with chunkwright.Log, which evens them."
            )
        counts = {self.spec(path).shape[:1] for path in columns}
        if len(counts) > 1 or any(self._cuts[p][0].dropped for p in columns if p in self._cuts):
            raise self._refusal(group, "is a log, whose columns must all keep the same frames")
        for (count,) in counts:
            self._amendments[group] = {log_layout.FRAMES_KEY: np.int64(count)}

    def _cut_dims(self, path: str, spec: ArraySpec) -> Iterator[str | None]:
        axes = zip(spec.dims, spec.shape, self._cuts[path], strict=True)
        return (dim for dim, length, cut in axes if not cut.is_whole(length))

    def _refusal(self, path: str, cause: str) -> DataError:
        return DataError(
            f"cannot select from {self.location!r}: {path!r} {cause}, and would be false "
            "afterwards. Leave it out with drop (--drop), or use a program that knows it."
        )

    def attrs(self, path: str) -> dict[str, Any]:
        attrs = super().attrs(path := self._resolved(path)) | self._amendments.get(path, {})
        for name in ("actual_range",) * (path in self._changed) + _LIMITS * (path in self._shifts):
            attrs.pop(name, None)
        if scalars := self._scalars.get(path):
            attrs["coordinates"] = " ".join(dict.fromkeys(words_of(attrs, "coordinates") + scalars))
        return attrs

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        dimensions = dict(declared := super().dimensions(path))
        for each, cuts in self._cuts.items() if declared else ():
            if not is_within(each, path):
                continue
            for dim, cut in zip(super().spec(each).dims, cuts, strict=True):
                if dim in dimensions and self._declarer(each, dim) == path:
                    dimensions[dim] = dimensions[dim]._replace(length=len(cut.positions))
                    if cut.dropped:
                        del dimensions[dim]
        return dimensions

    def _declarer(self, path: str, dim: str) -> str | None:
        return next((g for g in ancestors(path) if dim in self.sources[0].dimensions(g)), None)

    def spec(self, path: str) -> ArraySpec:
        spec = super().spec(path := self._resolved(path))
        if (cuts := self._cuts.get(path)) is None:
            return spec
        shape = kept([len(cut.positions) for cut in cuts], cuts)
        limits = zip(cuts, spec.shape, spec.maxshape, strict=True)
        maxshape = [
            m if m is None or cut.is_whole(n) else len(cut.positions) for cut, n, m in limits
        ]
        chunks = kept(spec.chunks, cuts) or None if spec.chunks else None
        new = replace(
            spec,
            shape=shape,
            chunks=chunks,
            shards=kept(spec.shards, cuts) or None if spec.shards else None,
            dims=kept(spec.dims, cuts),
            maxshape=kept(maxshape, cuts),
            compression=spec.compression if chunks else None,
            encoding=spec.encoding if len(shape) == len(spec.shape) else None,
        )
        return _fitted(new) if self._fit else new

    def describe(self, path: str) -> Description:
        """Describe the source's array, with its stored size scaled to the selection."""
        description = super().describe(path := self._resolved(path))
        if path not in self._changed:
            return description
        if not (spec := self.spec(path)).shape:
            return description._replace(storage="contiguous", filters=(), stored_nbytes=spec.nbytes)
        nbytes = description.stored_nbytes * spec.nbytes
        return description._replace(stored_nbytes=nbytes // max(super().spec(path).nbytes, 1))

    def backing(self, path: str, *, library: bool = False) -> Backing:
        backing = super().backing(path := self._resolved(path), library=library)
        if path in self._changed:
            backing = sliced(backing, self._cuts[path], library=library)
        return _Shifted(backing, self._shifts[path]) if path in self._shifts else backing

    def own_backing(self, path: str) -> Backing:
        whole = self._resolved(path) not in self._changed
        return self.sources[0].own_backing(path) if whole else self.backing(path)


def _fitted(spec: ArraySpec) -> ArraySpec:
    if spec.chunks is None:
        return spec
    chunks, shards = spec.fit(spec.chunks), spec.shards
    if shards:
        shards = tuple(-(-s // c) * c for s, c in zip(spec.fit(shards), chunks, strict=True))
    return replace(spec, chunks=chunks, shards=shards)


class _Shifted(RegionBacking):
    """Longitudes, each moved by whole turns."""

    def __init__(self, source: Backing, shifts: Values) -> None:
        self.label, self._access, self._shifts = source.label, open_access(source), shifts
        self.layout = replace(source.layout, shards=None, order=None)

    def read(self, box: Box, out: Values) -> None:
        self._access.read_box(box, out)
        out.T[...] += self._shifts[box.slices[0]].astype(out.dtype)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"a selection of {self.label} cannot be written.")


def _index_text(wanted: Any) -> str:
    if not isinstance(wanted, slice):
        return f"{wanted!s:.60}"
    ends = ("" if end is None else str(end) for end in (wanted.start, wanted.stop, wanted.step))
    return ":".join(ends).removesuffix(":")
