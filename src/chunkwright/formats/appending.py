"""Choose the quickest way to append to a tree's arrays."""

from chunkwright.model.appending import AppendOperations
from chunkwright.model.tree import Tree

__all__ = ["AppendOperations", "append_operations"]


def append_operations(tree: Tree) -> AppendOperations:
    if tree.format == "hdf5":
        from chunkwright.formats.hdf5.appending import Hdf5AppendOperations

        return Hdf5AppendOperations(tree)
    return AppendOperations(tree)
