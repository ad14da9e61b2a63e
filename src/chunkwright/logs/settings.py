"""A log's options, checked, and the arrays that follow from them."""

from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real

import numpy as np

from chunkwright.codecs.speeds import codec_speed
from chunkwright.errors import OptionError
from chunkwright.formats.log_layout import DEFAULT_GROUP, hoomd_chunks
from chunkwright.logs.frames import NUMBERS, ColumnType, DType
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.types import Shape
from chunkwright.model.units import MiB, whole_number
from chunkwright.planning.planner import plan_array
from chunkwright.planning.request import Reader

BUFFER_NBYTES = 16 * MiB

_OWN_CHUNK_NBYTES = 1024
"""A frame this large compresses well alone, and then no chunk of its column is part-filled."""


@dataclass(frozen=True, slots=True)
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

    def spec(
        self, column: ColumnType, format: Format, compression: Compression | None
    ) -> ArraySpec:
        """An empty array for the column."""
        shape = (0, *column.shape)
        if CAPABILITIES[format].text_heap and column.dtype.kind not in NUMBERS:
            compression = None  # Its chunks hold only the addresses of the strings.
        if self.hoomd:
            chunks = hoomd_chunks(column.shape, column.dtype.itemsize)
        else:
            itemsize = ColumnType(column.dtype, ()).frame_nbytes
            codec = compression.name if compression else "none"
            chunks = _planned(column.shape, itemsize, codec, self.reads, self.reader, format)
        large = column.frame_nbytes >= _OWN_CHUNK_NBYTES
        if compression and large and not CAPABILITIES[format].chunk_files:
            chunks = (1, *chunks[1:])
        limits = (None, *column.shape)
        return ArraySpec.of(shape, column.dtype, chunks, maxshape=limits, compression=compression)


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
