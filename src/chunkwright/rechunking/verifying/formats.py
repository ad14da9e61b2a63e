"""Two trees of any formats, compared by what they mean."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from chunkwright.formats.convert import differing_attrs, is_renamed, target_dtype, target_path
from chunkwright.formats.convert.json_values import NotJson, to_json
from chunkwright.formats.convert.view import cf_view
from chunkwright.formats.findings import Difference, Note, Pair, Readable, contrast, only_in
from chunkwright.formats.netcdf.model import marks
from chunkwright.formats.tree import Entry, Tree
from chunkwright.rechunking.verifying.bits import show_value, unequal


def compare_meanings(a: Tree, b: Tree) -> Iterator[Difference | Note | Pair]:
    ours, theirs = _entries(a, b, "/"), _entries(b, a, "/")
    _open_links(ours, a, theirs, b)
    _open_links(theirs, b, ours, a)
    for key in ours | theirs:
        if key in ours and key in theirs:
            yield from _objects(a, ours[key], b, theirs[key])
        elif key in ours:
            yield from _unmatched(a, ours[key], b, first=True)
        else:
            yield from _unmatched(b, theirs[key], a, first=False)


def _entries(tree: Tree, other: Tree, top: str) -> dict[str, Entry]:
    """By the paths that they would have in the other's format."""
    return {target_path(tree, each.path, other.format): each for each in tree.walk(top)}


def _open_links(ours: dict[str, Entry], tree: Tree, theirs: dict[str, Entry], other: Tree) -> None:
    """Where the other tree has an object, a link stands for what it leads to."""
    for key, entry in theirs.items():
        link = ours.get(key)
        if link and link.link and not entry.link and tree.kind(link.path):
            ours |= _entries(tree, other, link.path)


def _unmatched(
    tree: Tree, entry: Entry, other: Tree, *, first: bool
) -> Iterator[Difference | Note]:
    if entry.path == "/" and not tree.attrs("/"):
        return  # It only holds what is a bare array on the other side.
    if tree.format != other.format and _is_hdf5_only(tree, entry):
        if entry.kind != "type":
            yield Note(entry.path, f"was left out: {other.format} has no such objects")
    else:
        yield only_in(entry.path, "structure", "it", first=first)


def _is_hdf5_only(tree: Tree, entry: Entry) -> bool:
    if entry.kind != "array":
        return entry.kind != "group"
    spec = tree.spec(entry.path)
    return spec.null or "ref" in (spec.dtype.metadata or {})


def _objects(a: Tree, x: Entry, b: Tree, y: Entry) -> Iterator[Difference | Note | Pair]:
    if x.kind != y.kind:
        yield contrast(x.path, "structure", "its kind", x.kind, y.kind)
        return
    if x.kind == "array":
        yield from _arrays(a, x.path, b, y.path)
    if x.kind == "group" and _both_netcdf(a, b):
        ours, theirs = _dimensions(a, x.path), _dimensions(b, y.path)
        for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            lengths = ours.get(name, "missing"), theirs.get(name, "missing")
            yield contrast(x.path, "shape", f"dimension {name!r}", *lengths)
    if x.kind in ("array", "group"):
        yield from _attributes(a, x.path, b, y.path)


def _both_netcdf(a: Tree, b: Tree) -> bool:
    return a.format.startswith("netcdf") and b.format.startswith("netcdf")


def _dimensions(tree: Tree, path: str) -> dict[str, str]:
    items = tree.dimensions(path).items()
    return {name: f"{length}{' (unlimited)' * grows}" for name, (length, grows) in items}


def _attributes(a: Tree, path: str, b: Tree, b_path: str) -> Iterator[Difference | Note]:
    ours, theirs = cf_view(a).attrs(path), cf_view(b).attrs(b_path)
    differing = differing_attrs(a, path, b, b_path)
    for name in differing:
        values = [attrs[name] for attrs in (ours, theirs) if name in attrs]
        if len(values) == 2:
            yield contrast(path, "attribute", f"attribute {name!r}", *values)
        elif a.format != b.format and not all(map(_is_portable, values)):
            yield Note(path, f"has the attribute {name!r}, which only HDF5 can hold")
        else:
            yield only_in(path, "attribute", f"attribute {name!r}", first=name in ours)
    for name in ours if _both_netcdf(a, b) else ():
        if name in theirs and name not in differing:
            x, y = (np.asarray(attrs[name]).dtype for attrs in (ours, theirs))
            if x.kind in "iuf" and _form(x) != _form(y):
                yield contrast(path, "attribute", f"the type of attribute {name!r}", x, y)


def _is_portable(value: Any) -> bool:
    try:
        to_json(value)
    except NotJson:
        return False
    return True


def _arrays(a: Tree, path: str, b: Tree, b_path: str) -> Iterator[Difference | Note | Pair]:
    x, y = a.spec(path), b.spec(b_path)
    if x.shape != y.shape:
        yield contrast(path, "shape", "its shape", x.shape, y.shape)
        return
    axes = zip(x.dims, y.dims, x.shape, strict=True)
    if not all(_same_dimension(*axis, converted=a.format != b.format) for axis in axes):
        yield contrast(path, "shape", "the naming of its axes", x.dims, y.dims)
    forms = _form(x.dtype), _form(y.dtype)
    converted = _form(target_dtype(x.dtype, b.format)), _form(target_dtype(y.dtype, a.format))
    if forms[0] != forms[1] and forms[1] != converted[0] and forms[0] != converted[1]:
        yield contrast(path, "type", "its type", x.dtype, y.dtype)
        return
    labels = [marks(dtype).get("enum") for dtype in (x.dtype, y.dtype)]
    if a.format == b.format and labels[0] != labels[1]:
        yield contrast(path, "type", "its enumeration", *labels)
    reasons = [obstacle(a, path), obstacle(b, b_path)]
    if all(reasons):
        yield Note(path, f"was not compared: {reasons[0]}")
    elif any(reasons):
        yield Difference(path, "values", f"cannot be compared: {''.join(reasons)}")
    elif x.dtype.hasobject and (sides := _digested(a, path, b, b_path)):
        yield Pair(path, sides[0], sides[1])
    else:
        first, second = a.backing(path), b.backing(b_path)
        fills = first.layout.fill, second.layout.fill
        if a.format == b.format and not _both_netcdf(a, b) and unequal(*fills):
            yield contrast(path, "fill", "its fill value", *map(show_value, fills))
        yield Pair(path, Readable(first), Readable(second))


def _digested(a: Tree, path: str, b: Tree, b_path: str) -> list[Readable] | None:
    from chunkwright.formats.hdf5.compare_side import digested
    from chunkwright.formats.hdf5.tree import Hdf5Tree

    if isinstance(a, Hdf5Tree) and isinstance(b, Hdf5Tree):
        return digested([(a, path), (b, b_path)])
    return None


def obstacle(tree: Tree, path: str) -> str:
    """Why an array's values cannot be read, or nothing if they can."""
    description = tree.describe(path)
    return description.reason if description.route == "unreadable" else ""


def _same_dimension(first: str | None, second: str | None, length: int, *, converted: bool) -> bool:
    if first is None or second is None or first == second:
        return True
    return any(
        name.startswith("phony_dim_") or (converted and is_renamed(name, other, length))
        for name, other in ((first, second), (second, first))
    )


def _form(dtype: np.dtype[Any]) -> object:
    """A type without its byte order, its padding or its way of storing text of any length."""
    if dtype.names is not None:
        return [(name, _form(dtype[name].base), dtype[name].shape) for name in dtype.names]
    return "objects" if dtype.hasobject else dtype.str[1:]
