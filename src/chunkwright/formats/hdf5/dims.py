"""The names of an HDF5 array's axes.

Any program may have written the attributes that give them, with any type and shape. One that
makes no sense gives no name, and is no reason to refuse the values.
"""

from contextlib import suppress

import h5py
import numpy as np
from h5py import h5a, h5d, h5r

from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.objects import text
from chunkwright.model.tree import split


def axis_names(path: str, node: h5d.DatasetID, rank: int) -> tuple[str | None, ...]:
    """Each axis's label or, failing that, the name of the scale that is attached to it."""
    names: list[str | None] = [None] * rank
    # libhdf5's own test for a scale can corrupt memory if this attribute is not as it expects.
    if rank == 1 and _texts(node, b"CLASS") == ["DIMENSION_SCALE"]:
        names[0] = split(path)[1]
    for axis, scales in enumerate(_items(node, b"DIMENSION_LIST")[:rank]):
        names[axis] = _scale_name(node, scales) or names[axis]
    for axis, label in enumerate(_texts(node, b"DIMENSION_LABELS")[:rank]):
        names[axis] = label or names[axis]
    return tuple(names)


def _texts(node: h5d.DatasetID, name: bytes) -> list[str]:
    items = (text(each) if isinstance(each, bytes) else each for each in _items(node, name))
    return [each for each in items if isinstance(each, str)]


def _items(node: h5d.DatasetID, name: bytes) -> list[object]:
    with suppress(*LIBRARY_ERRORS):
        if h5a.exists(node, name):
            return list(np.ravel(h5py.Dataset(node).attrs[name]).tolist())
    return []


def _scale_name(node: h5d.DatasetID, scales: object) -> str | None:
    """Tools that copy objects leave these references dangling."""
    if isinstance(scales, np.ndarray) and scales.size:
        with suppress(*LIBRARY_ERRORS):
            return split(text(h5r.get_name(scales.flat[0], node) or b""))[1]
    return None
