"""Read Dask arrays a box at a time, and still run each task once.

Dask's own schedulers forget everything between two calls, so a mean would be computed again for
each box of an anomaly. Here one graph serves all reads of all arrays. A read runs the tasks that
it lacks, and a result is kept until the last task or read that needs it is done.
"""

import heapq
import itertools
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from graphlib import TopologicalSorter
from typing import Any

import dask
import numpy as np
from dask._task_spec import DataNode, convert_legacy_graph
from dask.base import get_scheduler
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.order import order

from chunkwright.errors import DataError
from chunkwright.model.grid import Box
from chunkwright.model.types import Values
from chunkwright.views.dask.allowance import Allowance, block_nbytes
from chunkwright.views.dask.results import Results


class Computation:
    """Some Dask arrays, which may share tasks. Nothing is computed until it is read."""

    last_pass = False
    """No cell will be read twice from now on, so a block may go once all of it has been read."""

    def __init__(self, arrays: Sequence[Any], allowance: Allowance) -> None:
        self._allowance, self._lock = allowance, threading.Lock()
        self._edges = {
            array.name: [[0, *itertools.accumulate(lengths)] for lengths in array.chunks]
            for array in arrays
        }
        client = allowance.client or getattr(get_scheduler(), "__self__", None)
        on_cluster = hasattr(client, "persist")
        self._blocks = _OnCluster(arrays, client) if on_cluster else _OnThreads(arrays, allowance)

    def read(self, array: Any, box: Box, out: Values) -> None:
        """Fill `out` with a box of one of the arrays."""
        allowance, blocks = self._allowance, self._touched(array.name, box)
        count = max(allowance.threads, allowance.waiting_nbytes // 2 // (block_nbytes(array) or 1))
        with self._lock:
            while batch := dict(itertools.islice(blocks, count)):
                self._blocks.compute(list(batch))
                for key, home in batch.items():
                    part = home & box
                    values = np.asarray(self._blocks.take(key, part.size * self.last_pass))
                    if values.shape != home.shape:
                        raise DataError(
                            f"the Dask block {key} has the shape {values.shape}, but its array "
                            f"declares {home.shape}. Give map_blocks the right chunks=."
                        )
                    part.of(out, box.start)[...] = part.of(values, home.start)

    def close(self) -> None:
        self._blocks.close()

    def _touched(self, name: str, box: Box) -> Iterator[tuple[Hashable, Box]]:
        edges = self._edges[name]
        spans = [
            range(bisect_right(cuts, start) - 1, bisect_left(cuts, stop))
            for cuts, start, stop in zip(edges, box.start, box.stop, strict=True)
        ]
        for coord in itertools.product(*spans):
            start, stop = (
                tuple(cuts[at + end] for cuts, at in zip(edges, coord, strict=True))
                for end in (0, 1)
            )
            if (home := Box(start, stop)).size:
                yield (name, *coord), home


class _OnThreads:
    def __init__(self, arrays: Sequence[Any], allowance: Allowance) -> None:
        self._unread: dict[Hashable, int] = {}
        """How many cells of each block have yet to be read."""
        for array in arrays:
            sizes = map(math.prod, itertools.product(*array.chunks))
            for key, size in zip(flatten(array.__dask_keys__()), sizes, strict=True):
                self._unread[key] = self._unread.get(key, 0) + size
        graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
        graph = arrays[0].__dask_optimize__(graph, list(self._unread))
        self._tasks = convert_legacy_graph(dict(graph))
        self._rank = order(self._tasks)
        self._users: dict[Hashable, set[Hashable]] = {key: set() for key in self._tasks}
        """For each result, the tasks that need it and have yet to run."""
        for key, task in self._tasks.items():
            for needed in task.dependencies:
                self._users[needed].add(key)
        self._results = Results(allowance.waiting_nbytes, allowance.folder)
        serial = get_scheduler() is dask.get or dask.config.get("num_workers", None) == 1
        self._threads = 1 if serial else allowance.threads
        self._pool = ThreadPoolExecutor(self._threads, "chunkwright-dask")

    def compute(self, keys: list[Hashable]) -> None:
        """Run the tasks that these blocks lack, in the order that Dask finds to need least room."""
        for key in keys:
            self._unread[key] = max(self._unread[key], 1)
        sorter = TopologicalSorter(self._lacking(keys))
        sorter.prepare()
        ready: list[tuple[int, Any]] = []
        running: dict[Future[Any], Hashable] = {}
        while sorter.is_active():
            for key in sorter.get_ready():
                heapq.heappush(ready, (self._rank[key], key))
            while ready and len(running) < self._threads:
                key = heapq.heappop(ready)[1]
                running[self._start(key)] = key
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                self._finish(key := running.pop(future), future.result())
                sorter.done(key)
            del future  # It holds its result.

    def take(self, key: Hashable, cells: int) -> Any:
        """A block that was computed, of which so many cells are now read for the last time."""
        values = self._value(key)
        self._unread[key] -= cells
        self._release(key)
        return values

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._results.close()

    def _lacking(self, keys: list[Hashable]) -> dict[Hashable, list[Hashable]]:
        """The tasks to run, each with those of them that it waits for."""
        lacking: dict[Hashable, list[Hashable]] = {}
        pending = [key for key in keys if not self._has(key)]
        while pending:
            if (key := pending.pop()) not in lacking:
                needs = self._tasks[key].dependencies
                lacking[key] = [each for each in needs if not self._has(each)]
                pending += lacking[key]
                for needed in needs:
                    self._users[needed].add(key)  # It has left if its block is read a second time.
        return lacking

    def _start(self, key: Hashable) -> Future[Any]:
        task = self._tasks[key]
        inputs = {needed: self._value(needed) for needed in task.dependencies}
        return self._pool.submit(copy_context().run, task, inputs)

    def _finish(self, key: Hashable, value: Any) -> None:
        for needed in self._tasks[key].dependencies:
            self._users[needed].discard(key)
            self._release(needed)
        self._results[key] = value

    def _release(self, key: Hashable) -> None:
        if not self._users[key] and self._unread.get(key, 0) <= 0:
            self._results.discard(key)

    def _has(self, key: Hashable) -> bool:
        return key in self._results or isinstance(self._tasks[key], DataNode)

    def _value(self, key: Hashable) -> Any:
        task = self._tasks[key]
        return task() if isinstance(task, DataNode) else self._results[key]


class _OnCluster:
    """The workers compute all blocks, and hold or spill them until the end."""

    def __init__(self, arrays: Sequence[Any], client: Any) -> None:
        self._client, self._fetched = client, dict[Hashable, Any]()
        kept = client.futures_of(client.persist(list(arrays)))
        self._futures = {future.key: future for future in kept}

    def compute(self, keys: list[Hashable]) -> None:
        values = self._client.gather([self._futures[key] for key in keys])
        self._fetched = dict(zip(keys, values, strict=True))

    def take(self, key: Hashable, cells: int) -> Any:
        return self._fetched.pop(key)

    def close(self) -> None:
        self._futures.clear()


class ComputedArray:
    """One Dask array behind NumPy's slicing, with a step of one."""

    def __init__(self, array: Any, allowance: Allowance, *, once: bool) -> None:
        """`once`: no cell will be read twice."""
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        self.dask, self._array = array.dask, array
        self._computation = Computation([array], allowance)
        self._computation.last_pass = once

    def __getitem__(self, key: tuple[slice, ...]) -> Values:
        spans = [span.indices(length) for span, length in zip(key, self.shape, strict=True)]
        box = Box(tuple(span[0] for span in spans), tuple(span[1] for span in spans))
        self._computation.read(self._array, box, values := np.empty(box.shape, self.dtype))
        return values

    def close(self) -> None:
        self._computation.close()
