import contextlib
import io
import os
import resource
import signal
import traceback
import warnings
from importlib import import_module

import pytest

from chunkwright.cli.main import main

_ROOM_NBYTES = 2**30
_CPU_SECONDS = 20
_JOBS = (
    *("advice.inspection", "advice.plan", "cli.demonstration", "comparing.verify"),
    *("formats.hdf5.clone", "formats.comparison.hdf5.rules"),
    *("formats.convert", "formats.netcdf.tree"),
)


@pytest.fixture
def capped(tmp_path):
    """Run a command in a fork with little memory and time. Gives its status and all it printed."""
    for name in _JOBS:
        import_module(f"chunkwright.{name}")
    printed = tmp_path / "printed.txt"

    def run(*words):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            status = 70
            try:
                status, text = _run_capped([*map(str, words)])
                printed.write_text(text)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status >= 0, f"{words} ended with {signal.Signals(-status).name}"
        text = printed.read_text()
        assert "Traceback" not in text and "out of memory" not in text, text
        return status, text

    return run


def _run_capped(words):
    with open("/proc/self/statm") as sizes:
        held_nbytes = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held_nbytes + _ROOM_NBYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS,) * 2)
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            return main(words), text.getvalue()
        except Exception:
            return 70, traceback.format_exc()
