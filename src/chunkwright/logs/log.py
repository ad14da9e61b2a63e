"""Writing a log."""

import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from chunkwright.engine.workers import Workers
from chunkwright.errors import WrongTypeError
from chunkwright.formats.log_layout import group_path
from chunkwright.logs.frames import flatten, many_frames
from chunkwright.logs.recorder import Recorder
from chunkwright.logs.settings import BUFFER_NBYTES, LogSettings
from chunkwright.logs.table import AnnouncedColumn
from chunkwright.logs.types import declared_dtype
from chunkwright.model.compression import parse_compression
from chunkwright.model.units import parse_size
from chunkwright.storage.locations import is_remote, location_of


class Log:
    """Frames appended to one group of an HDF5 file, or of a Zarr store if `path` ends in .zarr.

    A frame is a nested mapping of scalars and arrays, and each leaf is a column. The first
    `committed` frames survive a kill. Closing commits the rest, and so do leaving a `with` block,
    even by an exception, and the end of the interpreter. Any thread may call it.

    Args:
        mode: "a" carries on or starts; "w" starts afresh, and keeps whatever else the file
            holds; "x" refuses a file that exists.
        dtypes: Types for some columns, nested or by names such as "atoms/position". Any other
            column takes the type of its first value, and widens if a later one needs it.
        compression: For new columns, such as "gzip:4" or "zstd".
        reads: Whether chunks are planned for reading single "frames" or whole "columns".
        commit_seconds: Commit this often, even if appends pause. None turns that off.
        commit_frames: Commit when this many frames are waiting.
        durable: Commits survive a power cut. If false, only the death of the process.
        memory: The size of the buffer.
        threads: How many cores compress. The default is all that are allowed.
        zarr_format: 2 or 3, for a new Zarr store.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["a", "w", "x"] = "a",
        *,
        group: str = "log",
        dtypes: Mapping[str, Any] | None = None,
        compression: str | int | None = None,
        reads: Literal["frames", "columns"] = "frames",
        commit_seconds: float | None = 1.0,
        commit_frames: int | None = None,
        durable: bool = True,
        memory: int | str = BUFFER_NBYTES,
        threads: int | None = None,
        zarr_format: int = 3,
    ) -> None:
        declared = flatten({} if dtypes is None else dtypes)
        settings = LogSettings(
            absolute_location(path),
            mode,
            group_path(group),
            dtypes={name: declared_dtype(each, name) for name, each in declared.items()},
            compression=parse_compression(compression),
            reads=reads,
            commit_seconds=commit_seconds,
            commit_frames=commit_frames,
            durable=durable,
            memory_nbytes=parse_size(memory, option="memory"),
            threads=Workers(threads).threads,
            zarr_format=zarr_format,
        )
        self._start(settings)

    def _start(self, settings: LogSettings) -> None:
        self._recorder = Recorder(settings)
        weakref.finalize(self, self._recorder.drop)

    @property
    def path(self) -> str:
        """The absolute path of the file."""
        return self._recorder.settings.location

    @property
    def group(self) -> str:
        return self._recorder.settings.group

    @property
    def committed(self) -> int:
        """How many frames readers can see, and a kill cannot take."""
        return self._recorder.committed

    @property
    def closed(self) -> bool:
        return self._recorder.closed

    def append(self, frame: Mapping[str, Any]) -> None:
        """Add a copy of one frame. If it does not fit, none of it goes in, and the log goes on."""
        self._recorder.append(frame)

    def extend(self, frames: Iterable[Mapping[str, Any]] | Mapping[str, Any]) -> None:
        """Add many frames.

        Those of an iterable go in one by one, up to the first that does not fit. A mapping of
        columns, each with the frames along its first axis, goes in whole or not at all.
        """
        if isinstance(frames, Mapping):
            self._recorder.add(many_frames(frames))
        elif isinstance(frames, Iterable):
            for frame in frames:
                self._recorder.append(frame)
        else:
            raise WrongTypeError(f"extend takes frames or a mapping of columns, not {frames!r:.60}")

    def commit(self) -> None:
        """Make every frame so far safe, and visible to readers."""
        self._recorder.commit()

    def close(self) -> None:
        """Commit, and let go of the file. Closing again does nothing."""
        self._recorder.close()

    def __len__(self) -> int:
        """All frames, committed or not."""
        return self._recorder.frames

    def __bool__(self) -> bool:
        return not self.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(
            f"{self._recorder.settings.label} has one writer, so it cannot be pickled or copied. "
            "Pass its path, or what read_log gives."
        )

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.committed:,} committed"
        return f"<chunkwright.Log {self.group!r} in {self.path!r}: {len(self):,} frames, {state}>"


def log_with(settings: LogSettings) -> Log:
    """Open a log with settings that its constructor does not offer, such as HOOMD's layout."""
    log = Log.__new__(Log)
    log._start(settings)
    return log


def announce(log: Log, names: Collection[str] | None) -> dict[str, AnnouncedColumn]:
    """Describe some columns, or all, to other programs. Their types then no longer widen."""
    with log._recorder.lock:
        return log._recorder.table.announce(names)


def is_zarr(log: Log) -> bool:
    return log._recorder.table.tree.format.startswith("zarr")


def absolute_location(path: object) -> str:
    """The absolute path, since a log outlasts changes of the working folder."""
    location = location_of(path)
    return location if is_remote(location) else str(Path(location).absolute())
