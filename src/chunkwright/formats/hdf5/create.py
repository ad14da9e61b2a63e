"""New HDF5 arrays: in a file, or on trial."""

import math
import os
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from chunkwright.errors import OptionError, UnsupportedError
from chunkwright.formats.hdf5.backing import stored_layout, why_library
from chunkwright.formats.hdf5.filters import read_pipeline, set_compression
from chunkwright.formats.hdf5.libhdf5.cells import write_fill
from chunkwright.formats.hdf5.libhdf5.failures import translated
from chunkwright.model.copying import Blueprint
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec

_MOST_FILLED_TEXTS = 2**24
"""A larger array of text is surely meant to be sparse."""
_LARGE_CELL_NBYTES = 2**15
"""A fill must fit a header message of 64 KiB. For large cells, zeros are left to the default."""


def create_dataset(
    parent: h5py.Group, name: str | None, spec: ArraySpec, label: str
) -> h5py.Dataset:
    if spec.shards is not None:
        raise OptionError(f"cannot create {label} with shards: only Zarr format 3 has them")
    dtype = _storable_dtype(spec.dtype, label)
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
    is_large = dtype.itemsize > _LARGE_CELL_NBYTES and not dtype.hasobject
    if is_large and fill is not None and not any(np.asarray(fill, dtype.base).tobytes()):
        fill = None
    if dtype.shape and fill is not None:
        # h5py would take the items of an array type for several fills.
        if not dtype.hasobject:
            cell = np.ascontiguousarray(np.broadcast_to(fill, dtype.shape), dtype.base)
            write_fill(dcpl, h5t.py_create(dtype, logical=True), cell.reshape(-1).view(np.uint8))
        fill = None
    return parent.create_dataset(
        name, spec.shape, dtype, fillvalue=fill, dcpl=dcpl, track_order=True, **layout
    )


def _storable_dtype(dtype: np.dtype[Any], label: str) -> np.dtype[Any]:
    """Text of any kind becomes variable-length UTF-8."""
    if dtype.kind in "UT" or (dtype.kind == "O" and not dtype.metadata):
        return np.dtype("O", metadata={"vlen": str})
    try:
        h5t.py_create(dtype, logical=True)
    except (TypeError, ValueError):
        advice = "Store it as int64." if dtype.kind in "mM" else "Convert it, or write Zarr."
        raise UnsupportedError(f"cannot create {label}: HDF5 has no {dtype}. {advice}") from None
    return dtype


class Trials:
    """Makes empty, nameless arrays in memory, to learn how libhdf5 would store them.

    A filter completes its settings only when an array is created, and may refuse the array then.
    """

    def __init__(self) -> None:
        self._pipelines: dict[Hashable, Pipeline | None] = {}

    def blueprint(self, spec: ArraySpec, label: str) -> Blueprint:
        """The blueprint of the array that `create_dataset` makes of a spec."""
        with translated("create", label):
            dataset = create_dataset(self._file, None, spec, label).id
            dcpl = dataset.get_create_plist()
            layout, _ = stored_layout(dataset, dcpl)
            fast = dcpl.get_layout() == h5d.CHUNKED and not why_library(dataset, layout)
            return Blueprint(layout, _pipeline(dataset) if fast else None)

    def pipeline(self, dcpl: h5p.PropDCID, type_id: h5t.TypeID) -> Pipeline | None:
        """The pipeline of a chunked array made with these. None if only libhdf5 can run it."""
        filters = tuple(dcpl.get_filter(index)[:3] for index in range(dcpl.get_nfilters()))
        if not filters:
            return Pipeline()
        chunks, encoded_type = dcpl.get_chunk(), type_id.encode()
        if (kind := (filters, chunks, encoded_type)) not in self._pipelines:
            # With no cells it takes no space, even if all space is to be taken at once.
            empty = h5s.create_simple((0,) * len(chunks), (h5s.UNLIMITED,) * len(chunks))
            dataset = h5d.create(self._file.id, None, h5t.decode(encoded_type), empty, dcpl)
            self._pipelines[kind] = _pipeline(dataset)
        return self._pipelines[kind]

    @cached_property
    def _file(self) -> h5py.File:
        # libhdf5 takes two open files of one name for the same file.
        return h5py.File(os.urandom(16).hex(), "w", driver="core", backing_store=False)


def _pipeline(dataset: h5d.DatasetID) -> Pipeline | None:
    found = read_pipeline(dataset.get_create_plist(), dataset.get_type().get_size())
    return found if isinstance(found, Pipeline) else None
