"""Find the sources of a batch, and give each its place in the folder of copies."""

import glob
import os
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

from chunkwright.copying.target import place, within
from chunkwright.errors import MissingFileError, OptionError
from chunkwright.formats.suffixes import refuse_foreign_suffix, with_suffix
from chunkwright.model.messages import warn
from chunkwright.storage.locations import Url, absolute, child, is_remote
from chunkwright.storage.stamps import ask_each
from chunkwright.views.options import SourceOptions
from chunkwright.views.patterns import files_below, is_plain_folder
from chunkwright.views.sources import given_locations, source_locations


class Pair(NamedTuple):
    """A source and its copy."""

    source: str
    target: str
    name: str
    """The copy's path within the folder of copies."""
    in_place: bool


def mirrored(
    source: Any, into: str, suffix: str | None, options: SourceOptions, *, overwrite: bool
) -> list[Pair]:
    """Pair each source with a target that lies in `into` as the source does in the sources' root.

    The root is the deepest folder that holds every file named, every folder named, and every
    pattern up to its first wildcard.
    """
    if suffix is not None:
        refuse_foreign_suffix(with_suffix("NAME", suffix))
    found = [_found(given, options) for given in given_locations(source, options)]
    if not found:
        raise OptionError("there is no source. Name at least one file.")
    if len({is_remote(folder) for folder, _ in found}) > 1:
        raise OptionError("a batch mirrors one tree, so it cannot mix paths and URLs. Run two.")
    levels = zip(*(_steps(folder) for folder, _ in found), strict=False)
    root = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    folder, top = place(into), place("/".join(root) or "/")
    # Copies within the sources' tree are no sources, or each run would copy those of the last.
    inside = folder != top and within(folder, top)
    pairs: dict[str, Pair] = {}
    left_out: dict[str, str] = {}
    for location in (location for _, locations in found for location in locations):
        if inside and within(place(os.path.dirname(absolute(location))), folder):
            left_out[place(location)] = location
            continue
        name = _name_below(location, len(root))
        if suffix is not None:
            name = with_suffix(name, suffix)
        elif folder != top and (os.path.isdir(location) or name.casefold().endswith(".zip")):
            name = with_suffix(name, ".zarr")  # Only that makes the copy of a store a store.
        target = child(into.rstrip("/"), name) if is_remote(into) else os.path.join(into, name)
        written, read = place(target), place(location)
        # Several names of one file are one job in place, and a link's copy is a file of its own.
        first = pairs.setdefault(written, Pair(location, target, name, written == read))
        if place(first.source) != read:
            raise OptionError(
                f"{first.source!r} and {location!r} would both be copied to {target!r}. "
                "Rename one, or leave it out by a narrower pattern, such as 'folder/**/*.nc'."
            )
    if not pairs:
        raise MissingFileError(f"every source lies within {into!r}, among the copies. Name others.")
    _require_unread(pairs)
    _mind_left_out(left_out, pairs, into, overwrite=overwrite)
    return list(pairs.values())


def _found(given: str, options: SourceOptions) -> tuple[str, list[str]]:
    """The folder in which a path or pattern starts, and the files and stores that it means."""
    if is_plain_folder(given):
        folder, locations = given, list(files_below(given))
    elif (matches := source_locations(given, options)) == [given]:
        return os.path.dirname(absolute(given).rstrip("/")), matches
    else:
        fixed = takewhile(lambda step: not glob.has_magic(step), given.split("/"))
        folder = "/".join([*fixed, ""]) or os.curdir
        are_folders = ask_each(is_plain_folder, matches, remote=is_remote(given))
        locations = [match for match, skip in zip(matches, are_folders, strict=True) if not skip]
    if not locations:
        raise MissingFileError(
            f"found no HDF5, netCDF or Zarr file in {given!r}. Check the path. If the files have "
            "unusual suffixes, give a quoted pattern, such as 'folder/**/*.dat'."
        )
    return folder, locations


def _name_below(location: str, depth: int) -> str:
    """What is left of a location below so many folders, as the path of a copy."""
    name = "/".join(_steps(location)[depth:])
    if isinstance(location, Url) and location.is_web:
        name = unquote(name)
    if {"", os.pardir} & set(name.split("/")):  # The key of an object may be any text.
        raise OptionError(
            f"the copy of {location!r} would not lie in the folder of copies. Leave it out, and "
            "copy it by itself."
        )
    return name


def _steps(location: str) -> list[str]:
    return absolute(location).rstrip("/").split("/")


def _require_unread(by_target: dict[str, Pair]) -> None:
    """Refuse to write over another source of the batch, which might not have been copied yet."""
    for pair in by_target.values():
        if not pair.in_place and (other := by_target.get(place(pair.source))):
            raise OptionError(
                f"the copy of {other.source!r} would replace {pair.source!r}, which is a source "
                "too. Choose another folder for the copies."
            )


def _mind_left_out(
    left_out: dict[str, str], by_target: dict[str, Pair], into: str, *, overwrite: bool
) -> None:
    """Tell of matches in the folder of copies that are no copies: it may be a folder of sources."""
    if not (others := [name for where, name in left_out.items() if where not in by_target]):
        return
    what = f"{into!r} lies among the sources, and {others[0]!r} in it is not the copy of one"
    if overwrite and (pair := next((by_target[at] for at in left_out if at in by_target), None)):
        raise OptionError(
            f"{what}, so {pair.target!r} may be an original too. It was not replaced. Choose "
            "another folder for the copies, or move out what is no copy."
        )
    warn(f"{what}. No file in that folder is copied. To include them, choose another folder.")
