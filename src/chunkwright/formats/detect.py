"""Which format a location holds, by its content, or is to hold, by its suffix."""

import os
from typing import TYPE_CHECKING

from chunkwright.errors import OptionError, ReadOnlyError, WrongTypeError
from chunkwright.formats.tree import Format, Mode, Tree
from chunkwright.messages import file_error

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file import Hdf5File

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_CLASSIC_MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")


def location_of(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise WrongTypeError(f"a path or an s3:// URL is needed, not {path!r:.60}")
    location = os.fsdecode(path)
    if not location or "\0" in location:
        raise OptionError(f"{location!r} is not a path. Name a file.")
    return os.path.expanduser(location)


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """The same place from any working directory."""
    return location if is_remote(location) else os.path.abspath(location)


def format_for(location: str, *, zarr_format: int = 3) -> Format:
    """The format of a new output. A Zarr store that is replaced stays one, whatever its name."""
    name = location.rstrip("/").casefold()
    if is_remote(location) or name.endswith(".zarr") or _is_zarr_folder(location):
        if zarr_format not in (2, 3):
            raise OptionError(f"there is no Zarr format {zarr_format!r}. Choose 2 or 3.")
        return "zarr2" if zarr_format == 2 else "zarr3"
    if name.endswith(".zip"):
        raise OptionError(f"cannot write {location!r}: write a .zarr folder, and then zip it.")
    if name != location.casefold():
        raise OptionError(f"cannot write {location!r}: that names a folder. Name a file in it.")
    return "netcdf4" if has_netcdf_suffix(location) else "hdf5"


def _is_zarr_folder(location: str) -> bool:
    if not os.path.isdir(location):
        return False
    from chunkwright.formats.zarr.opening import is_zarr

    return is_zarr(location)


def has_netcdf_suffix(location: str) -> bool:
    return location.casefold().endswith(_NETCDF_SUFFIXES)


def open_tree(
    location: str,
    mode: Mode = "r",
    *,
    zarr_format: int = 3,
    durable: bool = True,
    appending: bool = False,
) -> Tree:
    """`appending` is for logs, which other programs read while arrays grow."""
    if mode == "a" and not is_remote(location):
        mode = "r+" if os.path.exists(location) else "x"
    new = mode in ("w", "x")
    found = format_for(location, zarr_format=zarr_format) if new else _sniff(location)
    if found.startswith("zarr"):
        from chunkwright.formats.zarr.tree import open_zarr

        return open_zarr(location, mode, zarr_format=zarr_format, durable=durable)
    if found == "netcdf3":
        from chunkwright.formats.netcdf.classic import ClassicTree

        if mode != "r":
            raise ReadOnlyError(
                f"cannot update {location!r}: it is classic netCDF-3. Convert it to netCDF-4 "
                "first, with `chunkwright rechunk`."
            )
        return ClassicTree(location)

    from chunkwright.formats.hdf5.file import create_file, open_file

    file: Hdf5File
    if new:
        file = create_file(location, overwrite=mode == "w", durable=durable, appending=appending)
    else:
        file = open_file(
            location, "r" if mode == "r" else "r+", durable=durable, appending=appending
        )
    try:
        return _hdf5_tree(file, netcdf=(found == "netcdf4") if new else None)
    except BaseException:
        file.close()
        raise


def _hdf5_tree(file: "Hdf5File", *, netcdf: bool | None) -> Tree:
    from chunkwright.formats.hdf5.tree import Hdf5Tree
    from chunkwright.formats.netcdf.tree import NetcdfTree, is_netcdf

    return NetcdfTree(file) if (is_netcdf(file) if netcdf is None else netcdf) else Hdf5Tree(file)


def _sniff(location: str) -> Format:
    """The family alone. Whatever is nothing else goes to HDF5, which says what is wrong with it."""
    if is_remote(location):
        return "zarr3"
    try:
        descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
        try:
            magic = os.pread(descriptor, 4, 0)
        finally:
            os.close(descriptor)
    except IsADirectoryError:
        return "zarr3"
    except OSError as error:
        raise file_error(error, f"open {location!r}") from None
    if magic in _CLASSIC_MAGIC:
        return "netcdf3"
    return "zarr3" if magic in (b"PK\x03\x04", b"PK\x05\x06") else "hdf5"
