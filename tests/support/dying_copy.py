"""A stand-in for the copy of one file of a batch. Workers import it by name."""

import os
import signal

from chunkwright.copying.execution import Execution
from chunkwright.copying.rechunk import copy_one


def copy_or_die(source, target, **keywords):
    """Copy a file. For one named "fatal", the process dies once the copy is under way."""
    if "fatal" in os.path.basename(source):
        Execution.done = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return copy_one(source, target, **keywords)
