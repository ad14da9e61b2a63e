"""The command line, run as a user runs it."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "chunkwright"]


def run(*arguments, expect=0, **options):
    """Run in a new process, and check the exit status and that no traceback shows."""
    if "preexec_fn" in options:  # Under a limit on file sizes, Python would cache cut bytecode.
        options["env"] = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == expect, result.stdout + result.stderr
    return result
