"""HDF5 files that are open for reading: any byte source, or a path on one whole commit."""

import errno
import os
import stat
import weakref
from contextlib import AbstractContextManager, nullcontext

import h5py

from chunkwright.commit.journal.overlay import OverlaidFile
from chunkwright.commit.journal.watch import Watch, tidy
from chunkwright.errors import BusyError, Error, FormatError, UnsupportedError
from chunkwright.formats.hdf5.file import superblock
from chunkwright.formats.hdf5.file.base import Guard, Hdf5File, open_view, out_of_reach
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.formats.hdf5.libhdf5.native import close_native, open_native
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import file_error, file_errors
from chunkwright.storage.file import LocalFile
from chunkwright.system import locks, signals

_ATTEMPTS = 50
_OPEN_BY_PATH = "Put it on a disk with the files that it names, and open it by its path."


class SourceFile(Hdf5File):
    """HDF5 in a byte source, which it owns once it is open. It reaches no other file."""

    has_neighbours = False
    _guard: Guard
    _spoilt: bool

    def __init__(self, source: ByteSource) -> None:
        self.location, self.bytes, self._source = source.location, source, source
        self._attach()

    def stale(self) -> bool:
        """A failed request leaves libhdf5 with zeros, so the read after it must start afresh."""
        if not self._guard.has_raised:
            return False
        # The read that failed asks first, and is not to be repeated: its requests have been.
        was_spoilt, self._spoilt = self._spoilt, True
        return was_spoilt

    def refresh(self) -> None:
        close_old = self._closer
        self._attach()
        close_old()

    def native_reader(self) -> h5py.File:
        raise out_of_reach(self.location, _OPEN_BY_PATH)

    def close(self, *, commit: bool = False) -> None:
        """Raise a failure that no guard has. Whatever seemed to be damage came from that."""
        try:
            if self._closer.alive and self._guard.view.failure and not self._guard.has_raised:
                self._guard.check()
        finally:
            self._closer()
            self._source.close()

    def _attach(self) -> None:
        view = _SourceView(self._source, _readable_superblock(self._source))
        guard = Guard(view, self.location, "read", _OPEN_BY_PATH)
        try:
            with guard:
                opened = _open_view(self, view, self.location)
        except LIBRARY_ERRORS as error:
            if isinstance(error, Error):
                raise
            raise superblock.damaged(self.location, error) from None
        (self.h5, self._closer), self._guard, self._spoilt = opened, guard, False


