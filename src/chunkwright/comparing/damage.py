"""Decode every stored chunk of an array, and name each that fails."""

from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from chunkwright.comparing.values import Budget, reads_in_turn, stored_coords
from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Advance, item_nbytes
from chunkwright.engine.workers import Workers, even_slices
from chunkwright.errors import BudgetError, CorruptError
from chunkwright.model.findings import Difference, ValuesToCheck
from chunkwright.model.grid import Box
from chunkwright.model.types import Coords
from chunkwright.model.units import MiB, format_size
from chunkwright.planning.footprint import batch_count

_COPIES_OF_A_CHUNK = 3
"""As it is stored, between two filters, and decoded."""


def check_values(
    array: ValuesToCheck, workers: Workers, budget: Budget, advance: Advance
) -> tuple[list[Difference], int]:
    """Find the damaged chunks of an array. Also count the bytes that were decoded."""
    memory, held, _ = budget
    access = open_access(array.backing, Workers(1))
    chunk_nbytes = Box.whole(access.layout.chunks).size * item_nbytes(access.layout.dtype)
    most = batch_count(chunk_nbytes)
    threads = _threads(access, workers, memory - held, most * chunk_nbytes)
    if not threads:
        needed = held + _COPIES_OF_A_CHUNK * most * chunk_nbytes + MiB
        raise BudgetError(
            f"cannot check {access.label} within memory={format_size(memory)}: one of its chunks "
            f"has {format_size(chunk_nbytes)}. Raise memory to {-(-needed // 10**6)}MB."
        )
    coords = stored_coords(access)  # Only now, as a listing is checked by reading chunks.
    if isinstance(access, ChunkAccess):
        access.backing.expect(len(coords))

    def check(batch: slice) -> tuple[list[Difference], float]:
        return list(_damaged(array.path, access, coords[batch])), len(coords[batch]) / len(coords)

    found = []
    with closing(Workers(threads).map(check, even_slices(len(coords), most))) as results:
        for damaged, share in results:
            found += damaged
            advance(share)
    corners = coords * np.array(access.layout.chunks, np.int64)
    sides = np.minimum(np.array(access.layout.shape, np.int64) - corners, access.layout.chunks)
    return found, int(sides.prod(axis=1).sum()) * access.layout.dtype.itemsize


def _threads(access: Access, workers: Workers, room: int, batch_nbytes: int) -> int:
    fitting = max(room, 0) // (_COPIES_OF_A_CHUNK * batch_nbytes)
    return min(1 if reads_in_turn(access) else workers.threads, fitting)


def _damaged(path: str, access: Access, coords: Coords) -> Iterator[Difference]:
    if isinstance(access, ChunkAccess):
        with suppress(CorruptError):
            access.coder.load(coords)
            return
    for coord in map(tuple, coords.tolist()):
        box = access.grid.box(coord)
        try:
            access.read_box(box)
        except CorruptError as error:
            cells = ", ".join(f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
            message = f"chunk {coord}, which holds [{cells}], is damaged: {error.cause}"
            yield Difference(path, "damage", message, box.start, coord)
