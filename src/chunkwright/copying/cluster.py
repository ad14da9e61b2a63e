"""The same blocks as on one machine, as tasks on a Dask cluster.

A task carries paths and boxes, never handles, and owns whole chunks or shards, so running it
twice does no harm. A Zarr target is written by the workers. An HDF5 file has one writer, so
there workers send back encoded chunks and this process stores them.
"""

import itertools
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from chunkwright.copying.plan import Resources
from chunkwright.copying.request import CopyRequest
from chunkwright.copying.tasks import (
    Assignment,
    Outbox,
    Receipt,
    SourceRecipe,
    halt,
    move_block,
    spill_block,
)
from chunkwright.engine.transfer import Advance, Transfer, batch_nbytes
from chunkwright.errors import FileError, MissingDependencyError, WrongTypeError
from chunkwright.model.backing import Backing, ChunkBacking, FlatBacking
from chunkwright.model.grid import Grid
from chunkwright.model.messages import warn
from chunkwright.model.tree import Tree
from chunkwright.planning.strategy import Strategy
from chunkwright.storage.locations import absolute, is_remote
from chunkwright.storage.scratch import ScratchObjects, check_room, new_scratch
from chunkwright.system.resources import default_budget

_TASKS_PER_WORKER = 3
"""How many tasks the scheduler holds at a time, whatever the size of the job."""

_PATIENCE_SECONDS = 10


@contextmanager
def connect(request: CopyRequest) -> Iterator["Cluster"]:
    """Reach the request's cluster, and find out what each of its workers may use."""
    with client_of(request.executor) as client:
        yield Cluster(client, _worker_resources(client, request))


