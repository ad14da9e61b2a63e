"""Pieces of error messages and warnings that every layer words alike."""

import contextlib
import errno
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from chunkwright.errors import (
    ChunkwrightWarning,
    ExistsError,
    FileError,
    MissingFileError,
    PermissionDeniedError,
)

_warned: ContextVar[set[str] | None] = ContextVar("warned", default=None)


def file_error(error: OSError, action: str) -> FileError:
    """Our error for one of the system's. `action` completes "cannot ...": "read 'a.h5'"."""
    if isinstance(error, FileError):
        return error
    kind, remedy = {
        errno.ENOENT: (MissingFileError, "Check the path."),
        errno.ENOTDIR: (MissingFileError, "Check the path."),
        errno.EEXIST: (ExistsError, "Choose another name."),
        errno.EISDIR: (FileError, "Name a file, not a folder."),
        errno.EACCES: (PermissionDeniedError, "Check the permissions, or choose another place."),
        errno.EPERM: (PermissionDeniedError, "Check the permissions, or choose another place."),
        errno.EROFS: (PermissionDeniedError, "Choose a place that can be written."),
        errno.ENOSPC: (FileError, "Free some space, or choose another disk."),
        errno.EDQUOT: (FileError, "Free some of your quota, or choose another disk."),
        errno.EFBIG: (FileError, "Raise the file size limit, or choose another disk."),
    }.get(error.errno or 0, (FileError, ""))
    return kind(error.errno, f"cannot {action}: {error.strerror or error}. {remedy}".rstrip())


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Raise a block's OSError as `file_error` words it."""
    try:
        yield
    except OSError as error:
        raise file_error(error, action) from None


def suggestion(name: object, known: Iterable[object], noun: str = "names") -> str:
    """A sentence that offers the nearest of the `known` names, or lists the first few."""
    from difflib import get_close_matches

    names = [str(each) for each in known]
    folded = {each.casefold(): each for each in names}
    if near := get_close_matches(str(name).casefold(), folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    if not names:
        return f"There are no {noun}."
    return f"The {noun} are {listing(map(repr, names), 8)}."


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: object) -> str:
    """Text from a file, with what a terminal would act on or hide spelled out as escapes."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in shown
    )


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Within it, `warn` repeats no message. It is for work that is rehearsed before it is done."""
    token = _warned.set(set())
    try:
        yield
    finally:
        _warned.reset(token)


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    if (warned := _warned.get()) is not None:
        if message in warned:
            return
        warned.add(message)
    # Between our own frames may lie those that enter our context managers.
    ours = os.path.dirname(os.path.dirname(__file__)), contextlib.__file__
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ChunkwrightWarning, stacklevel=level)


class Losses:
    """Collects the objects that a copy changed or left out, and warns once for each cause."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, path: str, attribute: str | None = None) -> None:
        """Note a loss. `cause` says what happened and why, and the names follow it."""
        self._names[cause].append(repr(path if attribute is None else f"{path}@{attribute}"))

    def report(self) -> None:
        for cause, names in self._names.items():
            warn(f"{cause}: {', '.join(names)}")
