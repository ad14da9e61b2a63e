"""Open a Zarr array's backing by the fast or the library route, and describe that choice."""

from contextlib import suppress
from dataclasses import replace

from chunkwright.errors import PermissionDeniedError, UnsupportedError
from chunkwright.formats.zarr.catalog import ZarrNode
from chunkwright.formats.zarr.chunks import KeyedChunks, ShardedChunks
from chunkwright.formats.zarr.metadata import ArrayMeta, parse_array
from chunkwright.formats.zarr.nczarr import Nczarr
from chunkwright.model.backing import RegionBacking
from chunkwright.model.spec import Description
from chunkwright.storage.keys import KeyStore


def array_meta(folder: str, node: ZarrNode, label: str) -> ArrayMeta:
    """What an array's documents say of it. To reach its chunks, pass that to `with_true_keys`."""
    zarr_format = int(node.document["zarr_format"])
    nczarr = Nczarr.of(node)
    document = nczarr.array_document(node.document) if nczarr else node.document
    return parse_array(document, zarr_format, folder, label)


def with_true_keys(store: KeyStore, meta: ArrayMeta) -> ArrayMeta:
    """Old stores of format 2 may nest their chunks in folders without saying so."""
    if meta.zarr_format == 3 or meta.document.get("dimension_separator") or len(meta.shape) < 2:
        return meta
    folder = meta.keys.folder
    if store.is_nested(folder) if store.can_list else _seems_nested(store, meta):
        return parse_array(meta.document | {"dimension_separator": "/"}, 2, folder, meta.label)
    return meta


def _seems_nested(store: KeyStore, meta: ArrayMeta) -> bool:
    """Look for the first, the middle and the last chunk under either name."""
    counts = [max(count, 1) for count in meta.units.counts]
    for coord in dict.fromkeys(zip(*((0, n // 2, n - 1) for n in counts), strict=True)):
        for separator in "./":
            # If the chunks are truly forbidden, reading them will say so.
            with suppress(PermissionDeniedError):
                if store.source(replace(meta.keys, separator=separator).key(coord)):
                    return separator == "/"
    return False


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
    sizes = meta.keys.sizes(store, len(meta.shape)) if store.can_list else ()
    stored_nbytes = sum(nbytes for _, nbytes in sizes)
    found = Description(storage, meta.filters, stored_nbytes, "fast", sized=store.can_list)
    fault = meta.fault
    if meta.pipeline is None and not fault:
        from chunkwright.formats.zarr.library import LibraryArray

        fault = LibraryArray(store, meta).fault()
    if fault:
        return found._replace(route="unreadable", reason=fault)
    if meta.pipeline is None:
        return found._replace(route="library", reason=meta.reason)
    return found
