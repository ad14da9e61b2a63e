"""One look at every file: what it holds must match the first, but for its length and coding."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from chunkwright.cf.coding import TIME_ATTRS, Coding, read_coding, spell
from chunkwright.cf.ranges import Ranges
from chunkwright.cf.recoding import check_meanings
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, OptionError
from chunkwright.model.grid import Box, Grid, slab
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec, Description
from chunkwright.model.tree import Tree, split
from chunkwright.model.types import Values
from chunkwright.model.units import KiB, MiB
from chunkwright.storage.stamps import Stamps
from chunkwright.views.concat.backing import Piece, with_length
from chunkwright.views.concat.pointers import check_pointers
from chunkwright.views.concat.pool import open_member
from chunkwright.views.concat.sorting import CoordinateRange, coordinate_range
from chunkwright.views.concat.steps import (
    BOUNDS_ATTRS,
    Attrs,
    is_index,
    is_step,
    named_by,
    stacked_paths,
    with_axis,
)
from chunkwright.views.concat.tables import RowTable, find_tables

_KEPT_NBYTES = 64 * KiB
_ALL_KEPT_NBYTES = 24 * MiB
"""Keeping small arrays saves opening a file again for each. These bound one file, and all."""


@dataclass(frozen=True, slots=True)
class Member:
    """All that is remembered of one file."""

    location: str
    pieces: tuple[Piece, ...]
    """In the order of `Survey.axes`."""
    extent: CoordinateRange | None
    tables: Mapping[str, RowTable]
    optional: Mapping[str, Piece]
    """Its pieces of the arrays that a log or a pack may lack."""


class OptionalNode(NamedTuple):
    """An array that a log or a pack may lack, or a group of such, as some file has it."""

    attrs: Mapping[str, Any]
    spec: ArraySpec | None = None
    description: Description | None = None


class _Misjudged(Exception):
    """Files of one step do not say which arrays lie along the dimension. A later file has."""

    def __init__(self, model: str, varying: Set[str]) -> None:
        self.model, self.varying = model, varying


def survey_files(locations: Sequence[str], dim: str | int, inputs: Stamps) -> "Survey":
    """All that the files link to is added to `inputs`."""
    model = locations[0]
    varying: Set[str] = set()
    while True:
        with closing(open_member(model)) as tree:
            survey = Survey(tree, dim, len(locations), varying)
        try:
            for location in locations:
                with closing(open_member(location)) as tree:
                    inputs.add(tree.inputs())
                    survey.add(tree)
        except _Misjudged as correction:
            model, varying = correction.model, correction.varying
        else:
            return survey


class Survey:
    def __init__(self, model: Tree, dim: str | int, file_count: int, varying: Set[str]) -> None:
        """`varying` has the labels that are known to differ between files of one step."""
        self._model, self._varying = model.location, varying
        self._nodes, self._specs, attrs = _contents(model)
        self.dim: str | int
        self.axes: dict[str, int]
        """The joined arrays, each with the axis along which it is joined."""
        self._stacks = is_step(self._specs, dim)
        if self._stacks:
            paths = stacked_paths(self._specs, attrs, str(dim), varying)
            self.dim, self.axes = dim, dict.fromkeys(paths, 0)
            self._specs = self._with_axes(self._specs)
        else:
            self.dim, self.axes = _find_axes(self._specs, dim, model.location)
        tables = find_tables(model, self._specs, attrs)
        self._tables = self._join_tables(tables)
        self.optional: dict[str, OptionalNode] = {}
        for path in _optional_nodes(self._nodes, [tables[group] for group in self._tables]):
            del self._nodes[path]
            self.axes.pop(path, None)
        if file_count > 1:
            check_pointers(self._specs, attrs, self.axes, self.dim, model.location)
        named = [path for path in self.axes if is_index(path, self._specs[path])]
        self.coordinate = min(named, key=lambda path: path.count("/"), default=None)
        self.members: list[Member] = []
        self.ranges = Ranges()
        self.bounds: dict[str, str] = {}
        """The path of each array of cell bounds, with that of its coordinate."""
        self.differing_attrs: dict[str, set[str]] = defaultdict(set)
        self._attrs: dict[str, dict[str, str]] = {}
        self._static: dict[str, tuple[str, Coding, bytes]] = {}
        self._room_nbytes = min(_KEPT_NBYTES, _ALL_KEPT_NBYTES // file_count)

    def add(self, tree: Tree) -> None:
        nodes, specs, attrs = _contents(tree)
        tables = self._tables_of(tree, specs, attrs)
        optional = {}
        for path in _optional_nodes(nodes, tables.values()):
            del nodes[path]
            own, spec = attrs.pop(path), specs.pop(path, None)
            if spec is None:
                self.optional.setdefault(path, OptionalNode(own))
                continue
            if path not in self.optional:
                self.optional[path] = OptionalNode(
                    own, replace(spec, encoding=None), tree.describe(path)
                )
            coding = read_coding(spec.dtype, own, spec.fill_value)
            optional[path] = Piece(tree.location, spec.shape[0], coding, None, step=False)
        self._check_names(nodes, tree.location)
        if step := is_step(specs, self.dim):
            specs = self._with_axes(specs)
        elif self._stacks:
            raise _Misjudged(tree.location, set())
        self.bounds |= named_by(attrs, BOUNDS_ATTRS)
        for path, each in attrs.items():
            self._compare_attrs(path, each)
        pieces, kept = {}, self._keep(tree, specs)
        for path, spec in specs.items():
            self._check_shape(path, spec, tree.location)
            # Cell bounds are in the units of their coordinate, and need not say so.
            bounded = attrs[self.bounds.get(path, path)]
            inherited = {name: bounded[name] for name in TIME_ATTRS if name in bounded}
            coding = read_coding(spec.dtype, {**inherited, **attrs[path]}, spec.fill_value)
            if path in self.axes:
                length = spec.shape[self.axes[path]]
                pieces[path] = Piece(tree.location, length, coding, kept.get(path), step)
                self.ranges.add(path, coding, attrs[path])
            else:
                self._check_static(tree, path, coding)
        if isinstance(self.dim, int):
            self._check_lengths(pieces, tables.values(), tree.location)
        ordered = tuple(pieces[path] for path in self.axes)
        self.members.append(
            Member(tree.location, ordered, self._extent(tree, pieces), tables, optional)
        )

    def _join_tables(self, tables: Mapping[str, RowTable]) -> list[str]:
        """Settle the axes of logs and packs, and give the groups of those that gain rows."""
        if self.dim == 0 and any(table.arrays for table in tables.values()):
            rows = {(table.rows,) for table in tables.values()}
            own = {path for table in tables.values() for path in table.arrays}
            specs = self._specs.items()
            self.axes = {path: 0 for path, spec in specs if path in own or spec.shape[:1] in rows}
        joined = []
        for group, table in tables.items():
            axes = {self.axes.get(path) for path in table.arrays}
            if axes == {0} and not self._stacks:
                joined.append(group)
            elif 0 in axes or (table.noun == "pack" and axes - {None}):
                table.refuse(
                    f"{self.dim!r} is not the first axis of all its arrays. Join along axis 0, "
                    "in files that give that axis one name or none."
                )
        return joined

    def _tables_of(
        self, tree: Tree, specs: Mapping[str, ArraySpec], attrs: Attrs
    ) -> dict[str, RowTable]:
        tables = find_tables(tree, specs, attrs)
        for group, table in tables.items():
            if group not in self._tables and any(self.axes.get(p) == 0 for p in table.arrays):
                table.refuse(f"{self._model!r} has no such {table.noun}. Join files of one kind.")
        if lacking := [group for group in self._tables if group not in tables]:
            raise DataError(
                f"cannot join: {lacking[0]!r} is a log or a pack in {self._model!r}, but not in "
                f"{tree.location!r}. Join files of one kind."
            )
        return {group: tables[group] for group in self._tables}

    def _with_axes(self, specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        dim = str(self.dim)
        return specs | {path: with_axis(specs[path], axis, dim) for path, axis in self.axes.items()}

    def _keep(self, tree: Tree, specs: Mapping[str, ArraySpec]) -> dict[str, Values]:
        """The values of the smallest joined arrays, as many as there is room for."""
        sizes = {
            path: math.prod(spec.shape) * spec.dtype.itemsize
            for path, spec in specs.items()
            if path in self.axes and not spec.dtype.hasobject
        }
        kept, room = {}, self._room_nbytes
        for path in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[path]) >= 0:
                kept[path] = _whole(tree, path).reshape(specs[path].shape)
        return kept

    def _extent(self, tree: Tree, pieces: Mapping[str, Piece]) -> CoordinateRange | None:
        if (path := self.coordinate) is None:
            return None
        kept = pieces[path].values
        values = _whole(tree, path).ravel() if kept is None else kept
        return coordinate_range(values, pieces[path].coding, path, tree.location)

    def _check_lengths(
        self, pieces: Mapping[str, Piece], tables: Collection[RowTable], location: str
    ) -> None:
        """With no names, arrays were taken to share the axis because their lengths agreed."""
        if tables:
            rows, own = {t.rows for t in tables}, {path for t in tables for path in t.arrays}
            for path in pieces.keys() - own:
                if pieces[path].length not in rows:
                    raise DataError(
                        f"cannot join along axis 0: {path!r} has one value for each row in "
                        f"{self._model!r}, but not in {location!r}. Move it to a file of its own."
                    )
            return
        paths = list({piece.length: path for path, piece in pieces.items()}.values())
        if len(paths) > 1:
            raise DataError(
                f"cannot join along axis {self.dim}: in {location!r}, {paths[0]!r} and "
                f"{paths[1]!r} differ in length there. Name the dimensions."
            )

    def _check_names(self, nodes: Mapping[str, str], location: str) -> None:
        for path in self._nodes | dict(nodes):
            if self._nodes.get(path) != nodes.get(path):
                has, lacks = (location, self._model) if path in nodes else (self._model, location)
                kind = nodes.get(path) or self._nodes[path]
                raise DataError(
                    f"cannot join: {has!r} has the {kind} {path!r}, but {lacks!r} does not. "
                    "Join files that hold the same variables."
                )

    def _check_shape(self, path: str, spec: ArraySpec, location: str) -> None:
        model, axis = self._specs[path], self.axes.get(path)
        places = self._model, location
        if spec.dims != model.dims:
            self._mismatch(path, f"dimensions {model.dims}", f"{spec.dims}", *places)
        shape = spec.shape if axis is None else with_length(spec.shape, axis, model.shape[axis])
        if shape != model.shape:
            self._mismatch(path, f"the shape {model.shape}", f"{spec.shape}", *places)

    def _check_static(self, tree: Tree, path: str, coding: Coding) -> None:
        digest = _digest(tree, path, coding)
        known = self._static.setdefault(path, (tree.location, coding, digest))
        first, first_coding, first_digest = known
        if coding != first_coding:
            check_meanings(path, {first_coding: first, coding: tree.location})
        if digest == first_digest:
            return
        if self._stacks and path not in self._varying and not is_index(path, self._specs[path]):
            raise _Misjudged(self._model, {*self._varying, path})
        self._mismatch(path, "one set of values", "another", first, tree.location)

    def _mismatch(self, path: str, one: str, other: str, first: str, location: str) -> NoReturn:
        raise DataError(
            f"cannot join along {self.dim!r}: {path!r} has {one} in {first!r}, but {other} "
            f"in {location!r}. The files must share one grid, and all that does not lie along "
            f"{self.dim!r}."
        )

    def _compare_attrs(self, path: str, attrs: Mapping[str, Any]) -> None:
        spelled = {name: spell(value) for name, value in attrs.items()}
        first = self._attrs.setdefault(path, spelled)
        self.differing_attrs[path] |= {name for name, _ in first.items() ^ spelled.items()}


def slabs(tree: Tree, path: str) -> Iterator[Values]:
    """An array's values in row-major order, a bounded part at a time."""
    access = open_access(tree.backing(path))
    shape = access.layout.shape
    step = slab(shape, 4 * MiB // max(access.layout.dtype.itemsize, 8))
    return (access.read_box(box) for box in Grid(shape, step).pieces())


def _whole(tree: Tree, path: str) -> Values:
    access = open_access(tree.backing(path))
    return access.read_box(Box.whole(access.layout.shape))


def _contents(tree: Tree) -> tuple[dict[str, str], dict[str, ArraySpec], dict[str, dict[str, Any]]]:
    nodes: dict[str, str] = {e.path: e.kind for e in tree.walk() if e.kind in ("group", "array")}
    specs = {path: tree.spec(path) for path, kind in nodes.items() if kind == "array"}
    return nodes, specs, {path: dict(tree.attrs(path)) for path in nodes}


def _optional_nodes(nodes: Mapping[str, str], tables: Iterable[RowTable]) -> list[str]:
    """The optional arrays that a file has, and the groups that are there only to hold them."""
    optional: set[str] = set()
    for table in tables:
        optional |= _with_parents(table.optional) - _with_parents(table.arrays)
    return [path for path in nodes if path in optional]


def _with_parents(paths: Iterable[str]) -> set[str]:
    found = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = split(path)[0]
    return found


def _find_axes(
    specs: Mapping[str, ArraySpec], dim: str | int, location: str
) -> tuple[str | int, dict[str, int]]:
    """An axis number counts on the largest array, and stands for that axis's name if it has one."""
    if not isinstance(dim, str):
        main = max(specs.values(), key=lambda s: (len(s.shape), math.prod(s.shape)), default=None)
        if main is None or not -len(main.shape) <= dim < len(main.shape):
            raise OptionError(f"cannot join along axis {dim}: no array in {location!r} has it.")
        axis = int(dim) % len(main.shape)
        if (name := main.dims[axis]) is None:
            length = main.shape[axis : axis + 1]
            return axis, {p: axis for p, s in specs.items() if s.shape[axis : axis + 1] == length}
        dim = name
    axes = {path: spec.dims.index(dim) for path, spec in specs.items() if dim in spec.dims}
    if not axes:
        known = dict.fromkeys(name for spec in specs.values() for name in spec.dims if name)
        raise OptionError(
            f"cannot join along {dim!r}: no array in {location!r} has that dimension, and no "
            "scalar has that name. " + suggestion(dim, known, "dimensions")
        )
    for path in axes:
        if specs[path].dims.count(dim) > 1:
            raise DataError(f"cannot join {path!r} in {location!r}: it has {dim!r} on two axes.")
    return dim, axes


def _digest(tree: Tree, path: str, coding: Coding) -> bytes:
    """Equal for equal values, however each file types, packs, masks or dates them."""
    digest = hashlib.sha256()
    for stored in slabs(tree, path):
        if stored.dtype.kind in "OSTU":
            digest.update(repr([spell(each) for each in stored.flat]).encode(errors="replace"))
        elif stored.dtype.kind not in "iuf":
            digest.update(stored.astype(coding.stored).tobytes())
        else:
            values, absent = coding.decode(stored)
            values = values[~absent]
            digest.update(absent.tobytes())
            if coding.clock is not None:
                moments = coding.clock.instants(values) or (coding.clock, values.tolist())
                digest.update(repr((coding.clock.calendar, moments)).encode())
            else:
                rounded = values.astype("f8") + 0.0  # Adding zero makes -0.0 into 0.0.
                digest.update(rounded.tobytes())
                digest.update(
                    values[np.abs(rounded) >= 2**53].tobytes() if values.dtype.kind != "f" else b""
                )
    return digest.digest()
