"""An HDF5 file that is open for reading, on one whole commit."""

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
from chunkwright.formats.hdf5.file.base import Guard, Hdf5File, open_view
from chunkwright.formats.hdf5.libhdf5.native import close_native, open_native
from chunkwright.model.messages import file_error
from chunkwright.storage.file import LocalFile
from chunkwright.system import locks, signals

_ATTEMPTS = 50


class ReadingFile(Hdf5File):
    """It stays with the file that it opened, even if another takes the name."""

    writable = False

    def __init__(self, location: str) -> None:
        self.location = location
        self._attached = False
        self._stock: h5py.File | None = None
        self._closer: weakref.finalize[..., ReadingFile] | None = None
        self._swmr = False
        self._name, self._path, descriptor = _open(location)
        self._file = LocalFile(descriptor, location)
        try:
            locks.share(descriptor, location)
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
        if self._stock is None and self.bytes and locks.names(self._name, self._file.fileno()):
            self._stock = open_native(self._name, self._watch.state, swmr=self._swmr, needed=True)
        if self._stock is not None:
            return self._stock
        raise UnsupportedError(
            f"cannot follow external links or virtual datasets out of {self.location!r}: it was "
            "moved, awaits `chunkwright recover`, or is open elsewhere in this process as it was "
            "before a change. Close its other handles, and open it again."
        )

    def close(self, *, commit: bool = False) -> None:
        self._detach()
        self._file.close()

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
        descriptor = self._file.fileno()
        if not stat.S_ISREG(watch.status.st_mode):
            raise FormatError(f"{self.location!r} is not a regular file. Name an HDF5 file.")
        nbytes = self._file.nbytes  # A commit may have ended just as the watch began.
        if unapplied := watch.unapplied():
            view = OverlaidFile(descriptor, unapplied[1], writable=False)
            view.lay_over(watch.journal, unapplied[0])
            self.bytes = None
            self._open_view(view)
            return
        found = superblock.read_from(descriptor, nbytes, self.location)
        if found.flagged and not found.swmr:
            raise superblock.flagged_error(self.location, found)
        self.bytes, self._swmr = self._file, found.swmr
        if not self._open_native(watch):
            view = OverlaidFile(descriptor, nbytes, writable=False)
            if found.swmr:
                view.nbytes = 2**60  # The writer may point us past any end that we have seen.
                view.write_at(found.offset, found.unflagged(view.nbytes))
            self._open_view(view)

    def _open_native(self, watch: Watch) -> bool:
        try:
            h5 = open_native(self._name, watch.state, swmr=self._swmr)
        except OSError:
            if locks.names(self._name, self._file.fileno()):
                raise
            return False
        if h5 is None:
            return False
        if not locks.names(self._name, self._file.fileno()):
            h5.close()
            return False
        self.h5, self.native, self._guard = h5, True, nullcontext()
        self._attached = True
        return True

    def _open_view(self, view: OverlaidFile) -> None:
        self.native, self._guard = False, Guard(view, self.location, "read")
        with self._guard:
            access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
            self.h5 = open_view(view, self._path, h5py.h5f.ACC_RDONLY, access)
            self._attached = True
            self._closer = weakref.finalize(self, _close_view, self.h5, view)

    def _detach(self) -> None:
        attached, self._attached = self._attached, False
        if self._closer is not None:
            self._closer()
        if self._stock is not None:
            self._stock.close()
            self._stock = None
        if attached and self.native:
            close_native(self.h5)


def _close_view(h5: h5py.File, view: OverlaidFile) -> None:
    with signals.deferred:
        h5.close()
        view.detach()


def _open(location: str) -> tuple[str, str, int]:
    """The absolute name, the path beside which a journal would lie, and a descriptor."""
    flags = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe must not hang.
    try:
        path = location if location.startswith("/") else f"{os.getcwd()}/{location}"
        try:
            return path, path, os.open(path, flags | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        return path, os.path.realpath(path), os.open(path, flags)
    except OSError as error:
        raise file_error(error, f"read {location!r}") from None
