"""A remote file, read in few requests.

A parser asks for a few hundred bytes at a time, and learns from each answer what to ask next. So
`read` fetches more than it is asked for, and keeps it. A batch names all that it needs, so
`read_batch` only shapes the requests. But ranges run through gaps, so where tiny chunks of several
arrays alternate, batches bring the same bytes again and again. Once they have asked for more than
the file holds, and if it fits in the cache, they too keep what they fetch.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Self

from chunkwright.model.bytes import ByteSource, Range
from chunkwright.model.types import Buffer
from chunkwright.model.units import KiB, MiB
from chunkwright.storage.ranges import read_together

HEAD_NBYTES = 256 * KiB
"""The request that opens a file brings this much. Often that is all of its metadata."""

_CAPACITY_NBYTES = 8 * MiB
_BLOCK_NBYTES = 32 * KiB
_LEAST_FETCH_NBYTES = 64 * KiB
_MOST_FETCH_NBYTES = MiB
"""This takes about as long to arrive as one more request takes to be answered."""

_MISSES_PER_DOUBLING = 3


class BlockCache(ByteSource):
    """`source` behind a cache of the blocks last used. `head` is how the file starts."""

    remote = True

    def __init__(self, source: ByteSource, head: Buffer = b"") -> None:
        self.location, self._source = source.location, source
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._misses = self._batched_nbytes = 0
        self._keep(0, head)

    @property
    def nbytes(self) -> int:
        return self._source.nbytes

    @property
    def identity(self) -> Hashable:
        return self._source.identity

    def inputs(self) -> list[str]:
        return self._source.inputs()

    def read(self, offset: int, nbytes: int) -> Buffer:
        if (cached := self._cached(offset, nbytes)) is not None:
            return cached
        if nbytes >= _MOST_FETCH_NBYTES:
            return self.read_batch([(self, [(offset, nbytes)])])[0]
        start, stop = self._surroundings(offset, offset + nbytes)
        fetched = self._source.read(start, stop - start)
        self._keep(start, fetched)
        return memoryview(fetched)[offset - start :][:nbytes]

    @classmethod
    def read_batch(cls, requests: Sequence[tuple[Self, Sequence[Range]]]) -> list[Buffer]:
        parts: list[Buffer] = []
        for cache, ranges in requests:
            cache._keep_if_repeated(ranges)
            found = [cache._cached(*wanted) for wanted in ranges]
            missing = [wanted for wanted, part in zip(ranges, found, strict=True) if part is None]
            fetched = iter(read_together(cache._source, missing))
            parts += [next(fetched) if part is None else part for part in found]
        return parts

    def close(self) -> None:
        with self._lock:
            self._blocks.clear()
        self._source.close()

    def _keep_if_repeated(self, ranges: Sequence[Range]) -> None:
        """Load the blocks of a batch, if this is a small file whose bytes are being read again."""
        if (total := self.nbytes) > _CAPACITY_NBYTES:
            return
        self._batched_nbytes += sum(nbytes for _, nbytes in ranges)
        if self._batched_nbytes <= total:
            return
        wanted = {number for each in ranges for number in self._numbers(*each)}
        with self._lock:
            starts = [number * _BLOCK_NBYTES for number in sorted(wanted - self._blocks.keys())]
        spans = [(start, min(_BLOCK_NBYTES, total - start)) for start in starts]
        for start, block in zip(starts, read_together(self._source, spans), strict=True):
            self._keep(start, block)

    def _cached(self, offset: int, nbytes: int) -> Buffer | None:
        numbers = self._numbers(offset, nbytes)
        with self._lock:
            if not all(number in self._blocks for number in numbers):
                return None
            for number in numbers:
                self._blocks.move_to_end(number)
            blocks = [self._blocks[number] for number in numbers]
        return memoryview(b"".join(blocks))[offset % _BLOCK_NBYTES :][:nbytes]

    def _numbers(self, offset: int, nbytes: int) -> range:
        """The blocks that hold a range."""
        if not nbytes:
            return range(0)
        if offset < 0 or offset + nbytes > self.nbytes:
            raise self._truncated(offset + nbytes)
        return range(offset // _BLOCK_NBYTES, (offset + nbytes - 1) // _BLOCK_NBYTES + 1)

    def _surroundings(self, start: int, stop: int) -> tuple[int, int]:
        """What to fetch for a miss. A file that has missed often will again, so it gets more."""
        with self._lock:
            doublings, self._misses = self._misses // _MISSES_PER_DOUBLING, self._misses + 1
            nbytes = min(_LEAST_FETCH_NBYTES << min(doublings, 16), _MOST_FETCH_NBYTES)
            first, end = start // _BLOCK_NBYTES, -(-stop // _BLOCK_NBYTES)
            total = -(-self.nbytes // _BLOCK_NBYTES)
            while (end - first) * _BLOCK_NBYTES < nbytes:
                # What is written later mostly lies later, so look back only where that is known.
                if end < total and end not in self._blocks:
                    end += 1
                elif first and first - 1 not in self._blocks:
                    first -= 1
                else:
                    break
        return first * _BLOCK_NBYTES, min(end * _BLOCK_NBYTES, self.nbytes)

    def _keep(self, start: int, data: Buffer) -> None:
        """Keep bytes that start at the edge of a block, and end at one or with the file."""
        view = memoryview(data)
        numbers = itertools.count(start // _BLOCK_NBYTES)
        with self._lock:
            for number, at in zip(numbers, range(0, len(view), _BLOCK_NBYTES), strict=False):
                self._blocks[number] = bytes(view[at : at + _BLOCK_NBYTES])
            while len(self._blocks) * _BLOCK_NBYTES > _CAPACITY_NBYTES:
                self._blocks.popitem(last=False)
