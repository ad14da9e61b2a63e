"""Open or create an HDF5 file. docs/transactions.md says what its handles promise."""

from typing import Literal, TypeAlias

from h5py import h5f, h5p

from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.file.reading import ReadingFile
from chunkwright.formats.hdf5.file.writing import WritingFile

Libver: TypeAlias = tuple[int, int] | tuple[str, str]
"""The oldest and newest versions of the format to use: h5f.LIBVER_* values, or h5py's names."""


def open_file(
    location: str, mode: Literal["r", "r+"] = "r", *, durable: bool = True, appending: bool = False
) -> Hdf5File:
    """Open a file that exists. `appending` is for logs, which other programs read as they grow."""
    if mode == "r":
        return ReadingFile(location)
    libver = _bounds(None, appending)
    return WritingFile(location, durable=durable, libver=libver, appending=appending)


def create_file(
    location: str,
    *,
    overwrite: bool,
    fcpl: h5p.PropFCID | None = None,
    libver: Libver | None = None,
    durable: bool = True,
    appending: bool = False,
) -> WritingFile:
    """Create a file, which appears at its first commit."""
    return WritingFile(
        location,
        durable=durable,
        libver=_bounds(libver, appending),
        appending=appending,
        fcpl=_in_creation_order() if fcpl is None else fcpl,
        overwrite=overwrite,
    )


def _bounds(libver: Libver | None, appending: bool) -> tuple[int, int]:
    """The versions of the format to allow. HDF5 writes each object in the oldest that will do.

    1.8 brings attributes of any size, and its B-trees cost only the chunks that are stored.
    1.10 brings the chunk index that can be read while it grows.
    """
    low, high = (
        getattr(h5f, f"LIBVER_{each.upper().replace('V108', 'V18')}")
        if isinstance(each, str)
        else each
        for each in libver or ("v110" if appending else "v108", "latest")
    )
    return low, high


def _in_creation_order() -> h5p.PropFCID:
    fcpl = h5p.create(h5p.FILE_CREATE)
    order = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
    fcpl.set_link_creation_order(order)
    fcpl.set_attr_creation_order(order)
    fcpl.set_obj_track_times(False)
    return fcpl
