"""Changes to a netCDF-4 file's dimensions, types and variables, laid out as the library does."""

from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5ds, h5t

from chunkwright.cf.fills import default_fill
from chunkwright.errors import DataError, ExistsError, OptionError, UnsupportedError
from chunkwright.formats.hdf5.create import create_dataset
from chunkwright.formats.hdf5.libhdf5.scales import Attachments
from chunkwright.formats.netcdf.catalog import (
    COORDINATES,
    DIMENSION_NUMBER,
    DIMENSION_ONLY,
    NON_COORDINATE,
    DimensionScale,
    NetcdfCatalog,
    NetcdfVariable,
    non_coordinate_path,
)
from chunkwright.formats.netcdf.data_model import (
    check_variable,
    legal_name,
    outside_model,
    type_fault,
)
from chunkwright.model.dtypes import TEXT, dtype_metadata, is_text
from chunkwright.model.spec import ArraySpec, Dimension
from chunkwright.model.tree import Entry, join, split
from chunkwright.planning.default import default_chunks


class NamedTypes:
    """The types that a file names. Each group is searched once."""

    def __init__(self) -> None:
        self._by_group: dict[str, dict[str, h5t.TypeID]] = {}

    def declare(self, group: h5py.Group, dtype: np.dtype[Any], variable: str) -> None:
        """Name the type in `group`, after any that it contains, unless an equal one is in sight."""
        for field in dtype.names or ():
            self.declare(group, dtype[field].base, f"{variable}_{field}")
        plain = dtype.kind in "iuf" and "enum" not in dtype_metadata(dtype)
        if plain or is_text(dtype) or self.name_of(group, h5t.py_create(dtype, logical=True)):
            return
        name = legal_name(dtype_metadata(dtype).get("enum_name", f"{variable}_t"))
        while name in group or name == variable:
            name += "_"
        group[name] = dtype
        self._own(group)[name] = group[name].id.copy()

    def name_of(self, group: h5py.Group, type_id: h5t.TypeID) -> str | None:
        for name, named in self._own(group).items():
            if named.equal(type_id):
                return name
        return None if group.name == "/" else self.name_of(group[split(group.name)[0]], type_id)

    def _own(self, group: h5py.Group) -> dict[str, h5t.TypeID]:
        if group.name not in self._by_group:
            nodes = ((name, group.get(name)) for name in group)
            self._by_group[group.name] = {
                name: node.id.copy() for name, node in nodes if isinstance(node, h5py.Datatype)
            }
        return self._by_group[group.name]


