"""Load and transform items, here or in worker processes, and give them in their order.

On Linux the workers are forked, as a DataLoader's are, so that the source and the transform need
not pickle.
"""

import io
import itertools
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import numpy as np

from chunkwright.datasets.fields import is_tensor
from chunkwright.datasets.items import Source
from chunkwright.errors import DataError, WrongTypeError
from chunkwright.system import process

Transform: TypeAlias = Callable[[Any], Any] | None

_MOST_TASK_ROWS = 256
_TASKS_PER_WORKER = 2

_job: tuple[Any, Transform] = None, None
"""In a worker: what gives items by their numbers, and the transform."""


def load(
    source: Source, transform: Transform, workers: int, ahead_nbytes: int
) -> Generator[Any, None, None]:
    """The transformed items. Workers keep about `ahead_nbytes` ahead. Close it to end them."""
    if workers and (transform is not None or source.by_index is not None):
        yield from _in_workers(source, transform, workers, ahead_nbytes)
    else:
        # With `map`, a stray StopIteration would end the pack in silence.
        for row, item in enumerate(source.items):
            yield _transformed(row, item, transform)


def _transformed(row: int, item: Any, transform: Transform) -> Any:
    try:
        return item if transform is None else transform(item)
    except Exception as error:
        error.add_note(f"raised by pre_transform at row {row}")
        raise


def _in_workers(
    source: Source, transform: Transform, workers: int, ahead_nbytes: int
) -> Generator[Any, None, None]:
    import multiprocessing
    from concurrent.futures import Future
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    context = multiprocessing.get_context(process.start_method())
    pool = ProcessPoolExecutor(workers, context, _start_worker, (source.by_index, transform))
    inputs = (
        itertools.starmap(_pickled, enumerate(source.items))
        if source.by_index is None
        else itertools.repeat(b"", source.length or 0)
    )
    tasks: deque[tuple[Future[list[bytes]], int]] = deque()
    most_tasks, task_rows, sent = _TASKS_PER_WORKER * workers, 1, 0
    try:
        while True:
            while len(tasks) < most_tasks and (given := list(itertools.islice(inputs, task_rows))):
                tasks.append((pool.submit(_load, sent, given), sum(map(len, given))))
                sent += len(given)
            if not tasks:
                return
            task, given_nbytes = tasks.popleft()
            items = task.result()
            row_nbytes = (given_nbytes + sum(map(len, items))) // len(items)
            affordable = max(ahead_nbytes // most_tasks // row_nbytes, 1)
            task_rows = min(len(items) + 1, affordable, _MOST_TASK_ROWS)
            yield from map(pickle.loads, items)
    except BrokenProcessPool:
        raise DataError(
            "cannot pack: a worker died, perhaps for lack of memory or on an error that does not "
            "pickle. Pack with num_workers=0 to see the cause."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(by_index: Any, transform: Transform) -> None:
    import multiprocessing

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _job
    _job = by_index, transform
    process.ignore_ctrl_c()
    threading.Thread(target=end_with_parent, daemon=True).start()
    # Or all workers would draw the same numbers.
    np.random.seed()  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)


def _load(first: int, given: Sequence[bytes]) -> list[bytes]:
    by_index, transform = _job
    items = []
    for row, pickled in enumerate(given, first):
        item = pickle.loads(pickled) if by_index is None else by_index[row]
        items.append(_pickled(row, _transformed(row, item, transform)))
    return items


def _pickled(row: int, item: Any) -> bytes:
    """Each item is pickled at once, since a source may reuse its buffers."""
    try:
        _ItemPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise WrongTypeError(
            f"cannot pass row {row} between processes: {error}. Pack with num_workers=0."
        ) from None
    return buffer.getvalue()


class _ItemPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A slice of a tensor would take all of the tensor along.
        if is_tensor(value):
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return (bytes, (bytes(value),)) if isinstance(value, memoryview) else NotImplemented
