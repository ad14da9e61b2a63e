"""Where an array's chunks lie in the file, listed in one pass and trusted only once checked."""

import math
from array import array
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p

import numpy as np
from h5py import h5d, h5s

from chunkwright.codecs.loops import chunk_noter
from chunkwright.formats.hdf5.libhdf5.capi import DEFAULT, call, has, pointer
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Coord, Coords, Values

_EXTENSIBLE_ARRAY = 4


def list_chunks(dataset: h5d.DatasetID, grid: Grid) -> tuple[Coords, Values]:
    """The coords that libhdf5 reports, and an entry for each."""
    rank, noter = len(grid.shape), chunk_noter() if has("H5Dchunk_iter") else None
    table = _list_in_python(dataset, rank) if noter is None else _list_in_c(dataset, rank, noter)
    return table[:, :rank] // np.array(grid.chunks, np.int64), table[:, rank:]


def _list_in_c(dataset: h5d.DatasetID, rank: int, noter: c_void_p) -> Values:
    capacity, count = -1, dataset.get_num_chunks()
    while count > capacity:  # A writer elsewhere may have added chunks since they were counted.
        capacity = count
        listing = np.zeros(3 + capacity * (rank + 3), np.int64)
        listing[:2] = rank, capacity
        call("H5Dchunk_iter", dataset, DEFAULT, noter, pointer(listing))
        count = int(listing[2])
    return listing[3:].reshape(capacity, rank + 3)[:count]


def _list_in_python(dataset: h5d.DatasetID, rank: int) -> Values:
    table = array("Q")

    def note(info: h5d.StoreInfo) -> None:
        table.extend((*info.chunk_offset, info.filter_mask, info.byte_offset, info.size))

    if has("H5Dchunk_iter"):
        dataset.chunk_iter(note)
    else:  # Each of these calls walks the index from its start.
        for number in range(dataset.get_num_chunks()):
            note(dataset.get_chunk_info(number))
    return np.frombuffer(table, np.int64).reshape(-1, rank + 3)


def inside(coords: Coords, grid: Grid) -> Values:
    """For each of `coords`, whether it lies in the grid."""
    return np.asarray(((coords >= 0) & (coords < grid.counts)).all(axis=1))


def is_listable(dataset: h5d.DatasetID) -> bool:
    """Whether libhdf5 lists this array's chunks in one pass, and under the right coords."""
    return has("H5Dchunk_iter") and not is_misnumbered(dataset)


def is_misnumbered(dataset: h5d.DatasetID) -> bool:
    """Whether libhdf5 may list this array's chunks under the wrong coords.

    An extensible array numbers chunks with its unlimited axis first, but is listed as if that
    axis were in its own place. Reading a chunk by its coords is right all the same.
    """
    if h5s.UNLIMITED not in dataset.get_space().get_simple_extent_dims(True)[1:]:
        return False
    if not has("H5Dget_chunk_index_type"):
        return True
    kind = c_int()
    call("H5Dget_chunk_index_type", dataset, byref(kind))
    return kind.value == _EXTENSIBLE_ARRAY


def stored_coords(dataset: h5d.DatasetID, grid: Grid, exists: Callable[[Coord], object]) -> Coords:
    """The coords of the chunks that have been written.

    For a misnumbered array it guesses them by undoing libhdf5's mistake. The listing has the right
    length, so the guess is right if each chunk in it exists. Failing that, it asks for every chunk.
    """
    listed, _ = list_chunks(dataset, grid)
    if not is_misnumbered(dataset):
        return listed[inside(listed, grid)]
    limits = dataset.get_space().get_simple_extent_dims(True)
    axis = limits.index(h5s.UNLIMITED)
    counts = [-(-limit // chunk) for limit, chunk in zip(limits, grid.chunks, strict=True)]
    numbers = listed[:, axis:] @ [math.prod(counts[a + 1 :]) for a in range(axis, len(counts))]
    guess = np.empty_like(listed)
    for other in reversed([a for a in range(len(counts)) if a != axis]):
        numbers, guess[:, other] = np.divmod(numbers, max(counts[other], 1))
    guess[:, axis] = numbers
    for coords in (guess, listed):
        names = set(map(tuple, coords.tolist()))
        if len(names) == len(coords) and inside(coords, grid).all() and all(map(exists, names)):
            return coords
    everything = grid.touched(Box.whole(grid.shape))
    return everything[[bool(exists(tuple(coord))) for coord in everything.tolist()]]
