"""One look at every part: what it holds, how that is stored, and whether it fits the others."""

import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Self

from chunkwright.cf.coding import TIME_ATTRS, Coding, read_coding, spell
from chunkwright.cf.quantization import Rounding
from chunkwright.engine.routes import open_access
from chunkwright.errors import DataError, OptionError, UnsupportedError
from chunkwright.formats.convert.links import destination
from chunkwright.model.backing import ChunkBacking, Encoded, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec
from chunkwright.model.structure import axis_mismatches
from chunkwright.model.tree import Entry, Link, Tree, split
from chunkwright.model.units import KiB, MiB
from chunkwright.views.concat.backing import ChunkFormat, Piece, comparable, slabs
from chunkwright.views.concat.places import PLACE_NBYTES, Places
from chunkwright.views.concat.provenance import Provenance
from chunkwright.views.concat.sorting import CoordinateRange, coordinate_range
from chunkwright.views.concat.steps import (
    BOUNDS_ATTRS,
    Attrs,
    coordinate_paths,
    is_index,
    is_step,
    named_by,
    stacked_paths,
    with_axis,
)
from chunkwright.views.concat.tables import RowTable, check_pointers, find_tables
from chunkwright.views.concat.transposing import DimensionOrders
from chunkwright.views.options import SourceOptions
from chunkwright.views.view import in_turn, release

_KEPT_NBYTES = 64 * KiB
_ALL_KEPT_NBYTES = 24 * MiB
"""Keeping small arrays and chunk indexes saves opening a file again. These bound one, and all."""

_PAYLOAD_NBYTES = 48
"""What Python spends on a kept chunk besides its bytes."""


_RANGE_ATTRS = ("valid_min", "valid_max", "valid_range", "actual_range")


class PartSummary(NamedTuple):
    """All that is remembered of one part."""

    part: Tree
    entries: Sequence[Entry]
    pieces: dict[str, Piece]
    """An array that is not joined may have the piece of an earlier part, with the same bytes."""
    length: int | None
    """How many steps it has. None if it lacks the dimension."""
    coordinate: str | None
    covers: CoordinateRange | None
    tables: Mapping[str, RowTable]
    optional: Collection[str]
    """The arrays that it has but a log or a pack may lack, and the groups that hold only such."""


class _Form(NamedTuple):
    """One shape that an array has, and the first part in which it does."""

    spec: ArraySpec
    step: bool
    location: str


