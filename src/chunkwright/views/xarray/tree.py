"""A Dataset, a DataArray or a DataTree as the file that xarray would write of it."""

import threading
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from chunkwright.cf.fills import declared_mask, default_fill
from chunkwright.engine.workers import Workers
from chunkwright.errors import DataError, Error, MissingObjectError, OptionError, ReadOnlyError
from chunkwright.formats.convert.cf_tree import CfTree
from chunkwright.model.backing import Backing, Layout, RegionBacking
from chunkwright.model.compression import Compression
from chunkwright.model.grid import Box, slab
from chunkwright.model.messages import listing, suggestion, warn
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.tree import Kind, join, split
from chunkwright.model.types import Values
from chunkwright.model.units import KiB
from chunkwright.system.resources import default_budget
from chunkwright.views.dask.allowance import Allowance, allow, is_dask_array
from chunkwright.views.xarray.encoding import EncodedVariable, encode_dataset
from chunkwright.views.xarray.storage import (
    ASKED,
    ZARR_CODECS,
    chunks_and_shards,
    compression_of,
    terms_for,
    unheeded_terms,
)

if TYPE_CHECKING:
    from chunkwright.views.dask.computation import Computation

_SLAB_NBYTES = 256 * KiB
_UNNAMED_ARRAY = "__xarray_dataarray_variable__"
_ARRAY_NAME = "__xarray_dataarray_name__"
_NONE = "__values__"


@dataclass(slots=True)
class _Group:
    attrs: dict[Hashable, Any]
    dimensions: dict[str, Dimension] = field(default_factory=dict)
    children: list[str] = field(default_factory=list)


class XarrayTree(CfTree):
    """It never changes the object. Set the two fields below before anything else is asked of it."""

    target_format: Format | None = None
    """xarray stores text in one way for netCDF and in another for Zarr."""
    allowance: Allowance | None = None

    def __init__(self, given: xr.Dataset | xr.DataArray | xr.DataTree) -> None:
        self._given, self._datasets = given, _datasets_of(given)
        self.location = f"<xarray.{type(given).__name__}>"
        variables = (each for group in self._datasets.values() for each in group.variables.values())
        from_zarr = any(each.encoding.keys() & ZARR_CODECS for each in variables)
        self.format = "zarr3" if from_zarr else "netcdf4"
        self._computation: Computation | None = None
        self._starting = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return XarrayTree, (self._given,)

    def __deepcopy__(self, memo: Any) -> "XarrayTree":
        return XarrayTree(self._given)

    @property
    def dask_arrays(self) -> list[Any]:
        variables = (each for each in self._nodes.values() if isinstance(each, EncodedVariable))
        return [each.values for each in variables if is_dask_array(each.values)]

    def begin_last_pass(self) -> None:
        """Learn that no cell will be read twice from now on."""
        if self.dask_arrays:
            self._computing().last_pass = True

    def kind(self, path: str) -> Kind | None:
        node = self._nodes.get(path)
        return None if node is None else "group" if isinstance(node, _Group) else "array"

    def children(self, path: str) -> list[str]:
        return list(getattr(self._nodes[path], "children", ()))

    def attrs(self, path: str) -> Mapping[str, Any]:
        attrs = self._nodes[path].attrs
        return {str(name): self._attribute(value) for name, value in attrs.items()}

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        return getattr(self._nodes[path], "dimensions", {})

    def spec(self, path: str) -> ArraySpec:
        variable = self._variable(path)
        shape, dtype, original = variable.shape, variable.dtype, variable.original
        to_zarr = (self.target_format or self.format).startswith("zarr")
        encoding = terms_for(original.encoding, zarr=to_zarr)
        # The axis of chars that bytes may have gained stays whole.
        added = tuple(max(length, 1) for length in shape[original.ndim :])
        chunks, shards = (each and each + added for each in chunks_and_shards(original, encoding))
        fill = declared_mask(self.attrs(path), dtype)
        if fill is None:
            netcdf = self.target_format in (None, "netcdf4")
            fill = (default_fill(dtype) if netcdf or dtype.hasobject else np.zeros((), dtype))[()]
        compression = compression_of(encoding)
        if self.format == "zarr3" and to_zarr and not encoding.keys() & ZARR_CODECS:
            compression = Compression("zstd")
        axes = zip(variable.dims, shape, strict=True)
        maxshape = tuple(None if self._declared(path, dim).unlimited else n for dim, n in axes)
        return ArraySpec(shape, dtype, chunks, variable.dims, maxshape, fill, compression, shards)

    def describe(self, path: str) -> Description:
        spec = self.spec(path)
        storage = "contiguous" if spec.chunks is None else "chunked"
        return Description(storage, (), spec.nbytes, "library", "xarray gives its values")

    def backing(self, path: str, *, library: bool = False) -> Backing:
        return _Values(self, path)

    def inputs(self) -> Iterator[str]:
        return iter(())

    def close(self, *, commit: bool = False) -> None:
        computation, self._computation = self._computation, None
        if computation is not None:
            computation.close()

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, bool | np.bool_) and self.target_format == "netcdf4":
            return np.int8(value)
        return list(value) if isinstance(value, tuple) else value

    def _computing(self) -> "Computation":
        from chunkwright.views.dask.computation import Computation

        with self._starting:
            if self._computation is None:
                arrays = self.dask_arrays
                allowance = self.allowance or allow(
                    arrays, default_budget(), Workers().threads, self.location, strict=False
                )
                self._computation = Computation(arrays, allowance)
            return self._computation

    def _variable(self, path: str) -> EncodedVariable:
        if not isinstance(node := self._nodes.get(path), EncodedVariable):
            raise MissingObjectError(f"there is no variable {path!r} in {self.location!r}.")
        return node

    def _declared(self, path: str, dim: str) -> Dimension:
        group = split(path)[0]
        return self.dimensions(group).get(dim) or self._declared(group, dim)

    @cached_property
    def _nodes(self) -> dict[str, _Group | EncodedVariable]:
        nodes: dict[str, _Group | EncodedVariable] = {}
        visible: dict[str, dict[str, Dimension]] = {}
        groups: dict[str, _Group] = {}
        for path, dataset in self._datasets.items():
            variables, attrs = self._encoded(dataset)
            group = nodes[path] = groups[path] = _Group(attrs)
            inherited = visible.get(split(path)[0], {})
            unlimited = dataset.encoding.get("unlimited_dims") or ()
            unlimited = [unlimited] if isinstance(unlimited, str) else unlimited
            for key, variable in variables.items():
                name = self._checked(_NONE if key is None else key)
                nodes[join(path, name)] = variable
                group.children.append(name)
                for dim, length in zip(variable.dims, variable.shape, strict=True):
                    outer = inherited.get(dim)
                    if outer is None or outer.length != length or dim in variables:
                        grows = dim in unlimited or not length  # netCDF has no other empty one.
                        group.dimensions.setdefault(dim, Dimension(length, grows))
            visible[path] = inherited | group.dimensions
            if path != "/":
                groups[split(path)[0]].children.append(split(path)[1])
        return nodes

    def _encoded(
        self, dataset: xr.Dataset
    ) -> tuple[dict[Hashable, EncodedVariable], dict[Hashable, Any]]:
        try:
            return encode_dataset(dataset, chars=self.target_format == "netcdf4")
        except Error:
            raise
        except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
            notes = "".join(
                f" {note.partition(' with value')[0]}." for note in getattr(error, "__notes__", ())
            )
            raise DataError(f"xarray cannot encode {self.location!r}: {error}{notes}") from error

    def _checked(self, name: Hashable) -> str:
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
            raise DataError(
                f"cannot store the variable {name!r} of {self.location!r}: a name must be text "
                "without a slash. Rename it."
            )
        return name


