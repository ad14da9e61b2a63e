"""A session with h5py's habits: objects are held open, and nothing is ever rolled back.

Whatever a call has changed stays, even if the call then fails, and the file is committed when its
last object is dropped or the interpreter ends.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from chunkwright import errors
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.formats.h5py_objects import (
    HeldArray,
    HeldTree,
    has_chunk_cache,
    open_held,
    open_in_memory,
)
from chunkwright.model.tree import Tree
from chunkwright.storage.locations import is_remote
from chunkwright.system import process, signals

T = TypeVar("T")

IN_MEMORY = "(in memory)"


class HeldSession(Session):
    """One file. As in libhdf5, all openings in a process share a file that is being written."""

    def __init__(self, options: OpenOptions, keywords: dict[str, Any], source: Any = None) -> None:
        """`keywords` are h5py's. `source` is what holds a file that is in memory."""
        self._keywords, self._source = keywords, source
        self.openings = 0
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self.renamed = False
        """Whether a link was moved or deleted since the handles' routes were last made sure of."""
        self.lent = False
        """Whether a script has one of h5py's own objects, through which it may act at any time."""
        super().__init__(options)
        self.folder = os.path.dirname(self._as_reader.location)
        """From here count the names of files in external links."""

    def _open(self, options: OpenOptions) -> Tree:
        if options.location == IN_MEMORY:
            return open_in_memory(IN_MEMORY, self._source, options.mode, self._keywords)
        return open_held(options.location, options.mode, self._keywords, durable=options.durable)

    @property
    def held_tree(self) -> HeldTree:
        tree = self.tree
        assert isinstance(tree, HeldTree)
        return tree

    def commit(self) -> None:
        with self.pending.lock, signals.deferred:
            if not self.tree.writable or not (self.pending.anything or self.lent):
                return
            if self.renamed or self.lent:
                for handle in list(self.handles):
                    handle.note_route()
                self.renamed = False
            super().commit()

    def leaving_nothing(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run a call of the engine. In a file that is lent, it may keep no chunk in memory."""
        try:
            return call(*arguments)
        finally:
            if self.lent and self.writable:
                with signals.deferred:
                    self.forget()

    def store_held(self) -> None:
        """Hand libhdf5 the chunks that small writes are still filling."""
        if self.writable:
            with self.pending.lock, signals.deferred:
                self.arrays.flush()

    def empty_chunk_caches(self) -> None:
        """A cache lasts until the last handle on its dataset is closed."""
        if not self.writable:
            with self._readers.excluded():
                self.forget()
                for handle in list(self.handles):
                    handle.let_go_of_cache()
            return
        with self.pending.lock, self.held_tree.file.guard():
            # Open them again at once, before a name can change.
            for handle in [each for each in list(self.handles) if each.let_go_of_cache()]:
                handle.read(bool)

    def release(self) -> None:
        """End one opening, and commit."""
        with _lock, signals.deferred:
            self.openings -= 1
            if self.closed:
                return
            if self.openings:
                self.commit()
            else:
                self.finish()

    def finish(self) -> None:
        """Commit and close, for all openings."""
        self.pending.changed |= self.lent and self.writable
        self.close(commit=True)


class Opening:
    """What one `h5py.File(...)` and all objects that came from it keep alive."""

    def __init__(
        self,
        name: str,
        options: OpenOptions,
        keywords: dict[str, Any],
        source: Any,
        *,
        swmr: bool = False,
        driver: str | None = None,
    ) -> None:
        self.name, self.swmr, self.driver = name, swmr, driver
        location = options.location
        with _lock:
            self.session = _shared(options) or HeldSession(options, keywords, source)
            self.session.openings += 1
            if self.session.openings == 1 and self.session.writable and location != IN_MEMORY:
                _writers[os.path.realpath(location)] = self.session
            self._release = process.finalize(self, self.session.release)
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self._release()


def writer_of(location: str) -> HeldSession | None:
    """The session in which this process is writing a file, if there is one."""
    sessions = () if is_remote(location) else filter(_is_writing, list(_writers.values()))
    return next((each for each in sessions if each.held_tree.is_at(location)), None)


def _is_writing(session: HeldSession) -> bool:
    return session.writable and not session.closed


def _shared(options: OpenOptions) -> HeldSession | None:
    if (location := options.location) == IN_MEMORY:
        return None
    if (session := writer_of(location)) is not None and options.mode in ("w", "x"):
        raise errors.ExistsError(f"cannot create {location!r}: it is open already. Close it first.")
    if session is None and options.mode != "r" and not is_remote(location):
        # A file that was renamed or deleted while open still has the journal of this name.
        former = _writers.get(os.path.realpath(location))
        if former is not None and _is_writing(former):
            former.finish()
    return session


class Handle:
    """One of h5py's objects, and the way to call it within the session."""

    def __init__(self, opening: Opening, route: tuple[Any, ...] | None, node: Any = None) -> None:
        """`route` has the names and references that lead to it from the root, if any do."""
        self.opening, self.session, self._route = opening, opening.session, route
        self._node = node
        self._array: HeldArray | None = None
        self._h5 = None if node is None else self.session.held_tree.file.h5
        self.session.handles.add(self)

    @property
    def is_open(self) -> bool:
        return not (self.opening.closed or self.session.closed)

    @property
    def node(self) -> Any:
        """The object. It is opened anew if the file was, as after another program's commit."""
        if self.opening.closed:
            raise errors.ClosedError(f"{self.opening.name!r} was closed. Open it again.")
        tree = self.session.held_tree
        if self._h5 is not tree.file.h5:
            if self._route is None:
                raise errors.ClosedError(
                    f"an object of {self.opening.name!r} that had no name did not outlast a flush. "
                    "Link it into a group first."
                )
            with tree.file.guard():
                node = tree.root()
                for step in self._route:
                    node = tree.follow(node, step)
            self._node, self._array, self._h5 = node, None, tree.file.h5
        return self._node

    @property
    def array(self) -> HeldArray:
        """What the session takes for this dataset's path."""
        node = self.node
        if self._array is None:
            tree = self.session.held_tree
            with tree.file.guard():
                self._array = tree.hold(node)
        return self._array

    def child(self, node: Any, step: Any) -> "Handle":
        """Within a call: a handle on what a name or a reference led to from here."""
        route = None if step is None or self._route is None else (*self._route, step)
        return Handle(self.opening, route, self.session.held_tree.adopt(node))

    def note_route(self) -> None:
        tree = self.session.held_tree
        if self._h5 is tree.file.h5:
            with tree.file.guard():
                if tree.is_home(self._node):
                    name = self._node.name
                    self._route = None if name is None else (name,)

    def let_go_of_cache(self) -> bool:
        """Close a dataset that has a chunk cache and a name, until its next use. Say if so."""
        if not has_chunk_cache(self._node, writing=self.session.writable):
            return False
        if self.session.writable:
            self.note_route()
        if self._route is None:
            return False
        self._node = self._array = self._h5 = None
        return self.is_open

    def read(self, call: Callable[[Any], T]) -> T:
        """Call h5py with the object, for something that changes nothing. It may be repeated."""
        return self.session.reading(lambda: self._guarded(call))

    def change(self, call: Callable[[Any], T]) -> T:
        """Call h5py with the object. In a file that is only read, h5py refuses by itself."""
        try:
            return self.changing(lambda: self._guarded(call))
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            if not self.session.writable or "write intent" not in str(error):
                raise
        raise errors.UnsupportedError(
            f"the stand-in for h5py does not support changing another file through a link in "
            f"{self.opening.name!r}, as a flush would not cover it. Open that file instead."
        )

    def changing(self, change: Callable[..., T], *arguments: Any) -> T:
        """Run one change. As in h5py, Ctrl-C waits for it, so that it is never left half made."""
        session = self.session
        if not session.writable:
            return session.reading(change, *arguments)
        with session.pending.lock, signals.deferred:
            session.pending.changed = self.is_open or session.pending.changed
            return session.leaving_nothing(change, *arguments)

    def lend(self, get: Callable[[Any], T]) -> T:
        """Give out something of h5py's, whose use we will not be told of."""
        found = self.read(get)
        _lenders.add(self.opening)
        if not self.session.lent:
            self.session.lent = True
            self.changing(lambda: None)
        return found

    def _guarded(self, call: Callable[[Any], T]) -> T:
        node = self.node
        with self.session.held_tree.file.guard():
            return call(node)

    def __del__(self) -> None:
        # libhdf5 may write as it closes an array, and would not survive Ctrl-C there.
        with suppress(AttributeError, TypeError):  # The interpreter may be half taken apart.
            if self.session.pending.changed:
                with signals.deferred:
                    self._node = self._array = None


def lent_handle(node: Any) -> Handle:
    """A handle on an object that a script has reached through an identifier that it was lent."""
    for opening in list(_lenders):
        if not opening.closed and opening.session.held_tree.is_home(node):
            return Handle(opening, ()).child(node, node.name)
    raise errors.UnsupportedError(
        "the stand-in for h5py does not support identifiers of a file that it has not opened. "
        "Open the file by its name."
    )


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
_writers: weakref.WeakValueDictionary[str, HeldSession] = weakref.WeakValueDictionary()
_lenders: weakref.WeakSet[Opening] = weakref.WeakSet()
process.after_fork(_renew_lock)
# Python runs all finalizers from one exit hook, which the first of them registers. With that done
# now, the hooks that a script registers run earlier, and find their files still open.
process.finalize(Opening, lambda: None)
