"""What all handles on one open file share: its tree, its arrays and its transaction."""

import os
import stat
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from chunkwright import errors
from chunkwright.arrays.consistency import Readers
from chunkwright.arrays.open_arrays import OpenArrays
from chunkwright.arrays.pending import TransactionState, abandon
from chunkwright.engine.access import Access
from chunkwright.engine.workers import Workers
from chunkwright.formats.opening import open_tree
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Mode, Tree
from chunkwright.storage.locations import absolute, is_remote
from chunkwright.system import process, signals
from chunkwright.system.resources import default_budget

T = TypeVar("T")

_CACHE_NBYTES = 64 * 2**20
_HELD_NBYTES = 512 * 2**20


@frozen
class OpenOptions:
    location: str
    mode: Mode = "r"
    threads: int | None = None
    memory_nbytes: int | None = None
    zarr_format: int = 3
    durable: bool = True
    fill_missing: bool = False


class Session:
    """One opening of a file. In a forked child or a pickled copy, it opens it again to read."""

    def __init__(self, options: OpenOptions) -> None:
        self.workers = Workers(options.threads)
        self._start(options)
        self._as_reader = replace(options, location=absolute(options.location), mode="r")
        _sessions.add(self)

    def _start(self, options: OpenOptions) -> None:
        self.options = options
        location = options.location
        self._inode = _inode(location)
        tree = self._open(options)
        self.writable = tree.writable
        self.closed = False
        self.changes = 0
        """Counts changes, so that whoever read ahead can tell if that still holds."""
        new = self.writable and (options.mode in ("w", "x") or not os.path.exists(location))
        self.pending = TransactionState(location, new_file=new)
        self._readers = Readers()
        self.arrays = self._no_arrays()
        self._latest_attrs: tuple[str, Mapping[str, Any]] | None = None
        self._tree: Tree | None = tree
        if self.writable:
            self._unclosed = process.finalize(self, partial(abandon, tree, self.pending))

    def _open(self, options: OpenOptions) -> Tree:
        return open_tree(
            options.location, options.mode, zarr_format=options.zarr_format, durable=options.durable
        )

    def as_source(self) -> str | Tree:
        """What a job opens to read the last commit for itself, as its workers may have to."""
        if self.tree.writable:
            self._check_shareable("a job that reads its file")
        return self._as_reader.location

    def _no_arrays(self) -> OpenArrays:
        return OpenArrays(
            self.workers,
            cache_nbytes=min((self.options.memory_nbytes or 2**62) // 8, _CACHE_NBYTES),
            held_nbytes=min(self.memory // 4, _HELD_NBYTES) if self.writable else 0,
            fill_missing=self.options.fill_missing,
        )

    @cached_property
    def memory(self) -> int:
        return self.options.memory_nbytes or default_budget()

    @property
    def spare_memory(self) -> int:
        """What is left of the budget when the cache and the write buffer are full."""
        return self.memory - self.arrays.capacity_nbytes

    @property
    def scratch(self) -> str | None:
        location = self._as_reader.location
        return None if is_remote(location) else os.path.dirname(location.rstrip("/"))

    @property
    def tree(self) -> Tree:
        if self.closed:
            raise errors.ClosedError(f"{self.options.location!r} was closed. Open it again.")
        if (tree := self._tree) is not None:
            return tree
        with _reopening:
            if self._tree is None and not self.closed:
                self._check_shareable("a forked process")
                self._start(self._as_reader)
        return self.tree

    def access(self, path: str) -> Access:
        """The way to an array's values. It holds only within one `reading` or `writing`."""
        if (access := self.arrays.ready.get(path)) is not None:
            return access
        tree = self.tree
        with self.pending.lock:
            return self.arrays.open(tree, path)

    def spec(self, path: str) -> ArraySpec:
        return self.arrays.spec(self.tree, path)

    def attrs(self, path: str) -> Mapping[str, Any]:
        """An object's attributes. The latest are kept, or each one read would list them all."""
        if (latest := self._latest_attrs) is None or latest[0] != path:
            latest = self._latest_attrs = path, self.tree.attrs(path)
        return latest[1]

    def reading(self, read: Callable[..., T], *arguments: Any) -> T:
        """Run `read` against one state of the file. It may be run more than once."""
        if self.writable:
            with self.pending.lock:
                return read(*arguments)
        if found := self._readers.attempt(self.tree, read, arguments):
            return found[0]
        return self._readers.insist(lambda: self.tree, self._forget_all, read, arguments)

    @contextmanager
    def writing(self) -> Iterator[Tree]:
        """Around one change. If it stops part of the way, the transaction must be rolled back."""
        if not self.tree.writable:
            raise errors.ReadOnlyError(
                f"{self.options.location!r} is open for reading here. To change it, open it with "
                "mode 'r+' in this process."
            )
        with self.pending.step():
            self.changes += 1
            self._latest_attrs = None
            yield self.tree  # Another thread may have closed it while this one waited.

    def check_unclaimed(self, path: str, attribute: str | None = None) -> None:
        """Refuse to change an array or an attribute that an open log needs, if there is one."""

    def check_movable(self, path: str) -> None:
        """Refuse to move or delete a name that an open log needs, if there is one."""

    def forget(self) -> None:
        """Store held chunks and drop what is known of arrays, as before a commit or a resize."""
        self._latest_attrs = None
        self.arrays.forget(self._tree)

    def empty_chunk_caches(self) -> None:
        """Close the arrays, as libhdf5 overruns a buffer if it copies one whose chunks it holds."""
        with self.pending.lock if self.writable else self._readers.excluded():
            self.forget()

    def refresh(self) -> None:
        """Read the file afresh. A writer has the only changes that there can be."""
        if not self.tree.writable:
            with self._readers.excluded():
                self.changes += 1
                self._forget_all()
                self.tree.refresh()

    def reopen_if_replaced(self) -> bool:
        """Turn a reader to the file that has taken its file's name, and say if there was one."""
        inode = _inode(self._as_reader.location)
        if None in (inode, self._inode) or inode == self._inode or self.tree.writable:
            return False
        with self._readers.excluded():
            old, new = self.tree, self._open(self._as_reader)
            self._forget_all()
            self._tree, self._inode = new, inode
            self.changes += 1
            old.close(commit=False)
        return True

    def commit(self) -> None:
        if not self.tree.writable:
            return
        pending = self.pending
        with pending.lock:
            self._prepare_commit("Roll back; the file still holds its last commit.")
            with signals.deferred:
                pending.fail()  # Unless it ends well.
                self.tree.transaction.commit()
                pending.clear()
                pending.new_file = False

    def rollback(self) -> None:
        if not self.tree.writable:
            return
        pending = self.pending
        with pending.lock:
            pending.await_others()
            with signals.deferred:
                self.changes += 1
                pending.fail()  # Unless it ends well.
                self._forget_all()
                self.tree.transaction.rollback()
                pending.clear()

    def close(self, *, commit: bool) -> None:
        if not self.writable:
            # A read that went on would find another file behind the closed descriptor.
            with self._readers.excluded():
                self._let_go(commit=False)
            return
        with self.pending.lock:
            ready = False
            try:
                # Even an empty commit takes space, which a full disk may not have.
                if commit and not self.closed and self.pending.anything:
                    self._prepare_commit("It is closed now, and holds its last commit.")
                    ready = True
            finally:
                with signals.deferred:
                    self._unclosed.detach()
                    self._let_go(commit=ready)

    def _let_go(self, *, commit: bool) -> None:
        self.closed = True
        self._forget_all()
        tree, self._tree = self._tree, None
        if tree is not None:
            tree.close(commit=commit)

    def _forget_all(self) -> None:
        self.arrays.discard()
        self.forget()

    def _prepare_commit(self, remedy: str) -> None:
        self.pending.await_others()
        self.pending.check_whole(remedy)
        with self.pending.step():
            self.forget()

    def _check_shareable(self, receiver: str) -> None:
        if self.pending.anything:
            raise errors.ClosedError(
                f"{self.options.location!r} has changes that {receiver} cannot see. "
                "Call commit() first."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a reader of the last commit."""
        self._check_shareable("a pickled handle")
        return Session, (self._as_reader,)

    def _leave_parent(self) -> None:
        """Drop, in a forked child, the locks and handles that are its parent's."""
        process.keep_alive(self._tree, self.arrays, self._latest_attrs)
        self._tree, self._latest_attrs, self.writable = None, None, False
        self.pending.leave_parent()
        self._readers = Readers()
        self.arrays = self._no_arrays()


def _inode(location: str) -> int | None:
    """That of a local file. No other file can get it while this one is open."""
    with suppress(OSError, ValueError):
        if not is_remote(location) and stat.S_ISREG((status := os.stat(location)).st_mode):
            return status.st_ino
    return None


def _renew_lock() -> None:
    global _reopening
    _reopening = threading.Lock()


_reopening = threading.Lock()
_sessions = process.reset_after_fork(Session._leave_parent)
process.after_fork(_renew_lock)
