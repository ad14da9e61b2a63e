"""Many trees, seen as one that is joined along a dimension."""

from chunkwright.views.concat.tree import ConcatView, open_joined

__all__ = ["ConcatView", "open_joined"]
