"""Find a stream resource's file, and read its array as events."""

import math
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import chunkwright as cw
from chunkwright.errors import DataError, MissingFileError, UnsupportedError, WrongTypeError
from chunkwright.integrations.bluesky.documents import ZARR, Document, checked_count
from chunkwright.model.grid import Box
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
    text = os.fsdecode(uri)
    return (
        "/" + text.removeprefix("file://").partition("/")[2] if text.startswith("file://") else text
    )
