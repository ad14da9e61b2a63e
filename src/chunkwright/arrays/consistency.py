"""Reads that each see one whole commit, while another handle may be committing.

A read takes no lock on the file. It runs, asks whether a commit has begun meanwhile, and if so
runs again; only a read that keeps losing asks the writer to wait.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

from chunkwright.errors import BusyError
from chunkwright.model.tree import Tree

T = TypeVar("T")

_ATTEMPTS = 100
_FRESH_SECONDS = 0.001
"""Asking before a read only saves wasted work, so it is skipped this soon after an answer."""


class Readers:
    """The threads that are reading one tree. It moves to a newer commit only while none is."""

    def __init__(self) -> None:
        self._inside: dict[int, None] = {}
        self._moving = False
        self._move_lock = threading.RLock()
        self._fresh_until = 0.0

    def attempt(
        self, tree: Tree, read: Callable[..., T], arguments: tuple[Any, ...]
    ) -> tuple[T] | None:
        """Run `read` once. None if the tree is not at the last commit."""
        thread, inside = get_ident(), self._inside
        if thread in inside:
            return (read(*arguments),)  # The read that this one is part of will be checked.
        inside[thread] = None
        try:
            if self._moving or (monotonic() > self._fresh_until and tree.stale()):
                return None
            try:
                result = read(*arguments)
            except Exception:
                # A mixture of two commits can look like any kind of damage.
                if tree.stale():
                    return None
                raise
            if tree.stale():
                return None
            self._fresh_until = monotonic() + _FRESH_SECONDS
            return (result,)
        finally:
            del inside[thread]

    def insist(
        self,
        current: Callable[[], Tree],
        forget: Callable[[], None],
        read: Callable[..., T],
        arguments: tuple[Any, ...],
    ) -> T:
        """Run `read` until it sees one commit. `forget` drops what is known of an older one."""
        with ExitStack() as stack:
            for count in range(_ATTEMPTS):
                tree = current()
                if count == 1:
                    stack.enter_context(tree.block_commits())
                self._move_on(current, forget)
                if found := self.attempt(tree, read, arguments):
                    return found[0]
        raise BusyError(
            errno.EAGAIN,
            f"cannot read {tree.location!r}: it changed during each of {_ATTEMPTS} attempts. Read "
            "a smaller part at a time, or wait for its writer to end.",
        )

    def _move_on(self, current: Callable[[], Tree], forget: Callable[[], None]) -> None:
        with self._move_lock:
            if (tree := current()).stale():
                with self.excluded():
                    forget()
                    tree.refresh()

    @contextmanager
    def excluded(self) -> Iterator[None]:
        """Wait for other threads' reads to end, and let none begin."""
        with self._move_lock:
            try:
                self._moving, self._fresh_until = True, 0.0
                while self._inside.copy().keys() - {get_ident()}:
                    time.sleep(1e-4)
                yield
            finally:
                self._moving = False
