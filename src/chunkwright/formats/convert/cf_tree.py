"""A Zarr store as a netCDF user would think of it, so that all formats can be treated alike."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from chunkwright.cf.fills import (
    FILL_VALUE,
    MISSING_VALUE,
    as_cell,
    default_fill,
    mask_from_json,
    v2_fill_is_mask,
    without_nan,
)
from chunkwright.formats.convert.notes import NOTES, GroupNotes, NodeNotes, read_notes
from chunkwright.formats.convert.records import DType, can_restore, dtype_from_json
from chunkwright.formats.zarr.metadata import MALFORMED
from chunkwright.formats.zarr.nczarr import Nczarr
from chunkwright.formats.zarr.tree import ZarrTree
from chunkwright.model.amending import original_of
from chunkwright.model.backing import Backing, cell_dtype
from chunkwright.model.dtypes import TEXT, FixedUtf8, decode_text, enum_dtype
from chunkwright.model.json_values import to_json, with_bytes, with_type
from chunkwright.model.spec import ArraySpec, Description, Dimension, Format
from chunkwright.model.tree import Kind, Tree, join, split


class CfTree(Tree):
    """A tree that gives attributes as netCDF does, whatever format stores its values."""


def is_zarr_format(format: str) -> bool:
    return format.startswith("zarr")


def cf_view(tree: Tree) -> Tree:
    """Give `tree` netCDF's attributes, masks and dimensions. Only Zarr needs a view for that."""
    return tree if isinstance(tree, CfTree) or not is_zarr_format(tree.format) else _ZarrView(tree)


def conversion_source(tree: Tree, target_format: Format) -> Tree:
    """`tree` as another format sees it: what HDF5 links to in netCDF files is read as netCDF."""
    if tree.format != "hdf5" or target_format == "hdf5" or tree.writable:
        return tree
    from chunkwright.formats.hdf5.tree import Hdf5Tree
    from chunkwright.formats.netcdf.tree import LinkingTree

    return LinkingTree(tree) if isinstance(tree, Hdf5Tree) else tree


def attrs_for_copy(tree: Tree, path: str) -> dict[str, Any]:
    """Read all attributes of an object, with what h5py leaves unsaid about their types."""
    attrs = tree.attrs(path)
    if tree.format == "hdf5":
        from chunkwright.formats.hdf5.attributes import Hdf5Attributes

        if isinstance(attrs, Hdf5Attributes):
            return attrs.for_copy()
    return dict(attrs)


def original_dtype(view: Tree, path: str) -> DType:
    """The type that an array had before it went to Zarr, if that still holds its values."""
    dtype, view = view.spec(path).dtype, original_of(view)
    if isinstance(view, _ZarrView) and (noted := view._node_notes(path).dtype):
        with suppress(*MALFORMED):
            if can_restore(dtype, cell_dtype(original := dtype_from_json(noted))):
                return original
    return dtype


