"""Weigh a file's metadata, tell how it lies, and keep its library from hoarding it."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

from chunkwright.model.tree import Tree
from chunkwright.model.units import MiB
from chunkwright.storage.keys import under

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file.base import Hdf5File
    from chunkwright.formats.hdf5.tree import Hdf5Based

_SPARE_BLOCKS = 2


class Census(NamedTuple):
    """The size of some metadata that is read in one go."""

    objects: int
    json_nbytes: int = 0
    attribute_nbytes: int = 0
    """The most that one HDF5 object's attributes take."""


class Scatter(NamedTuple):
    """Metadata that lies so far apart that a remote reader needs many requests for it."""

    blocks: int
    """How many of the file's blocks of 1 MiB hold some."""
    mendable: bool
    """Whether a copy gathers it. That of a paged file is paged too."""


def scatter(tree: Tree, stored_nbytes: Mapping[str, int]) -> Scatter | None:
    """Tell whether an HDF5 file's metadata lies in far more blocks than it needs.

    `stored_nbytes` has all its groups and arrays, with the bytes that their values take.
    """
    if (file := _hdf5_file(tree)) is None:
        return None
    from chunkwright.formats.hdf5.file.reserving import can_reserve
    from chunkwright.formats.hdf5.placement import HEADER_SIZED_NBYTES
    from chunkwright.formats.hdf5.spread import metadata_offsets

    with file.guard():
        nbytes, mendable = file.h5.id.get_filesize(), can_reserve(file)
    values_nbytes = sum(each for each in stored_nbytes.values() if each > HEADER_SIZED_NBYTES)
    most = _SPARE_BLOCKS + 2 * math.ceil(max(nbytes - values_nbytes, 1) / MiB)
    if nbytes <= most * MiB:
        return None
    offsets = metadata_offsets(cast("Hdf5Based", tree), stored_nbytes)
    blocks = len({offset // MiB for offset in offsets})
    return Scatter(blocks, mendable) if blocks > most else None


def limit_metadata_cache(tree: Tree) -> None:
    """Prepare a tree for being gone through once, which no cache speeds up."""
    if file := _hdf5_file(tree):
        from chunkwright.formats.hdf5.scanning import hold_little_metadata

        with file.guard():
            hold_little_metadata(file.h5.id)


def censuses(tree: Tree) -> Iterator[Census]:
    """Yield the size of each part of the metadata before that part is read. A view has none."""
    if file := _hdf5_file(tree):
        from chunkwright.formats.hdf5.scanning import census

        with file.guard():
            remote = file.bytes is not None and file.bytes.remote
            objects, attribute_nbytes = census(file.h5.id, remote=remote)
        yield Census(objects, attribute_nbytes=attribute_nbytes)
    elif tree.format.startswith("zarr"):
        yield from _zarr_groups(tree)


def _hdf5_file(tree: Tree) -> "Hdf5File | None":
    if tree.format not in ("hdf5", "netcdf4"):
        return None
    from chunkwright.formats.hdf5.tree import Hdf5Based

    return tree.file if isinstance(tree, Hdf5Based) else None


def _zarr_groups(tree: Tree) -> Iterator[Census]:
    from chunkwright.formats.zarr.tree import ZarrTree

    if not isinstance(tree, ZarrTree):
        return
    store, groups = tree.notes[0], ["/"]
    document = "zarr.json" if tree.format == "zarr3" else ".zattrs"
    for group in groups:
        folders = [under(group[1:], name) for name in store.folders(group[1:])]
        found = store.sources([under(folder, document) for folder in folders])
        yield Census(len(folders), sum(each.nbytes for each in found if each))
        paths = (f"/{under(group[1:], name)}" for name in tree.children(group))
        groups += [path for path in paths if tree.kind(path) == "group"]
