"""Work that a RunEngine waits for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self


class Status:
    """It starts `work` on a thread, so that the engine and other devices go on meanwhile."""

    def __init__(self, work: Callable[[], object] | None = None) -> None:
        self._future: Future[None] = Future()
        if work is None:
            self._future.set_result(None)
        else:
            threading.Thread(
                target=self._run, args=(work,), name="chunkwright", daemon=True
            ).start()

    @property
    def done(self) -> bool:
        return self._future.done()

    @property
    def success(self) -> bool:
        return self.done and self._future.exception() is None

    def add_callback(self, callback: Callable[[Self], object]) -> None:
        self._future.add_done_callback(lambda _: callback(self))

    def exception(self, timeout: float | None = 0.0) -> BaseException | None:
        return self._future.exception(timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Raise what the work raised."""
        self._future.result(timeout)

    def __repr__(self) -> str:
        return f"<Status: {(self.exception() or 'done') if self.done else 'running'}>"

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(None)
