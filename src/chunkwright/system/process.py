"""This process and others: what belongs to it, what a fork inherits, and what runs at exit.

A forked child has copies of its parent's handles, and none of its threads. It must never close,
commit or clean up what is the parent's. So whatever writes has an `Owner` or is closed by
`finalize`, and whatever holds threads or locks is in a `reset_after_fork` set.
"""

import atexit
import gc
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_kept: list[object] = []

_YOUNG_OBJECTS = 50_000
_IMPORTED_OBJECTS = 200_000
"""The first collection waits for more objects than a command's imports make."""

at_exit, cancel_at_exit = atexit.register, atexit.unregister
"""Hooks run last to first, and so before the finalizers of what was opened earlier."""

library_locks: list[Callable[[], bool]] = []
"""For each library that has one lock for the whole process, whether this thread holds it."""


class Owner:
    """The process that made this object."""

    __slots__ = ("pid",)

    def __init__(self) -> None:
        self.pid = os.getpid()

    @property
    def is_current(self) -> bool:
        """False in a child, even one forked by C code that ran no `after_fork` hook."""
        return self.pid == os.getpid()


def finalize(holder: object, close: Callable[[], object]) -> "weakref.finalize[Any, Any]":
    """Call `close` once, when asked, when `holder` is dropped or at exit, but never in a child."""
    owner = Owner()
    return weakref.finalize(holder, lambda: owner.is_current and close())


def after_fork(hook: Callable[[], object]) -> None:
    """Run `hook` in each forked child, after the hooks that were given before it."""
    os.register_at_fork(after_in_child=hook)


def reset_after_fork(reset: Callable[[T], object]) -> "weakref.WeakSet[T]":
    """Give a weak set, on each member of which a forked child calls `reset`."""
    members: weakref.WeakSet[T] = weakref.WeakSet()
    after_fork(lambda: [reset(each) for each in list(members)])
    return members


def keep_alive(*inherited: object) -> None:
    """Never collect these in a forked child, so that no finalizer acts on the parent's file."""
    _kept.append(inherited)


def is_running(pid: int) -> bool:
    """Whether a process has that number, whoever its user is."""
    try:
        os.getpgid(pid)
    except (OSError, OverflowError, TypeError):
        return False
    return True


def boot_id() -> str:
    """Name this start of this machine. Empty if the system does not say."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def pid_space() -> str:
    """Tell apart machines and containers that share a host name. Empty if the system cannot."""
    with suppress(OSError):
        if boot := boot_id():
            return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


# The rest changes the whole process, and so is only for processes of our own.


def tune_start_up() -> None:
    """Make the imports of a command quicker. It must come before NumPy's."""
    # We do no linear algebra, and starting its threads is a good part of importing NumPy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage, so frequent collections only slow the start.
    gc.set_threshold(_YOUNG_OBJECTS)
    if "numpy" not in sys.modules:
        gc.set_threshold(_IMPORTED_OBJECTS)
        gc.callbacks.append(lambda *_: gc.set_threshold(_YOUNG_OBJECTS))


def ending_quickly(command: Callable[[], int]) -> int:
    """Run a command, with whose status the process is to end, and spare it Python's last steps.

    Threads are still waited for, and the exit hooks of the command's own work still run. What is
    left out is taking apart every module, which shows in a short job.
    """
    status: int | None = None

    def end() -> None:
        if status is not None:
            with suppress(OSError, ValueError):  # Python reports what it cannot flush.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    at_exit(end)
    status = command()
    return status


def interrupt_on_sigterm(*, once: bool = False) -> None:
    """Let SIGTERM clean up as Ctrl-C does. With `once`, a second one cannot cut the clean-up."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if once:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    def repeat(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an interrupt that strikes in a finalizer, so send it again after that."""
        if not issubclass(unraisable.exc_type, KeyboardInterrupt):
            sys.__unraisablehook__(unraisable)
            return
        signal.signal(signal.SIGTERM, interrupt)
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
        timer.daemon = True
        timer.start()

    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = repeat
    signal.signal(signal.SIGTERM, interrupt)


def start_method() -> str:
    """How multiprocessing is to start workers: by a fork, where the system's libraries allow it."""
    return "fork" if sys.platform == "linux" else "spawn"


def ignore_ctrl_c() -> None:
    """Leave Ctrl-C, which a terminal sends to a whole process group, to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def discard_output(descriptor: int) -> None:
    """Send all that is still written to a broken pipe nowhere, or Python complains at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
