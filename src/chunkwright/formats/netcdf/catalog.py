"""A netCDF-4 file's dimensions, and which of them each variable uses, as the library finds them.

A dimension is an HDF5 dimension scale. It is either a coordinate variable too, or a dataset that
holds nothing and says so in its NAME.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5r, h5s

from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import child_path, link_names, resolve
from chunkwright.formats.netcdf.attributes import read_attribute
from chunkwright.model.spec import Dimension
from chunkwright.model.tree import join, split
from chunkwright.model.types import Shape

DIMENSION_ONLY = "This is a netCDF dimension but not a netCDF variable."
_PHONY = "phony_dim_"
NON_COORDINATE = "_nc4_non_coord_"
"""The prefix of a variable that has the name of a dimension without being its coordinate."""


@dataclass(eq=False, slots=True)
class DimensionScale:
    path: str
    number: int
    declared_length: int
    unlimited: bool
    phony: bool = False
    """No dataset declares it. The library makes it up for axes that have no scale."""
    users: dict[tuple["NetcdfVariable", int], None] = field(default_factory=dict)
    """Each variable that has it, with the axis, in order."""
    extents: Counter[int] = field(default_factory=Counter)
    """How many of those axes have each length."""

    @property
    def name(self) -> str:
        return split(self.path)[1]

    @property
    def length(self) -> int:
        if not self.unlimited:
            return self.declared_length
        return max(self.extents, default=0)


@dataclass(eq=False, slots=True)
class NetcdfVariable:
    stored_path: str
    extent: Shape
    """The shape of its dataset, which may fall short of an unlimited dimension."""
    dims: list[DimensionScale]

    @property
    def shape(self) -> Shape:
        axes = zip(self.dims, self.extent, strict=True)
        return tuple(dim.length if dim.unlimited else length for dim, length in axes)

    @property
    def is_scale(self) -> bool:
        return bool(self.dims) and self.dims[0].path == self.stored_path


class _Declared(Mapping[str, Dimension]):
    """A group's dimensions. To look up one costs the same however many there are."""

    def __init__(self, dims: Mapping[str, DimensionScale]) -> None:
        self._dims = dims

    def __getitem__(self, name: str) -> Dimension:
        return Dimension(self._dims[name].length, self._dims[name].unlimited)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._dims, key=lambda name: self._dims[name].number))

    def __len__(self) -> int:
        return len(self._dims)


class NetcdfCatalog:
    """Reading it opens every dataset, so it waits until a name or a length is needed."""

    def __init__(self, root: h5g.GroupID) -> None:
        self.dims: dict[str, DimensionScale] = {}
        self.variables: dict[str, NetcdfVariable] = {}
        self.unnumbered: list[DimensionScale] = []
        """Those that an old library left to be numbered in the order of their datasets."""
        self.has_phony = False
        self._by_group: dict[str, dict[str, DimensionScale]] = defaultdict(dict)
        self._alike: dict[tuple[str, Dimension, bool], list[DimensionScale]] = defaultdict(list)
        self._next_number = 0
        # An open dataset takes some 80 kB, so each is opened twice rather than all being held.
        paths, by_address = [], {}
        for path, node in datasets(root):
            paths.append(path)
            if is_scale(node):
                by_address[object_header(node).address] = self._read_dim(path, node)
        scales = set(self.dims)
        by_number = {dim.number: dim for dim in self.dims.values()}
        for path in _subgroups_first(paths):
            node = h5d.open(root, path.encode("utf-8", "surrogateescape"))
            if not (path in scales and is_dimension_only(node)):
                dims = _numbered_dims(node, by_number) or _attached_dims(node, by_address)
                self.add_variable(path, node.shape or (), self._completed(path, node, dims))

    def declared(self, group: str) -> Mapping[str, Dimension]:
        return _Declared(self._by_group[group])

    def alike(
        self, group: str, dimension: Dimension, *, unnamed: bool = False
    ) -> Iterator[DimensionScale]:
        """The dimensions that a group declares like this one; or only those with made-up names."""
        found = self._alike[group, dimension, unnamed]
        return (dim for dim in found if self.dims.get(dim.path) is dim)

    def visible(self, group: str, name: str) -> DimensionScale | None:
        """The dimension of that name in the group, or else in the nearest one above."""
        dim = self.dims.get(join(group, name))
        return dim if dim is not None or group == "/" else self.visible(split(group)[0], name)

    def add_dim(
        self, path: str, length: int, unlimited: bool, number: int | None = None
    ) -> DimensionScale:
        number = self._next_number if number is None else number
        self._next_number = max(self._next_number, number + 1)
        dim = self.dims[path] = DimensionScale(path, number, length, unlimited)
        group, name = split(path)
        self._by_group[group][name] = dim
        for unnamed in {False, name.startswith(_PHONY)}:
            self._alike[group, Dimension(length, unlimited), unnamed].append(dim)
        return dim

    def remove_dims(self, group: str) -> list[DimensionScale]:
        dims = [self.dims.pop(dim.path) for dim in self._by_group.pop(group, {}).values()]
        # Variables of other groups that used them are left with axes that have no scale.
        self.has_phony |= any(dim.users for dim in dims)
        return dims

    def phony_name(self) -> str:
        return f"{_PHONY}{self._next_number}"

    def add_variable(
        self, stored_path: str, extent: Shape, dims: list[DimensionScale]
    ) -> NetcdfVariable:
        variable = self.variables[shown_path(stored_path)] = NetcdfVariable(
            stored_path, extent, dims
        )
        for axis, dim in enumerate(dims):
            dim.users[variable, axis] = None
            dim.extents[extent[axis]] += 1
        return variable

    def remove_variable(self, path: str) -> None:
        variable = self.variables.pop(path)
        for axis, dim in enumerate(variable.dims):
            del dim.users[variable, axis]
            _discount(dim.extents, variable.extent[axis])

    def resize(self, variable: NetcdfVariable, extent: Shape) -> None:
        for dim, old, new in zip(variable.dims, variable.extent, extent, strict=True):
            _discount(dim.extents, old)
            dim.extents[new] += 1
        variable.extent = extent

    def _read_dim(self, path: str, node: h5d.DatasetID) -> DimensionScale:
        numbered = h5a.exists(node, b"_Netcdf4Dimid")
        number = int(read_attribute(node, b"_Netcdf4Dimid")) if numbered else None
        dim = self.add_dim(path, node.shape[0], unlimited_axes(node)[0], number)
        if not numbered:
            self.unnumbered.append(dim)
        return dim

    def _completed(
        self, path: str, node: h5d.DatasetID, found: list[DimensionScale | None]
    ) -> list[DimensionScale]:
        """An axis with no scale takes a dimension of its length from its group, or a new one."""
        group, dims = split(path)[0], list[DimensionScale]()
        if path in self.dims:
            found[0] = self.dims[path]
        for axis, dim in enumerate(found):
            if dim is None:
                wanted = Dimension(node.shape[axis], unlimited_axes(node)[axis])
                dim = next((each for each in self.alike(group, wanted) if each not in dims), None)
            if dim is None:
                dim = self.add_dim(join(group, self.phony_name()), *wanted)
                dim.phony = self.has_phony = True
            dims.append(dim)
        return dims


