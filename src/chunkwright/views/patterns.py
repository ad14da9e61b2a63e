"""The files and stores that a pattern on this machine, or any folder, stands for."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache

from chunkwright.commit.sidecars import journal_owner
from chunkwright.errors import PermissionDeniedError
from chunkwright.formats.suffixes import has_known_suffix
from chunkwright.formats.writers import is_zarr_store, marks_zarr_store
from chunkwright.model.messages import file_error
from chunkwright.storage.locations import Url


def matches(pattern: str) -> list[str]:
    """Expand a pattern. Below "**", a file counts once, though links to folders lead to it too."""
    pattern = re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", pattern)  # glob takes **.nc for *.nc.
    found = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:
        found = [match for match in _without_aliases(found) if not is_plain_folder(match)]
    return list(_whole(found))


def is_plain_folder(location: str) -> bool:
    """Whether it is a folder and no store. One named as a store is one, however damaged."""
    if is_named_as_store(location):
        return False
    if not isinstance(location, Url):
        return os.path.isdir(location) and not is_zarr_store(location)
    is_named = has_known_suffix(location) or location.casefold().endswith(".zip")
    if location.is_web or is_named or glob.has_magic(location):
        return False
    from chunkwright.storage.remote.patterns import is_folder

    with suppress(PermissionDeniedError):  # Keys that may not list can still open what is named.
        return not is_zarr_store(location) and is_folder(location)
    return False


def is_named_as_store(location: str) -> bool:
    return location.rstrip("/").casefold().endswith(".zarr")


def _is_store(name: str, files: Collection[str]) -> bool:
    return is_named_as_store(name) or marks_zarr_store(files)


def files_below(folder: str) -> Iterator[str]:
    """The stores, and the files with a suffix of ours, at any depth. None is hidden."""
    if isinstance(folder, Url):
        from chunkwright.storage.remote.patterns import objects_below

        found = objects_below(folder, _is_store)
        yield from (url for url, is_store in found.items() if is_store or has_known_suffix(url))
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise file_error(error, f"list {folder!r}") from None
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not is_plain_folder(entry.path):
            if entry.is_dir() or has_known_suffix(entry.name):
                yield entry.path
        elif not entry.is_symlink():
            yield from files_below(entry.path)


def _without_aliases(found: list[str]) -> list[str]:
    folder = cache(os.path.realpath)
    first: dict[tuple[str, str], str] = {}
    for match in found:
        head, name = os.path.split(match)
        # The name without links is preferred, as it is the one that lasts.
        if (key := (folder(head), name)) not in first or folder(head) == os.path.abspath(head):
            first[key] = match
    return sorted(first.values())


def _whole(found: Iterable[str]) -> Iterator[str]:
    """Leave out what a wide pattern also finds: journals and the insides of stores."""
    from pathlib import PurePath

    folders = set[PurePath]()
    for match in found:
        inside = folders and not folders.isdisjoint(PurePath(match).parents)
        if journal_owner(match) == match and not inside:
            if os.path.isdir(match):
                folders.add(PurePath(match))
            yield match
