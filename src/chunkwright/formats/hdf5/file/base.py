"""What every open HDF5 file offers, whichever way its bytes are reached."""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import h5py

from chunkwright.commit.journal.overlay import OverlaidFile
from chunkwright.errors import UnsupportedError
from chunkwright.formats.hdf5.libhdf5.capi import object_header
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import file_error
from chunkwright.model.transaction import Snapshot
from chunkwright.model.types import Values
from chunkwright.system import signals

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.index.reader import IndexReader


class Hdf5File(Snapshot, ABC):
    """An open HDF5 file. Keep `refresh` and `close` apart from other threads' calls."""

    location: str
    writable = False
    h5: h5py.File
    """After `commit`, `rollback` or `refresh` this may be another object, and its nodes dead."""
    bytes: ByteSource | None = None
    """The same bytes that `h5` sees. None where only HDF5 can be asked for them."""
    native: bool = False
    """Whether `h5` can reach other files, through external links and virtual datasets."""
    has_neighbours: bool = True
    """Whether it was opened by a path, from which the files that it names can be found."""
    _guard: AbstractContextManager[None] = nullcontext()
    _native_reader: h5py.File | None = None
    _numbered: tuple[int, int] | None = None

    @property
    def number(self) -> int:
        """What libhdf5 gives as the file of each object that lies in this one."""
        if self._numbered is None or self._numbered[0] != self.h5.id.id:
            self._numbered = self.h5.id.id, object_header(self.h5.id).file_number
        return self._numbered[1]

    @cached_property
    def index_nodes(self) -> dict[int, Values | None]:
        """Where a remote file's chunk indexes lie, by each array's address, once listed."""
        return {}

    @cached_property
    def index_readers(self) -> dict[int, tuple["IndexReader", int]]:
        """Parsers of a remote file's indexes, by each array's address, with its count of chunks."""
        return {}

    def guard(self) -> AbstractContextManager[None]:
        """For each batch of HDF5 calls: it raises the failures that HDF5 was not told of.

        Ctrl-C waits for the outermost guard to end, so keep long work outside.
        """
        return self._guard

    def gathering(self) -> AbstractContextManager[None]:
        """Within a guard: let chunks that are stored in a row reach the disk together."""
        return nullcontext()

    @abstractmethod
    def native_reader(self) -> h5py.File:
        """The last commit, read-only and `native`. It lasts as long as the transaction."""

    @abstractmethod
    def close(self, *, commit: bool = False) -> None:
        """Let go of the file even if the commit fails. Closing again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(commit=kind is None)

    def _close_native_reader(self) -> None:
        if self._native_reader is not None:
            self._native_reader.close()
            self._native_reader = None


@dataclass(slots=True)
class Guard:
    """Raise, around HDF5 calls, the failures that their `OverlaidFile` could not."""

    view: OverlaidFile
    location: str
    verb: str
    remedy: str = "Commit, and open the file with mode 'r'."
    """For one who tries to reach another file."""
    has_raised: bool = False
    """Whether the view's failure has been told."""

    def __enter__(self) -> None:
        if self.view.failure is not None:
            self.check()
        signals.deferred.__enter__()

    def __exit__(self, *_: object) -> None:
        self.has_raised = self.view.failure is not None  # Ctrl-C may be raised in its place.
        signals.deferred.__exit__()
        if self.view.failure is not None or self.view.reopened:
            self.check()

    def check(self) -> None:
        view = self.view
        reopened, view.reopened = view.reopened, False
        self.has_raised = view.failure is not None
        if isinstance(view.failure, OSError):
            raise file_error(view.failure, f"{self.verb} {self.location!r}") from None
        if view.failure is not None:
            raise view.failure.with_traceback(None)
        if reopened:
            raise out_of_reach(self.location, self.remedy)


def out_of_reach(location: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"this handle on {location!r} cannot follow an external link or a virtual dataset into "
        f"another file. {remedy}"
    )


def open_view(
    view: OverlaidFile,
    path: str,
    flags: int,
    access: h5py.h5p.PropFAID,
    fcpl: h5py.h5p.PropFCID | None = None,
) -> h5py.File:
    """HDF5 on `view`, which it creates if `fcpl` is given. `access` is used up."""
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, view)
    try:
        if fcpl is None:
            identifier = h5py.h5f.open(os.fsencode(path), flags, fapl=access)
        else:
            identifier = h5py.h5f.create(os.fsencode(path), flags, fapl=access, fcpl=fcpl)
    finally:
        # Left to HDF5's own exit handler, it would touch the view after Python has ended.
        access.close()
    view.signature_offset = identifier.get_create_plist().get_userblock()
    return h5py.File(identifier)
