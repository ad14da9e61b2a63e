"""New files and folders grow under a hidden name, and appear whole by one rename."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Self

from chunkwright.commit.journal.journal import Journal
from chunkwright.commit.sidecars import retired_path, staging_path
from chunkwright.errors import BusyError, ExistsError, FileError, FormatError, MissingFileError
from chunkwright.model.messages import file_error
from chunkwright.storage.stamps import stamp
from chunkwright.system import disk, locks, process, signals
from chunkwright.system.permissions import copy_access, copy_access_within

_precondition: ContextVar[Callable[[], None]] = ContextVar("precondition", default=lambda: None)


@contextmanager
def publishing_only_if(check: Callable[[], None]) -> Iterator[None]:
    """Have this thread call `check` when only an output's rename is left. Raising prevents it."""
    token = _precondition.set(check)
    try:
        yield
    finally:
        _precondition.reset(token)


def check_precondition() -> None:
    _precondition.get()()


class StagedOutput(ABC):
    """An output at `path` that is to become `target`, and the right to write that target.

    Closing it, dropping it or leaving the interpreter removes what was not published.
    A forked child never does. It replaces only what was at `target` when it began, unchanged.
    """

    descriptor: int

    def __init__(self, location: str, *, overwrite: bool, durable: bool = True) -> None:
        self.location = location
        self.target = os.path.realpath(location)
        self.path = staging_path(self.target)
        self.published = False
        self._overwrite = overwrite
        self._durable = durable
        self._cleanup = ExitStack()
        self._finalizer = process.finalize(self, self._cleanup.close)
        try:
            with signals.deferred:
                self._start(existing := self._existing())
            self._replaced = stamp(self.target, follow_links=False) if existing else None
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._failure(error) from None
            raise

    def publish(self) -> None:
        """Give the output its name. `path` is then the target, and stays ours until `close`."""
        try:
            self._finish()
            check_precondition()
            existing = self._unchanged()
            with signals.deferred:
                if not locks.names(self.path, self.descriptor):
                    raise FileError(
                        f"cannot write {self.location!r}: another program removed the unfinished "
                        f"output {self.path!r}. Run this again."
                    )
                self._rename(existing)
                self.path, self.published = self.target, True
                if self._durable:
                    disk.sync_folder(os.path.dirname(self.target))
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        with signals.deferred:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _start(self, existing: os.stat_result | None) -> None: ...

    @abstractmethod
    def _finish(self) -> None:
        """Do all that takes time, so that little passes between the checks and the rename."""

    @abstractmethod
    def _rename(self, existing: os.stat_result | None) -> None: ...

    def _existing(self) -> os.stat_result | None:
        try:
            status = os.stat(self.target)
        except FileNotFoundError:
            return None
        if not self._overwrite:
            raise FileExistsError(errno.EEXIST, "")
        return status

    def _unchanged(self) -> os.stat_result | None:
        existing = self._existing()
        if existing and stamp(self.target, follow_links=False) != self._replaced:
            raise changed_meanwhile(self.location, created=self._replaced is None)
        return existing

    def _wrong_kind(self, kind: str) -> ExistsError:
        return ExistsError(
            errno.EEXIST,
            f"cannot replace {self.location!r}: it is not a {kind}. Remove it, or choose another "
            "name.",
        )

    def _failure(self, error: OSError) -> FileError:
        if isinstance(error, FileError):
            return error
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return exists_already(self.location)
        if error.errno == errno.ENOENT:
            return MissingFileError(
                errno.ENOENT,
                f"cannot write {self.location!r}: there is no folder "
                f"{os.path.dirname(self.target)!r}. Create it, or check the path.",
            )
        return file_error(error, f"write {self.location!r}")


