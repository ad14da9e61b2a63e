"""What an update asks of an archive's format, besides the changes that every tree takes."""

import errno
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, cast

from chunkwright.errors import MissingFileError, ReadOnlyError
from chunkwright.formats.opening import format_for, open_tree
from chunkwright.model.grid import Box
from chunkwright.model.messages import warn
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.storage.locations import is_remote

if TYPE_CHECKING:
    from chunkwright.formats.hdf5.file.writing import WritingFile
    from chunkwright.formats.hdf5.tree import Hdf5Based
    from chunkwright.formats.zarr.archive import ZarrArchive


def open_for_update(location: str, *, dry_run: bool) -> Tree:
    """Open an archive as its one writer, or for a dry run as a reader."""
    if is_remote(location) and not format_for(location).startswith("zarr"):
        raise ReadOnlyError(
            f"cannot update {location!r}: a remote file cannot be changed in place. Update a "
            "local copy and upload that, or keep the archive as Zarr."
        )
    if not (is_remote(location) or os.path.exists(location)):
        raise MissingFileError(
            errno.ENOENT,
            f"there is no archive at {location!r}. It comes before the new data. To begin one, "
            "use `chunkwright rechunk`.",
        )
    if not dry_run and format_for(location).startswith("zarr"):
        from chunkwright.formats.zarr.archive import open_archive

        return open_archive(location)
    tree = open_tree(location, "r" if dry_run else "r+")
    if tree.format == "netcdf3":
        tree.close()
        return open_tree(location, "r+")  # A dry run meets the same refusal as a run.
    return tree


def grow(archive: Tree, path: str, shape: Shape, written: Sequence[Box]) -> None:
    """Lengthen an array. The boxes `written`, with all new cells, are filled before the commit."""
    if archive.format.startswith("zarr"):
        cast("ZarrArchive", archive).grow(path, shape)
        return
    tree = cast("Hdf5Based", archive)
    with tree.file.guard():
        cast("WritingFile", tree.file).expect_rewrite(tree.node(path).id, written)
    archive.resize(path, shape)


def show_present_steps(archive: Tree) -> None:
    """See that stock readers find the steps that an update finds, and so does not write."""
    if archive.format.startswith("zarr") and cast("ZarrArchive", archive).reconsolidate():
        warn(f"the consolidated metadata of {archive.location!r} was stale, and is renewed")


def showing_shapes_at_once(archive: Tree) -> AbstractContextManager[None]:
    """Keep stock readers from seeing some of the new shapes of a commit without the others."""
    if is_remote(archive.location):
        return cast("ZarrArchive", archive).consolidated()
    return nullcontext()
