"""Choose the format of a copy, and the writer that makes it: a clone or a conversion."""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, cast

from chunkwright.formats.suffixes import has_netcdf_suffix
from chunkwright.model.amending import amendment_of, original_of
from chunkwright.model.copying import CopyWriter
from chunkwright.model.messages import warn
from chunkwright.model.spec import Format, Relayout
from chunkwright.model.tree import Tree

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.tree import Hdf5Based

_HDF5_FAMILY = ("hdf5", "netcdf4")


def copy_format(source: Tree, named: Format, *, chosen: bool) -> Format:
    """The format of a copy whose name says `named`. `chosen`: the user gave the Zarr format."""
    if is_cloned(source, named):
        return source.format
    if (source.format, named) != ("zarr2", "zarr3") or chosen:
        return named
    from chunkwright.formats.convert.extras import needs_its_format

    if needs_its_format(original_of(source)):
        return "zarr2"
    for path in source.array_paths():
        if source.describe(path).route == "unreadable":
            warn(f"{path!r} can only be carried over as it is, so the copy stays in Zarr format 2.")
            return "zarr2"
    return named


def is_cloned(source: Tree, format: Format) -> bool:
    """Whether a copy keeps the source file's own HDF5 objects, so that nothing is translated.

    Plain HDF5 can hold much that netCDF cannot open, so a .nc copy of it is a conversion. A source
    that is itself named as netCDF is taken at its word: old ones bear no other mark.
    """
    if source.format not in _HDF5_FAMILY or format not in _HDF5_FAMILY:
        return False
    from chunkwright.formats.hdf5.tree import Hdf5Based

    plain_to_netcdf = (source.format, format) == ("hdf5", "netcdf4")
    return isinstance(original_of(source), Hdf5Based) and (
        not plain_to_netcdf or has_netcdf_suffix(source.location)
    )


def writer_for(
    source: Tree,
    target: str,
    format: Format,
    relayouts: Mapping[str, Relayout],
    *,
    follow_links: bool,
    consolidated: bool = False,
) -> CopyWriter:
    """The writer of a copy. An array that `relayouts` does not name keeps its layout.

    With `consolidated`, a clone gives up what would put a chunk ahead of an index, such as paging,
    and keeps to the format of HDF5 1.8. A conversion always does.
    """
    if not is_cloned(source, format):
        from chunkwright.formats.convert.writer import Conversion

        return Conversion(source, target, format, relayouts, follow_links=follow_links)
    from chunkwright.formats.hdf5.clone.writer import Clone
    from chunkwright.formats.netcdf.data_model import FilterCheck

    original = cast("Hdf5Based", original_of(source))
    options = {"follow_links": follow_links, "consolidated": consolidated}
    writer = Clone(original, target, relayouts, amendment_of(source), **options)
    if format == "netcdf4" or has_netcdf_suffix(target):
        check = FilterCheck(f"the copy of {source.location!r}")
        for path, (_, new) in writer.specs.items():
            check(path, new.compression)
    return writer


def is_zarr_store(location: str) -> bool:
    """Whether a folder is the root of a Zarr group or array."""
    from chunkwright.formats.zarr.opening import is_zarr

    return is_zarr(location)


def marks_zarr_store(files: Container[str]) -> bool:
    """Whether a folder that holds files of these names is a Zarr group or array."""
    from chunkwright.formats.zarr.names import NODE_NAMES

    return any(name in files for name in NODE_NAMES)
