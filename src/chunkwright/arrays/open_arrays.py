"""The arrays that one open file has in use, with their decoded chunks and their held writes."""

import operator
from collections.abc import Hashable

from chunkwright.engine.access import Access
from chunkwright.engine.chunks import ChunkAccess, ChunkCache
from chunkwright.engine.routes import open_access
from chunkwright.engine.workers import Workers
from chunkwright.engine.writer import WriteBuffer
from chunkwright.model.backing import RegionBacking
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.spec import ArraySpec
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.system import signals

_MOST_OPEN = 256


class OpenArrays:
    """Access to each array in use. Only `ready` and `spec` may be used without a lock."""

    def __init__(
        self, workers: Workers, *, cache_nbytes: int, held_nbytes: int, fill_missing: bool
    ) -> None:
        self.capacity_nbytes = cache_nbytes + held_nbytes
        self.ready: dict[str, Access] = {}
        """By path, those that can be used as they are."""
        self._workers, self._fill_missing = workers, fill_missing
        self._cache, self._buffer = ChunkCache(cache_nbytes), WriteBuffer(held_nbytes)
        self._by_identity: dict[Hashable, Access] = {}
        self._outgrown: dict[Hashable, ChunkAccess] = {}
        """Those of an older shape that still hold writes, for their successors to take over."""
        self._specs: dict[str, ArraySpec] = {}

    def open(self, tree: Tree, path: str) -> Access:
        if max(len(self.ready), len(self._by_identity)) >= _MOST_OPEN:
            self.forget(tree)
        # Two names for one array must share what is cached and held, or one would go stale.
        identity = tree.identity(path) if tree.writable else path
        if (access := self._by_identity.get(identity)) is None:
            backing = tree.backing(path)
            if self._fill_missing and isinstance(backing, RegionBacking):
                backing.allow_missing_sources()
            access = open_access(backing, self._workers, cache=self._cache, buffer=self._buffer)
            if identity in self._outgrown:
                with signals.deferred:
                    self._outgrown[identity].hand_over(access)
                    del self._outgrown[identity]
            self._by_identity[identity] = access
        library = tree.writable and isinstance(access.backing, RegionBacking)
        if library and self.spec(tree, path).elsewhere:
            self.flush()  # A virtual array shows other arrays, whose writes may be held.
        else:
            self.ready[path] = access
        return access

    def spec(self, tree: Tree, path: str) -> ArraySpec:
        if (spec := self._specs.get(path)) is None:
            spec = self._specs[path] = tree.spec(path)
        return spec

    def resize(self, tree: Tree, path: str, shape: Shape) -> None:
        """Resize an array. If it grows, held chunks stay held, so many appends encode them once."""
        if not all(map(operator.ge, shape, tree.own_shape(path))):
            # An HDF5 array that stayed open would be cut with the filter mask of an older write.
            self.forget(tree)
            tree.resize(path, shape)
            return
        identity = tree.identity(path)
        # Where arrays share their dimensions, any of them may change with this one.
        shared = CAPABILITIES[tree.format].shared_dimensions
        changing = list(self._by_identity) if shared else [identity]
        with signals.deferred:
            for each in changing:
                self._retire(each)
            self._specs = {}
        try:
            tree.resize(path, shape)
        finally:
            if identity in self._outgrown:
                self.open(tree, path)

    def flush(self) -> None:
        self._buffer.flush()

    def forget(self, tree: Tree | None) -> None:
        """Store what is held, and drop what is known of arrays."""
        self.flush()
        if tree is not None and tree.writable:
            with signals.deferred:  # HDF5 may write as it closes an array.
                self._drop()
        else:
            self._drop()

    def discard(self) -> None:
        """Drop what is held and cached, because the file is no longer as they knew it."""
        self._buffer.holders.clear()  # An interrupted write may have left them in any state.
        self._buffer = WriteBuffer(self._buffer.capacity_nbytes)
        self._cache = ChunkCache(self._cache.capacity_nbytes)

    def _retire(self, identity: Hashable) -> None:
        if (access := self._by_identity.pop(identity, None)) is None:
            return
        self.ready = {path: each for path, each in self.ready.items() if each is not access}
        if isinstance(access, ChunkAccess) and access.held.chunks:
            self._outgrown[identity] = access

    def _drop(self) -> None:
        self.ready, self._by_identity, self._outgrown, self._specs = {}, {}, {}, {}
