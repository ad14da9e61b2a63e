"""A netCDF-4 file's dimensions, and which of them each variable uses, as the library finds them.

A dimension is an HDF5 dimension scale. It is either a coordinate variable too, or a dataset that
holds nothing and says so in its NAME.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from h5py import h5a, h5d, h5g, h5r

from chunkwright.formats.hdf5.backing import maxshape
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.walk import walk
from chunkwright.formats.netcdf.attributes import read_attribute
from chunkwright.model.dtypes import encode_text
from chunkwright.model.spec import PHONY, Dimension
from chunkwright.model.tree import join, split
from chunkwright.model.types import Shape

DIMENSION_ONLY = "This is a netCDF dimension but not a netCDF variable."
DIMENSION_NUMBER = b"_Netcdf4Dimid"
COORDINATES = b"_Netcdf4Coordinates"
"""The attributes that number a scale, and that list the numbers of a variable's dimensions."""
SCALES = b"DIMENSION_LIST"
NON_COORDINATE = "_nc4_non_coord_"
"""The prefix of a variable that has the name of a dimension without being its coordinate."""

_MOST_HELD = 16
"""An open dataset takes some 80 kB, so any more than these are opened a second time."""


@dataclass(eq=False, slots=True)
class DimensionScale:
    """A dimension, the dataset that declares it, and the variables that use it."""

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
        return max(self.extents, default=0) if self.unlimited else self.declared_length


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
    """All dimensions and variables of a file. Reading it opens every dataset."""

    def __init__(self, root: h5g.GroupID, location: str) -> None:
        self.dims: dict[str, DimensionScale] = {}
        self.variables: dict[str, NetcdfVariable] = {}
        self.unnumbered: list[DimensionScale] = []
        """Those that an old library left to be numbered in the order of their datasets."""
        self.has_phony = False
        self._by_group: dict[str, dict[str, DimensionScale]] = defaultdict(dict)
        self._alike: dict[tuple[str, Dimension, bool], list[DimensionScale]] = defaultdict(list)
        self.next_number = 0
        paths, scales, held = [], {}, dict[str, h5d.DatasetID]()
        for visit in walk(root, location, skip_damaged=True):
            if isinstance(visit.node, h5d.DatasetID):
                paths.append(visit.path)
                if len(held) < _MOST_HELD:
                    held[visit.path] = visit.node
                if is_scale(visit.node):
                    scales[visit.path] = _read_scale(visit.node)
        by_address = {}
        for path in _in_group_order(list(scales), subgroups_first=False):
            address, dimension, number = scales[path]
            by_address[address] = self.add_dim(path, *dimension, number)
            if number is None:
                self.unnumbered.append(by_address[address])
        by_number = {dim.number: dim for dim in self.dims.values()}
        for path in _in_group_order(paths, subgroups_first=True):
            node = held.pop(path) if path in held else h5d.open(root, encode_text(path))
            if path in scales and is_dimension_only(node):
                continue
            if path in scales and len(shape := node.shape) == 1:
                self.add_variable(path, shape, [self.dims[path]])
            else:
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

    def hides(self, stored_path: str) -> bool:
        """Whether a dataset is there only to declare a dimension."""
        dim, variable = self.dims.get(stored_path), self.variables.get(stored_path)
        return dim is not None and not dim.phony and (variable is None or not variable.is_scale)

    def visible(self, group: str, name: str) -> DimensionScale | None:
        """The dimension of that name in the group, or else in the nearest one above."""
        dim = self.dims.get(join(group, name))
        return dim if dim is not None or group == "/" else self.visible(split(group)[0], name)

    def add_dim(
        self, path: str, length: int, unlimited: bool, number: int | None = None
    ) -> DimensionScale:
        number = self.next_number if number is None else number
        self.next_number = max(self.next_number, number + 1)
        dim = self.dims[path] = DimensionScale(path, number, length, unlimited)
        group, name = split(path)
        self._by_group[group][name] = dim
        for unnamed in {False, name.startswith(PHONY)}:
            self._alike[group, Dimension(length, unlimited), unnamed].append(dim)
        return dim

    def remove_dims(self, group: str) -> list[DimensionScale]:
        dims = [self.dims.pop(dim.path) for dim in self._by_group.pop(group, {}).values()]
        # Variables of other groups that used them are left with axes that have no scale.
        self.has_phony |= any(dim.users for dim in dims)
        return dims

    def phony_name(self) -> str:
        return f"{PHONY}{self.next_number}"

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
            dim.extents -= Counter([variable.extent[axis]])

    def resize(self, variable: NetcdfVariable, extent: Shape) -> None:
        for dim, old, new in zip(variable.dims, variable.extent, extent, strict=True):
            dim.extents -= Counter([old])
            dim.extents[new] += 1
        variable.extent = extent

    def _completed(
        self, path: str, node: h5d.DatasetID, found: list[DimensionScale | None]
    ) -> list[DimensionScale]:
        """Give each axis with no scale a dimension of its length from its group, or a new one."""
        group, dims = split(path)[0], list[DimensionScale]()
        if path in self.dims:
            found[0] = self.dims[path]
        for axis, dim in enumerate(found):
            if dim is None:
                wanted = _axis(node, axis)
                dim = next((each for each in self.alike(group, wanted) if each not in dims), None)
            if dim is None:
                dim = self.add_dim(join(group, self.phony_name()), *wanted)
                dim.phony = self.has_phony = True
            dims.append(dim)
        return dims


