"""Put a plan to the test: time its workload on real values in the best few shapes."""

import itertools
import math

from chunkwright.advice.samples import take_sample, time_reads, written
from chunkwright.advice.sources import Source
from chunkwright.engine.routes import open_access
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB
from chunkwright.planning.proposal import ArrayPlan, Measurement, Trial
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.search import candidates
from chunkwright.planning.workload import Workload

_SAMPLE_NBYTES = 128 * MiB
_RUNNERS_UP = 3
_LOOKED_AT = 2000


def measurement(source: Source, array: ArrayPlan, request: PlanRequest) -> Measurement:
    """Time the workload on a sample, in the proposed, the present and a few other shapes."""
    variable, workload = array._variable, array._workload
    assert workload is not None
    shapes = _contenders(array, request)
    sample = take_sample(source, variable, workload, shapes, _SAMPLE_NBYTES)
    # Shapes that differ only beyond the sample's edge would be the same experiment.
    tried: dict[Shape | None, tuple[Shape | None, str]] = {}
    for chunks in shapes:
        tried.setdefault(sample.fit(chunks), (chunks, "runner-up" if tried else "proposed"))
    if variable.spec.chunks != array.chunks and variable.spec.chunks:
        tried.setdefault(sample.fit(variable.spec.chunks), (variable.spec.chunks, "present"))
    elif variable.stored and not variable.spec.chunks and not request.format.startswith("zarr"):
        tried[None] = (None, "present")
    small = sample.workload
    reads = [query for query in small.queries if query.append_axis is None]
    with written(sample, list(tried), request) as copies:
        accesses = {path: open_access(copies.tree.backing(path)) for path in copies.paths}
        pairs = list(itertools.product(copies.paths, reads))
        cases = [(accesses[path], query.extents) for path, query in pairs]
        seconds = dict(zip(pairs, time_reads(cases, rounds=5, round_seconds=0.02), strict=True))
        seconds |= copies.append_seconds
        trials = [
            Trial(
                chunks,
                role,
                _predicted(small.as_stored if role == "present" else small, fitted),
                tuple(seconds[path, query] for query in small.queries),
                int(copies.tree.describe(path).stored_nbytes),
            )
            for path, (fitted, (chunks, role)) in zip(copies.paths, tried.items(), strict=True)
        ]
    return Measurement(variable.name, small, tuple(trials))


def _predicted(workload: Workload, chunks: Shape | None) -> tuple[float, ...]:
    return tuple(workload.estimate(query, chunks).seconds for query in workload.queries)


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