class Survey:
    """What the parts hold between them. There are at most `count` of them.

    `dim` is the name or the number of the joined axis, or None if the parts are only merged.
    """

    def __init__(self, count: int, dim: str | int | None, options: SourceOptions) -> None:
        self.dim = dim if dim is None or isinstance(dim, str) else int(dim)
        self._options, self._count, self._first_location = options, count, ""
        self._stacks = dim is not None and dim == options.stack
        self.summaries: list[PartSummary] = []
        self.axes: dict[str, int] = {}
        """The joined arrays, each with the axis along which it is joined."""
        self.specs: dict[str, ArraySpec] = {}
        """Each array as the first part that has it stores it."""
        self.coordinates: set[str] = set()
        self.bounds: dict[str, str] = {}
        """The path of each array of cell bounds, with that of its coordinate."""
        self.links: dict[str, Link] = {}
        self.roundings: dict[str, set[Rounding]] = defaultdict(set)
        self.differing_attrs: dict[str, set[str]] = defaultdict(set)
        self.fixed: set[str] = set()
        """The arrays that lack the dimension in a part that has it."""
        self.provenance = Provenance()
        self._orders = DimensionOrders()
        self._stacked: dict[str, None] = {}
        self._kinds: dict[str, tuple[str, str]] = {}
        self._forms: dict[str, dict[Hashable, _Form]] = defaultdict(dict)
        self._listings: dict[tuple[Entry, ...], tuple[Entry, ...]] = {}
        self._families: dict[frozenset[str], tuple[str, dict[str, Link]]] = {}
        """By the paths of their groups and arrays, the first such part and its links."""
        self._unequal_links: set[str] = set()
        self._tables: dict[str, RowTable] = {}
        self._attrs: dict[str, dict[str, str]] = {}
        self._latest_attrs: dict[str, Mapping[str, Any]] = {}
        self._latest_codings: dict[str, tuple[ArraySpec, Mapping[str, Any], Coding]] = {}
        """Most parts repeat the one before, which is quicker to see than to read them."""
        self._variants: dict[tuple[Any, ...], Piece] = {}
        self._formats: dict[ChunkFormat | None, ChunkFormat | None] = {}
        self._room_nbytes = min(_KEPT_NBYTES, _ALL_KEPT_NBYTES // count)

    @classmethod
    def of(cls, parts: Sequence[Tree], dim: str | int | None, options: SourceOptions) -> Self:
        """Add all parts. Each is released before the next is opened."""
        survey = cls(len(parts), dim, options)
        for part in in_turn(parts):
            survey.add(part)
            release(part)
        return survey

    @property
    def differing_links(self) -> set[str]:
        """The links that some part lacks or has otherwise, and those that lead through such."""
        found = set(self._unequal_links)
        ways = {p: _with_parents([link.target]) for p, link in self.links.items() if not link.file}
        while more := {path for path, way in ways.items() if way & found} - found:
            found |= more
        return found

    def digest_of(self, piece: Piece) -> bytes | None:
        """The hash of the values of a piece that is not joined."""
        return next((key[-1] for key, each in self._variants.items() if each is piece), None)

    def add(self, tree: Tree) -> None:
        self._first_location = self._first_location or tree.location
        list(tree.inputs())  # A file is stamped as it is named, which must be before it is read.
        entries = tuple(tree.walk(follow_links=self._options.follow_links))
        nodes = [entry.path for entry in entries if entry.kind in ("group", "array")]
        specs = {entry.path: tree.spec(entry.path) for entry in entries if entry.kind == "array"}
        if (aligned := self._orders.align(tree, specs, self.dim)) is not tree:
            tree, specs = aligned, {path: aligned.spec(path) for path in specs}
        attrs = {path: dict(tree.attrs(path)) for path in nodes}
        self._note_names(tree, entries, nodes)
        step = self.dim is not None and (self._stacks or is_step(specs, self.dim))
        found = find_tables(tree, specs, attrs)
        for table in found.values():
            # Early Zarr logs have no names for their axes, and join later ones all the same.
            for path in (
                self.specs.keys() & table.arrays if table.joins_by_position(self.dim) else ()
            ):
                if len(dims := self.specs[path].dims) == len(specs[path].dims):
                    specs[path] = replace(specs[path], dims=dims)
        axes = self._axes_of(specs, attrs, found, step, tree.location)
        tables = self._joined_tables(found, axes, step, tree.location)
        optional, extra = _optional_nodes(nodes, tables.values()), {}
        for path in optional:
            own = attrs.pop(path)
            axes.pop(path, None)
            if spec := specs.pop(path, None):
                coding = read_coding(spec.dtype, own, spec.fill_value)
                extra[path] = Piece(tree, spec.shape, spec.shape[0], coding)
        if self.dim is not None and (self._count > 1 or self._options.overlap != "refuse"):
            check_pointers(specs, attrs, axes, self.dim, tree.location)
        self._note_structure(specs, attrs, axes, step, tree.location)
        pieces = self._pieces(tree, specs, attrs, axes, step)
        if isinstance(self.dim, int):
            self._check_lengths({p: pieces[p] for p in axes}, tables.values(), tree.location)
        named = [p for p in axes if split(p)[1] == self.dim and len(specs[p].shape) == (not step)]
        coordinate = min(named, key=lambda path: path.count("/"), default=None)
        covers = _coordinate_range(coordinate, pieces[coordinate]) if coordinate else None
        lengths = [table.rows for table in tables.values()]
        lengths += [pieces[path].length for path in ([coordinate] if coordinate else axes)]
        self.summaries.append(
            PartSummary(
                tree,
                self._listings.setdefault(entries, entries),
                pieces | extra,
                lengths[0] if lengths else None,
                coordinate,
                covers,
                tables,
                optional,
            )
        )

    def _note_names(self, tree: Tree, entries: Sequence[Entry], nodes: Sequence[str]) -> None:
        """Refuse a name that stands for two kinds of thing, and compare links."""
        for path, kind, link in entries:
            own = "link" if link else kind
            first, location = self._kinds.setdefault(path, (own, tree.location))
            if own != first:
                self._refuse(
                    f"{location!r} has the {first} {path!r}, but {tree.location!r} has the {own} "
                    "of that name. Leave it out with drop (--drop)."
                )
        family = frozenset(nodes)
        if self.dim is None and family in self._families:
            raise OptionError(
                f"there are {self._count:,} sources, and {self._families[family][0]!r} and "
                f"{tree.location!r} hold the same variables. To join them, name the dimension with "
                "concat (--concat time), or a new one with stack (--stack member)."
            )
        links = {path: destination(tree, path, link) for path, _, link in entries if link}
        _, usual = self._families.setdefault(family, (tree.location, links))
        self._unequal_links |= {path for path, _ in usual.items() ^ links.items()}
        self._unequal_links |= {p for p, to in links.items() if self.links.setdefault(p, to) != to}

    def _axes_of(
        self,
        specs: Mapping[str, ArraySpec],
        attrs: Attrs,
        tables: Mapping[str, RowTable],
        step: bool,
        location: str,
    ) -> dict[str, int]:
        """The arrays that one part has along the dimension, or that gain it."""
        if any(table.joins_by_position(self.dim) for table in tables.values()):
            self.dim = self.dim if self.summaries else 0
        elif isinstance(self.dim, int) and not self.summaries:
            self.dim = _named_axis(specs, self.dim, location)
        if (dim := self.dim) is None:
            return {}
        if isinstance(dim, int):
            own = _nameless_axes(specs, dim, tables)
            along = (p for p in specs if p in (self.axes if p in self.specs else own))
            return {path: dim for path in along if dim < len(specs[path].shape)}
        axes = {path: spec.dims.index(dim) for path, spec in specs.items() if dim in spec.dims}
        if step and axes:
            raise OptionError(
                f"cannot stack along {dim!r}: {location!r} has that dimension already. Choose "
                f"another name, or join the files along it with concat (--concat {dim})."
            )
        for path in axes:
            if specs[path].dims.count(dim) > 1:
                raise DataError(
                    f"cannot join {path!r} in {location!r}: it has {dim!r} on two axes."
                )
        return dict.fromkeys(stacked_paths(specs, attrs, dim), 0) if step else axes

    def _joined_tables(
        self, tables: Mapping[str, RowTable], axes: Mapping[str, int], step: bool, location: str
    ) -> dict[str, RowTable]:
        """The logs and packs that gain rows. All parts must have them, with the same columns."""
        joined = {}
        for group, table in tables.items():
            own = {axes.get(path) for path in table.arrays}
            if own == {0} and not step:
                joined[group] = table
            elif self.dim is not None and (0 in own or (table.noun == "pack" and own - {None})):
                table.refuse(
                    f"{self.dim!r} is not the first axis of all its arrays. Join along axis 0 "
                    "(--concat 0), in files that give that axis one name or none."
                )
            elif self.dim is None and (table.noun == "pack" or group in self._attrs):
                table.refuse("it cannot be merged with other arrays. Join it with --concat 0.")
        first = self._first_location
        if not self.summaries:
            self._tables = joined
        for group in joined.keys() - self._tables.keys():
            joined[group].refuse(
                f"{first!r} has no such {joined[group].noun}. Join files of one kind."
            )
        for group, table in self._tables.items():
            if group not in tables:
                raise DataError(
                    f"cannot join: {group!r} is a log or a pack in {first!r}, but not in "
                    f"{location!r}. Join files of one kind."
                )
            for path in sorted({*table.arrays} ^ {*tables[group].arrays}):
                has, lacks = (first, location) if path in table.arrays else (location, first)
                raise DataError(
                    f"cannot join: {has!r} has the array {path!r}, but {lacks!r} does not. Join "
                    "files that hold the same columns, or leave it out with drop (--drop)."
                )
        return {group: tables[group] for group in self._tables}

    def _note_structure(
        self,
        specs: Mapping[str, ArraySpec],
        attrs: Attrs,
        axes: Mapping[str, int],
        step: bool,
        location: str,
    ) -> None:
        for path, spec in specs.items():
            self.specs.setdefault(path, spec)
            form = _Form(spec, step, location)
            self._forms[path].setdefault((spec.dims, spec.shape, spec.null, step), form)
        if step:
            self._stacked |= dict.fromkeys(axes)
        elif axes:
            self.axes = {**axes, **self.axes}
            self.fixed |= specs.keys() - axes.keys()
        self.provenance.add(attrs["/"])
        self.coordinates |= coordinate_paths(specs, attrs)
        self.bounds |= named_by(attrs, BOUNDS_ATTRS)
        for path, each in attrs.items():
            if path in self._latest_attrs and _are_identical(each, self._latest_attrs[path]):
                continue
            self._latest_attrs[path] = each
            if rounding := Rounding.recorded(each):
                self.roundings[path].add(rounding)
            spelled = {name: spell(value) for name, value in each.items()}
            first = self._attrs.setdefault(path, spelled)
            self.differing_attrs[path] |= {name for name, _ in first.items() ^ spelled.items()}

    def _pieces(
        self,
        tree: Tree,
        specs: Mapping[str, ArraySpec],
        attrs: Attrs,
        axes: Mapping[str, int],
        step: bool,
    ) -> dict[str, Piece]:
        pieces, room = {}, self._room_nbytes
        for path, spec in sorted(specs.items(), key=lambda item: item[1].nbytes):
            # Cell bounds are in the units of their coordinate, and need not say so.
            own, bounded = attrs[path], attrs.get(self.bounds.get(path, path), {})
            inherited = {name: bounded[name] for name in TIME_ATTRS if name in bounded}
            coding = self._coding(path, spec, {**inherited, **own})
            ranges = {name: own[name] for name in _RANGE_ATTRS if name in own} or None
            along = path in axes and not step
            length = spec.shape[axes[path]] if along else 1
            piece = Piece(tree, spec.shape, length, coding, not along, ranges=ranges)
            if path in axes:
                pieces[path], room = self._with_storage(path, piece, axes[path], room)
                continue
            masks = coding.unwritten, coding.valid
            key = path, spec.shape, coding, masks, _digest(tree, path)
            if key not in self._variants:
                self._variants[key], room = self._with_storage(path, piece, 0, room)
            pieces[path] = self._variants[key]
        return {path: pieces[path] for path in specs}

    def _coding(self, path: str, spec: ArraySpec, attrs: Mapping[str, Any]) -> Coding:
        latest = self._latest_codings.get(path)
        if latest is None or latest[0] is not spec or not _are_identical(latest[1], attrs):
            latest = spec, attrs, read_coding(spec.dtype, attrs, spec.fill_value)
            self._latest_codings[path] = latest
        return latest[2]

    def _with_storage(self, path: str, piece: Piece, axis: int, room: int) -> tuple[Piece, int]:
        """Note how a piece is stored, and keep it if there is room. Give the room that is left."""
        try:
            backing = piece.part.backing(path)
        except UnsupportedError:
            return piece, room  # Whoever reads the array is told why that cannot be done.
        whole, layout = Box.whole(piece.shape), backing.layout
        piece = piece._replace(chunk_nbytes=layout.chunk_nbytes)
        if not layout.dtype.hasobject and _nbytes(piece) <= room:
            room -= _nbytes(piece)
            piece = piece._replace(values=open_access(backing).read_box(whole))
        if isinstance(backing, RegionBacking):
            nbytes = max(layout.chunk_nbytes, backing.buffer_nbytes)
            piece = piece._replace(
                splits_chunks=backing.splits_chunks, remote=backing.remote, chunk_nbytes=nbytes
            )
        elif isinstance(backing, ChunkBacking):
            format, count = ChunkFormat.of(backing), layout.grid.count
            nbytes = count * (layout.chunk_nbytes + _PAYLOAD_NBYTES)
            aligned = piece.step or not piece.length % layout.chunks[axis]
            if aligned and nbytes <= room and path not in self.coordinates:
                payloads, masks = backing.fetch(layout.grid.touched(whole))
                own = [None if each is None else bytes(each) for each in payloads]
                piece, room = piece._replace(chunks=Encoded(own, masks)), room - nbytes
            elif (nbytes := count * PLACE_NBYTES) <= room and path not in self.coordinates:
                piece, room = piece._replace(places=Places.of(backing)), room - nbytes
            piece = piece._replace(
                format=self._formats.setdefault(format, format),
                fill=layout.fill.tobytes(),
                stored_count=backing.stored_count(),
                remote=backing.remote,
            )
        else:
            piece = piece._replace(chunk_nbytes=0)  # Any part of it can be read alone.
        return piece, room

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
                        f"{self._first_location!r}, but not in {location!r}. Leave it out with "
                        "drop (--drop)."
                    )
            return
        paths = list({piece.length: path for path, piece in pieces.items()}.values())
        if len(paths) > 1:
            raise DataError(
                f"cannot join along axis {self.dim}: in {location!r}, {paths[0]!r} and "
                f"{paths[1]!r} differ in length there. Name the dimensions."
            )

    def conclude(self) -> None:
        """A part that has the dimension says which arrays lie along it. Then compare shapes."""
        self.axes = {p: 0 for p in self._stacked if p not in self.fixed} | self.axes
        if self.dim is not None and not self.axes:
            known = dict.fromkeys(name for s in self.specs.values() for name in s.dims if name)
            hint = suggestion(self.dim, known, "dimensions")
            raise OptionError(
                f"cannot join along {self.dim!r}: no array in {self._first_location!r} has that "
                f"dimension, and no scalar has that name. {hint} To make a new one, use stack "
                "(--stack)."
            )
        for path in sorted(self._forms, key=lambda each: not is_index(each, self.specs[each])):
            self._compare_forms(path, list(self._forms[path].values()))
        lengths: dict[tuple[str, str], tuple[int, str, str]] = {}
        for path, forms in self._forms.items() if len(self._families) > 1 else ():
            spec, _, location = next(iter(forms.values()))
            for dim, length in zip(spec.dims, spec.shape, strict=True):
                if dim is None or dim == self.dim:
                    continue
                first = lengths.setdefault((split(path)[0], dim), (length, path, location))
                if first[0] != length and first[2] != location:
                    self._refuse(
                        f"{dim!r} has the length {first[0]:,} for {first[1]!r} in {first[2]!r}, "
                        f"but {length:,} for {path!r} in {location!r}. Leave one of them out with "
                        "drop (--drop)."
                    )

    def _compare_forms(self, path: str, forms: Sequence[_Form]) -> None:
        axis = self.axes.get(path)
        first, *others = (
            with_axis(spec, axis, str(self.dim)) if step and axis is not None else spec
            for spec, step, _ in forms
        )
        for other, form in zip(others, forms[1:], strict=True):
            for _, aspect, ours, theirs in axis_mismatches(path, first, other, free_axis=axis):
                way = "The files must share one grid. Choose files that do, or leave it out with "
                way += "drop (--drop)."
                if self.dim is None and is_index(path, first):
                    way = f"To join them along it, use concat (--concat {split(path)[1]})."
                if is_index(path, first):
                    way += f" For a range that all cover, use sel (--sel {split(path)[1]}=A..B)."
                self._refuse(
                    f"{path!r} has {'dimensions' if aspect == 'dims' else 'the shape'} {ours} in "
                    f"{forms[0].location!r}, but {theirs} in {form.location!r}. {way}"
                )

    def _refuse(self, cause: str) -> NoReturn:
        raise refusal(self.dim, cause)


