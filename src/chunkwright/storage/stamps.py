"""Files and stores by identity: marks that differ once their bytes may.

A file is known by its inode, its size and both its times. The time of its last change of status
counts because no program can set that back. Devices do not, as a restart may number them anew.
"""

import os
import stat
from _blake2 import blake2b  # It is hashlib's, without the loading of OpenSSL.
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple, TypeVar

from chunkwright.errors import PermissionDeniedError
from chunkwright.storage.keys import WORK
from chunkwright.storage.locations import OpenFile, StoreObject, is_remote

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AT_ONCE = 32


class Stamp(NamedTuple):
    digest: int
    """Over the states of all its files or objects."""
    links: tuple[str, ...] = ()
    """The symbolic links within a folder."""


class _ObjectStamp(Stamp):
    """That of one remote object, as against all that lie under a URL."""


class Stamps(dict[str, Stamp | None]):
    """Places as they were when first seen. None stands where there was nothing."""

    def add(self, locations: Iterable[str]) -> None:
        new = [each for each in dict.fromkeys(locations) if each not in self]
        stamps = ask_each(stamp, new, remote=any(map(is_remote, new)))
        self.update(zip(new, stamps, strict=True))

    def changed(self) -> str | None:
        """A place that is no longer as it was."""
        differing = ask_each(self._differs, list(self), remote=any(map(is_remote, self)))
        return next(compress(self, differing), None)

    def _differs(self, location: str) -> bool:
        # Where there was an object or a listing, a refusal means that a login has expired.
        was = self[location]
        if isinstance(was, _ObjectStamp):
            return was != _object_stamp(location)
        listed = was is not None and was.digest and is_remote(location)
        return was != (_listing_stamp if listed else stamp)(location)


def ask_each(
    call: Callable[[_Item], _Result], items: Sequence[_Item], *, remote: bool
) -> Iterable[_Result]:
    """Map a question over places: many at once if they are `remote`, and otherwise lazily."""
    if len(items) < 2 or not remote:
        return map(call, items)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(call, items))


def stamp(location: str, *, follow_links: bool = True) -> Stamp | None:
    """Stamp a file, a folder or a URL, leaving out our unfinished work in a store."""
    if is_remote(location):
        opaque = isinstance(location, OpenFile | StoreObject)
        return Stamp(0) if opaque else _url_stamp(location)
    if not os.path.exists(location):
        return None
    links: list[str] = []
    digest = _digest(_states(location, links, follow_links))
    return Stamp(digest, tuple(sorted(links)))


def _url_stamp(url: str) -> Stamp:
    """Stamp the object at a URL, or else those under it, as far as they can be seen."""
    from chunkwright.storage.remote.bucket import Bucket

    bucket = Bucket(url)
    if bucket.location.path and not bucket.location.name.casefold().endswith(".zarr"):
        # Asked for a folder, a server may refuse. If it is a file, reading it will say so.
        with suppress(PermissionDeniedError):
            if found := _object_stamp(url):
                return found
    with suppress(PermissionDeniedError):
        if bucket.can_list:
            return _listing_stamp(url)
    return Stamp(0)


def _listing_stamp(url: str) -> Stamp:
    from chunkwright.storage.remote.bucket import Bucket

    objects = Bucket(url).states("")
    return Stamp(_digest(each for each in objects if not each[0].startswith(f"{WORK}/")))


def _object_stamp(url: str) -> Stamp | None:
    from chunkwright.storage.remote.bucket import Bucket

    version = Bucket(url).version("")
    # Some tools mark a folder with an empty object.
    return _ObjectStamp(_digest([version])) if version and version[1] else None


def _states(top: str, links: list[str], follow_links: bool) -> Iterator[object]:
    """The state of each file and folder. Chunks read as fill while their folder is moved away."""
    pending, linked = [os.path.realpath(top)], set[str]()
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            yield path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stat.S_ISDIR(status.st_mode):
                pending += (f"{path}/{name}" for name in os.listdir(path) if name != WORK)
            elif stat.S_ISLNK(status.st_mode) and follow_links:
                real = os.path.realpath(path)
                # A link to a folder around it is a loop, which no reader of a store enters.
                if not path.startswith(os.path.join(real, "")):
                    links.append(path)
                    pending += {real} - linked
                    linked.add(real)
        except OSError as error:
            yield path, error.errno


def _digest(states: Iterable[object]) -> int:
    """Hash states in any order: as a sum, so that a listing of any length need not be sorted."""
    hashes = (blake2b(ascii(state).encode(), digest_size=16) for state in states)
    return sum(int.from_bytes(each.digest()) for each in hashes)
