"""What an update did, or would do."""

from dataclasses import asdict
from typing import Any

from chunkwright.advice.tables import shape_text, table_lines
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Shape
from chunkwright.model.units import format_count, format_seconds, format_size

_MOST_ROWS = 20


@frozen
class UpdatedArray:
    """The plan for one array."""

    name: str
    old_shape: Shape
    shape: Shape
    nbytes: int
    """The values that are written, with the old ones that share their chunks."""
    converted: bool
    max_error: float
    """The most by which a value is rounded to fit the archive's packing or type."""


@frozen
class UpdateReport:
    """What `update` returns: the plan and, after a run, how long it took."""

    source: str
    archive: str
    dim: str | int
    length: int
    """Of the dimension, after the update."""
    added: int
    replaced: int
    skipped: int
    arrays: tuple[UpdatedArray, ...]
    rewritten: bool
    """The file was copied once, to make its dimension unlimited."""
    memory_limit_nbytes: int
    memory_nbytes: int
    seconds: float | None = None
    """None for a dry run."""
    verified: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"arrays": [asdict(array) for array in self.arrays]}

    def __str__(self) -> str:
        if not self.arrays:
            there = f"has the {format_count(self.skipped, 'step')} of {self.source} already"
            return f"Nothing to add: {self.archive} {there}."
        rows = [["array", "shape before", "shape after", "written", "values"]]
        rows += map(_row, sorted(self.arrays, key=lambda array: -array.nbytes)[:_MOST_ROWS])
        lines = table_lines(rows)
        if (more := len(self.arrays) - _MOST_ROWS) > 0:
            lines.append(f"and {more:,} smaller arrays")
        steps = f"{format_count(self.added, 'step')} added, {self.replaced:,} replaced"
        steps += f", {self.skipped:,} skipped. It has {self.length:,} along {self.dim}"
        if self.seconds is not None:
            took = f"in {format_seconds(self.seconds)}{', and verified it' * self.verified}"
            return "\n".join([*lines, "", f"Updated {self.archive} {took}: {steps}."])
        limit = format_size(self.memory_limit_nbytes)
        lines += ["", f"Dry run: would update {self.archive}: {steps}."]
        if self.rewritten:
            lines.append(f"first    copy the whole file, to make {self.dim} unlimited")
        lines.append(f"memory   at most {format_size(self.memory_nbytes)} of the {limit} allowed")
        return "\n".join(lines)


def _row(array: UpdatedArray) -> list[str]:
    how = "converted" if array.converted else "as stored"
    how += f", rounded by up to {array.max_error:.2g}" if array.max_error else ""
    shapes = shape_text(array.old_shape), shape_text(array.shape)
    return [array.name, *shapes, format_size(array.nbytes), how]
