"""Tell a location's format by its content or suffix, and open or recover it as a tree."""

import os
from collections.abc import Hashable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from chunkwright.commit.sidecars import journal_owner, staging_path
from chunkwright.errors import (
    CorruptError,
    FormatError,
    MissingFileError,
    OptionError,
    PermissionDeniedError,
    ReadOnlyError,
)
from chunkwright.formats.suffixes import has_known_suffix, has_netcdf_suffix, names_remote_file
from chunkwright.model.appending import AppendOperations
from chunkwright.model.bytes import ByteSource
from chunkwright.model.messages import file_error
from chunkwright.model.spec import Format
from chunkwright.model.tree import Mode, Tree
from chunkwright.storage.file import LocalFile
from chunkwright.storage.locations import OpenFile, Url, is_remote, location_of, url_of
from chunkwright.system import disk

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file.base import Hdf5File

_CLASSIC_MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")


def format_for(location: str, *, zarr_format: int = 3, offline: bool = False) -> Format:
    """The format of a new output. A Zarr store that is replaced stays one, whatever its name.

    With `offline`, no server is asked, so a URL goes by its name alone.
    """
    name = location.rstrip("/").casefold()
    remote_store = is_remote(location) and not _is_remote_file(location, offline=offline)
    if remote_store or name.endswith(".zarr") or _is_zarr_folder(location):
        if zarr_format not in (2, 3):
            raise OptionError(f"there is no Zarr format {zarr_format!r}. Choose 2 or 3.")
        return "zarr2" if zarr_format == 2 else "zarr3"
    if name.endswith(".zip"):
        raise OptionError(f"cannot write {location!r}: write a .zarr folder, and then zip it.")
    if name != location.casefold():
        raise OptionError(f"cannot write {location!r}: that names a folder. Name a file in it.")
    return "netcdf4" if has_netcdf_suffix(location) else "hdf5"


def _is_remote_file(location: str, *, offline: bool) -> bool:
    """Under a name such as files have, a file or a store that is there keeps its kind."""
    named = names_remote_file(location)
    if offline or not has_known_suffix(location) or not _is_in_bucket(location):
        return named
    from chunkwright.formats.zarr.opening import is_zarr

    with suppress(PermissionDeniedError):  # A bucket that may not be listed says this of nothing.
        return _has_object(location) or (named and not is_zarr(location))
    return named


def _is_in_bucket(location: str) -> bool:
    return "://" in location and not url_of(location).is_web


def has_remote_output(location: str) -> bool:
    """Whether a URL or a store object holds something that a copy to it would replace."""
    from chunkwright.formats.zarr.opening import is_zarr

    if format_for(location).startswith("zarr"):
        return is_zarr(location)
    with suppress(PermissionDeniedError):  # Writing it will say so, if that matters.
        return _has_object(location)
    return False


def _is_zarr_folder(location: str) -> bool:
    if not os.path.isdir(location):
        return False
    from chunkwright.formats.zarr.opening import is_zarr

    return is_zarr(location)


def open_tree(
    location: str,
    mode: Mode = "r",
    *,
    zarr_format: int = 3,
    durable: bool = True,
    appending: bool = False,
    netcdf: bool = False,
) -> Tree:
    """Open or create a tree. `appending` is for logs, which others read while arrays grow.

    With `netcdf`, a new file is netCDF-4 whatever its suffix.
    """
    if mode == "a" and not is_remote(location):
        mode = "r+" if os.path.exists(location) else "x"
    if mode == "a" and names_remote_file(location) and not has_remote_output(location):
        mode = "x"
    if isinstance(location, OpenFile) and mode != "r":
        raise ReadOnlyError(f"{location} can only be read. To write, give a path.")
    if mode == "r" and is_remote(location) and (tree := _open_remote_file(location)) is not None:
        return tree
    new = mode in ("w", "x")
    found = format_for(location, zarr_format=zarr_format) if new else _sniff(location)
    if found.startswith("zarr"):
        from chunkwright.formats.zarr.tree import open_zarr

        return open_zarr(location, mode, zarr_format=zarr_format, durable=durable)
    if found == "netcdf3":
        if mode != "r":
            raise ReadOnlyError(
                f"cannot update {location!r}: it is classic netCDF-3. Convert it to netCDF-4 "
                "first, with `chunkwright rechunk`."
            )
        return open_bytes(LocalFile.open(location))

    from chunkwright.formats.hdf5.file.opening import create_file, open_file

    file: Hdf5File
    if new:
        file = create_file(location, overwrite=mode == "w", durable=durable, appending=appending)
    else:
        file = open_file(
            location, "r" if mode == "r" else "r+", durable=durable, appending=appending
        )
    try:
        return _hdf5_tree(file, netcdf=(netcdf or found == "netcdf4") if new else None)
    except BaseException:
        file.close()
        raise


