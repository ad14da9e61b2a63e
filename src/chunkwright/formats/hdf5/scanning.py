"""Going through a whole file at the cost of what it stores, in memory that does not grow."""

import errno
from collections.abc import Iterator
from contextlib import suppress

from h5py import h5d, h5f, h5g, h5o

from chunkwright.errors import BusyError, UnsupportedError
from chunkwright.formats.hdf5.backing import dataset_backing
from chunkwright.formats.hdf5.file.base import Hdf5File
from chunkwright.formats.hdf5.libhdf5.failures import LIBRARY_ERRORS
from chunkwright.model.backing import ChunkBacking, RegionBacking
from chunkwright.model.grid import Box
from chunkwright.model.units import KiB

_METADATA_NBYTES = 512 * KiB
_OFF = 0


def hold_little_metadata(file: h5f.FileID) -> None:
    """Let HDF5's metadata cache grow only to hold one large entry, such as a huge group's names.

    It would grow whenever it misses, which a scan does all the time, and an entry takes many
    times its size in memory.
    """
    config = file.get_mdc_config()
    config.set_initial_size = True
    config.min_size = config.initial_size = _METADATA_NBYTES
    config.incr_mode = config.decr_mode = _OFF
    file.set_mdc_config(config)


def census(file: h5f.FileID, *, remote: bool) -> tuple[int, int]:
    """How many objects a file has, and the most bytes of attributes on one. None is opened.

    To size an array's attributes, libhdf5 walks its chunk index, at a request for each node. So of
    a `remote` file only the names are counted.
    """
    sizes = []

    def note(_: bytes, info: h5o.ObjInfo) -> None:
        sizes.append(info.meta_size.attr.heap_size + info.hdr.space.total)

    # Damage is for whoever opens the object to name.
    with suppress(*LIBRARY_ERRORS):
        note(b"/", h5o.get_info(file, b"/"))
        if remote:
            root = h5g.open(file, b"/")  # Its `links` do not keep it open.
            root.links.visit(lambda _: sizes.append(0))
        else:
            h5o.visit(file, note, info=True)
    return len(sizes), max(sizes, default=0)


def open_root(file: Hdf5File) -> h5g.GroupID:
    """Open the root for a scan, if possible through a handle that can follow external links."""
    handle = file.h5
    with suppress(UnsupportedError):
        handle = file.native_reader()
    hold_little_metadata(handle.id)
    return h5g.open(handle.id, b"/")


def require_unchanged(file: Hdf5File) -> None:
    """Raise unless all that was read from a file was right, and came from one commit."""
    with file.guard():
        if file.stale():
            raise BusyError(
                errno.EAGAIN,
                f"{file.location!r} was changed while it was being read. Wait for its writer to "
                "end, and try again.",
            )


def user_block(file: Hdf5File) -> bytes:
    if not (nbytes := file.h5.userblock_size):
        return b""
    if file.bytes is not None:
        return bytes(file.bytes.read(0, nbytes))
    with open(file.location, "rb") as stream:
        return stream.read(nbytes)


def bytes_backing(dataset: h5d.DatasetID, file: Hdf5File, path: str) -> RegionBacking:
    """A backing that tells the grid and the stored chunks of an array of any type."""
    store = dataset_backing(dataset, file, raw=True, library=True, path=path)
    assert isinstance(store, RegionBacking)
    return store


def stored_boxes(store: ChunkBacking | RegionBacking) -> Iterator[Box]:
    coords, layout = store.stored(), store.layout
    return iter([Box.whole(layout.shape)]) if coords is None else map(layout.grid.box, coords)
