"""Ways to edit a tree that only one format has: HDF5's links and scales, and Zarr's keys."""

from typing import TYPE_CHECKING

from chunkwright.errors import UnsupportedError
from chunkwright.model.tree import Tree

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.editing import Hdf5Editor


def editor_of(tree: Tree) -> "Hdf5Editor | None":
    """None unless the tree is one plain HDF5 file."""
    if tree.format != "hdf5":
        return None
    from chunkwright.formats.hdf5.editing import Hdf5Editor
    from chunkwright.formats.hdf5.tree import Hdf5Tree

    return Hdf5Editor(tree) if isinstance(tree, Hdf5Tree) else None


def require_editor(tree: Tree, feature: str, remedy: str) -> "Hdf5Editor":
    if (editor := editor_of(tree)) is None:
        raise UnsupportedError(
            f"{feature} need one plain HDF5 file, which {tree.location!r} is not. {remedy}"
        )
    return editor


def copy_keys(origin: Tree, source: str, tree: Tree, path: str) -> bool:
    """Copy a Zarr array with its metadata and chunks as they are. False if it is not Zarr's."""
    if not tree.format.startswith("zarr"):
        return False
    from chunkwright.formats.zarr.tree import ZarrTree

    if not isinstance(origin, ZarrTree) or not isinstance(tree, ZarrTree):
        return False
    tree.carry(path, origin, source)
    return True