class ReadingFile(Hdf5File):
    """HDF5 at a path. It stays with the file that it opened, even if another takes the name."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._attached = False
        self._closer: weakref.finalize[..., Hdf5File] | None = None
        self._swmr = False
        self._open_by_name()
        if not self._has_its_name():  # It may have been a copy that stood in during a commit.
            self.close()
            self._open_by_name()

    def _open_by_name(self) -> None:
        self._name, self._path, descriptor = _open(self.location)
        self._file = LocalFile(descriptor, self.location)
        try:
            locks.share(descriptor, self.location)
            self.refresh()
        except BaseException:
            self.close()
            raise

    def stale(self) -> bool:
        # Another program's SWMR writer never changes what it has shown.
        return not self._attached or (not self._swmr and self._watch.stale())

    def block_commits(self) -> AbstractContextManager[None]:
        return locks.holding_off_commits(self._path)

    def refresh(self) -> None:
        try:
            if self._attach(patient=False):
                return
            with self.block_commits():
                if any(self._attach(patient=True) for _ in range(_ATTEMPTS)):
                    return
        except OSError as error:
            raise file_error(error, f"read {error.filename or self.location!r}") from None
        raise BusyError(
            errno.EAGAIN,
            f"cannot read {self.location!r}: another program keeps changing it. Wait for that "
            "program to end.",
        )

    def native_reader(self) -> h5py.File:
        if self.native:
            return self.h5
        if self._native_reader is None and self.bytes and self._has_its_name():
            self._native_reader = open_native(
                self._name, self._watch.state, swmr=self._swmr, needed=True
            )
        if self._native_reader is not None:
            return self._native_reader
        raise UnsupportedError(
            f"cannot follow external links or virtual datasets out of {self.location!r}: it was "
            "moved, awaits `chunkwright recover`, or is open elsewhere in this process as it was "
            "before a change. Close its other handles, and open it again."
        )

    def close(self, *, commit: bool = False) -> None:
        self._detach()
        self._file.close()

    def _has_its_name(self) -> bool:
        return locks.names(self._name, self._file.fileno())

    def _attach(self, *, patient: bool) -> bool:
        """Open the present state. False if it changed meanwhile."""
        self._detach()
        watch = Watch(self._path, self._file.fileno())
        if watch.begun and tidy(self._path, self.location):
            watch = Watch(self._path, self._file.fileno())
        if not patient and watch.recorded:
            return False  # A live writer applies its commit sooner than we could check it.
        self._watch, self._swmr = watch, False
        try:
            self._open_state(watch)
        except Exception as error:
            if watch.stale():
                return False
            if isinstance(error, Error):
                raise
            if isinstance(error, OSError) and error.errno:
                raise file_error(error, f"read {self.location!r}") from None
            raise superblock.damaged(self.location, error) from None
        return not self.stale()

    def _open_state(self, watch: Watch) -> None:
        if not stat.S_ISREG(watch.status.st_mode):
            raise FormatError(f"{self.location!r} is not a regular file. Name an HDF5 file.")
        if unapplied := watch.unapplied():
            view = OverlaidFile(self._file.fileno(), unapplied[1], writable=False)
            view.lay_over(watch.journal, unapplied[0])
            self.bytes = None
            self._open_view(view)
            return
        found = _readable_superblock(self._file)
        self.bytes, self._swmr = self._file, found.swmr
        if not self._open_native(watch):
            self._open_view(_SourceView(self._file, found))

    def _open_native(self, watch: Watch) -> bool:
        try:
            h5 = open_native(self._name, watch.state, swmr=self._swmr)
        except OSError:
            if self._has_its_name():
                raise
            return False
        if h5 is None:
            return False
        if not self._has_its_name():
            h5.close()
            return False
        self.h5, self.native, self._guard = h5, True, nullcontext()
        self._attached = True
        return True

    def _open_view(self, view: OverlaidFile) -> None:
        self.native, self._guard = False, Guard(view, self.location, "read")
        with self._guard:
            self.h5, self._closer = _open_view(self, view, self._path)
            self._attached = True

    def _detach(self) -> None:
        attached, self._attached = self._attached, False
        if self._closer is not None:
            self._closer()
        self._close_native_reader()
        if attached and self.native:
            close_native(self.h5)


class _SourceView(OverlaidFile):
    """A byte source as the file object that libhdf5 reads."""

    def __init__(self, source: ByteSource, found: superblock.Superblock) -> None:
        super().__init__(-1, source.nbytes, writable=False)
        self._source, self._growing = source, found.swmr
        if found.swmr:
            self.nbytes = 2**60  # The writer may point us past any end that we have seen.
            self.write_at(found.offset, found.unflagged(self.nbytes))

    def _read_data(self, offset: int, out: memoryview) -> None:
        """What lies past the end reads as zeros, as libhdf5 expects."""
        end = self._source.nbytes if self._growing else self.nbytes
        count = min(len(out), max(end - offset, 0))
        self._source.read_into(offset, out[:count])
        out[count:] = bytes(len(out) - count)


def _readable_superblock(source: ByteSource) -> superblock.Superblock:
    found = superblock.find_whole(source.read, source.nbytes, source.location)
    if found.flagged and not found.swmr:
        raise superblock.flagged_error(source.location, found)
    return found


def _open_view(
    owner: Hdf5File, view: OverlaidFile, name: str
) -> "tuple[h5py.File, weakref.finalize[..., Hdf5File]]":
    """Open HDF5 on `view`, and give what closes it: when called, or when `owner` is dropped."""
    h5 = open_view(view, name, h5py.h5f.ACC_RDONLY, h5py.h5p.create(h5py.h5p.FILE_ACCESS))
    return h5, weakref.finalize(owner, _close_view, h5, view)


def _close_view(h5: h5py.File, view: OverlaidFile) -> None:
    with signals.deferred:
        h5.close()
        view.detach()


def _open(location: str) -> tuple[str, str, int]:
    """The absolute name, the path beside which a journal would lie, and a descriptor."""
    flags = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe must not hang.
    with file_errors(f"read {location!r}"):
        path = location if location.startswith("/") else f"{os.getcwd()}/{location}"
        try:
            return path, path, os.open(path, flags | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        return path, os.path.realpath(path), os.open(path, flags)
