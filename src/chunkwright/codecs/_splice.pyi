from collections.abc import Sequence

from chunkwright.model.types import Buffer

def deflate_all(
    functions: bytes, segments: bytes, planes: int, gzip: bool, chunks: Sequence[Buffer], /
) -> list[bytes] | None: ...
