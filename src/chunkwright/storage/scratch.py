"""A file for values that rest between two passes."""

import os
import shutil
import tempfile

from chunkwright.errors import FileError
from chunkwright.model.messages import file_errors
from chunkwright.model.units import format_size
from chunkwright.storage.file import LocalFile
from chunkwright.system import disk


class ScratchFile(LocalFile):
    """A local file that can also be written by offset."""

    @classmethod
    def create(cls, folder: str, nbytes: int) -> "ScratchFile":
        """Make one with no name, so that it vanishes with the process however that ends."""
        check_room(folder, nbytes)
        with (
            file_errors(f"make a scratch file in {folder!r}"),
            tempfile.TemporaryFile(dir=folder, prefix=".chunkwright-") as file,
        ):
            return cls(os.dup(file.fileno()), folder)

    @classmethod
    def shared(cls, path: str) -> "ScratchFile":
        """Open one that another process has made, for the workers of a cluster."""
        try:
            return cls(os.open(path, os.O_RDWR), os.path.dirname(path))
        except FileNotFoundError:
            raise FileError(
                f"a worker cannot see the scratch file {path!r}. As scratch, name a folder that "
                "all workers share."
            ) from None

    def write(self, offset: int, data: memoryview) -> None:
        with file_errors(f"write the scratch file in {self.location!r}"):
            disk.write(self.fileno(), offset, data)


def check_room(folder: str, nbytes: int) -> None:
    with file_errors(f"use {folder!r} for scratch"):
        free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise FileError(
            f"two passes need {format_size(nbytes)} of scratch space, and {folder!r} has "
            f"{format_size(free)} free. Name another folder as scratch, or allow more memory."
        )
