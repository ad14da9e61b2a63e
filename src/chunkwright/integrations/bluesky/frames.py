"""A detector's frames, gathered into events whose types and shapes never change."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from chunkwright.errors import DataError, WrongTypeError
from chunkwright.logs.frames import as_array, flatten
from chunkwright.logs.types import ColumnType, cast, declared_dtype, type_name
from chunkwright.model.types import Values

Frame = dict[str, Values]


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
        declared = {} if dtypes is None else self._by_key(dtypes)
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
            self._early = {key: values.copy() for key, values in self._early.items()}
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
                event[key][place] = values
        return event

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
        arrays = {}
        for key, value in self._by_key(frame).items():
            if value is None:
                raise DataError(f"{key!r} is None, which a stream cannot hold. Give NaN.")
            array = as_array(key, value)
            # Tiled takes the shape [1] for a scalar, and fails on a growing file that disagrees.
            arrays[key] = array.reshape(()) if array.shape == (1,) else array
        return arrays

    def _by_key(self, nested: Any) -> dict[str, Any]:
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


def _fitted(key: str, values: Values, described: ColumnType) -> Values:
    if values.shape != described.shape:
        raise DataError(
            f"{key!r} has the shape {described.shape} in this run, not {values.shape}. Change "
            "shapes only between runs."
        )
    if (fitted := cast(values, described.dtype, rounding=described.declared)) is None:
        raise DataError(
            f"{key!r} is {type_name(described.dtype)} in this run, which cannot hold these "
            f"{type_name(values.dtype)} values exactly. Declare a wider type with dtypes=."
        )
    return fitted