def _discount(counts: Counter[int], length: int) -> None:
    counts[length] -= 1
    if not counts[length]:
        del counts[length]


def shown_path(stored_path: str) -> str:
    group, name = split(stored_path)
    return join(group, name.removeprefix(NON_COORDINATE) or name)


def datasets(root: h5g.GroupID) -> Iterator[tuple[str, h5d.DatasetID]]:
    """Those of a group first, then those of its subgroups, as the library reads them."""
    groups, seen = [("/", root)], {object_header(root)[:2]}
    while groups:
        path, group = groups.pop()
        subgroups = []
        for name in link_names(group):
            node = (
                resolve(group, name) if group.links.get_info(name).type == h5l.TYPE_HARD else None
            )
            if isinstance(node, h5d.DatasetID):
                yield child_path(path, name), node
            elif (
                isinstance(node, h5g.GroupID) and (identity := object_header(node)[:2]) not in seen
            ):
                seen.add(identity)
                subgroups.append((child_path(path, name), node))
        groups += reversed(subgroups)


def unlimited_axes(node: h5d.DatasetID) -> list[bool]:
    return [limit == h5s.UNLIMITED for limit in node.get_space().get_simple_extent_dims(True) or ()]


def is_scale(node: ObjectID) -> bool:
    if not (isinstance(node, h5d.DatasetID) and h5a.exists(node, b"CLASS") and node.shape):
        return False
    return str(read_attribute(node, b"CLASS")) == "DIMENSION_SCALE"


def is_dimension_only(node: ObjectID) -> bool:
    if not (isinstance(node, h5d.DatasetID) and h5a.exists(node, b"NAME")):
        return False
    return str(read_attribute(node, b"NAME")).startswith(DIMENSION_ONLY)


def _subgroups_first(paths: list[str]) -> list[str]:
    """The order in which the library numbers phony dimensions."""
    ranks: dict[tuple[str, ...], int] = {}

    def place(path: str) -> list[float]:
        groups = tuple(path.split("/")[1:-1])
        above = (groups[: depth + 1] for depth in range(len(groups)))
        return [*(ranks.setdefault(group, len(ranks)) for group in above), math.inf]

    return sorted(paths, key=place)


def _numbered_dims(
    node: h5d.DatasetID, by_number: dict[int, DimensionScale]
) -> list[DimensionScale | None] | None:
    if not h5a.exists(node, b"_Netcdf4Coordinates"):
        return None
    numbers = np.ravel(read_attribute(node, b"_Netcdf4Coordinates")).tolist()
    dims = [by_number.get(number) for number in numbers]
    return dims if len(dims) == node.rank and None not in dims else None


def _attached_dims(
    node: h5d.DatasetID, by_address: dict[int, DimensionScale]
) -> list[DimensionScale | None]:
    dims: list[DimensionScale | None] = [None] * node.rank
    if h5a.exists(node, b"DIMENSION_LIST"):
        attribute = h5a.open(node, b"DIMENSION_LIST")
        lists = np.empty(attribute.shape, attribute.dtype)
        try:
            attribute.read(lists)
            for axis, scales in enumerate(lists[: node.rank]):
                if len(scales):
                    dims[axis] = by_address.get(
                        object_header(h5r.dereference(scales[-1], node)).address
                    )
        except LIBRARY_ERRORS:
            pass  # Tools that copy objects leave such references dangling. The values are fine.
    return dims
