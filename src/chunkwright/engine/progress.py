"""A progress bar in a terminal or a notebook, for work that turns out to be long."""

import sys
import threading
import time
from contextlib import AbstractContextManager
from typing import Any, TextIO

_QUIET_SECONDS = 1


def _is_watched(stream: TextIO | None) -> bool:
    """Whether a stream is shown as it is written. A notebook's is, though it is no terminal."""
    return stream is not None and (stream.isatty() or "ipykernel" in type(stream).__module__)


class Progress(AbstractContextManager["Progress"]):
    """Short work never shows it, and so never pays for importing it."""

    def __init__(self, total: float | None, enabled: bool, *, unit: str = "B") -> None:
        self._total, self._unit, self._done = total, unit, 0.0
        self._began = time.monotonic()
        shown = enabled and _is_watched(sys.stderr)
        self._due = self._began + _QUIET_SECONDS if shown else float("inf")
        self._bar: Any = None
        self._turn = threading.Lock()

    def advance(self, amount: float) -> None:
        with self._turn:
            self._done += amount
            if self._bar is None and time.monotonic() > self._due:
                self._bar = self._open_bar()
            if self._bar is not None:
                self._bar.update(min(self._done, self._total or self._done) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_bar(self) -> Any:
        from tqdm import tqdm

        scaled = self._total is None or self._total >= 1000  # Or 3 files would show as 3.00.
        # Without smoothing, the rate is the average since the start.
        bar = tqdm(total=self._total, unit=self._unit, unit_scale=scaled, smoothing=0)
        bar.start_t -= time.monotonic() - self._began
        bar.last_print_t = bar.start_t
        return bar
