"""Every error derives from `Error` and from the built-in that a Python user would catch.

Messages are for people. What code needs is a field, given by keyword so that pickling keeps it.
"""

import io

__all__ = [
    "BudgetError",
    "BusyError",
    "ChunkwrightWarning",
    "ClosedError",
    "CorruptError",
    "DataError",
    "Error",
    "ExistsError",
    "FileError",
    "FormatError",
    "MissingDependencyError",
    "MissingFileError",
    "MissingObjectError",
    "NoMatchingChunks",
    "OptionError",
    "PermissionDeniedError",
    "ReadOnlyError",
    "SelectionError",
    "UnsupportedError",
    "WrongTypeError",
]


class Error(Exception):
    """The base of all our errors."""


class OptionError(Error, ValueError):
    """An argument that makes no sense, or does not fit the file. The command exits with 2."""


class WrongTypeError(Error, TypeError):
    """An argument or a value of the wrong kind."""


class DataError(Error, ValueError):
    """Values that do not fit where they are to go: a wrong shape, a lossy cast, a short stream."""


class BudgetError(Error, ValueError):
    """The work cannot be done within the memory allowed."""


class NoMatchingChunks(Error, ValueError):
    """No chunk shape has the size asked for."""


class SelectionError(Error, IndexError):
    """An index that NumPy would refuse too."""


class MissingObjectError(Error, KeyError):
    """No group, array, attribute or column has that name."""

    # KeyError would print the message in quotes, with its own quotes escaped.
    __str__ = Exception.__str__


class ClosedError(Error, ValueError):
    """The handle was closed, or belongs to another process."""


class UnsupportedError(Error, ValueError):
    """A request that the format or the storage cannot meet."""


class MissingDependencyError(Error, ImportError):
    """The job needs an optional package."""


class FileError(Error, OSError):
    """The file system or the object store refused."""

    def __str__(self) -> str:
        return str(self.args[-1]) if self.args else ""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file."""


class ExistsError(FileError, FileExistsError, ValueError):
    """The file or object is there already."""


class PermissionDeniedError(FileError, PermissionError):
    """The file or its folder may not be read, or may not be written."""

    def __init__(self, *args: object, permission: str | None = None) -> None:
        super().__init__(*args)
        self.permission = permission
        """The right that an object store's keys lack, such as "s3:PutObject", if it is known."""


class BusyError(FileError, BlockingIOError):
    """Another writer has the file."""


class ReadOnlyError(FileError, io.UnsupportedOperation):
    """A write through a handle that was opened for reading."""


class FormatError(FileError, ValueError):
    """The file is not in a format that we read, or is past one of our limits."""


class CorruptError(FormatError):
    """The file is truncated or damaged."""

    def __init__(self, *args: object, cause: str = "", remedy: str = "") -> None:
        self.problem = str(args[-1]) if args else ""
        """The message without `remedy`, for a report that gives its own advice."""
        self.cause = cause or self.problem
        """What is wrong, if possible without the name of the object or chunk."""
        super().__init__(*((f"{self.problem}. {remedy}",) if remedy else args))


class ChunkwrightWarning(UserWarning):
    """Something was carried over, left out or assumed, and the caller should know."""
