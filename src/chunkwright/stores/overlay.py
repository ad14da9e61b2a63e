"""Which ranges of a file have newer bytes elsewhere."""

from bisect import bisect_right
from collections.abc import Iterator

from chunkwright.stores.record import Extent


class Overlay:
    """Ranges that do not overlap, each with its place in a store that only grows."""

    def __init__(self, end: int = 0, *, merge: bool = True) -> None:
        """With `merge`, neighbours become one range; without, each write keeps its edges."""
        self.end = end
        """Where the store's next new bytes go."""
        self._merge = merge
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._sources: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._starts)

    def __iter__(self) -> Iterator[Extent]:
        for start, stop, source in zip(self._starts, self._stops, self._sources, strict=True):
            yield Extent(start, stop - start, source)

    def within(self, start: int, stop: int) -> Iterator[Extent]:
        """The covered parts of `start:stop`, in order."""
        starts, stops = self._starts, self._stops
        at = bisect_right(stops, start)
        while at < len(starts) and starts[at] < stop:
            low = max(start, starts[at])
            yield Extent(low, min(stop, stops[at]) - low, self._sources[at] + low - starts[at])
            at += 1

    def place(self, offset: int, nbytes: int) -> int:
        """Where in the store a write should go. Writing a range again takes no new space."""
        at = bisect_right(self._starts, offset) - 1
        if at >= 0 and offset + nbytes <= self._stops[at]:
            return self._sources[at] + offset - self._starts[at]
        return self.end

    def add(self, offset: int, nbytes: int, source: int) -> None:
        """Note bytes that are in the store, over whatever covered their range."""
        starts, stops, sources = self._starts, self._stops, self._sources
        stop = offset + nbytes
        self.end = max(self.end, source + nbytes)
        first = last = bisect_right(stops, offset)
        while last < len(starts) and starts[last] < stop:
            last += 1
        rows = [(offset, stop, source)]
        if first < last:
            if stop <= stops[first] and source - sources[first] == offset - starts[first] >= 0:
                return
            if starts[first] < offset:
                rows.insert(0, (starts[first], offset, sources[first]))
            if stops[last - 1] > stop:
                rows.append((stop, stops[last - 1], sources[last - 1] + stop - starts[last - 1]))
        elif (
            self._merge
            and first
            and stops[first - 1] == offset
            and sources[first - 1] + offset - starts[first - 1] == source
        ):
            stops[first - 1] = stop
            return
        starts[first:last], stops[first:last], sources[first:last] = zip(*rows, strict=True)
