"""The results of tasks that are still needed: the latest in memory, and the rest on disk."""

import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from chunkwright.storage.scratch import ScratchFile, local_folder

_SMALL_NBYTES = 4096
"""A smaller result takes little more memory than the note of where it lies."""

_Extent = tuple[int, int]


class Results:
    """Values by key, of which about `nbytes` stay in memory. One thread at a time may call it."""

    def __init__(self, nbytes: int, folder: str | None) -> None:
        self._room, self._folder = nbytes, folder
        self._recent: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._pinned: dict[Hashable, Any] = {}
        self._spilled: dict[Hashable, list[_Extent]] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._file: ScratchFile | None = None
        self._end = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent or key in self._pinned or key in self._spilled

    def __getitem__(self, key: Hashable) -> Any:
        if key in self._recent:
            self._recent.move_to_end(key)
            return self._recent[key][0]
        if key in self._pinned:
            return self._pinned[key]
        head, *buffers = map(self._read, self._spilled[key])
        return pickle.loads(head, buffers=buffers)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        base = getattr(value, "base", None)
        if isinstance(base, np.ndarray) and base.nbytes > value.nbytes:
            value = value.copy()  # A slice would keep the whole of its parent in memory.
        if (nbytes := sizeof(value)) < _SMALL_NBYTES:
            self._pinned[key] = value
            return
        self._recent[key] = value, nbytes
        self._room -= nbytes
        while self._room < 0 and len(self._recent) > 1:
            self._spill_oldest()

    def discard(self, key: Hashable) -> None:
        self._room += self._recent.pop(key, (None, 0))[1]
        self._pinned.pop(key, None)
        for offset, nbytes in self._spilled.pop(key, ()):
            self._free[nbytes].append(offset)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _spill_oldest(self) -> None:
        key, (value, nbytes) = self._recent.popitem(last=False)
        self._room += nbytes
        buffers: list[pickle.PickleBuffer] = []
        head = None
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            head = pickle.dumps(value, 5, buffer_callback=buffers.append)
        if head is None:
            self._pinned[key] = value
        else:
            parts = memoryview(head), *(buffer.raw() for buffer in buffers)
            self._spilled[key] = list(map(self._write, parts))

    def _write(self, part: memoryview) -> _Extent:
        if self._file is None:
            self._file = ScratchFile.create(self._folder or local_folder(), part.nbytes)
        # An array's blocks are mostly of one size, so their places are soon used again.
        if free := self._free[part.nbytes]:
            offset = free.pop()
        else:
            offset, self._end = self._end, self._end + part.nbytes
        self._file.write(offset, part)
        return offset, part.nbytes

    def _read(self, extent: _Extent) -> memoryview:
        assert self._file is not None
        room = np.empty(extent[1], np.uint8).data
        self._file.read_into(extent[0], room)
        return room
