"""The columns of one file as of one commit: a pack, a log, or any arrays that share a length."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.datasets.columns import (
    ArrayColumn,
    Batch,
    DatasetColumn,
    FlatColumn,
    Form,
    LogColumn,
    ShapeColumn,
    damaged,
)
from chunkwright.datasets.nesting import Members, with_members
from chunkwright.engine.rows import Rows, open_rows
from chunkwright.errors import Error, FormatError, MissingObjectError
from chunkwright.formats import log_layout
from chunkwright.formats.pack_layout import (
    COLUMNS_ATTR,
    FEATURES_ATTR,
    MEMBERS_ATTR,
    SHAPE_SUFFIX,
    ColumnSpec,
    check_version,
    shape_suffix,
)
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree, join
from chunkwright.model.types import Values

_JSON_ATTRS = ("file_kwds", "info", "load_as_complex", "src_np_dtypes", "user_attrs")
_CODING_ATTRS = (
    "units",
    "calendar",
    "scale_factor",
    "add_offset",
    "_Unsigned",
    "_FillValue",
    "missing_value",
)

Shaping: TypeAlias = Literal["fields", "padded", "raw"]


class MissingColumnError(MissingObjectError, ValueError):
    """No column has that name. torchwrench raises ValueError."""


class Choice(NamedTuple):
    """What a dataset takes from a file."""

    group: str = "/"
    columns: tuple[str, ...] | None = None


@frozen
class Schema:
    """What a dataset's rows are like."""

    location: str
    length: int
    names: list[str]
    """The columns of an item. Members of nested ones are not among them."""
    added: dict[str, str]
    """The columns that only give shapes, each with the one that it describes."""
    forms: dict[str, Form]
    members: Members
    attrs: dict[str, Any]
    codings: dict[str, dict[str, str]] = field(default_factory=dict)
    """By column, the attributes that say what its numbers mean."""
    dims: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    """By column, the names of its axes, where the file has any."""

    @property
    def has_tuples(self) -> bool:
        return str(self.attrs["item_type"]) == "tuple"

    def form(self, name: str) -> Form:
        if not isinstance(name, str) or name not in self.forms:
            raise _missing(name, self.location, self.forms)
        return self.forms[name]


@frozen
class DatasetTable:
    """The columns of a file, as of one commit."""

    tree: Tree
    schema: Schema
    columns: dict[str, DatasetColumn]
    arrays: list[Rows]

    def read(self, wanted: Mapping[str, Shaping], rows: Values) -> dict[str, Batch]:
        columns = self.columns
        return {
            name: columns[name].read(rows)
            if shaping == "fields"
            else columns[name].padded(rows, raw=shaping == "raw")
            for name, shaping in wanted.items()
        }


