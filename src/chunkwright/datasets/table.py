"""The columns of a file, as of one commit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.datasets.columns import (
    ArrayColumn,
    DatasetColumn,
    FlatColumn,
    ShapeColumn,
    damaged,
)
from chunkwright.engine.rows import Rows, open_rows
from chunkwright.errors import Error, FormatError
from chunkwright.formats.pack_layout import (
    COLUMNS_ATTR,
    SHAPE_SUFFIX,
    ColumnSpec,
    check_version,
    shape_suffix,
)
from chunkwright.model.tree import Tree, join

_JSON_ATTRS = ("file_kwds", "info", "load_as_complex", "src_np_dtypes", "user_attrs")


@dataclass(frozen=True, slots=True)
class DatasetTable:
    """The columns and attributes of a file, as of one commit."""

    tree: Tree
    length: int
    columns: dict[str, DatasetColumn]
    added: list[str]
    """The columns that only give the shapes of others."""
    attrs: dict[str, Any]
    arrays: list[Rows]

    @property
    def has_tuples(self) -> bool:
        return str(self.attrs["item_type"]) == "tuple"


class TableSession(Session):
    """A session that keeps its table until another handle commits, or the process forks."""

    def __init__(self, options: OpenOptions) -> None:
        self._table: DatasetTable | None = None
        super().__init__(options)

    def table(self) -> DatasetTable:
        """The table. Its columns can be read only within the same call of `reading`."""
        tree, table = self.tree, self._table
        if table is None or table.tree is not tree:
            table = self._table = _read_table(self)
        return table

    def forget(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            # A map keeps the file locked, and some traceback may still hold the table.
            for array in table.arrays:
                array.close()
        super().forget()


def _read_table(session: Session) -> DatasetTable:
    tree = session.tree
    attrs = _root_attrs(tree)
    check_version(attrs, tree.location)
    return (_flat_table if COLUMNS_ATTR in attrs else _array_table)(session, attrs)


def _open_arrays(session: Session, paths: list[str]) -> dict[str, Rows]:
    backings = [session.tree.backing(path) for path in paths]
    return dict(zip(paths, open_rows(backings, session.workers, session.memory), strict=True))


def _root_attrs(tree: Tree) -> dict[str, Any]:
    """The root's attributes, with torchwrench's defaults, and its JSON decoded."""
    attrs: dict[str, Any] = {name: {} for name in _JSON_ATTRS} | {"user_attrs": None}
    attrs |= {"item_type": "dict", "encoding": "utf-8", "shape_suffix": SHAPE_SUFFIX}
    stored = tree.attrs("/")
    for name in stored:
        try:
            value = stored[name]
            value = attrs[name] = value.decode() if isinstance(value, bytes) else value
            if name in _JSON_ATTRS and isinstance(value, str):
                attrs[name] = json.loads(value)
        except (Error, ValueError, RecursionError):
            # Any file may have an attribute of such a name that is no JSON, or one of odd type.
            if name in ("src_np_dtypes", "load_as_complex", COLUMNS_ATTR):
                raise damaged(repr(tree.location), f"its {name!r} cannot be read") from None
    added = np.ravel(attrs.get("added_columns", [])).tolist()
    attrs["added_columns"] = [name.decode() if isinstance(name, bytes) else name for name in added]
    return attrs


def _flat_table(session: Session, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a pack in the flat layout."""
    tree = session.tree
    try:
        length = int(attrs["length"])
        specs = [ColumnSpec.from_json(each) for each in json.loads(attrs[COLUMNS_ATTR])]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"its list of columns cannot be read ({error})"
        raise damaged(repr(tree.location), cause) from None
    paths = [spec.path_of(role) for spec in specs for role in spec.arrays(length)]
    for spec in specs:
        _check_arrays(tree, spec, length)
    arrays = _open_arrays(session, paths)
    columns: dict[str, DatasetColumn] = {}
    added: dict[str, DatasetColumn] = {}
    suffix = attrs["shape_suffix"] = shape_suffix([spec.name for spec in specs])
    for spec in specs:
        by_role = {role: arrays[spec.path_of(role)] for role in spec.arrays(length)}
        column = columns[spec.name] = FlatColumn(spec, by_role, _label(spec.name, tree))
        if spec.varying:
            added[spec.name + suffix] = ShapeColumn(column, spec)
    attrs["added_columns"] = list(added)
    return DatasetTable(tree, length, columns | added, list(added), attrs, list(arrays.values()))


def _check_arrays(tree: Tree, spec: ColumnSpec, length: int) -> None:
    for role, (shape, dtype) in spec.arrays(length).items():
        path = spec.path_of(role)
        if tree.kind(path) != "array":
            raise damaged(_label(spec.name, tree), f"{path!r} is missing")
        found = tree.spec(path)
        # A conversion to netCDF stores bool as int8, and float16 as float32.
        retyped = role == "values" and tree.format == "netcdf4" and np.can_cast(dtype, found.dtype)
        if found.shape != shape or not (retyped or np.can_cast(found.dtype, dtype, "equiv")):
            cause = f"{path!r} is {found.shape} {found.dtype}, and should be {shape} {dtype}"
            raise damaged(_label(spec.name, tree), cause)


def _array_table(session: Session, attrs: dict[str, Any]) -> DatasetTable:
    """The table of a padded pack, or of any file whose root arrays share a length."""
    tree = session.tree
    shapes = {
        name: tree.spec(join("/", name))
        for name in (tree.children("/") if tree.kind("/") == "group" else [])
        if tree.kind(join("/", name)) == "array"
    }
    lengths = {name: spec.shape[0] for name, spec in shapes.items() if spec.shape and not spec.null}
    length = _common_length(lengths, attrs, tree.location)
    opened = _open_arrays(session, [join("/", name) for name in lengths])
    arrays = dict(zip(lengths, opened.values(), strict=True))
    try:
        sources = {name: np.dtype(str(text)) for name, text in attrs["src_np_dtypes"].items()}
        paired = {name for name, flag in attrs["load_as_complex"].items() if flag}
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(repr(tree.location), f"its column types cannot be read ({error})") from None
    attrs["src_np_dtypes"] = sources
    columns: dict[str, DatasetColumn] = {
        name: ArrayColumn(
            arrays[name],
            _label(name, tree),
            shapes=arrays.get(f"{name}{attrs['shape_suffix']}"),
            source_dtype=sources.get(name),
            encoding=_encoding(attrs["encoding"], tree.location) if sources else "utf-8",
            paired=name in paired and arrays[name].tail[-1:] == (2,),
        )
        for name in _in_source_order(list(arrays), sources, attrs["item_type"])
    }
    added = [name for name in attrs["added_columns"] if name in columns]
    return DatasetTable(tree, length, columns, added, attrs, list(arrays.values()))


def _common_length(lengths: Mapping[str, int], attrs: Mapping[str, Any], location: str) -> int:
    stated = attrs.get("length")
    packed = isinstance(stated, int | np.integer) and (attrs["src_np_dtypes"] or not lengths)
    if not lengths and not packed:
        raise FormatError(
            f"{location!r} is no dataset: it has no arrays at its root. Write one with "
            "chunkwright.pack, or read this file with chunkwright.open."
        )
    if len(set(lengths.values())) > 1:
        shortest, longest = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise FormatError(
            f"{location!r} is no dataset: {shortest!r} has {lengths[shortest]} rows and "
            f"{longest!r} has {lengths[longest]}. Read it with chunkwright.open."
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
