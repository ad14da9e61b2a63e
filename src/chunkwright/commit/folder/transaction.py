"""Stores in a folder: reading one commit, making the next, and recovery.

An update is staged and recorded. A new store is a draft that appears by one rename, and is
updated from then on.
"""

import errno
import os
import time
from contextlib import AbstractContextManager, ExitStack, closing, suppress

from chunkwright.commit.folder.record import has_work
from chunkwright.commit.folder.staging import (
    CommittedFolder,
    StagedFolder,
    folder_generation,
    is_abandoned,
    recover_folder,
)
from chunkwright.commit.publish import NewFolder, exists_already
from chunkwright.commit.sidecars import staging_path
from chunkwright.commit.store import OpenStore, StoreFormat, StoreTransaction
from chunkwright.errors import BusyError, ExistsError, FileError, FormatError
from chunkwright.model.messages import file_error, file_errors, warn
from chunkwright.storage.folder import DraftFolder, Folder
from chunkwright.storage.keys import WORK, under
from chunkwright.system import disk, locks, process

_CLAIM_SECONDS = 0.1
"""Long enough for a reader to clear away what a dead writer left."""


class FolderSnapshot(OpenStore):
    """The last commit to a folder, whether or not its writer lived to carry it out."""

    store: CommittedFolder

    def __init__(self, location: str, format: StoreFormat) -> None:
        self._root, self.top = _hierarchy(location, format)
        if has_work(self._root):
            _try_to_recover(self._root, location)
        self.store = CommittedFolder(self._root, location)

    def stale(self) -> bool:
        return folder_generation(self._root) != self.store.generation

    def refresh(self) -> None:
        self.store = CommittedFolder(self._root, self.store.location)

    def block_commits(self) -> AbstractContextManager[None]:
        return locks.holding_off_commits(self._root)


