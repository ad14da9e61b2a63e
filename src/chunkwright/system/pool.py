"""Worker processes that outlast their tasks, and whose death fails only the task at hand.

The pools of the standard library will not do. They either fork a process that may have threads and
open files, or import the user's main module again, and one dead worker fails every task.
"""

import _thread
import os
import pickle
import queue
import selectors
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from chunkwright.system import process

K = TypeVar("K")
R = TypeVar("R")

# A terminal sends Ctrl-C to the whole group. Only the parent is to act on it, from the first line.
_PROGRAM = f"""
import _signal, sys
_signal.signal(_signal.SIGINT, _signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""
_CLEAN_UP_SECONDS = 30


class Died(NamedTuple):
    """In place of a result: the worker ended before it gave one."""

    status: int

    def __str__(self) -> str:
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"ended with status {self.status}"


def in_processes(
    tasks: Iterable[tuple[K, Callable[[], R]]], processes: int
) -> Generator[tuple[K, R | Died], None, None]:
    """Call each task in one of `processes` workers, and yield its key and result as it ends.

    A task is taken only when a worker is free for it. Tasks and results must pickle, and a task
    that raises ends its worker. Close the iterator to interrupt the tasks and wait for their end.
    """
    waiting, idle, workers = iter(tasks), list[_Worker](), list[_Worker]()

    def start_next() -> None:
        if (taken := next(waiting, None)) is None:
            return
        if not idle:
            workers.append(_Worker())
            idle.append(workers[-1])
        worker, (key, task) = idle.pop(), taken
        worker.send(task)
        busy.register(worker.results, selectors.EVENT_READ, (worker, key))

    try:
        with selectors.DefaultSelector() as busy:
            for _ in range(processes):
                start_next()
            while busy.get_map():
                worker, key = busy.select()[0][0].data
                busy.unregister(worker.results)
                if not isinstance(result := worker.receive(), Died):
                    idle.append(worker)
                yield key, result
                start_next()
    finally:
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.wait()


class _Worker:
    """The parent's end of a process that runs `serve`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdin and self._process.stdout
        self._tasks, self.results = self._process.stdin, self._process.stdout

    def send(self, task: Callable[[], object]) -> None:
        with suppress(BrokenPipeError):  # `receive` tells of it.
            _send(pickle.dumps(task), self._tasks)

    def receive(self) -> Any:
        try:
            return pickle.load(self.results)
        except (EOFError, pickle.UnpicklingError):
            self.dismiss()
            return Died(self.wait())

    def dismiss(self) -> None:
        with suppress(BrokenPipeError):
            self._tasks.close()
        self.results.close()

    def wait(self) -> int:
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLEAN_UP_SECONDS)
        finally:
            self._process.kill()  # It is stuck in C, or the user will not wait.
        return self._process.wait()


def serve() -> NoReturn:
    """Be a worker: run the tasks from standard input, until the parent closes it or dies."""
    process.tune_start_up()
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no result.
    tasks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        _thread.interrupt_main(signal.SIGTERM)
        tasks.put(None)

    status = 1
    try:
        process.interrupt_on_sigterm(once=True)
        threading.Thread(target=listen, daemon=True).start()
        for task in iter(tasks.get, None):
            _send(pickle.loads(task)(), results)
    except (KeyboardInterrupt, BrokenPipeError):
        status = 128 + signal.SIGTERM
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # Python cannot shut down while the listener holds standard input.


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
