from collections.abc import Sequence

from chunkwright.model.types import Buffer, Coords, Shape, Values

def scatter(
    chunks: Sequence[Buffer], chunk_shape: Shape, origins: Coords, out: Values, shuffled: bool, /
) -> None: ...
def gather(
    source: Values,
    chunk_shape: Shape,
    origins: Coords,
    staging: memoryview,
    shuffled: bool,
    fill: bytes,
    /,
) -> None: ...
def shuffle(data: Buffer, out: memoryview, itemsize: int, /) -> None: ...
def unshuffle(data: Buffer, out: memoryview, itemsize: int, /) -> None: ...
