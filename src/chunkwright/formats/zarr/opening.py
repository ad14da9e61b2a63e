"""Open or recover a Zarr store by the commit protocol that suits its location."""

import errno
import os
import re
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from chunkwright.commit.folder.transaction import (
    FolderSnapshot,
    FolderTransaction,
    is_empty_folder,
    recover_store,
)
from chunkwright.commit.store import OpenStore, StoreFormat
from chunkwright.errors import (
    ExistsError,
    FormatError,
    MissingFileError,
    PermissionDeniedError,
    UnsupportedError,
)
from chunkwright.formats.foreign import foreign_zip
from chunkwright.formats.suffixes import has_known_suffix, names_remote_file
from chunkwright.formats.zarr import names
from chunkwright.formats.zarr.catalog import format_at, read_nodes
from chunkwright.formats.zarr.foreign_files import require_deletable
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import warn
from chunkwright.model.tree import Mode
from chunkwright.storage.folder import Folder
from chunkwright.storage.keys import KeyStore
from chunkwright.storage.locations import StoreObject, is_remote
from chunkwright.storage.opening import missing_file

if TYPE_CHECKING:  # A store in a folder needs neither, and they are slow to import.
    from chunkwright.storage.remote.bucket import Bucket
    from chunkwright.storage.zip import ZipArchive

_CHUNK_NAME = re.compile(r"(?:^|/)(?:c|(?:c\.)?[0-9]+(?:\.[0-9]+)*)$")


class _ZarrFormat(StoreFormat):
    name = "Zarr"
    group_names = ("zarr.json", ".zgroup")
    node_names = names.NODE_NAMES
    is_metadata = staticmethod(names.is_metadata)
    writing_order = staticmethod(names.writing_order)
    check_deletable = staticmethod(require_deletable)

    def is_chunk(self, key: str) -> bool:
        return _CHUNK_NAME.search(key) is not None

    def is_in(self, store: KeyStore) -> bool:
        return format_at(store) is not None

    def is_intact(self, store: KeyStore) -> bool:
        try:
            version = format_at(store)
            return version is not None and bool(read_nodes(store, [""], version))
        except FormatError:
            return False


_ZARR = _ZarrFormat()


def is_zarr(location: str) -> bool:
    """Whether a Zarr group or array is there."""
    if isinstance(location, StoreObject):
        from chunkwright.formats.zarr.store_objects import ObjectKeys

        return format_at(ObjectKeys(location)) is not None
    if is_remote(location):
        return format_at(_bucket(location)) is not None
    if os.path.isdir(location):
        return format_at(Folder(location, location)) is not None
    if not os.path.isfile(location):
        return False
    from zipfile import is_zipfile

    if not is_zipfile(location):
        return False
    with closing(_unzipped(location)) as store:
        return format_at(store) is not None


def open_store(
    location: str, mode: Mode, *, durable: bool = True, resumable: bool = False
) -> OpenStore:
    """The store's last commit, or in any mode but "r" a transaction on it."""
    if isinstance(location, StoreObject):
        from chunkwright.formats.zarr.store_objects import open_store_object

        return open_store_object(location, mode, _ZARR, resumable=resumable)
    if is_remote(location):
        return _open_bucket(_bucket(location), mode, resumable=resumable)
    present = os.path.exists(location)
    if mode in ("w", "x") or (mode == "a" and (not present or is_empty_folder(location))):
        if location.lower().endswith(".zip"):
            raise _read_only_zip(location)
        return FolderTransaction(
            location, _ZARR, durable=durable, new=True, overwrite=mode == "w", resumable=resumable
        )
    if not present:
        raise _missing(location)
    if not os.path.isdir(location):
        return open_zipped(location, mode)
    if mode == "r":
        return FolderSnapshot(location, _ZARR)
    if not is_zarr(location):
        raise no_store(Folder(location, location))
    return FolderTransaction(location, _ZARR, durable=durable)


