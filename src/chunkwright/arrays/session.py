"""What all handles on one open file share: its tree, its caches and its transaction."""

import operator
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from chunkwright import errors
from chunkwright.arrays.consistency import Readers
from chunkwright.engine.access import Access, open_access
from chunkwright.engine.cache import ChunkCache
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.held import WriteBuffer
from chunkwright.engine.machine import default_budget
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import RegionStore
from chunkwright.formats.detect import is_remote, open_tree
from chunkwright.formats.tree import ArraySpec, Mode, Tree
from chunkwright.geometry.types import Shape
from chunkwright.messages import warn
from chunkwright.stores import signals

T = TypeVar("T")

_CACHE_NBYTES = 64 * 2**20
_HELD_NBYTES = 512 * 2**20
_MOST_OPEN_ARRAYS = 256
_EXIT_SECONDS = 5.0
_REFUSALS = (
    errors.DataError,
    errors.ExistsError,
    errors.MissingObjectError,
    errors.OptionError,
    errors.SelectionError,
    errors.UnsupportedError,
    errors.WrongTypeError,
)
"""These come before anything is changed, so the transaction can go on."""

_Missed = GeneratorExit
"""Ctrl-C struck just before or after a block. This comes later, perhaps in another transaction."""


@dataclass(frozen=True, slots=True)
class Options:
    location: str
    mode: Mode = "r"
    threads: int | None = None
    memory_nbytes: int | None = None
    zarr_format: int = 3
    durable: bool = True
    fill_missing: bool = False


@dataclass(slots=True)
class _Pending:
    """What a commit would store. It outlives a dropped session, to say what was lost."""

    new_file: bool = False
    changes: bool = False
    failed: bool = False
    """A change stopped part of the way."""


