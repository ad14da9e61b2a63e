"""Layouts that hurt however an array is read, and the nearest chunks that do not."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from chunkwright.formats.tree import Format
from chunkwright.geometry.grid import Grid
from chunkwright.geometry.types import Shape
from chunkwright.planning.costs import SizeRange
from chunkwright.planning.default import even
from chunkwright.planning.request import HDF5_CACHE_NBYTES
from chunkwright.planning.subject import Subject
from chunkwright.planning.tables import number_text
from chunkwright.units import KiB, MiB, format_size

_TINY_NBYTES, _TINY_COUNT = 8 * KiB, 16
_SMALL_FILE_NBYTES, _SMALL_FILE_COUNT = 128 * KiB, 1000
_HUGE_NBYTES = {"hdf5": 64 * MiB, "zarr": 256 * MiB}
_WASTE_NBYTES = 16 * KiB
"""Less padding than this is what netCDF gives any short unlimited coordinate."""
_CACHES = {
    "hdf5": (HDF5_CACHE_NBYTES, "h5py's default chunk cache (1 MiB, or 8 MiB from HDF5 2.0)"),
    "netcdf4": (4 * MiB, "the default chunk cache (4 to 16 MiB in netCDF, 1 to 8 MiB in h5py)"),
}
_SOUND = {"hdf5": SizeRange(128 * KiB, HDF5_CACHE_NBYTES), "zarr": SizeRange(1 * MiB, 16 * MiB)}


class Flag(NamedTuple):
    kind: str
    """One of "tiny", "huge", "overhang" and "cache"."""
    message: str


def flags(subject: Subject, format: Format) -> Iterator[Flag]:
    if subject.chunks is None or not subject.nbytes:
        return
    nbytes, count = subject.nbytes_of(subject.chunks), Grid(subject.shape, subject.chunks).count
    size = format_size(nbytes)
    files = _family(format) == "zarr" and not subject.shards
    if files and nbytes < _SMALL_FILE_NBYTES and count >= _SMALL_FILE_COUNT:
        cost = "each is a file of its own, which is slow to list, copy and open"
        yield Flag("tiny", f"{count:,} tiny chunks of {size}: {cost}.")
    elif nbytes < _TINY_NBYTES and count >= _TINY_COUNT:
        cost = "finding a chunk takes longer than reading it"
        yield Flag("tiny", f"{count:,} tiny chunks of {size}: {cost}.")
    if nbytes > _HUGE_NBYTES[_family(format)]:
        yield Flag("huge", f"huge chunks of {size}: the smallest read may load all of one.")
    if nbytes * count >= max(2 * subject.nbytes, subject.nbytes + _WASTE_NBYTES):
        times = number_text(nbytes * count / subject.nbytes)
        yield Flag(
            "overhang",
            f"chunks reach far past the array's edge: they hold {times} times its cells.",
        )
    if format in _CACHES and nbytes > _CACHES[format][0] and not subject.index:
        yield Flag(
            "cache",
            f"a chunk of {size} is larger than {_CACHES[format][1]}: "
            "where it does not fit, each small read fetches and decodes it again.",
        )


def mended_chunks(subject: Subject, format: Format) -> Shape:
    """Of a sound size, and in the present proportions, since those may suit the reads."""
    assert subject.chunks is not None
    (low, high), whole = _SOUND[_family(format)], subject.whole
    chunks = [even(length, chunk) for length, chunk in zip(whole, subject.chunks, strict=True)]
    while math.prod(chunks) * subject.itemsize > high and max(chunks) > 1:
        axis = chunks.index(max(chunks))
        chunks[axis] = even(whole[axis], -(-chunks[axis] // 2))
    while math.prod(chunks) * subject.itemsize < low and tuple(chunks) != whole:
        short = [axis for axis in range(len(whole)) if chunks[axis] < whole[axis]]
        # An axis that is cut into single steps was meant to be, so it is the last to grow.
        axis = min(
            short, key=lambda a: (chunks[a] == 1, chunks[a] / (subject.chunks or whole)[a], -a)
        )
        chunks[axis] = even(whole[axis], 2 * chunks[axis])
    return tuple(chunks)


def _family(format: Format) -> str:
    return "zarr" if format.startswith("zarr") else "hdf5"
