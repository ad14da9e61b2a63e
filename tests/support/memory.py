"""The peak resident size of a process."""

import subprocess
import sys

# A child's peak counts the parent that it was forked from, so a small process starts it.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def peak_nbytes(*command, status=0, saying=""):
    words = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert result.returncode == status and saying in result.stderr, result.stderr
    return int(result.stdout)
