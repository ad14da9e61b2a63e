"""A log's options, checked, and the arrays that follow from them."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from chunkwright.codecs.speeds import codec_speed
from chunkwright.errors import DataError, OptionError
from chunkwright.formats.log_layout import DEFAULT_GROUP, hoomd_chunks
from chunkwright.logs.frames import FIXED, TIMES, ColumnType, DType, flatten
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression
from chunkwright.model.frozen import frozen
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, whole_number
from chunkwright.planning.planner import plan_array
from chunkwright.planning.request import Reader

BUFFER_NBYTES = 16 * MiB

_OWN_CHUNK_NBYTES = 1024
"""A frame this large compresses well alone, and then no chunk of its column is part-filled."""

_RAGGED_CHUNK_NBYTES = 64 * 2**10

Chunks: TypeAlias = int | Shape
"""Frames in a chunk, or its whole shape, in which -1 is all of a frame's axis."""


@frozen
class LogSettings:
    location: str
    mode: str = "a"
    group: str = DEFAULT_GROUP
    dtypes: dict[str, DType] = field(default_factory=dict)
    compression: Compression | None = None
    reads: str = "frames"
    reader: Reader = "stock"
    commit_seconds: float | None = 1.0
    commit_frames: int | None = None
    durable: bool = True
    memory_nbytes: int = BUFFER_NBYTES
    threads: int | None = None
    zarr_format: int = 3
    optional: tuple[str, ...] = ()
    ragged: tuple[str, ...] = ()
    chunks: dict[str, Chunks] = field(default_factory=dict)
    """By column. The name "" stands for all others."""
    hoomd: bool = False
    """Write the attributes and chunks that HOOMD does, and let mode "w" replace the whole file."""

    def __post_init__(self) -> None:
        if self.mode not in ("a", "w", "x"):
            raise OptionError(
                f"a log has no mode {self.mode!r}. Choose a, w or x; to read one, call read_log."
            )
        if self.reads not in ("frames", "columns"):
            raise OptionError(f"reads={self.reads!r} is not understood. Say 'frames' or 'columns'.")
        seconds: object = self.commit_seconds
        if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise OptionError(f"commit_seconds={seconds!r} makes no sense. Give a number or None.")
        if self.commit_frames is not None:
            whole_number("commit_frames", self.commit_frames, 1)

    @property
    def label(self) -> str:
        return f"the log {self.group!r} in {self.location!r}"

    def is_optional(self, name: str) -> bool:
        return any(covers(given, name) for given in self.optional)

    def is_ragged(self, name: str) -> bool:
        return any(covers(given, name) for given in self.ragged)

    def chosen_chunks(self, name: str, column: ColumnType) -> Shape | None:
        """The chunks that the user asks for, if any."""
        chosen = self.chunks.get(name, self.chunks.get(""))
        if chosen is None or column.unseen or (column.ragged and name not in self.chunks):
            return None
        whole = [max(length, 1) for length in column.shape]
        if isinstance(chosen, int):
            return (chosen, *whole)
        if len(chosen) == 1 + len(whole):
            rest = zip(chosen[1:], whole, strict=True)
            return (chosen[0], *(most if each == -1 else min(each, most) for each, most in rest))
        if name in self.chunks:
            raise DataError(
                f"the chunks {chosen} do not suit the column {name!r}, whose rows have the shape "
                f"{column.shape}. Give the frames in a chunk, and then a length for each axis."
            )
        return None

    def spec(
        self,
        column: ColumnType,
        format: Format,
        compression: Compression | None,
        chunks: Shape | None = None,
    ) -> ArraySpec:
        """An empty array for the column."""
        if CAPABILITIES[format].text_heap and column.dtype.kind not in FIXED:
            compression = None  # Its chunks hold only the addresses of the strings.
        return ArraySpec.of(
            (0, *column.shape),
            np.dtype(np.int64) if column.dtype.kind in TIMES else column.dtype,
            chunks or self._chunks(column, format, compression),
            maxshape=(None, *column.shape),
            compression=compression,
        )

    def _chunks(self, column: ColumnType, format: Format, compression: Compression | None) -> Shape:
        if self.hoomd:
            return hoomd_chunks(column.shape, column.dtype.itemsize)
        if column.ragged:
            rows = max(_RAGGED_CHUNK_NBYTES // max(column.frame_nbytes, 1), 1)
            return (rows, *(max(length, 1) for length in column.shape))
        itemsize = ColumnType(column.dtype, ()).frame_nbytes
        codec = compression.name if compression else "none"
        chunks = _planned(column.shape, itemsize, codec, self.reads, self.reader, format)
        large = column.frame_nbytes >= _OWN_CHUNK_NBYTES
        if compression and large and not CAPABILITIES[format].chunk_files:
            return (1, *chunks[1:])
        return chunks


def covers(given: str, name: str) -> bool:
    """Whether a name in `optional=` or `ragged=` is this column's, or that of a group above it."""
    return f"{name}/".startswith(f"{given}/")


def parse_names(option: str, given: Any) -> tuple[str, ...]:
    names = () if given is None else (given,) if isinstance(given, str) else given
    names = tuple(names) if isinstance(names, Iterable) else (names,)
    if not all(isinstance(name, str) and name.strip("/") for name in names):
        raise OptionError(f"{option}={given!r:.60} is not understood. Give a list of column names.")
    return tuple(name.strip("/") for name in names)


def parse_chunks(given: Any) -> dict[str, Chunks]:
    named = {} if given is None else flatten(given) if isinstance(given, Mapping) else {"": given}
    return {name: _chunks(each) for name, each in named.items()}


def _chunks(given: Any) -> Chunks:
    is_shape = isinstance(given, tuple | list)
    lengths = tuple(given) if is_shape else (given,)
    whole = all(isinstance(each, Integral) and not isinstance(each, bool) for each in lengths)
    if not (lengths and whole and lengths[0] > 0 and all(n > 0 or n == -1 for n in lengths)):
        raise OptionError(
            f"chunks={given!r:.60} is not understood. Give the frames in a chunk, such as 16, or "
            "its shape, such as (1, 512, -1), or a mapping from columns to either."
        )
    return tuple(map(int, lengths)) if is_shape else int(given)


@lru_cache
def _planned(
    frame: Shape, itemsize: int, codec: str, reads: str, reader: Reader, format: Format
) -> Shape:
    read = dict.fromkeys(range(len(frame) + 1), -1) | ({0: 1} if reads == "frames" else {})
    compression = None if codec == "none" else Compression(codec)
    dtype, limits = np.dtype(f"V{itemsize}"), (None, *frame)
    spec = ArraySpec.of((0, *frame), dtype, maxshape=limits, compression=compression)
    options = {"reads": [read], "appends": [{0: 1}], "format": format, "reader": reader}
    frames, *rest = plan_array(spec, codec_speed(codec), **options)
    if reader == "stock":
        # Every commit rewrites each column's last chunk, so a reader may only ask for so much.
        frames = min(frames, 2 * _planned(frame, itemsize, codec, reads, "chunkwright", format)[0])
    return (frames, *rest)