class Definer:
    """Makes and deletes dimensions and variables, and keeps the catalog up to date.

    Every refusal comes before the first change.
    """

    def __init__(
        self,
        h5: h5py.File,
        catalog: NetcdfCatalog,
        types: NamedTypes,
        attachments: Attachments,
        location: str,
        *,
        classic: bool,
    ) -> None:
        self._h5, self._catalog, self._location = h5, catalog, location
        self._types, self._attachments, self._classic = types, attachments, classic

    def check_free(self, path: str) -> None:
        """Raise unless a group can be made at `path`. It cannot share a dimension's name."""
        if self._classic:
            raise outside_model(f"create {path!r} in {self._location!r}", "has no groups")
        check_name(split(path)[1], f"{path!r} in {self._location!r}")
        if path in self._catalog.dims:
            raise ExistsError(
                f"{path!r} in {self._location!r} is a dimension. Choose another name."
            )

    def create_dimension(self, path: str, dimension: Dimension) -> DimensionScale:
        self._check_dimension(path)
        if self._classic and (dimension.unlimited or not dimension.length):
            self._check_first_unlimited(f"the dimension {path!r} in {self._location!r}")
        if (variable := self._catalog.variables.get(path)) is not None:
            variable.stored_path = non_coordinate_path(path)
            group, name = split(path)
            names = list(self._h5[group])
            self._h5.move(path, variable.stored_path)
            self._move_to_end(group, names[names.index(name) + 1 :])
        dim = self._catalog.dims.get(path) or self._catalog.add_dim(
            path, dimension.length, dimension.unlimited or not dimension.length
        )
        self._write_dimension_only(dim)
        return dim

    def create_variable(self, path: str, spec: ArraySpec) -> None:
        (group, name), label = split(path), f"{path!r} in {self._location!r}"
        check_name(name, label)
        spec = _storable(spec, label)
        wanted = self._wanted_dims(group, spec, label)
        first = wanted[0] if name in spec.dims[:1] else None
        if isinstance(first, DimensionScale) and not self._is_bound(first, group):
            # A coordinate variable and its dimension lie in one group.
            wanted = [Dimension(spec.shape[0], w.unlimited) if w is first else w for w in wanted]
        spec = _with_limits(spec, [each.unlimited for each in wanted])
        if self._classic:
            check_variable(spec.dtype, [each.unlimited for each in wanted], label)
            if any(each.unlimited and not isinstance(each, DimensionScale) for each in wanted):
                self._check_first_unlimited(label)
        self._types.declare(self._h5[group], spec.dtype, name)
        # It has no name until nothing more can refuse it.
        dataset = create_dataset(self._h5[group], None, spec, label)

        dims: list[DimensionScale] = []
        for dim_name, each in zip(spec.dims, wanted, strict=True):
            dims.append(
                each
                if isinstance(each, DimensionScale)
                else self._new_dim(group, dim_name, each, dims)
            )
        for dim in dims:
            if dim.phony:
                self._write_dimension_only(dim)
        is_coordinate = bool(dims) and dims[0].path == path
        if is_coordinate:
            self._remove_scale(dims[0])
        clashes = path in self._catalog.dims and not is_coordinate
        stored_path = non_coordinate_path(path) if clashes else path
        self._h5[stored_path] = dataset
        if dims:
            dataset.attrs[COORDINATES] = np.array([dim.number for dim in dims], "i4")
        if is_coordinate:
            self._make_scale(dataset, dims[0], name)
        else:
            for axis, dim in enumerate(dims):
                self._attachments.attach(dataset.id, self._h5[dim.path].id, dim.path, axis)
        self._catalog.add_variable(stored_path, spec.shape, dims)

    def recreate_variable(self, path: str, spec: ArraySpec) -> None:
        """Make a variable again in its place among its neighbours, with no attributes or values."""
        group, name = split(self._catalog.variables[path].stored_path)
        is_last = next(reversed(self._catalog.variables)) == path
        names = [name] if is_last else list(self._h5[group])
        self.delete_variable(path)
        self.create_variable(path, spec)
        self._move_to_end(group, names[names.index(name) + 1 :])

    def delete_variable(self, path: str) -> None:
        """Delete a variable. Its dimensions stay, even one whose coordinate it was."""
        variable = self._catalog.variables[path]
        self._detach(variable)
        self._catalog.remove_variable(path)
        if variable.is_scale:
            self._remove_scale(variable.dims[0])
            self._write_dimension_only(variable.dims[0])
        else:
            del self._h5[variable.stored_path]

    def _detach(self, variable: NetcdfVariable, only: DimensionScale | None = None) -> None:
        if variable.is_scale:
            return
        node = self._h5[variable.stored_path].id
        for axis, dim in enumerate(variable.dims):
            if not dim.phony and only in (None, dim):
                self._attachments.detach(node, self._h5[dim.path].id, dim.path, axis)

    def release_group(self, entries: list[Entry]) -> None:
        """Take all that a group holds out of the catalog, before the group is deleted."""
        for entry in entries:
            if (variable := self._catalog.variables.get(entry.path)) is not None:
                self._detach(variable)
                self._catalog.remove_variable(entry.path)
        self._number_dims()
        for entry in entries:
            for dim in self._catalog.remove_dims(entry.path):
                self._attachments.forget(dim.path)

    def _wanted_dims(
        self, group: str, spec: ArraySpec, label: str
    ) -> list[DimensionScale | Dimension]:
        """For each axis, a dimension that exists, or the one to make."""
        wanted: list[DimensionScale | Dimension] = []
        for name, length, most in zip(spec.dims, spec.shape, spec.maxshape, strict=True):
            new = Dimension(length, most != length or not length)
            if name is None:
                # Unnamed axes share unnamed dimensions, unless they can grow.
                spare = () if new.unlimited else self._catalog.alike(group, new, unnamed=True)
                wanted.append(next((dim for dim in spare if dim not in wanted), new))
                continue
            check_name(name, f"a dimension of {label}")
            dim = self._catalog.visible(group, name)
            fits = dim is not None and _fits(dim, new)
            if dim is not None and not fits and self._is_bound(dim, group):
                kind = "unlimited, now" if dim.unlimited else "fixed at"
                raise DataError(
                    f"cannot create {label} with {name!r} of length {length}"
                    f"{' and room to grow' * new.unlimited}: that dimension is {kind} "
                    f"{dim.length}. Match it, or give the axis another name."
                )
            if spec.shape[spec.dims.index(name)] != length:
                raise DataError(f"cannot create {label}: {name!r} cannot have two lengths.")
            if dim is None or not fits:
                self._check_dimension(join(group, name))
            wanted.append(dim if dim is not None and fits else new)
        return wanted

    def _is_bound(self, dim: DimensionScale, group: str) -> bool:
        """Whether a group declares or uses a dimension, and so cannot hide it with its own."""
        users = (variable.stored_path for variable, _ in dim.users)
        return split(dim.path)[0] == group or any(path.startswith(f"{group}/") for path in users)

    def _new_dim(
        self, group: str, name: str | None, new: Dimension, made: list[DimensionScale]
    ) -> DimensionScale:
        if name is None:
            name = self._catalog.phony_name()
            while join(group, name) in self._h5:
                name += "_"
        path = join(group, name)
        return next((d for d in made if d.path == path), None) or self.create_dimension(path, new)

    def _check_dimension(self, path: str) -> None:
        group, name = split(path)
        check_name(name, f"a dimension in {self._location!r}")
        taken = path in self._h5 and path not in self._catalog.variables
        if taken or (path in self._catalog.dims and not self._catalog.dims[path].phony):
            raise ExistsError(
                f"cannot create the dimension {name!r}: {group!r} in {self._location!r} has a "
                "group, a type or a dimension of that name. Choose another."
            )

    def _check_first_unlimited(self, label: str) -> None:
        if dim := next((each for each in self._catalog.dims.values() if each.unlimited), None):
            raise outside_model(f"create {label}", f"has one unlimited dimension, {dim.name!r}")

    def _number_dims(self) -> None:
        """Fix the numbers that follow from the order of an old file, before that order changes."""
        while self._catalog.unnumbered:
            dim = self._catalog.unnumbered.pop()
            self._h5[dim.path].attrs[DIMENSION_NUMBER] = np.int32(dim.number)

    def _write_dimension_only(self, dim: DimensionScale) -> None:
        grows = {"maxshape": (None,), "chunks": (1,)} if dim.unlimited else {}
        length = 0 if dim.unlimited else dim.length
        dataset = self._h5.create_dataset(dim.path, (length,), ">f4", track_order=True, **grows)
        dim.phony = False
        self._make_scale(dataset, dim, f"{DIMENSION_ONLY}{length:10d}")

    def _make_scale(self, dataset: h5py.Dataset, dim: DimensionScale, name: str) -> None:
        self._number_dims()
        h5ds.set_scale(dataset.id, name.encode())
        dataset.attrs[DIMENSION_NUMBER] = np.int32(dim.number)
        for variable, axis in dim.users:
            if not variable.is_scale and not any(each.phony for each in variable.dims):
                node = self._h5[variable.stored_path].id
                self._attachments.attach(node, dataset.id, dim.path, axis)

    def _remove_scale(self, dim: DimensionScale) -> None:
        for variable, _ in dim.users:
            self._detach(variable, dim)
        self._number_dims()
        self._attachments.forget(dim.path)
        del self._h5[dim.path]

    def _move_to_end(self, group: str, names: list[str]) -> None:
        """Link these names anew, since netCDF lists variables in the order of their links."""
        self._number_dims()
        for name in names:
            aside = join(group, f" {name}")  # No netCDF name starts with a space.
            self._h5.move(join(group, name), aside)
            self._h5.move(aside, join(group, name))


