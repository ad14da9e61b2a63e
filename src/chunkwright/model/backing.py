"""An array's layout, and the three ways in which a format can hand over its values.

`ChunkBacking` and `FlatBacking` are the fast route: the format only says where bytes lie.
`RegionBacking` is the library route: the format's own library decodes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.model.bytes import ByteSource
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box, Grid
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.types import Buffer, Coord, Coords, Shape, Values


@frozen
class Layout:
    """How a backing cuts its values up: the part of an `ArraySpec` that the engine needs."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    """The unit of reading. For an array that has no chunks, a convenient slab."""
    fill: Values = field(compare=False)
    """What an unwritten cell reads as: an array of no dimensions, in `dtype`."""
    shards: Shape | None = None
    """The unit of writing, a multiple of `chunks`, where it is larger than a chunk."""
    order: tuple[int, ...] | None = None
    """A stored chunk holds `chunk.transpose(order)` in row-major order. None is no transpose."""

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, self.chunks)

    @property
    def write_unit(self) -> Shape:
        return self.shards or self.chunks

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shown_dtype(self) -> np.dtype[Any]:
        """The dtype that users see."""
        return self.dtype["cell"] if is_wrapped(self.dtype) else self.dtype

    def shown(self, values: Any) -> Any:
        return values["cell"] if is_wrapped(self.dtype) else values


def cell_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy would spread an array type over new axes, so the engine carries it as one field."""
    return np.dtype([("cell", dtype)], metadata={"wrapped": True}) if dtype.subdtype else dtype


def is_wrapped(dtype: np.dtype[Any]) -> bool:
    return dtype.metadata is not None and "wrapped" in dtype.metadata


class Encoded(NamedTuple):
    """Chunks as they are stored, in the order of the coords that go with them."""

    payloads: Sequence[Buffer | None]
    """None stands for a chunk that is not stored, and so reads as fill."""
    masks: Sequence[int] | None = None
    """Bit i says that stage i of the pipeline was skipped for that chunk. None is all zeros."""


class ChunkBacking(ABC):
    """The stored chunks of one array."""

    label: str
    """The array and its file, as an error message names them: `'/t2m' in 'era5.nc'`."""
    layout: Layout
    pipeline: Pipeline
    remote: bool = False
    """Fetches wait on a network, so the engine keeps more of them in flight than it has cores."""
    takes_masks: bool = False
    """The format can record that a chunk skipped a stage."""
    concurrent_stores: bool = False
    """Several threads or processes may `store` at once, each to write units of its own."""

    @property
    def implies_fill(self) -> bool:
        """Whether every reader gets the layout's fill from a chunk that is not stored."""
        return False

    def label_of(self, coord: Coord) -> str:
        """The label for a message about one chunk, which may lie in one file of many."""
        return self.label

    def expect(self, coords: Coords) -> None:  # noqa: B027
        """Learn which chunks are about to be fetched, in time to look them all up at once."""

    def fetch_order(self, coords: Coords) -> Values | None:
        """The rows of `coords` in the order in which they are best fetched, if that matters."""
        return None

    @abstractmethod
    def fetch(self, coords: Coords) -> Encoded:
        """Any thread may call this. Neighbours in the file are best read in one go."""

    def fetch_one(self, coord: Coord) -> tuple[Buffer | None, int]:
        """One payload and its mask. Small reads live here, so overriding it can pay."""
        payloads, masks = self.fetch(np.array([coord], np.int64))
        return payloads[0], masks[0] if masks else 0

    @abstractmethod
    def store(self, coords: Coords, chunks: Encoded) -> None:
        """Replace chunks; a payload of None leaves the chunk reading as fill.

        Chunks of a shard that the call does not name keep their values.
        """

    def store_batches(self, batches: Iterable[tuple[Coords, Encoded]]) -> None:
        """Store the chunks of one shard as they come, so that they need not all wait as objects."""
        for coords, chunks in batches:
            self.store(coords, chunks)

    @abstractmethod
    def stored(self) -> Coords:
        """The chunks that exist, inside the array's present shape. It costs what is stored."""

    def stored_count(self) -> int:
        return len(self.stored())


