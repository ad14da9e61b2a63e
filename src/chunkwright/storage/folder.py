"""A folder as a store."""

import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from chunkwright.errors import FileError, FormatError
from chunkwright.model.bytes import Range
from chunkwright.model.messages import file_error, file_errors
from chunkwright.model.types import Buffer
from chunkwright.storage.file import file_identity
from chunkwright.storage.keys import (
    WORK,
    Excerpt,
    KeyStore,
    Parts,
    ancestors,
    checked,
    clipped,
    under,
)
from chunkwright.system import disk

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_GATHER_NBYTES = 2**20
_WRITEBACK_NBYTES = 64 * 2**10


class Folder(KeyStore):
    """Reads the files in a folder. It holds no handle, so it can be pickled and forked."""

    def __init__(self, root: str, location: str) -> None:
        self.root, self.location = root, location

    @cached_property
    def ignores_case(self) -> bool:
        parent, name = os.path.split(self.root)
        swapped = name.swapcase()
        with suppress(OSError):
            return name != swapped and os.path.samefile(self.root, f"{parent}/{swapped}")
        return False

    def path(self, key: str) -> str:
        return f"{self.root}/{checked(key)}" if key else self.root

    def get(self, key: str, limit: int) -> Buffer | None:
        found = self._read(key, None, limit)
        return found and found.parts[0]

    def get_many(self, keys: Sequence[str], limit: int) -> list[Buffer | None]:
        found = disk.read_files(tuple(map(self.path, keys)), min(limit, sys.maxsize))
        pairs = zip(keys, found, strict=True)
        return [self.get(key, limit) if each is None else each for key, each in pairs]

    def excerpt(self, key: str, ranges: Sequence[Range]) -> Excerpt | None:
        return self._read(key, ranges, 0)

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        pending = [folder]
        while pending:
            folder = pending.pop()
            for entry in self._entries(folder):
                if entry.is_dir():
                    pending.append(under(folder, entry.name))
                else:
                    yield under(folder, entry.name), _size(entry)

    def files(self, folder: str) -> dict[str, int]:
        return {entry.name: _size(entry) for entry in self._entries(folder) if not entry.is_dir()}

    def folders(self, folder: str) -> list[str]:
        return [entry.name for entry in self._entries(folder) if entry.is_dir()]

    def _open(self, key: str) -> int | None:
        return self._open_path(self.path(key))

    def _open_path(self, path: str) -> int | None:
        try:
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not hang us.
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
        if os.path.islink(path):
            # Such as an annexed file that was never fetched, which must not read as fill.
            raise FormatError(f"{path!r} is a link to a missing file. Restore it, or delete it.")
        return None

    def _read(self, key: str, ranges: Sequence[Range] | None, limit: int) -> Excerpt | None:
        try:
            if (descriptor := self._open(key)) is None:
                return None
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise FormatError(
                        f"{key!r} in {self.location!r} is not a regular file. Move it away."
                    )
                nbytes = status.st_size
                if ranges is None:
                    self._check_size(key, nbytes, limit)
                    parts = [_read_range(descriptor, 0, nbytes)]
                else:
                    found = disk.read_ranges(descriptor, tuple(ranges), nbytes)
                    parts = [
                        _read_range(descriptor, *clipped(each, nbytes)) if part is None else part
                        for each, part in zip(ranges, found, strict=True)
                    ]
            finally:
                os.close(descriptor)
        except OSError as error:
            raise file_error(error, f"read {key!r} in {self.location!r}") from None
        return Excerpt(parts, nbytes, file_identity(status))

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(self.path(folder)) as entries:
                for entry in entries:
                    if entry.name != WORK and not (entry.is_symlink() and self._loops(entry.path)):
                        yield entry
        except OSError as error:
            if error.errno not in _ABSENT:
                raise file_error(error, f"list {'/' + folder!r} in {self.location!r}") from None

    def _loops(self, link: str) -> bool:
        """Whether a link leads to a folder that a walk has passed through to reach it."""
        target = os.path.join(os.path.realpath(link), "")
        passed = (self.path(folder) for folder in ancestors(link[len(self.root) + 1 :]))
        return any(f"{os.path.realpath(path)}/".startswith(target) for path in passed)


class DraftFolder(Folder):
    """A folder that nobody reads yet. Any process may put keys, each of which appears whole.

    Keys pass through a folder with a random name, so no write succeeds in another job's draft.
    """

    def __init__(self, root: str, location: str, *, durable: bool) -> None:
        super().__init__(root, location)
        self._durable = durable
        self._own = f"{root}/{WORK}/{os.urandom(8).hex()}"

    def begin(self) -> None:
        """Get ready for keys. `root` is the caller's."""
        with file_errors(f"write {self.location!r}"):
            for path in (os.path.dirname(self._own), self._own):
                with suppress(FileExistsError):
                    disk.make_folder(path)

    def check(self) -> None:
        if not os.path.isdir(self._own):
            raise FileError(
                errno.ESTALE,
                f"cannot write {self.location!r}: another program has moved or removed the "
                f"unfinished output {self.root!r}. Run this again.",
            )

    def put(self, key: str, parts: Parts | None) -> None:
        path = self.path(key)
        try:
            if parts is None:
                self.check()
                disk.remove(path)
                return
            partial = f"{self._own}/{os.urandom(8).hex()}"
            write_file(partial, parts, early_writeback=self._durable)
            try:
                disk.rename(partial, path)
            except FileNotFoundError:
                make_parents(self.root, key)
                disk.rename(partial, path)
        except OSError as error:
            self.check()
            raise file_error(error, f"write {key!r} in {self.location!r}") from None

    def clear(self, folder: str) -> None:
        self.put(folder, None)


def write_file(path: str, parts: Parts, *, early_writeback: bool) -> None:
    """Make a new file, or leave none."""
    descriptor = disk.create(path)
    try:
        offset = 0
        for piece in _gathered(parts):
            disk.write(descriptor, offset, piece)
            offset += len(piece)
        if early_writeback and offset >= _WRITEBACK_NBYTES:
            disk.start_writeback(descriptor)
    except BaseException:
        with suppress(OSError):
            disk.remove(path)
        raise
    finally:
        os.close(descriptor)


def make_parents(root: str, key: str) -> bool:
    """Make missing folders, and say if any were. Never `root`: a draft may be abandoned."""
    paths = (f"{root}/{folder}" for folder in ancestors(key) if folder)
    missing = [path for path in paths if not os.path.isdir(path)]
    for path in reversed(missing):
        with suppress(FileExistsError):
            disk.make_folder(path)
    return bool(missing)


def _gathered(parts: Parts) -> Iterator[Buffer]:
    """Small parts joined, to spare system calls without copying a whole shard."""
    start = nbytes = 0
    for stop, part in enumerate(parts, 1):
        nbytes += len(part)
        if nbytes >= _GATHER_NBYTES or stop == len(parts):
            yield part if stop - start == 1 else b"".join(parts[start:stop])
            start, nbytes = stop, 0


def _read_range(descriptor: int, offset: int, nbytes: int) -> Buffer:
    data = disk.pread(descriptor, nbytes, offset)
    while len(data) < nbytes:
        if not (more := disk.pread(descriptor, nbytes - len(data), offset + len(data))):
            break
        data += more
    return data


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        return 0  # A link to nothing is listed, so that reading it can say so.
