"""One look at every part: what it holds must match the first, but for its length and coding."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, NoReturn

import numpy as np

from chunkwright.cf.coding import TIME_ATTRS, Coding, read_coding, spell
from chunkwright.cf.recoding import Ranges, check_meanings
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, OptionError, UnsupportedError
from chunkwright.formats.convert.links import destination
from chunkwright.model.backing import ChunkBacking, Encoded, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec
from chunkwright.model.structure import Mismatch, mismatches
from chunkwright.model.tree import Entry, Link, Tree, split
from chunkwright.model.units import KiB, MiB
from chunkwright.views.concat.backing import ChunkFormat, Piece, slabs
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
from chunkwright.views.concat.tables import RowTable, check_pointers, find_tables
from chunkwright.views.view import release

_KEPT_NBYTES = 64 * KiB
_ALL_KEPT_NBYTES = 24 * MiB
"""Keeping small arrays saves opening a file again for each. These bound one file, and all."""

_PAYLOAD_NBYTES = 48
"""What Python spends on a kept chunk besides its bytes."""


class PartSummary(NamedTuple):
    """All that is remembered of one part."""

    part: Tree
    pieces: Mapping[str, Piece]
    covers: CoordinateRange | None
    tables: Mapping[str, RowTable]
    optional: Sequence[str]
    """The arrays that it has but a log or a pack may lack, and the groups that hold only such."""


class _Misjudged(Exception):
    """Starts the survey again, once a later file shows what lies along the dimension of steps."""

    def __init__(self, first: Tree, varying: Set[str]) -> None:
        self.first, self.varying = first, varying


def survey_parts(parts: Sequence[Tree], dim: str | int, *, follow_links: bool) -> "Survey":
    """Compare all parts with the first, releasing each before the next is opened."""
    first = parts[0]
    varying: Set[str] = set()
    while True:
        try:
            survey = Survey(first, dim, len(parts), varying, follow_links=follow_links)
            for part in parts:
                survey.add(part)
                release(part)
        except _Misjudged as correction:
            first, varying = correction.first, correction.varying
        else:
            return survey


class Survey:
    """What the parts have in common, and what each adds. It refuses a part that does not fit.

    `varying` has the auxiliary coordinates that are known to differ between files of one step.
    """

    def __init__(
        self, first: Tree, dim: str | int, file_count: int, varying: Set[str], *, follow_links: bool
    ) -> None:
        self._first, self._varying, self._follow_links = first, varying, follow_links
        nodes, self._specs, attrs, self.links = self._contents(first)
        self._unequal_links: set[str] = set()
        self.dim: str | int
        self.axes: dict[str, int]
        """The joined arrays, each with the axis along which it is joined."""
        self._stacks = is_step(self._specs, dim)
        if self._stacks:
            paths = stacked_paths(self._specs, attrs, str(dim), varying)
            self.dim, self.axes = dim, dict.fromkeys(paths, 0)
            self._specs = self._with_axes(self._specs)
        else:
            self.dim, self.axes = _find_axes(self._specs, dim, first.location)
        tables = find_tables(first, self._specs, attrs)
        self._tables = self._join_tables(tables)
        self._structure = nodes | self._specs
        for path in _optional_nodes(nodes, [tables[group] for group in self._tables]):
            del self._structure[path]
            self.axes.pop(path, None)
        if file_count > 1:
            check_pointers(self._specs, attrs, self.axes, self.dim, first.location)
        named = [path for path in self.axes if is_index(path, self._specs[path])]
        self.coordinate = min(named, key=lambda path: path.count("/"), default=None)
        self.summaries: list[PartSummary] = []
        self.ranges = Ranges()
        self.bounds: dict[str, str] = {}
        """The path of each array of cell bounds, with that of its coordinate."""
        self.differing_attrs: dict[str, set[str]] = defaultdict(set)
        self._attrs: dict[str, dict[str, str]] = {}
        self._static: dict[str, tuple[str, Coding, bytes]] = {}
        self._formats: dict[ChunkFormat | None, ChunkFormat | None] = {}
        self._room_nbytes = min(_KEPT_NBYTES, _ALL_KEPT_NBYTES // file_count)

    def add(self, tree: Tree) -> None:
        """Check a part against the first, and append its summary."""
        nodes, specs, attrs, links = self._contents(tree)
        self._unequal_links |= {path for path, _ in self.links.items() ^ links.items()}
        tables = self._tables_of(tree, specs, attrs)
        optional, extra = _optional_nodes(nodes, tables.values()), {}
        for path in optional:
            del nodes[path]
            own = attrs.pop(path)
            if spec := specs.pop(path, None):
                coding = read_coding(spec.dtype, own, spec.fill_value)
                extra[path] = Piece(tree, spec.shape, spec.shape[0], coding)
        stored_specs = specs
        if step := is_step(specs, self.dim):
            specs = self._with_axes(specs)
        found = list(mismatches(self._structure, nodes | specs, self.axes))
        lacking = [each for each in found if each.aspect == "kind"]
        if self._stacks and not step and not lacking:
            raise _Misjudged(tree, set())
        if found:
            self._refuse((lacking or found)[0], self._first.location, tree.location)
        self.bounds |= named_by(attrs, BOUNDS_ATTRS)
        for path, each in attrs.items():
            spelled = {name: spell(value) for name, value in each.items()}
            first = self._attrs.setdefault(path, spelled)
            self.differing_attrs[path] |= {name for name, _ in first.items() ^ spelled.items()}
        pieces = {}
        for path, spec in specs.items():
            # Cell bounds are in the units of their coordinate, and need not say so.
            bounded = attrs[self.bounds.get(path, path)]
            inherited = {name: bounded[name] for name in TIME_ATTRS if name in bounded}
            coding = read_coding(spec.dtype, {**inherited, **attrs[path]}, spec.fill_value)
            if path in self.axes:
                length = spec.shape[self.axes[path]]
                pieces[path] = Piece(tree, stored_specs[path].shape, length, coding, step)
                self.ranges.add(path, coding, attrs[path])
            else:
                self._check_static(tree, path, coding)
        if isinstance(self.dim, int):
            self._check_lengths(pieces, tables.values(), tree.location)
        self._note_storage(tree, pieces)
        covers = self._coordinate_range(tree, pieces)
        self.summaries.append(PartSummary(tree, pieces | extra, covers, tables, optional))

    @property
    def differing_links(self) -> set[str]:
        """The links that some part lacks or has otherwise, and those that lead through such."""
        found = set(self._unequal_links)
        ways = {p: _with_parents([link.target]) for p, link in self.links.items() if not link.file}
        while more := {path for path, way in ways.items() if way & found} - found:
            found |= more
        return found

    def _contents(
        self, tree: Tree
    ) -> tuple[dict[str, Entry], dict[str, ArraySpec], dict[str, dict[str, Any]], dict[str, Link]]:
        """A part's groups and arrays, with their specs and attributes, and its links."""
        list(tree.inputs())  # A file is stamped as it is named, which must be before it is read.
        entries = list(tree.walk(follow_links=self._follow_links))
        nodes = {e.path: e for e in entries if e.kind in ("group", "array")}
        specs = {path: tree.spec(path) for path, entry in nodes.items() if entry.kind == "array"}
        attrs = {path: dict(tree.attrs(path)) for path in nodes}
        links = {path: destination(tree, path, link) for path, _, link in entries if link}
        return nodes, specs, attrs, links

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
                table.refuse(
                    f"{self._first.location!r} has no such {table.noun}. Join files of one kind."
                )
        if lacking := [group for group in self._tables if group not in tables]:
            raise DataError(
                f"cannot join: {lacking[0]!r} is a log or a pack in {self._first.location!r}, "
                f"but not in {tree.location!r}. Join files of one kind."
            )
        return {group: tables[group] for group in self._tables}

    def _with_axes(self, specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        return {
            path: with_axis(spec, self.axes[path], str(self.dim)) if path in self.axes else spec
            for path, spec in specs.items()
        }

    def _note_storage(self, tree: Tree, pieces: dict[str, Piece]) -> None:
        """Note how each piece is stored, and keep the smallest, as many as there is room for."""
        room = self._room_nbytes
        for path, piece in sorted(pieces.items(), key=lambda item: _nbytes(item[1])):
            try:
                backing = tree.backing(path)
            except UnsupportedError:
                continue  # Whoever reads the array is told why that cannot be done.
            whole = Box.whole(piece.shape)
            if not backing.layout.dtype.hasobject and (room := room - _nbytes(piece)) >= 0:
                piece = piece._replace(values=open_access(backing).read_box(whole))
            if isinstance(backing, RegionBacking):
                piece = piece._replace(splits_chunks=backing.splits_chunks)
            if isinstance(backing, ChunkBacking):
                format, layout = ChunkFormat.of(backing), backing.layout
                piece = piece._replace(
                    format=self._formats.setdefault(format, format),
                    fill=layout.fill.tobytes(),
                    stored_count=backing.stored_count(),
                    remote=backing.remote,
                )
                nbytes = layout.grid.count * (layout.chunk_nbytes + _PAYLOAD_NBYTES)
                aligned = piece.step or not piece.length % layout.chunks[self.axes[path]]
                if aligned and nbytes <= room:
                    payloads, masks = backing.fetch(layout.grid.touched(whole))
                    own = [None if each is None else bytes(each) for each in payloads]
                    piece, room = piece._replace(chunks=Encoded(own, masks)), room - nbytes
            pieces[path] = piece

    def _coordinate_range(self, tree: Tree, pieces: Mapping[str, Piece]) -> CoordinateRange | None:
        if (path := self.coordinate) is None:
            return None
        if (values := pieces[path].values) is None:
            values = open_access(tree.backing(path)).read_box(Box.whole(pieces[path].shape))
        return coordinate_range(values.ravel(), pieces[path].coding, path, tree.location)

    def _check_lengths(
        self, pieces: Mapping[str, Piece], tables: Collection[RowTable], location: str
    ) -> None:
        """Refuse arrays that were taken to share a nameless axis, if their lengths now differ."""
        if tables:
            rows, own = {t.rows for t in tables}, {path for t in tables for path in t.arrays}
            for path in pieces.keys() - own:
                if pieces[path].length not in rows:
                    raise DataError(
                        f"cannot join along axis 0: {path!r} has one value for each row in "
                        f"{self._first.location!r}, but not in {location!r}. Move it to a file "
                        "of its own."
                    )
            return
        paths = list({piece.length: path for path, piece in pieces.items()}.values())
        if len(paths) > 1:
            raise DataError(
                f"cannot join along axis {self.dim}: in {location!r}, {paths[0]!r} and "
                f"{paths[1]!r} differ in length there. Name the dimensions."
            )

    def _check_static(self, tree: Tree, path: str, coding: Coding) -> None:
        """Refuse an array that is not joined, unless it means the same in every part."""
        digest = _digest(tree, path, coding)
        known = self._static.setdefault(path, (tree.location, coding, digest))
        first, first_coding, first_digest = known
        if coding != first_coding:
            check_meanings(path, {first_coding: first, coding: tree.location})
        if digest == first_digest:
            return
        if self._stacks and path not in self._varying and not is_index(path, self._specs[path]):
            raise _Misjudged(self._first, {*self._varying, path})
        self._differs(path, "one set of values", "another", first, tree.location)

    def _refuse(self, mismatch: Mismatch, first: str, location: str) -> NoReturn:
        path, aspect, ours, theirs = mismatch
        if aspect != "kind":
            noun = "dimensions" if aspect == "dims" else "the shape"
            self._differs(path, f"{noun} {ours}", f"{theirs}", first, location)
        has, lacks = (location, first) if theirs else (first, location)
        raise DataError(
            f"cannot join: {has!r} has the {theirs or ours} {path!r}, but {lacks!r} does not. "
            "Join files that hold the same variables."
        )

    def _differs(self, path: str, one: str, other: str, first: str, location: str) -> NoReturn:
        raise DataError(
            f"cannot join along {self.dim!r}: {path!r} has {one} in {first!r}, but {other} "
            f"in {location!r}. The files must share one grid, and all that does not lie along "
            f"{self.dim!r}."
        )


def _nbytes(piece: Piece) -> int:
    return math.prod(piece.shape) * piece.coding.stored.itemsize


def _optional_nodes(nodes: Iterable[str], tables: Iterable[RowTable]) -> list[str]:
    """The optional arrays that a file has, and the groups that are there only to hold them."""
    optional = {p for t in tables for p in _with_parents(t.optional) - _with_parents(t.arrays)}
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
    """Find the arrays along `dim`. A number counts on the largest, and stands for a name there."""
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
    """Hash an array's values, so that type, packing, mask and time units make no difference."""
    digest = hashlib.sha256()
    for stored in slabs(open_access(tree.backing(path))):
        if stored.dtype.kind in "OSTU":
            digest.update(repr([spell(each) for each in stored.flat]).encode(errors="replace"))
        elif stored.dtype.kind not in "iuf":
            digest.update(stored.astype(coding.stored).tobytes())
        else:
            values, absent = coding.decode(stored)
            values = values[~absent]
            digest.update(absent.tobytes())
            if coding.time_units is not None:
                moments = coding.time_units.instants(values) or (coding.time_units, values.tolist())
                digest.update(repr((coding.time_units.calendar, moments)).encode())
            else:
                rounded = values.astype("f8") + 0.0  # Adding zero makes -0.0 into 0.0.
                digest.update(rounded.tobytes())
                if values.dtype.kind != "f":
                    digest.update(values[np.abs(rounded) >= 2**53].tobytes())
    return digest.digest()
