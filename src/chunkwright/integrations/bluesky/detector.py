"""A Bluesky device that logs frames from any source, in events of unchanging types and shapes."""

import copy
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np

from chunkwright.errors import BusyError, DataError, OptionError, WrongTypeError
from chunkwright.integrations.bluesky.documents import Document, data_key, file_uri
from chunkwright.integrations.bluesky.stream import LogStream
from chunkwright.logs.frames import (
    ColumnType,
    CompressedFrame,
    as_array,
    cast,
    declared_dtype,
    flatten,
    type_name,
)
from chunkwright.logs.log import Log, absolute_location
from chunkwright.logs.settings import parse_chunks
from chunkwright.model.compression import parse_compression
from chunkwright.model.messages import file_errors
from chunkwright.model.types import Values
from chunkwright.model.units import whole_number

_SUFFIXES = {"hdf5": "h5", "zarr": "zarr"}
_LAST_FRAME_SECONDS = 10.0

Frame = dict[str, Values | CompressedFrame]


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
    "sum" becomes "NAME-sum". The first frame of a run settles the types and shapes. An array may be
    a `chunkwright.CompressedFrame`, which is stored as it is.

    Args:
        frames: A callable that takes a frame, or an iterator of them.
        frames_per_event: If more than 1, an event has this many along a new first axis.
        events: How many a fly scan takes. The default is all that an iterator has.
        dtypes: The type of a bare frame, or types by the frame's keys.
        example: A frame to describe the stream by. Without it, a plan that wants a description
            before the first frame has that frame taken early.
        chunks: The events in a chunk, its whole shape, or either by the frame's keys.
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
        chunks: Any = None,
        compression: str | int | None = None,
        commit_seconds: float | None = 1.0,
        durable: bool = True,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise OptionError(f"{name!r:.60} cannot name a detector. Give text without '/'.")
        if format not in _SUFFIXES:
            raise OptionError(f"there is no format {format!r}. Choose 'hdf5' or 'zarr'.")
        parse_compression(compression)
        parse_chunks(chunks)
        self.name = name
        self._source = FrameSource(name, frames, dtypes, example)
        self._folder, self._suffix = absolute_location(folder), _SUFFIXES[format]
        self._per_event = whole_number("frames_per_event", frames_per_event, 1)
        self._events = None if events is None else whole_number("events", events, 1)
        self._options: dict[str, Any] = {
            "chunks": self._source.by_key(chunks) if isinstance(chunks, Mapping) else chunks,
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
        with file_errors(f"make the folder {self._folder!r}"):
            os.makedirs(self._folder, exist_ok=True)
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


class FrameSource:
    """Frames by data key. A mapping's keys are prefixed with `name`, which a bare frame takes."""

    def __init__(
        self, name: str, frames: Callable[[], Any] | Iterable[Any], dtypes: Any, example: Any
    ) -> None:
        if not callable(frames) and (isinstance(frames, Mapping) or not np.iterable(frames)):
            raise WrongTypeError(
                f"the detector {name!r} needs a callable or an iterator that gives frames, not "
                f"{frames!r:.60}"
            )
        self._name = name
        self.endless = callable(frames)
        self._next = frames if callable(frames) else iter(frames).__next__
        declared = {} if dtypes is None else self.by_key(dtypes)
        self._declared = {key: declared_dtype(each, key) for key, each in declared.items()}
        self._example = None if example is None else self._types_of(self._arrays(example))
        self._types = self._example
        self._early: Frame | None = None

    def forget_types(self) -> None:
        self._types = self._example

    def drop_early_frame(self) -> None:
        """Forget a frame that a callable gave before the motors moved."""
        if self.endless:
            self._early = None

    def types(self) -> dict[str, ColumnType]:
        """The types of one frame, by data key. If need be it takes a frame early, to look."""
        if self._types is None:
            self._early = self._take()
            if self._early is None:
                raise self.exhausted()
            self._early = {key: copy.copy(values) for key, values in self._early.items()}
            self._types = self._types_of(self._early)
        return self._types

    def event(self, count: int) -> Frame | None:
        """The next `count` frames, stacked if there are several. None if there are no more."""
        frame = self._checked()
        if frame is None or count == 1:
            return frame
        event = {key: np.empty((count, *each.shape), each.dtype) for key, each in frame.items()}
        for place in range(count):
            if place and (frame := self._checked()) is None:
                raise DataError(
                    f"the frames of the detector {self._name!r} ran out after {place} of an "
                    f"event's {count}, and that event is not stored. Give whole events."
                )
            assert frame is not None
            for key, values in frame.items():
                if isinstance(values, CompressedFrame):
                    raise DataError(
                        f"{key!r} is compressed, so it cannot be stacked into an event. Leave "
                        "out frames_per_event=, or decompress it."
                    )
                event[key][place] = values
        return dict(event)

    def exhausted(self) -> DataError:
        return DataError(f"the detector {self._name!r} has run out of frames. Give it more.")

    def _take(self) -> Frame | None:
        early, self._early = self._early, None
        try:
            return early or self._arrays(self._next())
        except StopIteration:
            return None

    def _checked(self) -> Frame | None:
        """The next frame in the types of this run, or None if there are no more."""
        if (frame := self._take()) is None:
            return None
        types = self._types = self._types or self._types_of(frame)
        if odd := frame.keys() ^ types.keys():
            raise DataError(
                f"only some frames of the detector {self._name!r} have {min(odd)!r}. Give them "
                "all the same keys."
            )
        return {key: _fitted(key, values, types[key]) for key, values in frame.items()}

    def _types_of(self, frame: Frame) -> dict[str, ColumnType]:
        if unknown := self._declared.keys() - frame.keys():
            raise DataError(
                f"a type is declared for {min(unknown)!r}, but the data keys are {list(frame)}"
            )
        return {
            key: ColumnType(self._declared.get(key, each.dtype), each.shape, key in self._declared)
            for key, each in frame.items()
        }

    def _arrays(self, frame: Any) -> Frame:
        arrays: Frame = {}
        for key, value in self.by_key(frame).items():
            if value is None:
                raise DataError(f"{key!r} is None, which a stream cannot hold. Give NaN.")
            if isinstance(value, CompressedFrame):
                arrays[key] = value
                continue
            array = as_array(key, value)
            # Tiled takes the shape [1] for a scalar, and fails on a growing file that disagrees.
            arrays[key] = array.reshape(()) if array.shape == (1,) else array
        return arrays

    def by_key(self, nested: Any) -> dict[str, Any]:
        if not isinstance(nested, Mapping):
            return {self._name: nested}
        flat = flatten(nested)
        by_key = {self._key(name.replace("/", "-")): value for name, value in flat.items()}
        if len(by_key) < len(flat):
            raise DataError(f"two of {list(flat)} would have one data key. Rename one.")
        return by_key

    def _key(self, name: str) -> str:
        own = name == self._name or name.startswith((f"{self._name}-", f"{self._name}_"))
        return name if own else f"{self._name}-{name}"


def _fitted(
    key: str, values: Values | CompressedFrame, described: ColumnType
) -> Values | CompressedFrame:
    if values.shape != described.shape:
        raise DataError(
            f"{key!r} has the shape {described.shape} in this run, not {values.shape}. Change "
            "shapes only between runs."
        )
    fitted: Values | CompressedFrame | None
    if isinstance(values, CompressedFrame):
        fitted = values if values.dtype == described.dtype else None
    else:
        fitted = cast(values, described.dtype, rounding=described.declared)
    if fitted is None:
        raise DataError(
            f"{key!r} is {type_name(described.dtype)} in this run, which cannot hold these "
            f"{type_name(values.dtype)} values exactly. Declare a wider type with dtypes=."
        )
    return fitted
