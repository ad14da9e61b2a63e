"""Decoded chunks that recent reads used only a part of."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from chunkwright.geometry.types import Buffer

_ENTRY_NBYTES = 300
"""What Python spends on an entry besides its bytes."""


class ChunkCache:
    """One for each open file, so that its bound holds however many arrays the file has.

    The oldest entry goes first. Unlike least-recently-used, that lets a hit take no lock.
    """

    def __init__(self, capacity_nbytes: int) -> None:
        self.capacity_nbytes = capacity_nbytes
        self._entries: OrderedDict[Hashable, Buffer] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        self.get = self._entries.get

    def holds(self, count: int, chunk_nbytes: int) -> bool:
        return count * (chunk_nbytes + _ENTRY_NBYTES) <= self.capacity_nbytes

    def put(self, key: Hashable, chunk: Buffer) -> None:
        if not self.holds(1, len(chunk)):
            return
        with self._lock:
            if key not in self._entries:
                self._entries[key] = chunk
                self._nbytes += len(chunk) + _ENTRY_NBYTES
            while self._nbytes > self.capacity_nbytes:
                self._nbytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_NBYTES
