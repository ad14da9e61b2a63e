"""Fit the costs of a model to some timed reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkwright.geometry.types import Shape, Values
from chunkwright.planning.costs import CostModel
from chunkwright.planning.workload import Query, Workload

_COSTS = 5
_PULL = 0.03
"""How hard a cost is held to where it was, if the timings say little about it."""
_LEAST = 0.05
"""No cost falls below this share of what it was."""


class Timing(NamedTuple):
    """The mean time to read a box on one thread, from the page cache."""

    chunks: Shape
    extents: Shape
    seconds: float


def fitted(workload: Workload, timings: Sequence[Timing]) -> CostModel:
    """The workload's model, with each cost scaled so that relative errors are least.

    On one thread, time is linear in the costs of a call, a chunk, a byte decoded, a byte placed
    and a run.
    """
    alone = replace(workload.model, speedup=1.0)

    def shares(factors: Values) -> Values:
        trial = replace(workload, model=_scaled(alone, factors))
        return np.array([trial.estimate(Query(e), c).seconds / took for c, e, took in timings])

    before = shares(np.ones(_COSTS))
    slopes = np.column_stack([shares(row) - before for row in 1 + np.eye(_COSTS)])
    system = np.vstack([slopes, _PULL * np.eye(_COSTS)])
    misses = np.concatenate([1 - before, np.zeros(_COSTS)])
    changes, free = np.zeros(_COSTS), np.ones(_COSTS, np.bool_)
    while free.any():
        left = misses - system[:, ~free] @ changes[~free]
        changes[free] = np.linalg.lstsq(system[:, free], left)[0]
        lowest = int(np.where(free, changes, np.inf).argmin())
        if 1 + changes[lowest] >= _LEAST:
            break
        changes[lowest], free[lowest] = _LEAST - 1, False
    return _scaled(workload.model, 1 + changes)


def _scaled(model: CostModel, factors: Values) -> CostModel:
    call, chunk, byte, place, run = factors.tolist()
    codec, storage = model.codec, model.storage
    return replace(
        model,
        call_seconds=model.call_seconds * call,
        codec=codec._replace(
            chunk_seconds=codec.chunk_seconds * chunk, decode_rate=codec.decode_rate / byte
        ),
        storage=storage._replace(
            latency_seconds=storage.latency_seconds * chunk, fetch_rate=storage.fetch_rate / byte
        ),
        place_rate=model.place_rate / place,
        run_seconds=model.run_seconds * run,
    )
