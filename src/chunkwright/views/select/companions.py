"""Which arrays describe which, by the conventions of CF, xarray, NeXus and our logs."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from chunkwright.formats import log_layout
from chunkwright.model.tree import Tree, join, split

_GEOMETRY = ("geometry", "node_coordinates", "node_count", "part_node_count", "interior_ring")
_BROUGHT = ("coordinates", "bounds", "climatology", "grid_mapping", "quantization", *_GEOMETRY)
_BROUGHT_BY_ROLE = ("cell_measures", "formula_terms")
"""These give each name after its role, as in "area: areacella"."""


def is_within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group.rstrip('/')}/")


def ancestors(path: str) -> Iterator[str]:
    """The groups around a path, from the nearest to the root."""
    while path != "/":
        yield (path := split(path)[0])


def nearest_array(tree: Tree, path: str, name: str) -> str | None:
    """The array that `name` means to the object at `path`: in its group, or else in one above."""
    while name.startswith("../"):
        path, name = split(path)[0], name[3:]
    found = (join(group, name) for group in ancestors(path))
    return next((each for each in found if tree.kind(each) == "array"), None)


def words_of(attrs: Mapping[str, Any], name: str) -> list[str]:
    text = attrs.get(name)
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return text.split() if isinstance(text, str) else []


class Companions:
    """Tells which arrays describe each array of a tree. It reads each object only once."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._found = tree, dict[str, list[str]]()
        self._attrs, self._spec = cache(tree.attrs), cache(tree.spec)

    def of(self, path: str) -> list[str]:
        """The arrays without which one cannot be understood: coordinates, bounds, a log's mask."""
        if path not in self._found:
            self._found[path] = list(self._find(path))
        return self._found[path]

    def data_among(self, paths: list[str]) -> set[str]:
        """Those of the arrays at `paths` that describe none of them."""
        return set(paths).difference(*map(self.of, paths))

    def _find(self, path: str) -> Iterator[str]:
        tree, attrs, group = self._tree, self._attrs(path), split(path)[0]
        dims = [dim for dim in self._spec(path).dims if dim]
        names = [word.rstrip(":") for name in _BROUGHT for word in words_of(attrs, name)]
        names += [w for name in _BROUGHT_BY_ROLE for w in words_of(attrs, name) if w[-1] != ":"]
        yield from filter(None, (nearest_array(tree, path, name) for name in names))
        for dim in dims:
            if (other := nearest_array(tree, path, dim)) and len(self._spec(other).shape) in (1, 2):
                yield other
        # xarray lists on the group those coordinates that no variable names.
        for name in words_of(self._attrs(group), "coordinates"):
            if (other := nearest_array(tree, path, name)) and {*self._spec(other).dims} <= {*dims}:
                yield other
        for (axis, _), *users in nexus_axes(tree, group, self._attrs(group)):
            if path in dict(users):
                yield axis
        for group in ancestors(path):
            name = path[len(group) :].lstrip("/")
            layout = log_layout.ColumnLayout.of(group, name, optional=True, ragged=True)
            for each in (layout.mask, *layout.indexes):
                if tree.kind(each) == "array" and log_layout.is_log(tree, group):
                    yield each


def nexus_axes(tree: Tree, group: str, attrs: Mapping[str, Any]) -> list[list[tuple[str, int]]]:
    """For each axis of an NXdata group: its array, and then the arrays and axes that it labels."""
    if _texts(attrs.get("NX_class")) != ["NXdata"]:
        return []
    names = _texts(attrs.get("signal")) + _texts(attrs.get("auxiliary_signals"))
    names += ["errors", *(f"{name}_errors" for name in names)]
    signals = [path for name in names if tree.kind(path := join(group, name)) == "array"]
    numbers = {name: number for number, name in enumerate(_texts(attrs.get("axes"))) if name != "."}
    for name in attrs:
        if name.endswith("_indices") and (indices := np.ravel(attrs[name])).dtype.kind in "iu":
            numbers |= {name.removesuffix("_indices"): int(number) for number in indices[:1]}
    ties = []
    for name, number in numbers.items():
        if tree.kind(axis := join(group, name)) == "array" and len(tree.spec(axis).shape) == 1:
            users = [(path, number) for path in signals if 0 <= number < len(tree.spec(path).shape)]
            ties += [[(axis, 0), *users]] if users else []
    return ties


def _texts(value: Any) -> list[str]:
    items = np.ravel(value).tolist()
    items = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in items]
    return [each for each in items if isinstance(each, str) and each]
