"""An HDF5 file as netCDF-4 sees it: all of it, or only the netCDF files that it links to."""

import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5i

from chunkwright.cf.fills import FILL_VALUE, as_cell, default_fill
from chunkwright.errors import DataError, Error, MissingObjectError, OptionError
from chunkwright.formats.hdf5.file.opening import open_file
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS, translated
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.formats.hdf5.libhdf5.scales import Attachments
from chunkwright.formats.hdf5.libhdf5.shrinking import is_costly
from chunkwright.formats.hdf5.regions import is_home
from chunkwright.formats.hdf5.scanning import open_root
from chunkwright.formats.hdf5.tree import Hdf5Based, Hdf5Tree
from chunkwright.formats.hdf5.walk import walk
from chunkwright.formats.netcdf.attributes import NetcdfAttributes, storable
from chunkwright.formats.netcdf.catalog import (
    COORDINATES,
    DIMENSION_NUMBER,
    SCALES,
    NetcdfCatalog,
    NetcdfVariable,
    is_dimension_only,
    is_scale,
    non_coordinate_path,
    shown_path,
)
from chunkwright.formats.netcdf.data_model import (
    MARKER,
    RESERVED_ATTRS,
    FilterCheck,
    classic_attribute,
)
from chunkwright.formats.netcdf.defining import Definer, NamedTypes, check_name
from chunkwright.formats.netcdf.probing import (
    is_netcdf,
    is_netcdf_root,
    longest_unlimited,
    unlimited_lengths,
)
from chunkwright.formats.netcdf.regions import Decoded, Padded
from chunkwright.formats.suffixes import has_netcdf_suffix
from chunkwright.model.backing import Backing, RegionBacking
from chunkwright.model.dtypes import TEXT, encode_text, enum_dtype, is_text
from chunkwright.model.grid import Grid
from chunkwright.model.messages import warn
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.transaction import Participant
from chunkwright.model.tree import Entry, Kind, join, split
from chunkwright.model.types import Shape
from chunkwright.storage.locations import absolute


