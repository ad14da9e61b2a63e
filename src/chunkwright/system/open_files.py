"""Whether another program has a file open for writing, though it holds no lock on it."""

import fcntl
import os
import re
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

# On any other, the writer may be on another machine.
_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class Writers(NamedTuple):
    """Whether a file has a writer, and how we know or why we do not."""

    present: bool | None
    """None if there is no telling."""
    reason: str = ""


def find_writers(path: str) -> Writers:
    """Look for processes that write to a real path, which the caller must not be writing."""
    if sys.platform != "linux":
        return Writers(None, "this system cannot list the programs that have it open")
    pids, complete = _processes_writing(os.stat(path))
    if pids:
        return Writers(True, f"process {pids[0]} has it open for writing")
    if (kind := _file_system(path)) not in _LOCAL:
        return Writers(None, f"its file system ({kind}) may be shared with other machines")
    leased = _lease(path)
    if leased is False:
        return Writers(True, "a process has it open for writing")
    if leased or complete:
        return Writers(False)
    return Writers(None, "it belongs to another user, whose processes cannot be seen")


def is_abandoned(path: str) -> bool:
    """Whether it is certain that no process, on any machine, has `path` open for writing."""
    if sys.platform != "linux" or (leased := _lease(path)) is False or not is_local(path):
        return False
    return leased or _processes_writing(os.stat(path)) == ([], True)


def is_local(path: str) -> bool:
    """Whether only this machine can reach `path`, a real path."""
    return _file_system(path) in _LOCAL


def _lease(path: str) -> bool | None:
    """Whether the kernel grants a read lease, as it does if nobody in any container writes."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # The default signal for a broken lease would end us; this one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return True


def _processes_writing(status: os.stat_result) -> tuple[list[int], bool]:
    """The processes that have the file open to write, and whether all could be seen."""
    pids, complete = [], True
    try:
        processes = [name for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        return [], False
    for pid in processes:
        try:
            numbers = os.listdir(f"/proc/{pid}/fd")
        except OSError as error:
            complete &= not isinstance(error, PermissionError)
            continue
        for number in numbers:
            link = f"/proc/{pid}/fd/{number}"
            with suppress(OSError):
                # The link's own mode shows how the file was opened.
                if os.lstat(link).st_mode & 0o200 and os.path.samestat(os.stat(link), status):
                    pids.append(int(pid))
    return pids, complete


def _file_system(path: str) -> str:
    """The type of the file system that holds `path`, such as "ext4"."""
    longest, kind = -1, "unknown"
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            _, escaped, name, *_ = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
            point = point.rstrip(b"/") + b"/"
            if os.fsencode(path + "/").startswith(point) and len(point) >= longest:
                longest, kind = len(point), os.fsdecode(name)
    return kind
