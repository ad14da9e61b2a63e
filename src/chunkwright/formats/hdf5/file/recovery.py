"""Recovery by hand. Opening a file does the part that concerns our own journal unasked."""

import errno
import os
import shlex
from contextlib import ExitStack, closing

from chunkwright.commit.journal.journal import Journal, claim_file
from chunkwright.commit.sidecars import journal_path, staging_path
from chunkwright.errors import BusyError
from chunkwright.formats.hdf5.file import superblock
from chunkwright.formats.hdf5.file.superblock import Superblock
from chunkwright.model.messages import file_errors
from chunkwright.model.units import format_size
from chunkwright.system import disk, signals
from chunkwright.system.open_files import find_writers


def recover_hdf5(location: str, *, force: bool = False) -> list[str]:
    """Mend what a dead writer left, and return a clause for each thing done.

    `force` takes the caller's word that a writer is dead, where we cannot tell.
    """
    path = os.path.realpath(location)
    with file_errors(f"recover {location!r}"), signals.deferred:
        done = _drop_unpublished(path, location)
        if done and not os.path.exists(path):
            return done
        return done + _settle_journal(path, location) + _clear_flag(path, location, force)


def _drop_unpublished(path: str, location: str) -> list[str]:
    aside = staging_path(path)
    orphan = not os.path.exists(path) and os.path.exists(journal_path(path))
    if not (orphan or os.path.isfile(aside)):
        return []
    with closing(Journal(path, location, durable=True)) as journal:
        if orphan and journal.empty and not os.path.isfile(aside):
            return ["removed an empty journal"]
        if not os.path.isfile(aside):
            return []  # Its file was moved, and may need it.
        nbytes = os.path.getsize(aside)
        disk.remove(aside)
        return [f"removed an unfinished new file of {format_size(nbytes)}"]


def _settle_journal(path: str, location: str) -> list[str]:
    if not os.path.exists(journal_path(path)):
        return []
    with ExitStack() as cleanup:
        data, marks, journal = claim_file(path, location, cleanup)
        return [journal.recover(data, marks), "removed the journal"]


def _clear_flag(path: str, location: str, force: bool) -> list[str]:
    found, nbytes = _look(path, location)
    if not found.flagged:
        return []
    if not found.intact:
        raise superblock.damaged(location, "its superblock does not match its checksum")
    _require_dead_writer(path, location, force)
    with ExitStack() as cleanup:
        data = claim_file(path, location, cleanup).data
        if _look(path, location) != (found, nbytes):
            raise _maybe_alive(location, "the file has just changed", "Wait for it to end.")
        # The end and the flag change in one write: HDF5 cuts off what lies past the end.
        if found.end > nbytes and found.swmr:
            disk.truncate(data, found.end)  # It had set space aside, and not yet written there.
            disk.sync(data)
        disk.write(data, found.offset, found.unflagged(nbytes))
        disk.sync(data)
    return _flag_report(location, found, nbytes)


def _flag_report(location: str, found: Superblock, nbytes: int) -> list[str]:
    writer = "an SWMR writer" if found.swmr else "a writer"
    done = [f"cleared the status flag that {writer} left"]
    if nbytes > found.end:
        done.append(
            f"moved the recorded end from byte {found.end:,} to {nbytes:,}, cutting nothing"
        )
    if not found.swmr:
        done.append(
            "that writer may have left damage; check with: "
            f"chunkwright verify {shlex.quote(location)}"
        )
    return done


def _look(path: str, location: str) -> tuple[Superblock, int]:
    with disk.opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        nbytes = os.fstat(descriptor).st_size
        found = superblock.read_from(descriptor, nbytes, location)
        if found.end > nbytes and not found.swmr:
            raise superblock.truncated(location, nbytes, found.end)
        return found, nbytes


def _require_dead_writer(path: str, location: str, force: bool) -> None:
    present, reason = find_writers(path)
    if present:
        raise _maybe_alive(location, reason, "Wait for it to end.")
    if present is None and not force:
        raise _maybe_alive(location, reason, "If you know that it has ended, add --force.")


def _maybe_alive(location: str, reason: str, remedy: str) -> BusyError:
    return BusyError(
        errno.EAGAIN,
        f"cannot recover {location!r}, whose writer may still be alive: {reason}. {remedy}",
    )
