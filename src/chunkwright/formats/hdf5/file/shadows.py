"""Copies of the chunks that a commit overwrites, for readers to find in their place meanwhile.

libhdf5 rewrites a chunk where it lies, or gives that space to the next. Once the indexes point to
copies past the end of the file, those writes show to nobody, however many they are.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chunkwright.commit.journal.record import Extent, pieces
from chunkwright.formats.hdf5.index.reader import IndexReader
from chunkwright.model.grid import Box, Grid
from chunkwright.system import disk

_ADDRESS_NBYTES = 8


class Rewrite(NamedTuple):
    """Boxes of an array that a transaction writes. All is as of the last commit."""

    reader: IndexReader
    grid: Grid
    boxes: Sequence[Box]


@dataclass
class Shadows:
    """What to copy past the end of a file, and how its indexes change with that."""

    end: int
    """Of the file, with the copies."""
    chunks: list[Extent] = field(default_factory=list)
    """Each chunk's own place, and as its source that of its copy."""
    nodes: dict[int, bytes] = field(default_factory=dict)
    """By their offset, the index nodes as they are to be."""

    @classmethod
    def plan(cls, rewrites: Sequence[Rewrite], writes: Sequence[Extent], end: int) -> "Shadows":
        """For the chunks that `writes` reach, which are in the order of their offsets."""
        shadows, stops = cls(end), [each.offset + each.nbytes for each in writes]
        boxes = [(each.grid, box) for each in rewrites for box in each.boxes]
        count = sum(Grid(box.shape, grid.chunks).count for grid, box in boxes)
        if count * _ADDRESS_NBYTES > disk.AT_ONCE_NBYTES:
            return shadows  # So many could not be pointed elsewhere in one step.
        for reader, grid, boxes_of_one in rewrites:
            coords = np.concatenate([grid.touched(box) for box in boxes_of_one])
            if (found := reader.covering(coords)) is None:
                continue
            chunks, end = [], shadows.end
            for offset, nbytes in sorted({*map(tuple, found.find(coords).ranges.tolist())}):
                at = bisect_right(stops, offset)
                if nbytes > 0 and at < len(writes) and writes[at].offset < offset + nbytes:
                    chunks.append(Extent(offset, nbytes, end))
                    end += nbytes
            moves = {each.offset: each.source for each in chunks}
            nodes = reader.redirected(coords, moves) if moves else None
            # An array that has two names is listed twice.
            if nodes and not nodes.keys() & shadows.nodes.keys():
                shadows.chunks += chunks
                shadows.nodes |= nodes
                shadows.end = end
        shadows.chunks.sort()
        return shadows

    def copy(self, data: int) -> None:
        """Write the copies into the file."""
        for offset, nbytes, target in pieces(self.chunks):
            disk.write(data, target, disk.pread(data, nbytes, offset))
