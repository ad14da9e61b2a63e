"""Share a job's memory, threads and cluster with the xarray objects that are its sources."""

from contextlib import ExitStack
from dataclasses import replace

from chunkwright.copying.overhead import Overhead
from chunkwright.copying.request import CopyRequest
from chunkwright.engine.workers import Workers
from chunkwright.errors import OptionError
from chunkwright.storage.locations import is_remote
from chunkwright.system.resources import default_budget
from chunkwright.views.sources import xarray_trees


def share_with_xarray(
    request: CopyRequest, overhead: Overhead, stack: ExitStack
) -> tuple[CopyRequest, Overhead]:
    """Prepare those sources, and give what is left for moving the values.

    A cluster computes their blocks and this process stores them: a worker that took a part of the
    copy would have to compute again whatever that part shares with the others.
    """
    if not isinstance(request.sources, list) or not (trees := xarray_trees(request.sources)):
        return request, overhead
    from chunkwright.views.dask.allowance import allow

    if request.resume:
        raise OptionError(
            f"cannot resume {request.target!r}: nothing tells whether an xarray object is the same "
            "as in an earlier run. Give the paths of its files, or leave out resume."
        )
    client = None
    if request.executor is not None:
        from chunkwright.copying.cluster import client_of

        client = stack.enter_context(client_of(request.executor))
    for tree in trees:
        tree.target_format = tree.target_format or request.format
    lazy, folder = [tree for tree in trees if tree.dask_arrays], request.scratch_folder
    running_nbytes = waiting_nbytes = 0
    for tree in lazy:
        allowance = allow(
            tree.dask_arrays,
            request.memory_nbytes or default_budget(),
            Workers(request.threads).threads,
            repr(tree.location),
            strict=request.memory_nbytes is not None,
            folder=None if is_remote(folder or "") else folder,
            client=client,
        )
        tree.allowance = replace(allowance, waiting_nbytes=allowance.waiting_nbytes // len(lazy))
        running_nbytes = max(running_nbytes, allowance.running_nbytes)
        waiting_nbytes += tree.allowance.waiting_nbytes
    request, reserved_nbytes = replace(request, executor=None), running_nbytes + waiting_nbytes
    return request, replace(overhead, request=request, reserved_nbytes=reserved_nbytes)


def begin_last_pass(request: CopyRequest) -> None:
    """Say that each cell is now read for the last time. Planning may have read some already."""
    for tree in xarray_trees(request.sources) if isinstance(request.sources, list) else ():
        tree.begin_last_pass()
