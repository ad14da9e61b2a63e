"""When two objects of any formats are equal: by what they mean, as netCDF would show them."""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from chunkwright.cf.fills import FILL_VALUE, declared_mask
from chunkwright.cf.history import same_but_for_joins
from chunkwright.formats.comparison.bits import show_value, unequal
from chunkwright.formats.comparison.comparand import Comparand
from chunkwright.formats.convert.cf_tree import CfTree, cf_view
from chunkwright.formats.convert.dimensions import is_renamed
from chunkwright.formats.convert.records import same_columns
from chunkwright.formats.convert.specs import target_dtype, type_attrs
from chunkwright.formats.convert.to_hdf5 import attribute_name
from chunkwright.model.backing import cell_dtype
from chunkwright.model.dtypes import dtype_metadata, is_text
from chunkwright.model.findings import (
    Difference,
    Finding,
    Note,
    Readable,
    ValuesToCompare,
    contrast,
    only_in,
)
from chunkwright.model.json_values import NotJson, to_json
from chunkwright.model.spec import PHONY
from chunkwright.model.structure import axis_mismatches
from chunkwright.model.tree import Tree, join


class Rules:
    """Compares objects of two trees by what they mean.

    Each method is given the paths of two objects of one kind, and reports under the first.
    """

    def __init__(self, a: Comparand, b: Comparand) -> None:
        self.a, self.b = a, b
        self._formats = a.tree.format, b.tree.format
        self._views = cf_view(a.tree), cf_view(b.tree)
        self.both_netcdf = all(format.startswith("netcdf") for format in self._formats)
        self._joined = any(isinstance(tree, CfTree) for tree in (a.tree, b.tree))
        self.converted = self._joined or a.tree.format != b.tree.format
        """A copy between the two goes by what objects mean, and leaves out what only HDF5 has."""
        self.ignored: Callable[[str], Collection[str]] = lambda path: ()
        """The attributes of an object that may differ."""

    def as_stored(self, path: str) -> bool:
        """Whether what a format hides of an object counts too."""
        return False

    def files(self) -> Iterator[Difference]:
        """Differences that belong to no object."""
        return iter(())

    def objects(self, path: str, b_path: str) -> Iterator[Finding]:
        kind = self.a.kind(path)
        if kind == "array":
            yield from self._arrays(path, b_path)
        elif kind == "group" and self.both_netcdf:
            yield from self._dimensions(path, b_path)
        if kind != "type" or not self.converted:
            yield from self.attributes(path, b_path)

    def attributes(self, path: str, b_path: str) -> Iterator[Finding]:
        return (finding for _, finding in self.differing_attributes(path, b_path))

    def differing_attributes(self, path: str, b_path: str) -> Iterator[tuple[str, Finding]]:
        a, b = self._views
        ours, theirs = a.attrs(path), b.attrs(b_path)
        first, second = _meanings(a, path, b, b_path), _meanings(b, b_path, a, path)
        same = {name for name in first.keys() & second if _same_value(first[name], second[name])}
        same.update(ignored := self.ignored(path))
        if self._joined and path == "/" and same_but_for_joins(ours, theirs):
            same.add("history")  # An archive that was updated began with fewer sources.
        differing = [name for name in first | second if name not in same]
        for name in differing:
            values = [attrs[name] for attrs in (ours, theirs) if name in attrs]
            subject = f"attribute {name!r}"
            if len(values) == 2:
                yield name, contrast(path, "attribute", subject, *values)
            elif self.converted and not all(map(_is_portable, values)):
                yield name, Note(path, f"has the {subject}, which only HDF5 can hold")
            else:
                yield name, only_in(path, "attribute", subject, first=name in ours)
        for name in ours if self.both_netcdf else ():
            # A fill counts as a cell of its array, whatever type an old writer gave it.
            if name in theirs and name not in (*differing, *ignored, FILL_VALUE):
                x, y = (np.asarray(attrs[name]).dtype for attrs in (ours, theirs))
                if (x.kind in "iuf" or y.kind in "iuf") and _form(x) != _form(y):
                    yield name, contrast(path, "attribute", f"the type of attribute {name!r}", x, y)

    def types(self, path: str, x: np.dtype[Any], y: np.dtype[Any]) -> list[Difference]:
        ours, theirs = self._formats
        if self.converted and same_columns(cell_dtype(x), cell_dtype(y)):
            return []
        converted = _form(target_dtype(x, theirs)), _form(target_dtype(y, ours))
        if _form(x) != _form(y) and not (
            self.converted and (_form(y) == converted[0] or _form(x) == converted[1])
        ):
            return [contrast(path, "type", "its type", _show_type(x), _show_type(y))]
        labels = dtype_metadata(x).get("enum"), dtype_metadata(y).get("enum")
        if ours == theirs and labels[0] != labels[1]:
            return [contrast(path, "type", "its enumeration", *labels)]
        return []

    def values(self, path: str, b_path: str) -> Iterator[Finding]:
        reasons = self.a.obstacle(path), self.b.obstacle(b_path)
        if all(reasons):
            yield Note(path, f"was not compared: {reasons[0]}")
        elif any(reasons):
            yield Difference(path, "values", f"cannot be compared: {''.join(reasons)}")
        else:
            first, second = self.a.tree.backing(path), self.b.tree.backing(b_path)
            fills = first.layout.fill, second.layout.fill
            if not self.converted and not self.both_netcdf and unequal(*fills):
                yield contrast(path, "fill", "its fill value", *map(show_value, fills))
            yield ValuesToCompare(path, Readable(first), Readable(second))

    def _arrays(self, path: str, b_path: str) -> Iterator[Finding]:
        x, y = self.a.tree.spec(path), self.b.tree.spec(b_path)

        def same_name(axis: int) -> bool:
            return _same_dimension(x.dims[axis], y.dims[axis], x.shape[axis], self.converted)

        found = {each.aspect: each[2:] for each in axis_mismatches(path, x, y, same_name=same_name)}
        if "shape" in found:
            yield contrast(path, "shape", "its shape", *found["shape"])
            return
        if "dims" in found:
            yield contrast(path, "shape", "the naming of its axes", *found["dims"])
        yield from self.types(path, x.dtype, y.dtype) or self.values(path, b_path)

    def _dimensions(self, path: str, b_path: str) -> Iterator[Difference]:
        ours, theirs = self.a.tree.dimensions(path), self.b.tree.dimensions(b_path)
        for name in {**ours, **theirs}:
            # A coordinate behind a link declares its dimension only once the link is followed.
            linked = self.a.link(join(path, name)) or self.b.link(join(b_path, name))
            found = ours.get(name), theirs.get(name)
            if found[0] != found[1] and not linked and not name.startswith(PHONY):
                shown = (f"{d[0]}{' (unlimited)' * d[1]}" if d else "missing" for d in found)
                yield contrast(path, "shape", f"dimension {name!r}", *shown)