class FolderTransaction(StoreTransaction):
    """Changes to a store in a folder. Dropping it, or leaving the interpreter, rolls back."""

    def __init__(
        self,
        location: str,
        format: StoreFormat,
        *,
        durable: bool,
        new: bool = False,
        overwrite: bool = False,
        resumable: bool = False,
    ) -> None:
        """With `resumable`, a new store's draft outlives a failure, and is taken up again."""
        self.location, self.new = location, new
        self._format, self._durable, self._overwrite = format, durable, overwrite
        self._cleanup = ExitStack()
        self._finalizer = process.finalize(self, self._cleanup.close)
        try:
            if new:
                self._begin_draft(resumable)
            else:
                self._begin_update(location, claimed=False)
        except BaseException:
            self._release()
            raise

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def hide_partial_commits(self, *, overwrites: bool) -> None:
        self._staged.switches = (lambda _: True) if overwrites else self._format.is_metadata

    def _begin_draft(self, resumable: bool) -> None:
        location = self.location
        self._check_replaceable(os.path.realpath(location))
        root, top = _hierarchy(location, self._format)
        self._nested = bool(top)
        outer = self._cleanup.enter_context(ExitStack())  # It is let go after the draft.
        # An empty folder, such as a fresh temporary one, holds nothing that could be lost.
        overwrite = self._overwrite or is_empty_folder(location)
        self._output = self._cleanup.enter_context(
            NewFolder(location, overwrite=overwrite, durable=self._durable, resume=resumable)
        )
        self.store = self._draft = DraftFolder(self._output.path, location, durable=self._durable)
        if top and _holds(self._output.target, self._format.node_names):
            # To replace a part of a larger store is to update that store.
            outer.enter_context(_claim(root, location))
            recover_folder(root)
        self._draft.begin()

    def _begin_update(self, path: str, *, claimed: bool) -> None:
        location, format = self.location, self._format
        root, top = _hierarchy(path, format)
        if not claimed:
            self._cleanup.enter_context(_claim(root, location))
        if not os.access(root, os.W_OK, effective_ids=True):
            raise file_error(OSError(errno.EACCES, "Permission denied"), f"write {location!r}")
        staged = StagedFolder(root, top, location, format, durable=self._durable)
        self.store = self._staged = self._cleanup.enter_context(closing(staged))
        self.top = top

    def _commit(self, *, last: bool) -> None:
        keys = sorted(self.metadata, key=self._format.writing_order)
        items = [(key, [self.metadata[key]]) for key in keys]
        if self.new:
            self.store.put_many(items)
            self._publish(last=last)
            return
        try:
            self.store.put_many(items)
            self._staged.commit()
        except BaseException:
            with suppress(OSError):
                self.rollback()  # Or the metadata would outlive the chunks that it describes.
            raise

    def _publish(self, *, last: bool) -> None:
        """Give the draft its name, and go on as an update if anything is to follow."""
        target = self._output.target
        self._check_replaceable(target)
        self.store.clear(WORK)
        self._output.publish()
        self.store, self.new = Folder(target, self.location), False
        if self._nested:
            self._cleanup.close()  # It is now updated under the lock of the store around it.
        elif last:
            return
        try:
            # A draft's lock has followed the folder through its rename.
            self._begin_update(target, claimed=not self._nested)
        except BaseException as error:
            self._release()
            if not (last and isinstance(error, FileError)):
                raise
            warn(
                f"{self.location!r} is written, but any consolidated metadata of the store around "
                f"it is now out of date: {error}"
            )

    def _rollback(self) -> None:
        if not self.new:
            self._staged.rollback()
            return
        if not self._output.published and locks.names(self._output.path, self._output.descriptor):
            with file_errors(f"roll back {self.location!r}"):
                self._output.clear()
            self._draft.begin()

    def _release(self) -> None:
        self._finalizer()

    def _check_replaceable(self, target: str) -> None:
        if not os.path.isdir(target) or is_empty_folder(target):
            return
        if not _holds(target, self._format.node_names):
            raise self._format.foreign(self.location)
        if not self._overwrite:
            raise exists_already(self.location)
        if os.path.commonpath([os.getcwd(), target]) == target:
            raise ExistsError(
                errno.EEXIST,
                f"cannot replace {self.location!r} from inside it. Leave that folder first.",
            )


def recover_store(location: str, format: StoreFormat) -> list[str]:
    """Finish or drop what a dead writer left, and return a clause for each thing done."""
    done = []
    with file_errors(f"recover {location!r}"), ExitStack() as held:
        if os.path.isdir(draft := staging_path(os.path.realpath(location))):
            held.enter_context(_claim(draft, location))
            disk.remove(draft)
            done.append("removed an unfinished new store")
        if has_work(root := _hierarchy(location, format)[0]):
            held.enter_context(_claim(root, location))
            done.append(recover_folder(root))
    return done


def _hierarchy(location: str, format: StoreFormat) -> tuple[str, str]:
    """The outermost group around a node, and the node's folder in it.

    All who open any part of a store so share one lock, one record and one consolidated listing.
    """
    root, top = os.path.realpath(location), ""
    while (parent := os.path.dirname(root)) != root and _holds(parent, format.group_names):
        root, top = parent, under(os.path.basename(root), top).rstrip("/")
    return root, top


def _claim(root: str, location: str) -> locks.Lock:
    """Become the one writer of a folder, waiting briefly for a reader that is tidying it."""
    deadline = time.monotonic() + _CLAIM_SECONDS
    while True:
        try:
            return locks.claim_folder(root, location)
        except BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        except OSError as error:
            raise file_error(error, f"write {location!r}") from None


def is_empty_folder(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return next(entries, None) is None
    return False


def _try_to_recover(root: str, location: str) -> None:
    """Recover after a dead writer, unless it may be alive or we may not write."""
    try:
        with locks.claim_folder(root, location):
            if is_abandoned(root):
                recover_folder(root)
    except FormatError:
        raise
    except OSError:
        pass


def _holds(folder: str, names: tuple[str, ...]) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in names)
