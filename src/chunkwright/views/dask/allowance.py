"""What the computing of Dask arrays may use, out of the budget of a job."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkwright.errors import BudgetError
from chunkwright.model.frozen import frozen
from chunkwright.model.messages import warn
from chunkwright.model.units import format_size

_TASK_BLOCKS = 4
"""A task holds its inputs, its result and a temporary or two."""


@frozen
class Allowance:
    threads: int
    running_nbytes: int
    """For the tasks that are running."""
    waiting_nbytes: int
    """For results that wait to be used. The rest of them go to `folder`."""
    folder: str | None = None
    client: Any = None
    """A cluster to compute on. The default is the client that Dask itself would use, if any."""

    @property
    def nbytes(self) -> int:
        return self.running_nbytes + self.waiting_nbytes


def is_dask_array(values: Any) -> bool:
    return hasattr(type(values), "__dask_graph__") and hasattr(type(values), "numblocks")


def block_nbytes(array: Any) -> int:
    return int(math.prod(array.chunksize) * array.dtype.itemsize)


def allow(
    arrays: Sequence[Any], memory_nbytes: int, threads: int, label: str, *, strict: bool, **how: Any
) -> Allowance:
    """Take up to five eighths of a budget. With `strict`, blocks that cannot fit are refused."""
    most, final = memory_nbytes // 2, max(map(block_nbytes, arrays))
    largest = max(final, *map(_largest_step_nbytes, arrays), 1)
    too_large = (
        f"Dask blocks of {format_size(largest)}, and memory={format_size(memory_nbytes)} has no "
        f"room for those. Raise memory to {math.ceil(4 * largest / 1e6)}MB, or open the data with "
        "smaller chunks=."
    )
    if strict and 2 * final > most:
        raise BudgetError(f"cannot compute {label}: it has {too_large}")
    if strict and 2 * largest > most:
        # Dask may yet read just a slice of such a block.
        warn(f"{label} may take more memory than it was given: it comes from {too_large}")
    threads = max(min(threads, most // (_TASK_BLOCKS * largest)), 1)
    return Allowance(threads, min(threads * _TASK_BLOCKS * largest, most), most // 4, **how)


def _largest_step_nbytes(array: Any) -> int:
    """The largest block of any array from which this one is computed."""
    layers = getattr(array.__dask_graph__(), "layers", {}).values()
    notes = (layer.collection_annotations or {} for layer in layers)
    sizes = (
        math.prod(note["chunksize"]) * np.dtype(note["dtype"]).itemsize
        for note in notes
        if note.get("chunksize") and note.get("dtype") is not None
    )
    return int(max((size for size in sizes if not math.isnan(size)), default=0))
