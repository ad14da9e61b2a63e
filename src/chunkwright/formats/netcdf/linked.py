"""An HDF5 file whose links may lead into netCDF-4 files, for a conversion that follows them."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from h5py import h5f, h5g

from chunkwright.formats.hdf5.file.opening import open_file
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.regions import is_home
from chunkwright.formats.hdf5.tree import Hdf5Based, Hdf5Tree
from chunkwright.formats.netcdf.probing import is_netcdf_root
from chunkwright.formats.netcdf.tree import NetcdfTree
from chunkwright.formats.suffixes import has_netcdf_suffix
from chunkwright.model.backing import Backing
from chunkwright.model.spec import ArraySpec, Description, Dimension
from chunkwright.model.tree import Entry, Kind
from chunkwright.storage.locations import absolute


class LinkingTree(Hdf5Based):
    """Shows each object by the rules of the file in which it lies.

    As plain HDF5, a netCDF dimension that has no variable would pass for an array of zeros.
    """

    def __init__(self, hdf5: Hdf5Tree) -> None:
        self._hdf5, self.file, self.snapshot = hdf5, hdf5.file, hdf5.snapshot
        self.format, self.location = hdf5.format, hdf5.location
        self._is_netcdf: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (absolute(self.location),)

    def node(self, path: str) -> Any:
        return self._reader(path).node(path)

    def kind(self, path: str) -> Kind | None:
        return self._reader(path).kind(path)

    def children(self, path: str) -> list[str]:
        return self._reader(path).children(path)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        for entry in self._hdf5.walk(path, follow_links=follow_links):
            plain = entry.kind != "array" or self._reader(entry.path) is self._hdf5
            if shown := entry if plain else self._netcdf.shown(entry):
                yield shown

    def attrs(self, path: str) -> Mapping[str, Any]:
        return self._reader(path).attrs(path)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self._reader(path).dimensions(path)

    def spec(self, path: str) -> ArraySpec:
        return self._reader(path).spec(path)

    def describe(self, path: str) -> Description:
        return self._reader(path).describe(path)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        return self._reader(path).backing(path, library=library)

    def raw_backing(self, path: str) -> Backing:
        return self._reader(path).raw_backing(path)

    def close(self, *, commit: bool = False) -> None:
        self._hdf5.close()

    @cached_property
    def _netcdf(self) -> NetcdfTree:
        return NetcdfTree(self._hdf5)

    def _reader(self, path: str) -> Hdf5Based:
        with self.file.guard(), translated("open", self.label(path)):
            if (node := self._hdf5.find(path)) is None or is_home(node, self.file):
                return self._hdf5
            if (name := os.fsdecode(h5f.get_name(node))) not in self._is_netcdf:
                root = h5g.open(node, b"/")
                self._is_netcdf[name] = is_netcdf_root(root, named=has_netcdf_suffix(name))
        return self._netcdf if self._is_netcdf[name] else self._hdf5


def _reopen(location: str) -> LinkingTree:
    return LinkingTree(Hdf5Tree(open_file(location, "r")))
