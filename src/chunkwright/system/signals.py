"""Put off Python's signal handlers, so that Ctrl-C cannot strike in the middle of a step.

A signal mask would not do: another thread would take the signal, and Python would still run the
handler in the main one. So the handlers are swapped for one that only takes note. That goes
through `_signal`, because `signal` wraps each result in an enum at many times the cost.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from itertools import compress
from types import FrameType
from typing import Any

from chunkwright.system import process

_NUMBERS = sorted(_signal.valid_signals())
_SIGACTION = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 64
"""Room for any system's `struct sigaction`, which we only hand back."""


def _swap_handler(number: int, handler: Any) -> None:
    """Set Python's handler, and leave the system's as it was: C code may have set its own."""
    action = _Action()
    _SIGACTION(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _SIGACTION(number, action, None)


class _Deferral:
    """Defers signal handlers until the outermost of its blocks ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._thread = 0
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if not self._depth:
            self._thread = threading.get_ident()
            handled = map(callable, map(_signal.getsignal, _NUMBERS))
            for number in compress(_NUMBERS, handled):
                handler = _signal.getsignal(number)
                if handler != self._note:
                    self._handlers[number] = handler
                    _swap_handler(number, self._note)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        self._depth -= 1
        if self._depth:
            return
        for number in list(self._handlers):
            if _signal.getsignal(number) == self._note:
                _swap_handler(number, self._handlers[number])
        while self._arrived:
            number, frame = self._arrived.popitem()
            self._handlers[number](number, frame)

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C, or a request to terminate, waits for this thread's block to end."""
        waiting = _signal.SIGINT in self._arrived or _signal.SIGTERM in self._arrived
        return waiting and self._thread == threading.get_ident()

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Another signal's handler may raise while we swap, and leave this one in place.
        if self._depth:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)

    def after_fork(self) -> None:
        if self._thread != threading.get_ident():
            self._depth = 0  # The thread that would have ended the block is not in this process.


deferred = _Deferral()
process.after_fork(deferred.after_fork)
