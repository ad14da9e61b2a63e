"""A plan is a value: chunks for a dataset, and the reasons for them."""

from dataclasses import dataclass
from typing import Any

from chunkwright.advice import explanation
from chunkwright.advice.explanation import notes
from chunkwright.advice.snippets import Origin, snippets
from chunkwright.planning.grammar import Key
from chunkwright.planning.proposal import ArrayPlan, Measurement
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.variable import Variable


@dataclass(frozen=True, slots=True, repr=False)
class Plan:
    """What `chunkwright.plan` returns. Print it for the reasons; pass it to `rechunk` as `chunks`.

    `chunks` is a plain dict of chunk lengths by dimension, as xarray's `Dataset.chunk` takes it.
    An axis with no name goes by its number. Where arrays differ, it follows the largest.

    `arrays` gives the `chunks` and `shards` of each array by its path, largest first.
    An array that is not there keeps its layout.

    `method` is what chose the shape: "workload", "divisors", "iterative", "whole" (the data is
    smaller than the size asked for) or "default" (nothing was asked for).
    """

    chunks: dict[Key, int]
    arrays: dict[str, ArrayPlan]
    method: str
    _request: PlanRequest
    _variables: tuple[Variable, ...]
    _origin: Origin | None = None
    _measurement: Measurement | None = None

    @property
    def shards(self) -> dict[Key, int] | None:
        """Shard lengths by dimension, if the largest array is to have shards."""
        lead = next(iter(self.arrays.values()), None)
        if lead is None or lead.shards is None:
            return None
        return dict(zip(lead._variable.keys, lead.shards, strict=True))

    def to_dict(self) -> dict[str, Any]:
        """All that the plan says, in the types of JSON."""
        request, shards = self._request, self.shards
        return {
            "chunks": {str(key): length for key, length in self.chunks.items()},
            "shards": shards and {str(key): length for key, length in shards.items()},
            "method": self.method,
            "format": request.format,
            "storage": request.storage.name,
            "calibrated": any(
                each._workload.model.calibrated for each in self.arrays.values() if each._workload
            ),
            "size_range": None if self.method == "default" else list(request.sizes),
            "arrays": {name: each.to_dict() for name, each in self.arrays.items()},
            "measured": self._measurement.to_dict() if self._measurement else None,
            "notes": self._notes(),
            "paste": self._snippets(),
        }

    def __repr__(self) -> str:
        return f"<Plan by {self.method}: {self.chunks}>"

    def __str__(self) -> str:
        return explanation.as_text(self._sections())

    def _repr_html_(self) -> str:
        return explanation.as_html(self._sections())

    def _sections(self) -> list[explanation.Section]:
        return explanation.sections(
            list(self.arrays.values()), self._measurement, self._notes(), self._snippets()
        )

    def _notes(self) -> list[str]:
        arrays, kept = list(self.arrays.values()), len(self._variables) - len(self.arrays)
        return notes(arrays, self.method, self._request, kept, self._measurement)

    def _snippets(self) -> dict[str, str]:
        return snippets(list(self.arrays.values()), self._request.format, self._origin)
