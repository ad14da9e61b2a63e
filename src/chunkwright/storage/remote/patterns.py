"""Folders and patterns in the URLs of a store that can list, with their meaning on a disk."""

import fnmatch
import glob
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from chunkwright.storage.keys import WORK, ancestors, under
from chunkwright.storage.locations import Url, child
from chunkwright.storage.ranges import REQUESTS_IN_FLIGHT
from chunkwright.storage.remote.bucket import Bucket

_Listing: TypeAlias = Callable[[str], tuple[Iterable[str], Iterable[str]]]
"""The names of the folders, and of the objects, that are directly in a folder."""
_Map: TypeAlias = Callable[..., Iterator[Any]]


def matches(pattern: Url) -> list[str]:
    """The objects and folders that a pattern means. A name that exists is never a pattern."""
    steps = pattern.path.split("/")
    first = next(place for place, step in enumerate(steps) if glob.has_magic(step))
    top, steps = pattern.at("/".join(steps[:first])), steps[first:]
    bucket = Bucket(top)
    if "**" in steps:
        keys = _expand(steps, _listed_at_once(bucket), map)
    else:
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            keys = _expand(steps, bucket.entries, pool.map)
    literal = "/".join(steps).rstrip("/")
    return [child(top, key) for key in ([literal] if literal in keys else sorted(keys - {""}))]


def is_folder(url: Url) -> bool:
    """Whether objects lie under a URL, and none at it. An unfinished store is no folder."""
    bucket = Bucket(url)
    if bucket.is_object():
        return False
    folders, objects = bucket.entries("")
    return bool(folders or objects) and WORK not in folders


def objects_below(top: Url, is_whole: Callable[[str, Collection[str]], bool]) -> dict[str, bool]:
    """The objects at any depth that are not hidden, listing all the folders of one depth at once.

    A folder for whose name and objects `is_whole` holds is not entered. Only it is given as true.
    """
    bucket, found, level = Bucket(top), {}, [""]
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        while level:
            listings, level = zip(level, pool.map(bucket.entries, level), strict=True), []
            for folder, (inner, objects) in listings:
                if folder and is_whole(folder, objects):
                    found[folder] = True
                    continue
                found |= {under(folder, name): False for name in objects if name[0] != "."}
                for key in (under(folder, name) for name in inner if name[0] != "."):
                    if is_whole(key, ()):
                        found[key] = True
                    else:
                        level.append(key)
    return {child(top, key): found[key] for key in sorted(found, key=lambda key: key.split("/"))}


def _expand(steps: Sequence[str], listing: _Listing, each: _Map) -> set[str]:
    """Follow the steps, listing all the folders of one depth by `each`."""
    found = {""}
    for place, step in enumerate(steps, 1):
        is_last = place == len(steps)
        if step == "**":
            deeper = found
            while deeper := _step(deeper, "*", listing, each, is_last):
                found |= deeper
        elif step:
            found = _step(found, step, listing, each, is_last)
    return found


def _step(
    folders: set[str], step: str, listing: _Listing, each: _Map, with_objects: bool
) -> set[str]:
    return {
        under(folder, name)
        for folder, (inner, objects) in zip(folders, each(listing, folders), strict=True)
        for name in (*inner, *(objects if with_objects else ()))
        if name == step or (fnmatch.fnmatchcase(name, step) and (step[0] == "." or name[0] != "."))
    }


def _listed_at_once(bucket: Bucket) -> _Listing:
    """One listing of every key takes far fewer requests than one of each folder."""
    folders, objects = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for key, _nbytes in bucket.sizes(""):
        for names, path in (objects, key), *((folders, each) for each in ancestors(key) if each):
            parent, _, name = path.rpartition("/")
            names[parent].add(name)
    return lambda folder: (folders[folder], objects[folder])
