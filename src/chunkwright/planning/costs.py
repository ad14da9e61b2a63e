"""What it costs, in seconds, to fetch, decode and place chunks."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkwright.errors import OptionError
from chunkwright.model.compression import CodecSpeed
from chunkwright.model.messages import suggestion
from chunkwright.model.units import KiB, MiB

Amount: TypeAlias = Any
"""One number, or a NumPy array with one for each candidate shape."""

WAKE_SECONDS = 800e-6
"""What sharing one read among threads costs."""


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


@dataclass(frozen=True, slots=True)
class CostModel:
    """The costs of reading and writing chunks with one codec on one kind of storage."""

    storage: Storage
    codec: CodecSpeed
    call_seconds: float = 35e-6
    """What any read costs, however small."""
    batch_seconds: float = 120e-6
    """What a read of several chunks costs to set up, beyond that."""
    write_call_seconds: float = 200e-6
    write_chunk_seconds: float = 60e-6
    """Gathering a chunk, finding room for it, and recording where it lies."""
    place_rate: float = 6e9
    """Wanted bytes a second, from a decoded chunk to their place in the result."""
    run_seconds: float = 4e-9
    """Starting one run of neighbouring cells in the result."""
    speedup: float = 1.7
    """What threads gain on a large read. Presets count on two cores."""
    calibrated: bool = False

    def read_seconds(self, count: Amount, nbytes: Amount, wanted: float, runs: Amount) -> Amount:
        """The time to read `wanted` bytes, in `runs` runs, from `count` chunks of `nbytes`."""
        placing = wanted / self.place_rate + runs * self.run_seconds
        setup = self.call_seconds + self.batch_seconds * np.minimum(count - 1, 1)
        return setup + self._seconds(count, nbytes, self.codec.decode_rate, placing)

    def write_seconds(self, count: Amount, nbytes: Amount) -> Amount:
        """The time to encode and store `count` whole chunks."""
        setup = self.write_call_seconds + count * self.write_chunk_seconds
        return setup + self._seconds(count, nbytes, self.codec.encode_rate, 0)

    def flat_seconds(self, runs: float, nbytes: float) -> float:
        """The time to read `runs` separate stretches of a contiguous array."""
        return float(self.call_seconds + self._waits(runs) + nbytes / self.storage.fetch_rate)

    def _seconds(self, count: Amount, nbytes: Amount, rate: float, other: Amount) -> Amount:
        """The time to move and code chunks. Threads share the work, but not the bandwidth."""
        work = count * (self.codec.chunk_seconds + nbytes / rate) + other
        work = np.minimum(work, work / np.minimum(count, self.speedup) + WAKE_SECONDS)
        transfer = count * nbytes * (self.codec.stored_share / self.storage.fetch_rate)
        return self._waits(count) + transfer + work

    def _waits(self, count: Amount) -> Amount:
        return np.maximum(count / self.storage.requests, 1) * self.storage.latency_seconds


class Calibration(NamedTuple):
    """Cost models fitted to one array on this machine."""

    proposed: CostModel
    present: CostModel
    """For the chunks that the array has now."""


def storage_named(name: object) -> Storage:
    """The preset for "local", "parallel" or "object", or for another word for one of them."""
    folded = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    preset = _STORAGES.get(_STORAGE_ALIASES.get(folded, folded))
    if preset is None:
        raise OptionError(f"storage={name!r} is not known. {suggestion(name, _STORAGES, 'kinds')}")
    return preset
