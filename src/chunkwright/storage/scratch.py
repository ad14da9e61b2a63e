"""A file for values that rest between two passes."""

import os
import shutil
import tempfile

from chunkwright.errors import FileError
from chunkwright.model.messages import file_error
from chunkwright.model.units import format_size
from chunkwright.storage.file import LocalFile
from chunkwright.system import disk


class ScratchFile(LocalFile):
    """A local file that can also be written by offset."""

    @classmethod
    def create(cls, folder: str, nbytes: int) -> "ScratchFile":
        """Make one with no name, so that it vanishes with the process however that ends."""
        check_room(folder, nbytes)
        try:
            with tempfile.TemporaryFile(dir=folder, prefix=".chunkwright-") as file:
                return cls(os.dup(file.fileno()), folder)
        except OSError as error:
            raise file_error(error, f"make a scratch file in {folder!r}") from None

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
        try:
            disk.write(self.fileno(), offset, data)
        except OSError as error:
            raise file_error(error, f"write the scratch file in {self.location!r}") from None


def check_room(folder: str, nbytes: int) -> None:
    try:
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise file_error(error, f"use {folder!r} for scratch") from None
    if free < nbytes:
        raise FileError(
            f"two passes need {format_size(nbytes)} of scratch space, and {folder!r} has "
            f"{format_size(free)} free. Name another folder as scratch, or allow more memory."
        )
