"""Every call that depends on the operating system, or touches the whole process.

POSIX is needed. What only Linux offers has a fallback, which is named where it is used.
"""

import os

from chunkwright.errors import MissingDependencyError

if os.name != "posix":
    raise MissingDependencyError(
        "Chunkwright needs the file locks of Linux or macOS. On Windows, run it under WSL."
    )
