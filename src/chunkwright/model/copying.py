"""What a copy's plan asks of the code that writes its target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

from chunkwright.model.backing import Backing, ChunkBacking, FlatBacking, Layout
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.spec import ArraySpec, Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape


class Blueprint(NamedTuple):
    """What decides the cost of reading or writing a backing. The array need not exist yet."""

    layout: Layout
    pipeline: Pipeline | None
    """None unless it is a `ChunkBacking`."""
    remote: bool = False
    flat: bool = False
    concurrent_stores: bool = False
    buffer_nbytes: int = 0
    offsets: Shape = ()

    @classmethod
    def of(cls, backing: Backing) -> Self:
        if isinstance(backing, FlatBacking):
            return cls(backing.layout, None, backing.source.remote, flat=True)
        shared = backing.concurrent_stores
        if isinstance(backing, ChunkBacking):
            return cls(backing.layout, backing.pipeline, backing.remote, concurrent_stores=shared)
        behind = backing.buffer_nbytes, backing.offsets
        return cls(backing.layout, None, backing.remote, False, shared, *behind)


class Arrivals(NamedTuple):
    """The chunks that are going to be stored in the copy of an array."""

    chunks: int
    """At most this many. One that proves to hold only fill may be left out."""
    in_order: bool
    """They come in row-major order."""


class CopyRun(Protocol):
    """The steps of a copy that are the same for every writer. Each can stop it by raising."""

    verifies: bool

    def begin(self, target: Tree) -> None:
        """Hear that a target tree is open and still empty. A writer that builds none skips this."""

    def arrivals(self, path: str) -> Arrivals:
        """What `move` will store, for an array that has blueprints."""

    def move(self, path: str, source: Backing, target: Backing) -> None:
        """Move all values of the source's array at `path` into its new, empty copy."""

    def done(self, path: str) -> None:
        """Hear that an array is complete, whether it was moved or the writer copied it."""

    def check(self, copy: Tree) -> None:
        """Check the copy just before it is published. Local ones need it only with `verifies`."""


class CopyWriter(ABC):
    """Builds the groups, arrays and attributes of one copy, and publishes it.

    Making a writer changes nothing, and raises what the source gives cause to refuse. A dry run
    stops there.
    """

    format: Format
    specs: dict[str, tuple[ArraySpec, ArraySpec]]
    """Each array as it is and as it will be, by its path in the source."""
    blueprints: dict[str, tuple[Blueprint, Blueprint]]
    """The source and the target between which each array's values will move.

    An array that is not here is copied by the writer as it is stored, or is left out.
    """

    @abstractmethod
    def opener(self, path: str) -> Callable[[Tree], Backing]:
        """A function that opens an array's values in the source. It pickles, for a cluster."""

    @abstractmethod
    def write(self, run: CopyRun, *, overwrite: bool, resumable: bool) -> None:
        """Write the copy, whole or not at all. With `resumable`, a store keeps unfinished work."""


def kept_layout(spec: ArraySpec, format: Format) -> Relayout:
    """The relayout that changes nothing that the format can keep."""
    return Relayout(spec.chunks, shards=spec.shards if CAPABILITIES[format].shards else None)


def relaid(spec: ArraySpec, relayout: Relayout) -> ArraySpec:
    """A spec with a relayout's chunks, shards and compression."""
    compression = spec.compression if relayout.compression == "keep" else relayout.compression
    compression = compression if relayout.chunks else None
    return replace(spec, chunks=relayout.chunks, shards=relayout.shards, compression=compression)
