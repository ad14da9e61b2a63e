"""The Zarr store in a zip archive."""

from contextlib import ExitStack, closing

from chunkwright.formats.foreign import foreign_zip
from chunkwright.formats.zarr.catalog import format_at
from chunkwright.model.bytes import ByteSource
from chunkwright.storage.zip import ZipArchive


def zipped_store(location: str, source: ByteSource | None = None) -> ZipArchive:
    """Zipping a store's folder, rather than its contents, puts the store one level down."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(ZipArchive(location, source=source)))
        if format_at(store) is None:
            inner = [name for name in store.folders("") if format_at(store, name) is not None]
            if len(inner) != 1:
                raise foreign_zip(location, [key for key, _ in store.sizes("")])
            store.descend(inner[0])
        cleanup.pop_all()
    return store
