"""From a path and a mode to a writable tree that holds the log."""

import os

from chunkwright.errors import ExistsError, FormatError, UnsupportedError
from chunkwright.formats.detect import is_remote, open_tree
from chunkwright.formats.growth import Growth, growth_of
from chunkwright.formats.tree import Mode, Tree, split
from chunkwright.logs.layout import FRAMES_KEY, HOOMD_KEY, VERSION, VERSION_KEY, is_log
from chunkwright.logs.settings import Settings


def open_log(settings: Settings) -> Growth:
    """A new log is not committed yet."""
    if is_remote(settings.location):
        raise UnsupportedError(
            f"cannot log to {settings.location!r}: object storage takes no appends. Log to a "
            "local file, and copy it with `chunkwright rechunk`."
        )
    tree = open_tree(
        settings.location,
        _file_mode(settings),
        zarr_format=settings.zarr_format,
        durable=settings.durable,
        appending=True,
    )
    try:
        if tree.format.startswith("netcdf"):
            raise UnsupportedError(
                f"cannot log to {settings.location!r}: a log is HDF5 or Zarr, not netCDF. Name a "
                ".h5 or .zarr file."
            )
        growth = growth_of(tree)
        if settings.mode == "w" or not is_log(tree, settings.group):
            growth.disturb()
            _start(tree, settings)
    except BaseException:
        tree.close()
        raise
    return growth


def make_groups(tree: Tree, path: str) -> None:
    kind = tree.kind(path)
    if kind is None and not tree.is_link(path):
        make_groups(tree, split(path)[0])
        tree.create_group(path)
    elif kind != "group":
        raise ExistsError(f"{path!r} in {tree.location!r} is not a group. Choose another name.")


def _file_mode(settings: Settings) -> Mode:
    if settings.mode == "x":
        return "x"
    if settings.mode == "a":  # An empty file, such as tempfile makes, is not yet HDF5.
        empty = os.path.isfile(settings.location) and not os.path.getsize(settings.location)
        return "w" if empty else "a"
    return "r+" if not settings.hoomd and _holds_more(settings) else "w"


def _holds_more(settings: Settings) -> bool:
    """Whether replacing the file would lose more than the log."""
    if not os.path.exists(settings.location):
        return False
    try:
        tree = open_tree(settings.location)
    except FormatError:
        return False
    try:
        path = settings.group
        if not is_log(tree, path):
            return tree.kind("/") != "group" or not _is_bare(tree, "/")
        while path != "/":
            path, name = split(path)
            if tree.children(path) != [name] or tree.attrs(path):
                return True
        return False
    finally:
        tree.close()


def _start(tree: Tree, settings: Settings) -> None:
    group = above = settings.group
    while above != "/":
        if is_log(tree, above := split(above)[0]):
            raise ExistsError(
                f"{settings.label} would lie inside the log {above!r}. Choose another group."
            )
    if is_log(tree, group):
        tree.delete(group)
    make_groups(tree, group)
    if not _is_bare(tree, group):
        raise ExistsError(
            f"{group!r} in {tree.location!r} is not a log, and not empty. Choose another group."
        )
    if settings.hoomd:
        tree.set_attr(group, HOOMD_KEY, [0, 1])
    else:
        tree.set_attr(group, VERSION_KEY, VERSION)
    tree.set_attr(group, FRAMES_KEY, 0)


def _is_bare(tree: Tree, group: str) -> bool:
    return not tree.children(group) and not tree.attrs(group)
