"""New HDF5 arrays."""

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5t

from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.formats.hdf5.filters import set_compression
from chunkwright.formats.hdf5.libhdf5.cells import write_fill
from chunkwright.model.spec import ArraySpec

_MOST_FILLED_TEXTS = 2**24
"""A larger array of text is surely meant to be sparse."""


def create_dataset(
    parent: h5py.Group, name: str | None, spec: ArraySpec, label: str
) -> h5py.Dataset:
    if spec.shards is not None:
        raise OptionError(f"cannot create {label} with shards: only Zarr format 3 has them")
    dtype = storable_dtype(spec.dtype, label)
    if spec.null:
        return parent.create_dataset(name, data=h5py.Empty(dtype), track_order=True)
    dcpl = h5p.create(h5p.DATASET_CREATE)
    layout: dict[str, Any] = {}
    if spec.chunks is not None and spec.shape:
        set_compression(dcpl, spec.compression, dtype)
        # HDF5 wants a chunk to fit inside a fixed axis, so an empty axis must be able to grow.
        limits = tuple(limit or None for limit in spec.maxshape)
        chunks = tuple(min(c, limit or c) for c, limit in zip(spec.chunks, limits, strict=True))
        filled = dtype.hasobject and isinstance(spec.fill_value, str | bytes) and spec.fill_value
        if filled and math.prod(spec.shape) <= _MOST_FILLED_TEXTS:
            # In a file open for reading, libhdf5 fails on an unstored chunk of text with a fill.
            dcpl.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        layout = {"chunks": chunks, "maxshape": limits}
    fill = spec.fill_value
    if dtype.shape and fill is not None:
        # h5py would take the items of an array type for several fills.
        if not dtype.hasobject:
            cell = np.ascontiguousarray(np.broadcast_to(fill, dtype.shape), dtype.base)
            write_fill(dcpl, h5t.py_create(dtype, logical=True), cell.reshape(-1).view(np.uint8))
        fill = None
    return parent.create_dataset(
        name, spec.shape, dtype, fillvalue=fill, dcpl=dcpl, track_order=True, **layout
    )


def storable_dtype(dtype: np.dtype[Any], label: str) -> np.dtype[Any]:
    """Text of any kind becomes variable-length UTF-8."""
    if dtype.kind in "UT" or (dtype.kind == "O" and not dtype.metadata):
        return np.dtype("O", metadata={"vlen": str})
    try:
        h5t.py_create(dtype, logical=True)
    except (TypeError, ValueError):
        advice = "Store it as int64." if dtype.kind in "mM" else "Convert it, or write Zarr."
        raise UnsupportedError(f"cannot create {label}: HDF5 has no {dtype}. {advice}") from None
    return dtype
