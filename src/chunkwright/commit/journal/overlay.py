"""A file as a library sees it: the bytes on disk, under those that wait in the journal.

h5py calls these methods from inside HDF5, which does not survive an exception there. So they
never raise: the first failure is kept, and later writes go to memory.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from chunkwright.commit.journal.journal import Custody
from chunkwright.commit.journal.record import PAYLOADS_OFFSET, Extent
from chunkwright.errors import ClosedError
from chunkwright.model.types import Buffer
from chunkwright.system import disk, process

_WRITEBACK_NBYTES = 4 << 20
_RUN_NBYTES = 512 << 10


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


class OverlaidFile:
    """A binary file object. It owns no descriptor, and refers to no owner."""

    def __init__(self, data: int, nbytes: int, *, writable: bool, durable: bool = False) -> None:
        self.data = data
        self.journal = -1
        self.nbytes = nbytes
        self.committed_nbytes = 0
        """Writes below this go to the journal, and the rest straight to the file."""
        self.custody: Custody | None = None
        """Asked before each write reaches the disk."""
        self.overlay = Overlay()
        self.failure: BaseException | None = None
        self.signature_offset = -1
        """Once the file is open, only a second opening reads eight bytes here."""
        self.reopened = False
        self._position = 0
        self._diverted = not writable
        self._memory = bytearray()
        self._in_memory = Overlay()
        self._durable = durable
        self._unsent_nbytes = 0
        self._early_sync = disk.EarlySync()
        self._run: memoryview | None = None
        """While writes are gathered, room for those that wait."""
        self._run_start = self._run_stop = -1
        if writable:
            _WRITABLE.add(self)

    def begin(self, journal: int, *, merge: bool = True) -> None:
        """Take all that the file now holds as committed."""
        self.journal = journal
        self.committed_nbytes = self.nbytes
        self.overlay = Overlay(PAYLOADS_OFFSET, merge=merge)

    def lay_over(self, journal: int, extents: Iterable[Extent]) -> None:
        self.journal = journal
        for extent in extents:
            self.overlay.add(*extent)

    def divert(self) -> None:
        """From now on, nothing reaches the disk."""
        self._diverted = True

    def detach(self) -> None:
        """The descriptors are about to be closed, and their numbers given to other files."""
        self._fail(ClosedError("the file was closed. Open it again."))
        self.data = self.journal = -1

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = self.nbytes + offset if whence else offset

    def tell(self) -> int:
        return self._position

    def truncate(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def flush(self) -> None:
        """Only a commit makes anything last."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Join writes that follow one another in the file. All are made when the block ends."""
        self._run = memoryview(bytearray(_RUN_NBYTES))
        try:
            yield
        finally:
            self._end_run()
            self._run = None

    def write(self, data: Buffer) -> None:
        offset, stop = self._position, self._position + len(data)
        if stop > self.nbytes:
            self.nbytes = stop
        if (run := self._run) is None:
            self._write(offset, data)
            return
        if offset != self._run_stop or stop - self._run_start > _RUN_NBYTES:
            self._end_run()
            if offset < self.committed_nbytes or 2 * len(data) > _RUN_NBYTES:
                self._write(offset, data)
                return
            self._run_start = offset
        run[offset - self._run_start : stop - self._run_start] = data
        self._run_stop = stop

    def _end_run(self) -> None:
        start, stop, self._run_stop = self._run_start, self._run_stop, -1
        if self._run is not None and stop > start:
            self._write(start, self._run[: stop - start])

    def _write(self, offset: int, data: Buffer) -> None:
        nbytes = len(data)
        if not self._diverted:
            try:
                if offset >= self.committed_nbytes:
                    self._append(offset, data)
                else:
                    self._stage(offset, memoryview(data))
                self._unsent_nbytes += nbytes
                if self._unsent_nbytes > _WRITEBACK_NBYTES:
                    self._send()
                return
            except BaseException as error:
                self._fail(error)
        source = self._in_memory.place(offset, nbytes)
        self._memory[source : source + nbytes] = memoryview(data)
        self._in_memory.add(offset, nbytes, source)

    def readinto(self, buffer: Buffer) -> None:
        offset, out = self._position, memoryview(buffer)
        if offset == self.signature_offset and len(out) == 8:
            # HDF5 is looking for another file, and would take this one for it.
            self.reopened, out[:] = True, bytes(8)
            return
        try:
            self._fill(offset, out)
        except BaseException as error:
            self._fail(error)
            out[:] = bytes(len(out))

    def read_at(self, offset: int, nbytes: int) -> bytes:
        """For our own use, so it may raise."""
        out = bytearray(nbytes)
        self._fill(offset, memoryview(out))
        return bytes(out)

    def write_at(self, offset: int, data: bytes) -> None:
        self._position = offset
        self.write(data)

    def _fill(self, offset: int, out: memoryview) -> None:
        self._end_run()
        self._read_data(offset, out)
        if self.overlay:
            for start, nbytes, source in self.overlay.within(offset, offset + len(out)):
                _read(self.journal, source, out[start - offset :][:nbytes])
        if self._in_memory:
            for start, nbytes, source in self._in_memory.within(offset, offset + len(out)):
                out[start - offset :][:nbytes] = self._memory[source : source + nbytes]

    def _read_data(self, offset: int, out: memoryview) -> None:
        """Read the bytes that lie under the overlay."""
        _read(self.data, offset, out)

    def _stage(self, offset: int, data: memoryview) -> None:
        nbytes = min(len(data), self.committed_nbytes - offset)
        source = self.overlay.place(offset, nbytes)
        if self.custody:
            self.custody.check_journal()
        disk.write(self.journal, source, data[:nbytes])
        self.overlay.add(offset, nbytes, source)
        if nbytes < len(data):
            self._append(self.committed_nbytes, data[nbytes:])

    def _append(self, offset: int, data: Buffer) -> None:
        if self.custody:
            self.custody.before_append(offset + len(data))
        try:
            disk.write(self.data, offset, data)
        except BaseException:
            if self.custody:
                self.custody.settle()
            raise

    def _send(self) -> None:
        self._unsent_nbytes = 0
        if self._durable:
            disk.start_writeback(self.data)
            self._early_sync.start(self.data)
            if self.overlay:
                disk.start_writeback(self.journal)

    def _fail(self, error: BaseException) -> None:
        # The traceback's frames hold buffers that HDF5 is about to free.
        self.failure = self.failure or error.with_traceback(None)
        self._diverted = True


def _read(descriptor: int, offset: int, out: memoryview) -> None:
    """What lies past the end reads as zeros."""
    while out:
        count = disk.preadv(descriptor, [out], offset)
        if not count:
            out[:] = bytes(len(out))
            return
        offset, out = offset + count, out[count:]


def _disown(view: OverlaidFile) -> None:
    """Fail a forked child's copy, whose flush or close would write over the parent's work."""
    view._fail(
        ClosedError(
            "this writable handle belongs to the process that opened it, not to a forked child. "
            "Open the file again in the child."
        )
    )


_WRITABLE = process.reset_after_fork(_disown)
