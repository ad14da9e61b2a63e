"""What a Zarr store holds beside its arrays and attributes, and what binds it to its format."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from chunkwright.errors import UnsupportedError
from chunkwright.formats.zarr.tree import ZarrTree
from chunkwright.model.messages import Losses
from chunkwright.model.spec import Format
from chunkwright.model.tree import Tree
from chunkwright.model.units import MiB

_CARRIED_NBYTES = 16 * MiB
"""They are held in memory until the metadata is written."""

_LEFT = "left out these files and folders, which are no part of Zarr; copy them yourself"
_EXTENSIONS = "left out these extensions of Zarr, which may not hold for the copy"
_NCZARR = (
    "netCDF-C wrote this store and reads only Zarr format 2, so it will not open the copy. "
    "To keep the format, use zarr_format=2 (--zarr-format 2)"
)
_OME_KEYS = {
    "multiscales": list,
    "plate": dict,
    "well": dict,
    "image-label": dict,
    "bioformats2raw.layout": int,
}
"""Up to version 0.4. A group of labels is known by the images in it."""
_OME = (
    "these groups follow a version of OME-Zarr that is defined for Zarr format {0} alone, so OME "
    "readers may refuse the copy. To keep the format, use zarr_format={0} (--zarr-format {0})"
)


def other_files(
    source: ZarrTree, groups: Iterable[str], target: str, format: Format, losses: Losses
) -> dict[str, bytes]:
    """The files to put in `target`, by path. Those that it cannot take are named."""
    carried: dict[str, bytes] = {}
    room = _CARRIED_NBYTES if format.startswith("zarr") else 0
    for node in (*groups, *source.array_paths()):
        for path, files in source.other_files(node, room):
            if files is not None:
                carried |= files
                room -= sum(map(len, files.values()))
            elif os.path.realpath(source.location) == os.path.realpath(target):
                raise UnsupportedError(
                    f"cannot replace {source.location!r} with its copy, which would lack {path!r}: "
                    "that is no part of Zarr. Move it out first, or write to another name."
                )
            else:
                losses.add(_LEFT, path)
    return carried


def note_conventions(
    source: ZarrTree, groups: Iterable[str], format: Format, losses: Losses
) -> None:
    if format.startswith("zarr") and source.format != format:
        for group in groups:
            if cause := _bond(source, group):
                losses.add(cause, group)


def needs_its_format(source: Tree) -> bool:
    """Whether some part of a store follows a convention that exists only in its Zarr format."""
    return isinstance(source, ZarrTree) and any(
        _bond(source, entry.path) for entry in source.walk() if entry.kind == "group"
    )


def note_extensions(source: ZarrTree, paths: Iterable[str], losses: Losses) -> None:
    for path in paths:
        for name in source.extensions(path):
            losses.add(_EXTENSIONS, f"{path}@{name}")


def _bond(source: ZarrTree, group: str) -> str | None:
    """What a copy of the group in the other format would lose, if anything."""
    if _ome_format(source.attrs(group)) == source.format:
        return _OME.format(source.format[-1])
    nczarr = source.nczarr(group)
    return _NCZARR if nczarr and nczarr.is_root else None


def _ome_format(attrs: Mapping[str, Any]) -> str | None:
    """From version 0.5 on, which needs format 3, all of OME's attributes lie under one name."""
    if "ome" in attrs:
        return "zarr3"
    marked = (isinstance(attrs.get(key), kind) for key, kind in _OME_KEYS.items())
    return "zarr2" if any(marked) else None
