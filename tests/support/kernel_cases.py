"""Random calls of the kernel, checked against plain NumPy. As a script it checks one build."""

import importlib.util
import math
import random
import sys

import numpy as np

from chunkwright.model.pieces import Pieces

DTYPES = ["u1", "i2", "f4", ">f4", "M8[s]", "c16", "V3", "S5", "u1,f8,>i2", "V40", "V600"]


def check_random_call(kernel, seed):
    pick = random.Random(seed)
    dtype = np.dtype(pick.choice(DTYPES))
    shape, chunk_shape = _shapes(pick, dtype)
    origins, shuffled = _origins(pick, shape, chunk_shape), pick.random() < 0.6
    fill = pick.randbytes(dtype.itemsize)

    source = _strided(pick, shape, dtype)
    if pick.random() < 0.2:
        source = np.broadcast_to(
            source[(*(slice(pick.choice([1, None])) for _ in shape), ...)], shape
        )
    chunks = [_cut(source, chunk_shape, origin, shuffled, fill) for origin in origins]
    staging = _noise(pick, sum(map(len, chunks)))
    kernel.gather(source, chunk_shape, origins, staging.data, shuffled, fill)
    assert staging.tobytes() == b"".join(chunks), f"gather, seed {seed}"

    out = _strided(pick, shape, dtype)
    expected = _raw(out).flatten()
    for origin in origins:
        _, cells = _cells(shape, chunk_shape, origin)
        expected[cells] = _raw(source).ravel()[cells]
    # Arrays, unlike bytes, end exactly where a sanitizer thinks that they do.
    chunks = [np.frombuffer(chunk, np.uint8).copy().data for chunk in chunks]
    if chunks and pick.random() < 0.5:
        joined = np.frombuffer(b"".join(chunks[::-1]), np.uint8).copy().data
        chunks = Pieces.end_to_end(joined, len(chunks), len(chunks[0]))[::-1]
    kernel.scatter(chunks, chunk_shape, origins, out, shuffled)
    assert _raw(out).tobytes() == expected.tobytes(), f"scatter, seed {seed}"

    data, size = _noise(pick, pick.randrange(700)), dtype.itemsize
    body = len(data) - len(data) % size
    planes, back = np.empty_like(data), np.empty_like(data)
    kernel.shuffle(data.data, planes.data, size)
    kernel.unshuffle(planes.data, back.data, size)
    assert planes.tobytes() == data[:body].reshape(-1, size).T.tobytes() + data[body:].tobytes()
    assert back.tobytes() == data.tobytes()


def _noise(pick, nbytes):
    return np.frombuffer(pick.randbytes(nbytes), np.uint8).copy()


def _raw(array):
    return array.view(f"V{array.itemsize}")


def _shapes(pick, dtype):
    while True:
        rank = pick.choice([0, 1, 2, 2, 3, 3, 4, 32])
        lengths = [1] * 12 + [2] if rank == 32 else [1, 2, 3, 10, 16, 17, 40, 70, 150, 600]
        shape = [pick.choice(lengths) if pick.random() > 0.01 else 0 for _ in range(rank)]
        chunk_shape = [pick.choice([n or 1, pick.choice(lengths)]) for n in shape]
        if max(math.prod(shape), math.prod(chunk_shape)) * max(dtype.itemsize, 8) < 80_000:
            return tuple(shape), tuple(chunk_shape)


def _origins(pick, shape, chunk_shape):
    """Chunks of a shifted grid: neighbours in order, then some from anywhere at all."""
    shift = [pick.choice([0, pick.randrange(chunk)]) for chunk in chunk_shape]
    grid = [-(-(n + s) // c) or 1 for n, s, c in zip(shape, shift, chunk_shape, strict=True)]
    count = min(math.prod(grid), pick.choice([0, 3, 9, 150]), 30_000 // math.prod(chunk_shape))
    first = pick.randrange(math.prod(grid) - count + 1)
    coords = np.array([np.unravel_index(first + i, grid) for i in range(count)], np.int64)
    origins = coords.reshape(count, len(shape)) * np.array(chunk_shape, np.int64) - np.int64(shift)
    if shape and count and pick.random() < 0.3:
        axis = pick.randrange(len(shape))
        far = [-(2**63), 2**63 - 1, shape[axis], -chunk_shape[axis]]
        origins[pick.randrange(count), axis] = pick.choice(far)
    return origins


def _strided(pick, shape, dtype):
    plain = pick.random() < 0.5
    order = list(range(len(shape))) if plain else pick.sample(range(len(shape)), len(shape))
    steps = [1 if plain or shape[axis] < 2 else pick.choice([1, 1, -1, 2]) for axis in order]
    whole = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = pick.choice([0, 1])
    memory = _noise(pick, offset + math.prod(whole) * dtype.itemsize)
    array = memory[offset:].view(dtype).reshape(whole)
    return array[(*(slice(None, None, s) for s in steps), ...)].transpose(np.argsort(order))


def _cells(shape, chunk_shape, origin):
    """Which cells of the chunk lie in the array, and their flat positions there."""
    inside, flat = np.ones(1, bool), np.zeros(1, np.int64)
    for length, chunk, corner in zip(shape, chunk_shape, origin.tolist(), strict=True):
        along = np.arange(chunk) + max(-(10**6), min(corner, 10**6))
        inside = np.logical_and.outer(inside, (along >= 0) & (along < length)).ravel()
        flat = np.add.outer(flat * length, along).ravel()
    return inside, flat[inside]


def _cut(source, chunk_shape, origin, shuffled, fill):
    inside, cells = _cells(source.shape, chunk_shape, origin)
    chunk = np.frombuffer(fill * len(inside), f"V{source.itemsize}").copy()
    chunk[inside] = _raw(source).ravel()[cells]
    items = chunk.view(np.uint8).reshape(-1, source.itemsize)
    return (items.T if shuffled else items).tobytes()


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_kernel", sys.argv[1])
    built = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(built)
    for each in range(int(sys.argv[2])):
        check_random_call(built, each)
