"""The state of a writable handle's transaction, which says whether it may be committed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import get_ident

from chunkwright import errors
from chunkwright.model.messages import warn
from chunkwright.model.tree import Tree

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


class TransactionState:
    """Which changes a handle has made, begun or spoilt. It outlives a dropped session."""

    def __init__(self, location: str, *, new_file: bool) -> None:
        self.lock = threading.RLock()
        self.new_file, self.changed = new_file, False
        self._location = location
        self._failed: set[int] = set()
        """The threads that left a change half made."""
        self._under_way: dict[object, int] = {}
        """The thread of each change that takes several steps."""
        self._enders = 0
        self._news = threading.Condition(self.lock)

    @property
    def anything(self) -> bool:
        """Whether a commit would have something to store, or a reason to refuse."""
        return self.changed or self.new_file or bool(self._failed or self._under_way)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around one change. If it stops part of the way, the transaction must be rolled back."""
        with self.lock:
            self.changed = True
            try:
                yield
            except (*_REFUSALS, _Missed):
                raise
            except BaseException:
                self.fail()
                raise

    @contextmanager
    def steps(self) -> Iterator[None]:
        """Around steps that no commit may come between. The lock is free between them."""
        thread, token = get_ident(), object()
        try:
            with self.lock:
                self._news.wait_for(lambda: not self._enders or thread in self._under_way.values())
                self._under_way[token] = thread
            yield
        finally:
            with self.lock:
                self._under_way.pop(token, None)
                self._news.notify_all()

    @contextmanager
    def undoable(self, undo: Callable[[], object]) -> Iterator[None]:
        """Around steps whose failure spoils nothing, unless `undo` fails too or returns False."""
        failed_before = get_ident() in self._failed
        try:
            yield
        except _Missed:
            raise
        except BaseException:
            self.fail()  # Unless it is undone to the end.
            with suppress(Exception):  # The first failure is the one to report.
                if undo() is not False and not failed_before:
                    self._failed.discard(get_ident())
            raise

    def fail(self) -> None:
        """Note that this thread has left a change half made."""
        self._failed.add(get_ident())

    def await_others(self) -> None:
        """With the lock held: let other threads finish the changes that they have begun."""
        thread = get_ident()
        try:
            self._enders += 1
            self._news.wait_for(lambda: set(self._under_way.values()) <= {thread})
        finally:
            self._enders -= 1
            self._news.notify_all()

    def check_whole(self, remedy: str) -> None:
        if self._failed or self._under_way:
            cause = "an earlier change failed part of the way"
            raise errors.FileError(
                f"cannot commit to {self._location!r}: "
                f"{cause if self._failed else 'a change is only half made'}. {remedy}"
            )

    def clear(self) -> None:
        """Note that the transaction has ended."""
        self.changed, self._failed, self._under_way = False, set(), {}

    def leave_parent(self) -> None:
        """Start afresh in a forked child, where the threads that held the lock do not exist."""
        self.lock = threading.RLock()
        self._news = threading.Condition(self.lock)
        self._enders, self._under_way = 0, {}


def abandon(tree: Tree, pending: TransactionState) -> None:
    """Roll back and close for a handle that was dropped, or an interpreter that is ending."""
    # A daemon thread may be in the middle of a change. The lock is kept, to stop its next one.
    pending.lock.acquire(timeout=_EXIT_SECONDS)
    tree.close()
    if pending.changed:
        warn(
            f"changes to {tree.location!r} were never committed, and are lost. Use a `with` "
            "block, or call commit() or close()."
        )
