"""The bytes of the file at a location of any kind."""

import errno

from chunkwright.errors import MissingFileError
from chunkwright.model.bytes import ByteSource
from chunkwright.storage.block_cache import HEAD_NBYTES, BlockCache
from chunkwright.storage.file import FileObject, LocalFile
from chunkwright.storage.keys import StoredValue
from chunkwright.storage.locations import OpenFile, Url, is_remote


def open_file(location: str) -> ByteSource:
    if not is_remote(location):
        return LocalFile.open(location)
    if (source := open_remote(location)) is None:
        raise missing_file(location)
    return source


def missing_file(location: str) -> MissingFileError:
    return MissingFileError(errno.ENOENT, f"there is no file at {location!r}. Check the URL.")


def open_remote(location: str) -> ByteSource | None:
    """A file object, or the object at a URL as it is now. None if there is no single object."""
    if isinstance(location, OpenFile):
        return FileObject(location.stream, location)
    if not isinstance(location, Url) or location.names_folder:
        return None
    from chunkwright.storage.remote.bucket import Bucket

    bucket = Bucket(location)
    if (head := bucket.excerpt("", [(0, HEAD_NBYTES)])) is None:
        return None
    return BlockCache(StoredValue(bucket, "", head), head.parts[0])
