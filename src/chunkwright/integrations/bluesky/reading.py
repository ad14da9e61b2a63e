"""A run's data as lazy arrays, straight from its documents and the files that they name."""

import itertools
import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

import chunkwright as cw
from chunkwright.arrays.indexable import Indexable
from chunkwright.errors import DataError, Error, MissingFileError, UnsupportedError, WrongTypeError
from chunkwright.integrations.bluesky.documents import (
    HDF5,
    ZARR,
    Document,
    RunDocuments,
    RunStream,
    checked_count,
)
from chunkwright.logs.assembled import Assembled
from chunkwright.logs.frames import DType
from chunkwright.model.grid import Box
from chunkwright.model.messages import warn
from chunkwright.model.types import Shape, Values


class DataFiles:
    """Opens each of a run's files once, wherever its folder has moved to."""

    def __init__(self, remap: Mapping[Any, Any]) -> None:
        if not isinstance(remap, Mapping):
            raise WrongTypeError(f"remap={remap!r:.60} is no mapping. Give {{OLD: NEW_FOLDER}}.")
        moves = [(_path(old).rstrip("/"), _path(new).rstrip("/")) for old, new in remap.items()]
        self._moves = sorted(moves, key=lambda move: -len(move[0]))
        self._open: dict[str, cw.File] = {}

    def array(self, resource: Document) -> cw.Array:
        parameters, uri = parameters_of(resource), resource["uri"]
        if parameters.get("template"):
            raise UnsupportedError(f"cannot read {uri!r}: it is a series of files. Use Tiled.")
        if uri not in self._open:
            self._open[uri] = cw.open(self._locate(uri))
        zarr = resource["mimetype"] == ZARR
        name = "/" if zarr else parameters.get("path") or parameters["dataset"]
        if not isinstance(found := self._open[uri][name], cw.Array):
            raise DataError(f"{name!r} in {uri!r} is a group. The resource must name an array.")
        return found

    def _locate(self, uri: str) -> str:
        # Some writers escape a space, and others do not.
        paths = [self._moved(each) for each in (_path(uri), unquote(_path(uri)))]
        for path in paths:
            if "://" in path or os.path.exists(path):
                return path
        raise MissingFileError(
            f"the run's data file {paths[0]!r} is not there. If its folder has moved, give "
            f"remap={{{os.path.dirname(_path(uri))!r}: NEW_FOLDER}}."
        )

    def _moved(self, path: str) -> str:
        for old, new in self._moves:
            if path == old or path.startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path


