"""Files within a store that are no part of Zarr. Replacing or deleting must not lose them."""

import errno
import os
import re
from collections.abc import Iterator

from chunkwright.errors import Error, ExistsError, UnsupportedError
from chunkwright.formats.zarr.catalog import format_at, read_nodes
from chunkwright.formats.zarr.metadata import ArrayMeta
from chunkwright.formats.zarr.names import METADATA_NAMES, is_metadata
from chunkwright.formats.zarr.routes import array_meta, with_true_keys
from chunkwright.model.bytes import ByteSource
from chunkwright.model.units import MiB
from chunkwright.storage.folder import Folder
from chunkwright.storage.keys import WORK, KeyStore, under

_CHUNK_KEY = re.compile(r"(?:c|[0-9]+)(?:[./][0-9]+)*")
_LITTER = re.compile(
    r"(?:^|/)(?:\.DS_Store|\.directory|Thumbs\.db|[Dd]esktop\.ini|[^/]*\.[0-9a-f]{32}\.partial"
    r"|\._[^/]+)$"
)
"""What file browsers, macOS on a foreign disk, and a zarr-python that was killed leave behind."""

_OUR_FOLDERS = (WORK, ".cw-new", ".cw-old")


def is_like_chunk(name: str) -> bool:
    """Whether some array could keep a chunk under this name, counted from its folder."""
    return _CHUNK_KEY.fullmatch(name) is not None


def foreign_files(store: KeyStore, meta: ArrayMeta) -> Iterator[tuple[str, int]]:
    """The keys in an array's folder that are neither its metadata nor its chunks, with sizes."""
    start, rank = len(under(meta.keys.folder)), len(meta.shape)
    for key, nbytes in store.sizes(meta.keys.folder):
        name = key[start:]
        is_chunk = is_like_chunk(name) if meta.fault else meta.keys.coord(key, rank) is not None
        if not (is_chunk or name in METADATA_NAMES or _LITTER.search(name)):
            yield key, nbytes


def require_no_foreign_files(
    store: KeyStore, top: str, source: tuple[KeyStore, str] | None
) -> None:
    """Refuse to replace the node at `top` if a file in it would be lost.

    One is not lost if `source`, a store and the folder of its top, holds the same.
    """
    for key in _strays(store, top):
        name = key.removeprefix(under(top))
        if not _LITTER.search(key) and not (
            source and _same(store.source(key), source[0].source(under(source[1], name)))
        ):
            raise ExistsError(
                errno.EEXIST,
                f"cannot replace {store.location!r}: {name!r} in it is no part of Zarr, and would "
                "be lost. Move that out or delete it, or choose another name.",
            )


def require_deletable(store: KeyStore, folder: str) -> None:
    """Refuse to delete the node at `folder` if a file in it would be lost."""
    if isinstance(store, Folder) and os.path.islink(store.path(folder)):
        return  # Only the link goes.
    for key in _strays(store, folder):
        if not _LITTER.search(key):
            raise UnsupportedError(
                f"cannot delete {'/' + folder!r} in {store.location!r}: {key!r} is no part of "
                "Zarr, and would be lost. Move that out or delete it first."
            )


def _strays(store: KeyStore, top: str) -> Iterator[str]:
    pending = [top]
    while pending:
        folder = pending.pop()
        keys = (key for key, _ in store.sizes(folder))
        try:
            zarr_format = format_at(store, folder)
            node = read_nodes(store, [folder], zarr_format)[0] if zarr_format else None
            meta = None
            if node is not None and node.kind == "array":
                meta = with_true_keys(store, array_meta(folder, node, folder))
        except Error:
            # A damaged store may be replaced, so here names alone must tell.
            names = ((key, key.rpartition("/")[2]) for key in keys)
            yield from (key for key, name in names if not (is_metadata(key) or is_like_chunk(name)))
            continue
        if meta is not None:
            yield from (key for key, _ in foreign_files(store, meta))
        elif node is None:
            yield from keys
        else:
            yield from (under(folder, n) for n in store.files(folder) if not is_metadata(n))
            pending += (
                under(folder, n) for n in store.folders(folder) if not n.endswith(_OUR_FOLDERS)
            )


def _same(ours: ByteSource | None, theirs: ByteSource | None) -> bool:
    if ours is None or theirs is None or ours.nbytes != theirs.nbytes:
        return False
    ranges = ((at, min(MiB, ours.nbytes - at)) for at in range(0, ours.nbytes, MiB))
    return all(bytes(ours.read(*each)) == bytes(theirs.read(*each)) for each in ranges)
