from collections.abc import Sequence

from chunkwright.model.types import Buffer, Values

def deflate_all(
    functions: bytes,
    segments: bytes,
    planes: int,
    gzip: bool,
    chunks: Sequence[Buffer],
    out: memoryview,
    places: Values,
    /,
) -> bool: ...
