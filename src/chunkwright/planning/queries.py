"""Turn the reads and appends of a request into the workload of one array."""

import math

from chunkwright.geometry.types import Shape
from chunkwright.planning.costs import CostModel
from chunkwright.planning.grammar import Pattern
from chunkwright.planning.request import Request
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Query, Workload

_GROWN = 1024
"""How long a dimension is taken to become, when its present length says nothing."""

_MOST_BOUNDS = 4
"""The ends of an interval, or the corners of a cell."""


def workload_of(
    subject: Subject, request: Request, model: CostModel, lead: Subject
) -> Workload | None:
    """None if no read or append concerns the array. `lead` is the largest that one does.

    With a size but no reads, the workload is a line along each axis, which favours none.
    """
    shape = _planned_shape(subject, request)
    if request.reads or request.appends:
        bounds = _bounds(subject, lead)
        reads = (_read(each, subject, shape, bounds) for each in request.reads)
        queries = [query for query in reads if query]
        queries += [query for each in request.appends if (query := _append(each, subject, shape))]
    else:
        queries = [_box(subject, shape, {axis: -1}, 1.0) for axis in range(len(shape))]
    if not any(query.weight for query in queries):
        return None
    return Workload(shape, subject.itemsize, tuple(queries), model)


def _planned_shape(subject: Subject, request: Request) -> Shape:
    """An unlimited axis that is empty, or is appended to, grows until it can fill any chunk."""
    appended = {axis for pattern in request.appends for axis in pattern.lengths.on(subject)}
    shape = list(subject.whole)
    for axis in sorted(subject.unlimited):
        if axis in appended or subject.shape[axis] == 0:
            record_nbytes = math.prod(shape) // shape[axis] * subject.itemsize
            shape[axis] = max(shape[axis], _GROWN, request.sizes.high // record_nbytes)
    return tuple(shape)


def _bounds(subject: Subject, lead: Subject) -> dict[int, int]:
    """A short last axis that the data lacks holds bounds, which are read together."""
    last, dim = len(subject.shape) - 1, subject.dims[-1]
    own = dim is not None and dim not in lead.dims
    return {last: -1} if own and last and subject.shape[last] <= _MOST_BOUNDS else {}


def _read(pattern: Pattern, subject: Subject, shape: Shape, bounds: dict[int, int]) -> Query | None:
    named = pattern.lengths.on(subject)
    if pattern.lengths.items and not named:
        return None
    return _box(subject, shape, bounds | named, pattern.weight)


def _box(subject: Subject, shape: Shape, named: dict[int, int], weight: float) -> Query:
    extents = tuple(
        n if named.get(a) == -1 else min(named.get(a, 1), n) for a, n in enumerate(shape)
    )
    whole = [_spoken(subject, axis) for axis in sorted(named) if named[axis] == -1]
    words = [f"all of {', '.join(whole)}"] if whole else []
    words += [f"{n} of {_spoken(subject, axis)}" for axis, n in sorted(named.items()) if n != -1]
    return Query(extents, weight, label=f"read {', '.join(words) or 'one value'}")


def _spoken(subject: Subject, axis: int) -> str:
    return f"axis {axis}" if subject.dims[axis] is None else str(subject.dims[axis])


def _append(pattern: Pattern, subject: Subject, shape: Shape) -> Query | None:
    for axis, steps in pattern.lengths.on(subject).items():
        extents = (*shape[:axis], min(steps, shape[axis]), *shape[axis + 1 :])
        return Query(extents, pattern.weight, axis, f"append {steps} to {_spoken(subject, axis)}")
    return None