class NetcdfTree(Hdf5Based, Participant):
    """netCDF's rules over an HDF5 reader: shared dimensions, hidden datasets, flat attributes.

    Its own paths are netCDF's. The reader takes stored paths, which differ for a variable that
    has a dimension's name without being its coordinate.
    """

    format: Format = "netcdf4"

    def __init__(self, hdf5: Hdf5Tree) -> None:
        self._hdf5, self.file, self.location = hdf5, hdf5.file, hdf5.location
        self.snapshot = hdf5.snapshot
        if hdf5.writable:
            self._transaction = hdf5.transaction
            self._transaction.enlist(self)
        self._check_filter = FilterCheck(repr(self.location))
        self._start()

    def node(self, path: str) -> Any:
        return self._hdf5.node(self.stored_path(path))

    def kind(self, path: str) -> Kind | None:
        stored = self._find(path)
        return None if stored is None else self._hdf5.kind(stored)

    def is_link(self, path: str) -> bool:
        return self._hdf5.is_link(path)

    def identity(self, path: str) -> Hashable:
        return self._hdf5.identity(self.stored_path(path))

    def children(self, path: str) -> list[str]:
        paths = (join(path, name) for name in self._hdf5.children(path))
        return [split(shown_path(each))[1] for each in paths if not self._is_hidden(each)]

    def stored_names(self, path: str) -> list[str]:
        return self._hdf5.children(path)

    def walk(self, path: str = "/", *, follow_links: bool = False) -> Iterator[Entry]:
        top, *below = self._hdf5.entries(self.stored_path(path), follow_links=follow_links)
        yield top._replace(path=path)
        yield from filter(None, map(self._shown, below))

    def _shown(self, entry: Entry) -> Entry | None:
        """An entry of the reader's walk as netCDF shows it, or None if netCDF hides it."""
        if entry.kind in ("array", "alias") and self._is_hidden(entry.path):
            return None
        return entry._replace(path=shown_path(entry.path))

    def attrs(self, path: str) -> Mapping[str, Any]:
        return NetcdfAttributes(self._open(path), self.file, self.label(path))

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        catalog, group = self._catalog_of(path)
        return catalog.declared(group)

    def read_spec(self, path: str) -> ArraySpec:
        variable = self._variable(path)
        dims = tuple(dim.name for dim in variable.dims) if variable else None
        spec = self._hdf5.read_spec(self.stored_path(path), dims)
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
        description, extent = self._hdf5.describe(self.stored_path(path)), self.own_shape(path)
        if description.route != "fast" or self._shape(path, extent) == extent:
            return description
        reason = "it is shorter than its unlimited dimension"
        return description._replace(route="library", reason=reason)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        backing = self._hdf5.backing(self.stored_path(path), library=library)
        extent = backing.layout.shape
        if (shape := self._shape(path, extent)) == extent:
            return _decoded(backing)
        inner = self._regions(path)
        with self.file.guard():
            declared = self._open(path).get_create_plist().fill_value_defined()
        fill = inner.layout.fill
        if declared != h5d.FILL_VALUE_USER_DEFINED and not fill.dtype.hasobject:
            fill = default_fill(fill.dtype)
        layout = replace(inner.layout, shape=shape, fill=fill)
        return Padded(inner, layout, partial(self._grown, path))

    def own_backing(self, path: str) -> Backing:
        return _decoded(self._hdf5.backing(self.stored_path(path)))

    def raw_backing(self, path: str) -> Backing:
        return self._hdf5.raw_backing(self.stored_path(path))

    def adopt_linked(self, copy: h5py.File) -> None:
        """Renumber the dimensions that came from other files, each of which counts from 0."""
        home, offsets = os.path.realpath(self.location), dict[NetcdfCatalog, int]()
        for visit in walk(open_root(self.file), self.location, follow="always"):
            if not (visit.is_new_array and visit.identity and visit.identity.file != home):
                continue
            attrs = copy[encode_text(visit.path)].attrs
            # Scales may have stayed behind. Only a scale needs their numbers to find them.
            if COORDINATES in attrs and not is_scale(visit.node):
                del attrs[COORDINATES]
            if not all(all(scales) for scales in attrs.get(SCALES, ())):
                del attrs[SCALES]  # netCDF would not open the file. Now it makes dimensions up.
            for name in filter(attrs.__contains__, (DIMENSION_NUMBER, COORDINATES)):
                taken = sum(each.next_number for each in (self._catalog, *offsets))
                offset = offsets.setdefault(self._catalog_of(visit.path)[0], taken)
                attrs.modify(name, attrs[name] + offset)

    def set_attr(self, path: str, name: str, value: Any) -> None:
        self.set_attrs(path, {name: value})

    def set_attrs(self, path: str, attrs: Mapping[str, Any]) -> None:
        classic = self.classic_model
        stored = {name: self._stored(path, name, attrs[name], classic=classic) for name in attrs}
        self._hdf5.set_attrs(self.stored_path(path), stored)

    def _stored(self, path: str, name: str, value: Any, *, classic: bool) -> Any:
        """An attribute as it is to be stored. A fill takes effect now."""
        label = self.label(path)
        check_name(name, f"an attribute of {label}")
        if name in RESERVED_ATTRS:
            raise OptionError(
                f"netCDF keeps the attribute {name!r} for itself. Choose another name."
            )
        if name == FILL_VALUE and self.kind(path) == "array":
            return self._declare_fill(path, value)
        stored = storable(value, name, label)
        if not classic:
            return stored
        action = f"store {value!r:.60} as the attribute {name!r} of {label}"
        return classic_attribute(stored, action)

    def delete_attr(self, path: str, name: str) -> None:
        self._hdf5.delete_attr(self.stored_path(path), name)

    def create_dimension(self, path: str, name: str, dimension: Dimension) -> None:
        check_name(name, f"a dimension in {self.location!r}")
        with self._defining("create a dimension in", path) as definer:
            definer.create_dimension(join(path, name), dimension)

    def create_group(self, path: str) -> None:
        with self._defining("create", path) as definer:
            definer.check_free(path)
        self._hdf5.create_group(path)

    def create_array(self, path: str, spec: ArraySpec) -> None:
        if spec.shape and not spec.dtype.hasobject:
            self._check_filter(path, spec.compression)
        with self._defining("create", path) as definer:
            self._hdf5.own_node(split(path)[0])
            definer.create_variable(path, spec)

    def resize(self, path: str, shape: Shape) -> None:
        """Set this variable's own records. A dimension is as long as its longest variable."""
        variable = self._catalog.variables.get(path)
        for dim, length in zip(variable.dims, shape, strict=True) if variable else ():
            if not dim.unlimited and length != dim.length:
                raise OptionError(
                    f"cannot resize {self.label(path)} to {shape}: its dimension {dim.name!r} is "
                    f"fixed at {dim.length}. A dimension is unlimited if it is made with maxshape=."
                )
        with self.file.guard(), translated("resize", self.label(path)):
            if self._attachments.pending and is_costly(self.node(path), shape):
                self.before_commit()  # They name the dataset, which may be replaced.
        self._hdf5.resize(self.stored_path(path), shape)
        if variable is not None:
            self._catalog.resize(variable, shape)

    def delete(self, path: str) -> None:
        with self._defining("delete", path) as definer:
            if path in self._catalog.variables:
                definer.delete_variable(path)
                return
            self._hdf5.own_node(split(path)[0])
            is_group = self.kind(path) == "group" and not self.is_link(path)
            if is_group:
                definer.release_group(list(self.walk(path)))
        self._hdf5.delete(path)
        self._attachments.forget(path)
        self._types = NamedTypes()
        if not is_group or self._catalog.has_phony:  # Their names depend on all the others.
            self._forget()

    def after_rollback(self) -> None:
        self._start()

    def refresh(self) -> None:
        self._hdf5.refresh()
        self._forget()

    def close(self, *, commit: bool = False) -> None:
        self._hdf5.close(commit=commit)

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
        self._linked: dict[str, NetcdfCatalog] = {}
        """The catalogs of the files that links lead to."""
        self._specs = {}
        self._found: dict[str, str | None] = {}
        self._longest: int | None = None
        self._types = NamedTypes()

    @property
    def classic_model(self) -> bool:
        with self.file.guard():
            return bool(h5a.exists(self.file.h5.id, MARKER))

    def declare_classic_model(self) -> None:
        """Keep a new file to that model from here on."""
        with self.file.guard():
            self.file.h5.attrs[MARKER] = np.int32(1)

    @property
    def _catalog(self) -> NetcdfCatalog:
        if self._known is None:
            with self.file.guard(), translated("read the dimensions of", repr(self.location)):
                self._known = NetcdfCatalog(self._hdf5.open("/"), self.location)
        return self._known

    def _catalog_of(self, stored_path: str) -> tuple[NetcdfCatalog, str]:
        """The catalog of the file in which an object lies, and the object's path in that file."""
        if stored_path == "/" or shown_path(stored_path) in self._catalog.variables:
            return self._catalog, stored_path
        with self.file.guard(), translated("read the dimensions of", self.label(stored_path)):
            node = self._hdf5.find(stored_path)
            if node is None or is_home(node, self.file):
                return self._catalog, stored_path
            if (name := os.path.realpath(os.fsdecode(h5f.get_name(node)))) not in self._linked:
                self._linked[name] = NetcdfCatalog(h5g.open(node, b"/"), name)
            return self._linked[name], text(h5i.get_name(node))

    def _variable(self, path: str) -> NetcdfVariable | None:
        """The variable at `path`. What a link leads to counts if all its axes have scales."""
        if variable := self._catalog.variables.get(path):
            return variable
        catalog, stored = self._catalog_of(self.stored_path(path))
        variable = catalog.variables.get(shown_path(stored))
        return None if variable is None or any(dim.phony for dim in variable.dims) else variable

    @contextmanager
    def _defining(self, action: str, path: str, *, anew: bool = False) -> Iterator[Definer]:
        """Lend a `Definer`. With `anew`, a variable is being remade, and skips classic checks."""
        with self.file.guard(), translated(action, self.label(path)):
            yield Definer(
                self.file.h5,
                self._catalog,
                self._types,
                self._attachments,
                self.location,
                classic=self.classic_model and not anew,
            )

    def _is_hidden(self, stored_path: str) -> bool:
        """Whether a dataset is there only to declare a dimension."""
        if self._catalog.hides(stored_path):
            return True
        if shown_path(stored_path) in self._catalog.variables or self.is_link(stored_path):
            return False
        with self.file.guard(), suppress(Error, *LIBRARY_ERRORS):
            return is_dimension_only(self._hdf5.find(stored_path))  # It was reached by a link.
        return False  # Damage is reported to whoever reads the object.

    def _find(self, path: str) -> str | None:
        """The stored path for `path`, or None if that is the name of a dimension alone."""
        if self._known is not None and (variable := self._known.variables.get(path)):
            return variable.stored_path
        if path in self._found:
            return self._found[path]
        stored: str | None = path
        with self.file.guard(), translated("open", self.label(path)):
            if is_dimension_only(self._hdf5.find(path)):
                aside = non_coordinate_path(path)
                stored = None if self._hdf5.find(aside) is None else aside
        if not self.writable:
            self._found[path] = stored
        return stored

    def stored_path(self, path: str) -> str:
        if (stored := self._find(path)) is None:
            raise MissingObjectError(f"there is no {self.label(path)}")
        return stored

    def _open(self, path: str) -> Any:
        return self._hdf5.open(self.stored_path(path))

    def _shape(self, path: str, extent: Shape) -> Shape:
        """A variable's shape. Most can be seen to be whole without reading the catalog."""
        if self._known is None and not self.writable:
            with self.file.guard(), translated("read", self.label(path)):
                lengths = unlimited_lengths(node := self._open(path))
                if lengths and self._longest is None:
                    self._longest = longest_unlimited(self.file)
            if not lengths or (min(lengths) >= (self._longest or 0) and is_home(node, self.file)):
                return extent
        variable = self._variable(path)
        return extent if variable is None or len(variable.dims) != len(extent) else variable.shape

    def _regions(self, path: str) -> RegionBacking:
        backing = _decoded(self._hdf5.backing(self.stored_path(path), library=True))
        assert isinstance(backing, RegionBacking)
        return backing

    def _grown(self, path: str, extent: Shape) -> RegionBacking:
        self.resize(path, extent)
        return self._regions(path)

    def _declare_fill(self, path: str, value: Any) -> Any:
        """Make `value` the fill of unwritten cells if none is written. Return its stored form."""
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
        """Remake an empty variable with the fill of `spec`, since HDF5 cannot change a fill."""
        with self._defining("set the _FillValue of", path, anew=True) as definer:
            node = self._open(path)
            if not node.get_storage_size() and not (spec.compression and spec.compression.foreign):
                attrs = {n: v for n, v in self.attrs(path).items() if n != FILL_VALUE}
                definer.recreate_variable(path, replace(spec, shape=self._shape(path, spec.shape)))
                for name, value in attrs.items():
                    stored = storable(value, name, self.label(path))
                    self._hdf5.set_attr(self.stored_path(path), name, stored)
            elif spec.chunks and node.get_num_chunks() < Grid(spec.shape, spec.chunks).count:
                warn(
                    f"{self.label(path)} has values already, so its unwritten cells keep netCDF's "
                    "default fill and not the new _FillValue. Set that before writing."
                )


def _decoded(backing: Backing) -> Backing:
    dtype = backing.layout.dtype
    if isinstance(backing, RegionBacking) and dtype.hasobject and is_text(dtype):
        return Decoded(backing)
    return backing


class LinkingTree(Hdf5Based):
    """An HDF5 file for a conversion that follows links: each object goes by its own file's rules.

    As plain HDF5, a netCDF dimension that has no variable would pass for an array of zeros.
    """

    def __init__(self, hdf5: Hdf5Tree) -> None:
        self._hdf5, self.file, self.snapshot = hdf5, hdf5.file, hdf5.snapshot
        self.format, self.location = hdf5.format, hdf5.location
        self._specs = {}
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
            if shown := entry if plain else self._netcdf._shown(entry):
                yield shown

    def attrs(self, path: str) -> Mapping[str, Any]:
        return self._reader(path).attrs(path)

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return self._reader(path).dimensions(path)

    def read_spec(self, path: str) -> ArraySpec:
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
