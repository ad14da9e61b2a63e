"""Weigh a file's metadata before it is read, and keep its library from hoarding it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from chunkwright.model.tree import Tree
from chunkwright.storage.keys import under

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file.base import Hdf5File


class Census(NamedTuple):
    """The size of some metadata that is read in one go."""

    objects: int
    json_nbytes: int = 0
    attribute_nbytes: int = 0
    """The most that one HDF5 object's attributes take."""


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
            objects, attribute_nbytes = census(file.h5.id)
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
