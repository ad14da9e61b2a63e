"""The bytes of the file at a location of any kind."""

import errno
import io

from chunkwright.errors import ClosedError, MissingFileError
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
    remedy = "Check the URL"
    if isinstance(location, Url) and location.is_web and "*" in location:
        remedy = "A web server cannot list its files, so name each one in place of a pattern"
    elif "/dodsC/" in location or "/opendap/" in location.lower():
        remedy = "OPeNDAP serves no files, so give the server's download address"
    return MissingFileError(errno.ENOENT, f"there is no file at {location!r}. {remedy}.")


def open_remote(location: str) -> ByteSource | None:
    """A file object, or the object at a URL as it is now. None if there is no single object."""
    if isinstance(location, OpenFile):
        # Only a BytesIO is sure to keep its position where a fork makes a copy of it.
        if not (location.owner.is_current or isinstance(location.stream, io.BytesIO)):
            raise ClosedError(f"{location} belongs to another process. Give a path or a URL.")
        return FileObject(location.stream, location)
    if not isinstance(location, Url) or location.names_folder:
        return None
    from chunkwright.storage.remote.bucket import Bucket

    bucket = Bucket(location)
    if (head := bucket.excerpt("", [(0, HEAD_NBYTES)])) is None:
        return None
    return BlockCache(StoredValue(bucket, "", head), head.parts[0])