def open_to_update(location: str) -> OpenStore:
    """As mode "r+", and also in a bucket, where a commit promises its readers less."""
    if "://" not in location or (bucket := _bucket(location)).location.is_web:
        return open_store(location, "r+")
    from chunkwright.commit.upload.transaction import UpdateTransaction, last_upload

    if format_at(last_upload(location, _ZARR)) is None:
        raise no_store(bucket)
    return UpdateTransaction(bucket, _ZARR)


def recover_zarr(location: str) -> list[str]:
    """Finish or drop what a dead writer left, and return a clause for each thing done."""
    if isinstance(location, StoreObject):
        return []
    if not is_remote(location):
        return recover_store(location, _ZARR)
    from chunkwright.commit.upload.transaction import recover_upload

    return recover_upload(_bucket(location), _ZARR)


def no_store(store: KeyStore) -> OSError:
    if store.remote and (not store.can_list or next(store.sizes(""), None) is None):
        return _missing(store.location)
    return FormatError(
        f"{store.location!r} is not a Zarr store: it has no zarr.json, .zgroup or .zarray. "
        "Name the folder of a group or an array."
    )


def _bucket(location: str) -> "Bucket":
    from chunkwright.storage.remote.bucket import Bucket

    return Bucket(location)


def _open_bucket(bucket: "Bucket", mode: Mode, *, resumable: bool) -> OpenStore:
    from chunkwright.commit.upload.transaction import UploadTransaction, last_upload
    from chunkwright.storage.remote.bucket import in_place

    if bucket.location.casefold().endswith(".zip") and mode != "r":
        raise _read_only_zip(bucket.location)
    if names_remote_file(bucket.location) and format_at(bucket) is None:
        if mode == "r":
            raise missing_file(bucket.location)
        raise in_place(bucket.location)
    if mode == "r":
        return OpenStore(last_upload(bucket.location, _ZARR))
    if mode == "r+" or (mode == "a" and format_at(bucket) is not None):
        raise in_place(bucket.location)
    _check_name(bucket)
    return UploadTransaction(bucket, _ZARR, overwrite=mode == "w", resumable=resumable)


def _check_name(bucket: "Bucket") -> None:
    """An object and a folder may share a name, but readers would then find only the object."""
    url = bucket.location
    if url.is_web or url.casefold().endswith(".zarr"):
        return
    with suppress(PermissionDeniedError):  # The upload says which permission it lacks.
        if bucket.is_object():
            raise ExistsError(
                errno.EEXIST,
                f"cannot write a Zarr store at {url!r}: a file has that name. Choose another, "
                "which ends in .zarr for a store, or in .h5 or .nc for a file.",
            )
    if has_known_suffix(url) and not names_remote_file(url):
        warn(f"{url!r} becomes a Zarr store. For one file on S3, end the name in .h5 or .nc.")


def open_zipped(location: str, mode: Mode, source: ByteSource | None = None) -> OpenStore:
    """The store in a zip archive. `source` is that file, if it is open already."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(_unzipped(location, source)))
        if format_at(store) is None:
            raise foreign_zip(location, [key for key, _ in store.sizes("")])
        if mode != "r":
            raise _read_only_zip(location)
        cleanup.pop_all()
    return OpenStore(store)


def _unzipped(location: str, source: ByteSource | None = None) -> "ZipArchive":
    """Zipping a store's folder, rather than its contents, puts the store one level down."""
    from chunkwright.storage.zip import ZipArchive

    store = ZipArchive(location, source=source)
    if format_at(store) is None:
        inner = [name for name in store.folders("") if format_at(store, name) is not None]
        if len(inner) == 1:
            store.descend(inner[0])
    return store


def _missing(location: str) -> OSError:
    return MissingFileError(
        errno.ENOENT, f"there is no Zarr store at {location!r}. Check the path."
    )


def _read_only_zip(location: str) -> Exception:
    return UnsupportedError(
        f"cannot write {location!r}: a zipped Zarr store can only be read. "
        "Write to a folder, and zip that afterwards."
    )
