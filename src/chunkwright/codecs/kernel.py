"""Bytes between chunks and arrays, fused with the byte shuffle. Any thread may call these."""

from collections.abc import Sequence

import numpy as np

from chunkwright.model.types import Buffer, Coords, Shape, Values

try:
    from chunkwright.codecs import _kernel as _chosen

    IMPLEMENTATION = "C"
except ImportError:
    from chunkwright.codecs import kernel_numpy as _chosen  # type: ignore[no-redef]

    IMPLEMENTATION = "NumPy"

shuffle = _chosen.shuffle
unshuffle = _chosen.unshuffle


def scatter(
    chunks: Sequence[Buffer], chunk_shape: Shape, origins: Coords, out: Values, shuffled: bool
) -> None:
    """Copy the part of each row-major chunk that overlaps `out`, which may have any strides.

    `origins[i]` is the corner of chunk i in the coordinates of `out`, and may lie outside it.
    Chunks must not overlap each other.
    """
    _chosen.scatter(chunks, tuple(chunk_shape), _checked(origins, out), out, shuffled)


def gather(
    source: Values,
    chunk_shape: Shape,
    origins: Coords,
    staging: memoryview,
    shuffled: bool,
    fill: bytes,
) -> None:
    """Cut consecutive chunks of `staging` from `source`. Cells outside it get the item `fill`."""
    _chosen.gather(source, tuple(chunk_shape), _checked(origins, source), staging, shuffled, fill)


def _checked(origins: Coords, array: Values) -> Coords:
    if array.dtype.hasobject:
        raise TypeError(f"values of type {array.dtype} hold pointers, and cannot move as bytes")
    return np.ascontiguousarray(origins, np.int64)
