"""What runs on a cluster's workers."""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from chunkwright.engine.routes import open_access
from chunkwright.engine.transfer import Block, Mover
from chunkwright.engine.workers import Workers
from chunkwright.errors import FileError
from chunkwright.formats.opening import open_tree
from chunkwright.model.backing import Backing, ChunkBacking, Encoded, Layout, rounding_error
from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box
from chunkwright.model.pipeline import Pipeline
from chunkwright.model.tree import Tree
from chunkwright.model.types import Coords
from chunkwright.planning.strategy import Strategy
from chunkwright.storage.scratch import Scratch, ScratchFile, ScratchObjects
from chunkwright.system import disk

Parcel = tuple[Coords, Encoded]

_one_at_a_time = threading.Lock()
"""The memory bound is for a worker, so its threads share one block instead of taking one each."""

_at_work: set[str] = set()
_halted: set[str] = set()
"""The names of assignments that this worker has a block of, and that it may begin no more of."""


@frozen
class SourceRecipe:
    """How a worker opens the array that it is to read."""

    origin: str | Tree
    """A location, or a view, which pickles as its files' paths."""
    opener: Callable[[Tree], Backing]
    layout: Layout

    @contextmanager
    def opened(self) -> Iterator[Backing]:
        origin = self.origin
        with closing(open_tree(origin) if isinstance(origin, str) else origin) as tree:
            backing = self.opener(tree)
            if backing.layout != self.layout:
                raise FileError(
                    f"{backing.label} is not the same on a worker as where the job was planned. "
                    "Keep the source unchanged, on storage that all workers share."
                )
            yield backing


@dataclass(eq=False)
class Outbox(ChunkBacking):
    """Stands in for an array that only another process may write."""

    label: str
    layout: Layout
    pipeline: Pipeline
    parcels: list[Parcel] = field(default_factory=list)
    takes_masks = True

    @property
    def implies_fill(self) -> bool:
        """True, so that the assignment alone decides whether chunks of fill are left out."""
        return True

    def fetch(self, coords: Coords) -> Encoded:
        raise AssertionError("a block covers whole chunks, so none is read back")

    def store(self, coords: Coords, chunks: Encoded) -> None:
        payloads = [None if payload is None else bytes(payload) for payload in chunks.payloads]
        self.parcels.append((coords, Encoded(payloads, chunks.masks)))

    def stored(self) -> Coords:
        raise AssertionError("only the writer knows what is stored")


@frozen
class Assignment:
    """What all tasks of one array have in common."""

    source: SourceRecipe
    target: Backing
    strategy: Strategy
    scratch: str | ScratchObjects | None
    """The path of a file that all workers share, or objects."""
    omits_fill: bool
    name: str = field(default_factory=lambda: os.urandom(8).hex())


class Receipt(NamedTuple):
    """What a task sends back."""

    parcels: list[Parcel]
    max_error: float


async def halt(name: str) -> None:
    """Return once no task of this assignment writes on this worker, or ever will again."""
    _halted.add(name)
    while name in _at_work:
        await asyncio.sleep(0.02)


def spill_block(assignment: bytes, box: Box) -> Receipt:
    """Read one block of the source into the scratch file: a task of the first of two passes."""
    with _working(pickle.loads(assignment)) as (mover, file, source):
        assert file is not None
        mover.spill(box, file)
        if isinstance(file, ScratchFile):
            # Workers on other machines read it next, and this one may die before it writes back.
            disk.sync(file.fileno())
    return Receipt([], rounding_error(source))


def move_block(assignment: bytes, block: Block) -> Receipt:
    """Write one block of the target, or return its chunks if only the caller may store them."""
    work: Assignment = pickle.loads(assignment)
    with _working(work) as (mover, file, source):
        mover.move(block, file)
    parcels = work.target.parcels if isinstance(work.target, Outbox) else []
    return Receipt(parcels, rounding_error(source))


@contextmanager
def _working(work: Assignment) -> Iterator[tuple[Mover, Scratch | None, Backing]]:
    workers = Workers(work.strategy.threads)
    with _one_at_a_time, ExitStack() as stack:
        _at_work.add(work.name)
        stack.callback(_at_work.discard, work.name)
        if work.name in _halted:
            raise FileError(f"the copy to {work.target.label} has been stopped.")
        source = stack.enter_context(work.source.opened())
        file: str | Scratch | None = work.scratch
        if isinstance(file, str):
            file = stack.enter_context(closing(ScratchFile.shared(file)))
        target = open_access(work.target, workers)
        if work.omits_fill:
            target.omit_fill()
        yield Mover(open_access(source, workers), target, work.strategy), file, source
