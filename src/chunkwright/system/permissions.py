"""Give a new file or folder the owner, mode and extended attributes of the one that it replaces."""

import os
import stat
from contextlib import suppress

from chunkwright.system import disk

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")
_BOUND_TO_CONTENT = ("security.capability", "security.ima", "security.evm")


def copy_access(old: str, descriptor: int, *, also: int = 0) -> None:
    """Copy the owner, mode, ACLs and extended attributes of `old`, as far as we may."""
    try:
        status, names = os.stat(old), _attribute_names(old)
    except FileNotFoundError:
        return
    # A new file inherits its folder's default ACL, which may let in more than the old one did.
    for name in set(_ACLS).intersection(_attribute_names(descriptor)).difference(names):
        with suppress(OSError):
            os.removexattr(descriptor, name)
    # An ACL can take away our right to set the others, so it comes last.
    for name in sorted(names, key=_ACLS.__contains__):
        with suppress(OSError):
            os.setxattr(descriptor, name, os.getxattr(old, name))
    copy_permissions(status, descriptor, also=also)


def copy_access_within(old: str, new: str) -> None:
    """Copy access to all in the folder `new` that has a namesake of its kind in `old`."""
    pending = [(old, new)]
    while pending:
        old, new = pending.pop()
        for name in os.listdir(new):
            paths = f"{old}/{name}", f"{new}/{name}"
            with suppress(OSError):
                was, now = map(os.lstat, paths)
                if stat.S_IFMT(was.st_mode) != stat.S_IFMT(now.st_mode):
                    continue
                if is_folder := stat.S_ISDIR(now.st_mode):
                    pending.append(paths)
                if _rights(was) != _rights(now) or any(map(_attribute_names, paths)):
                    with disk.opened(paths[1], os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
                        copy_access(paths[0], descriptor, also=stat.S_IRWXU * is_folder)


def _rights(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_uid, status.st_gid


def _attribute_names(file: str | int) -> list[str]:
    """The extended attributes: none if the file system or Python lacks them, as on macOS."""
    with suppress(OSError, AttributeError):
        return [name for name in os.listxattr(file) if name not in _BOUND_TO_CONTENT]
    return []


def copy_permissions(status: os.stat_result, descriptor: int, *, also: int = 0) -> None:
    """Give a file of ours the owner, group and mode of another, as far as we may."""
    for owner in (status.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
            break
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) | also)
