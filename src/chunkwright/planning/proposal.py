"""The part of a plan that concerns one array."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chunkwright.model.grid import Grid
from chunkwright.model.types import Shape
from chunkwright.planning.subject import Subject
from chunkwright.planning.workload import Estimate, Query, Workload


class Comparison(NamedTuple):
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
    _subject: Subject = field(repr=False)
    _workload: Workload | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        subject = self._subject
        known = subject.stored or subject.chunks is not None
        return {
            "shape": list(subject.shape),
            "dims": list(subject.dims),
            "dtype": str(subject.dtype),
            "codec": subject.codec,
            "present": _layout(subject, subject.chunks, subject.shards) if known else None,
            "proposed": _layout(subject, self.chunks, self.shards),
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

    def _comparisons(self) -> list[Comparison]:
        subject, workload = self._subject, self._workload
        if workload is None:
            return []
        known = subject.stored or subject.chunks is not None
        return [
            Comparison(
                query,
                workload.as_stored.estimate(query, subject.chunks) if known else None,
                workload.estimate(query, self.chunks),
            )
            for query in workload.queries
        ]


def _layout(subject: Subject, chunks: Shape | None, shards: Shape | None) -> dict[str, Any]:
    return {
        "chunks": list(chunks) if chunks else None,
        "chunk_nbytes": subject.nbytes_of(chunks) if chunks else None,
        "chunk_count": Grid(subject.shape, chunks).count if chunks else None,
        "shards": list(shards) if shards else None,
        "shard_nbytes": subject.nbytes_of(shards) if shards else None,
        "shard_count": Grid(subject.shape, shards).count if shards else None,
    }
