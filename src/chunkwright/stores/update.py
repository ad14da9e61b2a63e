"""The right to change one file in place: its descriptor, its locks and its journal."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from chunkwright.stores import locks
from chunkwright.stores.journal import Journal
from chunkwright.stores.locks import Lock, Mark


class Update(NamedTuple):
    data: int
    marks: Lock
    journal: Journal


def claim_file(
    path: str, location: str, cleanup: ExitStack, *, durable: bool = True, briefly: bool = False
) -> Update:
    """Become the writer of the file at `path` until `cleanup` closes. Recover it next."""
    os.close(os.open(path, os.O_RDWR))  # Leave no journal beside what cannot be written.
    journal = Journal(path, location, durable=durable, briefly=briefly)
    cleanup.callback(journal.close)
    # Only now is the name ours, and safe from being given to a new file.
    data = os.open(path, os.O_RDWR)
    cleanup.callback(os.close, data)
    return Update(data, mark_as_ours(path, location, cleanup), journal)


def mark_as_ours(path: str, location: str, cleanup: ExitStack) -> Lock:
    """Keep out HDF5's own writers, and ours that know the file by another name."""
    marks = Lock(path)
    cleanup.callback(marks.release)
    locks.share(marks.descriptor, location)
    marks.put(Mark.WRITER)
    if marks.sees(Mark.WRITER):
        raise locks.busy(location)
    return marks
