"""How changes to a store begin and end, for each kind of local store."""

import errno
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from chunkwright.commit.folder.overlay import CommittedFolder, folder_generation
from chunkwright.commit.folder.record import has_work
from chunkwright.commit.folder.staging import StagedFolder, is_abandoned, recover_folder
from chunkwright.commit.publish import NewFolder
from chunkwright.errors import BusyError, Error, ExistsError, FileError, FormatError, ReadOnlyError
from chunkwright.formats.zarr.foreign_files import require_deletable
from chunkwright.formats.zarr.names import NODE_NAMES, is_metadata, writing_order
from chunkwright.model.messages import file_error, warn
from chunkwright.storage.folder import DraftFolder, Folder
from chunkwright.storage.keys import WORK, KeyStore, under
from chunkwright.system import disk, locks, process

_CLAIM_SECONDS = 0.1
"""Long enough for a reader to clear away what a dead writer left."""


class Transaction:
    """This base serves a store that is only read, and that no commit of ours changes."""

    new = False
    """The store starts empty, and appears at the first commit."""

    def __init__(self, store: KeyStore, top: str = "") -> None:
        self.store = store
        self.top = top
        """The folder of the node that was opened."""

    def check_writable(self) -> None:
        raise ReadOnlyError(f"{self.store.location!r} is open for reading. Open it with mode 'r+'.")

    def commit(self, documents: Mapping[str, bytes], *, last: bool) -> "Transaction":
        """Add the metadata, commit, and return the transaction that follows."""
        return self

    def rollback(self) -> None:
        pass

    def close(self) -> None:
        """Roll back, and let go."""
        self.store.close()

    def stale(self) -> bool:
        return False

    def refresh(self) -> None:
        pass

    def block_commits(self) -> AbstractContextManager[None]:
        return nullcontext()


class FolderReading(Transaction):
    def __init__(self, location: str) -> None:
        self._root, top = hierarchy(location)
        if has_work(self._root):
            _try_to_recover(self._root, location)
        self._commit = CommittedFolder(self._root, location)
        super().__init__(self._commit, top)

    def stale(self) -> bool:
        return folder_generation(self._root) != self._commit.generation

    def refresh(self) -> None:
        self.store = self._commit = CommittedFolder(self._root, self.store.location)

    def block_commits(self) -> AbstractContextManager[None]:
        return locks.holding_off_commits(self._root)


class FolderUpdate(Transaction):
    def __init__(self, location: str, path: str, *, durable: bool, draft: NewFolder | None) -> None:
        root, top = hierarchy(path)
        # A draft's lock has followed the folder through its rename.
        self._release = claim(root, location).release if draft is None else draft.close
        try:
            if not os.access(root, os.W_OK, effective_ids=True):
                raise file_error(OSError(errno.EACCES, "Permission denied"), f"write {location!r}")
            self._staged = StagedFolder(
                root,
                top,
                location,
                durable=durable,
                is_metadata=is_metadata,
                check_deletable=partial(require_deletable, Folder(root, location)),
            )
        except BaseException:
            self._release()
            raise
        super().__init__(self._staged, top)
        self._finalizer = process.finalize(self, partial(_abandon, self._staged, self._release))

    def check_writable(self) -> None:
        pass

    def commit(self, documents: Mapping[str, bytes], *, last: bool) -> Transaction:
        self._staged.put_many([(key, [value]) for key, value in documents.items()])
        self._staged.commit(writing_order)
        return self

    def rollback(self) -> None:
        self._staged.rollback()

    def close(self) -> None:
        self._finalizer()


class FolderDraft(Transaction):
    new = True

    def __init__(self, location: str, *, overwrite: bool, durable: bool, resumable: bool) -> None:
        self._durable, self._overwrite = durable, overwrite
        self._check_replaceable(location, os.path.realpath(location))
        root, self._top = hierarchy(location)
        self._outer: locks.Lock | None = None
        # An empty folder, such as a fresh temporary one, holds nothing that could be lost.
        overwrite = overwrite or is_empty_folder(location)
        self._aside = NewFolder(location, overwrite=overwrite, durable=durable, resume=resumable)
        self._draft = DraftFolder(self._aside.path, location, durable=durable)
        super().__init__(self._draft)
        try:
            if self._top and _holds(self._aside.target, NODE_NAMES):
                # To replace a part of a larger store is to update that store.
                self._outer = claim(root, location)
                recover_folder(root)
            self._draft.begin()
        except BaseException:
            self.close()
            raise

    def check_writable(self) -> None:
        pass

    def commit(self, documents: Mapping[str, bytes], *, last: bool) -> Transaction:
        location, target = self.store.location, self._aside.target
        self.store.put_many(
            [(key, [documents[key]]) for key in sorted(documents, key=writing_order)]
        )
        self._check_replaceable(location, target)
        self.store.clear(WORK)
        self._aside.publish()
        if self._top:
            self.close()
        if self._top or not last:
            try:
                draft = None if self._top else self._aside
                return FolderUpdate(location, target, durable=self._durable, draft=draft)
            except FileError as error:
                if not last:
                    raise
                warn(
                    f"{location!r} is written, but any consolidated metadata of the store around "
                    f"it is now out of date: {error}"
                )
        self.close()
        return Transaction(Folder(target, location))

    def rollback(self) -> None:
        path = self._aside.path
        if not self._aside.published and locks.names(path, self._aside.descriptor):
            try:
                for name in os.listdir(path):
                    disk.remove(f"{path}/{name}")
            except OSError as error:
                raise file_error(error, f"roll back {self.store.location!r}") from None
            self._draft.begin()

    def close(self) -> None:
        self._aside.close()
        if self._outer is not None:
            self._outer.release()

    def _check_replaceable(self, location: str, target: str) -> None:
        if not os.path.isdir(target) or is_empty_folder(target):
            return
        if not _holds(target, NODE_NAMES):
            raise not_zarr(location)
        if not self._overwrite:
            raise exists(location)
        if os.path.commonpath([os.getcwd(), target]) == target:
            raise ExistsError(
                errno.EEXIST,
                f"cannot replace {location!r} from inside it. Leave that folder first.",
            )


def hierarchy(location: str) -> tuple[str, str]:
    """The outermost group around a node, and the node's folder in it.

    All who open any part of a store so share one lock, one record and one consolidated listing.
    """
    root, top = os.path.realpath(location), ""
    while (parent := os.path.dirname(root)) != root and _holds(parent, ("zarr.json", ".zgroup")):
        root, top = parent, under(os.path.basename(root), top).rstrip("/")
    return root, top


def claim(root: str, location: str) -> locks.Lock:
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


def exists(location: str) -> Error:
    return ExistsError(
        errno.EEXIST,
        f"{location!r} exists already. Choose another name, or replace it with --overwrite "
        "(in Python, overwrite=True or mode 'w').",
    )


def not_zarr(location: str) -> Error:
    return ExistsError(
        errno.EEXIST,
        f"cannot write {location!r}: it holds something other than a Zarr store, which is never "
        "replaced. Remove it, or choose another name.",
    )


def _try_to_recover(root: str, location: str) -> None:
    """If the writer may be alive, or we may not write, we lay the record over the folder."""
    try:
        lock = locks.claim_folder(root, location)
        try:
            if is_abandoned(root):
                recover_folder(root)
        finally:
            lock.release()
    except FormatError:
        raise
    except OSError:
        pass


def _holds(folder: str, names: tuple[str, ...]) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in names)


def _abandon(staged: StagedFolder, release: Callable[[], None]) -> None:
    try:
        staged.close()
    finally:
        release()
