"""A file, or objects in a bucket, for values that rest between two passes."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from chunkwright.errors import FileError, MissingFileError, OptionError
from chunkwright.model.bytes import Range
from chunkwright.model.messages import file_errors, warn
from chunkwright.model.types import Buffer, Shape, Values
from chunkwright.model.units import KiB, MiB, format_size
from chunkwright.storage.file import LocalFile
from chunkwright.storage.keys import KeyStore, Parts
from chunkwright.storage.locations import Url, is_remote
from chunkwright.system import disk

_SEGMENTS_AT_ONCE = 16
_LEAST_SEGMENT_NBYTES = 64 * KiB
_MOST_SEGMENT_NBYTES = 8 * MiB


_local_folder: ContextVar[str | None] = ContextVar("local_folder", default=None)


@contextmanager
def using_local_folder(place: str | None) -> Iterator[None]:
    """Have `local_folder` give `place` in this thread, if that is a path."""
    token = _local_folder.set(None if place is None or is_remote(place) else place)
    try:
        yield
    finally:
        _local_folder.reset(token)


def local_folder() -> str:
    """Where bytes wait that are bound for somewhere else than this machine."""
    import tempfile

    return _local_folder.get() or tempfile.gettempdir()


class ScratchFile(LocalFile):
    """A local file that can also be written by offset."""

    tag: bytes | None = None
    """Random bytes that no values begin with, if the file is this process's alone."""

    @classmethod
    def create(cls, folder: str, nbytes: int) -> "ScratchFile":
        """Make one with no name, so that it vanishes with the process however that ends."""
        import tempfile

        check_room(folder, nbytes)
        with (
            file_errors(f"make a scratch file in {folder!r}"),
            tempfile.TemporaryFile(dir=folder, prefix=".chunkwright-") as file,
        ):
            made = cls(os.dup(file.fileno()), folder)
        made.tag = os.urandom(16)
        return made

    @classmethod
    def shared(cls, path: str) -> "ScratchFile":
        """Open one that another process has made, for the workers of a cluster."""
        try:
            return cls(os.open(path, os.O_RDWR), os.path.dirname(path))
        except FileNotFoundError:
            raise FileError(
                f"a worker cannot see the scratch file {path!r}. As scratch, name a folder that "
                "all workers share, or a URL in object storage."
            ) from None

    def discard(self, offset: int, nbytes: int) -> None:
        """Free a range. What is still in the page cache then never has to reach the disk."""
        disk.punch_hole(self.fileno(), offset, nbytes)

    def write(self, offset: int, data: memoryview) -> None:
        with file_errors(f"write the scratch file in {self.location!r}"):
            disk.write(self.fileno(), offset, data)


class ScratchObjects:
    """Streams of bytes in object storage, each cut into objects of one size. It pickles."""

    def __init__(self, store: KeyStore, batch_nbytes: int) -> None:
        """About `batch_nbytes` are in flight at a time."""
        self._store = store
        nbytes = batch_nbytes // _SEGMENTS_AT_ONCE
        self.segment_nbytes = min(max(nbytes, _LEAST_SEGMENT_NBYTES), _MOST_SEGMENT_NBYTES)

    def write(self, stream: Shape, runs: Iterable[bytes]) -> None:
        """Write a whole stream. Doing so again does no harm."""
        batch: list[tuple[str, Parts | None]] = []
        for number, segment in enumerate(self._segments(runs)):
            batch.append((_key(stream, number), [segment]))
            if len(batch) == _SEGMENTS_AT_ONCE:
                self._store.put_many(batch)
                batch.clear()
        self._store.put_many(batch)

    def read(self, wanted: Iterable[tuple[Shape, int, Values]]) -> Iterator[tuple[Values, Buffer]]:
        """For each array, the bytes that would fill it from an offset in a stream."""
        batch, nbytes = [], 0
        for each in wanted:
            batch.append(each)
            nbytes += each[2].nbytes
            if nbytes >= _SEGMENTS_AT_ONCE * self.segment_nbytes:
                yield from self._read_batch(batch)
                batch, nbytes = [], 0
        yield from self._read_batch(batch)

    def _segments(self, runs: Iterable[bytes]) -> Iterator[bytes]:
        step, pending = self.segment_nbytes, bytearray()
        for run in runs:
            pending += run
            while len(pending) >= step:
                yield bytes(memoryview(pending)[:step])
                del pending[:step]
        if pending:
            yield bytes(pending)

    def _read_batch(
        self, batch: list[tuple[Shape, int, Values]]
    ) -> Iterator[tuple[Values, Buffer]]:
        requests = [list(self._ranges(stream, at, cells.nbytes)) for stream, at, cells in batch]
        replies = iter(self._store.excerpts([each for some in requests for each in some]))
        for (_, _, cells), some in zip(batch, requests, strict=True):
            found = [next(replies) for _ in some]
            part = b"".join(each.parts[0] for each in found if each)
            if len(part) != cells.nbytes:
                raise FileError(
                    f"some scratch objects in {self._store.location!r} have gone. See that no "
                    "other program or lifecycle rule deletes them, and run this again."
                )
            yield cells, part

    def _ranges(self, stream: Shape, offset: int, nbytes: int) -> Iterator[tuple[str, list[Range]]]:
        step, end = self.segment_nbytes, offset + nbytes
        for number in range(offset // step, -(-end // step)):
            start, stop = max(offset - number * step, 0), min(end - number * step, step)
            yield _key(stream, number), [(start, stop - start)]


Scratch: TypeAlias = ScratchFile | ScratchObjects


@contextmanager
def new_scratch(place: str, nbytes: int, batch_nbytes: int) -> Iterator[Scratch]:
    """Room for `nbytes` in a folder or under a URL, which is gone when the block ends."""
    if not is_remote(place):
        with closing(ScratchFile.create(place, nbytes)) as file:
            yield file
        return
    from chunkwright.storage.remote.bucket import Bucket

    store = Bucket(place).within(f".chunkwright-{os.urandom(16).hex()}.scratch")
    try:
        yield ScratchObjects(store, batch_nbytes)
    finally:
        try:
            store.clear("")
        except FileError as error:
            warn(f"any scratch objects in {store.location!r} are left for you to delete: {error}")


def check_place(place: str, *, try_it: bool) -> None:
    """Refuse, before any work, a place that cannot take scratch.

    Trying a bucket also loads its client, which is then in memory when the budget is shared out.
    """
    if is_remote(place) and not (isinstance(place, Url) and not place.is_web):
        raise OptionError(
            f"{place!r} cannot be scratch. Name a folder, or an s3://, gs:// or az:// URL."
        )
    if not (is_remote(place) or os.path.isdir(place)):
        raise MissingFileError(
            errno.ENOENT,
            f"the scratch folder {place!r} is not there. Name a local or mounted one, or a URL.",
        )
    if try_it and is_remote(place):
        with new_scratch(place, 0, 0) as objects:
            assert isinstance(objects, ScratchObjects)
            objects.write((), [b"?"])


def _key(stream: Shape, number: int) -> str:
    return f"{'.'.join(map(str, stream))}-{number}"


def check_room(folder: str, nbytes: int) -> None:
    with file_errors(f"use {folder!r} for scratch"):
        free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise FileError(
            f"two passes need {format_size(nbytes)} of scratch space, and {folder!r} has "
            f"{format_size(free)} free. Name another folder as scratch, or allow more memory."
        )
