"""The engine's front door."""

from chunkwright.engine.base import Access
from chunkwright.engine.cache import ChunkCache
from chunkwright.engine.chunks import ChunkAccess
from chunkwright.engine.flat import FlatAccess
from chunkwright.engine.held import WriteBuffer
from chunkwright.engine.plain import PlainAccess
from chunkwright.engine.regions import RegionAccess
from chunkwright.engine.workers import Workers
from chunkwright.formats.backing import Backing, ChunkStore, FlatStore, PlainStore

__all__ = ["Access", "open_access"]


def open_access(
    backing: Backing,
    workers: Workers | None = None,
    *,
    cache: ChunkCache | None = None,
    buffer: WriteBuffer | None = None,
) -> Access:
    """With no `cache` and no `buffer`, nothing stays in memory from one call to the next."""
    workers = workers or Workers()
    if isinstance(backing, PlainStore) and cache is not None:
        return PlainAccess(backing, workers, cache, buffer or WriteBuffer(0))
    if isinstance(backing, ChunkStore):
        return ChunkAccess(backing, workers, cache or ChunkCache(0), buffer or WriteBuffer(0))
    if isinstance(backing, FlatStore):
        return FlatAccess(backing, workers)
    return RegionAccess(backing, workers)