def non_coordinate_path(path: str) -> str:
    """Where a variable is stored if a dimension's dataset has its name."""
    group, name = split(path)
    return join(group, NON_COORDINATE + name)


def shown_path(stored_path: str) -> str:
    """The path by which netCDF knows what is stored at `stored_path`."""
    group, name = split(stored_path)
    return join(group, name.removeprefix(NON_COORDINATE) or name)


def is_scale(node: ObjectID) -> bool:
    if not (isinstance(node, h5d.DatasetID) and h5a.exists(node, b"CLASS") and node.shape):
        return False
    return str(read_attribute(node, b"CLASS")) == "DIMENSION_SCALE"


def is_dimension_only(node: ObjectID) -> bool:
    if not (isinstance(node, h5d.DatasetID) and h5a.exists(node, b"NAME")):
        return False
    return str(read_attribute(node, b"NAME")).startswith(DIMENSION_ONLY)


def _axis(node: h5d.DatasetID, axis: int) -> Dimension:
    return Dimension(node.shape[axis], unlimited=maxshape(node.get_space())[axis] is None)


def _read_scale(node: h5d.DatasetID) -> tuple[int, Dimension, int | None]:
    """A scale's address, its dimension, and the number that the library gave it, if any."""
    numbered = h5a.exists(node, DIMENSION_NUMBER)
    number = int(read_attribute(node, DIMENSION_NUMBER)) if numbered else None
    return object_header(node).address, _axis(node, 0), number


def _in_group_order(paths: list[str], *, subgroups_first: bool) -> list[str]:
    """Sort the paths of a walk so that each group's own come before or after its subgroups'.

    The library numbers scales in the first order, and phony dimensions in the second.
    """
    ranks: dict[tuple[str, ...], int] = {}

    def place(path: str) -> list[float]:
        groups = tuple(path.split("/")[1:-1])
        above = (groups[: depth + 1] for depth in range(len(groups)))
        return [
            *(ranks.setdefault(group, len(ranks)) for group in above),
            math.inf if subgroups_first else -1,
        ]

    return sorted(paths, key=place)


def _numbered_dims(
    node: h5d.DatasetID, by_number: dict[int, DimensionScale]
) -> list[DimensionScale | None] | None:
    if not h5a.exists(node, COORDINATES):
        return None
    numbers = np.ravel(read_attribute(node, COORDINATES)).tolist()
    dims = [by_number.get(number) for number in numbers]
    return dims if len(dims) == node.rank and None not in dims else None


def _attached_dims(
    node: h5d.DatasetID, by_address: dict[int, DimensionScale]
) -> list[DimensionScale | None]:
    dims: list[DimensionScale | None] = [None] * node.rank
    if h5a.exists(node, SCALES):
        attribute = h5a.open(node, SCALES)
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