class Place(NamedTuple):
    """Where some bytes start."""

    source: ByteSource
    offset: int


class UnfilteredBacking(ChunkBacking):
    """Large chunks with no codec, in row-major order. A part can be reached without the rest."""

    @abstractmethod
    def locate(self, coord: Coord) -> Place | None:
        """Where a stored chunk starts and will stay, if that is known. Any thread may call this."""

    @abstractmethod
    def part_cost(self, box: Box) -> float:
        """`read_part` or `write_part` takes as long as copying this many bytes."""

    @abstractmethod
    def read_part(self, box: Box, out: Values) -> bool:
        """Read a box that lies in one chunk. False means that the chunk must be fetched."""

    @abstractmethod
    def write_part(self, box: Box, values: Values) -> bool:
        """Write a box that lies in one chunk. False means that the chunk must be stored."""


@frozen
class FlatBacking:
    """Uncompressed values in row-major order, for reading."""

    label: str
    layout: Layout
    source: ByteSource
    offset: int
    record_nbytes: int | None = None
    """The step along the first axis, where other bytes lie between one index and the next."""


class RegionBacking(ABC):
    """Values that some other code decodes or computes, a box at a time."""

    label: str
    layout: Layout
    concurrent_reads: bool = False
    """Reads gain from running on several threads. If not, only the caller's thread reads."""
    whole_boxes: bool = False
    """It bounds its own memory and uses its own threads, so boxes need not be cut up for it."""
    concurrent_stores: bool = False
    """Several threads or processes may `write` at once, each to write units of its own."""
    in_file: bool = True
    """The values are read from storage, and can be again. If not, the caller supplies them."""
    splits_chunks: bool = False
    """Some cells of variable length can be read or written without the rest of their chunk."""
    remote: bool = False
    """Reads wait on a network."""
    buffer_nbytes: int = 0
    """The size of the chunks that a read decodes, if those are larger than the layout's."""
    offsets: Shape = ()
    """For each axis, how far into a stored chunk the array starts. Empty if it starts at one."""
    max_error: float = 0.0
    """The most by which the reads so far have rounded a value."""

    @property
    def implies_fill(self) -> bool:
        """Whether every reader gets the layout's fill from a chunk that is not stored."""
        return False

    def edges(self, axis: int) -> Values:
        """Where along an axis the stored chunks start, and the last ends."""
        return _even_edges(self.layout, axis)

    def weigh(self, box: Box) -> int | None:
        """The bytes of text or sequences that reading `box` would bring in, if that can be told."""
        return None

    @abstractmethod
    def read(self, box: Box, out: Values) -> None:
        """Fill `out`, which has the shape of `box` and the layout's dtype, and any strides."""

    @abstractmethod
    def write(self, box: Box, values: Values) -> None:
        """Store `values`, which have the shape of `box`, the layout's dtype and any strides."""

    def stored(self) -> Coords | None:
        """The chunks that exist, or None if all do."""
        return None

    def stored_count(self) -> int:
        return self.layout.grid.count if (stored := self.stored()) is None else len(stored)

    def allow_missing_sources(self) -> None:  # noqa: B027
        """From now on, read fill where a virtual array's source is missing."""


Backing: TypeAlias = ChunkBacking | FlatBacking | RegionBacking


def chunk_edges(backing: Backing, axis: int) -> Values:
    """Where along an axis the stored chunks start, and the last ends. A view's may be uneven."""
    if isinstance(backing, RegionBacking):
        return backing.edges(axis)
    return _even_edges(backing.layout, axis)


def _even_edges(layout: Layout, axis: int) -> Values:
    return np.append(np.arange(0, layout.shape[axis], layout.chunks[axis]), layout.shape[axis])


def rounding_error(backing: Backing) -> float:
    """The most by which the reads so far have changed a value."""
    return backing.max_error if isinstance(backing, RegionBacking) else 0.0
