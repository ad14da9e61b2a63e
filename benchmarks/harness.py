"""What a row is made of: contenders that are timed in turn, and the files that they use."""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The command line sets these two for the process in which a row runs.
RUNS = int(os.environ.get("BENCH_RUNS", "5"))
SHRINK = int(os.environ.get("BENCH_SHRINK", "1"))

DATA = Path(os.environ.get("BENCH_DATA", Path.home() / ".cache" / "chunkwright-bench"))
CORES = os.cpu_count()
OURS = "chunkwright"
ROWS = {}


@dataclass(frozen=True)
class Row:
    """One piece of work. The first line of the function's docstring is its title."""

    function: Callable
    variants: tuple = (None,)
    """The function is called with each. In the title, `{}` stands for it."""
    slow: bool = False
    """It runs only when it is named, or with --slow."""
    against: bool = False
    """It is among the rows that --against runs by default."""
    environment: str | None = None
    """The environment under .peers/ that has its peers, if that is not the usual one."""
    is_survey: bool = False

    @property
    def name(self):
        return self.function.__name__

    @property
    def part(self):
        return self.function.__module__.rpartition(".")[2]

    def title(self, variant):
        return self.function.__doc__.splitlines()[0].removesuffix(".").format(variant)

    def __call__(self, variant):
        return self.function() if variant is None else self.function(variant)


def row(variants=(None,), **options):
    """Register a function that returns a `Race`. The options are the fields of `Row`."""

    def register(function):
        if function.__name__ in ROWS:
            raise ValueError(f"two rows are named {function.__name__}")
        ROWS[function.__name__] = Row(function, tuple(variants), **options)
        return function

    return register


def survey(variants=(None,), **options):
    """Register a function that measures for itself, and returns the text of each column."""
    return row(variants, is_survey=True, **options)


class Timed(NamedTuple):
    """What a contender returns if it has timed itself."""

    seconds: float
    result: object = None


@dataclass
class Race:
    """Contenders for the same work, by name. Ours is named `OURS`."""

    contenders: dict[str, Callable]
    check: Callable
    """Raises unless a contender's output, or else what it returned, is right."""
    output: str | None = None
    """A file name. If there is one, each contender is called with a free path that ends in it."""
    compare_sizes: bool = True
    """Whether to set the size of our output beside that of the first peer's."""
    before: Callable | None = None
    """Called, untimed, before each run of a contender and with the same arguments."""
    limit: Callable | None = None
    """Gives the codec limit in seconds. It is called with our output, if there is one."""
    note: Callable | None = None
    """Gives a remark, from the seconds of each contender."""
    _checked: set = field(default_factory=set, init=False)

    def time(self, name):
        """Run one contender once, and return its seconds. Its first result is checked."""
        paths = self._paths(name)
        for path in paths:
            remove(path)
        if self.before:
            self.before(*paths)
        if paths:
            os.sync()  # What one contender left unwritten must not hold up the next.
        began = time.perf_counter()
        result = self.contenders[name](*paths)
        seconds = time.perf_counter() - began
        if isinstance(result, Timed):
            seconds, result = result
        if name not in self._checked:
            try:
                self.check(paths[0] if paths else result)
            except AssertionError as error:
                raise AssertionError(f"the result of {name} is wrong") from error
            self._checked.add(name)
        return seconds

    def run(self):
        """Time every contender `RUNS` times, in turn, and return all that was measured."""
        times, output_nbytes, limit = {name: [] for name in self.contenders}, {}, None
        for number in range(RUNS):
            for name in self.contenders:
                times[name].append(self.time(name))
                if self.limit and name == OURS and number == RUNS - 1:
                    limit = self.limit(*self._paths(name))
                for path in self._paths(name):
                    if self.compare_sizes:
                        output_nbytes[name] = stored_nbytes(path)
                    remove(path)  # Now, or the next contender would wait for it to be synced.
        seconds = {name: statistics.median(each) for name, each in times.items()}
        return {
            "seconds": seconds,
            "runs": times,
            "output_nbytes": output_nbytes,
            "peak_nbytes": {
                name: each.peak_nbytes
                for name, each in self.contenders.items()
                if isinstance(each, Command)
            },
            "limit_seconds": limit,
            "note": self.note and self.note(seconds),
        }

    def _paths(self, name):
        number = list(self.contenders).index(name)
        return [scratch(f"{number}-{self.output}")] if self.output else []


def equals(expected):
    """A check that a result has these values."""

    def check(values):
        assert np.array_equal(values, expected)

    return check


def mean_time(function, arguments):
    """Call a function with each argument. Return the mean time of a call, and the last result."""
    began = time.perf_counter()
    for argument in arguments:
        result = function(argument)
    return Timed((time.perf_counter() - began) / len(arguments), result)


# A child's peak counts the parent that it was forked from, so a small process starts it.
_LAUNCHER = """
import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Command:
    """A whole process as a contender, with the output's path as its last argument.

    Its result is what it printed. It notes its highest peak of resident memory.
    """

    def __init__(self, *words, **environment):
        self.words = words
        self.environment = os.environ | {name: str(each) for name, each in environment.items()}
        self.peak_nbytes = 0

    def __call__(self, *paths):
        words = [str(word) for word in (*self.words, *paths)]
        launcher = [sys.executable, "-S", "-c", _LAUNCHER]
        done = subprocess.run(
            launcher + words, env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{words} failed: {done.stderr}")
        seconds, peak = done.stdout.split()
        self.peak_nbytes = max(self.peak_nbytes, int(peak))
        return Timed(float(seconds), done.stderr)


def chunkwright(*words):
    """Our command line as a contender."""
    return Command(sys.executable, "-m", "chunkwright", *words)


def script(source, *words):
    """A Python program as a contender."""
    return Command(sys.executable, "-W", "ignore", "-c", source, *words)


def shrunk(count):
    """A count or size of input, after --shrink."""
    return max(int(count) // SHRINK, 1)


def cached(name, make):
    """The path of an input, which `make(path)` writes the first time.

    Every checkout reads the same one, so Chunkwright must have no part in making it.
    """
    path = DATA / ("inputs" if SHRINK == 1 else f"inputs-shrunk-{SHRINK}") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = scratch(f"unfinished-{name}")
        make(unfinished)
        unfinished.rename(path)
        os.sync()
    return path


def scratch(name):
    """A path in a folder that goes when this process ends."""
    return Path(_scratch_folder().name) / name


@functools.cache
def _scratch_folder():
    DATA.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=DATA)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return path


def stored_nbytes(path):
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
