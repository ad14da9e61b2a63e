"""Choose chunks and shards together, for zarr-python, which pays for each shard that it touches."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.planning.costs import Workload
from chunkwright.planning.default import even
from chunkwright.planning.grammar import Lengths
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import AS_GOOD, Preferred, best_chunks, is_allowed
from chunkwright.planning.shards import choose_shards
from chunkwright.planning.storage import SizeRange
from chunkwright.planning.variable import Variable


class Option(NamedTuple):
    """A chunk shape, and the workload in the shards that go with it."""

    chunks: Shape
    workload: Workload

    @property
    def seconds(self) -> float:
        return self.workload.mean_seconds(self.chunks)


def best_layout(
    variable: Variable,
    request: PlanRequest,
    workload: Workload,
    preferred: Preferred,
    growing: Collection[int],
) -> Option:
    """The better of the best chunks in shards and the best that each have a file."""
    sizes, file_nbytes = request.sizes, request.storage.file_nbytes
    options = []
    if request.shards is None:
        # An array that is appended to will have many chunks, however few it has now.
        own = sizes._replace(low=max(sizes.low, file_nbytes)) if growing else sizes
        unsharded = replace(workload, file_nbytes=file_nbytes)
        if own.low <= own.high:
            chunks = best_chunks(unsharded, own, preferred)
            if sizes.low >= file_nbytes or is_allowed(chunks, unsharded, own):
                options.append(Option(chunks, unsharded))
        sizes = SizeRange(sizes.low, min(sizes.high, file_nbytes - 1))
    if sizes.low <= sizes.high:
        # Shards follow from the chunks, so the search counts on the one that any read touches.
        chunks = best_chunks(replace(workload, shards=workload.shape), sizes, preferred)
        shards = shards_for(variable, request, workload, chunks, growing)
        options.append(Option(chunks, replace(workload, shards=shards)))
    least = min(each.seconds for each in options)
    return min(
        (each for each in options if each.seconds <= AS_GOOD * least),
        key=lambda each: (
            each.chunks not in preferred,
            each.seconds * each.workload.load_seconds(each.chunks),
        ),
    )


def shards_for(
    variable: Variable,
    request: PlanRequest,
    workload: Workload,
    chunks: Shape,
    growing: Collection[int],
) -> Shape | None:
    """The shards that were asked for or are usual, reshaped if the reads would touch fewer."""
    usual = choose_shards(
        variable, chunks, request.shards, request.storage, planned=True, growing=growing
    )
    kept = (chunks, usual) == (variable.spec.chunks, variable.spec.shards)
    if usual is None or kept or isinstance(request.shards, Lengths):
        return usual

    def seconds(shards: Shape) -> float:
        return replace(workload, shards=shards).mean_seconds(chunks)

    counts, most = Grid(variable.spec.whole, chunks).counts, math.prod(usual) // math.prod(chunks)
    shards = chunks
    while True:
        room = most * math.prod(chunks) / math.prod(shards)
        longer = []
        for axis in sorted(set(range(len(chunks))) - set(growing), reverse=True):
            limit = int(shards[axis] // chunks[axis] * min(room, 2))
            if (length := even(counts[axis], limit) * chunks[axis]) > shards[axis]:
                longer.append((*shards[:axis], length, *shards[axis + 1 :]))
        if not longer:
            return usual if shards == chunks else min(usual, shards, key=seconds)
        shards = min(longer, key=seconds)