def one_of_many(tree: Tree, kinds: dict[Hashable, Any]) -> Tree:
    """A tree just opened for reading. `kinds` starts empty, and keeps what alike files share."""
    if tree.format != "netcdf4":
        return tree
    from chunkwright.formats.netcdf.lookalikes import sharing

    return sharing(tree, kinds)


def append_operations(tree: Tree) -> AppendOperations:
    """The quickest way to append to the arrays of a writable tree."""
    if tree.format != "hdf5":
        return AppendOperations(tree)
    from chunkwright.formats.hdf5.appending import Hdf5AppendOperations

    return Hdf5AppendOperations(tree)


def open_bytes(source: ByteSource) -> Tree:
    """Read a file of any format. `source` is closed with the tree, or if this fails."""
    with ExitStack() as cleanup:
        cleanup.callback(source.close)
        family = _family(bytes(source.read(0, min(source.nbytes, 4))))
        tree: Tree
        if family == "zarr3":
            from chunkwright.formats.zarr.opening import open_zipped
            from chunkwright.formats.zarr.tree import ZarrTree

            tree = ZarrTree(source.location, open_zipped(source.location, "r", source), 3)
        elif family == "netcdf3":
            from chunkwright.formats.netcdf.classic import ClassicTree

            tree = ClassicTree(source)
        else:
            from chunkwright.formats.hdf5.file.reading import SourceFile

            tree = _hdf5_tree(cleanup.enter_context(SourceFile(source)), netcdf=None)
        cleanup.pop_all()
    return tree


def _has_object(url: str) -> bool:
    from chunkwright.storage.remote.bucket import Bucket

    return Bucket(url).is_object()


def _open_remote_file(location: str) -> Tree | None:
    """The tree in a file object or in the object at a URL. None leaves the URL to be a store."""
    from chunkwright.storage.opening import open_remote

    if isinstance(location, Url) and location.name.casefold().endswith(".zarr"):
        return None
    try:
        source = open_remote(location)
        return None if source is None else open_bytes(source)
    except (FormatError, PermissionDeniedError):
        from chunkwright.formats.zarr.opening import is_zarr

        # Asked for a folder, a server may refuse, or send a page that lists it.
        with suppress(PermissionDeniedError):
            if isinstance(location, Url) and is_zarr(location):
                return None
        raise


def _hdf5_tree(file: "Hdf5File", *, netcdf: bool | None) -> Tree:
    from chunkwright.formats.hdf5.tree import Hdf5Tree
    from chunkwright.formats.netcdf.probing import is_netcdf
    from chunkwright.formats.netcdf.tree import NetcdfTree

    tree = Hdf5Tree(file)
    return NetcdfTree(tree) if (is_netcdf(file) if netcdf is None else netcdf) else tree


def _sniff(location: str) -> Format:
    """The family of formats to which the file or store at a location belongs."""
    if is_remote(location):
        return "zarr3"
    try:
        descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
        try:
            magic = disk.pread(descriptor, 4, 0)
        finally:
            os.close(descriptor)
    except IsADirectoryError:
        return "zarr3"
    except OSError as error:
        if isinstance(error, FileNotFoundError) and "*" in location:
            message = f"cannot open {location!r}: it names no one file. cw.combine takes a pattern."
            raise MissingFileError(error.errno, message) from None
        raise file_error(error, f"open {location!r}") from None
    return _family(magic)


def _family(magic: bytes) -> Format:
    """Tell a file by its first bytes. The unknown goes to HDF5, which says what is wrong."""
    if magic in _CLASSIC_MAGIC:
        return "netcdf3"
    return "zarr3" if magic in (b"PK\x03\x04", b"PK\x05\x06") else "hdf5"


def recover(path: str, *, force: bool = False) -> list[str]:
    """Finish or undo what a dead writer left, and return a clause for each thing done."""
    location = journal_owner(location_of(path))
    places = (location, staging_path(os.path.realpath(location)))
    if is_remote(location) or any(map(os.path.isdir, places)):
        from chunkwright.formats.zarr.opening import recover_zarr

        done = recover_zarr(location)
    else:
        from chunkwright.formats.hdf5.file.recovery import recover_hdf5

        try:
            done = recover_hdf5(location, force=force)
        except CorruptError:
            raise
        except FormatError:
            done = []  # Classic netCDF and zipped Zarr, which are never written in place.
    if not done:
        open_tree(location).close()  # Only what opens can be said to need nothing.
    return done