class SurveyedParts(list[Tree]):
    """Parts that a survey has seen already, all of them and in this order."""

    def __init__(self, parts: Iterable[Tree], survey: Survey) -> None:
        super().__init__(parts)
        self.survey = survey


def refusal(dim: str | int | None, cause: str) -> DataError:
    return DataError(f"cannot {'merge' if dim is None else f'join along {dim!r}'}: {cause}")


def _coordinate_range(path: str, piece: Piece) -> CoordinateRange | None:
    if (values := piece.values) is None:
        values = open_access(piece.part.backing(path)).read_box(Box.whole(piece.shape))
    return coordinate_range(values.ravel(), piece.coding, path, piece.part.location)


def _are_identical(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether attributes are the very same objects, as those of files that are alike will be."""
    return [*ours] == [*theirs] and all(map(operator.is_, ours.values(), theirs.values()))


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


def _largest(specs: Mapping[str, ArraySpec]) -> ArraySpec | None:
    return max(specs.values(), key=lambda s: (len(s.shape), math.prod(s.shape)), default=None)


def _named_axis(specs: Mapping[str, ArraySpec], number: int, location: str) -> str | int:
    """A number counts on the largest array, and stands for the name that the axis has there."""
    main = _largest(specs)
    if main is None or not -len(main.shape) <= number < len(main.shape):
        raise OptionError(f"cannot join along axis {number}: no array in {location!r} has it.")
    axis = number % len(main.shape)
    return main.dims[axis] or axis


def _nameless_axes(
    specs: Mapping[str, ArraySpec], axis: int, tables: Mapping[str, RowTable]
) -> set[str]:
    """The arrays with a row for each of a log or a pack, or else as long as the largest."""
    if axis == 0 and (own := {path for table in tables.values() for path in table.arrays}):
        rows = {(table.rows,) for table in tables.values()}
        return {path for path, spec in specs.items() if path in own or spec.shape[:1] in rows}
    main = _largest(specs)
    length = main.shape[axis : axis + 1] if main else ()
    return {
        path for path, spec in specs.items() if length and spec.shape[axis : axis + 1] == length
    }


def _digest(tree: Tree, path: str) -> bytes:
    """Hash an array's stored values."""
    digest, access = hashlib.sha256(), open_access(tree.backing(path))
    digest.update(repr(access.layout.dtype).encode())
    for stored in slabs(access):
        digest.update(comparable(stored))
    return digest.digest()
