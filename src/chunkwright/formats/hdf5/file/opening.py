"""Open or create an HDF5 file. docs/transactions.md says what its handles promise."""

from typing import Literal

from h5py import h5p

from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.file.reading import ReadingFile
from chunkwright.formats.hdf5.file.writing import WritingFile
from chunkwright.storage.locations import is_remote


def open_file(
    location: str, mode: Literal["r", "r+"] = "r", *, durable: bool = True, appending: bool = False
) -> Hdf5File:
    """Open a file that exists. `appending` is for logs, which other programs read as they grow."""
    if mode == "r":
        return ReadingFile(location)
    return WritingFile(location, durable=durable, appending=appending)


def create_file(
    location: str,
    *,
    overwrite: bool,
    fcpl: h5p.PropFCID | None = None,
    oldest: int | None = None,
    durable: bool = True,
    appending: bool = False,
) -> WritingFile:
    """Create a file, which appears at its first commit."""
    kind: type[WritingFile] = WritingFile
    if is_remote(location):
        from chunkwright.formats.hdf5.file.uploading import UploadedFile

        kind = UploadedFile
    return kind(
        location,
        durable=durable,
        oldest=oldest,
        appending=appending,
        fcpl=_in_creation_order() if fcpl is None else fcpl,
        overwrite=overwrite,
    )


def _in_creation_order() -> h5p.PropFCID:
    fcpl = h5p.create(h5p.FILE_CREATE)
    order = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
    fcpl.set_link_creation_order(order)
    fcpl.set_attr_creation_order(order)
    fcpl.set_obj_track_times(False)
    return fcpl
