"""The kernel in NumPy, for installs that had no C compiler. `kernel` documents the calls."""

import math
from collections.abc import Sequence

import numpy as np

from chunkwright.model.types import Buffer, Coords, Shape, Values

# Up to this item size, a copy for each byte plane beats one transposing copy.
_FEW_PLANES = 16


def scatter(
    chunks: Sequence[Buffer], chunk_shape: Shape, origins: Coords, out: Values, shuffled: bool
) -> None:
    cells = _as_bytes(out)
    for chunk, origin in zip(chunks, origins.tolist(), strict=True):
        items = _items(chunk, chunk_shape, out.itemsize, shuffled)
        in_chunk, in_array = _overlap(origin, chunk_shape, out.shape)
        _copy(cells[in_array], items[in_chunk], shuffled)


def gather(
    source: Values,
    chunk_shape: Shape,
    origins: Coords,
    staging: memoryview,
    shuffled: bool,
    fill: bytes,
) -> None:
    cells, nbytes = _as_bytes(source), math.prod(chunk_shape) * source.itemsize
    if len(fill) != source.itemsize:
        raise ValueError("fill must be one item")
    for index, origin in enumerate(origins.tolist()):
        chunk = staging[index * nbytes : (index + 1) * nbytes]
        items = _items(chunk, chunk_shape, source.itemsize, shuffled)
        in_chunk, in_array = _overlap(origin, chunk_shape, source.shape)
        if items[in_chunk].size < items.size:
            items[...] = np.frombuffer(fill, np.uint8)
        _copy(items[in_chunk], cells[in_array], shuffled)


def shuffle(data: Buffer, out: memoryview, itemsize: int) -> None:
    _reorder(data, out, itemsize, to_planes=True)


def unshuffle(data: Buffer, out: memoryview, itemsize: int) -> None:
    _reorder(data, out, itemsize, to_planes=False)


def _reorder(data: Buffer, out: memoryview, itemsize: int, *, to_planes: bool) -> None:
    if len(data) != len(out) or itemsize < 1:
        raise ValueError("the buffers must be of one size, and an item at least a byte")
    view, count = memoryview(data), len(data) // itemsize
    body = count * itemsize
    target = _items(out[:body], (count,), itemsize, to_planes)
    _copy(target, _items(view[:body], (count,), itemsize, not to_planes), True)
    out[body:] = view[body:]


def _as_bytes(array: Values) -> Values:
    """A view with one more axis, along the bytes of an item."""
    return array[..., np.newaxis].view(np.uint8)


def _items(chunk: Buffer, shape: Shape, itemsize: int, shuffled: bool) -> Values:
    flat = np.frombuffer(chunk, np.uint8)
    if shuffled:
        return flat.reshape(itemsize, *shape).transpose(*range(1, len(shape) + 1), 0)
    return flat.reshape(*shape, itemsize)


def _overlap(
    origin: list[int], chunk_shape: Shape, shape: Shape
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    in_chunk, in_array = [], []
    for corner, chunk, length in zip(origin, chunk_shape, shape, strict=True):
        start = max(corner, 0)
        stop = max(min(corner + chunk, length), start)
        in_chunk.append(slice(start - corner, stop - corner))
        in_array.append(slice(start, stop))
    return tuple(in_chunk), tuple(in_array)


def _copy(target: Values, source: Values, shuffled: bool) -> None:
    itemsize = target.shape[-1]
    if not shuffled:
        target.view(f"V{itemsize}")[...] = source.view(f"V{itemsize}")
    elif itemsize <= _FEW_PLANES:
        for plane in range(itemsize):
            target[..., plane] = source[..., plane]
    else:
        target[...] = source
