"""Many files, seen as one tree that is joined along a dimension."""

from chunkwright.views.concat.tree import JoinedTree, open_joined

__all__ = ["JoinedTree", "open_joined"]
