"""An HDF5 file as netCDF-4 sees it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d

from chunkwright.cf.fills import FILL_VALUE, as_cell, default_fill
from chunkwright.errors import DataError, OptionError
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5 import ObjectID
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.formats.hdf5.shrinking import is_costly
from chunkwright.formats.hdf5.tree import Hdf5Tree
from chunkwright.formats.hdf5.walk import Meet, walk
from chunkwright.formats.netcdf.attributes import NetcdfAttributes, storable
from chunkwright.formats.netcdf.catalog import (
    NON_COORDINATE,
    NetcdfCatalog,
    is_dimension_only,
    shown_path,
)
from chunkwright.formats.netcdf.data_model import (
    MARKER,
    RESERVED_ATTRS,
    FilterCheck,
    classic_attribute,
)
from chunkwright.formats.netcdf.defining import Definer, NamedTypes, check_name
from chunkwright.formats.netcdf.probing import is_netcdf, longest_unlimited, unlimited_lengths
from chunkwright.formats.netcdf.regions import Decoded, Padded
from chunkwright.formats.netcdf.scales import Attachments
from chunkwright.model.backing import Backing, RegionBacking
from chunkwright.model.dtypes import TEXT, enum_dtype, is_text
from chunkwright.model.grid import Grid
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.transaction import Participant
from chunkwright.model.tree import Entry, join, split
from chunkwright.model.types import Shape

__all__ = ["NetcdfTree", "is_netcdf"]


class NetcdfTree(Hdf5Tree, Participant):
    format: Format = "netcdf4"

    def __init__(self, file: Hdf5File) -> None:
        super().__init__(file)
        self._check_filter = FilterCheck(repr(self.location))
        self._start()
        if self.writable:
            self.transaction.enlist(self)

    def children(self, path: str) -> list[str]:
        paths = [join(path, name) for name in super().children(path)]
        return [split(shown_path(each))[1] for each in paths if not self._is_hidden(each)]

    def _entries(self, path: str, follow_links: bool, meet: Meet | None) -> list[Entry]:
        """Nothing is met: stored paths are not those by which variables are asked for."""
        with self.file.guard(), translated("list", self.label(path)):
            top, resolve = self._open(path), super()._resolve
            entries = list(walk(top, path, self.location, resolve, follow_links=follow_links))
        shown = (
            entry for entry in entries if entry.path == path or not self._is_hidden(entry.path)
        )
        return [entry._replace(path=shown_path(entry.path)) for entry in shown]

    def attrs(self, path: str) -> Mapping[str, Any]:
        return NetcdfAttributes(self._open(path), self.file, self.label(path))

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self._catalog.declared(path)

    def dims(self, path: str, node: h5d.DatasetID, rank: int) -> tuple[str | None, ...]:
        variable = self._catalog.variables.get(path)
        if variable is None or len(variable.dims) != rank:
            return super().dims(path, node, rank)
        return tuple(dim.name for dim in variable.dims)

    def spec(self, path: str) -> ArraySpec:
        spec = super().spec(path)
        spec = replace(spec, shape=self._shape(path, spec.shape))
        if spec.dtype.hasobject and is_text(spec.dtype):
            return replace(spec, dtype=TEXT, fill_value=as_cell(spec.fill_value, TEXT))
        if labels := h5py.check_enum_dtype(spec.dtype):
            with self.file.guard():
                name = self._types.name_of(self.node(split(path)[0]), self._open(path).get_type())
            return replace(spec, dtype=enum_dtype(spec.dtype, labels, name))
        return spec

    def own_shape(self, path: str) -> Shape:
        with self.file.guard():
            return tuple(self._open(path).shape or ())

    def describe(self, path: str) -> Description:
        description, extent = super().describe(path), self.own_shape(path)
        if description.route != "fast" or self._shape(path, extent) == extent:
            return description
        reason = "it is shorter than its unlimited dimension"
        return description._replace(route="library", reason=reason)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        backing = super().backing(path, library=library)
        extent = backing.layout.shape
        if (shape := self._shape(path, extent)) == extent:
            return _decoded(backing) if isinstance(backing, RegionBacking) else backing
        inner = self._regions(path)
        with self.file.guard():
            declared = self._open(path).get_create_plist().fill_value_defined()
        fill = inner.layout.fill
        if declared != h5d.FILL_VALUE_USER_DEFINED and not fill.dtype.hasobject:
            fill = default_fill(fill.dtype)
        layout = replace(inner.layout, shape=shape, fill=fill)
        return Padded(inner, layout, partial(self._grown, path))

    def set_attr(self, path: str, name: str, value: Any) -> None:
        label = self.label(path)
        check_name(name, f"an attribute of {label}")
        if name in RESERVED_ATTRS:
            raise OptionError(
                f"netCDF keeps the attribute {name!r} for itself. Choose another name."
            )
        if name == FILL_VALUE and self.kind(path) == "array":
            stored = self._declare_fill(path, value)
        else:
            stored = storable(value, name, label)
            if self._classic:
                action = f"store {value!r:.60} as the attribute {name!r} of {label}"
                stored = classic_attribute(stored, action)
        self._store_attr(path, name, stored)

    def _store_attr(self, path: str, name: str, stored: Any) -> None:
        with self.file.guard(), translated(f"set the attribute {name!r} of", self.label(path)):
            self._own(path).attrs[name] = stored

    def create_dimension(self, path: str, name: str, dimension: Dimension) -> None:
        check_name(name, f"a dimension in {self.location!r}")
        with self._defining("create a dimension in", path) as definer:
            definer.create_dimension(join(path, name), dimension)

    def create_group(self, path: str) -> None:
        with self._defining("create", path) as definer:
            definer.check_free(path)
        super().create_group(path)

    def create_array(self, path: str, spec: ArraySpec) -> None:
        if spec.shape and not spec.dtype.hasobject:
            self._check_filter(path, spec.compression)
        with self._defining("create", path) as definer:
            self._own(split(path)[0])
            definer.create_variable(path, spec)

    def resize(self, path: str, shape: Shape) -> None:
        """It sets this variable's own records. A dimension is as long as its longest variable."""
        variable = self._catalog.variables.get(path)
        for dim, length in zip(variable.dims, shape, strict=True) if variable else ():
            if not dim.unlimited and length != dim.length:
                raise OptionError(
                    f"cannot resize {self.label(path)} to {shape}: its dimension {dim.name!r} is "
                    f"fixed at {dim.length}. A dimension is unlimited if it is made with maxshape=."
                )
        with self.file.guard(), translated("resize", self.label(path)):
            if self._attachments.pending and is_costly(self.node(path), shape):
                self._store_attachments()  # They name the dataset, which may be replaced.
        super().resize(path, shape)
        if variable is not None:
            self._catalog.resize(variable, shape)

    def delete(self, path: str) -> None:
        with self._defining("delete", path) as definer:
            if path in self._catalog.variables:
                definer.delete_variable(path)
                return
            self._own(split(path)[0])
            is_group = self.kind(path) == "group" and not self.is_link(path)
            if is_group:
                definer.release_group(list(self.walk(path)))
        super().delete(path)
        self._attachments.forget(path)
        self._types = NamedTypes()
        if not is_group or self._catalog.has_phony:  # Their names depend on all the others.
            self._forget()

    def after_rollback(self) -> None:
        self._start()

    def refresh(self) -> None:
        super().refresh()
        self._forget()

    def before_commit(self) -> None:
        if self._attachments.pending:
            with self.file.guard(), translated("write the dimensions of", repr(self.location)):
                self._attachments.store(self.file.h5)

    def _start(self) -> None:
        self._forget()
        self._attachments = Attachments()
        if self.writable and not is_netcdf(self.file):
            versions = f"version=2,hdf5={h5py.version.hdf5_version},h5py={h5py.__version__}"
            with self.file.guard():
                self.file.h5.attrs["_NCProperties"] = np.bytes_(versions)

    def _forget(self) -> None:
        self._known: NetcdfCatalog | None = None
        self._longest: int | None = None
        self._types = NamedTypes()

    @property
    def _classic(self) -> bool:
        with self.file.guard():
            return bool(h5a.exists(self.file.h5.id, MARKER))

    @property
    def _catalog(self) -> NetcdfCatalog:
        if self._known is None:
            with self.file.guard(), translated("read the dimensions of", repr(self.location)):
                self._known = NetcdfCatalog(self._open("/"))
        return self._known

    @contextmanager
    def _defining(self, action: str, path: str, *, anew: bool = False) -> Iterator[Definer]:
        """What is made `anew` is in the file already, so its model is no reason to refuse it."""
        with self.file.guard(), translated(action, self.label(path)):
            yield Definer(
                self.file.h5,
                self._catalog,
                self._types,
                self._attachments,
                self.location,
                classic=self._classic and not anew,
            )

    def _resolve(self, group: ObjectID, name: bytes) -> ObjectID | None:
        node = super()._resolve(group, name)
        if node is None:
            return None
        if not (is_dimension_only(node) if self._known is None else self._is_hidden(text(name))):
            return node
        parent, slash, last = name.rpartition(b"/")
        return super()._resolve(group, parent + slash + NON_COORDINATE.encode() + last)

    def _is_hidden(self, stored_path: str) -> bool:
        dim, variable = (
            self._catalog.dims.get(stored_path),
            self._catalog.variables.get(stored_path),
        )
        return dim is not None and not dim.phony and (variable is None or not variable.is_scale)

    def _shape(self, path: str, extent: Shape) -> Shape:
        """Most variables can be seen to be whole without working out a single dimension."""
        if self._known is None and not self.writable:
            with self.file.guard(), translated("read", self.label(path)):
                lengths = unlimited_lengths(self._open(path))
                if lengths and self._longest is None:
                    self._longest = longest_unlimited(self.file)
            if not lengths or min(lengths) >= (self._longest or 0):
                return extent
        variable = self._catalog.variables.get(path)
        return extent if variable is None or len(variable.dims) != len(extent) else variable.shape

    def _regions(self, path: str) -> RegionBacking:
        backing = super().backing(path, library=True)
        assert isinstance(backing, RegionBacking)
        return _decoded(backing)

    def _grown(self, path: str, extent: Shape) -> RegionBacking:
        self.resize(path, extent)
        return self._regions(path)

    def _declare_fill(self, path: str, value: Any) -> Any:
        """The attribute to store. Unwritten cells take its value too, if that can still be."""
        spec = self.spec(path)
        cell = as_cell(value, spec.dtype)
        if cell is None:
            raise DataError(
                f"cannot make {value!r:.60} the _FillValue of {self.label(path)}: netCDF needs "
                f"one value of the variable's own type, {spec.dtype}."
            )
        stored = np.array([cell], spec.dtype)
        # libhdf5 cannot read, from a read-only file, an unwritten string that has a fill.
        if not spec.dtype.hasobject:
            current = np.array(spec.fill_value, spec.dtype).tobytes()
            if stored.tobytes() != current == default_fill(spec.dtype).tobytes():
                self._refill(path, replace(spec, shape=self.own_shape(path), fill_value=cell))
        return stored.reshape(()) if spec.dtype.kind == "S" else stored

    def _refill(self, path: str, spec: ArraySpec) -> None:
        with self._defining("set the _FillValue of", path, anew=True) as definer:
            node = self._open(path)
            if not node.get_storage_size() and not (spec.compression and spec.compression.foreign):
                attrs = {n: v for n, v in self.attrs(path).items() if n != FILL_VALUE}
                definer.recreate_variable(path, replace(spec, shape=self._shape(path, spec.shape)))
                for name, value in attrs.items():
                    self._store_attr(path, name, storable(value, name, self.label(path)))
            elif spec.chunks and node.get_num_chunks() < Grid(spec.shape, spec.chunks).count:
                warn(
                    f"{self.label(path)} has values already, so its unwritten cells keep netCDF's "
                    "default fill and not the new _FillValue. Set that before writing."
                )


def _decoded(store: RegionBacking) -> RegionBacking:
    dtype = store.layout.dtype
    return Decoded(store) if dtype.hasobject and is_text(dtype) else store