def client_of(executor: Any) -> Any:
    """A client, from itself or from its scheduler's address. Only one made here is closed."""
    if not isinstance(executor, str):
        if not (hasattr(executor, "submit") and hasattr(executor, "nthreads")):
            raise WrongTypeError(
                f"executor={executor!r:.60} is not a Dask client. Pass a distributed.Client, or a "
                "scheduler's address. On one machine, leave it out: threads are used anyway."
            )
        return nullcontext(executor)
    try:
        from distributed import Client
    except ImportError:
        raise MissingDependencyError(
            "a cluster needs Dask. Install chunkwright's 'dask' extra."
        ) from None
    try:
        return Client(executor, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FileError(
            f"cannot reach a Dask scheduler at {executor!r}: {error}. Check the address."
        ) from None


def _worker_resources(client: Any, request: CopyRequest) -> Resources:
    _await_worker(client)
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    # Dask starts to pause a worker at 80% of its limit, and the worker itself needs room.
    limits = [worker["memory_limit"] // 2 or default_budget() // len(workers) for worker in workers]
    threads = request.threads or min(worker["nthreads"] for worker in workers)
    scratch = request.scratch_folder and absolute(request.scratch_folder)
    return Resources(request.memory_nbytes or min(limits), 0, threads, scratch, len(workers))


def _await_worker(client: Any) -> None:
    if client.nthreads():
        return
    # An adaptive cluster starts its first worker only once a task is waiting.
    probe = client.submit(int, pure=False)
    try:
        probe.result(timeout=_PATIENCE_SECONDS)
    except TimeoutError:
        warn("the Dask cluster has no workers yet. Waiting for the first.")
        probe.result()


class Cluster:
    """Runs the blocks of a transfer as tasks."""

    def __init__(self, client: Any, resources: Resources) -> None:
        self._client, self.resources = client, resources

    def run(
        self,
        origin: str | Tree,
        opener: Callable[[Tree], Backing],
        transfer: Transfer,
        strategy: Strategy,
        advance: Advance,
        *,
        returned: bool,
    ) -> float:
        """Move one array, whose source each worker opens in `origin` with `opener`.

        With `returned`, workers send back their encoded chunks, and this process stores them.
        Return the most by which a value was rounded as it was read.
        """
        recipe = SourceRecipe(origin, opener, transfer.source.layout)
        target, writer = transfer.target.backing, None
        assert not isinstance(target, FlatBacking)
        if returned:
            assert isinstance(target, ChunkBacking)
            writer, target = target, Outbox(target.label, target.layout, target.pipeline)
        count, blocks = transfer.blocks(strategy.block)
        with self._scratch(strategy, transfer.source.layout.dtype.itemsize) as scratch:
            assignment = Assignment(recipe, target, strategy, scratch, transfer.target.omits_fill)
            share, error = 1.0, 0.0

            def receive(done: float, receipt: Receipt) -> None:
                nonlocal error
                error = max(error, receipt.max_error)
                for coords, encoded in receipt.parcels:
                    assert writer is not None
                    writer.store(coords, encoded)
                advance(done)

            if strategy.read_block is not None:
                incoming, share = Grid(transfer.shape, strategy.read_block), 0.6
                step = (1 - share) / incoming.count
                self._each(spill_block, assignment, incoming.pieces(), partial(receive, step))
            self._each(move_block, assignment, blocks, partial(receive, share / max(count, 1)))
        return error

    def _each(
        self,
        task: Callable[..., Any],
        assignment: Assignment,
        items: Iterable[Any],
        receive: Callable[[Any], object],
    ) -> None:
        from distributed import KilledWorker, as_completed

        client, queue = self._client, iter(items)
        # As a task's result rather than scattered data, it can be made again if a worker dies.
        shared = client.submit(bytes, pickle.dumps(assignment), pure=False)
        running = as_completed(loop=client.loop)
        unfinished = {shared}

        def top_up() -> None:
            room = _TASKS_PER_WORKER * max(len(client.nthreads()), 1) - running.count()
            for item in itertools.islice(queue, max(room, 1)):
                unfinished.add(future := client.submit(task, shared, item, pure=False))
                running.add(future)

        try:
            top_up()
            for future in running:
                receive(future.result())
                unfinished.remove(future)
                future.release()
                top_up()
        except BaseException as error:
            self._stop(assignment, unfinished)
            action = f"cannot copy {assignment.target.label}"
            if isinstance(error, KilledWorker):
                raise FileError(
                    f"{action}: one of its tasks has ended several workers. If they ran out of "
                    "memory, set a lower memory for each."
                ) from None
            if isinstance(error, CancelledError):
                raise FileError(
                    f"{action}: the cluster cancelled its tasks, or the scheduler has gone. "
                    "Check the cluster, and try again."
                ) from None
            raise

    def _stop(self, assignment: Assignment, futures: set[Any]) -> None:
        """See that no task writes while or after the target is cleared away.

        Dask reports a task as cancelled while its thread runs on, so each worker is asked.
        """
        client, keys = self._client, {future.key for future in futures}
        if client.status != "running":
            return
        # If the cluster is out of reach, the error that brought us here is the one to tell.
        with suppress(Exception):
            client.cancel(list(futures))
            # Until the scheduler has heard, it may hand a task to a worker that joins.
            while any(keys.intersection(held) for held in client.processing().values()):
                time.sleep(0.02)
            client.run(halt, assignment.name, on_error="ignore")

    @contextmanager
    def _scratch(self, strategy: Strategy, itemsize: int) -> Iterator[str | ScratchObjects | None]:
        if strategy.read_block is None or (place := self.resources.scratch) is None:
            yield None
            return
        if is_remote(place):
            batch = batch_nbytes(strategy, itemsize)
            with new_scratch(place, strategy.scratch_nbytes, batch) as objects:
                assert isinstance(objects, ScratchObjects)
                yield objects
            return
        check_room(place, strategy.scratch_nbytes)
        path = os.path.join(place, f".chunkwright-{uuid.uuid4().hex}.scratch")
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
            yield path
        finally:
            with suppress(FileNotFoundError):
                os.remove(path)
