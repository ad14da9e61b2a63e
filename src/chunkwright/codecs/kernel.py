"""Bytes between chunks and arrays, fused with the byte shuffle. Any thread may call these."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from chunkwright.codecs import twin
from chunkwright.geometry.types import Buffer, Coords, Shape, Values

if TYPE_CHECKING:
    _chosen = twin
else:
    try:
        from chunkwright.codecs import _kernel as _chosen
    except ImportError:
        _chosen = twin

IMPLEMENTATION = "NumPy" if _chosen is twin else "C"

shuffle = _chosen.shuffle
unshuffle = _chosen.unshuffle


def scatter(
    chunks: Sequence[Buffer], chunk_shape: Shape, origins: Coords, out: Values, shuffled: bool
) -> None:
    """Copy the part of each row-major chunk that overlaps `out`, which may have any strides.

    `origins[i]` is the corner of chunk i in the coordinates of `out`, and may lie outside it.
    Chunks must not overlap each other.
    """
    _chosen.scatter(chunks, chunk_shape, _checked(origins, out), out, shuffled)


def gather(
    source: Values,
    chunk_shape: Shape,
    origins: Coords,
    staging: memoryview,
    shuffled: bool,
    fill: bytes,
) -> None:
    """Cut consecutive chunks of `staging` from `source`. Cells outside it get the item `fill`."""
    _chosen.gather(source, chunk_shape, _checked(origins, source), staging, shuffled, fill)


def _checked(origins: Coords, array: Values) -> Coords:
    if array.dtype.hasobject:
        raise TypeError(f"values of type {array.dtype} hold pointers, and cannot move as bytes")
    return np.ascontiguousarray(origins, np.int64)
