"""A Bluesky device that logs frames from any source."""

import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Self

from chunkwright.errors import BusyError, OptionError
from chunkwright.integrations.bluesky.documents import Document, data_key, file_uri
from chunkwright.integrations.bluesky.frames import FrameSource
from chunkwright.integrations.bluesky.stream import LogStream
from chunkwright.logs.log import Log, absolute_location
from chunkwright.model.compression import parse_compression
from chunkwright.model.messages import file_error
from chunkwright.model.units import whole_number

_SUFFIXES = {"hdf5": "h5", "zarr": "zarr"}
_LAST_FRAME_SECONDS = 10.0


class Status:
    """The state of `work`, which runs on a thread so that the engine and other devices go on."""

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


class Detector:
    """A device for `count`, `scan` and `fly`, which writes a new file in `folder` for each run.

    A frame is an array or a number, with the data key `name`; or a mapping of those, whose key
    "sum" becomes "NAME-sum". The first frame of a run settles the types and shapes.

    Args:
        frames: A callable that takes a frame, or an iterator of them.
        frames_per_event: If more than 1, an event has this many along a new first axis.
        events: How many a fly scan takes. The default is all that an iterator has.
        dtypes: The type of a bare frame, or types by the frame's keys.
        example: A frame to describe the stream by. Without it, a plan that wants a description
            before the first frame has that frame taken early.
        compression: As for `chunkwright.Log`, and so are `commit_seconds` and `durable`.
    """

    parent = None

    def __init__(
        self,
        name: str,
        frames: Callable[[], Any] | Iterable[Any],
        folder: str | os.PathLike[str],
        *,
        frames_per_event: int = 1,
        events: int | None = None,
        dtypes: Any = None,
        example: Any = None,
        format: Literal["hdf5", "zarr"] = "hdf5",
        compression: str | int | None = None,
        commit_seconds: float | None = 1.0,
        durable: bool = True,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise OptionError(f"{name!r:.60} cannot name a detector. Give text without '/'.")
        if format not in _SUFFIXES:
            raise OptionError(f"there is no format {format!r}. Choose 'hdf5' or 'zarr'.")
        parse_compression(compression)
        self.name = name
        self._source = FrameSource(name, frames, dtypes, example)
        self._folder, self._suffix = absolute_location(folder), _SUFFIXES[format]
        self._per_event = whole_number("frames_per_event", frames_per_event, 1)
        self._events = None if events is None else whole_number("events", events, 1)
        self._options: dict[str, Any] = {
            "compression": compression,
            "commit_seconds": commit_seconds,
            "durable": durable,
        }
        self._staged = False
        self._log: Log | None = None
        self._stream: LogStream | None = None
        self._taking, self._halt = Status(), threading.Event()

    @property
    def path(self) -> str | None:
        """The file of the present or the last run."""
        return None if self._log is None else self._log.path

    def stage(self) -> list[object]:
        self.unstage()
        self._source.forget_types()
        self._staged, self._stream = True, None
        return [self]

    def unstage(self) -> list[object]:
        self._halt.set()
        with suppress(TimeoutError):  # A source that waits for ever must not hang an abort.
            self._taking.exception(timeout=_LAST_FRAME_SECONDS)
        self._staged = False
        if self._log is not None:
            self._log.close()
        return [self]

    def prepare(self, value: int) -> Status:
        """Set how many events each fly scan takes from now on."""
        self._events = whole_number("events", value, 1)
        return Status()

    def describe(self) -> dict[str, Document]:
        source = file_uri(self._folder)
        stacked = (self._per_event,) if self._per_event > 1 else ()
        return {
            key: data_key(key, source, each.dtype, (*stacked, *each.shape))
            for key, each in self._source.types().items()
        }

    def describe_collect(self) -> dict[str, Document]:
        return self.describe()

    def read(self) -> dict[str, Document]:
        """No readings: all values are in the file."""
        return {}

    def read_configuration(self) -> dict[str, Document]:
        return {}

    def describe_configuration(self) -> dict[str, Document]:
        return {}

    def trigger(self) -> Status:
        """Take one event, and commit it."""
        self._source.drop_early_frame()
        return self._begin(1)

    def kickoff(self) -> Status:
        if self._events is None and self._source.endless:
            raise OptionError(
                f"the detector {self.name!r} would fly for ever. Give it events=, or prepare it "
                "with a number of events."
            )
        self._source.types()  # The plan may ask for them while the thread has the source.
        self._begin(self._events)
        return Status()

    def complete(self) -> Status:
        return self._taking

    def get_index(self) -> int:
        return 0 if self._stream is None else self._stream.index

    def collect_asset_docs(self, index: int | None = None) -> Iterator[tuple[str, Document]]:
        return iter([] if self._stream is None else self._stream.documents(index))

    def __repr__(self) -> str:
        return f"<chunkwright Detector {self.name!r} writing to {self._folder!r}>"

    def _begin(self, events: int | None) -> Status:
        if not self._taking.done:
            raise BusyError(
                f"the detector {self.name!r} is still taking frames. Wait for it, or unstage it."
            )
        # Unstaged, there is no telling where a run ends, so each acquisition has its own file.
        if not self._staged or self._stream is None:
            self._open()
        log, staged = self._log, self._staged
        assert log is not None
        self._halt.clear()
        self._taking = Status(lambda: self._take(log, events, closing=not staged))
        return self._taking

    def _open(self) -> None:
        try:
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise file_error(error, f"make the folder {self._folder!r}") from None
        path = os.path.join(self._folder, f"{self.name}-{uuid.uuid4()}.{self._suffix}")
        self._log = Log(path, "x", **self._options)
        self._stream = LogStream(self._log)

    def _take(self, log: Log, events: int | None, *, closing: bool) -> None:
        try:
            taken = 0
            while taken != events and not self._halt.is_set():
                if (event := self._source.event(self._per_event)) is None:
                    if events is None:
                        return
                    raise self._source.exhausted()
                log.append(event)
                taken += 1
        finally:
            if closing or log.closed:
                log.close()
            else:
                log.commit()
