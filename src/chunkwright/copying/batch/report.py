"""What a batch did, or would do."""

from dataclasses import asdict, field
from typing import Any, Literal, TypeAlias

from chunkwright.advice.tables import table_lines
from chunkwright.model.frozen import frozen
from chunkwright.model.units import format_seconds, format_size

Status: TypeAlias = Literal["written", "planned", "skipped", "failed"]

_MOST_ROWS = 20


@frozen
class FileReport:
    """What became of one source."""

    source: str
    target: str
    status: Status
    """"written", "planned" (by a dry run), "skipped" (it was done already) or "failed"."""
    error: str | None = None
    nbytes: int = 0
    """Of its values, uncompressed."""
    passes: int = 0
    memory_nbytes: int = 0
    scratch_nbytes: int = 0
    seconds: float | None = None
    max_errors: dict[str, float | None] = field(default_factory=dict)
    """For each array that is rounded, the largest error, if that was measured."""


@frozen
class BatchReport:
    """What `rechunk` returns with `into`. It is false if any file failed."""

    into: str
    files: tuple[FileReport, ...]
    """In the order of the sources."""
    processes: int
    """How many files are copied at once."""
    seconds: float | None = None
    """None for a dry run."""
    verified: bool = False

    @property
    def written(self) -> tuple[FileReport, ...]:
        return self._with("written")

    @property
    def skipped(self) -> tuple[FileReport, ...]:
        return self._with("skipped")

    @property
    def failed(self) -> tuple[FileReport, ...]:
        return self._with("failed")

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    def __bool__(self) -> bool:
        return not self.failed

    def to_dict(self) -> dict[str, Any]:
        counts = {name: len(getattr(self, name)) for name in ("written", "skipped", "failed")}
        return asdict(self) | counts | {"nbytes": self.nbytes}

    def __str__(self) -> str:
        planned = self._with("planned")
        rows = [[each.source, each.target, format_size(each.nbytes)] for each in planned]
        lines = _cut(table_lines([["source", "target", "values"], *rows]), header=1) if rows else []
        lines += [""] * bool(lines)
        count = len(planned or self.written)
        what = (
            f"{count:,} of {len(self.files):,} file{'s' * (len(self.files) != 1)} into {self.into} "
            f"({format_size(self.nbytes)} of values)"
        )
        if self.seconds is None:
            lines.append(f"Dry run: would write {what}, {self.processes} at a time.")
        else:
            checked = ", and verified them" if self.verified and count else ""
            lines.append(f"Wrote {what} in {format_seconds(self.seconds)}{checked}.")
        largest: dict[str, float] = {}
        for name, error in (item for file in self.files for item in file.max_errors.items()):
            if error is not None:
                largest[name] = max(error, largest.get(name, 0))
        lines += _cut([f"Rounded {name} by up to {error:.4g}." for name, error in largest.items()])
        if self.skipped:
            lines.append(f"Skipped {len(self.skipped):,}, done already.")
        if self.failed:
            lines.append(f"{len(self.failed):,} failed:")
            lines += _cut([f"  {each.source}" for each in self.failed])
        return "\n".join(lines)

    def _with(self, status: Status) -> tuple[FileReport, ...]:
        return tuple(file for file in self.files if file.status == status)


def _cut(lines: list[str], header: int = 0) -> list[str]:
    more = len(lines) - header - _MOST_ROWS
    return [*lines[:-more], f"and {more:,} more; --json lists them all"] if more > 0 else lines