class _ZarrView(CfTree):
    """A Zarr store with its notes applied. They may be out of date, so they only refine."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.format, self.location = tree.format, tree.location
        self._notes = cache(self._read_notes)

    @property
    def classic_model(self) -> bool:
        return self._notes("/").classic

    def kind(self, path: str) -> Kind | None:
        return self._tree.kind(path)

    def children(self, path: str) -> list[str]:
        return list(_ordered(dict.fromkeys(self._tree.children(path)), self._notes(path).nodes))

    def dimensions(self, path: str) -> Mapping[str, Dimension]:
        noted = self._notes(path).dimensions
        lengths: dict[str | None, int] = {}
        for name in self.children(path) if noted else ():
            if self.kind(join(path, name)) == "array":
                spec = self._tree.spec(join(path, name))
                axes = dict(zip(spec.dims, spec.shape, strict=True))
                nczarr = self._nczarr(join(path, name))
                for owner, dim in map(split, nczarr.dimension_paths if nczarr else ()):
                    if owner != path:
                        axes.pop(dim, None)  # The group's own dimension of that name is another.
                lengths = axes | lengths
        return {name: Dimension(lengths.get(name, n), grows) for name, (n, grows) in noted.items()}

    def attrs(self, path: str) -> Mapping[str, Any]:
        notes = self._node_notes(path)
        attrs = {name: value for name, value in self._tree.attrs(path).items() if name != NOTES}
        if nczarr := self._nczarr(path):
            attrs = nczarr.typed_attrs(attrs)
        mask = self._mask(path, attrs, notes) if self.kind(path) == "array" else None
        if (listed := notes.missing_value) and attrs.get(MISSING_VALUE) == without_nan(listed):
            attrs[MISSING_VALUE] = listed
        elif MISSING_VALUE not in notes.attributes and attrs.get(MISSING_VALUE) == notes.text_fill:
            attrs.pop(MISSING_VALUE, None)
        for name in notes.attributes.keys() & attrs.keys():
            attrs[name] = _restored(attrs[name], name, notes)
        return _ordered(attrs if mask is None else attrs | {FILL_VALUE: mask}, notes.attributes)

    def spec(self, path: str) -> ArraySpec:
        spec, notes, group = self._tree.spec(path), self._node_notes(path), split(path)[0]
        if notes.enum and spec.dtype.kind in "iu":
            spec = replace(spec, dtype=enum_dtype(spec.dtype, notes.enum, notes.enum_name))
        if spec.fill_value is None and not spec.dtype.hasobject:
            fill = default_fill(spec.dtype) if self._notes(group).netcdf else None
            spec = replace(
                spec, fill_value=(np.zeros((), spec.dtype) if fill is None else fill)[()]
            )
        axes = zip(spec.dims, spec.shape, strict=True)
        return replace(spec, maxshape=tuple(None if self._grows(group, d) else n for d, n in axes))

    def describe(self, path: str) -> Description:
        return self._tree.describe(path)

    def backing(self, path: str, *, library: bool = False) -> Backing:
        return self._tree.backing(path, library=library)

    def inputs(self) -> Iterator[str]:
        return self._tree.inputs()

    def stale(self) -> bool:
        return self._tree.stale()

    def close(self, *, commit: bool = False) -> None:
        self._tree.close()

    def _nczarr(self, path: str) -> Nczarr | None:
        return self._tree.nczarr(path) if isinstance(self._tree, ZarrTree) else None

    def _read_notes(self, group: str) -> GroupNotes:
        if self.kind(group) != "group":
            return GroupNotes()
        if nczarr := self._nczarr(group):
            members = {name: NodeNotes() for name in nczarr.members}
            return GroupNotes(True, dict(nczarr.dimensions), members)
        return read_notes(self._tree.attrs(group), f"{group!r} in {self.location!r}")

    def _node_notes(self, path: str) -> NodeNotes:
        group, name = (path, "") if self.kind(path) == "group" else split(path)
        notes: GroupNotes = self._notes(group)
        return notes.nodes.get(name, NodeNotes())

    def _mask(self, path: str, attrs: Mapping[str, Any], notes: NodeNotes) -> Any:
        spec = self._tree.spec(path)
        if attrs.get(FILL_VALUE) is not None:
            return mask_from_json(attrs[FILL_VALUE], spec.dtype)
        if notes.text_fill is not None:
            text = notes.text_fill
            return as_cell(text.encode("latin-1") if spec.dtype.kind == "S" else text, spec.dtype)
        if self.format == "zarr2" and not self._nczarr(path) and v2_fill_is_mask(spec, attrs):
            return as_cell(spec.fill_value, spec.dtype)
        return None

    def _grows(self, group: str, dim: str | None) -> bool:
        dimensions = self._notes(group).dimensions
        if dim in dimensions:
            return bool(dimensions[dim][1])
        return group != "/" and self._grows(split(group)[0], dim)


def _restored(value: Any, name: str, notes: NodeNotes) -> Any:
    """An attribute with the type, the shape and the bytes that JSON forgot."""
    dtype: Any = notes.attributes[name]
    if is_utf8 := isinstance(dtype, str) and dtype[:1] == "U" and dtype[1:].isdecimal():
        dtype = np.dtype(f"S{dtype[1:]}", metadata={"h5py_encoding": "utf-8"})
    if dtype and notes.shapes and name in notes.shapes:
        with suppress(*MALFORMED):
            empty = _empty(notes.shapes[name], TEXT if dtype == "O" else np.dtype(dtype))
            return empty if to_json(empty) == value else value
    if notes.bytes and name in notes.bytes:
        raw = with_bytes(value, notes.bytes[name])
        value = raw if dtype or not isinstance(raw, bytes) else decode_text(raw)
    value = with_type(value, dtype) if dtype else value
    return FixedUtf8(value) if is_utf8 and isinstance(value, bytes) else value


def _empty(shape: list[int] | None, dtype: DType) -> Any:
    if shape is not None:
        return np.empty(shape if 0 in shape else 0, dtype)
    import h5py

    return h5py.Empty(dtype)


def _ordered(items: dict[str, Any], order: Mapping[str, object]) -> dict[str, Any]:
    return {name: items[name] for name in order if name in items} | items
