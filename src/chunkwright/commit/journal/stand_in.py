"""A copy that bears a file's name while a commit is applied, so that stock readers find it whole.

The copy is taken once the commit is sealed, so the journal fits it too: after a kill it stays, and
recovery applies the commit to it. Otherwise the file gets its name back, with its open readers.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from chunkwright.commit.sidecars import retired_path
from chunkwright.system import disk, locks
from chunkwright.system.locks import Lock, Notice
from chunkwright.system.permissions import copy_access

COPIED_NBYTES = 16 << 20
"""A larger file is copied only by a reflink."""
_PIECE_NBYTES = 1 << 20


@contextmanager
def standing_in(path: str, data: int) -> Iterator[None]:
    """Hide the file `data` behind a copy for the block, if a copy is cheap and can be made."""
    aside = retired_path(path)
    with ExitStack() as held:
        copy = None
        with suppress(OSError):
            copy = _take_the_name(path, aside, data, held)
        if copy is None:
            yield
            return
        disk.sync_folder(os.path.dirname(path))
        yield  # If this fails, the copy keeps the name, as it does after a kill.
        if copy.names(path):
            disk.exchange(aside, path)
            disk.sync_folder(os.path.dirname(path))
        disk.remove(aside)


def drop_leftover(path: str) -> bool:
    """Remove what a kill left beside the file: an unused copy, or the half-written original."""
    if found := os.path.isfile(aside := retired_path(path)):
        disk.remove(aside)
    return found


def _take_the_name(path: str, aside: str, data: int, held: ExitStack) -> Lock | None:
    status = os.fstat(data)
    if status.st_nlink > 1:
        return None  # After a kill, the other names would keep the half-written file for good.
    descriptor = disk.create(aside, mode=0o600)
    held.callback(os.close, descriptor)
    with ExitStack() as undo:
        undo.callback(disk.remove, aside)
        if not disk.reflink(data, descriptor):
            if status.st_size > COPIED_NBYTES:
                return None
            for offset in range(0, status.st_size, _PIECE_NBYTES):
                disk.write(descriptor, offset, disk.pread(data, _PIECE_NBYTES, offset))
        copy_access(path, descriptor)
        disk.sync(descriptor)
        copy = held.enter_context(Lock(aside))
        locks.share(copy.descriptor, path)
        copy.put(Notice.APPLYING)
        if not (locks.names(path, data) and disk.exchange(aside, path)):
            return None
        undo.pop_all()
        return copy
