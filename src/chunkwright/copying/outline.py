"""The arrays of a rechunk, each as it is and as it will be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from chunkwright.advice.layouts import choose_layouts
from chunkwright.advice.pytables import recompressible
from chunkwright.advice.survey import select_paths, survey_schema
from chunkwright.formats.netcdf.data_model import FilterCheck
from chunkwright.formats.suffixes import has_netcdf_suffix
from chunkwright.model.compression import Compression
from chunkwright.model.schema import Schema
from chunkwright.model.spec import ArraySpec, Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.planning.default import default_chunks

Wanted = Compression | Literal["keep"] | None
_HDF5_FAMILY = ("hdf5", "netcdf4")


@dataclass(frozen=True, slots=True)
class Outline:
    format: Format
    relayouts: dict[str, Relayout]
    specs: dict[str, tuple[ArraySpec, ArraySpec]]
    cloned: bool = False
    """The copy keeps HDF5's own structure, and needs no translation."""


def outline_tree(
    tree: Tree,
    format: Format,
    *,
    joined: bool,
    compression: Wanted,
    arrays: Sequence[str] | None,
    follow_links: bool,
    **shape_options: Any,
) -> Outline:
    cloned = not joined and _keeps_structure(tree, format)
    is_netcdf = "netcdf4" in (format, tree.format)
    format = tree.format if cloned else format
    relayouts = choose_layouts(
        tree,
        target_format=format,
        arrays=arrays,
        follow_links=follow_links,
        compression=compression,
        **shape_options,
    )
    entries = list(tree.walk(follow_links=follow_links))
    old = {entry.path: tree.spec(entry.path) for entry in entries if entry.kind == "array"}
    if compression != "keep":
        paths = select_paths(entries, arrays)[0]
        for path in recompressible(tree, paths, compression) if format == "hdf5" else paths:
            relayouts[path] = _recompressed(old[path], relayouts.get(path), compression, format)
    specs, view = {}, tree if cloned else _converted_view(tree, format)
    for path, spec in old.items():
        relayout = relayouts.get(path)
        if cloned:
            specs[path] = spec, _relaid(spec, relayout) if relayout else spec
        else:
            relayout = relayout or _unchanged(spec, format)
            specs[path] = spec, _converted(view, path, spec, format, relayout)
    if cloned and is_netcdf:  # A conversion is checked as it creates its arrays.
        check = FilterCheck(f"the copy of {tree.location!r}")
        for path, (_, new) in specs.items():
            check(path, new.compression)
    return Outline(format, relayouts, specs, cloned)


def outline_schema(
    schema: Schema, format: Format, *, compression: Wanted, **shape_options: Any
) -> Outline:
    """A schema says nothing of codecs, so the source is taken to be compressed."""
    relayouts = choose_layouts(
        schema, target_format=format, compression=compression, **shape_options
    )
    specs = {}
    for each in survey_schema(schema):
        codec = Compression("zstd" if format.startswith("zarr") else "gzip")
        old = ArraySpec.of(each.spec.shape, each.spec.dtype, each.spec.chunks, compression=codec)
        relayout = replace(relayouts.get(each.path, Relayout(old.chunks)), compression=compression)
        specs[each.path] = old, _relaid(old, relayout)
    return Outline(format, relayouts, specs)


def _keeps_structure(tree: Tree, format: Format) -> bool:
    """Plain HDF5 can hold much that netCDF cannot open, so a .nc copy of it is a conversion.

    A source that is itself named as netCDF is taken at its word: old ones bear no other mark.
    """
    if (tree.format, format) == ("hdf5", "netcdf4"):
        return has_netcdf_suffix(tree.location)
    return tree.format in _HDF5_FAMILY and format in _HDF5_FAMILY


def _unchanged(spec: ArraySpec, format: Format) -> Relayout:
    return Relayout(spec.chunks, shards=spec.shards if format == "zarr3" else None)


def _recompressed(
    spec: ArraySpec, relayout: Relayout | None, compression: Wanted, format: Format
) -> Relayout:
    relayout = relayout or _unchanged(spec, format)
    if relayout.chunks is None and compression is not None and spec.shape and all(spec.shape):
        chunks = default_chunks(spec.shape, max(spec.dtype.itemsize, 1), format=format)
        relayout = replace(relayout, chunks=chunks)
    return replace(relayout, compression=compression)


def _relaid(spec: ArraySpec, relayout: Relayout) -> ArraySpec:
    compression = spec.compression if relayout.compression == "keep" else relayout.compression
    compression = compression if relayout.chunks else None
    return replace(spec, chunks=relayout.chunks, shards=relayout.shards, compression=compression)


def _converted_view(tree: Tree, format: Format) -> Tree:
    """One view serves all arrays, since each new one would read a group's notes again."""
    from chunkwright.formats.convert.cf_tree import cf_view
    from chunkwright.formats.convert.specs import is_verbatim

    return tree if is_verbatim(tree, format) else cf_view(tree)


def _converted(
    tree: Tree, path: str, spec: ArraySpec, format: Format, relayout: Relayout
) -> ArraySpec:
    from chunkwright.formats.convert import target_spec

    if tree.format == format and tree.describe(path).route == "unreadable":
        return spec
    return target_spec(tree, path, format, relayout)
