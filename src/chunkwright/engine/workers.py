"""The threads that decode and encode."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from chunkwright.model.frozen import frozen
from chunkwright.model.units import whole_number
from chunkwright.system import errands, memory, process
from chunkwright.system.resources import usable_cores

T = TypeVar("T")
R = TypeVar("R")

_KEPT_STAGING_NBYTES = 8 * 2**20
_local = threading.local()


@frozen
class Workers:
    """A share of the process's pool. Work started from within a task runs on that task's thread."""

    threads: int

    def __init__(self, threads: int | None = None) -> None:
        if threads is None:
            threads = getattr(_local, "default_threads", None) or usable_cores()
        object.__setattr__(self, "threads", whole_number("threads", threads, 1))

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Hold to this share whatever this thread starts meanwhile, as the reads of a view."""
        before, _local.default_threads = getattr(_local, "default_threads", None), self.threads
        try:
            yield
        finally:
            _local.default_threads = before

    def each(self, task: Callable[[T], object], items: Iterable[T]) -> None:
        """Run `task` on all items, in any order. The caller works too; none outlives the call."""
        queue, parallel = self._peek(items)
        if not parallel:
            for item in queue:
                task(item)
            return
        turn, stop = threading.Lock(), threading.Event()

        def drain() -> None:
            try:
                while not stop.is_set():
                    with turn:
                        taken = list(itertools.islice(queue, 1))
                    if not taken:
                        return
                    task(taken[0])
            finally:
                stop.set()

        helpers: list[Future[None]] = []
        try:
            helpers.extend(self.submit(drain) for _ in range(self.threads - 1))
            _as_task(drain)
        finally:
            stop.set()
            errands.settle(helpers)
        # A cancelled helper stays in the pool's queue, and must not keep the caller's buffers.
        task, queue = id, iter(())
        for helper in helpers:
            if not helper.cancelled():
                helper.result()

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """Results in order, computed at most `threads + 1` ahead of the one that the caller holds.

        Close the iterator if you leave it early.
        """
        queue, parallel = self._peek(items)
        if not parallel:
            yield from map(task, queue)
            return
        ahead: deque[Future[R]] = deque()
        try:
            for item in queue:
                ahead.append(self.submit(task, item))
                if len(ahead) > self.threads + 1:
                    ahead[0].result()
                    yield ahead.popleft().result()
            while ahead:
                ahead[0].result()
                yield ahead.popleft().result()
        finally:
            errands.settle(ahead)

    @property
    def shares(self) -> bool:
        """Whether work that this thread starts now would go to others."""
        return self.threads > 1 and not getattr(_local, "busy", False)

    def _peek(self, items: Iterable[T]) -> tuple[Iterator[T], bool]:
        rest = iter(items)
        first = list(itertools.islice(rest, 2))
        queue, errand = itertools.chain(first, rest), errands.current.get()
        parallel = len(first) > 1 and self.shares and may_wait()
        return errand.checked(queue) if errand else queue, parallel

    def submit(self, task: Callable[..., R], *arguments: Any) -> Future[R]:
        """Start a task on the pool. Only a thread that `shares` may wait for it."""
        if errand := errands.current.get():
            task = partial(errand.run, task)
        return _submit(_pool(self.threads, behind=bool(errand)), _as_task, task, *arguments)


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Results in order, each made while the caller has the one before. `read` may use Workers."""
    with ThreadPoolExecutor(1, thread_name_prefix="chunkwright") as reader:
        ahead: deque[Future[R]] = deque()
        for item in items:
            ahead.append(reader.submit(read, item))
            if len(ahead) > 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def write_behind(jobs: Iterable[Iterator[object]]) -> None:
    """Run through each job's steps on another thread, while this one makes the next job.

    Steps may use Workers. After an error here, only their tasks at hand are waited for.
    """
    errand, queue = errands.Errand(), iter(jobs)
    running: list[Future[None]] = []

    def run(steps: Iterator[object]) -> None:
        for _ in steps:
            errand.check()

    with ThreadPoolExecutor(1, thread_name_prefix="chunkwright") as writer:
        try:
            job = next(queue, None)
            while job is not None:
                running = [_submit(writer, copy_context().run, errand.run, run, job)]
                job = next(queue, None)
                running[0].result()
        finally:
            errand.call_off()
            errands.settle(running)


def may_wait() -> bool:
    """Whether this thread can wait for others. They might need a lock that it holds."""
    return not any(is_held() for is_held in process.library_locks)


def staging(nbytes: int) -> memoryview:
    """Scratch bytes for this thread, good until its next call. Reuse spares the page faults."""
    kept: memoryview | None = getattr(_local, "staging", None)
    if kept is None or len(kept) < nbytes:
        kept = np.empty(nbytes, np.uint8).data
        if nbytes <= _KEPT_STAGING_NBYTES:
            _local.staging = kept
    return kept[:nbytes]


def even_slices(count: int, most: int) -> Iterator[slice]:
    """Cut `range(count)` into the fewest runs of at most `most`, of nearly equal length."""
    step = math.ceil(count / math.ceil(count / most)) if count else 1
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def tapered_slices(count: int, least: int, most: int, threads: int) -> Iterator[slice]:
    """Cut `range(count)` into tasks that get shorter towards the end, so threads finish together.

    All but the last are multiples of `least`, and no longer than `most` unless `least` is.
    """
    first = 0
    while first < count:
        length = max(min((count - first) // (2 * threads), most) // least, 1) * least
        yield slice(first, min(first + length, count))
        first += length


def _submit(pool: ThreadPoolExecutor, task: Callable[..., R], *arguments: Any) -> Future[R]:
    try:
        return pool.submit(task, *arguments)
    except RuntimeError:
        # A pool takes no work once the interpreter is exiting, but exit hooks may write.
        done: Future[R] = Future()
        done.set_result(task(*arguments))
        return done


def _as_task(task: Callable[..., R], *arguments: Any) -> R:
    _local.busy = True
    try:
        return task(*arguments)
    finally:
        _local.busy = False


@cache
def _pool(threads: int, behind: bool) -> ThreadPoolExecutor:
    """A read holds its threads until it ends, so the work behind it has a pool of its own."""
    memory.keep_freed_blocks(_KEPT_STAGING_NBYTES)
    return ThreadPoolExecutor(threads, thread_name_prefix="chunkwright")


# A child inherits the pools but none of their threads.
process.after_fork(_pool.cache_clear)
