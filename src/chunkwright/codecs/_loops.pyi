from collections.abc import Sequence

from chunkwright.model.types import Buffer

def inflate_all(
    function: int, state: int, payloads: Sequence[Buffer], staging: memoryview, /
) -> int: ...
def unzstd_all(
    function: int, state: int, payloads: Sequence[Buffer], staging: memoryview, /
) -> int: ...
def lz4_blocks(
    function: int,
    data: memoryview,
    block_nbytes: int,
    acceleration: int,
    out: memoryview,
    transposer: tuple[int, int],
    /,
) -> int: ...
