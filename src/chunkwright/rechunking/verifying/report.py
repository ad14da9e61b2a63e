"""The outcome of `verify`."""

from dataclasses import asdict, dataclass
from typing import Any

from chunkwright.formats.findings import Difference, Note
from chunkwright.messages import plain
from chunkwright.units import format_count, format_size

_SHOWN_FINDINGS = 50


@dataclass(frozen=True, slots=True)
class Verification:
    """True if two files have equal contents, or if one file has no damage."""

    files: tuple[str, ...]
    differences: tuple[Difference, ...]
    notes: tuple[Note, ...]
    """What could not be looked at, such as an array whose filter is not installed."""
    array_count: int
    """How many arrays had their values read."""
    nbytes: int
    """The size of those values, once decoded."""

    def __bool__(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        # Damaged chunks are all named: that list is what the check is run for.
        shown = self.differences if len(self.files) == 1 else self.differences[:_SHOWN_FINDINGS]
        lines = [self._verdict(), *(f"  {each}" for each in shown)]
        if hidden := len(self.differences) - len(shown):
            lines.append(f"  and {hidden} more, which --json or to_dict() lists")
        lines += [f"note: {path} {message}" for path, message in self.notes]
        return "\n".join(map(plain, lines))

    def to_dict(self) -> dict[str, Any]:
        return {
            "equal" if len(self.files) > 1 else "intact": bool(self),
            "files": list(self.files),
            "arrays": self.array_count,
            "nbytes": self.nbytes,
            "differences": [_as_json(each) for each in self.differences],
            "notes": [note._asdict() for note in self.notes],
        }

    def _verdict(self) -> str:
        names, count = " and ".join(map(repr, self.files)), len(self.differences)
        read = f"{format_count(self.array_count, 'array')}, {format_size(self.nbytes)} of values"
        if len(self.files) > 1:
            return f"{names} differ:" if count else f"{names} are equal: {read}."
        if count:
            return f"{names} is damaged in {format_count(count, 'place')}:"
        return f"{names} is intact: {read}."


def _as_json(difference: Difference) -> dict[str, Any]:
    fields = asdict(difference).items()
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}
