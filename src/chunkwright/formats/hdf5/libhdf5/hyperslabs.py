"""Boxes of values of a fixed size, read and written by libhdf5."""

import math

import numpy as np
from h5py import h5d, h5s, h5t

from chunkwright.model.grid import Box
from chunkwright.model.types import Values

VIEW_CALL_NBYTES = 16 * 2**10
"""In a file that is being written each run is a call of Python, as slow as copying this much."""

_WIDEST_NBYTES = 8 * 2**20


def widened(box: Box, frame: Box, itemsize: int) -> Box:
    """`box`, with the short gaps between its runs, which lie in `frame` in row-major order."""
    start, stop, lengths, stride = list(box.start), list(box.stop), box.shape, itemsize
    for axis in reversed(range(len(lengths))):
        runs, length = math.prod(lengths[:axis]), frame.stop[axis] - frame.start[axis]
        gap = (length - lengths[axis]) * stride
        stride *= length
        if runs == 1 or gap > VIEW_CALL_NBYTES or runs * stride > _WIDEST_NBYTES:
            break
        start[axis], stop[axis] = frame.start[axis], frame.stop[axis]
    return Box(tuple(start), tuple(stop))


def read_box(
    dataset: h5d.DatasetID, type_id: h5t.TypeID, box: Box, around: Box, out: Values, *, zeroed: bool
) -> None:
    """Read `box` by way of `around`. With `zeroed`, bytes that libhdf5 skips are zeros."""
    direct = around == box and out.flags.c_contiguous
    room = out if direct else np.empty(around.shape, out.dtype)
    if zeroed:
        room.reshape(-1).view(np.uint8)[:] = 0
    dataset.read(*spaces(dataset, around), room, type_id)
    if not direct:
        out[...] = box.of(room, around.start)


def write_box(
    dataset: h5d.DatasetID, type_id: h5t.TypeID, box: Box, around: Box, values: Values
) -> None:
    """Write `box`. The rest of `around` is read and written back, so nothing may convert it."""
    both = spaces(dataset, around)
    if around == box:
        room = np.ascontiguousarray(values)
    else:
        room = np.zeros(around.shape, values.dtype)
        dataset.read(*both, room, type_id)
        box.of(room, around.start)[...] = values
    dataset.write(*both, room, type_id)


def spaces(dataset: h5d.DatasetID, box: Box) -> tuple[h5s.SpaceID, h5s.SpaceID]:
    """The dataspaces of a box in memory and in the file."""
    stored, shape = dataset.get_space(), box.shape
    if shape == stored.shape:
        return stored, stored
    stored.select_hyperslab(box.start, shape)
    return h5s.create_simple(shape), stored
