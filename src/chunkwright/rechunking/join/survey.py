"""One look at every file: what it holds must match the first, but for its length and coding."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from chunkwright.engine.access import open_access
from chunkwright.errors import DataError, OptionError
from chunkwright.formats.tree import ArraySpec, Tree, join, split
from chunkwright.geometry.grid import Box, Grid, slab
from chunkwright.geometry.types import Values
from chunkwright.messages import suggestion
from chunkwright.rechunking.join.coding import TIME_ATTRS, Coding, read_coding, spell
from chunkwright.rechunking.join.order import Extent, extent_of
from chunkwright.rechunking.join.ranges import Ranges
from chunkwright.rechunking.join.recoding import check_meanings
from chunkwright.rechunking.join.store import Piece, with_length
from chunkwright.units import KiB, MiB

_KEPT_NBYTES = 4 * KiB
_ALL_KEPT_NBYTES = 16 * MiB
"""Opening a file again costs more than keeping its few times and bounds, up to these sizes."""


@dataclass(frozen=True, slots=True)
class Member:
    """All that is remembered of one file."""

    location: str
    pieces: tuple[Piece, ...]
    """In the order of `Survey.axes`."""
    extent: Extent | None


class Survey:
    def __init__(self, first: Tree, dim: str | int) -> None:
        self._first = first.location
        self._nodes, self._specs = _contents(first)
        self.dim, self.axes = _find_axes(self._specs, dim, first.location)
        """The joined arrays, each with the axis along which it is joined."""
        named = [path for path in self.axes if self._specs[path].dims == (split(path)[1],)]
        self.coordinate = min(named, key=lambda path: path.count("/"), default=None)
        self.members: list[Member] = []
        self.ranges = Ranges()
        self.bounds: dict[str, str] = {}
        """The path of each array of cell bounds, with that of its coordinate."""
        self.differing_attrs: dict[str, set[str]] = defaultdict(set)
        self._attrs: dict[str, dict[str, str]] = {}
        self._static: dict[str, tuple[Coding, bytes]] = {}
        self._kept_nbytes = 0

    def add(self, tree: Tree) -> None:
        nodes, specs = _contents(tree) if self.members else (self._nodes, self._specs)
        self._check_names(nodes, tree.location)
        attrs = {path: dict(tree.attrs(path)) for path in nodes}
        self.bounds |= _bounds(attrs)
        for path, each in attrs.items():
            self._compare_attrs(path, each)
        pieces = {}
        for path, spec in specs.items():
            self._check_shape(path, spec, tree.location)
            # Cell bounds are in the units of their coordinate, and need not say so.
            bounded = attrs[self.bounds.get(path, path)]
            inherited = {name: bounded[name] for name in TIME_ATTRS if name in bounded}
            coding = read_coding(spec.dtype, inherited | attrs[path])
            if path in self.axes:
                length, kept = spec.shape[self.axes[path]], self._keep(tree, path, spec)
                pieces[path] = Piece(tree.location, length, coding, kept)
                self.ranges.add(path, coding, attrs[path])
            else:
                self._check_static(tree, path, coding)
        if isinstance(self.dim, int):
            self._check_lengths(pieces, tree.location)
        ordered = tuple(pieces[path] for path in self.axes)
        self.members.append(Member(tree.location, ordered, self._extent(tree, pieces)))

    def _keep(self, tree: Tree, path: str, spec: ArraySpec) -> Values | None:
        nbytes = math.prod(spec.shape) * spec.dtype.itemsize
        is_label = (len(spec.shape) == 1 or path in self.bounds) and not spec.dtype.hasobject
        if not is_label or nbytes > min(_KEPT_NBYTES, _ALL_KEPT_NBYTES - self._kept_nbytes):
            return None
        self._kept_nbytes += nbytes
        return _whole(tree, path)

    def _extent(self, tree: Tree, pieces: Mapping[str, Piece]) -> Extent | None:
        if (path := self.coordinate) is None:
            return None
        kept = pieces[path].values
        values = _whole(tree, path) if kept is None else kept
        return extent_of(values, pieces[path].coding, path, tree.location)

    def _check_lengths(self, pieces: Mapping[str, Piece], location: str) -> None:
        """With no names, arrays were taken to share the axis because their lengths agreed."""
        paths = list({piece.length: path for path, piece in pieces.items()}.values())
        if len(paths) > 1:
            raise DataError(
                f"cannot join along axis {self.dim}: in {location!r}, {paths[0]!r} and "
                f"{paths[1]!r} differ in length there. Name the dimensions."
            )

    def _check_names(self, nodes: Mapping[str, str], location: str) -> None:
        for path in self._nodes | dict(nodes):
            if self._nodes.get(path) != nodes.get(path):
                has, lacks = (location, self._first) if path in nodes else (self._first, location)
                kind = nodes.get(path) or self._nodes[path]
                raise DataError(
                    f"cannot join: {has!r} has the {kind} {path!r}, but {lacks!r} does not. "
                    "Join files that hold the same variables."
                )

    def _check_shape(self, path: str, spec: ArraySpec, location: str) -> None:
        first, axis = self._specs[path], self.axes.get(path)
        if spec.dims != first.dims:
            self._mismatch(path, f"dimensions {first.dims}", f"{spec.dims}", location)
        shape = spec.shape if axis is None else with_length(spec.shape, axis, first.shape[axis])
        if shape != first.shape:
            self._mismatch(path, f"the shape {first.shape}", f"{spec.shape}", location)

    def _check_static(self, tree: Tree, path: str, coding: Coding) -> None:
        digest = _digest(tree, path, coding)
        first_coding, first_digest = self._static.setdefault(path, (coding, digest))
        if coding != first_coding:
            check_meanings(path, {first_coding: self._first, coding: tree.location})
        if digest != first_digest:
            self._mismatch(path, "one set of values", "another", tree.location)

    def _mismatch(self, path: str, first: str, other: str, location: str) -> NoReturn:
        raise DataError(
            f"cannot join along {self.dim!r}: {path!r} has {first} in {self._first!r}, but {other} "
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


def _contents(tree: Tree) -> tuple[dict[str, str], dict[str, ArraySpec]]:
    nodes: dict[str, str] = {e.path: e.kind for e in tree.walk() if e.kind in ("group", "array")}
    return nodes, {path: tree.spec(path) for path, kind in nodes.items() if kind == "array"}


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
            f"cannot join along {dim!r}: no array in {location!r} has that dimension. "
            + suggestion(dim, known, "dimensions")
        )
    for path in axes:
        if specs[path].dims.count(dim) > 1:
            raise DataError(f"cannot join {path!r} in {location!r}: it has {dim!r} on two axes.")
    return dim, axes


def _bounds(attrs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {
        join(split(path)[0], name): path
        for path, each in attrs.items()
        for name in (each.get("bounds"), each.get("climatology"))
        if isinstance(name, str)
    }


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
