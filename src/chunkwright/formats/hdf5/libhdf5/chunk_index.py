"""libhdf5's listing of chunks, for an index that we cannot parse or that is too small to pay."""

import math
from array import array
from collections.abc import Callable
from ctypes import byref, c_int, c_uint

import numpy as np
from h5py import h5d, h5i, h5p, h5s

from chunkwright.formats.hdf5.libhdf5.capi import call, has
from chunkwright.model.backing import Layout
from chunkwright.model.chunk_map import are_likely_sizes
from chunkwright.model.grid import Box, Grid
from chunkwright.model.types import Coord, Coords, Values

_EXTENSIBLE_ARRAY = 4


def btree_k(fcpl: h5p.PropFCID) -> int:
    """Half the number of children for which a node of a version 1 chunk B-tree has room."""
    k = c_uint()
    call("H5Pget_istore_k", fcpl, byref(k))
    return k.value


def list_places(dataset: h5d.DatasetID, layout: Layout) -> tuple[Coords, Values, Values] | None:
    """The coords, ranges and masks of the stored chunks. None if the listing may be wrong.

    Some versions of libhdf5 list addresses that leave out the user block.
    """
    if _is_misnumbered(dataset) or h5i.get_file_id(dataset).get_create_plist().get_userblock():
        return None
    coords, places = _listed(dataset, layout.grid)
    likely = (places >= 0).all() and are_likely_sizes(places[:, 1], layout.chunk_nbytes)
    inside = _inside(coords, layout.grid).all()
    return (coords, places[:, :2], places[:, 2]) if likely and inside else None


def _listed(dataset: h5d.DatasetID, grid: Grid) -> tuple[Coords, Values]:
    """The coords that libhdf5 reports, and for each an offset, a size and a mask."""
    rank, numbers = len(grid.shape), array("Q")

    def note(chunk: h5d.StoreInfo) -> None:
        numbers.extend((*chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))

    if has("H5Dchunk_iter"):
        dataset.chunk_iter(note)
    else:  # Each of these calls walks the index from its start.
        for number in range(dataset.get_num_chunks()):
            note(dataset.get_chunk_info(number))
    table = np.frombuffer(numbers, np.int64).reshape(-1, rank + 3)
    return table[:, :rank] // grid.chunks, table[:, rank:]


def _inside(coords: Coords, grid: Grid) -> Values:
    """For each of `coords`, whether it lies in the grid."""
    return np.asarray(((coords >= 0) & (coords < grid.counts)).all(axis=1))


def _is_misnumbered(dataset: h5d.DatasetID) -> bool:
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
    listed, _ = _listed(dataset, grid)
    if not _is_misnumbered(dataset):
        return listed[_inside(listed, grid)]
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
        if len(names) == len(coords) and _inside(coords, grid).all() and all(map(exists, names)):
            return coords
    everything = grid.touched(Box.whole(grid.shape))
    return everything[[bool(exists(tuple(coord))) for coord in everything.tolist()]]