class EventArray:
    """An array seen as events of `shape`, whether it has a row for each or for each frame."""

    def __init__(self, array: cw.Array, resource: Document, shape: Shape, label: str) -> None:
        self.array, self.shape = array, shape
        self.label = f"{array.name!r} in {resource['uri']!r}"
        self._picks = _picks(parameters_of(resource).get("slice"), array.shape, label)
        seen = [len(pick) for pick in self._picks if isinstance(pick, range)]
        frame = _squeezed(seen[1:])
        if seen and frame == _squeezed(shape):
            self._rows = 1
        elif seen and shape and frame == _squeezed(shape[1:]):
            self._rows = shape[0]
        else:
            raise DataError(
                f"{label} is declared with the shape {list(shape)} for an event, but "
                f"{self.label} has the shape {tuple(seen)}. Correct the descriptor, or check "
                "the file."
            )
        self.count = seen[0] // max(self._rows, 1)

    def read(self, box: Box) -> Values:
        """Read a box that has the events along its first axis, and then the axes of `shape`."""
        events, *inner = box.slices
        rows = self._rows
        first = slice(events.start * rows, events.stop * rows)
        flat = rows != 1
        # Axes of length 1 may come and go, and the others are the same on both sides.
        spans = iter(s for s, n in list(zip(inner, self.shape, strict=True))[flat:] if n != 1)
        leading = next(at for at, pick in enumerate(self._picks) if isinstance(pick, range))
        key: list[int | slice] = []
        for axis, pick in enumerate(self._picks):
            if isinstance(pick, range) and (axis == leading or len(pick) != 1):
                pick = pick[first if axis == leading else next(spans)]
            key.append(_as_slice(pick) if isinstance(pick, range) else pick)
        values: Values = self.array[tuple(key)]
        if flat:
            return values.reshape(box.shape[0], rows, *box.shape[2:])[:, inner[0]]
        return values.reshape(box.shape)

    @property
    def chunk_events(self) -> int:
        frames = 2**16 // max(math.prod(self.array.shape[1:]), 1)
        return max((self.array.chunks or (frames,))[0] // max(self._rows, 1), 1)


def parameters_of(resource: Document) -> Document:
    return resource.get("parameters") or {}


def event_shape(data_key: Document, parameters: Document, label: str) -> Shape:
    """The shape of one event, as Tiled works it out."""
    shape = list(data_key.get("shape") or ())
    if None in shape or -1 in shape:
        raise UnsupportedError(f"{label} has the open shape {shape}. Give every length.")
    frames = parameters.get("multiplier") or parameters.get("frame_per_point")
    if frames and shape[:1] != [frames]:
        shape = [frames, *shape[shape[:1] == [1] :]]
    return () if shape == [1] else tuple(checked_count(length, label) for length in shape)


def _picks(text: str | None, shape: Shape, label: str) -> list[range | int]:
    """For each axis, what a resource's `slice` takes of it."""
    words = [word.strip() for word in (text or "...").strip("[]() ").split(",") if word.strip()]
    at = words.index("...") if "..." in words else len(words)
    words[at : at + 1] = [":"] * (len(shape) - len(words) + ("..." in words))
    try:
        return [_pick(word, length) for word, length in zip(words, shape, strict=True)]
    except (TypeError, ValueError, IndexError):
        raise DataError(
            f"the slice {text!r} of {label} does not fit its array, of shape {shape}. Correct the "
            "stream resource."
        ) from None


def _pick(word: str, length: int) -> range | int:
    if ":" not in word:
        return range(length)[int(word)]
    return range(length)[slice(*[int(each) if each.strip() else None for each in word.split(":")])]


def _as_slice(span: range) -> slice:
    return slice(span.start, None if span.stop < 0 else span.stop, span.step)


def _squeezed(shape: Shape | list[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _path(uri: Any) -> str:
    return re.sub(r"^file://[^/]*/?", "/", os.fsdecode(uri))


class EventRange(NamedTuple):
    """Events that follow one another both in a file and in the run."""

    events: EventArray
    start: int
    stop: int


class StreamArray(Indexable):
    """A lazy array with events along its first axis or, with `concat`, their frames."""

    def __init__(
        self, label: str, event: Shape, dtype: DType, pieces: list[EventRange], *, concat: bool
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
    def dtype(self) -> DType:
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
        resources = {uid: run.resources[uid] for uid in (d["stream_resource"] for d in datums)}
        kinds = {each.get("mimetype") for each in resources.values()}
        external = described.get("external")
        if not external:
            arrays[key] = _inline_values(stream.values[key])
        elif external == "STREAM:" and kinds <= {HDF5, ZARR}:
            arrays[key] = _stream_array(label, described, datums, resources, files)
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
    label: str, described: Document, datums: list[Document], resources: Document, files: DataFiles
) -> StreamArray:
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


def _dtype(label: str, described: Document, stored: list[DType]) -> DType:
    """The type of the stored values, with a warning if the descriptor declares another."""
    try:
        declared: DType | None = np.dtype(described["dtype_numpy"])
    except (KeyError, TypeError, ValueError):
        declared = None
    if not stored:
        return np.dtype(declared)
    dtype = stored[0] if len(set(stored)) == 1 else np.result_type(*stored)
    if declared is not None and declared.newbyteorder("=") != dtype.newbyteorder("="):
        warn(f"{label} is declared as {declared}, but is stored as {dtype}, and read so.")
    return dtype
