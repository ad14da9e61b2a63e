"""Opening a file, and ending its transactions."""

import os
from types import TracebackType
from typing import Literal, Self, get_args

from chunkwright.arrays.group import Group
from chunkwright.arrays.session import OpenOptions, Session
from chunkwright.errors import OptionError
from chunkwright.model.tree import Mode
from chunkwright.model.units import parse_size
from chunkwright.storage.locations import Place, StorageOptions, location_of

_MODES = get_args(Mode)


def open(
    path: Place,
    mode: Mode = "r",
    *,
    durable: bool = True,
    memory: int | str | None = None,
    threads: int | None = None,
    zarr_format: int = 3,
    missing: Literal["error", "fill"] = "error",
    storage_options: StorageOptions | None = None,
) -> "File":
    """Open an HDF5, netCDF or Zarr file. A new file takes its format from its suffix.

    Args:
        mode: "r" reads; "r+" updates; "a" updates or creates; "w" creates or replaces;
            "x" creates. A new file appears at its first commit.
        durable: Commits survive a power cut. If false, only the death of the process.
        memory: The bound on caches and buffers, apart from the arrays that you pass and get.
        threads: How many cores decode and encode. The default is all, up to 16.
        zarr_format: 2 or 3, for a new Zarr store.
        missing: What a virtual array does where a source is missing.
        storage_options: Settings for a URL, such as keys, an endpoint or `anonymous=True`.
    """
    if mode not in _MODES:
        raise OptionError(f"there is no mode {mode!r}. Choose one of {', '.join(_MODES)}.")
    if missing not in ("error", "fill"):
        raise OptionError(f"missing={missing!r} is not understood. Choose 'error' or 'fill'.")
    nbytes = None if memory is None else parse_size(memory, option="memory")
    location = location_of(path, storage_options)
    if mode == "a" and _is_empty(location):
        mode = "w"
    options = OpenOptions(location, mode, threads, nbytes, zarr_format, durable, missing == "fill")
    return File(Session(options), "/")


def _is_empty(location: str) -> bool:
    """Whether it is an empty file or folder, as from `tempfile`, with nothing to update."""
    try:
        if os.path.isdir(location):
            with os.scandir(location) as entries:
                return next(entries, None) is None
        return os.path.isfile(location) and not os.path.getsize(location)
    except OSError:
        return False


class File(Group):
    """The root group of an open file. If it is writable, it is always in a transaction.

    Leaving a `with` block commits, or rolls back on an exception. Where a Zarr store is one bare
    array, that array is `file["/"]`.
    """

    @property
    def path(self) -> str:
        return self._session.options.location

    @property
    def mode(self) -> str:
        return self._session.options.mode

    @property
    def format(self) -> str:
        """One of "hdf5", "netcdf4", "netcdf3", "zarr2" and "zarr3"."""
        return self._session.tree.format

    @property
    def closed(self) -> bool:
        return self._session.closed

    def commit(self) -> None:
        """Make all changes since the last commit visible at once."""
        self._session.commit()

    def rollback(self) -> None:
        """Forget all changes since the last commit. Groups and arrays stay usable."""
        self._session.rollback()

    def close(self) -> None:
        """Commit, and let go of the file. To close without the changes, roll back first."""
        self._session.close(commit=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.close(commit=error is None)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.format}, mode {self.mode!r}"
        return f"<chunkwright.File {self.path!r} ({state})>"
