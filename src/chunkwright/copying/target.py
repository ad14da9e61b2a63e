"""Whether a rechunk may write its target without harm to what it reads, or to others' work."""

import os
from collections.abc import Iterator

from chunkwright.commit.publish import changed_meanwhile
from chunkwright.errors import OptionError
from chunkwright.storage.locations import is_remote
from chunkwright.storage.stamps import Stamps


def place(location: str) -> str:
    """One spelling for all the names of a place."""
    return location.rstrip("/") if is_remote(location) else os.path.realpath(location)


def nested(first: str, second: str) -> bool:
    """Whether two places are the same, or one lies within the other."""
    return within(first, second) or within(second, first)


def require_unread(target: str, inputs: Stamps, *, in_place: bool) -> None:
    """Refuse a target that is, holds or lies within an input, unless that is the source itself."""
    written = place(target)
    for location, stamp in inputs.items():
        if stamp is None or (in_place and place(location) == written):
            continue
        for name in (location, *stamp.links):
            if (
                nested(place(name), written)
                or (not in_place and _same_file(name, written))
                or any(within(link, written) for link in _links_passed(name, set()))
            ):
                raise OptionError(
                    f"cannot write {target!r}: the source keeps data in that file or folder, which "
                    f"it reads as {name!r}, and would lose it. Choose another name for the copy."
                )


def require_as_found(target: Stamps) -> None:
    """Refuse a target that another program has made or changed since it was stamped."""
    if location := target.changed():
        raise changed_meanwhile(location, created=target[location] is None)


def within(inner: str, outer: str) -> bool:
    """Whether a place is another, or lies in it."""
    return os.path.join(inner, "").startswith(os.path.join(outer, ""))


def _same_file(first: str, second: str) -> bool:
    """Whether two names are one file, as by a hard link, a second mount or another case."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def _links_passed(path: str, seen: set[str]) -> Iterator[str]:
    """Where each symbolic link on the way to `path` lies."""
    while (parent := os.path.dirname(path)) != path:
        if os.path.islink(path):
            folder = os.path.realpath(parent)
            if (link := os.path.join(folder, os.path.basename(path))) not in seen:
                seen.add(link)
                yield link
                yield from _links_passed(os.path.join(folder, os.readlink(link)), seen)
        path = parent
