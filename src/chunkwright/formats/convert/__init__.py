"""Copy a tree from any format to any other, keeping what its attributes mean."""

from chunkwright.formats.convert.dimensions import is_renamed
from chunkwright.formats.convert.extras import needs_its_format
from chunkwright.formats.convert.specs import target_dtype, target_path, target_spec
from chunkwright.formats.convert.writer import convert

__all__ = [
    "convert",
    "is_renamed",
    "needs_its_format",
    "target_dtype",
    "target_path",
    "target_spec",
]
