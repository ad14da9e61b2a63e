"""Read as much of a chunk index as is asked for, with one batch of requests for each level."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from chunkwright.formats.hdf5.index.header import index_root, layout_message
from chunkwright.formats.hdf5.index.nodes import (
    CHECKSUM_NBYTES,
    Contents,
    Declined,
    Entries,
    FileFormat,
    IndexedArray,
    Node,
    Numbering,
    Parser,
    require,
    with_checksum,
)
from chunkwright.model.bytes import ByteSource
from chunkwright.model.chunk_map import ChunkIndex, are_likely_sizes
from chunkwright.model.grid import Grid
from chunkwright.model.types import Buffer, Coords, Values
from chunkwright.model.units import MiB

_BATCH_NBYTES = 8 * MiB
"""The most of a level that is in memory at a time, and so the largest node that we read."""

_LOCAL_BATCH_NBYTES = MiB
"""Only requests gain from longer batches."""


class _Progress(NamedTuple):
    """What has been read. It is replaced whole, so look-ups need no lock and failures no undo."""

    array: IndexedArray
    numbering: Numbering
    found: ChunkIndex
    read: Values
    """The address and length of each node that has been read."""
    unread: Sequence[Node]
    """The children of those that have not, in the order of their keys."""
    spans: Values
    """The first keys of `unread`, and their stops."""


class IndexReader:
    """The chunk index of the array whose object header lies at `address`. Any thread may use it.

    Once anything in it has proved damaged or unknown, every method gives None.
    """

    def __init__(
        self,
        source: ByteSource,
        file: FileFormat,
        address: int,
        grid: Grid,
        maxshape: tuple[int | None, ...],
        *,
        filtered: bool,
    ) -> None:
        self.source = source
        self.declined = ""
        """Why the index is left to libhdf5, if it is."""
        self._file, self._address = file, address
        self._grid, self._maxshape, self._filtered = grid, maxshape, filtered
        self._progress: _Progress | None = None
        self._loading = threading.Lock()

    def covering(self, coords: Coords) -> ChunkIndex | None:
        """An index that is right for `coords`, reading only the branches that lead to them."""
        if (progress := self._progress) is not None and not _needed(progress, coords):
            return progress.found
        return self._load(coords)

    def whole(self) -> ChunkIndex | None:
        return self._load(None)

    def nodes(self) -> Values | None:
        """The offset in the file and the length of each of the index's nodes."""
        if self.whole() is None or self._progress is None:
            return None
        return np.asarray(self._progress.read + np.array([self._file.base, 0]))

    def redirected(self, coords: Coords, moves: Mapping[int, int]) -> dict[int, bytes] | None:
        """By their offsets, the nodes that change if some chunks at `coords` lie elsewhere.

        `moves` has their new offsets by their old. None unless the nodes point to them all.
        """
        if self.covering(coords) is None:
            return None
        base, width = self._file.base, self._file.address_nbytes
        progress, changed, left = self._start(), {}, dict(moves)
        while needed := _needed(progress, coords):
            below: list[Node] = []
            for node in map(progress.unread.__getitem__, needed):
                old = bytes(self.source.read(base + node.address, node.nbytes))
                contents, new = node.parse([node], [old]), bytearray(old)
                below += contents.children
                for at in itertools.chain(*contents.pointers):
                    if to := left.pop(base + int.from_bytes(old[at : at + width], "little"), 0):
                        new[at : at + width] = (to - base).to_bytes(width, "little")
                if new != old:
                    summed = with_checksum(old[:-CHECKSUM_NBYTES]) == old
                    body = new[:-CHECKSUM_NBYTES]
                    changed[base + node.address] = with_checksum(body) if summed else bytes(new)
            progress = progress._replace(unread=below, spans=_spans(below))
        return None if left else changed

    def _load(self, coords: Coords | None) -> ChunkIndex | None:
        with self._loading:
            if self.declined:
                return None
            try:
                progress = self._descend(self._progress or self._start(), coords)
            except Declined as reason:
                self.declined, self._progress = str(reason), None
                return None
            self._progress = progress
            return progress.found

    def _start(self) -> _Progress:
        require(self._file.address_nbytes <= 8, "addresses of at most 8 bytes")
        message = layout_message(self._read_header, self._address, self._file)
        array, numbering, root = index_root(
            message, self._file, self._grid, self._maxshape, self._filtered
        )
        nothing = np.empty((0, 2), np.int64)
        found = ChunkIndex(self.source, self._grid.counts, nothing, None, nothing[:, 0])
        if root.entries is not None:
            found = self._merged(found, [root.entries], array)
        return _Progress(array, numbering, found, nothing, root.children, _spans(root.children))

    def _descend(self, progress: _Progress, coords: Coords | None) -> _Progress:
        """Read the nodes above `coords`, or all. No byte is read twice, so this ends."""
        entries = []
        while needed := _needed(progress, coords):
            level = [progress.unread[place] for place in needed]
            unread = [node for place, node in enumerate(progress.unread) if place not in needed]
            ranges = self._ranges(level)
            read = np.concatenate([progress.read, ranges])
            starts, lengths = read[read[:, 0].argsort(kind="stable")].T
            require((np.diff(starts) >= lengths[:-1]).all(), "nodes that do not overlap")
            for contents in self._parse(level, ranges):
                unread += contents.children
                if contents.entries is not None:
                    entries.append(contents.entries)
            unread.sort(key=attrgetter("first", "stop"))
            progress = progress._replace(read=read, unread=unread, spans=_spans(unread))
        return progress._replace(found=self._merged(progress.found, entries, progress.array))

    def _parse(self, level: Sequence[Node], ranges: Values) -> Iterator[Contents]:
        batch_nbytes = _BATCH_NBYTES if self.source.remote else _LOCAL_BATCH_NBYTES
        batch_numbers = ((ranges[:, 1].cumsum() - 1) // batch_nbytes).tolist()
        for _, batch in itertools.groupby(zip(batch_numbers, level, strict=True), itemgetter(0)):
            nodes = [node for _, node in batch]
            places = [(self._file.base + node.address, node.nbytes) for node in nodes]
            kinds: dict[Parser, tuple[list[Node], list[Buffer]]] = defaultdict(lambda: ([], []))
            parts = self.source.read_batch([(self.source, places)])
            for node, part in zip(nodes, parts, strict=True):
                kinds[node.parse][0].append(node)
                kinds[node.parse][1].append(memoryview(part))
            for parse, alike in kinds.items():
                yield parse(*alike)

    def _ranges(self, nodes: Sequence[Node]) -> Values:
        ranges = [(node.address, node.nbytes) for node in nodes]
        end = self._end
        require(all(_fits(*each, end) for each in ranges), "nodes inside the file")
        return np.array(ranges, np.int64)

    def _read_header(self, address: int, nbytes: int) -> Buffer:
        require(_fits(address, nbytes, self._end), "a header inside the file")
        return self.source.read(self._file.base + address, nbytes)

    @property
    def _end(self) -> int:
        """The address of the end of the file, which another program's SWMR writer may move."""
        return self.source.nbytes - self._file.base

    def _merged(self, old: ChunkIndex, new: list[Entries], array: IndexedArray) -> ChunkIndex:
        """Add `new` to an index. The list is emptied, so that its memory serves the sort."""
        if not new:
            return old
        coords, addresses, sizes, masks = map(np.concatenate, zip(*new, strict=True))
        new.clear()
        if not len(coords):
            return old
        require(are_likely_sizes(sizes, array.chunk_nbytes), "chunks of a likely size")
        require(addresses.min() >= 0 and (addresses <= self._end - sizes).all(), "chunks inside")
        ranges = np.stack([addresses + self._file.base, sizes], axis=1)
        if count := len(old.ranges):
            old_masks = np.zeros(count, np.int64) if old.masks is None else old.masks
            coords = np.concatenate([old.stored(), coords])
            ranges, masks = np.concatenate([old.ranges, ranges]), np.concatenate([old_masks, masks])
        return ChunkIndex.of(self.source, old.counts, coords, ranges, masks)


def _fits(address: int, nbytes: int, end: int) -> bool:
    return 0 <= address <= end - nbytes and 0 < nbytes <= _BATCH_NBYTES


def _spans(nodes: Sequence[Node]) -> Values:
    return np.array([[node.first for node in nodes], [node.stop for node in nodes]], np.int64)


def _needed(progress: _Progress, coords: Coords | None) -> Collection[int]:
    """The places, in order, of the unread nodes that lead to `coords`, or of all."""
    if coords is None or not progress.unread:
        return range(len(progress.unread))
    before, through = np.sort(progress.numbering.keys(coords)).searchsorted(progress.spans)
    return dict.fromkeys(np.flatnonzero(before < through).tolist())
