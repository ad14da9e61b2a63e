"""Time the planned shape against a few others, for `plan --measure`."""

import itertools
import math
from dataclasses import replace

from chunkwright.advice.survey import Source
from chunkwright.advice.timing.queries import time_reads
from chunkwright.advice.timing.sample import (
    SampleCopy,
    SampleLayout,
    growing_axes,
    take_sample,
    usual_layout,
    written,
)
from chunkwright.advice.timing.server import Server, server_of
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB
from chunkwright.planning.costs import (
    Query,
    Workload,
)
from chunkwright.planning.planner import ArrayPlan, Measurement, Trial
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import candidates
from chunkwright.planning.stock_layout import shards_for

_MEASURED_NBYTES = 128 * MiB
_RUNNERS_UP = 3
_LOOKED_AT = 2000


_INDEX_NBYTES = 16
"""What a shard's index holds for each chunk."""


def measurement(source: Source, array: ArrayPlan, request: PlanRequest) -> Measurement:
    """Time the workload on a sample, in the proposed, the present and a few other shapes."""
    variable, workload = array._variable, array._workload
    assert workload is not None
    shapes, spec = _contenders(array, request), variable.spec
    sample = take_sample(source, variable, workload, shapes, _MEASURED_NBYTES)

    def layout(chunks: Shape, shards: Shape | None) -> SampleLayout:
        stock = workload.model.is_stock
        return sample.layout(chunks, shards) if stock else usual_layout(sample, chunks, request)

    # Shapes that differ only beyond the sample's edge would be the same experiment.
    tried: dict[SampleLayout, tuple[Shape | None, str]] = {
        layout(array.chunks, array.shards): (array.chunks, "proposed")
    }
    for chunks in shapes[1:]:
        shards = workload.shards and shards_for(
            variable, request, workload, chunks, growing_axes(workload)
        )
        tried.setdefault(layout(chunks, shards), (chunks, "runner-up"))
    if spec.chunks:
        shards = spec.shards if CAPABILITIES[request.format].shards else None
        tried.setdefault(layout(spec.chunks, shards), (spec.chunks, "present"))
    elif variable.stored and CAPABILITIES[request.format].contiguous:
        tried[SampleLayout(None)] = (None, "present")
    small = sample.workload
    reads = [query for query in small.queries if query.append_axis is None]
    with written(sample, list(tried), request.format) as copies:
        cases = [(copy.reader, query.extents) for copy in copies for query in reads]
        timed = iter(time_reads(cases, rounds=5, round_seconds=0.02))
    if server := server_of(source, variable, request):
        small = replace(small, model=small.model.on(workload.model.storage))
        rate = server.storage(request.storage, small.model.requests).fetch_rate
    trials = []
    for copy, (fitted, (shape, role)) in zip(copies, tried.items(), strict=True):
        # A stock library reads every shape of the sample, whichever reads the array now.
        own = small.as_stored if role == "present" and not small.model.is_stock else small
        own = replace(own, shards=fitted.shards)
        seconds = {query: next(timed) for query in reads} | copy.append_seconds
        if server:
            for query in reads:
                seconds[query] += _served_seconds(server, rate, own, query, copy, fitted.chunks)
        measured = tuple(seconds[query] for query in small.queries)
        predicted = own.times(fitted.chunks)
        trials.append(Trial(shape, role, predicted, measured, copy.stored_nbytes, fitted.shards))
    return Measurement(variable.name, small, tuple(trials), server.host if server else None)


def _served_seconds(
    server: Server,
    rate: float,
    workload: Workload,
    query: Query,
    copy: SampleCopy,
    chunks: Shape | None,
) -> float:
    """The time that `server` takes over the requests that a read of `copy` would send."""
    model, count = workload.model, workload.estimate(query, chunks).chunks_touched
    if chunks is None:
        ways = workload.flat_requests(query)
        return min(server.fetch_seconds(n, total / n, model.requests, rate) for n, total in ways)
    nbytes = copy.stored_nbytes / copy.backing.layout.grid.count
    seconds = server.fetch_seconds(count, max(nbytes, 1), model.requests, rate)
    if workload.shards and model.shard_seconds:
        nbytes = _INDEX_NBYTES * Grid(workload.shards, chunks).count
        seconds += server.fetch_seconds(
            workload.shards_touched(query), nbytes, model.requests, rate
        )
    return seconds


def _contenders(array: ArrayPlan, request: PlanRequest) -> list[Shape]:
    """The proposal, and the next best shapes that are unlike it and one another."""
    assert array._workload is not None
    shapes = [array.chunks]
    for chunks in itertools.islice(candidates(array._workload, request.sizes), _LOOKED_AT):
        if all(_distance(chunks, other) >= 1 for other in shapes):
            shapes.append(chunks)
        if len(shapes) > _RUNNERS_UP:
            break
    return shapes


def _distance(first: Shape, second: Shape) -> float:
    """How unlike two shapes are, in doublings along the axis where they differ most."""
    return max(abs(math.log2(a / b)) for a, b in zip(first, second, strict=True))
