"""Conventions that count or number rows, which a join would make false.

The counts of logs and packs are amended. A join that would break any other is refused.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

from chunkwright.errors import CorruptError, DataError
from chunkwright.formats import log_layout
from chunkwright.formats.pack_layout import (
    COLUMNS_ATTR,
    FEATURES_ATTR,
    MEMBERS_ATTR,
    VERSION_ATTR,
    ColumnSpec,
    check_version,
)
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, join, split
from chunkwright.views.concat.backing import Piece
from chunkwright.views.concat.steps import Attrs, named_by

Amendments: TypeAlias = dict[str, dict[str, Any]]
"""By path, the attributes that the whole has in place of the first file's. None removes one."""

Pieces: TypeAlias = dict[str, list[Piece]]

_SOURCE_TYPES_ATTR = "src_np_dtypes"
_PADDED_ATTRS = {"length", "added_columns", "shape_suffix"}
_REPACK = "Pack their rows anew, as in pack(itertools.chain(*datasets), path)."

_PANDAS_ROWS = re.compile(r"table|values|block\d+_values|(axis1|index)(_label\d+)?")
_POINTERS = {"indptr": "indices", "event_index": "event_id"}
"""Arrays of positions in a neighbour, in sparse matrices and NeXus events."""

_APART = "Join the files with a program that knows this convention."
_UNINDEX = "Remove it with remove_index(), or write the files with index=False."


class RowTable(ABC):
    """One file's part of a log or a pack."""

    noun: ClassVar[str]
    location: str
    group: str
    rows: int
    arrays: list[str]
    """Those that every part has."""
    optional: dict[str, int]
    """Those that only a part with a None needs, with the number of zeros that stand for each."""
    indexed = True
    """Whether arrays may point into others, so that no rows can be left out."""

    def joins_by_position(self, dim: str | int | None) -> bool:
        """Whether `dim` stands for the first axis of each array, whatever its name there."""
        return False

    @abstractmethod
    def amend(self, parts: Sequence[Self], pieces: Pieces) -> Amendments:
        """Adjust `pieces`, and give the attributes of `parts` joined. `self` is the first part."""

    def refuse(self, cause: str) -> NoReturn:
        raise DataError(f"cannot join the {self.noun} {self.group!r} in {self.location!r}: {cause}")


def find_tables(tree: Tree, specs: Mapping[str, ArraySpec], attrs: Attrs) -> dict[str, RowTable]:
    """Find the logs and the pack in a tree, by the paths of their groups."""
    tables: dict[str, RowTable] = {}
    for path in attrs.keys() - specs.keys():
        names = attrs[path].keys()
        if names & {log_layout.VERSION_KEY, log_layout.HOOMD_KEY} and log_layout.is_log(tree, path):
            tables[path] = _Log(tree, path, specs, attrs)
        elif path == "/" and (VERSION_ATTR in names or names >= _PADDED_ATTRS):
            tables[path] = _Pack(tree.location, specs, attrs[path])
    return tables


class _Log(RowTable):
    noun = "log"

    def __init__(
        self, tree: Tree, group: str, specs: Mapping[str, ArraySpec], attrs: Attrs
    ) -> None:
        self.location, self.group = tree.location, group
        self.rows = log_layout.frame_count(tree, group)
        names = log_layout.column_names(tree, group)
        self._version = log_layout.version_of(tree, group)
        self._columns = {
            join(group, name): log_layout.column_layout(tree, group, name) for name in names
        }
        columns = self._columns.values()
        self._masks = {each.path: each.mask for each in columns if not each.indexes}
        self.arrays = [*self._columns, *(path for each in columns for path in each.indexes)]
        self._lengths = {path: specs[path].shape[0] for path in self.arrays}
        self._dims = {specs[path].dims[0] for path in self.arrays}
        self.indexed = len(self._masks) < len(columns)
        self.optional = dict.fromkeys(self._masks.values(), self.rows)
        self._unseen = {path for path in self.arrays if log_layout.UNSEEN_KEY in attrs[path]}
        for path in (*self._masks, *self.optional):
            if path in specs and specs[path].shape[:1] != (self.rows,):
                self.refuse(
                    f"it has {self.rows:,} frames, but {path!r} has the shape {specs[path].shape}. "
                    "Open it once with chunkwright.Log, which evens its columns."
                )

    def joins_by_position(self, dim: str | int | None) -> bool:
        if self.indexed:
            return dim in (0, log_layout.FRAME_DIM)
        return dim == 0 and self._dims <= {None, log_layout.FRAME_DIM}

    def amend(self, parts: Sequence[Self], pieces: Pieces) -> Amendments:
        if self.indexed:
            frames = sum(part.rows for part in parts)
        else:
            frames = sum(piece.length for piece in pieces[self.arrays[0]])
        amended: Amendments = {self.group: {log_layout.FRAMES_KEY: frames}}
        amended[self.group][log_layout.TRUNCATIONS_KEY] = None
        if (version := max(part._version for part in parts)) > self._version:
            amended[self.group][log_layout.VERSION_KEY] = version
        for path, column in self._columns.items():
            for part in parts:
                if str(part._columns[path].time) != str(column.time):
                    part.refuse(
                        f"{path!r} has times of another unit in {self.location!r}, or none. "
                        "Declare its type with dtypes= as you log."
                    )
            if column.frames:
                _shift(pieces[column.frames], [part.rows for part in parts], shared=0)
            if column.offsets:
                _shift(pieces[column.offsets], [part._lengths[path] for part in parts], shared=1)
            if not all(path in part._unseen for part in parts):
                amended[path] = {log_layout.UNSEEN_KEY: None}
        for path, mask in self._masks.items():
            # A column of floats has no mask, so there the blank of another type would be a value.
            kinds = {piece.coding.stored.kind for piece in pieces[path]}
            if mask in pieces and len(kinds) > 1 and kinds != set("iu"):
                self.refuse(
                    f"{path!r} holds None, and differs in type between the files. Declare its "
                    "type with dtypes= as you log."
                )
        return amended


