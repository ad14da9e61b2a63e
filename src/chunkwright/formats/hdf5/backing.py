"""Which route an HDF5 array's values take, and why."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from h5py import h5d, h5i, h5p, h5s, h5t

from chunkwright.errors import UnsupportedError
from chunkwright.formats.hdf5.chunks import (
    LEAST_NBYTES,
    Hdf5Chunks,
    Hdf5UnfilteredChunks,
    index_reader,
)
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.filters import read_pipeline
from chunkwright.formats.hdf5.libhdf5.capi import edge_chunks_unfiltered, object_header, raw_fill
from chunkwright.formats.hdf5.libhdf5.cells import copy_fill
from chunkwright.formats.hdf5.libhdf5.native import descriptor_of
from chunkwright.formats.hdf5.regions import Hdf5Regions, is_home
from chunkwright.model.backing import Backing, FlatBacking, Layout, cell_dtype, is_wrapped
from chunkwright.model.bytes import ByteSource
from chunkwright.model.grid import slab
from chunkwright.model.limits import MAX_CHUNK_NBYTES
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Values
from chunkwright.storage.file import LocalFile

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.index.reader import IndexReader

_SLAB_NBYTES = 64 * 2**10
"""What scattered reads take at a time from an array that has no chunks."""

_STANDARD_TYPES = {
    (kind, size): [
        (h5t.py_create(dtype), dtype) for dtype in (np.dtype(f"{c}{size}") for c in codes)
    ]
    for kind, codes, sizes in (
        (h5t.TypeFloatID, "f", (4, 8)),
        (h5t.TypeIntegerID, "iu", (1, 2, 4, 8)),
    )
    for size in sizes
}


def dataset_backing(
    node: h5d.DatasetID, file: Hdf5File, *, path: str, raw: bool = False, library: bool = False
) -> Backing:
    """An array's values. With `raw`, a fixed-size type without references comes as bytes."""
    label = f"{path!r} in {file.location!r}"
    dcpl, type_id = node.get_create_plist(), node.get_type()
    layout, plain = _layout(node, dcpl, type_id, label, raw=raw)
    storage = dcpl.get_layout()
    route = _route(dcpl, type_id, layout) if plain and not library else ""
    open_source = partial(_source, node, file)
    if isinstance(route, Pipeline):
        if storage == h5d.CHUNKED:
            large = not route.stages and LEAST_NBYTES <= layout.chunk_nbytes <= MAX_CHUNK_NBYTES
            kind = Hdf5UnfilteredChunks if large else Hdf5Chunks
            return kind(node, file, open_source, label, layout, route)
        if 0 < layout.nbytes == node.get_storage_size() and (source := _source(node, file)):
            return FlatBacking(label, layout, source, node.get_offset())
    return Hdf5Regions(node, file, open_source, label, layout, raw=raw)


def open_index(dataset: h5d.DatasetID, file: Hdf5File) -> "IndexReader | None":
    """A parser of a chunked array's index. None if only libhdf5 has all the file's bytes."""
    if (source := _source(dataset, file)) is None:
        return None
    return index_reader(dataset, source, file)


def storage_nbytes(dataset: h5d.DatasetID, dcpl: h5p.PropDCID, file: Hdf5File) -> int:
    """The bytes that an array's values take. To tell, libhdf5 reads its index node by node."""
    if dcpl.get_layout() == h5d.CHUNKED and file.bytes is not None and file.bytes.remote:
        reader = open_index(dataset, file)
        if reader is not None and (index := reader.whole()) is not None:
            file.index_nodes[object_header(dataset).address] = reader.nodes()
            return int(index.ranges[:, 1].sum())
    return int(dataset.get_storage_size())


def stored_layout(dataset: h5d.DatasetID, dcpl: h5p.PropDCID) -> tuple[Layout, bool]:
    """An array's layout, and whether NumPy has its type. If not, its values count as bytes."""
    type_id = dataset.get_type()
    try:
        return _layout(dataset, dcpl, type_id, "", raw=False)[0], True
    except UnsupportedError:
        return _layout(dataset, dcpl, type_id, "", raw=True)[0], False


def _layout(
    dataset: h5d.DatasetID, dcpl: h5p.PropDCID, type_id: h5t.TypeID, label: str, *, raw: bool
) -> tuple[Layout, bool]:
    """The layout, and whether stored bytes are values of its dtype."""
    shape = (0,) if (extent := dataset.shape) is None else extent
    known = np.dtype(f"V{type_id.get_size()}") if raw else _standard_dtype(type_id)
    dtype = cell_dtype(numpy_dtype(type_id, label)) if known is None else known
    slab_cells = _SLAB_NBYTES // max(dtype.itemsize, 1)
    chunks = dcpl.get_chunk() if dcpl.get_layout() == h5d.CHUNKED else slab(shape, slab_cells)
    plain = known is not None or _is_plain(type_id, dtype)
    return Layout(shape, dtype, chunks, _fill(dataset, dcpl, type_id, dtype, plain)), plain


