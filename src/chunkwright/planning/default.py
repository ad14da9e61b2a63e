"""Chunks for an array whose reads are not known."""

import math
from collections.abc import Collection, Sequence

from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.spec import Format
from chunkwright.model.types import Shape
from chunkwright.model.units import KiB, MiB

_INDEXED_NBYTES = 512 * KiB
"""Two such chunks fit the 1 MiB cache that libhdf5 gave each array before version 2."""

_FILE_NBYTES = 2 * MiB
"""Each chunk is a file or an object, which costs more to reach than an offset in a file."""

_APPEND_SHARE = 8
"""An append rewrites the last chunk, so small records are gathered into smaller chunks."""


def default_chunks(
    shape: Sequence[int], itemsize: int, *, unlimited: Collection[int] = (), format: Format = "hdf5"
) -> Shape:
    """Chunks that favour no axis: as near to cubes as the array allows, and cut evenly.

    A cube is the shape of which a line or a box in any direction touches the fewest.
    `unlimited` axes are taken to grow by appends: a chunk holds whole records where they fit.
    """
    nbytes = _FILE_NBYTES if CAPABILITIES[format].chunk_files else _INDEXED_NBYTES
    cells = max(nbytes // max(itemsize, 1), 1)
    fixed = {axis: max(int(n), 1) for axis, n in enumerate(shape) if axis not in unlimited}
    chunks = dict(zip(fixed, cube_chunks(list(fixed.values()), itemsize, nbytes), strict=True))
    records = max(cells // _APPEND_SHARE // math.prod(chunks.values()), 1)
    chunks |= _cube({axis: records for axis in range(len(shape)) if axis not in fixed}, records)
    return tuple(chunks[axis] for axis in range(len(shape)))


def cube_chunks(shape: Sequence[int], itemsize: int, nbytes: int) -> Shape:
    """The nearest thing to a cube of at most `nbytes` that cuts `shape` evenly."""
    sides = _cube(dict(enumerate(shape)), max(nbytes // max(itemsize, 1), 1))
    return tuple(even(length, sides[axis]) for axis, length in enumerate(shape))


def even(length: int, limit: int) -> int:
    """The shortest chunk that cuts `length` into no more pieces than one of `limit` does."""
    return -(-length // -(-length // limit))


def _cube(lengths: dict[int, int], cells: int) -> dict[int, int]:
    """Share `cells` equally among the axes; what a short axis cannot use goes to the others."""
    sides = {}
    for done, axis in enumerate(sorted(lengths, key=lengths.__getitem__)):
        side = int(cells ** (1 / (len(lengths) - done)) + 1e-9)
        sides[axis] = max(min(side, lengths[axis]), 1)
        cells //= sides[axis]
    return sides
