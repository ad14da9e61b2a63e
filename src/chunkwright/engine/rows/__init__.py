"""Many scattered rows of an array in one call, with no Python spent on each chunk."""

from collections.abc import Sequence

from chunkwright.engine.access import Access
from chunkwright.engine.routes import open_access
from chunkwright.engine.rows.cached import CachedRows, row_nbytes
from chunkwright.engine.rows.direct import FileMap, MappedRows, Rows, windows
from chunkwright.engine.workers import Workers
from chunkwright.model.backing import Backing, FlatBacking

__all__ = ["CachedRows", "Rows", "open_rows", "windows"]


def open_rows(backings: Sequence[Backing], workers: Workers, cache_nbytes: int) -> list[Rows]:
    """Readers for arrays that are read together, and keep `cache_nbytes` decoded between them.

    Most of the cache is shared out by size, so that it covers as many rows of one array as of
    another. The rest is shared evenly, which lets a small array in long chunks stay whole.
    """
    accesses = [open_access(backing, workers) for backing in backings]
    widths = {
        access: row_nbytes(access)
        for access in accesses
        if access.layout.nbytes and not isinstance(access.backing, FlatBacking)
    }
    total = sum(width * access.layout.shape[0] for access, width in widths.items())
    maps: dict[int, FileMap | None] = {}

    def reader(access: Access) -> Rows:
        backing = access.backing
        if access in widths:
            share = 0.75 * widths[access] * access.layout.shape[0] / total + 0.25 / len(widths)
            return CachedRows(access, widths[access], int(share * cache_nbytes))
        if isinstance(backing, FlatBacking) and access.layout.nbytes:
            if id(backing.source) not in maps:
                maps[id(backing.source)] = FileMap.of(backing.source)
            if (mapped := maps[id(backing.source)]) and mapped.covers(backing):
                return MappedRows(access, mapped)
        return Rows(access)

    return [reader(access) for access in accesses]
