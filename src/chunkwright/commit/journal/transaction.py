"""Transactions on one file, which a format's library changes through an `OverlaidFile`."""

import os
import weakref
from abc import abstractmethod
from contextlib import ExitStack, suppress
from typing import Generic, Protocol, TypeVar

from chunkwright.commit.journal.journal import Custody, FileClaim, claim_file, mark_as_ours
from chunkwright.commit.journal.overlay import OverlaidFile
from chunkwright.commit.publish import NewFile
from chunkwright.errors import Error, FileError
from chunkwright.model.messages import file_error
from chunkwright.model.transaction import Transaction
from chunkwright.system import disk, process, signals


class Anchor(Protocol):
    """The header from which a format finds all else in its file, such as HDF5's superblock."""

    @property
    def offset(self) -> int: ...


A = TypeVar("A", bound=Anchor)


class JournalTransaction(Transaction, Generic[A]):
    """Changes to a file. A new one appears by a rename, and later commits go through its journal.

    A commit that fails is rolled back, or else closes the file. Dropping the transaction, or
    leaving the interpreter, rolls back.
    """

    _anchor: A
    _must_close = False
    """The library leaves a whole file only when it closes it, so each commit opens it again."""
    _merge_writes = True
    """Neighbouring writes may be applied as one."""

    def __init__(self, location: str, *, durable: bool, new: bool, overwrite: bool) -> None:
        self.location, self._path = location, os.path.realpath(location)
        self._new: NewFile | None = None
        self._owner = process.Owner()
        self._handles, claims = ExitStack(), ExitStack()
        self._finalizer = weakref.finalize(self, _let_go, self._handles, claims, self._owner)
        try:
            with signals.deferred:
                if new:
                    output = NewFile(location, overwrite=overwrite, durable=durable)
                    self._new = claims.enter_context(output)
                    marks = mark_as_ours(output.path, location, claims)
                    claim = FileClaim(output.descriptor, marks, output.journal)
                else:
                    claim = claim_file(self._path, location, claims, durable=durable)
                    claim.journal.recover(claim.data, claim.marks)
                self._claim, self._custody = claim, Custody(claim, self._path, location)
                self._attach(0 if new else os.fstat(claim.data).st_size)
        except BaseException as error:
            self._finalizer()
            if isinstance(error, OSError):
                raise file_error(error, f"write {error.filename or location!r}") from None
            raise

    @property
    def path(self) -> str:
        """Where the bytes are now: a new file lies aside until its first commit."""
        return self._new.path if self._new else self._path

    @property
    def closed(self) -> bool:
        return not self._owner.is_current or not self._finalizer.alive

    def hide_partial_commits(self, *, overwrites: bool) -> None:
        self._claim.journal.hides_commits = True

    @abstractmethod
    def _open_library(self, view: OverlaidFile) -> None:
        """Open the library on `view`, and give `_handles` the way to close it."""

    @abstractmethod
    def _flush(self, *, closing: bool) -> None:
        """Have the library write all that it holds."""

    @abstractmethod
    def _committed_anchor(self, nbytes: int) -> A:
        """Read the anchor on disk. Raise if the file may not be changed."""

    @abstractmethod
    def _staged_anchor(self) -> A:
        """Read the anchor that the library has written."""

    @abstractmethod
    def _write_commit(self, old: A, new: A) -> bool:
        """Give the journal the staged writes, in the format's order. False if there are none."""

    def _commit(self, *, last: bool) -> None:
        with signals.deferred:
            if last:
                self._store(closing=True)
                return
            try:
                self._store(closing=self._must_close)
                if self._must_close:
                    self._attach(self._view.nbytes)
                else:
                    self._begin()
            except BaseException:
                if self._claim.journal.recorded and not self._new:
                    self._finalizer()
                else:
                    with suppress(Error):
                        self.rollback()
                raise

    def _rollback(self) -> None:
        with signals.deferred:
            try:
                self._attach(self._view.committed_nbytes)
            except BaseException:
                self._finalizer()
                raise

    def _release(self) -> None:
        with signals.deferred:
            self._finalizer()

    def _attach(self, nbytes: int) -> None:
        """Open the library afresh on the first `nbytes`, which are committed."""
        self._handles.close()
        data, _, journal = self._claim
        self._view = view = OverlaidFile(data, nbytes, writable=True, durable=journal.durable)
        view.committed_nbytes, view.custody = nbytes, self._custody
        self._handles.callback(view.detach)
        self._custody.check_bytes()
        if not self._new:
            self._anchor = self._committed_anchor(nbytes)
            self._begin()
            journal.begin(data, nbytes, self._anchor.offset)
        # Until here, what lay past `nbytes` may have been another program's.
        self._handles.callback(_drop_tail, view, self._claim, self._custody, self._owner)
        self._open_library(view)

    def _begin(self) -> None:
        self._view.begin(self._claim.journal.descriptor, merge=self._merge_writes)

    def _store(self, *, closing: bool) -> None:
        self._flush(closing=closing)
        view, journal = self._view, self._claim.journal
        try:
            anchor = self._staged_anchor()
            if self._new:
                self._publish(self._new, anchor, last=closing)
            elif not self._write_commit(self._anchor, anchor):
                self._custody.check_bytes()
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
        view.committed_nbytes, self._anchor = view.nbytes, anchor
        journal.trim()
        self._custody.check_names()

    def _publish(self, output: NewFile, anchor: A, *, last: bool) -> None:
        self._fit()
        try:
            output.publish()
        finally:
            if output.published:
                self._new, self._view.committed_nbytes = None, self._view.nbytes
        if not last:
            output.journal.begin(output.descriptor, self._view.nbytes, anchor.offset)

    def _fit(self) -> None:
        """Give a new file the length that the library takes it to have."""
        with self._custody.changing():
            if os.fstat(self._claim.data).st_size != self._view.nbytes:
                disk.truncate(self._claim.data, self._view.nbytes)


def _drop_tail(
    view: OverlaidFile, claim: FileClaim, custody: Custody, owner: process.Owner
) -> None:
    if not owner.is_current:
        return
    # A commit that is recorded needs its appended bytes. Those of none are harmless if they stay.
    with suppress(OSError):
        if not (view.committed_nbytes and claim.journal.recorded):
            with custody.changing():
                claim.journal.abandon(claim.data, view.committed_nbytes)


def _let_go(handles: ExitStack, claims: ExitStack, owner: process.Owner) -> None:
    with signals.deferred:
        handles.close()
        if owner.is_current:
            claims.close()