class _Pack(RowTable):
    noun, group = "pack", "/"

    def __init__(
        self, location: str, specs: Mapping[str, ArraySpec], attrs: Mapping[str, Any]
    ) -> None:
        self.location = location
        check_version(attrs, location)
        self._item_type, self._flat = str(attrs.get("item_type")), COLUMNS_ATTR in attrs
        self._members, self._features = attrs.get(MEMBERS_ATTR), attrs.get(FEATURES_ATTR)
        try:
            self.rows = int(attrs["length"])
            self._columns = [*map(ColumnSpec.from_json, json.loads(attrs.get(COLUMNS_ATTR, "[]")))]
            self._source_types = dict(json.loads(attrs.get(_SOURCE_TYPES_ATTR, "{}")))
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptError(
                f"cannot join the pack {location!r}: its attributes are damaged ({error}). Pack "
                "it anew."
            ) from None
        self.optional = {
            f"/{column.path}/{role}": length
            for column in self._columns
            for role, length in (("outlines", 0), ("outline_offsets", self.rows + 1))
        }
        shapes = {
            column.path_of(role): shape
            for column in self._columns
            for role, (shape, _) in column.arrays(self.rows).items()
        }
        if not self._flat:
            shapes = {p: spec.shape for p, spec in specs.items() if spec.shape[:1] == (self.rows,)}
        for path, shape in shapes.items():
            if path not in specs or specs[path].shape != shape:
                self.refuse(f"{path!r} is not as its attributes describe it. Pack it anew.")
        self.arrays = [path for path in shapes if path not in self.optional]

    def amend(self, parts: Sequence[Self], pieces: Pieces) -> Amendments:
        for part in parts:
            if part._form != self._form:
                part.refuse(f"its items differ in form from those of {self.location!r}. {_REPACK}")
        described = [part for part in parts if part._features]
        for part in described:
            if part._features != described[0]._features:
                part.refuse(
                    f"its features differ from those of {described[0].location!r}. {_REPACK}"
                )
        attrs: dict[str, Any] = {"length": sum(part.rows for part in parts)}
        if self._flat:
            columns = list(zip(*(part._columns for part in parts), strict=True))
            attrs[COLUMNS_ATTR] = json.dumps([self._merged(each).to_json() for each in columns])
            for each in columns:
                _shift_offsets(each, pieces)
        elif self._source_types:
            types = {name: self._source_type(name, parts) for name in self._source_types}
            attrs[_SOURCE_TYPES_ATTR] = json.dumps(types)
        return {"/": attrs}

    @property
    def _form(self) -> object:
        names = [column.name for column in self._columns]
        return self._item_type, names, {*self._source_types}, self._members

    def _merged(self, columns: Sequence[ColumnSpec]) -> ColumnSpec:
        first = columns[0]
        types = {
            (c.kind, c.dtype if c.kind == "number" else None, c.source_type, len(c.largest))
            for c in columns
        }
        if len(types) > 1:
            self.refuse(f"the column {first.name!r} differs in type between the files. {_REPACK}")
        lengths = list(zip(*(column.largest for column in columns), strict=True))
        varying = {axis for axis, each in enumerate(lengths) if len(set(each)) > 1}
        merged = replace(
            first,
            dtype=max((column.dtype for column in columns), key=lambda dtype: dtype.itemsize),
            largest=tuple(map(max, lengths)),
            varying=tuple(sorted(varying.union(*(column.varying for column in columns)))),
            size=sum(column.size for column in columns),
            text_nbytes=sum(column.text_nbytes for column in columns),
            most_characters=max(column.most_characters for column in columns),
            outline_size=sum(column.outline_size for column in columns),
        )
        if len({(c.tail, bool(c.varying), c.stores_shapes) for c in (merged, *columns)}) > 1:
            self.refuse(f"the column {first.name!r} differs in shape between the files. {_REPACK}")
        return merged

    def _source_type(self, name: str, parts: Sequence[Self]) -> str:
        types = {str(part._source_types[name]) for part in parts}
        if all(each.startswith(("<U", "|S")) for each in types) and len({t[1] for t in types}) == 1:
            return max(types, key=lambda each: int(each[2:]))
        if len(types) > 1:
            self.refuse(f"the column {name!r} differs in type between the files. {_REPACK}")
        return types.pop()


