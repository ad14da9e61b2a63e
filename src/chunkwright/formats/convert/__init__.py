"""Copy a tree from any format to any other, keeping what its attributes mean."""

from chunkwright.formats.convert.dimensions import is_renamed
from chunkwright.formats.convert.specs import target_dtype, target_path

__all__ = ["is_renamed", "target_dtype", "target_path"]
