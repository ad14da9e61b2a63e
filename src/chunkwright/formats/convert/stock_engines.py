"""An array's storage and attributes, in the terms of xarray's engine for its format."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from chunkwright.cf.fills import FILL_VALUE, xarray_opens
from chunkwright.formats.convert.cf_tree import is_zarr_format
from chunkwright.formats.zarr.metadata import MALFORMED, ArrayMeta
from chunkwright.model.compression import Compression
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree

_BLOSC_SHUFFLES = {"none": 0, "byte": 1, None: 1, "bit": 2}
_BZIP2 = 307


def stock_attrs(view: Tree, path: str, *, fill_is_mask: bool | None = None) -> dict[str, Any]:
    """The attributes in a `cf_view`. Zarr's fill is a mask by default only in format 2."""
    attrs = dict(view.attrs(path))
    if view.format == "hdf5":
        return {name: _decoded(name, value) for name, value in attrs.items()}
    if not is_zarr_format(view.format):
        return attrs
    is_array = view.kind(path) == "array"
    if not is_array or view.format == "zarr2":
        attrs = {name: value for name, value in attrs.items() if name[:3].lower() != "_nc"}
    if is_array and isinstance(meta := (spec := view.spec(path)).encoding, ArrayMeta):
        if fill_is_mask is None:
            fill_is_mask = meta.zarr_format == 2 and xarray_opens(spec)
        if fill_is_mask and not meta.null_fill:
            attrs[FILL_VALUE] = spec.fill_value
        elif not fill_is_mask and meta.zarr_format == 2:
            with suppress(KeyError):
                del attrs[FILL_VALUE]
    return attrs


def _decoded(name: str, value: Any) -> Any:
    """h5py gives text of a fixed length as bytes. A mask must stay like the cells that it marks."""
    if name in (FILL_VALUE, "missing_value"):
        return value
    with suppress(UnicodeDecodeError):
        if isinstance(value, bytes):
            return value.decode()
        if getattr(value, "ndim", 0) == 1 and value.dtype.kind in "SO":
            items = [each.decode() if isinstance(each, bytes) else each for each in value.tolist()]
            if items and all(isinstance(each, str) for each in items):
                return items if len(items) > 1 else items[0]
    return value


def stock_encoding(view: Tree, path: str, dims: Sequence[str], *, by_shard: bool) -> dict[str, Any]:
    """The chunks, shards and codecs, such that xarray keeps them when it saves the array."""
    spec, encoding = view.spec(path), dict[str, Any]()
    if spec.chunks is not None:
        blocks = (by_shard and spec.shards) or spec.chunks
        encoding["preferred_chunks"] = dict(zip(dims, blocks, strict=True))
    if is_zarr_format(view.format):
        encoding |= {"chunks": spec.chunks, "shards": spec.shards}
        return encoding | _zarr_codecs(spec) | _for_to_netcdf(spec)
    if view.format == "netcdf3":
        return {}
    encoding |= {"contiguous": spec.chunks is None, "chunksizes": spec.chunks}
    return encoding | _netcdf4_filters(view, path, spec.compression or Compression("none"))


def _for_to_netcdf(spec: ArraySpec) -> dict[str, Any]:
    """What lets `to_netcdf` keep a Zarr array's chunks and its gzip. `to_zarr` passes it over."""
    if not spec.shape:
        return {}
    encoding = {"contiguous": False, "chunksizes": spec.chunks, "original_shape": spec.shape}
    if (codec := spec.compression) is None or codec.name != "gzip":
        return encoding
    return encoding | {"zlib": True, "complevel": codec.level, "shuffle": codec.shuffle != "none"}


def _zarr_codecs(spec: ArraySpec) -> dict[str, Any]:
    if not isinstance(meta := spec.encoding, ArrayMeta) or meta.fault:
        return {}
    import zarr

    # zarr-python may lack a codec that we read, and then could not write it either.
    with suppress(*MALFORMED), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        document: Any = copy.deepcopy(meta.document)
        array = zarr.AsyncArray(document, zarr.storage.StorePath(zarr.storage.MemoryStore()))
        codecs = {"compressors": array.compressors, "filters": array.filters}
        if meta.zarr_format == 3:
            return codecs | {"serializer": array.serializer, "fill_value": spec.fill_value}
        return codecs
    return {}


def _netcdf4_filters(view: Tree, path: str, codec: Compression) -> dict[str, Any]:
    """What netCDF4's `Variable.filters` gives."""
    name, usual = codec.name, codec.name in ("gzip", "zstd", "lz4", "lzf")
    filters: dict[str, Any] = {
        "zlib": name == "gzip",
        "szip": False,
        "zstd": name == "zstd",
        "bzip2": False,
        "blosc": False,
        "shuffle": name != "blosc" and (codec.shuffle == "byte" if codec.shuffle else usual),
        "complevel": codec.level if name in ("gzip", "zstd", "blosc") else 0,
        "fletcher32": codec.checksum,
    }
    if name == "blosc":
        inner = "lz" if codec.inner == "blosclz" else codec.inner
        filters[name] = {"compressor": f"blosc_{inner}", "shuffle": _BLOSC_SHUFFLES[codec.shuffle]}
    elif name == "szip" and hasattr(view, "node"):
        coding, pixels = view.node(path).compression_opts
        filters[name] = {"coding": coding, "pixels_per_block": pixels}
    elif name == "bzip2" and hasattr(view, "node"):
        settings = view.node(path).id.get_create_plist().get_filter_by_id(_BZIP2)[1]
        filters |= {name: True, "complevel": settings[0] if settings else 9}
    return filters
