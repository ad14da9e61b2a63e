"""How much of this machine the process may use: cores and memory, within its control groups."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from functools import cache

_MOST_DEFAULT_THREADS = 16
"""Python's share of the work per chunk leaves nothing to gain from more."""


def usable_cores() -> int:
    """The default number of threads: the cores that affinity and quotas allow, up to 16."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, _quota_cores(), _MOST_DEFAULT_THREADS)


def default_budget(root: str = "/") -> int:
    """Half of the memory that is free for this process to take."""
    rooms = [_machine_room(root)]
    for group in _control_groups(root, "memory"):
        limit = _number(f"{group}/memory.max") or _number(f"{group}/memory.limit_in_bytes")
        if limit:
            # The rest of a group's usage is page cache, which gives way.
            stat = _table(f"{group}/memory.stat")
            rooms.append(limit - stat.get("anon", stat.get("total_rss", 0)))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        rooms.append(address_space - _table(f"{root}/proc/self/status").get("VmSize:", 0) * 1024)
    return max(min(rooms), 0) // 2


def descriptor_limit() -> int:
    """How many files the process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def resident_nbytes() -> int:
    """The resident size of this process; where the system keeps only its peak, that."""
    if kibibytes := _table("/proc/self/status").get("VmRSS:"):
        return kibibytes * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _machine_room(root: str) -> int:
    if kibibytes := _table(f"{root}/proc/meminfo").get("MemAvailable:"):
        return kibibytes * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


@cache
def _quota_cores(root: str = "/") -> int:
    cores = sys.maxsize
    for group in _control_groups(root, "cpu"):
        words = _text(f"{group}/cpu.max").split() or [
            _text(f"{group}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _control_groups(root: str, controller: str) -> Iterator[str]:
    """The folders of this process's groups and of their ancestors, whose limits hold too."""
    for line in _text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            steps = [step for step in path.split("/") if step]
            mount = os.path.join(root, "sys/fs/cgroup", controller if controllers else "")
            yield from (os.path.join(mount, *steps[:depth]) for depth in range(len(steps) + 1))


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _number(path: str) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _table(path: str) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