def check_name(name: str, label: str) -> None:
    if legal_name(name) != name or name.startswith(NON_COORDINATE):
        raise OptionError(
            f"cannot use the name {name!r} for {label}. A netCDF name starts with a letter, a "
            "digit or an underscore, has no slash or control character, ends in no space, and has "
            "its accents composed (Unicode's NFC)."
        )


def _fits(dim: DimensionScale, axis: Dimension) -> bool:
    """Whether an axis can use `dim`. It may lengthen an unlimited one, or start with no records."""
    if dim.unlimited:
        return not 0 < axis.length < dim.length
    return axis == (dim.length, False)


def stored_spec(spec: ArraySpec, label: str) -> ArraySpec:
    """The spec of a new variable's dataset, where its dimensions are as the spec's axes say."""
    axes = zip(spec.shape, spec.maxshape, strict=True)
    return _with_limits(_storable(spec, label), [most != n or not n for n, most in axes])


def _storable(spec: ArraySpec, label: str) -> ArraySpec:
    dtype: np.dtype[Any] = TEXT if is_text(spec.dtype) and spec.dtype != "S1" else spec.dtype
    # A boolean is an enum to HDF5, and netCDF reads it as one.
    fault = "netCDF has no array without a shape" if spec.null else type_fault(dtype)
    if fault and dtype.kind != "b":
        raise UnsupportedError(
            f"cannot create {label}: {fault}. Convert it, or write HDF5 or Zarr."
        )
    fill = spec.fill_value
    if dtype.hasobject:
        # Filters would see only pointers to the values, and netCDF refuses them there.
        return replace(spec, dtype=dtype, compression=None, fill_value=fill or None)
    if fill is None:
        fill = default_fill(dtype)[()]
    # netCDF4 masks 255 or -127 in any array of bytes that declares a fill. Zero needs no declaring.
    undeclared = dtype.itemsize == 1 and np.array(fill, dtype).tobytes() == b"\0"
    return replace(spec, dtype=dtype, fill_value=None if undeclared else fill)


def _with_limits(spec: ArraySpec, unlimited: list[bool]) -> ArraySpec:
    axes = [axis for axis, grows in enumerate(unlimited) if grows]
    chunks = spec.chunks
    if chunks is None and axes:
        chunks = default_chunks(spec.shape, spec.dtype.itemsize, unlimited=axes)
    maxshape = tuple(None if axis in axes else n for axis, n in enumerate(spec.shape))
    return replace(spec, chunks=chunks, maxshape=maxshape)
