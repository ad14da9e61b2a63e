"""A conversion: settle everything, so that a refusal comes first; then build; then fill."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from chunkwright.cf.fills import FILL_VALUE, xarray_opens
from chunkwright.errors import UnsupportedError
from chunkwright.formats.blueprints import Blueprints
from chunkwright.formats.convert.cf_tree import CfTree, cf_view, is_zarr_format
from chunkwright.formats.convert.dimensions import settle_dimensions
from chunkwright.formats.convert.extras import note_conventions, note_extensions, other_files
from chunkwright.formats.convert.links import carries_links, create_link
from chunkwright.formats.convert.records import DType, Recast, text_bytes
from chunkwright.formats.convert.specs import (
    is_valueless,
    is_verbatim,
    target_path,
    target_spec,
    type_attrs,
)
from chunkwright.formats.convert.text import TextSurvey
from chunkwright.formats.convert.to_hdf5 import hdf5_attrs
from chunkwright.formats.convert.to_zarr import zarr_attrs
from chunkwright.formats.metadata import limit_metadata_cache
from chunkwright.formats.netcdf.attributes import storable
from chunkwright.formats.netcdf.data_model import FilterCheck, check_variable, classic_attribute
from chunkwright.formats.netcdf.regions import Decoded
from chunkwright.formats.opening import open_tree
from chunkwright.formats.zarr.dtypes import BYTES
from chunkwright.formats.zarr.encoding import has_rounding_codec
from chunkwright.formats.zarr.tree import ZarrTree, open_zarr
from chunkwright.model.amending import Amended, amendment_of, original_of
from chunkwright.model.backing import Backing, RegionBacking, cell_dtype
from chunkwright.model.copying import Blueprint, CopyRun, CopyWriter, kept_layout
from chunkwright.model.dtypes import dtype_metadata, is_text
from chunkwright.model.messages import Losses
from chunkwright.model.spec import ArraySpec, Dimension, Format, Relayout
from chunkwright.model.tree import USER_DEFINED, Entry, Mode, Tree, split

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.tree import Hdf5Based
    from chunkwright.formats.netcdf.tree import NetcdfTree

_KEPT_ATTRS_NBYTES = 4096

_LINKS = (
    "left out these links, which a conversion does not carry. To copy what lies in "
    "other files, use follow_links=True (--follow-links)"
)
_ALIASES = "left out these second names of objects that are copied under their first"
_TYPES = "left out these named types, which a conversion or a join does not carry"
_REFERENCES = "left out these arrays of references, which mean nothing outside their file"
_NULL = "left out these arrays, which have no shape and no values"
_RENAMED = "renamed these objects with underscores, as the format does not allow their names"
_AS_TEXT = "stored these arrays of bytes as text of any length, the only kind that netCDF has"
_AS_BYTES = "stored these arrays of text as bytes, as they are not UTF-8, which Zarr's text must be"
_NOT_UTF8 = "these arrays hold bytes that are not UTF-8, which netCDF4 cannot read as text"
_FIXED_TEXT = (
    "gave the text in these records a fixed length, as the format has no other in a record"
)
_FLATTENED = (
    "gave these records one field for each value, named like 'a.b' or 'a[0]', as zarr-python "
    "would not read the records or arrays in them"
)
_NOT_CLASSIC = "left netCDF's classic model, which has no place for what these have become"
_ZERO_FILL = (
    "took zeros for data in these arrays, as a fill_value of 0 is Zarr's default. "
    "Give them a _FillValue attribute if zero means missing, as xarray assumes"
)


class Conversion(CopyWriter):
    """The writer of a copy between any two formats, through the `Tree` of each."""

    def __init__(
        self,
        source: Tree,
        target: str,
        format: Format,
        relayouts: Mapping[str, Relayout],
        *,
        follow_links: bool,
    ) -> None:
        self._source, self._location, self.format = source, target, format
        self._verbatim = is_verbatim(source, format)
        self._original = original = original_of(source)
        self._view = original if self._verbatim else cf_view(original)
        if isinstance(source, Amended):
            self._view = source.over(self._view)
        self._losses = Losses()
        self._nodes: dict[str, ArraySpec | None] = {}
        self._carried: list[str] = []
        self._recast: set[str] = set()
        self._dimensions: dict[str, dict[str, Dimension]] = {}

        entries = list(self._view.walk(follow_links=follow_links))
        for entry in entries:
            if entry.kind == "group":
                self._nodes[entry.path] = None
            elif entry.kind == "array":
                self._admit_array(entry.path, relayouts.get(entry.path))
        self._paths = self._target_paths()
        self._links = [entry for entry in entries if entry.link and self._admit_link(entry)]
        self._note_unused_types(entries)
        if format == "netcdf4":
            self._settle_dimensions()
        self._attrs = self._translate_attrs()
        self._classic = format == "netcdf4" and self._view.classic_model and self._fits_classic()
        self._files: dict[str, bytes] = {}
        if isinstance(original, ZarrTree):
            groups = [entry.path for entry in entries if entry.kind == "group"]
            note_conventions(original, groups, format, self._losses)
            note_extensions(original, filter(original.kind, self._nodes), self._losses)
            self._files = other_files(original, groups, target, format, self._losses)
        self._losses.report()
        self._describe_arrays(follow_links)

    def opener(self, path: str) -> Callable[[Tree], Backing]:
        dtype = cast("ArraySpec", self._nodes[path]).dtype
        return partial(_values, path=path, dtype=dtype, recast=path in self._recast)

    def write(self, run: CopyRun, *, overwrite: bool, resumable: bool) -> None:
        with closing(self._open_target("w" if overwrite else "x", resumable)) as target:
            run.begin(target)
            self._build(target)
            with self._room_for_indexes(target, run):
                self._fill(target, run)
            run.check(target)
            target.close(commit=True)

    def _describe_arrays(self, follow_links: bool) -> None:
        self.specs, self.blueprints = {}, {}
        blueprint = Blueprints(self._location, self.format)
        check_filter = FilterCheck(repr(self._location))
        for path, kind, *_ in self._source.walk(follow_links=follow_links):
            if kind != "array":
                continue
            old, new = self._source.spec(path), self._nodes.get(path)
            self.specs[path] = old, new or old
            if new is not None:
                values = Blueprint.of(self.opener(path)(self._source))
                self.blueprints[path] = values, blueprint(self._paths[path], new)
                if self.format == "netcdf4":
                    check_filter(self._paths[path], new.compression)

    def _open_target(self, mode: Mode, resumable: bool) -> Tree:
        if is_zarr_format(self.format):
            version, source = int(self.format[-1]), self._original
            return open_zarr(
                self._location, mode, zarr_format=version, resumable=resumable, source=source
            )
        target = open_tree(self._location, mode, netcdf=self.format == "netcdf4")
        limit_metadata_cache(target)
        return target

    def _build(self, target: Tree) -> None:
        if self._classic:
            cast("NetcdfTree", target).declare_classic_model()
        for path, spec in self._nodes.items():
            new_path = self._paths[path]
            if spec is not None:
                target.create_array(new_path, spec)
            else:
                if path != "/":
                    target.create_group(new_path)
                for name, dimension in self._dimensions.get(path, {}).items():
                    target.create_dimension(new_path, name, dimension)
            attrs = self._attrs[path] if path in self._attrs else self._hdf5_attrs(path, Losses())
            target.set_attrs(new_path, attrs)
            if self._verbatim and self._original.kind(path):
                cast("ZarrTree", target).carry_nczarr(path, cast("ZarrTree", self._original))
        for entry in self._links:
            create_link(target, entry, self._source.origin(entry.path))

    def _room_for_indexes(self, target: Tree, run: CopyRun) -> AbstractContextManager[None]:
        """In a file, finish the attributes and leave room behind them for the chunk indexes."""
        if is_zarr_format(self.format):
            return nullcontext()
        from chunkwright.formats.hdf5.file.reserving import room_for_metadata
        from chunkwright.formats.hdf5.placement import btree_nbytes

        if self.format == "netcdf4":
            cast("NetcdfTree", target).before_commit()
        nbytes = 0
        for path in self.blueprints:
            new = self.specs[path][1]
            if new.shape and (new.chunks is not None or new.maxshape != new.shape):
                nbytes += btree_nbytes(len(new.shape), run.arrivals(path))
        return room_for_metadata(cast("Hdf5Based", target).file, nbytes)

    def _fill(self, target: Tree, run: CopyRun) -> None:
        paths = list(self.blueprints)
        if not is_zarr_format(self.format):
            # Readers load coordinates as they open a file, so small arrays go near the metadata.
            paths.sort(key=lambda path: self.specs[path][1].nbytes)
        for path in paths:
            run.move(path, self.opener(path)(self._source), target.backing(self._paths[path]))
            run.done(path)
        for path in self._carried:
            cast("ZarrTree", target).carry(path, self._original)
            run.done(path)
        for path, content in self._files.items():
            cast("ZarrTree", target).attach(path, content)

    def _admit_link(self, entry: Entry) -> bool:
        """Whether a link or an alias can be made again. One that cannot is noted as a loss."""
        assert entry.link is not None
        parent = split(entry.path)[0]
        named = entry.link.target if entry.kind == "alias" else parent
        kept = all(self._paths.get(path) == path for path in (named, parent))
        if kept and entry.link != USER_DEFINED and carries_links(self._source.format, self.format):
            return True
        self._losses.add(_LINKS if entry.kind == "link" else _ALIASES, entry.path)
        return False

    def _admit_array(self, path: str, relayout: Relayout | None) -> None:
        spec = self._view.spec(path)
        if self._verbatim and (description := self._source.describe(path)).route == "unreadable":
            self._carried.append(path)
            self._losses.add(f"carried these arrays as they are, as {description.reason}", path)
        elif is_valueless(spec):
            self._losses.add(_NULL if spec.null else _REFERENCES, path)
        else:
            relayout = relayout or kept_layout(spec, self.format)
            new = target_spec(self._view, path, self.format, relayout)
            if path in amendment_of(self._source).values and has_rounding_codec(new):
                new = replace(new, encoding=None)
            if (new.dtype.names or new.dtype.shape) and not self._verbatim:
                self._note_record(path, spec.dtype, new.dtype)
            elif is_text(new.dtype) and not self._verbatim:
                new = self._settle_text(path, spec.dtype, new)
            self._nodes[path] = new

    def _note_record(self, path: str, old: DType, new: DType) -> None:
        if _stored_form(old) == _stored_form(new):
            return
        self._recast.add(path)
        if old.hasobject and not new.hasobject:
            self._losses.add(_FIXED_TEXT, path)
        if old.names != new.names and is_zarr_format(self.format):
            self._losses.add(_FLATTENED, path)

    def _settle_text(self, path: str, old: DType, new: ArraySpec) -> ArraySpec:
        """Only Zarr makes sure that what it calls text is UTF-8."""
        to_zarr_text = old.kind == "O" and new.dtype.kind == "T"
        to_netcdf_text = self.format == "netcdf4" and new.dtype.hasobject
        if not (to_zarr_text or (to_netcdf_text and old.kind in "SO")):
            return new
        if TextSurvey(self._source, path).extent().utf8:
            return new
        self._losses.add(_AS_BYTES if to_zarr_text else _NOT_UTF8, path)
        if to_netcdf_text:
            return new
        self._recast.add(path)
        fill = None if new.fill_value is None else text_bytes(new.fill_value)
        return replace(new, dtype=BYTES, fill_value=fill)

    def _target_paths(self) -> dict[str, str]:
        origins: dict[str, str] = {}
        for path in self._nodes:
            new_path = target_path(self._source, path, self.format)
            if path != "/" and split(path)[1] != split(new_path)[1]:
                self._losses.add(_RENAMED, path)
            if origins.setdefault(new_path, path) != path:
                raise UnsupportedError(
                    f"cannot convert {self._source.location!r}: {origins[new_path]!r} and {path!r} "
                    f"would both be called {new_path!r} in the copy. Rename one, or write HDF5."
                )
        return {path: new_path for new_path, path in origins.items()}

    def _note_unused_types(self, entries: list[Entry]) -> None:
        """An enum's name goes with the arrays that use it."""
        dtypes = (self._view.spec(path).dtype for path, spec in self._nodes.items() if spec)
        types = [entry.path for entry in entries if entry.kind == "type"]
        used = {dtype_metadata(dtype).get("enum_name") for dtype in dtypes} if types else set()
        for path in types:
            if split(path)[1] not in used:
                self._losses.add(_TYPES, path)

    def _settle_dimensions(self) -> None:
        members: dict[str, dict[str, ArraySpec]] = defaultdict(dict)
        subgroups: dict[str, set[str]] = defaultdict(set)
        for path, spec in self._nodes.items():
            if spec is not None:
                members[split(path)[0]][path] = spec
            elif path != "/":
                subgroups[split(path)[0]].add(split(self._paths[path])[1])
        visible: dict[str, dict[str, Dimension]] = {}
        for group in [path for path, spec in self._nodes.items() if spec is None]:
            inherited = visible.get(split(group)[0], {})
            own, arrays = settle_dimensions(
                self._view.dimensions(group),
                inherited,
                members[group],
                subgroups[group],
                self._losses,
            )
            self._dimensions[group], visible[group] = own, inherited | own
            self._nodes.update(arrays)

    def _fits_classic(self) -> bool:
        """Whether the copy can keep to the classic model. What cannot is noted as a loss."""
        misfits = [path for path, spec in self._nodes.items() if spec is None and path != "/"]
        if sum(each.unlimited or not each.length for each in self._dimensions["/"].values()) > 1:
            misfits.append("/")
        for path, spec in self._nodes.items():
            try:
                if spec is not None:
                    check_variable(spec.dtype, [most is None for most in spec.maxshape], path)
                for name, value in self._hdf5_attrs(path, Losses()).items():
                    classic_attribute(storable(value, name, path), path)
            except UnsupportedError:
                misfits.append(path)
        for path in misfits:
            self._losses.add(_NOT_CLASSIC, path)
        return not misfits

    def _translate_attrs(self) -> Mapping[str, Mapping[str, Any]]:
        view, format, losses = self._view, self.format, self._losses
        if self._verbatim:
            return {path: view.attrs(path) for path in self._nodes}
        if self._source.format == "zarr2" and not isinstance(self._original, CfTree):
            self._note_zero_fills()
        if is_zarr_format(format):
            return zarr_attrs(view, self._nodes, format, losses)
        translated = {}
        for path in self._nodes:
            attrs = self._hdf5_attrs(path, losses)
            # Large ones are read again when they are written, so that only one object's are held.
            if sum(map(_nbytes, attrs.values())) <= _KEPT_ATTRS_NBYTES:
                translated[path] = attrs
        return translated

    def _hdf5_attrs(self, path: str, losses: Losses) -> dict[str, Any]:
        view, format, spec = self._view, self.format, self._nodes[path]
        attrs = dict(view.attrs(path))
        if spec is not None:
            original = view.spec(path).dtype
            attrs |= type_attrs(original, format)
            if original.kind == "S" and spec.dtype.kind != "S":
                losses.add(_AS_TEXT, path)
        return hdf5_attrs(path, attrs, spec.dtype if spec else None, format, losses)

    def _note_zero_fills(self) -> None:
        for path in [path for path, spec in self._nodes.items() if spec]:
            if not self._original.kind(path):
                continue
            spec = self._source.spec(path)
            is_zero = spec.dtype.kind in "iuf" and spec.fill_value == 0
            is_zero = is_zero and not cast("ZarrTree", self._original).nczarr(path)
            if is_zero and xarray_opens(spec) and FILL_VALUE not in self._view.attrs(path):
                self._losses.add(_ZERO_FILL, path)


def _values(source: Tree, *, path: str, dtype: DType, recast: bool) -> Backing:
    """An array's values, in a type that the engine can assign to the target's `dtype`."""
    if recast:
        return Recast(cast("RegionBacking", source.backing(path, library=True)), cell_dtype(dtype))
    values = source.backing(path)
    is_h5py_text = dtype.kind == "T" and values.layout.dtype.kind == "O"
    if is_h5py_text and isinstance(values, RegionBacking):
        return Decoded(values, strict=True)
    return values


def _stored_form(dtype: DType) -> object:
    """A type without its padding and its byte order, which the engine changes by itself."""
    if dtype.base.names is None:
        return dtype.base.str[1:], dtype.shape
    return [(name, _stored_form(dtype.base[name])) for name in dtype.base.names], dtype.shape


def _nbytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return sum(map(_nbytes, value.flat)) if value.dtype == object else value.nbytes
    return sys.getsizeof(value)
