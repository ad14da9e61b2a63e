"""Memory maps, and advice to the kernel and the allocator. Advice that is refused is dropped."""

import mmap
from contextlib import suppress

import numpy as np

_READ_AHEAD_NBYTES = 2**30
"""Pages read ahead in a file larger than this would mostly be evicted before their turn."""


def map_file(descriptor: int) -> memoryview:
    """Map a whole file for scattered reads. Touching it past the file's end kills the process."""
    mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    if len(mapped) > _READ_AHEAD_NBYTES:
        with suppress(OSError):
            mapped.madvise(mmap.MADV_RANDOM)
    return memoryview(mapped)


def shared_map(values: object) -> mmap.mmap | None:
    """The map behind an array, if its pages can be given back without losing anything."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return None if values.mode == "c" else values.base
        values = values.base
    return None


def release_pages(mapped: mmap.mmap) -> None:
    """Give back the pages that were read, which until then count as this process's memory."""
    with suppress(OSError):
        mapped.madvise(mmap.MADV_DONTNEED)


def keep_freed_blocks(nbytes: int) -> None:
    """Have malloc keep freed blocks of up to `nbytes`, rather than fault them in again.

    glibc gives them back to the system until it has once seen a larger block freed. This one is
    never touched, and so costs nothing.
    """
    np.empty(nbytes, np.uint8)
