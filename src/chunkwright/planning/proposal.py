"""The part of a plan that concerns one array."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.planning.variable import Variable
from chunkwright.planning.workload import Estimate, Query, Workload


class QueryCosts(NamedTuple):
    """What one query costs before and after."""

    query: Query
    present: Estimate | None
    """None if the array is not stored anywhere yet."""
    proposed: Estimate


class Trial(NamedTuple):
    """One chunk shape, tried on a sample of the data. Times are for each query in turn."""

    chunks: Shape | None
    """As it would be for the whole array; it is cut to fit the sample. None is contiguous."""
    role: str
    """One of "proposed", "present" and "runner-up"."""
    predicted_seconds: tuple[float, ...]
    measured_seconds: tuple[float, ...]
    stored_nbytes: int


class Measurement(NamedTuple):
    """The timings of a few chunk shapes on a sample of one array."""

    array: str
    sample: Workload
    """The workload as it was cut down to fit the sample."""
    trials: tuple[Trial, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "array": self.array,
            "sample_shape": list(self.sample.shape),
            "queries": [query.label for query in self.sample.queries],
            "trials": [
                {
                    "chunks": list(trial.chunks) if trial.chunks else None,
                    "role": trial.role,
                    "predicted_seconds": list(trial.predicted_seconds),
                    "measured_seconds": list(trial.measured_seconds),
                    "mean_seconds": self.sample.mean(trial.measured_seconds),
                    "stored_nbytes": trial.stored_nbytes,
                }
                for trial in self.trials
            ],
        }


@dataclass(frozen=True, slots=True)
class ArrayPlan:
    """The `chunks` and `shards` proposed for one array, each with a length for every axis."""

    chunks: Shape
    shards: Shape | None
    _variable: Variable = field(repr=False)
    _workload: Workload | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        variable = self._variable
        return {
            "shape": list(variable.spec.shape),
            "dims": list(variable.spec.dims),
            "dtype": str(variable.spec.dtype),
            "codec": variable.spec.codec,
            "present": _layout(variable, variable.spec.chunks, variable.spec.shards)
            if variable.has_layout
            else None,
            "proposed": _layout(variable, self.chunks, self.shards),
            "workload": [
                {
                    "query": each.query.label,
                    "extents": list(each.query.extents),
                    "weight": each.query.weight,
                    "present": each.present._asdict() if each.present else None,
                    "proposed": each.proposed._asdict(),
                }
                for each in self._comparisons()
            ],
        }

    def _comparisons(self) -> list[QueryCosts]:
        variable, workload = self._variable, self._workload
        if workload is None:
            return []
        return [
            QueryCosts(
                query,
                workload.as_stored.estimate(query, variable.spec.chunks)
                if variable.has_layout
                else None,
                workload.estimate(query, self.chunks),
            )
            for query in workload.queries
        ]


def _layout(variable: Variable, chunks: Shape | None, shards: Shape | None) -> dict[str, Any]:
    return {
        "chunks": list(chunks) if chunks else None,
        "chunk_nbytes": variable.nbytes_of(chunks) if chunks else None,
        "chunk_count": Grid(variable.spec.shape, chunks).count if chunks else None,
        "shards": list(shards) if shards else None,
        "shard_nbytes": variable.nbytes_of(shards) if shards else None,
        "shard_count": Grid(variable.spec.shape, shards).count if shards else None,
    }
