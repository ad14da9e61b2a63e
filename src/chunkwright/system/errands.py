"""Call off work on other threads, which Ctrl-C never reaches."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05

current: "ContextVar[Errand | None]" = ContextVar("errand", default=None)


class Errand:
    """Work that is handed to other threads. To call it off also ends the errands within it."""

    def __init__(self) -> None:
        self._outer, self._called_off = current.get(), False

    def run(self, task: Callable[..., T], *arguments: Any) -> T:
        token = current.set(self)
        try:
            return task(*arguments)
        finally:
            current.reset(token)

    def call_off(self) -> None:
        self._called_off = True

    def check(self) -> None:
        """Raise `CancelledError` if it was called off."""
        if self._called_off:
            raise CancelledError
        if self._outer:
            self._outer.check()

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.check()
            yield item


def pause(seconds: float) -> None:
    """Sleep, unless this thread's errand is called off meanwhile."""
    errand, deadline = current.get(), time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if errand:
            errand.check()
        time.sleep(min(left, _POLL_SECONDS))


def settle(futures: Iterable[Future[Any]]) -> None:
    """Cancel what has not begun and wait for the rest, so that none races a clean-up.

    The wait outlasts one Ctrl-C. A further one gets out of it.
    """
    running = [future for future in futures if not future.cancel()]
    try:
        for future in running:
            future.exception()
    except BaseException:
        wait(running)
        raise
