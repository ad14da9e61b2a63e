"""An HDF5 file that is open for writing, and so always in a transaction."""

import os
import weakref
from contextlib import ExitStack, suppress

import h5py
from h5py import h5f, h5p

from chunkwright.commit.journal.claim import Custody, FileClaim
from chunkwright.commit.journal.overlay import OverlaidFile
from chunkwright.commit.journal.record import Extent
from chunkwright.commit.publish import NewFile
from chunkwright.errors import DataError, Error, FileError, UnsupportedError
from chunkwright.formats.hdf5.file import superblock, write_order
from chunkwright.formats.hdf5.file.base import Guard, Hdf5File, open_view
from chunkwright.formats.hdf5.libhdf5.native import open_native
from chunkwright.model.messages import file_error
from chunkwright.model.transaction import Transaction
from chunkwright.model.types import Buffer
from chunkwright.system import disk, process, signals


class WritingFile(Transaction, Hdf5File):
    """An HDF5 file whose changes go through a journal.

    A commit that fails is rolled back, or else closes the file. Dropping the file, or leaving
    the interpreter, rolls back.
    """

    writable = True

    def __init__(
        self,
        location: str,
        update: FileClaim,
        cleanup: ExitStack,
        *,
        libver: tuple[int, int],
        appending: bool,
        new: tuple[NewFile, h5p.PropFCID] | None = None,
    ) -> None:
        """Take over `cleanup`, which lets go of `update` and of the new file."""
        self.location = location
        self.appending = appending
        """Other programs may read on through a commit. Clear it for one that does not append."""
        self._log = appending
        self._update = update
        self._libver = libver
        self._new = new
        self._path = os.path.realpath(location)
        self._owner = process.Owner()
        self._native_reader: h5py.File | None = None
        self._handles = ExitStack()
        self._finalizer = weakref.finalize(self, _let_go, self._handles, cleanup, self._owner)
        try:
            self._custody = Custody(update, self._path, location)
            self._attach(0 if new else os.fstat(update.data).st_size)
        except BaseException:
            self._finalizer()
            raise

    @property
    def path(self) -> str:
        """Where the bytes are now: a new file lies aside until its first commit."""
        return self._new[0].path if self._new else self._path

    def native_reader(self) -> h5py.File:
        if self._new:  # It has no commit yet, but neither has it anything to hide.
            self._close_native_reader()
            with self.guard():
                self.h5.flush()
            self._fit()
        if self._native_reader is None:
            self._native_reader = open_native(self.path, object(), needed=True)
            if self._native_reader is None:
                raise UnsupportedError(
                    f"cannot follow external links or virtual datasets out of {self.location!r} "
                    "while this process has other handles on it. Close them."
                )
        return self._native_reader

    def write_user_block(self, data: Buffer) -> None:
        if len(data) > self._view.signature_offset:
            raise DataError(
                f"{len(data):,} bytes do not fit the user block of {self.location!r}, which has "
                f"{self._view.signature_offset:,}."
            )
        if data:
            with self.guard():
                self._view.write_at(0, bytes(data))

    @property
    def closed(self) -> bool:
        return not self._owner.is_current or not self._finalizer.alive

    def _commit(self, *, last: bool) -> None:
        with signals.deferred:
            if last:
                self._store(closing=True)
                return
            try:
                # HDF5 puts its records of free space in order only as it closes a file.
                persistent = self.h5.id.get_create_plist().get_file_space_strategy()[1]
                self._store(closing=persistent)
                if persistent:
                    self._attach(self._view.nbytes)
                else:
                    self._begin(self._view)
            except BaseException:
                if self._update.journal.recorded and not self._new:
                    self._finalizer()
                else:
                    with suppress(Error):
                        self.rollback()
                raise

    def _rollback(self) -> None:
        with signals.deferred:
            try:
                self._close_native_reader()
                nbytes = self._view.committed_nbytes
                self._handles.close()
                self._attach(nbytes)
            except BaseException:
                self._finalizer()
                raise

    def _release(self) -> None:
        with signals.deferred:
            self._close_native_reader()
            self._finalizer()

    def _attach(self, nbytes: int) -> None:
        """Open HDF5 on the first `nbytes`, which are committed."""
        self._handles.close()
        data, _, journal = self._update
        self._view = view = OverlaidFile(data, nbytes, writable=True, durable=journal.durable)
        view.committed_nbytes, view.custody = nbytes, self._custody
        self._guard = Guard(view, self.location, "write")
        self._handles.callback(view.detach)
        try:
            self._custody.check_bytes()
            if not self._new:
                self._superblock = superblock.read_from(data, nbytes, self.location)
                if self._superblock.flagged:
                    raise superblock.flagged_error(self.location, self._superblock)
                self._begin(view)
                journal.begin(data, nbytes, self._superblock.offset)
            # Until here, what lay past `nbytes` may have been another program's.
            self._handles.callback(_drop_tail, view, self._update, self._custody, self._owner)
            flags, fcpl = (h5f.ACC_TRUNC, self._new[1]) if self._new else (h5f.ACC_RDWR, None)
            with self._guard:
                h5 = open_view(view, self._path, flags, self._access(), fcpl)
                self.h5 = h5
                self._handles.callback(_abandon, h5, view)
                len(h5)  # Unlike a reader, a writer has not looked at the root group yet.
        except (OSError, KeyError, RuntimeError) as error:
            if isinstance(error, OSError) and (isinstance(error, Error) or error.errno):
                raise file_error(error, f"write {self.location!r}") from None
            raise superblock.damaged(self.location, error) from None

    def _begin(self, view: OverlaidFile) -> None:
        view.begin(self._update.journal.descriptor, merge=not self._log)

    def _access(self) -> h5p.PropFAID:
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_libver_bounds(*self._libver)
        # A chunk cache is written out whenever Python drops its array, where no guard may be.
        # It would also send a whole chunk to the journal for one appended value.
        access.set_cache(0, 0, 0, 1.0)
        return access

    def _store(self, *, closing: bool) -> None:
        self._close_native_reader()
        with self.guard():
            if closing:
                self.h5.close()
            else:
                self.h5.flush()
        view, journal = self._view, self._update.journal
        try:
            found = superblock.find(view.read_at, view.nbytes, self.location)
            self._custody.check_bytes()
            if self._new:
                self._publish(self._new[0], found, last=closing)
            elif not self._write_commit(found):
                return
        except OSError as error:
            failure = file_error(error, f"commit to {self.location!r}")
            if journal.recorded and not self._new:
                raise FileError(
                    failure.errno,
                    f"{failure} The handle is closed. Keep {journal.path!r} with the file: the "
                    "next open finishes this commit, or drops it whole.",
                ) from None
            raise failure from None
        view.committed_nbytes, self._superblock = view.nbytes, found
        self._custody.check_names()

    def _publish(self, aside: NewFile, found: superblock.Superblock, *, last: bool) -> None:
        self._fit()
        try:
            aside.publish()
        finally:
            if aside.published:
                self._new, self._view.committed_nbytes = None, self._view.nbytes
        if not last:
            aside.journal.begin(aside.descriptor, self._view.nbytes, found.offset)

    def _write_commit(self, new: superblock.Superblock) -> bool:
        """False if nothing has changed."""
        (data, marks, journal), view, old = self._update, self._view, self._superblock
        staged = write_order.without(view.overlay.within(0, view.nbytes), new)
        extents = write_order.changed(staged, journal.descriptor, data)
        if not extents and new == old and os.fstat(data).st_size == view.committed_nbytes:
            view.nbytes = view.committed_nbytes  # Bytes past HDF5's own end stay too.
            return False
        self._custody.check_names()
        guard = None if self.appending and self._log else old.guarded()
        disk.write(journal.descriptor, view.overlay.end, new.raw + (guard or b""))
        final = Extent(new.offset, len(new.raw), view.overlay.end)
        if guard:
            extents = [final._replace(source=final.source + final.nbytes), *extents, final]
        else:
            if self._log:
                extents = write_order.for_appends(extents, journal.descriptor)
            # Readers refuse addresses past the superblock's end.
            extents.insert(0 if new.end >= old.end else len(extents), final)
        with self._custody.changing():
            journal.commit(data, marks, extents, view.nbytes, end=final.source + 2 * final.nbytes)
        return True

    def _fit(self) -> None:
        with self._custody.changing():
            if os.fstat(self._update.data).st_size != self._view.nbytes:
                disk.truncate(self._update.data, self._view.nbytes)

    def _close_native_reader(self) -> None:
        if self._native_reader is not None:
            self._native_reader.close()
            self._native_reader = None


def _abandon(h5: h5py.File, view: OverlaidFile) -> None:
    view.divert()
    with suppress(Exception):  # After a failed read, HDF5 may not like what it finds.
        h5.close()


def _drop_tail(
    view: OverlaidFile, update: FileClaim, custody: Custody, owner: process.Owner
) -> None:
    if not owner.is_current:
        return
    # A commit that is recorded needs its appended bytes. Those of none are harmless if they stay.
    with suppress(OSError):
        if not (view.committed_nbytes and update.journal.recorded):
            with custody.changing():
                update.journal.abandon(update.data, view.committed_nbytes)


def _let_go(handles: ExitStack, cleanup: ExitStack, owner: process.Owner) -> None:
    with signals.deferred:
        handles.close()
        if owner.is_current:
            cleanup.close()
