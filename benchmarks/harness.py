"""Timing contenders in turn, and reporting ratios."""

import compileall
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = int(os.environ.get("BENCH_RUNS", "5"))
DATA = Path(os.environ.get("BENCH_DATA", Path(__file__).parents[1] / ".peers" / "bench-data"))
CHUNKWRIGHT = [sys.executable, "-m", "chunkwright"]

# A child's peak counts the parent that it was forked from, so a small process starts it.
_LAUNCHER = """
import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def race(contenders, *, runs=RUNS, before=None):
    """The median seconds of each contender, run in turn. `before(name)` is not timed.

    A contender that returns a `Seconds` has timed itself.
    """
    times = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            if before is not None:
                before(name)
            began = time.perf_counter()
            result = contender()
            elapsed = time.perf_counter() - began
            times[name].append(result if isinstance(result, Seconds) else elapsed)
            del result
    return {name: statistics.median(each) for name, each in times.items()}


class Seconds(float):
    pass


class Command:
    """A whole process as a contender. It notes its highest peak of resident memory."""

    def __init__(self, *words):
        self.words = [str(word) for word in words]
        self.peak_nbytes = 0

    def __call__(self):
        launcher = [sys.executable, "-S", "-c", _LAUNCHER]
        result = subprocess.run([*launcher, *self.words], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{self.words} failed: {result.stderr}")
        seconds, peak = result.stdout.split()
        self.peak_nbytes = max(self.peak_nbytes, int(peak))
        return Seconds(seconds)


def report(work, times, *, goals=None, ours="chunkwright", note=""):
    """Print how many times faster we are than each peer. `goals` maps a peer to its ratio."""
    print(f"{work}: {duration(times[ours])}{f'; {note}' if note else ''}")
    for name, seconds in times.items():
        if name != ours:
            ratio, goal = seconds / times[ours], (goals or {}).get(name)
            verdict = (
                "" if goal is None else f"  goal {goal:.3g}x {'met' if ratio >= goal else 'MISSED'}"
            )
            print(f"    {name:<28}{duration(seconds):>10}{ratio:>10.2f}x{verdict}", flush=True)


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def cached(name, make):
    """The path of an input, which `make(path)` writes the first time."""
    path = DATA / name
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        unfinished = remove(DATA / f"unfinished-{name}")
        make(unfinished)
        unfinished.rename(path)
    return path


def output(name):
    DATA.mkdir(parents=True, exist_ok=True)
    return remove(DATA / name)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return path


def main(rows):
    """Run the functions in `rows` that the command line names, or all of them."""
    by_name = {row.__name__: row for row in rows}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"there is no row {', '.join(unknown)}. The rows are {', '.join(by_name)}.")
    compileall.compile_dir(
        importlib.util.find_spec("chunkwright").submodule_search_locations[0], quiet=2
    )
    for name in sys.argv[1:] or by_name:
        by_name[name]()
