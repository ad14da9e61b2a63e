"""Requests from a forked process, such as a DataLoader's worker.

obstore's threads do not survive a fork and cannot be started again, so a request would wait for
ever. Such a process has a fresh interpreter make its requests, which ends when it does.
"""

import copyreg
import functools
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

from chunkwright.errors import FileError
from chunkwright.system import process

_Method = TypeVar("_Method", bound=Callable[..., Any])

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as relay; relay.serve()"


class _Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def call(self, *request: Any) -> Any:
        with self._lock:
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            try:
                _send(request, self._process.stdin)
                failure, result = pickle.load(self._process.stdout)
            except BaseException as error:
                self._stop()  # Or the next request would get this one's answer.
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise FileError(
                        "the process that makes our requests has died. Try again."
                    ) from None
                raise
        if failure is not None:
            raise failure
        return result

    def _stop(self) -> None:
        child, self._process = self._process, None
        with suppress(OSError), child:
            child.kill()


_relays: list[_Relay] = []
"""The last is this process's own. Those before it are inherited, and must be left alone."""


def relayed(method: _Method) -> _Method:
    """For a method of a picklable object that uses obstore."""

    @functools.wraps(method)
    def call(self: object, *arguments: Any) -> Any:
        if not _relays:
            return method(self, *arguments)
        return _relays[-1].call(self, method.__name__, [*map(_settled, arguments)])

    return cast(_Method, call)


def serve() -> None:
    process.ignore_ctrl_c()
    # Using the first of each place again keeps its connections open.
    known: dict[bytes, Any] = {}
    with suppress(EOFError, BrokenPipeError):
        while True:
            store, name, arguments = pickle.load(sys.stdin.buffer)
            store = known.setdefault(pickle.dumps(store), store)
            answer: tuple[Exception | None, Any]
            try:
                answer = None, _settled(getattr(store, name)(*arguments))
            except Exception as error:
                answer = error, None
            _send(answer, sys.stdout.buffer)


def _settled(value: Any) -> Any:
    """An iterator over a list can be pickled, unlike a generator."""
    return iter(list(value)) if isinstance(value, Iterator) else value


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickler = pickle.Pickler(pipe)
    pickler.dispatch_table = copyreg.dispatch_table | {memoryview: lambda m: (bytes, (bytes(m),))}
    pickler.dump(message)
    pipe.flush()


def _after_fork() -> None:
    if _relays or "obstore" in sys.modules:
        _relays.append(_Relay())


process.after_fork(_after_fork)
