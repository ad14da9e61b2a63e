"""The rules for two files of the HDF5 family, which can be compared as they are stored."""

from collections.abc import Iterator
from functools import cache

from chunkwright.formats.comparison.bits import unequal
from chunkwright.formats.comparison.comparand import Comparand
from chunkwright.formats.comparison.hdf5.comparand import Hdf5Comparand
from chunkwright.formats.comparison.hdf5.objects import (
    are_digestible,
    compare_attributes,
    compare_objects,
    compare_values,
    type_contrast,
)
from chunkwright.formats.comparison.rules import Rules
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.scanning import user_block
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.formats.netcdf.catalog import COORDINATES, DIMENSION_NUMBER, SCALES
from chunkwright.formats.netcdf.data_model import RESERVED_ATTRS
from chunkwright.formats.netcdf.probing import is_netcdf
from chunkwright.formats.netcdf.tree import NetcdfTree
from chunkwright.model.findings import Difference, Finding, ValuesToCompare

_ADAPTED = [name.decode() for name in (DIMENSION_NUMBER, COORDINATES, SCALES)]
"""A copy changes these attributes in what it takes in from another file."""


class Hdf5Rules(Rules):
    """Compares objects as they are stored, but for the bookkeeping of netCDF's writers."""

    a: Hdf5Comparand
    b: Hdf5Comparand

    def __init__(self, a: Comparand, b: Comparand) -> None:
        assert isinstance(a, Hdf5Comparand) and isinstance(b, Hdf5Comparand)
        for ours, theirs in (a, b), (b, a):
            # An old file may be known as netCDF by its suffix alone, which its copy need not have.
            unlike = (ours.tree.format, theirs.tree.format) == ("hdf5", "netcdf4")
            if (
                unlike
                and not is_netcdf(theirs.file, named=False)
                and is_netcdf(ours.file, named=True)
            ):
                ours.tree = NetcdfTree(Hdf5Tree(ours.file))
        super().__init__(a, b)

    def as_stored(self, path: str) -> bool:
        """Whether all that is stored counts: in plain HDF5, and behind links to other files."""
        if self.converted:
            return False
        return not (self.both_netcdf and self.a.is_home(path) and self.b.is_home(path))

    def objects(self, path: str, b_path: str) -> Iterator[Finding]:
        a, b = self.a, self.b
        with translated("compare", f"{a.label(path)} with {b.tree.location!r}"):
            if self.as_stored(path):
                yield from compare_objects(path, a, b, _ADAPTED if self.both_netcdf else ())
                return
            if a.kind(path) == "type" and not self.converted:
                yield from self.types(path, a.open(path).dtype, b.open(path).dtype)
            yield from super().objects(path, b_path)

    def attributes(self, path: str, b_path: str) -> Iterator[Finding]:
        if self.converted:
            return super().attributes(path, b_path)
        differing = cache(lambda: {name for name, _ in self.differing_attributes(path, b_path)})
        return compare_attributes(
            path, self.a, self.b, RESERVED_ATTRS, lambda name: name not in differing()
        )

    def values(self, path: str, b_path: str) -> Iterator[Finding]:
        x, y = self.a.array(path), self.b.array(b_path)
        alike = x.space.shape == y.space.shape
        whole = alike and x.space.shape == self.a.tree.spec(path).shape
        if alike and not self.converted and not type_contrast(x.type, y.type):
            # Past its own end, a variable of netCDF reads as its fill.
            fills = (side.tree.backing(path).layout.fill for side in (self.a, self.b))
            if whole or x.space.shape is None or not unequal(*fills):
                return compare_values(x, y)
        elif whole and are_digestible(x, y):
            return iter([ValuesToCompare(path, x.readable(), y.readable())])
        return super().values(path, b_path)

    def files(self) -> Iterator[Difference]:
        if not self.converted and user_block(self.a.file) != user_block(self.b.file):
            yield Difference("/", "structure", "the user blocks before the HDF5 data differ")