class NewFile(StagedOutput):
    """Write to `descriptor` through `disk`. `journal` is ready for commits once it is published."""

    journal: Journal

    def _start(self, existing: os.stat_result | None) -> None:
        if existing and not stat.S_ISREG(existing.st_mode):
            raise self._wrong_kind("regular file")
        self.journal = Journal(self.target, self.location, durable=self._durable)
        self._cleanup.callback(self.journal.close)
        disk.remove(self.path)
        self.descriptor = disk.create(self.path, mode=0o600 if existing else 0o666)
        self._cleanup.callback(_discard, self.path, self.descriptor)
        if existing:
            copy_access(self.target, self.descriptor, also=stat.S_IRUSR | stat.S_IWUSR)

    def _finish(self) -> None:
        if self._durable:
            disk.sync(self.descriptor)

    def _rename(self, existing: os.stat_result | None) -> None:
        if existing:
            copy_access(self.target, self.descriptor)
            self._mend_target()
        self.journal.clear()
        (disk.rename if existing else disk.rename_new)(self.path, self.target)

    def _mend_target(self) -> None:
        """The old file must be whole without its journal, in case we die before the rename."""
        if self.journal.empty:
            return
        with suppress(FormatError, PermissionError), locks.Lock(self.target, os.O_RDWR) as old:
            self.journal.recover(old.descriptor, old)


class NewFolder(StagedOutput):
    """Fill the folder at `path`. It holds `locks.claim_folder`, before and after publishing."""

    def __init__(
        self, location: str, *, overwrite: bool, durable: bool = True, resume: bool = False
    ) -> None:
        """`resume` takes over what an earlier run left, and leaves this run's for a later one."""
        self._resume = resume
        super().__init__(location, overwrite=overwrite, durable=durable)

    def clear(self) -> None:
        for name in os.listdir(self.path):
            disk.remove(os.path.join(self.path, name))

    def _start(self, existing: os.stat_result | None) -> None:
        if existing and not stat.S_ISDIR(existing.st_mode):
            raise self._wrong_kind("folder")
        if existing:
            self._cleanup.enter_context(locks.claim_folder(self.target, self.location))
        with suppress(FileExistsError):
            disk.make_folder(self.path)
        self._cleanup.enter_context(locks.claim_folder(self.path, self.location))
        self.descriptor = os.open(self.path, os.O_RDONLY)
        if self._resume:
            self._cleanup.callback(os.close, self.descriptor)
        else:
            self._cleanup.callback(_discard, self.path, self.descriptor)
            self.clear()
        if existing:
            copy_access(self.target, self.descriptor, also=stat.S_IRWXU)

    def _finish(self) -> None:
        if self._replaced:
            copy_access_within(self.target, self.path)
        if self._durable:
            disk.sync_tree(self.path)

    def _rename(self, existing: os.stat_result | None) -> None:
        if existing is None:
            disk.rename_new(self.path, self.target)
            return
        copy_access(self.target, self.descriptor)
        old = self.path
        if not disk.exchange(self.path, self.target):
            old = retired_path(self.target)
            disk.remove(old)
            disk.rename(self.target, old)
            try:
                disk.rename(self.path, self.target)
            except OSError:
                disk.rename(old, self.target)
                raise
        if self._durable:
            disk.sync_folder(os.path.dirname(self.target))
        with suppress(OSError):
            disk.remove(old)


def exists_already(location: str) -> ExistsError:
    return ExistsError(
        errno.EEXIST,
        f"{location!r} exists already. Choose another name, or replace it with --overwrite "
        "(in Python, overwrite=True or mode 'w').",
    )


def changed_meanwhile(location: str, *, created: bool) -> BusyError:
    return BusyError(
        errno.EAGAIN,
        f"cannot replace {location!r}: another program {'created' if created else 'changed'} it "
        "meanwhile, so it is left as it is. See what it holds now, and run this again.",
    )


def _discard(path: str, descriptor: int) -> None:
    with suppress(OSError):
        if locks.names(path, descriptor):
            disk.remove(path)
    os.close(descriptor)