def _shift_offsets(columns: Sequence[ColumnSpec], pieces: Pieces) -> None:
    """Make each file's offsets go on from the last of the file before, which they replace."""
    for role in columns[0].ends:
        counts = [column.ends[role] for column in columns]
        if (each := pieces.get(f"/{columns[0].path}/{role}")) is not None:
            _shift(each, counts, shared=1)


def _shift(pieces: list[Piece], counts: Sequence[int], *, shared: int) -> None:
    """Add to each piece's numbers the counts before it. Neighbours have `shared` in common."""
    shift = 0
    for index, (piece, count) in enumerate(zip(pieces, counts, strict=True)):
        length = piece.length - shared * (index < len(pieces) - 1)
        pieces[index] = piece._replace(length=length, shift=shift)
        shift += count


def check_pointers(
    specs: Mapping[str, ArraySpec],
    attrs: Attrs,
    axes: Mapping[str, int],
    dim: str | int,
    where: str,
) -> None:
    """Refuse a join of the arrays `axes` that would leave some number pointing at other rows."""
    for path, cause in (*_cf_faults(specs, attrs, axes, dim), *_table_faults(attrs, axes)):
        raise DataError(f"cannot join along {dim!r}: {path!r} in {where!r} {cause}")


def _cf_faults(
    specs: Mapping[str, ArraySpec], attrs: Attrs, axes: Mapping[str, int], dim: str | int
) -> Iterator[tuple[str, str]]:
    def names_dim(path: str, name: str) -> bool:
        words = _text(attrs, path, name).split()
        # An axis without a name may be any dimension but the array's own.
        unknown = isinstance(dim, int) and path not in axes
        return bool(words) and (unknown or dim in [split(word)[1] for word in words])

    for path in specs:
        if names_dim(path, "sample_dimension") or (
            path in axes and _text(attrs, path, "sample_dimension")
        ):
            yield path, f"counts the samples of a ragged array, which a join would mix. {_APART}"
        if names_dim(path, "instance_dimension"):
            yield path, "holds positions along that dimension. Join along its own instead."
        if names_dim(path, "compress"):
            yield path, "holds positions in a grid with that dimension. Expand it first."
    nodes = named_by(attrs, ("node_coordinates",))
    for counts, owner in named_by(attrs, ("node_count", "part_node_count")).items():
        if counts not in axes and any(nodes.get(path) == owner for path in axes):
            yield counts, f"counts the nodes of geometries, which a join would mix. {_APART}"
        elif counts in axes:
            yield counts, f"counts the nodes of geometries, whose nodes lie elsewhere. {_APART}"
    for path, mesh in nodes.items():
        numbered = path in axes and len(specs[path].shape) == 1
        if numbered and any(name.endswith("_connectivity") for name in attrs[mesh]):
            yield mesh, f"is a mesh that refers to those nodes by number. {_APART}"


def _table_faults(attrs: Attrs, axes: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    frames = [path for path in attrs if "pandas_type" in attrs[path]]
    for path, axis in axes.items():
        group, name = split(path)
        if _text(attrs, index := join(group, f"_i_{name}"), "CLASS") == "TINDEX":
            yield index, f"is a PyTables index, which would cover one file's rows. {_UNINDEX}"
        for frame in frames:
            pickled = _text(attrs, path, "CLASS") == "VLARRAY"
            by_row = group == frame and not axis and _PANDAS_ROWS.fullmatch(name) and not pickled
            if path.startswith(f"{frame.rstrip('/')}/") and not by_row:
                yield path, "is part of a pandas table, but not of its rows. Use pandas.concat."
    for path in attrs:
        group, name = split(path)
        rows = join(group, _POINTERS[name]) if name in _POINTERS else None
        if rows in attrs and (path in axes or rows in axes):
            yield path, f"holds positions in {rows!r}, which a join would move. {_APART}"


def _text(attrs: Attrs, path: str, name: str) -> str:
    value = attrs.get(path, {}).get(name)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