def with_encoding(given: Any, encoding: Any, unlimited_dims: Any) -> xr.Dataset | xr.DataTree:
    """A shallow copy, whose encodings are replaced as by these arguments of `to_netcdf`."""
    datasets = {path: each.copy() for path, each in _datasets_of(given).items()}
    is_tree = isinstance(given, xr.DataTree)

    def by_group(option: str, asked: Any) -> Iterator[tuple[xr.Dataset, Any]]:
        groups = _checked(option, asked, datasets) if is_tree else {"/": asked}
        return ((datasets[path], own) for path, own in groups.items())

    for dataset, asked in () if encoding is None else by_group("encoding", encoding):
        for name, own in _checked("encoding", asked, dataset.variables).items():
            dataset.variables[name].encoding = {**own, ASKED: True}
            if unheeded := unheeded_terms(own):
                warn(
                    f"the encoding of {name!r} has {listing(map(repr, unheeded))}, to no effect. "
                    "Check the spelling. To round values, give max_error= or keepbits=."
                )
    for dataset, dims in (
        () if unlimited_dims is None else by_group("unlimited_dims", unlimited_dims)
    ):
        dims = dict.fromkeys([dims] if isinstance(dims, str) else dims)
        dataset.encoding["unlimited_dims"] = set(_checked("unlimited_dims", dims, dataset.sizes))
    return xr.DataTree.from_dict(datasets) if is_tree else datasets["/"]


def _checked(option: str, asked: Any, known: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(asked, Mapping):
        raise OptionError(f"{option}={asked!r:.60} is not understood. Give a dict, as to xarray.")
    for name in asked:
        if name not in known:
            hint = suggestion(str(name), list(map(str, known)))
            raise OptionError(f"{option} names {name!r}, which the source lacks. {hint}")
    return asked


def _datasets_of(given: xr.Dataset | xr.DataArray | xr.DataTree) -> dict[str, xr.Dataset]:
    """The groups by path, parents first, named so that xarray opens the object again."""
    if isinstance(given, xr.Dataset):
        return {"/": given}
    if isinstance(given, xr.DataTree):
        return {
            join("/", path): node.to_dataset(inherit=node is given)
            for path, node in given.subtree_with_keys
        }
    if given.name is not None and given.name not in (*given.coords, *given.dims):
        return {"/": given.to_dataset()}
    dataset = given.to_dataset(name=_UNNAMED_ARRAY)
    return {"/": dataset.assign_attrs({} if given.name is None else {_ARRAY_NAME: given.name})}


class _Values(RegionBacking):
    in_file = False

    def __init__(self, tree: XarrayTree, path: str) -> None:
        spec, variable = tree.spec(path), tree._variable(path)
        self._tree, self._values = tree, variable.values
        self.label = f"{path!r} in {tree.location!r}"
        self.whole_boxes = is_dask_array(self._values)
        if self.whole_boxes:
            chunks = tuple(max(length, 1) for length in self._values.chunksize)
        elif spec.chunks and not variable.original._in_memory:
            chunks = spec.chunks  # Those of the file from which xarray reads it.
        else:
            chunks = slab(spec.whole, _SLAB_NBYTES // max(spec.dtype.itemsize, 1))
        self.concurrent_reads = variable.original._in_memory
        self.layout = Layout(spec.shape, spec.dtype, chunks, np.array(spec.fill_value, spec.dtype))

    def read(self, box: Box, out: Values) -> None:
        if self.whole_boxes:
            self._tree._computing().read(self._values, box, out)
        else:
            out[...] = self._values(box)

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError(f"{self.label} cannot be written.")
