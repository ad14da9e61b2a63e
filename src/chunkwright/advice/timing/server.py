"""Time the server that holds the data. It is only read from, and only a little."""

import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from chunkwright.advice.survey import Source
from chunkwright.formats.served import served_object
from chunkwright.model.bytes import ByteSource
from chunkwright.model.units import MiB
from chunkwright.planning.request import PlanRequest
from chunkwright.planning.storage import Storage
from chunkwright.planning.variable import Variable
from chunkwright.storage.locations import url_of

_PINGS = 5
_ROUNDS = 2
_ROUND_NBYTES = 8 * MiB
"""The most that one round of requests fetches."""


class Server:
    """Sends requests for random ranges of one served object."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._random = np.random.default_rng(0)

    @property
    def host(self) -> str:
        return url_of(self._source.location).host

    def storage(self, preset: Storage, at_once: int) -> Storage:
        """`preset`, with this server's costs to a reader that sends `at_once` requests together."""
        latency = statistics.median(self._round(1, 1) for _ in range(_PINGS))
        wait = self._least(at_once, 1) if at_once > 1 else latency
        requests = min(max(round(at_once * latency / wait), 1), at_once)
        rate = self._rate(at_once, wait, preset.fetch_rate)
        return preset._replace(
            latency_seconds=latency,
            requests=requests if at_once > 1 else preset.requests,
            fetch_rate=rate,
            request_rate=self._rate(1, latency, rate) if at_once > 1 else rate,
        )

    def fetch_seconds(self, count: float, nbytes: float, at_once: int, rate: float) -> float:
        """The time for `count` requests of `nbytes`, sent `at_once` at a time.

        One round is timed, and stands for the rest. What it cannot fetch counts at `rate`.
        """
        together = min(math.ceil(count), at_once)
        sent = min(math.ceil(nbytes), self._most_nbytes(together))
        rounds = max(count / together, 1)
        return rounds * self._least(together, sent) + count * max(nbytes - sent, 0) / rate

    def _rate(self, count: int, wait: float, otherwise: float) -> float:
        """Bytes a second in `count` requests together, which take `wait` if they fetch nothing."""
        nbytes = self._most_nbytes(count)
        transfer = self._least(count, nbytes) - wait
        if transfer > wait / 4:
            return count * nbytes / transfer
        # A transfer that is lost in the wait shows only that the rate is at least so much.
        return max(count * nbytes / (wait / 4), otherwise)

    def _most_nbytes(self, count: int) -> int:
        return min(_ROUND_NBYTES // count, self._source.nbytes)

    def _least(self, count: int, nbytes: int) -> float:
        """The best of a few rounds, as the first may have to open connections."""
        return min(self._round(count, nbytes) for _ in range(_ROUNDS))

    def _round(self, count: int, nbytes: int) -> float:
        offsets = self._random.integers(self._source.nbytes - nbytes + 1, size=count).tolist()
        with ThreadPoolExecutor(count, "chunkwright-timing") as pool:
            began = time.perf_counter()
            list(pool.map(self._source.read, offsets, [nbytes] * count))
            return time.perf_counter() - began


def server_of(source: Source, variable: Variable, request: PlanRequest) -> Server | None:
    """The server that the array lies on, unless the plan is for other storage."""
    if source.tree is None or request.storage.name != "object":
        return None
    served = served_object(source.tree, variable.path)
    return None if served is None else Server(served)