def maxshape(space: h5s.SpaceID) -> tuple[int | None, ...]:
    """How far each axis can grow, with None for one that is unlimited."""
    limits = space.get_simple_extent_dims(maxdims=True) or ()
    return tuple([None if limit == h5s.UNLIMITED else limit for limit in limits])


def why_library(dataset: h5d.DatasetID, layout: Layout) -> str:
    """Why an array's values must go through libhdf5, or nothing if they need not."""
    type_id = dataset.get_type()
    if layout.dtype.hasobject:
        return "its values are references or have variable length"
    if not _is_plain(type_id, layout.dtype):
        return "its stored type needs converting to NumPy's"
    route = _route(dataset.get_create_plist(), type_id, layout)
    return route if isinstance(route, str) else ""


def numpy_dtype(type_id: h5t.TypeID, label: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = type_id.dtype
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"cannot read {label}: NumPy has nothing like its type ({error}). It can still be "
            "rechunked to HDF5."
        ) from None
    return dtype


def _route(dcpl: h5p.PropDCID, type_id: h5t.TypeID, layout: Layout) -> Pipeline | str:
    """The pipeline for the fast route, or why there is none."""
    storage = dcpl.get_layout()
    if storage == h5d.VIRTUAL:
        return "it is virtual"
    if storage == h5d.COMPACT:
        return "its values lie in its header"
    if storage == h5d.CONTIGUOUS:
        return "its values lie in raw files" if dcpl.get_external_count() else Pipeline()
    pipeline = read_pipeline(dcpl, type_id.get_size())
    if isinstance(pipeline, Pipeline) and pipeline.stages:
        ragged = any(n % c for n, c in zip(layout.shape, layout.chunks, strict=True))
        if ragged and edge_chunks_unfiltered(dcpl) is not False:
            return "its edge chunks skip the filters without saying so"
    return pipeline


def _is_plain(type_id: h5t.TypeID, dtype: np.dtype[Any]) -> bool:
    """Whether the stored bytes are already those that h5py would give."""
    if dtype.hasobject or dtype.itemsize != type_id.get_size():
        return False
    if isinstance(type_id, h5t.TypeStringID):
        padding = type_id.get_strpad()
        return bool(
            padding == h5t.STR_NULLPAD or (padding, dtype.itemsize) == (h5t.STR_NULLTERM, 1)
        )
    if isinstance(type_id, h5t.TypeArrayID):
        return _is_plain(type_id.get_super(), type_id.get_super().dtype)
    return bool(type_id.equal(h5t.py_create(dtype, logical=True)))


def _standard_dtype(type_id: h5t.TypeID) -> np.dtype[Any] | None:
    """The dtype of a common type, which is quicker to recognise than to translate."""
    candidates = _STANDARD_TYPES.get((type(type_id), type_id.get_size()), ())
    return next((dtype for standard, dtype in candidates if type_id.equal(standard)), None)


def _fill(
    dataset: h5d.DatasetID,
    dcpl: h5p.PropDCID,
    type_id: h5t.TypeID,
    dtype: np.dtype[Any],
    plain: bool,
) -> Values:
    fill = np.zeros((), dtype)
    chosen = dcpl.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if dtype.hasobject:
        if chosen and h5t.check_string_dtype(dtype):
            fill[()] = h5py.Dataset(dataset).fillvalue
        elif chosen:
            _read_unwritten(dcpl, type_id, fill)
        else:
            _make_empty(fill)
    elif chosen and dcpl.get_fill_time() != h5d.FILL_TIME_NEVER:
        wanted = type_id if plain else h5t.py_create(dataset.dtype)
        fill = np.frombuffer(raw_fill(dcpl, wanted), dtype).reshape(())
    return fill


def _read_unwritten(dcpl: h5p.PropDCID, type_id: h5t.TypeID, fill: Values) -> None:
    """Read a fill that holds pointers from an empty array, as h5py cannot convert it directly."""
    properties, cell = h5p.create(h5p.DATASET_CREATE), h5s.create_simple((1,))
    copy_fill(dcpl, properties, type_id)
    with h5py.File.in_memory() as file:
        empty = h5py.Dataset(h5d.create(file.id, b"fill", type_id.copy(), cell, properties))
        (fill["cell"] if is_wrapped(fill.dtype) else fill)[...] = empty[...][0, ...]


def _make_empty(cells: Values) -> None:
    """Give each text and sequence, in records too, the value that libhdf5 reads where unwritten."""
    for name in cells.dtype.names or ():
        _make_empty(cells[name])
    if cells.dtype.kind != "O":
        return
    if h5t.check_string_dtype(cells.dtype):
        cells.fill(b"")
    elif (item := h5t.check_vlen_dtype(cells.dtype)) is not None:
        cells.fill(np.empty(0, item))


def _source(dataset: h5d.DatasetID, file: Hdf5File) -> ByteSource | None:
    """The bytes of the file that holds an array. None if only libhdf5 has them all."""
    if is_home(dataset, file):
        return file.bytes
    other = h5i.get_file_id(dataset)
    if other.get_intent():
        return None
    source = LocalFile.open(os.fsdecode(other.name))
    # Another file may have taken the name since libhdf5 followed the link.
    return source if os.path.sameopenfile(source.fileno(), descriptor_of(other)) else None
