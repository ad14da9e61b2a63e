"""Values that arrive once, in row-major order."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkwright.errors import DataError, ReadOnlyError, WrongTypeError
from chunkwright.model.backing import Backing, FlatBacking, Layout, RegionBacking
from chunkwright.model.grid import Box, slab
from chunkwright.model.messages import file_errors
from chunkwright.model.types import Shape, Values
from chunkwright.storage.file import LocalFile
from chunkwright.storage.scratch import ScratchFile

_PIECE_NBYTES = 4 * 2**20


class Stream:
    """A flat stream of known shape and type. Pass it as `data=`, or assign it."""

    def __init__(self, origin: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
        if not (isinstance(origin, str | os.PathLike | Iterable) or hasattr(origin, "read")):
            raise WrongTypeError(
                f"a stream comes from a path, a binary file or an iterable, not {origin!r:.60}"
            )
        self._origin, self.shape, self.dtype = origin, shape, dtype
        self._nbytes = math.prod(shape) * dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        values = np.empty(self.shape, self.dtype)
        reader = _Cursor(self)
        reader.fill(values)
        reader.finish()
        return np.asarray(values, dtype)

    @contextmanager
    def _backing(
        self, target: RegionBacking, folder: str, in_order: Callable[[Backing], bool]
    ) -> Iterator[Backing]:
        """The values as a backing: in their own file, as they arrive, or in a scratch file.

        `in_order` says whether they may be read as they arrive. A wrong length is then found only
        once values have been written.
        """
        shape, itemsize = target.layout.shape, self.dtype.itemsize
        chunks = slab(shape, 2**16 // itemsize)
        layout = Layout(shape, self.dtype, chunks, np.zeros((), self.dtype))
        row = (min(target.layout.write_unit[0], shape[0]), *shape[1:])
        if isinstance(self._origin, str | os.PathLike) and os.path.isfile(self._origin):
            with closing(self._file()) as file:
                yield FlatBacking("the stream", layout, file, 0)
        elif in_order(rows := _InOrder(replace(layout, chunks=row), reader := _Cursor(self))):
            yield rows
            reader.finish()
        else:
            with closing(ScratchFile.create(folder, self._nbytes)) as scratch:
                offset = 0
                for piece in self._pieces():
                    scratch.write(offset, piece)
                    offset += len(piece)
                yield FlatBacking("the stream", layout, scratch, 0)

    def _file(self) -> LocalFile:
        file = LocalFile.open(os.fspath(self._origin))
        if (nbytes := file.nbytes) != self._nbytes:
            file.close()
            raise self._wrong_length(f"{file.location!r} has {nbytes:,} bytes")
        return file

    def _pieces(self) -> Iterator[memoryview]:
        """The stream's bytes, which end only if there were exactly enough of them."""
        count = 0
        for piece in map(self._as_bytes, self._raw_pieces()):
            count += len(piece)
            if count > self._nbytes:
                raise self._wrong_length(f"it is too long, with at least {count:,} bytes")
            if piece:
                yield piece
        if count < self._nbytes:
            raise self._wrong_length(f"it is too short, and ended after {count:,} bytes")

    def _raw_pieces(self) -> Iterator[Any]:
        origin = self._origin
        if isinstance(origin, str | os.PathLike):
            # It may be a pipe, which has no length.
            with file_errors(f"read {os.fspath(origin)!r}"), open(origin, "rb") as file:
                yield from iter(partial(file.read, _PIECE_NBYTES), b"")
        elif hasattr(origin, "read"):
            yield from iter(partial(origin.read, _PIECE_NBYTES), b"")
        elif isinstance(origin, bytes | bytearray | memoryview | np.ndarray):
            yield origin
        else:
            yield from origin

    def _as_bytes(self, piece: Any) -> memoryview:
        if isinstance(piece, bytes | bytearray | memoryview):
            view = memoryview(piece)
            return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(bytes(view))
        try:
            if isinstance(piece, str) or piece is None:
                raise TypeError("open the file in binary mode")
            return np.ascontiguousarray(piece, self.dtype).reshape(-1).view(np.uint8).data
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"a stream of {self.dtype} cannot take the piece {piece!r:.60}: {error}"
            ) from None

    def _wrong_length(self, finding: str) -> DataError:
        return DataError(
            f"a stream of shape {self.shape} and type {self.dtype} needs {self._nbytes:,} bytes "
            f"({math.prod(self.shape):,} values), but {finding}. Check the shape and the type."
        )


class _Cursor:
    """A place in a stream's bytes."""

    def __init__(self, stream: Stream) -> None:
        self._pieces = stream._pieces()
        self._rest = memoryview(b"")

    def fill(self, values: Values) -> None:
        room = values.reshape(-1).view(np.uint8).data
        while room:
            self._rest = self._rest or next(self._pieces)
            count = min(len(room), len(self._rest))
            room[:count] = self._rest[:count]
            room, self._rest = room[count:], self._rest[count:]

    def finish(self) -> None:
        """Ask for more, so that a stream that is too long says so."""
        next(self._pieces, None)


class _InOrder(RegionBacking):
    """A stream read as it arrives, in chunks that are whole rows of the target's."""

    label = "the stream"
    whole_boxes = True
    in_file = False

    def __init__(self, layout: Layout, reader: _Cursor) -> None:
        self.layout, self._reader, self._next_row = layout, reader, 0

    def read(self, box: Box, out: Values) -> None:
        assert box.start[0] == self._next_row and box.shape[1:] == self.layout.shape[1:]
        self._reader.fill(out)
        self._next_row = box.stop[0]

    def write(self, box: Box, values: Values) -> None:
        raise ReadOnlyError("a stream cannot be written")
