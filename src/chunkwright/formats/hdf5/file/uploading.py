"""A new HDF5 file in object storage."""

from typing import Any

from chunkwright.commit.upload.file import NewObject
from chunkwright.formats.hdf5.file.writing import WritingFile


class UploadedFile(WritingFile):
    """It is written on a local disk, and each commit uploads all of it."""

    def __init__(self, location: str, *, overwrite: bool, durable: bool, **settings: Any) -> None:
        self._object = NewObject(location, overwrite=overwrite)
        try:
            super().__init__(self._object.path, durable=False, **settings)
        except BaseException:
            self._object.close()
            raise
        self.location = location

    def _commit(self, *, last: bool) -> None:
        super()._commit(last=last)
        try:
            self._object.upload()
        except BaseException:
            self._release()  # The local file is now a commit ahead, and cannot be rolled back.
            raise

    def _release(self) -> None:
        try:
            super()._release()
        finally:
            self._object.close()