def _is_portable(value: Any) -> bool:
    try:
        to_json(value)
    except NotJson:
        return False
    return True


def _same_dimension(first: str | None, second: str | None, length: int, converted: bool) -> bool:
    if first is None or second is None:
        return True
    return any(
        name.startswith(PHONY) or (converted and is_renamed(name, other, length))
        for name, other in ((first, second), (second, first))
    )


def _form(dtype: np.dtype[Any]) -> object:
    """A type without its byte order, its padding or its way of storing text of any length."""
    if dtype.names is not None:
        return [(name, _form(dtype[name].base), dtype[name].shape) for name in dtype.names]
    if not dtype.hasobject:
        return dtype.str[1:]
    if is_text(dtype):
        return "text"
    item = dtype_metadata(dtype).get("vlen")
    return "references" if item is None else ("sequences", _form(np.dtype(item)))


def _show_type(dtype: np.dtype[Any]) -> str:
    item = dtype_metadata(dtype).get("vlen")
    return str(dtype) if item is None or is_text(dtype) else f"sequences of {item}"


def _same_value(a: Any, b: Any) -> bool:
    """Compare by meaning: NaN equals NaN, a list of one its item, and JSON text what it spells."""
    try:
        a, b = _unwrapped(to_json(a)), _unwrapped(to_json(b))
    except NotJson:
        return repr(a) == repr(b)
    return bool(a == b or _spells(a, b) or _spells(b, a))


def _meanings(tree: Tree, path: str, other: Tree, other_path: str) -> dict[str, Any]:
    """The attributes of `path` as a conversion to `other` would have them."""
    attrs = dict(tree.attrs(path))
    arrays = tree.kind(path) == other.kind(other_path) == "array"
    if arrays and other.spec(other_path).dtype.kind == "i":
        attrs |= type_attrs(tree.spec(path).dtype, other.format)
    if arrays and FILL_VALUE in attrs and tree.spec(path).dtype.kind in "iuf":
        attrs[FILL_VALUE] = declared_mask(attrs, tree.spec(path).dtype)
    # NaN is missing whether or not an attribute says so, and what no cell can equal marks nothing.
    if FILL_VALUE in attrs and (
        attrs[FILL_VALUE] is None or _same_value(attrs[FILL_VALUE], float("nan"))
    ):
        del attrs[FILL_VALUE]
    return {attribute_name(name, other.format): value for name, value in attrs.items()}


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _spells(text: Any, value: Any) -> bool:
    """Whether `text` is the JSON that a conversion writes for `value`. So "1" does not spell 1."""
    if not isinstance(text, str) or not (value is None or text.startswith(("[", "{", '"'))):
        return isinstance(value, int) and value.bit_length() > 63 and text == str(value)
    try:
        return bool(_unwrapped(json.loads(text)) == value)
    except ValueError:
        return False
