"""Open or start a log for writing, and spare whatever else its file holds."""

import os
from collections.abc import Collection, Iterable
from contextlib import closing, suppress

from chunkwright.errors import ExistsError, UnsupportedError
from chunkwright.formats import log_layout
from chunkwright.formats.log_layout import (
    FRAME_NUMBERS,
    FRAMES_KEY,
    GROUP_KEYS,
    HOOMD_KEY,
    MASKS,
    OFFSETS,
    VERSION,
    VERSION_KEY,
    ColumnLayout,
    is_log,
    own_columns,
)
from chunkwright.formats.opening import open_tree
from chunkwright.logs.settings import LogSettings
from chunkwright.model.appending import AppendOperations
from chunkwright.model.tree import Mode, Tree, join, split
from chunkwright.storage.locations import is_remote


def prepare_group(appends: AppendOperations, settings: LogSettings) -> None:
    """Start the log in its file if need be. Nothing is committed yet."""
    tree = appends.tree
    if tree.format.startswith("netcdf"):
        raise UnsupportedError(
            f"cannot log to {settings.location!r}: a log is HDF5 or Zarr, not netCDF. Name a "
            ".h5 or .zarr file."
        )
    if settings.mode == "w" or not is_log(tree, settings.group):
        appends.mark_non_append()
        _start(tree, settings)


def make_groups(tree: Tree, path: str) -> None:
    """Create a group and those above it, where they are absent."""
    kind = tree.kind(path)
    if kind is None and not tree.is_link(path):
        make_groups(tree, split(path)[0])
        tree.create_group(path)
    elif kind != "group":
        raise ExistsError(f"{path!r} in {tree.location!r} is not a group. Choose another name.")


def delete_columns(tree: Tree, group: str, names: Collection[str]) -> None:
    """Delete columns, their masks and indexes, and the groups that held nothing else."""
    check_replaceable(tree, group, names)
    for path in _arrays_of(tree, group, names):
        tree.delete(path)
        while (path := split(path)[0]) != group and not tree.children(path):
            if _holds_extras(tree, group, path):
                break
            tree.delete(path)


def check_replaceable(tree: Tree, group: str, names: Collection[str]) -> None:
    """Refuse if a column's folder holds someone's file, which would go with it."""
    for path in _arrays_of(tree, group, names):
        if other := log_layout.other_file(tree, path):
            raise ExistsError(
                f"cannot replace {path!r} in {tree.location!r}: {other!r} is no part of it, and "
                "would be lost. Move that file out."
            )


def _arrays_of(tree: Tree, group: str, names: Iterable[str]) -> list[str]:
    """The paths of these columns and of their masks and indexes, where they exist."""
    indexed = is_log(tree, group) and log_layout.version_of(tree, group) > VERSION
    layouts = (ColumnLayout.of(group, name, optional=indexed, ragged=indexed) for name in names)
    paths = (path for each in layouts for path in (each.path, each.mask, *each.indexes))
    return [path for path in paths if tree.kind(path) == "array"]


def _holds_extras(tree: Tree, group: str, path: str) -> bool:
    """Whether the group at `path` has attributes or files that the log did not put there."""
    own = GROUP_KEYS if path in (group, join(group, MASKS)) else frozenset()
    return bool(tree.attrs(path).keys() - own or log_layout.other_file(tree, path))


def file_mode(settings: LogSettings) -> Mode:
    """The mode in which to open the file, for the mode of the log."""
    location = settings.location
    if is_remote(location):
        raise UnsupportedError(
            f"cannot log to {location!r}: object storage takes no appends. Log to a local file, "
            "and copy it with `chunkwright rechunk`."
        )
    if settings.mode == "x":
        return "x"
    # An empty file, such as tempfile makes, is not yet HDF5.
    if os.path.isfile(location) and not os.path.getsize(location):
        return "w"
    if settings.mode == "a":
        return "a"
    vacant = not os.path.exists(location) or (os.path.isdir(location) and not os.listdir(location))
    return "w" if settings.hoomd or vacant or _holds_only_the_log(settings) else "r+"


def replaced_serial(settings: LogSettings) -> int | None:
    """The number of the last truncation of a Zarr log that is about to be replaced whole.

    Its followers read the new store under the same names, so they must find a later truncation.
    """
    if settings.hoomd or not (os.path.isdir(settings.location) and os.listdir(settings.location)):
        return None
    with closing(open_tree(settings.location)) as tree:
        group = settings.group
        return log_layout.last_truncation(tree, group) if is_log(tree, group) else None


def _holds_only_the_log(settings: LogSettings) -> bool:
    """Whether the file can be replaced whole, which gives its space back.

    It raises for a file that cannot be read.
    """
    if os.path.isfile(settings.location):
        with suppress(OSError), open(settings.location, "rb") as file:
            if file.read(4) != b"\x89HDF":  # It has a user block, if it is HDF5 at all.
                return False
    with closing(open_tree(settings.location)) as tree:
        group = settings.group
        names = own_columns(tree, group) if is_log(tree, group) else []
        arrays = set(_arrays_of(tree, group, names))
        groups = {"/"}
        for path in (join(group, MASKS), *arrays):
            while (path := split(path)[0]) not in groups:
                groups.add(path)
        return all(
            entry.path in groups and not _holds_extras(tree, group, entry.path)
            if entry.kind == "group"
            else entry.path in arrays
            for entry in tree.walk()
        )


def _start(tree: Tree, settings: LogSettings) -> None:
    """Make the group an empty log, deleting the columns of one that is there."""
    group = above = settings.group
    while above != "/":
        if is_log(tree, above := split(above)[0]):
            raise ExistsError(
                f"{settings.label} would lie inside the log {above!r}. Choose another group."
            )
    if is_log(tree, group):
        delete_columns(tree, group, own_columns(tree, group))
        if not settings.hoomd:
            log_layout.record_truncation(tree, group, 0)
        if HOOMD_KEY in tree.attrs(group):
            tree.delete_attr(group, HOOMD_KEY)
    else:
        make_groups(tree, group)
        _check_vacant(tree, settings)
    if settings.hoomd:
        tree.set_attr(group, HOOMD_KEY, [0, 1])
    else:
        tree.set_attr(group, VERSION_KEY, VERSION)
    tree.set_attr(group, FRAMES_KEY, 0)


def _check_vacant(tree: Tree, settings: LogSettings) -> None:
    """Refuse a group that holds something which a log there would overwrite or misread."""
    group = settings.group
    attrs, children = tree.attrs(group).keys(), set(tree.children(group))
    taken = (attrs & GROUP_KEYS) | (children & {MASKS, FRAME_NUMBERS, OFFSETS})
    if settings.hoomd:  # Its columns have no marks.
        taken |= children
    for path, kind, _ in tree.walk(group):
        marked = kind == "array" and log_layout.COLUMN_KEY in tree.attrs(path)
        if is_log(tree, path) or (marked and not log_layout.is_borrowed(tree, group, path)):
            taken.add(path)
    if taken:
        raise ExistsError(
            f"{group!r} in {tree.location!r} is not a log, and a log there would clash with "
            f"{min(taken)!r}. Choose another group."
        )
