"""Classic netCDF files, for reading. Values lie flat and big-endian after one header."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkwright.errors import MissingObjectError
from chunkwright.formats.backing import FlatStore
from chunkwright.formats.netcdf.header import Variable, read_header
from chunkwright.formats.netcdf.model import FILL_VALUE, default_fill
from chunkwright.formats.readonly import ReadOnlyTree
from chunkwright.formats.tree import ArraySpec, Description, Dimension, Kind
from chunkwright.geometry.grid import slab
from chunkwright.geometry.layout import Layout
from chunkwright.geometry.types import Values
from chunkwright.stores.positional import PositionalFile
from chunkwright.units import MiB


class ClassicTree(ReadOnlyTree):
    format = "netcdf3"
    native_order = True

    def __init__(self, location: str) -> None:
        self.location = location
        self._file = PositionalFile.open(location)
        try:
            self._header = read_header(self._file)
        except BaseException:
            self._file.close()
            raise

    def kind(self, path: str) -> Kind | None:
        if path == "/":
            return "group"
        return "array" if path[1:] in self._header.variables else None

    def children(self, path: str) -> list[str]:
        return list(self._header.variables)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self._header.dimensions

    def attrs(self, path: str) -> Mapping[str, Any]:
        return self._header.attrs if path == "/" else self._variable(path).attrs

    def spec(self, path: str) -> ArraySpec:
        """Its dtype is native, as netCDF4 gives it: the byte order is the format's own affair."""
        variable = self._variable(path)
        shape = self._header.shape(variable)
        return ArraySpec(
            shape,
            variable.dtype.newbyteorder("="),
            chunks=None,
            dims=variable.dims,
            maxshape=(None, *shape[1:]) if variable.is_record else shape,
            fill_value=_fill(variable)[()],
        )

    def describe(self, path: str) -> Description:
        variable = self._variable(path)
        nbytes = math.prod(self._header.shape(variable)) * variable.dtype.itemsize
        return Description("records" if variable.is_record else "contiguous", (), nbytes, "fast")

    def backing(self, path: str, *, library: bool = False) -> FlatStore:
        variable = self._variable(path)
        shape = self._header.shape(variable)
        unit = slab(shape, MiB // variable.dtype.itemsize)
        step_nbytes = self._header.record_nbytes
        interleaved = variable.is_record and step_nbytes != variable.part_nbytes
        return FlatStore(
            f"{path!r} in {self.location!r}",
            Layout(shape, variable.dtype, unit, _fill(variable)),
            self._file,
            variable.offset,
            step_nbytes if interleaved else None,
        )

    def close(self, *, commit: bool = False) -> None:
        self._file.close()

    def _variable(self, path: str) -> Variable:
        if self.kind(path) != "array":
            raise MissingObjectError(f"there is no variable {path!r} in {self.location!r}.")
        return self._header.variables[path[1:]]

    def _why_read_only(self) -> str:
        return "Classic netCDF is only read. Rechunk it to netCDF-4, and change the copy."


def _fill(variable: Variable) -> Values:
    declared = np.asarray(variable.attrs.get(FILL_VALUE))
    if declared.shape == () and declared.dtype == variable.dtype.newbyteorder("="):
        return declared.astype(variable.dtype)
    return default_fill(variable.dtype)