class TableSession(Session):
    """A session that keeps its table until another handle commits, or the process forks."""

    def __init__(self, options: OpenOptions, choice: Choice) -> None:
        self._table: DatasetTable | None = None
        self._choice = choice
        super().__init__(options)

    def table(self) -> DatasetTable:
        """The table. Its columns can be read only within the same call of `reading`."""
        tree, table = self.tree, self._table
        if table is None or table.tree is not tree:
            choice = self._choice._replace(group=_find_group(tree, self._choice))
            attrs = group_attrs(tree, choice.group)
            check_version(attrs, tree.location)
            read = _log_table if log_layout.is_log(tree, choice.group) else _array_table
            read = _flat_table if COLUMNS_ATTR in attrs else read
            table = self._table = read(self, choice, attrs)
        return table

    def forget(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            # A map keeps the file locked, and some traceback may still hold the table.
            for array in table.arrays:
                array.close()
        super().forget()


def _find_group(tree: Tree, choice: Choice) -> str:
    """The group asked for. A root that holds nothing but one log stands for that log."""
    group = choice.group
    if group != "/" and tree.kind(group) != "group":
        groups = [each.path for each in tree.walk() if each.kind == "group"]
        raise MissingObjectError(
            f"there is no group {group!r} in {tree.location!r}. "
            f"{suggestion(group, groups, 'groups')}"
        )
    if group != "/" or tree.kind("/") != "group":
        return group
    if any(tree.kind(join("/", name)) == "array" for name in choice.columns or ()):
        return group
    paths = [join("/", name) for name in tree.children("/")]
    return paths[0] if len(paths) == 1 and log_layout.is_log(tree, paths[0]) else group


def _open_arrays(session: Session, paths: list[str], *, grown: bool = False) -> dict[str, Rows]:
    backings = [session.tree.backing(path) for path in paths]
    arrays = open_rows(backings, session.workers, session.memory, map_chunks=grown)
    return dict(zip(paths, arrays, strict=True))


def group_attrs(tree: Tree, group: str) -> dict[str, Any]:
    """A group's attributes, with torchwrench's defaults, and its JSON decoded."""
    attrs: dict[str, Any] = {name: {} for name in _JSON_ATTRS} | {"user_attrs": None}
    attrs |= {"item_type": "dict", "encoding": "utf-8", "shape_suffix": SHAPE_SUFFIX}
    stored = tree.attrs(group)
    for name in stored:
        try:
            value = stored[name]
            value = attrs[name] = value.decode() if isinstance(value, bytes) else value
            if name in (*_JSON_ATTRS, MEMBERS_ATTR, FEATURES_ATTR) and isinstance(value, str):
                attrs[name] = json.loads(value)
        except (Error, ValueError, RecursionError):
            # Any file may have an attribute of such a name that is no JSON, or one of odd type.
            if name in ("src_np_dtypes", "load_as_complex", COLUMNS_ATTR, MEMBERS_ATTR):
                raise damaged(repr(tree.location), f"its {name!r} cannot be read") from None
    added = np.ravel(attrs.get("added_columns", [])).tolist()
    attrs["added_columns"] = [name.decode() if isinstance(name, bytes) else name for name in added]
    return attrs


def flat_columns(attrs: Mapping[str, Any], location: str) -> tuple[int, list[ColumnSpec], Members]:
    """The length of a flat pack, its columns, and how they nest."""
    try:
        specs = [ColumnSpec.from_json(each) for each in json.loads(attrs[COLUMNS_ATTR])]
        members = {name: dict(keys) for name, keys in attrs.get(MEMBERS_ATTR, {}).items()}
        places = {spec.name: place for place, spec in enumerate(specs)}
        if any(places[each] <= places[name] for name in members for each in members[name].values()):
            raise ValueError("a member comes before its dict")
        return int(attrs["length"]), specs, members
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(repr(location), f"its list of columns cannot be read ({error})") from None


def _flat_table(session: Session, choice: Choice, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a pack in the flat layout."""
    tree, prefix = session.tree, choice.group.rstrip("/")
    length, specs, members = flat_columns(attrs, tree.location)
    every = {spec.name: spec for spec in specs}
    suffix = attrs["shape_suffix"] = shape_suffix(list(every))
    nested = {name for keys in members.values() for name in keys.values()}
    names = _chosen(choice, [name for name in every if name not in nested], every, tree)
    specs = [every[name] for name in with_members(names, members)]
    for spec in specs:
        _check_arrays(tree, prefix, spec, length)
    paths = [prefix + spec.path_of(role) for spec in specs for role in spec.arrays(length)]
    # Appending gives an uncompressed pack chunks, which must not make it slower to read.
    grown = any(tree.spec(path).unlimited for path in paths)
    arrays = _open_arrays(session, paths, grown=grown)
    columns: dict[str, DatasetColumn] = {}
    added, shown = {}, set(names)
    for spec in specs:
        by_role = {role: arrays[prefix + spec.path_of(role)] for role in spec.arrays(length)}
        column = columns[spec.name] = FlatColumn(spec, by_role, _label(spec.name, tree))
        if spec.varying and spec.name in shown:
            added[spec.name + suffix] = spec.name
            columns[spec.name + suffix] = ShapeColumn(column, spec)
    attrs["added_columns"] = list(added)
    members = {name: keys for name, keys in members.items() if name in columns}
    schema = Schema(tree.location, length, [*names, *added], added, _forms(columns), members, attrs)
    return DatasetTable(tree, schema, columns, list(arrays.values()))


def _check_arrays(tree: Tree, prefix: str, spec: ColumnSpec, length: int) -> None:
    for role, (shape, dtype) in spec.arrays(length).items():
        path = prefix + spec.path_of(role)
        if tree.kind(path) != "array":
            raise damaged(_label(spec.name, tree), f"{path!r} is missing")
        found = tree.spec(path)
        # A conversion to netCDF stores bool as int8, and float16 as float32.
        retyped = role == "values" and tree.format == "netcdf4" and np.can_cast(dtype, found.dtype)
        if found.shape != shape or not (retyped or np.can_cast(found.dtype, dtype, "equiv")):
            cause = f"{path!r} is {found.shape} {found.dtype}, and should be {shape} {dtype}"
            raise damaged(_label(spec.name, tree), cause)


def _array_table(session: Session, choice: Choice, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a padded pack, or of any arrays that share a length."""
    tree, group, suffix = session.tree, choice.group, attrs["shape_suffix"]
    try:
        sources = {name: np.dtype(str(text)) for name, text in attrs["src_np_dtypes"].items()}
        paired = {name for name, flag in attrs["load_as_complex"].items() if flag}
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(repr(tree.location), f"its column types cannot be read ({error})") from None
    attrs["src_np_dtypes"] = sources
    if choice.columns is None:
        names = tree.children(group) if tree.kind(group) == "group" else []
        names = _in_source_order(names, sources, attrs["item_type"])
        specs = _along_main_dimension(_specs(tree, group, names))
        names = list(specs)
    else:
        specs = _specs(tree, group, choice.columns)
        for name in (name for name in choice.columns if name not in specs):
            known = [path[len(group) :].lstrip("/") for path in tree.array_paths(group)]
            raise _missing(name, tree.location, _specs(tree, group, known))
        shapes = _specs(tree, group, [f"{name}{suffix}" for name in specs])
        names = list(specs | {n: shapes[n] for n in shapes if n in attrs["added_columns"]})
        specs |= shapes
    length = _common_length({name: spec.shape[0] for name, spec in specs.items()}, attrs, tree)
    paths = {name: join(group, name) for name in specs}
    opened = _open_arrays(session, list(paths.values()))
    arrays = {name: opened[path] for name, path in paths.items()}
    columns: dict[str, DatasetColumn] = {
        name: ArrayColumn(
            arrays[name],
            _label(name, tree),
            shapes=arrays.get(f"{name}{suffix}"),
            source_dtype=sources.get(name),
            encoding=_encoding(attrs["encoding"], tree.location) if sources else "utf-8",
            paired=name in paired and arrays[name].tail[-1:] == (2,),
        )
        for name in names
    }
    added = {n: n.removesuffix(str(suffix)) for n in attrs["added_columns"] if n in columns}
    codings = {name: _coding(tree, paths[name]) for name in names}
    dims = {name: tuple(specs[name].dims) for name in names}
    schema = Schema(tree.location, length, names, added, _forms(columns), {}, attrs, codings, dims)
    return DatasetTable(tree, schema, columns, list(opened.values()))


def _log_table(session: Session, choice: Choice, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a frame log, with a row for each frame."""
    tree, group = session.tree, choice.group
    every = log_layout.column_names(tree, group)
    names = _chosen(choice, every, every, tree)
    layouts = {name: log_layout.column_layout(tree, group, name) for name in names}
    paths = {
        name: {
            role: path
            for role, path in zip(("values", "mask", "frames", "offsets"), layout[:4], strict=True)
            if path and tree.kind(path) == "array"
        }
        for name, layout in layouts.items()
    }
    arrays = _open_arrays(session, [path for each in paths.values() for path in each.values()])
    columns: dict[str, DatasetColumn] = {}
    for name, layout in layouts.items():
        values = ArrayColumn(arrays[layout.path], _label(name, tree))
        by_role = {role: arrays[path] for role, path in paths[name].items()}
        columns[name] = LogColumn(values, by_role, layout.time)
    codings = {name: _coding(tree, layout.path) for name, layout in layouts.items()}
    frames = log_layout.frame_count(tree, group)
    schema = Schema(tree.location, frames, names, {}, _forms(columns), {}, attrs, codings)
    return DatasetTable(tree, schema, columns, list(arrays.values()))


def _chosen(choice: Choice, default: list[str], known: Iterable[str], tree: Tree) -> list[str]:
    for name in choice.columns or ():
        if name not in known:
            raise _missing(name, tree.location, known)
    return default if choice.columns is None else list(choice.columns)


def _missing(name: str, location: str, known: Iterable[str]) -> MissingColumnError:
    hint = suggestion(name, list(known), "columns")
    return MissingColumnError(f"there is no column {name!r} in {location!r}. {hint}")


def _forms(columns: Mapping[str, DatasetColumn]) -> dict[str, Form]:
    return {name: column.form for name, column in columns.items()}


def _specs(tree: Tree, group: str, names: Iterable[str]) -> dict[str, ArraySpec]:
    """Those of `names` that are arrays with rows."""
    specs = {n: tree.spec(join(group, n)) for n in names if tree.kind(join(group, n)) == "array"}
    return {name: spec for name, spec in specs.items() if spec.shape and not spec.null}


def _along_main_dimension(specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
    """Where lengths differ, the arrays whose first dimension is that of the highest in rank.

    So `t2m(time, lat, lon)` and `time` are columns, and `lat` and `lon` are not.
    """
    if len({spec.shape[0] for spec in specs.values()}) < 2:
        return specs
    rank = max(len(spec.shape) for spec in specs.values())
    main = {spec.dims[0] for spec in specs.values() if len(spec.shape) == rank}
    if len(main) > 1 or not all(spec.dims[0] for spec in specs.values()):
        return specs
    return {name: spec for name, spec in specs.items() if spec.dims[0] in main}


def _coding(tree: Tree, path: str) -> dict[str, str]:
    attrs = tree.attrs(path)
    found = {name: np.ravel(attrs[name]).tolist() for name in _CODING_ATTRS if name in attrs}
    return {name: ", ".join(map(_text, values)) for name, values in found.items()}


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _common_length(lengths: Mapping[str, int], attrs: Mapping[str, Any], tree: Tree) -> int:
    location, stated = tree.location, attrs.get("length")
    packed = isinstance(stated, int | np.integer) and (attrs["src_np_dtypes"] or not lengths)
    if not lengths and not packed:
        raise FormatError(
            f"{location!r} is no dataset: it has no arrays at its root, or in the group given. "
            "Choose with group= or columns=, or read this file with chunkwright.open."
        )
    if len(set(lengths.values())) > 1:
        shortest, longest = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise FormatError(
            f"{location!r} is no dataset: {shortest!r} has {lengths[shortest]} rows and "
            f"{longest!r} has {lengths[longest]}. Choose arrays of one length with columns=, "
            "or read the file with chunkwright.open."
        )
    if not packed:
        return next(iter(lengths.values()))
    length = int(attrs["length"])
    if length < 0 or any(length > rows for rows in lengths.values()):
        raise damaged(repr(location), f"its columns do not have the {length} rows that it states")
    return length


def _in_source_order(names: list[str], sources: Mapping[str, Any], item_type: Any) -> list[str]:
    """The names in the order in which they were packed. HDF5 may list them alphabetically."""
    if str(item_type) == "tuple":
        return sorted(names, key=lambda name: (0, int(name)) if name.isdecimal() else (1, 0))
    places = {name: place for place, name in enumerate(sources)}
    return sorted(names, key=lambda name: places.get(name, len(places)))


def _encoding(name: Any, location: str) -> str:
    try:
        "a".encode(str(name))
    except (LookupError, ValueError):
        raise damaged(repr(location), f"it names the unknown encoding {name!r:.40}") from None
    return str(name)


def _label(name: str, tree: Tree) -> str:
    return f"column {name!r} of {tree.location!r}"
