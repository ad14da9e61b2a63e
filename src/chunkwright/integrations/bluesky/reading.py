"""A run's data as lazy arrays, straight from its documents and files."""

import itertools
import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from chunkwright.arrays.indexable import Indexable
from chunkwright.errors import DataError, Error
from chunkwright.integrations.bluesky.documents import HDF5, ZARR, Document, checked_count
from chunkwright.integrations.bluesky.resources import (
    DataFiles,
    EventArray,
    event_shape,
    parameters_of,
)
from chunkwright.integrations.bluesky.run import RunDocuments, RunStream
from chunkwright.logs.assembled import Assembled
from chunkwright.model.grid import Box
from chunkwright.model.messages import warn
from chunkwright.model.types import Shape, Values


class EventRange(NamedTuple):
    """Events that follow one another both in a file and in the run."""

    events: EventArray
    start: int
    stop: int


class StreamArray(Indexable):
    """A lazy array with events along its first axis or, with `concat`, their frames."""

    def __init__(
        self,
        label: str,
        event: Shape,
        dtype: np.dtype[Any],
        pieces: list[EventRange],
        *,
        concat: bool,
    ) -> None:
        self._described, self._event, self._dtype, self._pieces = label, event, dtype, pieces
        self._concat = concat and bool(event)
        self._starts = [0, *itertools.accumulate(each.stop - each.start for each in pieces)]

    @property
    def shape(self) -> Shape:
        if self._concat:
            return (self._starts[-1] * self._event[0], *self._event[1:])
        return (self._starts[-1], *self._event)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __getitem__(self, key: Any) -> Any:
        step = self._pieces[0].events.chunk_events if self._pieces else 1
        chunks = (step, *[max(length, 1) for length in self.shape[1:]])
        read = self._read_frames if self._concat else self._read_events
        return Assembled(self._label, self.shape, self._dtype, chunks, read)[key]

    @property
    def _label(self) -> str:
        return self._described

    def _read_events(self, box: Box, out: Values) -> None:
        first = done = box.start[0]
        while done < box.stop[0]:
            at = bisect_right(self._starts, done) - 1
            piece, count = self._pieces[at], min(box.stop[0], self._starts[at + 1]) - done
            start = piece.start + done - self._starts[at]
            part = Box.at((start, *box.start[1:]), (count, *box.shape[1:]))
            out[done - first : done - first + count] = piece.events.read(part)
            done += count

    def _read_frames(self, box: Box, out: Values) -> None:
        frames = self._event[0]
        first, skipped = divmod(box.start[0], frames)
        events = Box((first, 0, *box.start[1:]), (-(-box.stop[0] // frames), frames, *box.stop[1:]))
        values = np.empty(events.shape, out.dtype)
        self._read_events(events, values)
        out[...] = values.reshape(-1, *box.shape[1:])[skipped : skipped + len(out)]


def read_run(
    documents: Iterable[Any] | str | os.PathLike[str], *, remap: Mapping[Any, Any] | None = None
) -> dict[str, dict[str, Any]]:
    """`{stream: {data key: array}}`, with the shapes and values that Tiled serves.

    Data in HDF5 and Zarr files is read when it is indexed. What the events themselves hold, such
    as a motor's positions, comes as NumPy arrays.

    Args:
        documents: One run's (name, document) pairs, or a JSON Lines file of them.
        remap: For data that has moved, the new folder for each old one.
    """
    try:
        run, files = RunDocuments(documents), DataFiles(remap or {})
        return {name: _arrays(run, name, stream, files) for name, stream in run.streams.items()}
    except KeyError as error:
        if isinstance(error, Error):
            raise
        raise DataError(
            f"one of the run's documents lacks the field {error}. Check them with event-model."
        ) from error


def _arrays(run: RunDocuments, name: str, stream: RunStream, files: DataFiles) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for key, described in stream.data_keys.items():
        label, datums = f"data key {key!r} of the stream {name!r}", stream.datums[key]
        kinds = {run.resources[each["stream_resource"]].get("mimetype") for each in datums}
        external = described.get("external")
        if not external:
            arrays[key] = _inline_values(stream.values[key])
        elif external == "STREAM:" and kinds <= {HDF5, ZARR}:
            arrays[key] = _stream_array(label, described, datums, run, files)
        else:
            warn(f"{label} is left out: only streams in HDF5 and Zarr are read. Use Tiled for it.")
    return arrays


def _inline_values(by_number: dict[int, Any]) -> Values:
    values = [by_number[number] for number in sorted(by_number)]
    try:
        return np.array(values)
    except ValueError:
        return np.fromiter(values, object, len(values))


def _stream_array(
    label: str, described: Document, datums: list[Document], run: RunDocuments, files: DataFiles
) -> StreamArray:
    resources = {each["stream_resource"]: run.resources[each["stream_resource"]] for each in datums}
    parameters = next(map(parameters_of, resources.values()), {})
    shape = event_shape(described, parameters, label)
    sources = {uid: EventArray(files.array(r), r, shape, label) for uid, r in resources.items()}
    pieces: list[EventRange] = []
    for datum in datums:
        piece = _event_range(label, datum, sources[datum["stream_resource"]])
        if pieces and pieces[-1].events is piece.events and pieces[-1].stop == piece.start:
            piece = piece._replace(start=pieces.pop().start)
        pieces.append(piece)
    dtype = _dtype(label, described, [each.array.dtype for each in sources.values()])
    return StreamArray(
        label, shape, dtype, pieces, concat=parameters.get("join_method") == "concat"
    )


def _event_range(label: str, datum: Document, events: EventArray) -> EventRange:
    start, stop = (checked_count(datum["indices"][end], label) for end in ("start", "stop"))
    if not start <= stop <= events.count:
        raise DataError(
            f"{label} has the events {start}:{stop}, each declared with the shape "
            f"{list(events.shape)}, but {events.label}, of shape {events.array.shape}, "
            f"holds only {events.count}. Check the descriptor, and that the file is complete."
        )
    return EventRange(events, start, stop)


def _dtype(label: str, described: Document, stored: list[np.dtype[Any]]) -> np.dtype[Any]:
    """The type of the stored values, with a warning if the descriptor declares another."""
    try:
        declared: np.dtype[Any] | None = np.dtype(described["dtype_numpy"])
    except (KeyError, TypeError, ValueError):
        declared = None
    if not stored:
        return np.dtype(declared)
    dtype = stored[0] if len(set(stored)) == 1 else np.result_type(*stored)
    if declared is not None and declared.newbyteorder("=") != dtype.newbyteorder("="):
        warn(f"{label} is declared as {declared}, but is stored as {dtype}, and read so.")
    return dtype
