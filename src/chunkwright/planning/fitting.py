"""Fit the costs of a model to some timed reads and appends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkwright.model.types import Shape, Values
from chunkwright.planning.costs import CostModel, Query, Workload

_PULL = 0.03
"""How hard a cost is held to where it was, if the timings say little about it."""
_LEAST = 0.05
"""No cost falls below this share of what it was."""


class Timing(NamedTuple):
    """The mean time of a query on a file in the page cache."""

    chunks: Shape
    query: Query
    seconds: float


def fitted_to_reads(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after reads that were timed on one thread.

    There, time is linear in the costs of a call, a batch, a chunk, a byte decoded, a byte placed
    and a run.
    """
    alone = replace(workload, model=replace(workload.model, speedup=1.0))
    return replace(_fitted(alone, timings, _reads_scaled, 6), speedup=workload.model.speedup)


def fitted_to_appends(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, after appends that were timed.

    Threads make the time of an append only piecewise linear, so it is fitted twice.
    """
    once = replace(workload, model=_fitted(workload, timings, _writes_scaled, 3))
    return _fitted(once, timings, _writes_scaled, 3)


def _fitted(
    workload: Workload,
    timings: Sequence[Timing],
    scaled: Callable[[CostModel, Values], CostModel],
    count: int,
) -> CostModel:
    """The model, with each of `count` costs scaled so that relative errors are least."""

    def shares(factors: Values) -> Values:
        trial = replace(workload, model=scaled(workload.model, factors))
        return np.array([trial.estimate(query, c).seconds / took for c, query, took in timings])

    before = shares(np.ones(count))
    slopes = np.column_stack([shares(row) - before for row in 1 + np.eye(count)])
    system = np.vstack([slopes, _PULL * np.eye(count)])
    misses = np.concatenate([1 - before, np.zeros(count)])
    changes, free = np.zeros(count), np.ones(count, np.bool_)
    while free.any():
        left = misses - system[:, ~free] @ changes[~free]
        changes[free] = np.linalg.lstsq(system[:, free], left)[0]
        lowest = int(np.where(free, changes, np.inf).argmin())
        if 1 + changes[lowest] >= _LEAST:
            break
        changes[lowest], free[lowest] = _LEAST - 1, False
    return scaled(workload.model, 1 + changes)


def _writes_scaled(model: CostModel, factors: Values) -> CostModel:
    call, chunk, byte = factors.tolist()
    return replace(
        model,
        write_call_seconds=model.write_call_seconds * call,
        write_chunk_seconds=model.write_chunk_seconds * chunk,
        codec=model.codec._replace(encode_rate=model.codec.encode_rate / byte),
    )


def _reads_scaled(model: CostModel, factors: Values) -> CostModel:
    call, batch, chunk, byte, place, run = factors.tolist()
    codec, storage = model.codec, model.storage
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        batch_seconds=model.batch_seconds * batch,
        codec=codec._replace(
            chunk_seconds=codec.chunk_seconds * chunk, decode_rate=codec.decode_rate / byte
        ),
        storage=storage._replace(
            latency_seconds=storage.latency_seconds * chunk, fetch_rate=storage.fetch_rate / byte
        ),
        place_rate=model.place_rate / place,
        run_seconds=model.run_seconds * run,
    )
