"""What a rechunk did, or would do."""

from dataclasses import fields
from typing import Any

from chunkwright.advice.tables import shape_text, table_lines
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Shape
from chunkwright.model.units import format_seconds, format_size

_MOST_ROWS = 20


@frozen
class ArrayReport:
    """The plan for one array."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int
    old_chunks: Shape | None
    chunks: Shape | None
    shards: Shape | None
    compression: str | None
    strategy: str
    """"copy" (stored chunks move undecoded), "one pass", "re-read" or "two passes"."""
    passes: int
    decodes: float
    """How often each source chunk is decoded, on average."""
    tasks: int
    memory_nbytes: int
    scratch_nbytes: int
    rounding: str | None = None
    """What it is rounded to, such as "12 bits" or "steps of 0.015625"."""
    max_error: float | None = None
    """The most by which rounding changed a value. None in a dry run, or if it was resumed."""


@frozen
class RechunkReport:
    """What `rechunk` returns: the plan and, after a run, how long it took."""

    source: str
    target: str
    format: str
    arrays: tuple[ArrayReport, ...]
    memory_limit_nbytes: int
    memory_nbytes: int
    """The most that the plan can need; on a cluster, for each worker."""
    seconds: float | None = None
    """None for a dry run."""
    verified: bool = False

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def passes(self) -> int:
        return max((array.passes for array in self.arrays), default=1)

    @property
    def tasks(self) -> int:
        return sum(array.tasks for array in self.arrays)

    @property
    def scratch_nbytes(self) -> int:
        """The most scratch space in use at once. Arrays go one after another."""
        return max((array.scratch_nbytes for array in self.arrays), default=0)

    def to_dict(self) -> dict[str, Any]:
        totals = ("nbytes", "passes", "tasks", "scratch_nbytes")
        arrays = [_fields(array) for array in self.arrays]
        return _fields(self) | {name: getattr(self, name) for name in totals} | {"arrays": arrays}

    def __str__(self) -> str:
        by_size = sorted(self.arrays, key=lambda array: -array.nbytes)
        largest = {array.name for array in by_size[:_MOST_ROWS]}
        rows = [["array", "shape", "chunks before", "chunks after", "compression", "how"]]
        rows += [_row(array) for array in self.arrays if array.name in largest]
        lines = table_lines(rows) if self.arrays else []
        if more := len(self.arrays) - len(largest):
            lines.append(f"and {more:,} smaller arrays")
        if rounded := [array for array in by_size if array.rounding]:
            lines += ["", *self._rounding_lines(rounded)]
        return "\n".join([*lines, "", *self._summary()] if lines else self._summary())

    def _rounding_lines(self, arrays: list[ArrayReport]) -> list[str]:
        rows = [["array", "rounded to", "largest error"]]
        for array in arrays[:_MOST_ROWS]:
            error = "not measured: resumed" if array.max_error is None else f"{array.max_error:.4g}"
            rows.append([array.name, str(array.rounding), error])
        more = [f"and {len(arrays) - _MOST_ROWS:,} smaller arrays"] * (len(arrays) > _MOST_ROWS)
        return table_lines([row[: 2 if self.seconds is None else 3] for row in rows]) + more

    def _summary(self) -> list[str]:
        what = f"{self.target} ({self.format}, {format_size(self.nbytes)} of values)"
        if self.seconds is not None:
            checked = ", and verified it" if self.verified else ""
            return [f"Wrote {what} in {format_seconds(self.seconds)}{checked}."]
        limit = format_size(self.memory_limit_nbytes)
        return [
            f"Dry run: would write {what}.",
            f"passes   {self.passes}",
            f"tasks    {self.tasks:,}",
            f"memory   at most {format_size(self.memory_nbytes)} of the {limit} allowed",
            f"scratch  {format_size(self.scratch_nbytes) if self.scratch_nbytes else 'none'}",
        ]


def _fields(report: ArrayReport | RechunkReport) -> dict[str, Any]:
    return {each.name: getattr(report, each.name) for each in fields(report)}


def _row(array: ArrayReport) -> list[str]:
    def chunks(shape: Shape | None) -> str:
        return shape_text(shape) if shape else "none"

    shards = f" in shards of {shape_text(array.shards)}" if array.shards else ""
    again = f" (decodes {array.decodes:.1f} times)" if array.strategy == "re-read" else ""
    return [
        array.name,
        shape_text(array.shape),
        chunks(array.old_chunks),
        chunks(array.chunks) + shards,
        array.compression or "none",
        array.strategy + again,
    ]
