"""What a copy could not carry as it was, told once for each cause."""

from collections import defaultdict

from chunkwright.model.messages import warn


class Losses:
    """Collects the objects that a copy changed or left out, and warns once for each cause."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, path: str, attribute: str | None = None) -> None:
        """Note a loss. `cause` says what happened and why, and the names follow it."""
        self._names[cause].append(repr(path if attribute is None else f"{path}@{attribute}"))

    def report(self) -> None:
        for cause, names in self._names.items():
            warn(f"{cause}: {', '.join(names)}")
