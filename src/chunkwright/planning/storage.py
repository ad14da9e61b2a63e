"""The kinds of storage that a plan can be for."""

from typing import NamedTuple

from chunkwright.errors import OptionError
from chunkwright.model.messages import suggestion
from chunkwright.model.units import KiB, MiB


class SizeRange(NamedTuple):
    """The least and the most bytes in a chunk, before compression."""

    low: int
    high: int


class Storage(NamedTuple):
    """What a kind of storage costs, and the chunk sizes that suit it."""

    name: str
    latency_seconds: float
    """The wait for one request."""
    requests: int
    """How many requests wait side by side."""
    fetch_rate: float
    """Stored bytes a second."""
    sizes: SizeRange
    """Below it, scans and writes drown in latency; above it, small reads wait too long."""
    file_nbytes: int
    """The smallest chunk that deserves a file or an object of its own."""
    request_rate: float | None = None
    """Stored bytes a second in a single request, where that was measured."""


_STORAGES = {
    "local": Storage("local", 2e-6, 1, 8e9, SizeRange(32 * KiB, 4 * MiB), 1 * MiB),
    "parallel": Storage("parallel", 1e-3, 4, 1e9, SizeRange(256 * KiB, 16 * MiB), 4 * MiB),
    "object": Storage("object", 30e-3, 16, 200e6, SizeRange(1 * MiB, 32 * MiB), 8 * MiB),
}
_STORAGE_ALIASES = {
    **dict.fromkeys(["disk", "ssd", "nvme", "local-disk"], "local"),
    **dict.fromkeys(["lustre", "gpfs", "pfs", "parallel-fs", "parallel-file-system"], "parallel"),
    **dict.fromkeys(["s3", "cloud", "object-storage", "object-store"], "object"),
}


def storage_named(name: object) -> Storage:
    """The preset for "local", "parallel" or "object", or for another word for one of them."""
    folded = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    preset = _STORAGES.get(_STORAGE_ALIASES.get(folded, folded))
    if preset is None:
        raise OptionError(f"storage={name!r} is not known. {suggestion(name, _STORAGES, 'kinds')}")
    return preset