class Session:
    def __init__(self, options: Options) -> None:
        self.workers = Workers(options.threads)
        self._start(options)
        location = options.location
        absolute = location if is_remote(location) else os.path.abspath(location)
        self._as_reader = replace(options, location=absolute, mode="r")
        _sessions.add(self)

    def _start(self, options: Options) -> None:
        self.options = options
        tree = open_tree(
            options.location, options.mode, zarr_format=options.zarr_format, durable=options.durable
        )
        self.writable = tree.writable
        self.closed = False
        self.changes = 0
        """Counts changes, so that whoever read ahead can tell if that still holds."""
        new = self.writable and (options.mode in ("w", "x") or not os.path.exists(options.location))
        self._pending = _Pending(new_file=new)
        self._lock = threading.RLock()
        self._readers = Readers()
        self._buffer = WriteBuffer(min(self.memory // 4, _HELD_NBYTES) if self.writable else 0)
        self._cache = ChunkCache(min((options.memory_nbytes or 2**62) // 8, _CACHE_NBYTES))
        self._by_path: dict[str, Access] = {}
        self._by_identity: dict[Hashable, Access] = {}
        self._specs: dict[str, ArraySpec] = {}
        self._tree: Tree | None = tree
        if self.writable:
            self._unclosed = weakref.finalize(
                self, _abandon, tree, self._pending, self._lock, os.getpid()
            )

    @cached_property
    def memory(self) -> int:
        return self.options.memory_nbytes or default_budget()

    @property
    def spare_memory(self) -> int:
        """What is left of the budget when the cache and the write buffer are full."""
        return self.memory - self._buffer.capacity_nbytes - self._cache.capacity_nbytes

    @property
    def scratch(self) -> str | None:
        location = self._as_reader.location
        return None if is_remote(location) else os.path.dirname(location.rstrip("/"))

    @property
    def tree(self) -> Tree:
        if self.closed:
            raise errors.ClosedError(f"{self.options.location!r} was closed. Open it again.")
        if self._tree is None:
            with _reopening:
                if self._tree is None:
                    self._check_shareable("a forked process")
                    self._start(self._as_reader)
        assert self._tree is not None
        return self._tree

    def access(self, path: str) -> Access:
        """Call this within `reading` or `writing`, and do not keep the result."""
        if (access := self._by_path.get(path)) is not None:
            return access
        tree = self.tree
        with self._lock:
            if len(self._by_path) >= _MOST_OPEN_ARRAYS:
                self.forget()
            # Two names for one array must share what is cached and held, or one would go stale.
            identity = tree.identity(path) if self.writable else path
            if identity not in self._by_identity:
                backing = tree.backing(path)
                if self.options.fill_missing and isinstance(backing, RegionStore):
                    backing.allow_missing_sources()
                self._by_identity[identity] = open_access(
                    backing, self.workers, cache=self._cache, buffer=self._buffer
                )
            access = self._by_path[path] = self._by_identity[identity]
        return access

    def spec(self, path: str) -> ArraySpec:
        if (spec := self._specs.get(path)) is None:
            spec = self._specs[path] = self.tree.spec(path)
        return spec

    def reading(self, read: Callable[..., T], *arguments: Any) -> T:
        """Run `read` against one state of the file. It may be run more than once."""
        if self.writable:
            with self._lock:
                return read(*arguments)
        if found := self._readers.attempt(self.tree, read, arguments):
            return found[0]
        return self._readers.insist(lambda: self.tree, self._forget_all, read, arguments)

    @contextmanager
    def writing(self) -> Iterator[Tree]:
        """If the change stops part of the way, only a rollback can end the transaction."""
        tree = self.tree
        if not self.writable:
            raise errors.ReadOnlyError(
                f"{self.options.location!r} is open for reading here. To change it, open it with "
                "mode 'r+' in this process."
            )
        with self._lock:
            self._pending.changes = True
            self.changes += 1
            try:
                yield tree
            except (*_REFUSALS, _Missed):
                raise
            except BaseException:
                self.fail()
                raise

    def fail(self) -> None:
        self._pending.failed = True

    @contextmanager
    def undoable(self, undo: Callable[[], object]) -> Iterator[None]:
        """Around changes that `undo` takes back whole, so that their failure spoils nothing."""
        failed = self._pending.failed
        try:
            yield
        except _Missed:
            raise
        except BaseException:
            try:
                undo()
                self._pending.failed = failed
            except (errors.Error, OSError):
                self.fail()
            raise

    def forget(self) -> None:
        """Drop what is known of arrays, before their shapes or names change."""
        self._buffer.flush()
        # HDF5 may write as it closes an array.
        with signals.deferred if self.writable else nullcontext():
            self._by_path, self._by_identity, self._specs = {}, {}, {}

    def resize(self, tree: Tree, path: str, shape: Shape) -> None:
        """Held chunks stay held while an array grows, so that many appends encode them once."""
        if not all(map(operator.ge, shape, self.access(path).layout.shape)):
            # An HDF5 array that stayed open would be cut with the filter mask of an older write.
            self.forget()
            tree.resize(path, shape)
            return
        access = self.access(path)
        # Arrays in netCDF share their dimensions, so any of them may change with this one.
        shared = tree.format == "netcdf4"
        old = {name: each for name, each in self._by_path.items() if shared or each is access}
        self._by_path = {name: each for name, each in self._by_path.items() if name not in old}
        self._by_identity = {k: v for k, v in self._by_identity.items() if v not in old.values()}
        self._specs = {}
        try:
            tree.resize(path, shape)
        finally:
            for name, each in old.items():
                if isinstance(each, ChunkAccess) and each.held.chunks:
                    each.hand_over(self.access(name))

    def commit(self) -> None:
        tree = self.tree
        if self.writable:
            with self.writing():
                self._prepare_commit()
                with signals.deferred:
                    tree.commit()
                    self._pending.new_file = self._pending.changes = False

    def rollback(self) -> None:
        tree = self.tree
        if self.writable:
            with self._lock, signals.deferred:
                self.changes += 1
                self._pending.failed = True  # Unless it ends well.
                self._forget_all()
                tree.rollback()
                self._pending.failed = self._pending.changes = False

    def close(self, *, commit: bool) -> None:
        with self._lock:
            if self.closed:
                return
            ready = False
            try:
                if commit and self.writable:
                    self._prepare_commit()
                    ready = True
            finally:
                with signals.deferred if self.writable else nullcontext():
                    self._let_go(commit=ready)

    def _let_go(self, *, commit: bool) -> None:
        if self.writable:
            self._unclosed.detach()
        tree, self._tree, self.closed = self._tree, None, True
        self._forget_all()
        if tree is not None:
            tree.close(commit=commit)

    def _forget_all(self) -> None:
        """Drop what is held and cached too, because the file is no longer as they knew it."""
        self._buffer.holders.clear()  # An interrupted write may have left them in any state.
        self._buffer = WriteBuffer(self._buffer.capacity_nbytes)
        self._cache = ChunkCache(self._cache.capacity_nbytes)
        self.forget()

    def _prepare_commit(self) -> None:
        if self._pending.failed:
            raise errors.FileError(
                f"cannot commit to {self.options.location!r}: an earlier change failed part of "
                "the way. Roll back; the file still holds its last commit."
            )
        self.forget()

    def _check_shareable(self, receiver: str) -> None:
        if self._pending.changes or self._pending.new_file:
            raise errors.ClosedError(
                f"{self.options.location!r} has changes that {receiver} cannot see. "
                "Call commit() first."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the last commit through a handle of its own."""
        self._check_shareable("a pickled handle")
        return _reopened, (self._as_reader,)

    def _leave_parent(self) -> None:
        """In a forked child, whose inherited locks and handles are not its own to use."""
        _inherited.append(self._tree)
        self._tree, self.writable, self._lock = None, False, threading.RLock()
        self._readers = Readers()
        self._buffer = WriteBuffer(0)
        self._by_path, self._by_identity, self._specs = {}, {}, {}


def _abandon(tree: Tree, pending: _Pending, lock: threading.RLock, owner: int) -> None:
    """A writable handle was dropped, or the interpreter is ending. Neither commits."""
    if os.getpid() != owner:
        return
    # A daemon thread may be in the middle of a change. The lock is kept, to stop its next one.
    lock.acquire(timeout=_EXIT_SECONDS)
    tree.close()
    if pending.changes:
        warn(
            f"changes to {tree.location!r} were never committed, and are lost. Use a `with` "
            "block, or call commit() or close()."
        )


def _reopened(options: Options) -> Session:
    return Session(options)


def _after_fork() -> None:
    global _reopening
    _reopening = threading.Lock()
    for session in _sessions:
        session._leave_parent()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_inherited: list[Tree | None] = []
"""Kept for ever, so that no finalizer acts on the parent's file."""
_reopening = threading.Lock()
os.register_at_fork(after_in_child=_after_fork)
