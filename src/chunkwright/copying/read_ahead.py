"""Fetch a copy's small remote arrays many at a time, as each would otherwise wait for a reply."""

from collections.abc import Callable, Mapping

from chunkwright.engine.fetched import FetchedChunks
from chunkwright.model.backing import Backing, ChunkBacking, Layout
from chunkwright.model.grid import Box
from chunkwright.model.units import KiB, MiB
from chunkwright.storage.stamps import ask_each

_MOST_CHUNKS = 16
_SMALL_NBYTES = 256 * KiB
_HELD_NBYTES = 2 * MiB
_HELD_ARRAYS = 256


class ReadAhead:
    """Of the arrays in `layouts`, each small one is fetched once, with those that follow it."""

    def __init__(self, layouts: Mapping[str, Layout], open_array: Callable[[str], Backing]) -> None:
        self._open_array = open_array
        self._waiting = {
            path: _nbytes(layout)
            for path, layout in layouts.items()
            if 0 < layout.grid.count <= _MOST_CHUNKS and _nbytes(layout) <= _SMALL_NBYTES
        }
        self._held: dict[str, Backing] = {}

    def fetched(self, path: str, backing: Backing) -> Backing:
        """What to read in place of an array's `backing`."""
        if self._waiting.pop(path, None) is not None:
            paths = self._next_paths()
            backings = [backing, *map(self._open_array, paths)]
            found = ask_each(_fetched, backings, remote=True)
            self._held.update(zip([path, *paths], found, strict=True))
        return self._held.pop(path, backing)

    def _next_paths(self) -> list[str]:
        room = _HELD_NBYTES - sum(_nbytes(each.layout) for each in self._held.values())
        paths: list[str] = []
        for path, nbytes in self._waiting.items():
            if (room := room - nbytes) < 0 or len(paths) + len(self._held) >= _HELD_ARRAYS:
                break
            paths.append(path)
        for path in paths:
            del self._waiting[path]
        return paths


def _nbytes(layout: Layout) -> int:
    return layout.grid.count * layout.chunk_nbytes


def _fetched(backing: Backing) -> Backing:
    if not isinstance(backing, ChunkBacking):
        return backing
    layout = backing.layout
    return FetchedChunks(backing, layout.grid.touched(Box.whole(layout.shape)))
