"""Paths and URLs, as users give them."""

import os

from chunkwright.errors import OptionError, WrongTypeError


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
