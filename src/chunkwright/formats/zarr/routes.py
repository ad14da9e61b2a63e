"""Open a Zarr array's backing by the fast or the library route, and describe that choice."""

from chunkwright.errors import UnsupportedError
from chunkwright.formats.zarr.catalog import ZarrNode
from chunkwright.formats.zarr.chunks import KeyedChunks, ShardedChunks
from chunkwright.formats.zarr.metadata import ArrayMeta, parse_array
from chunkwright.formats.zarr.nczarr import Nczarr
from chunkwright.model.backing import RegionBacking
from chunkwright.model.spec import Description
from chunkwright.storage.keys import KeyStore


def array_meta(store: KeyStore, folder: str, node: ZarrNode, label: str) -> ArrayMeta:
    """Old stores of format 2 may nest their chunks in folders without saying so."""
    zarr_format = int(node.document["zarr_format"])
    nczarr = Nczarr.of(node)
    document = nczarr.array_document(node.document) if nczarr else node.document
    meta = parse_array(document, zarr_format, folder, label)
    unlabelled = zarr_format == 2 and not node.document.get("dimension_separator")
    if unlabelled and len(meta.shape) > 1 and store.is_nested(folder):
        return parse_array(document | {"dimension_separator": "/"}, 2, folder, label)
    return meta


def open_backing(store: KeyStore, meta: ArrayMeta, *, library: bool) -> KeyedChunks | RegionBacking:
    if meta.pipeline is not None and not meta.fault and not library:
        if meta.index is None:
            return KeyedChunks(store, meta, meta.pipeline)
        return ShardedChunks(store, meta, meta.pipeline, meta.index)
    from chunkwright.formats.zarr.library import LibraryArray

    array = LibraryArray(store, meta)
    if fault := meta.fault or array.fault():
        raise UnsupportedError(
            f"cannot read {meta.label}: {fault}. If it needs a codec from another package, "
            "install that; a copy to the same Zarr format takes it over as it is."
        )
    return array


def describe(store: KeyStore, meta: ArrayMeta) -> Description:
    storage = "chunked" if meta.shards is None else "sharded"
    stored_nbytes = sum(nbytes for _, nbytes in meta.keys.sizes(store, len(meta.shape)))
    fault = meta.fault
    if meta.pipeline is None and not fault:
        from chunkwright.formats.zarr.library import LibraryArray

        fault = LibraryArray(store, meta).fault()
    if fault:
        return Description(storage, meta.filters, stored_nbytes, "unreadable", fault)
    if meta.pipeline is None:
        return Description(storage, meta.filters, stored_nbytes, "library", meta.reason)
    return Description(storage, meta.filters, stored_nbytes, "fast")
