"""The names of what we keep beside a file while it is being written."""

import os
import zlib

_NAME_NBYTES = 255
_JOURNAL = ".cw-journal"


def journal_path(path: str) -> str:
    return _beside(path, "", _JOURNAL)


def journal_owner(path: str) -> str:
    """The file that a journal belongs to. Any other path is returned as it is."""
    return path.removesuffix(_JOURNAL)


def staging_path(path: str) -> str:
    """Where a new output grows. The name is fixed, so each run clears what a killed one left."""
    return _beside(path, ".", ".cw-new")


def retired_path(path: str) -> str:
    """Where a file or folder waits while another takes its name."""
    return _beside(path, ".", ".cw-old")


def _beside(path: str, prefix: str, suffix: str) -> str:
    folder, slash, name = path.rpartition("/")
    encoded = os.fsencode(name)
    if len(encoded) + len(prefix + suffix) > _NAME_NBYTES:
        name = f"{encoded[:200].decode(errors='ignore')}~{zlib.crc32(encoded):08x}"
    return f"{folder}{slash}{prefix}{name}{suffix}"
