"""Files."""

import io
import os
from operator import attrgetter
from typing import Any, Self

from chunkwright.arrays.held_session import IN_MEMORY, Handle, Opening, lent_handle
from chunkwright.arrays.session import OpenOptions
from chunkwright.errors import OptionError
from chunkwright.formats.h5py_objects import ObjectID, stock
from chunkwright.integrations.h5py._group import Group
from chunkwright.integrations.h5py._object import forwarded, unsupported
from chunkwright.model.messages import warn
from chunkwright.model.tree import Mode
from chunkwright.model.units import parse_size
from chunkwright.storage.locations import StorageOptions, location_of

_MODES: dict[str, Mode] = {"r": "r", "r+": "r+", "w": "w", "w-": "x", "x": "x", "a": "a"}
_WITHOUT_EFFECT = (
    *("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"),
    *("page_buf_size", "min_meta_keep", "min_raw_keep"),
    "locking",
)
"""They tune libhdf5's caches and locks, whose places ours take."""

_PLAIN_DRIVERS = ("sec2", "stdio", "core")
"""They differ only in how they buffer one ordinary file."""
_OF_CORE = ("backing_store", "block_size", "write_tracking", "page_size")


class File(Group):
    """An open HDF5 file. `flush` commits, and so does closing it in any way.

    Beside h5py's arguments, it takes `durable`, `memory`, `threads` and `storage_options`, which
    are those of `chunkwright.open`.
    """

    def __init__(
        self,
        name: Any,
        mode: str = "r",
        driver: str | None = None,
        libver: Any = None,
        userblock_size: int | None = None,
        swmr: bool = False,
        *,
        durable: bool = True,
        memory: int | str | None = None,
        threads: int | None = None,
        storage_options: StorageOptions | None = None,
        **kwds: Any,
    ) -> None:
        if isinstance(name, Handle | ObjectID):
            handle = name if isinstance(name, Handle) else lent_handle(stock("File")(name))
            super().__init__(Handle(handle.opening, ()))
            return
        _check(mode, userblock_size, kwds)
        if swmr and mode != "r":
            warn("swmr=True has no effect unless the mode is 'r'.")
        keywords = {key: value for key, value in kwds.items() if key not in _WITHOUT_EFFECT}
        keywords |= {"libver": libver, "userblock_size": userblock_size}
        if driver == "core" and not kwds.get("backing_store", True):
            location, keywords["driver"] = IN_MEMORY, driver
        elif driver not in (None, "fileobj", *_PLAIN_DRIVERS):
            raise unsupported(f"driver={driver!r}", "Leave it out, or use h5py itself.")
        elif isinstance(name, io.BytesIO) and mode != "r":
            location = IN_MEMORY
        else:
            location = location_of(name, storage_options)
            if driver == "core":
                keywords = {key: value for key, value in keywords.items() if key not in _OF_CORE}
        nbytes = None if memory is None else parse_size(memory, option="memory")
        options = OpenOptions(location, _MODES[mode], threads, nbytes, durable=durable)
        is_path = isinstance(name, str | bytes | os.PathLike)
        shown = repr(name) if not is_path else location if "://" in location else os.fsdecode(name)
        opening = Opening(shown, options, keywords, name, swmr=swmr, driver=driver)
        super().__init__(Handle(opening, ()))
        if userblock_size is not None and (found := self.userblock_size) != int(userblock_size):
            self.close()
            raise OptionError(f"{shown!r} has a user block of {found}, not {userblock_size}")

    @classmethod
    def in_memory(cls, file_image: Any = None, **kwargs: Any) -> Self:
        return cls(Handle(Opening(IN_MEMORY, OpenOptions(IN_MEMORY, "w"), kwargs, file_image), ()))

    libver = forwarded("file.libver")
    userblock_size = forwarded("file.userblock_size")

    @property
    def filename(self) -> str:
        return self._handle.read(lambda _: self._handle.opening.name)

    @property
    def mode(self) -> str:
        return self._handle.read(lambda _: "r+" if self._handle.session.writable else "r")

    @property
    def driver(self) -> str:
        """The driver that h5py would have used."""
        if self._handle.session.options.location == IN_MEMORY:
            return str(self._handle.read(attrgetter("file.driver")))
        by_path = self._handle.session.held_tree.file.has_neighbours
        return self._handle.opening.driver or ("sec2" if by_path else "fileobj")

    @property
    def meta_block_size(self) -> int:
        if not self._handle.session.writable:
            raise unsupported("meta_block_size in a file that is only read", "Only writes use it.")
        return int(self._handle.read(attrgetter("file.meta_block_size")))

    @property
    def id(self) -> Any:
        return self._handle.lend(attrgetter("file.id"))

    @property
    def swmr_mode(self) -> bool:
        return self._handle.opening.swmr and self.mode == "r"

    @swmr_mode.setter
    def swmr_mode(self, value: bool) -> None:
        raise unsupported(
            "writing in SWMR mode",
            "Readers that use Chunkwright see each flush() without it. For h5py's readers, write "
            "a chunkwright.Log.",
        )

    def flush(self) -> None:
        """Commit: after a kill, the file holds just what it held at its last flush."""
        self._handle.read(bool)  # It raises if the file is closed.
        self._handle.session.commit()

    def close(self) -> None:
        self._handle.opening.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Commit even after an exception, since h5py keeps what was written."""
        self.close()

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 file>"
        return f'<HDF5 file "{os.path.basename(self.filename)}" (mode {self.mode})>'


def _check(mode: str, userblock_size: Any, keywords: dict[str, Any]) -> None:
    if mode not in _MODES:
        raise OptionError(f"there is no mode {mode!r}. Choose one of {', '.join(_MODES)}.")
    if userblock_size is not None and mode in ("r", "r+"):
        raise OptionError("userblock_size is for a new file. Leave it out.")
    if keywords.get("fs_strategy") and _MODES[mode] not in ("w", "x"):
        raise OptionError("fs_strategy is for a new file. Leave it out.")
